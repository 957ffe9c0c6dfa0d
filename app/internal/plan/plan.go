// Package plan runs an operation: it locks the host, works out a plan, shows it, asks, runs the phases and reports what changed.
package plan

import (
	"context"
	"fmt"
	"slices"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/journal"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// Plan is what an operation would do.
type Plan struct {
	// Summary says in a sentence what is at stake. A plan that has one always needs confirmation.
	Summary   string
	LostEdits []output.LostEdit
	Entries   []journal.Entry
	// Complete means that Entries lists every change, so a dry run need only show the plan.
	Complete bool
	// Recheck, if set, runs after the confirmation, which may have taken long.
	Recheck  func(context.Context) error
	warnings []event.Event
}

// Of returns the plan of work, which must act on a dry-run environment. It prints nothing.
func Of(ctx context.Context, work func(context.Context) error) (p Plan, err error) {
	events, err := event.Collect(ctx, func(ctx context.Context) (err error) {
		p.Entries, err = journal.Collect(ctx, work)
		return err
	})
	p.warnings = slices.DeleteFunc(events, func(e event.Event) bool { return e.Kind != event.Warned })
	p.Complete = true
	return p, err
}

// Exact is like Of, but fails if the dry run could not determine one of the changes.
func Exact(ctx context.Context, work func(context.Context) error) (Plan, error) {
	p, err := Of(ctx, work)
	if i := slices.IndexFunc(p.Entries, journal.IsUncertain); err == nil && i >= 0 {
		err = fmt.Errorf("%s: %s", p.Entries[i].What, p.Entries[i].Reason)
	}
	return p, err
}

// Changes lists the plan's entries, with secrets masked.
func (p Plan) Changes() []output.Change {
	changes := []output.Change{}
	for _, entry := range p.Entries {
		if entry.Action == journal.Unknown {
			entry = journal.Entry{Phase: entry.Phase, Action: journal.Do, What: "then run the phase " + entry.Phase + ", once the cluster answers"}
		}
		changes = append(changes, output.Change{
			Phase: entry.Phase, Action: output.Action(entry.Action), What: event.Redact(entry.What), Reason: event.Redact(entry.Reason), Diff: event.Redact(entry.Diff),
		})
	}
	return changes
}

// Made lists the changes in a journal, without their diffs.
func Made(j *journal.Journal) []output.Change {
	changes := Plan{Entries: changesIn(j)}.Changes()
	for i := range changes {
		changes[i].Diff = ""
	}
	return changes
}

func changesIn(j *journal.Journal) []journal.Entry {
	return slices.DeleteFunc(j.Entries(), func(entry journal.Entry) bool { return !journal.IsChange(entry) })
}

func withoutNewContent(entries []journal.Entry) []journal.Entry {
	for i, entry := range entries {
		if entry.Action == journal.Create {
			entries[i].Diff = ""
		}
	}
	return entries
}
