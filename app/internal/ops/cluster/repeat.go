package cluster

import (
	"context"
	"slices"
	"sync"
	"time"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/journal"
	"github.com/kubeinit/kubeinit/app/util/await"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// settleTimeout outlasts an API server's restart, and the entry that a stopped one leaves in the kubernetes Service.
const settleTimeout = 45 * time.Second

// repeatWhile retries run, for up to settleTimeout, while passes reports its error as transient. The timeout does not interrupt run itself.
func repeatWhile(ctx context.Context, what string, passes func(error) bool, run func() error) error {
	return await.Until(ctx, what, settleTimeout, func(context.Context) error {
		err := run()
		if passes(err) {
			return err
		}
		return await.Stop(err)
	})
}

// withoutRepeatedWarnings returns a context for the attempts of one command, which all give the same warnings.
func withoutRepeatedWarnings(ctx context.Context) context.Context {
	var shown sync.Map
	return event.WithSink(journal.Detach(ctx), func(e event.Event) {
		if e.Kind == event.Warned {
			if _, repeated := shown.LoadOrStore(e.Text, true); repeated {
				return
			}
		}
		event.Emit(ctx, e)
	})
}

func hasReason(err error, reasons ...output.Reason) bool {
	return slices.Contains(reasons, failure.Flatten(err).Reason)
}

// isPassing reports whether an error may be transient: a dry run asks the API only once, and may have hit an API server's restart.
func isPassing(err error) bool {
	return hasReason(err, output.ReasonClusterUnreachable, output.ReasonTimeout)
}
