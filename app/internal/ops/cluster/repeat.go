package cluster

import (
	"context"
	"slices"
	"time"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/util/await"
)

// settleTimeout outlasts an API server's restart, and the entry that a stopped one leaves in the kubernetes Service.
const settleTimeout = 45 * time.Second

// repeatWhile repeats a node's command while it fails in a way that soon passes. The command itself may take any time.
func repeatWhile(ctx context.Context, what string, passes func(error) bool, run func() error) error {
	return await.Until(ctx, what, settleTimeout, func(context.Context) error {
		err := run()
		if passes(err) {
			return err
		}
		return await.Stop(err)
	})
}

func hasReason(err error, reasons ...output.Reason) bool {
	return slices.Contains(reasons, failure.Flatten(err).Reason)
}

// isPassing reports whether a dry run, which asks the API only once, may have met a restart.
func isPassing(err error) bool {
	return hasReason(err, output.ReasonClusterUnreachable, output.ReasonTimeout)
}
