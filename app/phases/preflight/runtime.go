package preflight

import (
	"context"
	"errors"
	"fmt"
	"path"
	"strings"
	"time"

	"github.com/kubeinit/kubeinit/app/util/await"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// How long to wait for a runtime: always, and for longer while systemd says that its unit runs.
const (
	runtimeGrace        = 8 * time.Second
	runtimeStartTimeout = 30 * time.Second
)

// Runtime checks that the container runtime is up. It waits briefly for one that has only just been started, as at boot.
func Runtime(h *host.Host, socket string) Check {
	return Check{Name: "CRI", Run: func(ctx context.Context) error {
		if _, err := awaitRuntime(ctx, h, socket); err != nil && isAbsent(h, socket) && !errors.Is(err, event.ErrUnknown) {
			return errors.New("this host has no container runtime; `kubeinit node prepare` installs containerd, or name another with --cri-socket")
		} else if err != nil {
			return fmt.Errorf("%w; start it, as with `systemctl start containerd`, or name another with --cri-socket", err)
		}
		return nil
	}}
}

// awaitRuntime returns the runtime's last answer. It only reads, so it waits in a dry run too.
func awaitRuntime(ctx context.Context, h *host.Host, socket string) (info host.RuntimeInfo, err error) {
	start := time.Now()
	_ = await.Until(ctx, "the container runtime", runtimeStartTimeout, func(context.Context) error {
		info, err = h.Runtime(socket).Info(ctx)
		if err == nil || errors.Is(err, event.ErrUnknown) || errors.Is(err, errors.ErrUnsupported) || !h.Machine.Privileged() || isAbsent(h, socket) {
			return nil
		}
		if time.Since(start) >= runtimeGrace {
			if unit, _ := h.Services.Status(ctx, strings.TrimSuffix(path.Base(socket), ".sock")); !unit.Running {
				return nil
			}
		}
		return err
	})
	return info, err
}

// isAbsent reports whether a socket is that of a containerd which is not installed.
func isAbsent(h *host.Host, socket string) bool {
	return strings.HasSuffix(socket, "/run/containerd/containerd.sock") && !h.Machine.HasProgram("containerd") && !h.Exists(strings.TrimPrefix(socket, "unix://"))
}
