package cmd

import (
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/kubeinit/kubeinit/app/internal/configfile"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	"github.com/kubeinit/kubeinit/app/phases/workflow"
)

// runsPhases annotates a command that runs a workflow itself and also has its phases as subcommands.
const runsPhases = "runsPhases"

// phaseTree turns one list of phases into a command's help and its `phase` subcommands.
type phaseTree struct {
	phases plan.Outline
	flags  *configFlags
	// common are the flags that every phase takes.
	common []string
	args   cobra.PositionalArgs
	// run runs the phase whose path is only, or the whole workflow if only is empty.
	run func(command *cobra.Command, args []string, only string) error
}

// attach makes command run the whole workflow.
func (t phaseTree) attach(command *cobra.Command) *cobra.Command {
	command.Args, command.Annotations = t.args, map[string]string{runsPhases: ""}
	command.RunE = func(command *cobra.Command, args []string) error { return t.run(command, args, "") }
	command.Long += "\n\nIts phases, each of which `" + command.Name() + " phase` runs alone:\n\n" + strings.TrimRight(listPhases(t.phases, "  "), "\n")
	parent := &cobra.Command{Use: "phase", Short: "Run one phase of " + command.Name(), Annotations: map[string]string{exampleArguments: " --config " + command.Name() + ".yaml"}}
	command.AddCommand(group(parent, t.commands(t.phases, "", t.common)...))
	return command
}

func listPhases(phases plan.Outline, indent string) string {
	var list strings.Builder
	for _, phase := range workflow.Offered(phases) {
		fmt.Fprintf(&list, "%-34s%s\n%s", indent+phase.Name, phase.Short, listPhases(phase.Phases, "    /"))
	}
	return list.String()
}

func (t phaseTree) commands(phases plan.Outline, parent string, inherited []string) []*cobra.Command {
	var commands []*cobra.Command
	for _, phase := range workflow.Offered(phases) {
		path, flags := parent+phase.Name, slices.Concat(inherited, phase.Flags)
		parts := workflow.Offered(phase.Phases)
		if len(parts) == 0 {
			commands = append(commands, t.leaf(phase.Name, phase.Short, path, flags))
			continue
		}
		all := slices.Clone(flags)
		for _, part := range parts {
			// --print-manifest replaces the run and applies to one addon at a time, so `all` does not take it.
			all = append(all, slices.DeleteFunc(slices.Clone(part.Flags), func(flag string) bool { return flag == "print-manifest" })...)
		}
		subcommands := append(t.commands(parts, path+"/", flags), t.leaf("all", phase.Short, path, all))
		commands = append(commands, group(&cobra.Command{Use: phase.Name, Short: phase.Short}, subcommands...))
	}
	return commands
}

func (t phaseTree) leaf(name, short, path string, flags []string) *cobra.Command {
	command := &cobra.Command{Use: name, Short: short, Args: t.args, RunE: func(command *cobra.Command, args []string) error {
		return t.run(command, args, path)
	}}
	if name == configfile.RotationPhase {
		command.Aliases = []string{configfile.FormerRotationPhase}
	}
	t.flags.offer(command.Flags(), flags...)
	return command
}
