package plan

import (
	"context"
	"time"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/journal"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// Reviewer is whoever sees a plan and agrees to it.
type Reviewer interface {
	Show(Plan) error
	// Confirm returns an error unless the plan may be carried out.
	Confirm(Plan) error
}

// Operation is one run of a command that can change something.
type Operation struct {
	sys     *node.System
	dryRun  bool
	journal *journal.Journal
	phases  []output.PhaseTime
	// reviewed is the plan that was shown, if it was complete.
	reviewed *Plan
	unlock   func()
}

// Begin starts an operation that needs no lock on this host. All of its work must use the returned context.
func Begin(ctx context.Context, sys *node.System, dryRun bool) (context.Context, *Operation) {
	op := &Operation{sys: sys, dryRun: dryRun, phases: []output.PhaseTime{}, unlock: func() {}}
	if dryRun {
		// The Error of a failed dry run must list no change as made.
		ctx = journal.Detach(ctx)
	}
	ctx, op.journal = journal.Start(ctx)
	return ctx, op
}

// BeginOnHost is Begin for an operation that changes this host. Unless it is a dry run, it holds the host's lock until End.
func BeginOnHost(ctx context.Context, sys *node.System, dryRun bool) (_ context.Context, op *Operation, err error) {
	if ctx, op = Begin(ctx, sys, dryRun); !dryRun {
		op.unlock, err = sys.Lock(ctx)
	}
	return ctx, op, err
}

// End releases the host's lock.
func (op *Operation) End() { op.unlock() }

// Environment returns the real environment with the given API timeout, or in a dry run a new one that changes nothing.
func (op *Operation) Environment(timeout time.Duration) node.Environment {
	if op.dryRun {
		return op.sys.DryRun()
	}
	return op.sys.Real(timeout)
}

// Quiet returns a context whose changes are recorded but not shown as progress. It is for work whose result already reports them.
func (op *Operation) Quiet(ctx context.Context) context.Context {
	return op.journal.Attach(event.Quiet(ctx))
}

// Execute shows a plan, asks, and calls run. A dry run never asks, and calls run only if the plan is not complete:
// run must then act on the operation's Environment. A nil reviewer agrees to everything.
func (op *Operation) Execute(ctx context.Context, reviewer Reviewer, p Plan, run func(context.Context) error) error {
	if reviewer != nil {
		if err := reviewer.Show(p); err != nil {
			return err
		}
	}
	if p.Complete {
		op.reviewed = &p
	}
	switch {
	case op.dryRun && p.Complete:
		for _, warning := range p.warnings {
			event.Emit(ctx, warning)
		}
		return nil
	case op.dryRun:
		return run(ctx)
	case reviewer != nil && (p.Summary != "" || len(p.Entries) > 0):
		if err := reviewer.Confirm(p); err != nil {
			return err
		}
	}
	if p.Recheck != nil {
		if err := p.Recheck(ctx); err != nil {
			return err
		}
	}
	return run(ctx)
}

// Result returns what the operation has changed, under the header of a kind.
func (op *Operation) Result(kind string) output.Operation {
	result := output.Operation{Header: output.NewHeader(kind), DryRun: op.dryRun, Phases: op.phases}
	switch {
	case op.reviewed == nil:
		result.Changes = Made(op.journal)
	case op.dryRun:
		result.Changes = op.reviewed.Changes()
	default:
		result.Changes = Plan{Entries: withoutNewContent(changesIn(op.journal))}.Changes()
	}
	result.Changed = len(result.Changes) > 0
	return result
}
