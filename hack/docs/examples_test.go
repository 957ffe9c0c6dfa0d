package main

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"github.com/kubeinit/kubeinit/app/cmd"
)

// shellSyntax matches a substitution, of which one character stays as a word, and what ends a command.
var shellSyntax = regexp.MustCompile(`"?(\$)\([^)]*\)"?|[#>].*| \| [^k].*`)

// commandLine matches the arguments of a kubeinit that is run, and not one that is another command's argument.
var commandLine = regexp.MustCompile(`(?:^\s*|[;|$:] |sudo |/bin/)kubeinit (.*)`)

func TestEveryCommandHasAnExampleThatItTakes(t *testing.T) {
	var visit func(*cobra.Command)
	visit = func(command *cobra.Command) {
		if strings.TrimSpace(command.Example) == "" {
			t.Errorf("%s has no example", command.CommandPath())
		}
		checkCommands(t, command.CommandPath(), command.Example)
		for _, sub := range subcommands(command) {
			visit(sub)
		}
	}
	visit(cmd.Tree())
}

// checkCommands parses each kubeinit command in a shell script, and does not run it.
func checkCommands(t *testing.T, where, script string) {
	t.Helper()
	for line := range strings.Lines(strings.ReplaceAll(script, "\\\n", "")) {
		match := commandLine.FindStringSubmatch(shellSyntax.ReplaceAllString(line, "$1"))
		if match == nil {
			continue
		}
		named, args, err := cmd.Tree().Find(strings.Fields(match[1]))
		if err == nil {
			// Files that flags name are not there.
			if err = named.ParseFlags(args); err != nil && strings.Contains(err.Error(), "no such file") {
				continue
			}
		}
		if err == nil {
			err = named.ValidateArgs(named.Flags().Args())
		}
		if err == nil && named.HasSubCommands() && named.Name() != "join" && named.Name() != "apply" && named.Flags().NArg() > 0 {
			err = fmt.Errorf("%s has no command %s", named.CommandPath(), named.Flags().Arg(0))
		}
		if err != nil {
			t.Errorf("%s: `kubeinit %s`: %v", where, strings.TrimSpace(match[1]), err)
		}
	}
}
