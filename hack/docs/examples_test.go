package main

import (
	"regexp"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"github.com/kubeinit/kubeinit/app/cmd"
)

// shellSyntax matches a substitution, of which one character stays as a word, and what ends a command.
var shellSyntax = regexp.MustCompile(`"?(\$)\([^)]*\)"?|[#>].*| \| [^k].*`)

// The examples are parsed, and not run.
func TestEveryCommandHasAnExampleThatItTakes(t *testing.T) {
	var visit func(*cobra.Command)
	visit = func(command *cobra.Command) {
		if strings.TrimSpace(command.Example) == "" {
			t.Errorf("%s has no example", command.CommandPath())
		}
		for line := range strings.Lines(strings.ReplaceAll(command.Example, "\\\n", "")) {
			_, line, found := strings.Cut(shellSyntax.ReplaceAllString(line, "$1"), "kubeinit ")
			if !found {
				continue
			}
			named, args, err := cmd.Tree().Find(strings.Fields(line))
			if err == nil {
				// Files that flags name are not there.
				if err = named.ParseFlags(args); err != nil && strings.Contains(err.Error(), "no such file") {
					continue
				}
			}
			if err == nil {
				err = named.ValidateArgs(named.Flags().Args())
			}
			if err != nil {
				t.Errorf("%s: the example `kubeinit %s`: %v", command.CommandPath(), strings.TrimSpace(line), err)
			}
		}
		for _, sub := range subcommands(command) {
			visit(sub)
		}
	}
	visit(cmd.Tree())
}
