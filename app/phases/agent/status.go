package agent

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/readyz"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/pki"
)

// Await waits until the node's load balancer, if it has one, reaches an API server.
func Await(ctx context.Context, h *host.Host, timeout time.Duration) error {
	if config, err := ReadConfig(h); !config.LocalLoadBalancer {
		return err
	}
	return h.Wait(ctx, "this node's load balancer", timeout, func(ctx context.Context) error { return Diagnose(ctx, h) })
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
