package await

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/util/event"
)

func TestUntil(t *testing.T) {
	notYet, broken := errors.New("not yet"), errors.New("broken")
	after := func(d time.Duration, result error) func(time.Time) Probe {
		return func(start time.Time) Probe {
			return func(context.Context) error {
				if time.Since(start) < d {
					return notYet
				}
				return result
			}
		}
	}
	hangs := func(start time.Time) Probe {
		return func(ctx context.Context) error {
			if time.Since(start) == 0 {
				return notYet
			}
			<-ctx.Done()
			return ctx.Err()
		}
	}
	for name, c := range map[string]struct {
		probe  func(start time.Time) Probe
		want   string
		within time.Duration
	}{
		"true at once":                     {after(0, Stop(nil)), "", 0},
		"true later":                       {after(20*time.Second, nil), "", 22 * time.Second},
		"stopped":                          {after(time.Second, fmt.Errorf("wrapped: %w", Stop(broken))), "broken", 2 * time.Second},
		"the last error ends a timeout":    {after(time.Second, broken), "gave up after 1m0s waiting for etcd: broken", time.Minute},
		"the deadline hides no real error": {hangs, "gave up after 1m0s waiting for etcd: not yet", time.Minute},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				start := time.Now()
				err := Until(t.Context(), "etcd", time.Minute, c.probe(start))
				expect.Error(t, err, c.want)
				expect.Equal(t, IsStop(err), false)
				if took := time.Since(start); took > c.within {
					t.Errorf("it took %s, want at most %s", took, c.within)
				}
			})
		})
	}
}

func TestUntilEndsWithTheCauseOfItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeoutCause(t.Context(), time.Second, errors.New("another phase failed"))
		defer cancel()
		err := Until(ctx, "etcd", time.Hour, func(context.Context) error { return errors.New("not yet") })
		expect.Equal(t, fmt.Sprint(err), "another phase failed")
	})
}

func TestUntilSaysWhyWithoutFlooding(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		var reports []time.Duration
		ctx := event.WithSink(t.Context(), func(e event.Event) {
			expect.Contains(t, e.Text+": "+e.Reason, "etcd: refused at")
			reports = append(reports, time.Since(start))
		})
		expect.Error(t, Until(ctx, "etcd", time.Minute, func(context.Context) error { return fmt.Errorf("refused at %s", time.Now()) }), "gave up")
		if len(reports) < 2 || len(reports) > 30 || reports[0] > 15*time.Second {
			t.Errorf("the reports came at %v", reports)
		}
	})
}

func TestAnnounceReportsOnlyASlowAnswer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		reports := make(chan string, 2)
		ctx := event.WithSink(t.Context(), func(e event.Event) { reports <- e.Text })
		Announce(ctx, "quick")()
		defer Announce(ctx, "slow")()
		time.Sleep(time.Minute)
		expect.Equal(t, len(reports), 1)
		expect.Equal(t, <-reports, "slow")
	})
}
