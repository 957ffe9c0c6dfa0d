package ui

import (
	"regexp"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// screen simulates a terminal that understands only the control sequence that the table uses.
type screen struct {
	t      *testing.T
	height int
	lines  []string
}

var erase = regexp.MustCompile(`^\r\x1b\[(\d+)A\x1b\[J`)

func (s *screen) Write(data []byte) (int, error) {
	if match := erase.FindSubmatch(data); match != nil {
		up, _ := strconv.Atoi(string(match[1]))
		if up >= s.height {
			s.t.Errorf("the cursor went up %d lines on a screen of %d", up, s.height)
		}
		s.lines = s.lines[:len(s.lines)-up]
	}
	for line := range strings.Lines(erase.ReplaceAllString(string(data), "")) {
		s.lines = append(s.lines, strings.TrimSuffix(line, "\n"))
	}
	return len(data), nil
}

func liveReporter(t *testing.T, width, height int) (*Reporter, *screen) {
	s := &screen{t: t, height: height}
	r := NewReporter(s, "kubeinit", &Verbosity{})
	r.size = func() (int, int) { return width, height }
	return r, s
}

func TestTable(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, s := liveReporter(t, 80, 24)
		report := func(kind event.Kind, phase string) {
			r.Report(event.Event{Kind: kind, Phase: phase, Text: "it", Reason: "why"})
		}
		report(event.Started, "certs")
		report(event.Started, "etcd")
		report(event.Created, "certs/ca")
		time.Sleep(time.Second)
		synctest.Wait()
		expect.Equal(t, s.lines, []string{"⠋ certs                     1.0s  1 change", "⠋ etcd                      1.0s"})

		report(event.Paused, "certs")
		report(event.Waiting, "etcd")
		report(event.Waiting, "etcd")
		time.Sleep(2 * time.Second)
		report(event.Started, "certs")
		report(event.Updated, "certs/sa")
		time.Sleep(500 * time.Millisecond)
		report(event.Finished, "certs")
		report(event.Failed, "etcd")
		report(event.Paused, "etcd")
		r.Close()
		r.Error("broken")
		expect.Equal(t, s.lines, []string{
			"[etcd] waiting for it: why",
			"✓ certs                     1.5s  2 changes",
			"✗ etcd                      3.5s",
			"error: broken",
		})
	})
}

func TestTableOnASmallScreenEndsWithEveryRow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, s := liveReporter(t, 8, 3)
		for _, phase := range []string{"preflight", "certs", "etcd", "addon"} {
			r.Report(event.Event{Kind: event.Started, Phase: phase})
			time.Sleep(time.Second)
			r.Report(event.Event{Kind: event.Finished, Phase: phase})
		}
		r.Close()
		expect.Equal(t, s.lines, []string{"✓ prefl", "✓ certs", "✓ etcd ", "✓ addon"})
	})
}
