package cmd

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/spf13/cobra"

	"github.com/kubeinit/kubeinit/app/phases/workflow"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// A phase, and its name up to kubeadm 1.31.
const rotationPhase, formerRotationPhase = "enable-client-cert-rotation", "experimental-cert-rotation"

// phaseTree turns one list of phases into a command's help and its `phase` subcommands.
type phaseTree[T any] struct {
	phases []workflow.Phase[T]
	flags  *configFlags
	// common are the flags that every phase takes.
	common []string
	args   cobra.PositionalArgs
	// run runs the phase at a path, or with none the whole workflow.
	run func(command *cobra.Command, args []string, only string) error
}

// attach makes command run the whole workflow.
func (t phaseTree[T]) attach(command *cobra.Command) *cobra.Command {
	command.Args = t.args
	command.RunE = func(command *cobra.Command, args []string) error { return t.run(command, args, "") }
	command.Long += "\n\nIts phases, each of which `" + command.Name() + " phase` runs alone:\n\n" + strings.TrimRight(listPhases(t.phases, "  "), "\n")
	parent := &cobra.Command{Use: "phase", Short: "Run one phase of " + command.Name(), Annotations: map[string]string{exampleArguments: " --config " + command.Name() + ".yaml"}}
	command.AddCommand(group(parent, t.commands(t.phases, "", t.common)...))
	return command
}

func listPhases[T any](phases []workflow.Phase[T], indent string) string {
	var list strings.Builder
	for _, phase := range workflow.Offered(phases) {
		fmt.Fprintf(&list, "%-34s%s\n%s", indent+phase.Name, phase.Short, listPhases(phase.Phases, "    /"))
	}
	return list.String()
}

func (t phaseTree[T]) commands(phases []workflow.Phase[T], parent string, inherited []string) []*cobra.Command {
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
			// Printing a manifest takes the place of a run, so it is for one addon at a time.
			all = append(all, slices.DeleteFunc(slices.Clone(part.Flags), func(flag string) bool { return flag == "print-manifest" })...)
		}
		subcommands := append(t.commands(parts, path+"/", flags), t.leaf("all", phase.Short, path, all))
		commands = append(commands, group(&cobra.Command{Use: phase.Name, Short: phase.Short}, subcommands...))
	}
	return commands
}

func (t phaseTree[T]) leaf(name, short, path string, flags []string) *cobra.Command {
	command := &cobra.Command{Use: name, Short: short, Args: t.args, RunE: func(command *cobra.Command, args []string) error {
		return t.run(command, args, path)
	}}
	if name == rotationPhase {
		command.Aliases = []string{formerRotationPhase}
	}
	t.flags.offer(command.Flags(), flags...)
	return command
}

// runWorkflow runs phases with live progress, and returns what they changed and how long they took.
func runWorkflow[T any](ctx context.Context, p *program, phases []workflow.Phase[T], data T, selection workflow.Selection) (runReport, error) {
	selection.Immediate, selection.Strict = p.reporter.Live(), !p.dryRun
	var mu sync.Mutex
	report := emptyReport()
	recording := event.WithSink(ctx, func(e event.Event) {
		if e.Kind.IsChange() {
			mu.Lock()
			report.Changes = append(report.Changes, changeOf(e))
			mu.Unlock()
		}
		event.Emit(ctx, e)
	})
	timings, err := workflow.Run(recording, phases, data, selection)
	for _, timing := range timings {
		report.Phases = append(report.Phases, phaseTime{Name: timing.Phase, Seconds: float64(timing.Elapsed.Milliseconds()) / 1000})
	}
	return report, err
}

// currentPhaseNames translates the names that kubeadm takes in a list of phases to skip, and does not show.
func currentPhaseNames(ctx context.Context, given []string) (current []string) {
	for _, name := range given {
		if name == "check-etcd" {
			event.Warn(ctx, "skipping check-etcd has no effect: a join needs only etcd's quorum")
			continue
		}
		current = append(current, strings.Replace(name, "/"+formerRotationPhase, "/"+rotationPhase, 1))
	}
	return current
}

type names = []string

// step adapts a method of a run to a phase.
func step[T any](method func(T, context.Context) error) func(context.Context, T) error {
	return func(ctx context.Context, run T) error { return method(run, ctx) }
}

// forComponent adapts a method that acts on one static pod.
func forComponent[T any](method func(T, context.Context, string) error, component string) func(context.Context, T) error {
	return func(ctx context.Context, run T) error { return method(run, ctx, component) }
}

// inOrder runs steps up to the first that fails.
func inOrder(ctx context.Context, steps ...func(context.Context) error) error {
	for _, step := range steps {
		if err := step(ctx); err != nil {
			return err
		}
	}
	return nil
}
