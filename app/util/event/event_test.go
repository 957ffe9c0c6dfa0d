package event

import (
	"testing"

	"github.com/kubeinit/kubeinit/app/internal/expect"
)

func TestEmitMasksAllText(t *testing.T) {
	var got Event
	Emit(WithSink(t.Context(), func(e Event) { got = e }), Event{Kind: Updated, Text: token, Reason: token, Diff: "+" + hex64})
	expect.Equal(t, got, Event{Kind: Updated, Text: "abcdef.<redacted>", Reason: "abcdef.<redacted>", Diff: "+<redacted>"})
}

func TestQuietPassesNoChange(t *testing.T) {
	var passed, changes []Kind
	ctx := Quiet(WithSink(t.Context(), func(e Event) { passed = append(passed, e.Kind) }))
	for kind := Created; kind <= Failed; kind++ {
		Emit(ctx, Event{Kind: kind})
		if kind.IsChange() {
			changes = append(changes, kind)
		}
	}
	expect.Equal(t, passed, []Kind{Warned, Waiting, Traced})
	expect.Equal(t, changes, []Kind{Created, Updated, Deleted, Acted})
}
