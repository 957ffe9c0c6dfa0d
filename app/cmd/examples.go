package cmd

import (
	"cmp"
	"strings"

	"github.com/spf13/cobra"
)

// exampleArguments is an annotation that holds the arguments for the generated examples of a command's subcommands.
const exampleArguments = "exampleArguments"

// completeExamples generates an example for each command that has none. A parent command uses its subcommands' examples.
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
