// Package failure gives an error parts that callers can read separately: a stable reason, the phase, the cause and the fix.
package failure

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
)

// Error adds parts to a cause. Any of them may be empty, and an Error may wrap another.
type Error struct {
	Reason output.Reason
	// Phase is the path of the phase that failed.
	Phase string
	// Checks names the preflight checks that failed.
	Checks []string
	Cause  error
	Fix    string
	// separator comes between the cause and the fix.
	separator string
}

func (e *Error) Error() string {
	text := e.Cause.Error() + e.separator + e.Fix
	if top, _, _ := strings.Cut(e.Phase, "/"); top != "" {
		return top + ": " + text
	}
	return text
}

func (e *Error) Unwrap() error { return e.Cause }

// New returns an error that reads "cause; fix".
func New(reason output.Reason, cause, fix string) error {
	return &Error{Reason: reason, Cause: errors.New(cause), Fix: fix, separator: "; "}
}

// Because gives an error a reason, and keeps its text. Because(reason, nil) is nil.
func Because(reason output.Reason, err error) error {
	if err == nil {
		return nil
	}
	return &Error{Reason: reason, Cause: err}
}

// Usage formats the error of a wrong flag or argument.
func Usage(format string, args ...any) error {
	return Because(output.ReasonInvalidArgument, fmt.Errorf(format, args...))
}

// WithFix adds a line that says what to do, in whole sentences. WithFix(nil, fix) is nil.
func WithFix(err error, fix string) error {
	if err == nil {
		return nil
	}
	return &Error{Cause: err, Fix: fix, separator: "\n"}
}

// Resumable adds the advice that re-running the command resumes it where it failed.
func Resumable(err error) error {
	return WithFix(err, "Fix this and re-run the same command. It resumes here; no reset is needed.")
}

// OnHosts is the error of a cluster command, together with the state in which the command left each host.
type OnHosts struct {
	Cause error
	Hosts []output.ClusterMember
}

func (e *OnHosts) Error() string { return e.Cause.Error() }

func (e *OnHosts) Unwrap() error { return e.Cause }

// InPhase names the phase in which an error happened.
func InPhase(path string, err error) error { return &Error{Phase: path, Cause: err} }

// Flatten merges all the Errors that err wraps into one, whose Cause has neither the phase nor the fixes in its text.
// The innermost reason is used, since it is the most specific, and the innermost fix comes first.
func Flatten(err error) Error {
	outer, ok := errors.AsType[*Error](err)
	if !ok {
		return Error{Cause: err}
	}
	flat := Flatten(outer.Cause)
	flat.Reason, flat.Phase = cmp.Or(flat.Reason, outer.Reason), cmp.Or(outer.Phase, flat.Phase)
	flat.Checks = append(flat.Checks, outer.Checks...)
	flat.Fix = strings.TrimSpace(flat.Fix + "\n" + outer.Fix)
	// Other wrappers may have put text around it.
	flat.Cause = errors.New(strings.Replace(err.Error(), outer.Error(), flat.Cause.Error(), 1))
	return flat
}

// FirstLine returns the first line of an error's message, which leaves out any advice added by WithFix, and any quoted log.
func FirstLine(err error) string {
	line, _, _ := strings.Cut(err.Error(), "\n")
	return strings.TrimSuffix(strings.TrimSuffix(line, " It says:"), ".")
}
