package journal

import (
	"testing"

	"github.com/kubeinit/kubeinit/app/internal/expect"
)

// An interrupted run is described before its phases have ended.
func TestEntriesOfPhasesShowAtOnceAndInTheOrderOfThePhases(t *testing.T) {
	ctx, all := Start(t.Context())
	first, second := ForPhase(ctx, "first"), ForPhase(ctx, "second")
	Record(second.Attach(ctx), Entry{What: "b"})
	expect.Equal(t, all.Entries(), []Entry{{Phase: "second", What: "b"}})
	Record(first.Attach(ctx), Entry{What: "a"})
	Record(Detach(ctx), Entry{What: "bookkeeping"})
	expect.Equal(t, all.Entries(), []Entry{{Phase: "first", What: "a"}, {Phase: "second", What: "b"}})
}
