package fake

import (
	"context"
	"slices"
	"strings"
	"sync"

	"github.com/kubeinit/kubeinit/app/util/event"
)

// Events collects what is emitted.
type Events struct {
	mu     sync.Mutex
	events []event.Event
}

// Record returns a context whose events are collected.
func Record(ctx context.Context) (context.Context, *Events) {
	events := &Events{}
	return event.WithSink(ctx, func(e event.Event) {
		events.mu.Lock()
		defer events.mu.Unlock()
		events.events = append(events.events, e)
	}), events
}

// Of returns the events of some kinds, or with none named all events.
func (e *Events) Of(kinds ...event.Kind) []event.Event {
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(e.events), func(e event.Event) bool { return len(kinds) > 0 && !slices.Contains(kinds, e.Kind) })
}

// Changes returns the events that are changes.
func (e *Events) Changes() []event.Event {
	return e.Of(event.Created, event.Updated, event.Deleted, event.Acted)
}

// Text returns all the text of what Of returns, with reasons and diffs.
func (e *Events) Text(kinds ...event.Kind) string {
	var text strings.Builder
	for _, e := range e.Of(kinds...) {
		text.WriteString(strings.TrimSpace(e.Text+" "+e.Reason+"\n"+e.Diff) + "\n")
	}
	return text.String()
}
