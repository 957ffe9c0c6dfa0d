// Package event carries what a run does to whoever shows or collects it. The sink travels in the
// context, so that phases and verbs need not know who listens.
package event

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/kubeinit/kubeinit/app/internal/journal"
)

// ErrUnknown marks a read that a dry run cannot answer, because it lacks permission or the server does not exist yet.
// Only a dry run returns it.
var ErrUnknown = errors.New("cannot be known without a real run")

// Kind says what happened.
type Kind int

// Created, Updated, Deleted and Acted are changes. In a dry run they are the changes that a real run would make.
const (
	Created Kind = iota + 1
	Updated
	Deleted
	// Acted is a change that is not a write, such as a restart. Its text starts with a verb in the plain form.
	Acted
	// Kept is an object that was already as it should be.
	Kept
	Noted
	Warned
	// Waiting says what a phase is waiting for, and why.
	Waiting
	// Unknown is something that a dry run cannot tell.
	Unknown
	// Traced is a request to a server.
	Traced
	// Started, Paused and Finished follow a top-level phase, which pauses while none of its parts can run.
	Started
	Paused
	Finished
	Failed
	// Relayed is a line of progress from a command on another host.
	Relayed
)

// IsChange reports whether the kind alters the host or the cluster.
func (k Kind) IsChange() bool { return k >= Created && k <= Acted }

// Event is one thing that happened. Emit masks secrets in all of its text.
type Event struct {
	Kind Kind
	// Phase is the path of the running phase, such as certs/ca.
	Phase string
	// Text names the object of a change, or is the message.
	Text string
	// Check names the preflight check that a warning comes from.
	Check string
	// Reason says why, where that is not obvious.
	Reason string
	// Diff is a unified diff of a change to something that is not secret.
	Diff string
	// Setting marks a change to something that the configuration alone decides, unlike
	// objects that a cluster's operators change later.
	Setting bool
}

// Sink receives events, possibly from several goroutines at once.
type Sink func(Event)

type sinkKey struct{}

// WithSink returns a context whose events go to sink alone.
func WithSink(ctx context.Context, sink Sink) context.Context {
	ctx = context.WithValue(ctx, sinkKey{}, sink)
	return journal.Observe(ctx, func(entry journal.Entry) {
		Emit(ctx, Event{Kind: kinds[entry.Action], Text: entry.What, Reason: entry.Reason, Diff: entry.Diff, Setting: entry.Setting})
	})
}

var kinds = map[journal.Action]Kind{journal.Create: Created, journal.Update: Updated, journal.Delete: Deleted, journal.Do: Acted, journal.Unknown: Unknown}

// Quiet returns a context that reports only what the user must see: warnings and waits.
// It is for bookkeeping, such as renewing a Lease, which does not count as a change.
func Quiet(ctx context.Context) context.Context {
	return WithSink(journal.Detach(ctx), func(e Event) {
		if e.Kind == Warned || e.Kind == Waiting || e.Kind == Traced {
			Emit(ctx, e)
		}
	})
}

// Silent returns a context that reports nothing.
func Silent(ctx context.Context) context.Context {
	return WithSink(journal.Detach(ctx), func(Event) {})
}

// Collect returns the events of work, which go nowhere else.
func Collect(ctx context.Context, work func(context.Context) error) ([]Event, error) {
	var mu sync.Mutex
	var events []Event
	err := work(WithSink(journal.Detach(ctx), func(e Event) {
		mu.Lock()
		defer mu.Unlock()
		events = append(events, e)
	}))
	return events, err
}

// Emit sends an event to the context's sink, if it has one.
func Emit(ctx context.Context, e Event) {
	if sink, ok := ctx.Value(sinkKey{}).(Sink); ok {
		e.Text, e.Reason, e.Diff = Redact(e.Text), Redact(e.Reason), Redact(e.Diff)
		sink(e)
	}
}

// Note tells the user something.
func Note(ctx context.Context, format string, args ...any) {
	Emit(ctx, Event{Kind: Noted, Text: fmt.Sprintf(format, args...)})
}

// Warn tells the user of a problem that does not stop the run.
func Warn(ctx context.Context, format string, args ...any) {
	Emit(ctx, Event{Kind: Warned, Text: fmt.Sprintf(format, args...)})
}

// Act reports a change that is not a write.
func Act(ctx context.Context, format string, args ...any) {
	journal.Record(ctx, journal.Entry{Action: journal.Do, What: fmt.Sprintf(format, args...)})
}
