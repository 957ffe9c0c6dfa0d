// Package await waits for a condition, and reports meanwhile what it is waiting for.
package await

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/kubeinit/kubeinit/app/util/event"
)

const (
	firstReport     = 3 * time.Second
	reportNewReason = 5 * time.Second
	reportAgain     = 30 * time.Second
	minInterval     = 50 * time.Millisecond
	maxInterval     = time.Second
)

// Probe returns nil once the wait is over, and otherwise why it is not. An error wrapped by Stop ends the wait.
type Probe func(ctx context.Context) error

type stopError struct{ error }

func (e stopError) Unwrap() error { return e.error }

// timeoutError follows the convention of net.Error.
type timeoutError struct{ error }

func (e timeoutError) Unwrap() error { return e.error }
func (timeoutError) Timeout() bool   { return true }

// Stop marks an error that waiting cannot fix. Stop(nil) is nil.
func Stop(err error) error {
	if err == nil {
		return nil
	}
	return stopError{err}
}

// Until runs probe until it succeeds, stops or the timeout passes. A timeout reports the probe's
// last real error. The probe runs often at first and less often as the wait grows long.
func Until(ctx context.Context, what string, timeout time.Duration, probe Probe) error {
	limited, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	start := time.Now()
	var last error
	var reported string
	var reportedAt time.Time
	for {
		err := probe(limited)
		if err == nil {
			return nil
		}
		if stop, ok := errors.AsType[stopError](err); ok {
			return stop.error
		}
		if last == nil || limited.Err() == nil {
			last = err
		}
		waited, quiet := time.Since(start), time.Since(reportedAt)
		if limited.Err() == nil && waited >= firstReport && (quiet >= reportAgain || quiet >= reportNewReason && last.Error() != reported) {
			reported, reportedAt = last.Error(), time.Now()
			event.Emit(ctx, event.Event{Kind: event.Waiting, Text: what, Reason: reported})
		}
		select {
		case <-time.After(min(max(waited/100, minInterval), maxInterval)):
		case <-limited.Done():
			if ctx.Err() != nil {
				return context.Cause(ctx)
			}
			return timeoutError{fmt.Errorf("gave up after %s waiting for %s: %w", timeout, what, last)}
		}
	}
}

// Announce reports a wait whose first probe is slow to return, unless answered is called in time.
func Announce(ctx context.Context, what string) (answered func()) {
	timer := time.AfterFunc(firstReport, func() {
		event.Emit(ctx, event.Event{Kind: event.Waiting, Text: what, Reason: "it has not answered yet"})
	})
	return func() { timer.Stop() }
}

// IsStop reports whether err was marked by Stop.
func IsStop(err error) bool {
	_, stop := errors.AsType[stopError](err)
	return stop
}
