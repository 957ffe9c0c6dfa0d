// Package journal records what a run changes, or in a dry run would change, as data. Plans and results are made
// from it. Progress messages are derived from it too, and nothing is read back from them.
package journal

import (
	"cmp"
	"context"
	"sync"
)

// Action says what an entry does.
type Action string

// The actions. All but Unknown are changes.
const (
	Create Action = "create"
	Update Action = "update"
	Delete Action = "delete"
	// Do is a change that is not a write, such as a restart. Its What starts with a verb.
	Do Action = "do"
	// Unknown is a step that a dry run cannot work out. Its Reason says why.
	Unknown Action = "unknown"
)

// Entry is one change. Its text has not been redacted yet.
type Entry struct {
	// Phase is the path of the phase that made the change, such as certs/ca.
	Phase              string
	Action             Action
	What, Reason, Diff string
	// Setting marks a change to something that the configuration alone decides.
	Setting bool
	// Unread means that a dry run could not read the object, so it may need no change.
	Unread bool
}

// Journal is a list of entries, safe for concurrent use. A nil Journal discards them.
type Journal struct {
	// phase, if set, becomes the Phase of every entry.
	phase string
	mu    sync.Mutex
	parts []part
}

// part is an entry, or else the place of a nested journal's entries.
type part struct {
	entry  Entry
	nested *Journal
}

func (j *Journal) add(p part) {
	if j != nil {
		j.mu.Lock()
		defer j.mu.Unlock()
		j.parts = append(j.parts, p)
	}
}

type (
	journalKey  struct{}
	observerKey struct{}
)

func of(ctx context.Context) *Journal {
	j, _ := ctx.Value(journalKey{}).(*Journal)
	return j
}

// Attach returns a context whose entries go to j.
func (j *Journal) Attach(ctx context.Context) context.Context {
	return context.WithValue(ctx, journalKey{}, j)
}

// Detach returns a context whose entries are not recorded.
func Detach(ctx context.Context) context.Context { return (*Journal)(nil).Attach(ctx) }

// Start returns a new journal whose entries also go to that of ctx.
func Start(ctx context.Context) (context.Context, *Journal) {
	j := ForPhase(ctx, "")
	return j.Attach(ctx), j
}

// ForPhase returns a phase's own journal. It reserves the next position in the journal of ctx, so entries keep phase order whenever they are recorded.
func ForPhase(ctx context.Context, path string) *Journal {
	j := &Journal{phase: path}
	of(ctx).add(part{nested: j})
	return j
}

// Collect runs work and returns the entries that it records. They go to no other journal.
func Collect(ctx context.Context, work func(context.Context) error) ([]Entry, error) {
	j := &Journal{}
	err := work(j.Attach(ctx))
	return j.Entries(), err
}

// Observe returns a context that shows each entry to observer, in place of any earlier observer.
func Observe(ctx context.Context, observer func(Entry)) context.Context {
	return context.WithValue(ctx, observerKey{}, observer)
}

// Record adds an entry to the context's journal, and shows it to its observer.
func Record(ctx context.Context, entry Entry) {
	of(ctx).add(part{entry: entry})
	if observer, ok := ctx.Value(observerKey{}).(func(Entry)); ok {
		observer(entry)
	}
}

// Entries returns what has been recorded so far.
func (j *Journal) Entries() (entries []Entry) {
	j.mu.Lock()
	defer j.mu.Unlock()
	for _, p := range j.parts {
		if p.nested != nil {
			entries = append(entries, p.nested.Entries()...)
		} else {
			entries = append(entries, p.entry)
		}
	}
	for i := range entries {
		entries[i].Phase = cmp.Or(j.phase, entries[i].Phase)
	}
	return entries
}

// IsChange reports whether an entry alters the host or the cluster.
func IsChange(entry Entry) bool { return entry.Action != Unknown }

// IsUncertain reports whether a dry run could not tell if an entry is needed.
func IsUncertain(entry Entry) bool { return entry.Action == Unknown || entry.Unread }
