package cmd

import (
	"cmp"
	"strings"

	"github.com/spf13/cobra"
)

// exampleArguments annotates a command with what its commands' examples end in, where they have none of their own.
const exampleArguments = "exampleArguments"

// completeExamples gives an example to each command that has none. One that holds others takes theirs.
func completeExamples(command *cobra.Command, arguments string) {
	arguments = cmp.Or(command.Annotations[exampleArguments], arguments)
	var lines []string
	for _, sub := range command.Commands() {
		if completeExamples(sub, arguments); sub.IsAvailableCommand() && len(lines) < 4 {
			for line := range strings.Lines(sub.Example + "\n") {
				if strings.Contains(line, sub.CommandPath()) {
					lines = append(lines, strings.TrimRight(line, "\n"))
					break
				}
			}
		}
	}
	command.Example = cmp.Or(command.Example, strings.Join(lines, "\n"), "  "+command.CommandPath()+arguments)
}
