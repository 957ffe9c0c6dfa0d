// Package preflight refuses what cannot work, before anything is written. Every check has a name
// under which the user can turn its error into a warning.
package preflight

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/journal"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// Check is one probe of the host.
type Check struct {
	Name string
	// Aliases are kubeadm's names for checks that refuse the same thing.
	Aliases []string
	// Run changes nothing but the runtime's images. An error made by Warning does not stop the run.
	Run func(ctx context.Context) error
}

type warning struct{ error }

func (w warning) Unwrap() error { return w.error }

// Warning makes an error one that a check only reports. Warning(nil) is nil.
func Warning(err error) error {
	if err == nil {
		return nil
	}
	return warning{err}
}

// IsWarning reports whether an error was made by Warning.
func IsWarning(err error) bool {
	_, is := errors.AsType[warning](err)
	return is
}

// IgnoredBy reports whether a list of names, in any case, holds "all" or a name of the check.
func (c Check) IgnoredBy(ignored []string) bool {
	return slices.ContainsFunc(append([]string{"all", c.Name}, c.Aliases...), func(name string) bool {
		return slices.ContainsFunc(ignored, func(given string) bool { return strings.EqualFold(strings.TrimSpace(given), name) })
	})
}

// Probe runs the checks at once, and returns the error of each.
func Probe(ctx context.Context, checks []Check) []error {
	results := make([]error, len(checks))
	var group sync.WaitGroup
	for i, check := range checks {
		group.Go(func() { results[i] = check.Run(ctx) })
	}
	group.Wait()
	return results
}

// Run runs the checks, reports their warnings, and returns one error with every failure that is not ignored.
func Run(ctx context.Context, ignored []string, checks ...Check) error {
	var lines, names []string
	for i, err := range Probe(ctx, checks) {
		check := checks[i]
		switch {
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case err == nil:
		case errors.Is(err, event.ErrUnknown):
			journal.Record(ctx, journal.Entry{Action: journal.Unknown, What: "cannot check " + check.Name, Reason: err.Error()})
		case IsWarning(err) || check.IgnoredBy(ignored):
			event.Emit(ctx, event.Event{Kind: event.Warned, Check: check.Name, Text: err.Error()})
		default:
			lines = append(lines, fmt.Sprintf("\t[ERROR %s]: %s", check.Name, strings.ReplaceAll(err.Error(), "\n", "\n\t")))
			names = append(names, check.Name)
		}
	}
	if len(lines) == 0 {
		return nil
	}
	names = slices.Compact(names)
	return failure.WithFix(&failure.Error{
		Reason: output.ReasonPreflightFailed, Checks: names, Cause: errors.New("these checks have failed:\n" + strings.Join(lines, "\n")),
	}, "To continue anyway, add --ignore-preflight-errors="+strings.Join(names, ","))
}

// pathName is how kubeadm makes a path part of a check's name.
func pathName(prefix, path string) string { return prefix + "-" + strings.ReplaceAll(path, "/", "-") }

// Failed reports whether a check's result stops a run that does not ignore it.
func Failed(result error) bool {
	return result != nil && !IsWarning(result) && !errors.Is(result, event.ErrUnknown)
}
