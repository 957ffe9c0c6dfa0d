package agent

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/readyz"
	"github.com/kubeinit/kubeinit/app/util/await"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/pki"
)

// Await waits until the agent, if it is installed, stays up, and its load balancer reaches an API server.
func Await(ctx context.Context, h *host.Host, timeout time.Duration) error {
	const steady, maxFailedStarts = 500 * time.Millisecond, 3
	config, err := ReadConfig(h)
	if config.Version == 0 {
		return err
	}
	what := "the agent"
	if config.LocalLoadBalancer {
		what = "this node's load balancer"
	}
	var start string
	var since time.Time
	failed := map[string]bool{}
	return h.Wait(ctx, what, timeout, func(ctx context.Context) error {
		unit, _ := h.Services.Status(ctx, Unit) // Diagnose reports the error.
		if unit.Crashed {
			failed[unit.Invocation] = true
		}
		if since.IsZero() || !unit.Running || unit.Invocation != start {
			start, since = unit.Invocation, time.Now()
		}
		switch err := Diagnose(ctx, h); {
		case err != nil && len(failed) >= maxFailedStarts:
			return await.Stop(failure.Because(output.ReasonComponentFailed, err))
		case err != nil || config.LocalLoadBalancer || time.Since(since) >= steady:
			return err
		}
		return errors.New("it has only just started")
	})
}

// Diagnose says why the agent does not do its job on this node, or returns nil.
func Diagnose(ctx context.Context, h *host.Host) error {
	config, err := ReadConfig(h)
	if err != nil {
		return err
	}
	unit, err := h.Services.Status(ctx, Unit)
	if err == nil && !unit.Running {
		log, _ := h.Services.Log(ctx, unit.Invocation)
		return fmt.Errorf("%s is not running; `systemctl start %[1]s` starts it, and `journalctl -u %[1]s` has its log%s", Unit, strings.Join(append([]string{""}, log[max(len(log)-1, 0):]...), ": "))
	}
	if err != nil || !config.LocalLoadBalancer {
		return err
	}
	if answer := readyz.Probe(ctx, h, kubeinit.LocalProxyEndpoint); answer.Unreachable() {
		known, _ := Servers(h)
		return fmt.Errorf("%w; the API servers that it knows are %s", answer.Err, strings.Join(known, ", "))
	}
	return nil
}

// Balances reports whether this node's load balancer is listening, for the cluster that has one of these CAs.
func Balances(h *host.Host, ca []byte) bool {
	config, _ := ReadConfig(h)
	trusted, _ := h.Read(caPath)
	return config.LocalLoadBalancer && pki.SharesCert(trusted, ca) && h.Machine.PortHolder(kubeinit.LocalProxyPort) != nil
}
