package health

import (
	"cmp"
	"context"
	"errors"
	"net"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/phases/addons"
	"github.com/kubeinit/kubeinit/app/util/await"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// addonTimeout is how long a run waits for an addon that has neither come up nor crashed.
const addonTimeout = 20 * time.Second

// ErrNotHere means that an addon has no container on this node.
var ErrNotHere = errors.New("it has not started on this node")

// Addon waits until an addon runs on this node. If it crashes or is slow, Addon only warns,
// since a cluster with a broken addon is still usable.
func (w *Watch) Addon(ctx context.Context, addon string) error {
	return w.addon(ctx, addon, func(context.Context) bool { return false })
}

// CoreDNS is Addon for CoreDNS, whose pods may be given to nodes that have joined meanwhile.
func (w *Watch) CoreDNS(ctx context.Context, cluster *kube.Cluster) error {
	return w.addon(ctx, addons.CoreDNS, func(ctx context.Context) bool {
		deployment := &appsv1.Deployment{ObjectMeta: kube.System(addons.CoreDNS)}
		found, _ := cluster.Get(ctx, deployment) // The next round asks again.
		return found && deployment.Status.ReadyReplicas > 0
	})
}

func (w *Watch) addon(ctx context.Context, addon string, isReadyElsewhere func(context.Context) bool) error {
	err := w.host.Wait(ctx, addon, addonTimeout, func(ctx context.Context) error {
		err := w.DiagnoseAddon(ctx, addon)
		if errors.Is(err, ErrNotHere) && isReadyElsewhere(ctx) {
			return nil
		}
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

// DiagnoseAddon returns a *Failure if an addon's newest container on this node has crashed.
// One that runs must also answer its health check, since it may be about to crash.
func (w *Watch) DiagnoseAddon(ctx context.Context, addon string) error {
	runtime := w.host.Runtime(w.cfg.Node.CRISocket)
	pods, err := runtime.Pods(ctx)
	if err != nil {
		return err
	}
	state := ErrNotHere
	for _, pod := range pods {
		if !pod.Running || pod.Namespace != metav1.NamespaceSystem || !strings.HasPrefix(pod.Name, addon+"-") {
			continue
		}
		containers, err := runtime.Containers(ctx, pod.ID)
		if err != nil || len(containers) == 0 {
			state = cmp.Or(err, state)
			continue
		}
		if containers[0].Running {
			if state = w.probeAddon(ctx, addon, pod); state == nil {
				continue
			}
		}
		// A container in a crash loop is sometimes seen running, so the previous container is checked too.
		for _, container := range containers {
			if !container.Finished.IsZero() && container.ExitCode != 0 {
				failure, _ := explainContainer(addon, container)
				failure.recoverable = failure.recoverable || containers[0].Running && !failure.Permanent
				return failure
			}
		}
	}
	return state
}

func (w *Watch) probeAddon(ctx context.Context, addon string, pod host.Pod) error {
	if addon == addons.CoreDNS {
		address, err := w.host.Runtime(w.cfg.Node.CRISocket).PodAddress(ctx, pod.ID)
		if err != nil {
			return err
		}
		// A pod on the host's network has no address of its own.
		return w.host.Machine.Probe(ctx, "http://"+net.JoinHostPort(cmp.Or(address, w.cfg.Loopback().String()), "8181")+"/ready")
	}
	address, port, err := net.SplitHostPort(w.cfg.KubeProxy.Text("healthzBindAddress"))
	if err != nil {
		address, port = w.cfg.KubeProxy.Text("healthzBindAddress"), "10256"
	}
	if ip := net.ParseIP(address); ip == nil || ip.IsUnspecified() {
		address = w.cfg.Loopback().String()
	}
	return w.host.Machine.Probe(ctx, "http://"+net.JoinHostPort(address, port)+"/livez")
}
