package health

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/internal/readyz"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/util/await"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// Kubelet waits for the kubelet to be healthy.
func (w *Watch) Kubelet(ctx context.Context, timeout time.Duration) error {
	return w.Until(ctx, "the kubelet", timeout, w.probeKubelet)
}

// devicePluginSocket is the last thing that the kubelet's container manager creates as it starts.
const devicePluginSocket = "/var/lib/kubelet/device-plugins/kubelet.sock"

// KubeletSteady waits for a kubelet that has just been started to set up its container manager. Many bad settings make it
// exit at that point, when it already answers health checks. If that point cannot be observed, the kubelet must stay healthy for 3 s.
func (w *Watch) KubeletSteady(ctx context.Context, timeout time.Duration) error {
	const steady = 3 * time.Second
	var start string
	var since time.Time
	return w.Until(ctx, "the kubelet", timeout, func(ctx context.Context) error {
		if err := w.probeKubelet(ctx); err != nil {
			since = time.Time{}
			return err
		}
		if unit, _ := w.host.Services.Status(ctx, kubelet.Unit); since.IsZero() || unit.Invocation != start {
			start, since = unit.Invocation, time.Now()
		}
		if created, _ := w.host.Files.ModTime(devicePluginSocket); created.After(w.since) && created.Before(time.Now()) {
			return nil
		}
		if time.Since(since) < steady {
			return errors.New("it has only just started")
		}
		return nil
	})
}

// ControlPlane waits for the kubelet and for every static pod.
func (w *Watch) ControlPlane(ctx context.Context, timeout time.Duration) error {
	err := w.Kubelet(ctx, timeout)
	for _, component := range kubeinit.StaticPods() {
		if err == nil {
			err = w.Component(ctx, component, timeout)
		}
	}
	return err
}

// probeKubelet asks the kubelet's health port, unless its configuration turns that off.
func (w *Watch) probeKubelet(ctx context.Context) error {
	data, _ := w.host.Read(kubeinit.KubeletConfigFile)
	document, _ := kubeinit.ParseDocument(data)
	port := int(podmanifest.Port(w.cfg.Node.KubeletExtraArgs, "healthz-port", int32(document.Number("healthzPort", 10248))))
	if port == 0 {
		return nil
	}
	address, _ := kubeinit.ArgValue(w.cfg.Node.KubeletExtraArgs, "healthz-bind-address")
	address = cmp.Or(address, document.Text("healthzBindAddress"), "127.0.0.1")
	return w.host.Machine.Probe(ctx, "http://"+net.JoinHostPort(address, strconv.Itoa(port))+"/healthz")
}

// Component waits for a static pod to be ready as its present manifest says. needs are the static
// pods that it depends on. A component that has no manifest is not waited for.
func (w *Watch) Component(ctx context.Context, component string, timeout time.Duration, needs ...string) error {
	if !w.host.Exists(kubeinit.ManifestPath(component)) {
		return nil
	}
	return w.Until(ctx, component, timeout, w.componentProbe(component), append(needs, component)...)
}

// RunsControllers reports whether this node's controller manager leads and has started its controllers, which it then adds to its health checks.
func (w *Watch) RunsControllers(ctx context.Context) bool {
	manifest, _ := podmanifest.Read(w.host, kubeinit.ControllerManager)
	if manifest == nil || len(manifest.Spec.Containers) == 0 || w.host.PassedChecks == nil {
		return false
	}
	return slices.ContainsFunc(w.host.PassedChecks(ctx, healthURL(manifest.Spec.Containers[0])), func(check string) bool { return strings.HasSuffix(check, "-controller") })
}

// Roles returns once this node's API server has its built-in roles, which is up to a second before it is ready.
// With superAdmin, which may be nil, it returns as soon as a new server has begun to create them, because that finishes
// before a client has started. It reports no failure; Component does that.
func (w *Watch) Roles(ctx context.Context, superAdmin *kube.Cluster, timeout time.Duration) error {
	probe := w.componentProbe(kubeinit.APIServer)
	_ = w.host.Wait(event.Silent(ctx), "the API server's roles", timeout, func(ctx context.Context) error {
		if superAdmin != nil {
			glance, cancel := context.WithTimeout(ctx, time.Second)
			defer cancel()
			if found, _ := superAdmin.Get(glance, &rbacv1.ClusterRole{ObjectMeta: metav1.ObjectMeta{Name: "cluster-admin"}}); found {
				return nil
			}
		}
		err := probe(ctx)
		// A server without its roles would refuse an anonymous client, and not tell it that it is not ready.
		if status, ok := errors.AsType[*host.StatusError](err); ok && status.Code == http.StatusInternalServerError {
			return nil
		}
		return err
	})
	return ctx.Err()
}

// componentProbe returns a probe that makes the same request as the kubelet's probe in the static pod's current manifest.
func (w *Watch) componentProbe(component string) await.Probe {
	manifest, unreadable := podmanifest.Read(w.host, component)
	if unreadable == nil && (manifest == nil || len(manifest.Spec.Containers) == 0) {
		unreadable = fmt.Errorf("%s holds no pod", kubeinit.ManifestPath(component))
	}
	return func(ctx context.Context) error {
		if unreadable != nil {
			return await.Stop(unreadable)
		}
		if url := healthURL(manifest.Spec.Containers[0]); url != "" {
			if err := ignoreUnauthorized(w.host.Machine.Probe(ctx, url)); err != nil {
				return err
			}
		}
		// The answer may have come from the pod of an earlier manifest.
		containers, err := w.containers(ctx, component, manifest)
		if err == nil && (len(containers) == 0 || !containers[0].Running) {
			return fmt.Errorf("%s does not run with its current manifest yet", component)
		}
		return err
	}
}

// ignoreUnauthorized accepts the answer of a server that admits no anonymous request: it is up,
// and that is all that can be learnt without a credential.
func ignoreUnauthorized(err error) error {
	switch status, ok := errors.AsType[*host.StatusError](err); {
	case ok && status.Code == http.StatusUnauthorized:
		return nil
	case ok && status.Code == http.StatusForbidden:
		return fmt.Errorf("%w, as an API server does until it has made its roles", err)
	}
	return err
}

func healthURL(container corev1.Container) string {
	probe := cmp.Or(container.ReadinessProbe, container.LivenessProbe)
	if probe == nil || probe.HTTPGet == nil {
		return ""
	}
	get := probe.HTTPGet
	port := get.Port.String()
	for _, named := range container.Ports {
		if named.Name == port {
			port = strconv.Itoa(int(named.ContainerPort))
		}
	}
	return strings.ToLower(cmp.Or(string(get.Scheme), "http")) + "://" + net.JoinHostPort(cmp.Or(get.Host, "127.0.0.1"), port) + get.Path
}

// Endpoint waits for the controlPlaneEndpoint, which the join command and admin.conf depend on.
func (w *Watch) Endpoint(ctx context.Context, timeout time.Duration) error {
	if w.cfg.Endpoint() == w.cfg.LocalEndpoint() {
		return nil
	}
	return w.host.Wait(ctx, "controlPlaneEndpoint "+w.cfg.Endpoint(), timeout, func(ctx context.Context) error {
		if err := ignoreUnauthorized(readyz.Probe(ctx, w.host, w.cfg.Endpoint()).Err); err != nil {
			return fmt.Errorf("%w; it must reach the API server at %s. If kube-vip serves it, run that as a static pod: "+
				"a DaemonSet, as from --addon, cannot start without the endpoint", err, w.cfg.LocalEndpoint())
		}
		return nil
	})
}

// Certificate waits for the kubelet to keep a client certificate of its own.
func (w *Watch) Certificate(ctx context.Context, timeout time.Duration) error {
	return w.Until(ctx, "the kubelet's certificate", timeout, w.explained(func(context.Context) error {
		if _, err := kubelet.Credentials(w.host); err != nil || !w.host.Exists(w.cfg.KubeletClientCertPath()) {
			return errors.New("it has not been issued yet; `kubectl get csr` shows the request")
		}
		return nil
	}, "certificate"))
}

// Node waits for the kubelet to register its Node.
func (w *Watch) Node(ctx context.Context, cluster *kube.Cluster, timeout time.Duration) error {
	return w.Until(ctx, "the kubelet to register Node "+w.cfg.Node.Name, timeout, w.explained(func(ctx context.Context) error {
		found, err := cluster.Get(ctx, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: w.cfg.Node.Name}})
		if err == nil && !found {
			return errors.New("it does not exist yet")
		}
		return err
	}, "register node"))
}
