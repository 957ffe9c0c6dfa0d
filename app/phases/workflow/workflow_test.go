package workflow

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/property"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// trace records the steps of a run in the order in which they ended.
type trace struct {
	mu           sync.Mutex
	ended        []string
	controlPlane bool
}

type (
	phase = Phase[*trace]
	paths = []string
)

// work returns a step that takes a while, and reports a change before and after.
func work(path string, d time.Duration, needs ...string) phase {
	return phase{Name: path[strings.LastIndex(path, "/")+1:], Short: path, Needs: needs, Run: func(ctx context.Context, t *trace) error {
		event.Act(ctx, "begin")
		select {
		case <-time.After(d):
		case <-ctx.Done():
			return ctx.Err()
		}
		event.Act(ctx, "end")
		t.mu.Lock()
		defer t.mu.Unlock()
		t.ended = append(t.ended, path)
		return nil
	}}
}

func record(ctx context.Context, kinds ...event.Kind) (context.Context, *[]string) {
	var lines []string
	return event.WithSink(ctx, func(e event.Event) {
		if slices.Contains(kinds, e.Kind) {
			lines = append(lines, strings.TrimSpace(e.Phase+" "+e.Text))
		}
	}), &lines
}

func exampleTree() []phase {
	discovery, access, begin := work("discovery", 0), work("access", 0, "discovery"), work("begin", 0)
	discovery.Implied, access.Implied, begin.Hidden = true, true, true
	etcd := work("etcd", 0, "login")
	etcd.When = func(t *trace) bool { return t.controlPlane }
	return []phase{
		begin,
		work("upload", 0, "certs", "access"),
		{Name: "certs", Needs: paths{"begin"}, Phases: []phase{work("certs/leaf", 0, "certs/ca"), work("certs/ca", 0)}},
		work("certs-extra", 0),
		discovery, access, etcd,
		{Name: "login", Implied: true, Phases: []phase{work("login/first", 0)}},
	}
}

func TestSelection(t *testing.T) {
	for _, c := range []struct {
		selection    Selection
		controlPlane bool
		want         string
	}{
		{Selection{}, false, "begin certs/ca certs/leaf certs-extra discovery access upload"},
		{Selection{Only: "certs"}, false, "certs/ca certs/leaf"},
		{Selection{Only: "certs/all"}, false, "certs/ca certs/leaf"},
		{Selection{Only: "certs/leaf"}, false, "certs/leaf"},
		{Selection{Only: "upload"}, false, "discovery access upload"},
		{Selection{Only: "etcd"}, true, "login/first etcd"},
		{Selection{Only: "etcd"}, false, ""},
		{Selection{Skip: paths{"certs/ca", "upload"}}, false, "begin certs/leaf certs-extra"},
	} {
		c.selection.Serial = true
		ran := &trace{controlPlane: c.controlPlane}
		_, err := Run(t.Context(), exampleTree(), ran, c.selection)
		expect.NoError(t, err)
		expect.Equal(t, strings.Join(ran.ended, " "), c.want)
	}
}

func TestCheck(t *testing.T) {
	expect.Error(t, Check(exampleTree(), Selection{Only: "cert"}), `no phase "cert"; the phases are upload, certs, certs-extra, etcd,`)
	expect.Error(t, Check(exampleTree(), Selection{Skip: paths{"certs/nope"}}), `no phase "certs/nope"`)
	expect.Error(t, Check([]phase{work("a", 0, "b")}, Selection{}), "needs b, which does not exist")
	expect.Error(t, Check([]phase{work("a", 0, "b"), work("b", 0, "a")}, Selection{}), "needs itself")
}

// drawTree returns groups in any order, and for each step all the steps that must end before it.
func drawTree(t *rapid.T) (tree []phase, before map[string]paths) {
	before = map[string]paths{}
	var earlier paths
	drawNeeds := func() (needs, steps paths) {
		if len(earlier) > 0 {
			needs = rapid.SliceOfN(rapid.SampledFrom(earlier), 0, 2).Draw(t, "needs")
		}
		for step, transitive := range before {
			if slices.Contains(needs, step) || slices.Contains(needs, path.Dir(step)) {
				steps = append(append(steps, step), transitive...)
			}
		}
		return needs, steps
	}
	for g := range rapid.IntRange(1, 5).Draw(t, "groups") {
		needs, inherited := drawNeeds()
		group := phase{Name: fmt.Sprint("g", g), Needs: needs}
		for s := range rapid.IntRange(1, 3).Draw(t, "steps") {
			name := fmt.Sprintf("%s/s%d", group.Name, s)
			needs, own := drawNeeds()
			group.Phases = append(group.Phases, work(name, time.Duration(rapid.IntRange(1, 9).Draw(t, "seconds"))*time.Second, needs...))
			before[name], earlier = slices.Compact(slices.Sorted(slices.Values(append(own, inherited...)))), append(earlier, name)
		}
		group.Phases = rapid.Permutation(group.Phases).Draw(t, "order of steps")
		tree, earlier = append(tree, group), append(earlier, group.Name)
	}
	return rapid.Permutation(tree).Draw(t, "order of groups"), before
}

func TestConcurrentEqualsSerialAndNeedsHold(t *testing.T) {
	property.Check(t, func(r *rapid.T) {
		tree, before := drawTree(r)
		skip := rapid.SliceOfNDistinct(rapid.SampledFrom(slices.Sorted(maps.Keys(before))), 0, min(2, len(before)), rapid.ID).Draw(r, "skip")
		var output [2][]string
		for i, serial := range []bool{false, true} {
			ran := &trace{}
			var err error
			synctest.Test(t, func(t *testing.T) {
				ctx, lines := record(t.Context(), event.Acted)
				_, err = Run(ctx, tree, ran, Selection{Skip: skip, Serial: serial})
				output[i] = *lines
			})
			expect.NoError(r, err)
			expect.Equal(r, slices.Sorted(slices.Values(append(skip, ran.ended...))), slices.Sorted(maps.Keys(before)))
			for n, step := range ran.ended {
				if slices.ContainsFunc(ran.ended[n:], func(later string) bool { return slices.Contains(before[step], later) }) {
					r.Fatalf("%s needs %v, but the order was %v", step, before[step], ran.ended)
				}
			}
		}
		expect.Equal(r, output[0], output[1])
	})
}

func TestTimingsCountOnlyTheTimeThatAPhaseRuns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		tree := []phase{
			{Name: "a", Short: "a", Phases: []phase{work("a/1", time.Second), work("a/2", 2*time.Second), work("a/3", time.Second, "b")}},
			work("b", 5*time.Second),
		}
		ctx, finished := record(t.Context(), event.Finished, event.Paused)
		start := time.Now()
		timings, err := Run(ctx, tree, &trace{}, Selection{})
		expect.NoError(t, err)
		expect.Equal(t, timings, []Timing{{"a", 3 * time.Second}, {"b", 5 * time.Second}})
		expect.Equal(t, time.Since(start), 6*time.Second)
		expect.Equal(t, *finished, paths{"a", "b", "a"})
	})
}

func TestFirstFailureEndsTheRun(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fails := phase{Name: "fails", Run: func(ctx context.Context, _ *trace) error {
			time.Sleep(time.Second)
			event.Act(ctx, "write")
			return errors.New("disk full")
		}}
		ctx, lines := record(t.Context(), event.Acted, event.Failed)
		_, err := Run(ctx, []phase{work("slow", time.Hour), fails, work("after", 0, "fails")}, &trace{}, Selection{})
		expect.Equal(t, fmt.Sprint(err), "fails: disk full")
		expect.Equal(t, *lines, paths{"slow begin", "fails write", "fails"})
	})
}

func TestPlanGoesOnPastWhatIsUnknown(t *testing.T) {
	blind := phase{Name: "blind", Run: func(context.Context, *trace) error { return fmt.Errorf("ca.key %w", event.ErrUnknown) }}
	ctx, lines := record(t.Context(), event.Unknown, event.Acted)
	_, err := Run(ctx, []phase{blind, work("after", 0, "blind")}, &trace{}, Selection{})
	expect.NoError(t, err)
	expect.Equal(t, *lines, paths{"blind cannot tell what would change", "after begin", "after end"})
}

func TestWaitsAreNeverHeldBack(t *testing.T) {
	waits := phase{Name: "waits", Run: func(ctx context.Context, _ *trace) error {
		time.Sleep(time.Second)
		event.Act(ctx, "write")
		event.Emit(ctx, event.Event{Kind: event.Waiting, Text: "etcd"})
		return nil
	}}
	for immediate, want := range map[bool]paths{
		false: {"slow begin", "waits etcd", "slow end", "waits write"},
		true:  {"slow begin", "waits write", "waits etcd", "slow end"},
	} {
		synctest.Test(t, func(t *testing.T) {
			ctx, lines := record(t.Context(), event.Acted, event.Waiting)
			_, err := Run(ctx, []phase{work("slow", time.Hour), waits}, &trace{}, Selection{Immediate: immediate})
			expect.NoError(t, err)
			expect.Equal(t, *lines, want)
		})
	}
}
