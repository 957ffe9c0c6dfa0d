package plan

import (
	"cmp"
	"errors"
	"io/fs"
	"strings"
	"syscall"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/journal"
	"github.com/kubeinit/kubeinit/app/phases/health"
	"github.com/kubeinit/kubeinit/app/phases/uploadconfig"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// Describe turns the error of an operation into its document, with secrets masked. changes holds what it had changed by then.
func Describe(err error, changes *journal.Journal) *output.Error {
	parts := failure.Flatten(err)
	described := &output.Error{
		Header: output.NewHeader(output.KindError), Reason: cmp.Or(parts.Reason, classify(err)), Phase: parts.Phase, Checks: parts.Checks,
		Cause: parts.Cause.Error(), Fix: parts.Fix, Changes: Made(changes),
	}
	if component, ok := errors.AsType[*health.Failure](err); ok && described.Reason == output.ReasonComponentFailed {
		described.Cause = strings.Replace(described.Cause, "\n  "+strings.ReplaceAll(component.Advice, "\n", "\n  "), "", 1)
		described.Fix = strings.TrimSpace(component.Advice + "\n" + described.Fix)
	}
	// A script may show the fix alone, and ignoring a check must not be its only advice.
	if advice := "Fix what each check reports, and re-run the same command.\n"; len(parts.Checks) > 0 {
		described.Fix = advice + strings.TrimPrefix(described.Fix, advice)
	}
	if onHosts, ok := errors.AsType[*failure.OnHosts](err); ok {
		described.Hosts = onHosts.Hosts
	}
	described.Cause, described.Fix = event.Redact(described.Cause), event.Redact(cmp.Or(described.Fix, usualFix(described.Reason)))
	described.Changed = len(described.Changes) > 0
	return described
}

// classify finds the reason of an error that was given none.
func classify(err error) output.Reason {
	var timeout interface{ Timeout() bool }
	switch {
	case errors.As(err, new(config.Faults)):
		return output.ReasonInvalidConfiguration
	case errors.As(err, new(*health.Failure)):
		return output.ReasonComponentFailed
	case errors.Is(err, uploadconfig.ErrChanged):
		return output.ReasonConflict
	case errors.Is(err, fs.ErrPermission), apierrors.IsUnauthorized(err), apierrors.IsForbidden(err):
		return output.ReasonPermissionDenied
	case errors.Is(err, syscall.ECONNREFUSED), errors.Is(err, syscall.EHOSTUNREACH), errors.Is(err, syscall.ENETUNREACH):
		return output.ReasonClusterUnreachable
	case errors.As(err, &timeout) && timeout.Timeout():
		return output.ReasonTimeout
	}
	return output.ReasonFailed
}

func usualFix(reason output.Reason) string {
	switch reason {
	case output.ReasonInvalidArgument, output.ReasonNotFound:
		return "Correct the command line, and run it again. --help lists the flags and arguments."
	case output.ReasonInvalidConfiguration:
		return "Correct the configuration, or the flag or argument that sets that field, and re-run the same command. `kubeinit config validate --config FILE` checks a file."
	case output.ReasonNotAControlPlane:
		return "Run the command on a control plane."
	case output.ReasonConflict:
		return "Re-run the same command."
	case output.ReasonClusterUnreachable, output.ReasonTimeout:
		return "Run `kubeinit doctor` on the control plane to see what is wrong, and then re-run the same command."
	}
	return "Fix the cause, and re-run the same command."
}
