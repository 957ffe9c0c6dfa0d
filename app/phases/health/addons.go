package health

import (
	"cmp"
	"context"
	"errors"
	"net"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/util/await"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// addonPatience is how long a run lingers over an addon that has neither come up nor crashed.
const addonPatience = 10 * time.Second

// errNotHere means that an addon has no container on this node.
var errNotHere = errors.New("it has not started on this node")

// KubeProxy lingers until kube-proxy serves on this node, and warns if it crashes or is slow.
func (w *Watch) KubeProxy(ctx context.Context) error {
	address, port, err := net.SplitHostPort(w.cfg.KubeProxy.Text("healthzBindAddress"))
	if err != nil {
		address, port = w.cfg.KubeProxy.Text("healthzBindAddress"), "10256"
	}
	if ip := net.ParseIP(address); ip == nil || ip.IsUnspecified() {
		address = w.cfg.Loopback().String()
	}
	return w.linger(ctx, "kube-proxy", func(ctx context.Context) error {
		if err := w.ProbeAddon(ctx, "kube-proxy"); err != nil {
			return err
		}
		return w.host.Machine.Probe(ctx, "http://"+net.JoinHostPort(address, port)+"/livez")
	})
}

// linger turns the end of a wait into a warning: a cluster with a broken addon is still a cluster.
func (w *Watch) linger(ctx context.Context, addon string, probe await.Probe) error {
	err := w.host.Wait(ctx, addon, addonPatience, func(ctx context.Context) error {
		err := probe(ctx)
		if _, crashed := errors.AsType[*Failure](err); crashed {
			return await.Stop(err)
		}
		return err
	})
	if err != nil && ctx.Err() == nil {
		event.Warn(ctx, "%v\n  `kubeinit doctor` checks it again.", err)
	}
	return ctx.Err()
}

// ProbeAddon returns a *Failure if an addon's newest container on this node has crashed.
func (w *Watch) ProbeAddon(ctx context.Context, addon string) error {
	runtime := w.host.Runtime(w.cfg.Node.CRISocket)
	pods, err := runtime.Pods(ctx)
	if err != nil {
		return err
	}
	state := errNotHere
	for _, pod := range pods {
		if !pod.Running || pod.Namespace != metav1.NamespaceSystem || !strings.HasPrefix(pod.Name, addon+"-") {
			continue
		}
		containers, err := runtime.Containers(ctx, pod.ID)
		if err != nil || len(containers) == 0 {
			state = cmp.Or(err, state)
			continue
		}
		if latest := containers[0]; latest.Running {
			state = nil
		} else if !latest.Finished.IsZero() && latest.ExitCode != 0 {
			failure, _ := explainContainer(addon, latest)
			return failure
		}
	}
	return state
}

// CoreDNS warns if CoreDNS crashes on this node as it starts. Without a pod network it cannot
// start at all, which is the user's next step and no fault.
func (w *Watch) CoreDNS(ctx context.Context, ready await.Probe) error {
	if info, err := w.host.Runtime(w.cfg.Node.CRISocket).Info(ctx); err != nil || !info.NetworkReady {
		return ctx.Err()
	}
	return w.linger(ctx, "coredns", func(ctx context.Context) error {
		state := w.ProbeAddon(ctx, "coredns")
		if _, crashed := errors.AsType[*Failure](state); crashed {
			return state
		}
		if err := ready(ctx); err != nil {
			return cmp.Or(state, err)
		}
		return nil
	})
}
