package plan

import (
	"context"
	"errors"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/phases/workflow"
)

// Serial selects every phase, one after another.
var Serial = workflow.Selection{Serial: true}

// Run runs phases as a part of an operation.
func Run[T any](ctx context.Context, op *Operation, phases []workflow.Phase[T], data T, selection workflow.Selection) error {
	selection.Serial, selection.Immediate, selection.Strict = selection.Serial || op.sys.Serial, op.sys.LiveProgress && !op.dryRun, !op.dryRun
	timings, err := workflow.Run(ctx, phases, data, selection)
	for _, timing := range timings {
		op.phases = append(op.phases, output.PhaseTime{Name: timing.Phase, Seconds: float64(timing.Elapsed.Milliseconds()) / 1000})
	}
	return err
}

// Phases returns a function that runs phases, to pass to Of or Exact.
func Phases[T any](phases []workflow.Phase[T], data T, selection workflow.Selection) func(context.Context) error {
	return func(ctx context.Context) error {
		_, err := workflow.Run(ctx, phases, data, selection)
		return err
	}
}

// Propose is Execute for phases. It builds the plan by running them on planned, a dry run, and then runs them on actual.
// The plan leaves out the content of new files.
func Propose[T any](ctx context.Context, op *Operation, reviewer Reviewer, phases []workflow.Phase[T], planned, actual T, selection workflow.Selection) error {
	p, err := Of(ctx, Phases(phases, planned, selection))
	if err != nil {
		return err
	}
	p.Entries = withoutNewContent(p.Entries)
	return op.Execute(ctx, reviewer, p, func(ctx context.Context) error { return failure.Resumable(Run(ctx, op, phases, actual, selection)) })
}

// Outline is a tree of phases that can be listed and checked, but not run.
type Outline = []workflow.Phase[struct{}]

// OutlineOf returns the outline of phases.
func OutlineOf[T any](phases []workflow.Phase[T]) (outline Outline) {
	for _, phase := range phases {
		entry := workflow.Phase[struct{}]{
			Name: phase.Name, Short: phase.Short, Needs: phase.Needs, Flags: phase.Flags, Hidden: phase.Hidden, Implied: phase.Implied, Phases: OutlineOf(phase.Phases),
		}
		if phase.Run != nil {
			entry.Run = func(context.Context, struct{}) error { return errors.ErrUnsupported }
		}
		outline = append(outline, entry)
	}
	return outline
}

// Step adapts a method of a run to a phase.
func Step[T any](method func(T, context.Context) error) func(context.Context, T) error {
	return func(ctx context.Context, run T) error { return method(run, ctx) }
}

// ForComponent adapts a method that acts on one static pod.
func ForComponent[T any](method func(T, context.Context, string) error, component string) func(context.Context, T) error {
	return func(ctx context.Context, run T) error { return method(run, ctx, component) }
}

// InOrder runs steps up to the first that fails.
func InOrder(ctx context.Context, steps ...func(context.Context) error) error {
	for _, step := range steps {
		if err := step(ctx); err != nil {
			return err
		}
	}
	return nil
}
