package certs

import (
	"context"
	"errors"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	"github.com/kubeinit/kubeinit/app/internal/readyz"
	"github.com/kubeinit/kubeinit/app/internal/staticpod"
	"github.com/kubeinit/kubeinit/app/phases/certs/renewal"
	"github.com/kubeinit/kubeinit/app/phases/health"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// restartHolders restarts the components that still use a renewed file.
// A kubelet that gets a new client certificate is restarted even without --restart, since it has none that works.
func (r *renewRun) restartHolders(ctx context.Context) (err error) {
	if !r.restart && r.kubeletSteps == nil {
		return nil
	}
	if r.Config.Node.CRISocket, err = config.CRISocket(ctx, r.Host, ""); err != nil {
		return err
	}
	timeout := node.DefaultTimeouts().ControlPlaneComponentHealthCheck.Duration
	replacer := staticpod.Replacer{Host: r.Host, Config: r.Config, Dial: r.DialEtcd, Timeout: timeout, Only: renewal.Paths(r.Config)}
	// A scheduled run that changed nothing leaves the node alone, whether or not the node is healthy.
	if !r.renewed && r.within.Given() && !replacer.HasWork(ctx) {
		return nil
	}
	state, _ := nodestate.Classify(r.Host)
	unit, err := r.Host.Services.Status(ctx, kubelet.Unit)
	if err != nil && !errors.Is(err, host.ErrNoServiceManager) {
		return err
	}
	if state.Command != "" || !unit.Running && !unit.Crashed {
		event.Warn(ctx, "nothing is restarted: the kubelet has been stopped, or another command has not finished on this host")
		r.restart, r.outdated = false, r.outdated || r.kubeletSteps != nil
		return r.renewKubelet(ctx, r.Host)
	}
	if err := replacer.Kubelet(ctx, r.renewKubelet); err != nil || !r.restart {
		return err
	}
	if !r.Config.IsControlPlane() {
		return replacer.Settle(ctx)
	}
	if r.DryRun {
		return plan.InOrder(ctx, replacer.Settle, replacer.RefreshAll)
	}
	watch := health.NewWatch(r.Host, r.Config)
	failing := watch.Diagnose(ctx, kubeinit.APIServer) != nil
	if replacer.Cluster, err = r.findLeaseKeeper(ctx, watch); err != nil {
		return failure.WithFix(err, "Nothing was restarted, since another control plane may be restarting now. Fix this and re-run the same command.")
	}
	if replacer.Cluster != nil {
		if err := plan.InOrder(ctx, replacer.Settle, replacer.RefreshAll); err != nil || !failing {
			return err
		}
	} else if err := replacer.StopOutdated(ctx); err != nil {
		return err
	}
	return revive(ctx, replacer, watch)
}

// findLeaseKeeper returns a client through which to acquire the restart Lease. It returns nil without an error only if this node's API
// server is certainly not serving, so that restarting it disrupts nothing. A refusal or a timeout does not prove that.
func (r *renewRun) findLeaseKeeper(ctx context.Context, watch *health.Watch) (cluster *kube.Cluster, err error) {
	once := r.sys.Real(0)
	err = r.Host.Wait(ctx, "the cluster", node.DefaultTimeouts().KubernetesAPICall.Duration, func(ctx context.Context) (err error) {
		var refused bool
		for _, load := range []kube.Loader{r.Kubeconfig(node.Access{Path: r.source.Kubeconfig, Balanced: true}), r.Kubeconfig(node.Access{Path: r.source.Kubeconfig, Server: r.Config.LocalEndpoint()})} {
			asked, cancel := context.WithTimeout(ctx, node.QuickTimeout)
			_, err = once.Connect(load).Get(asked, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: r.Config.Node.Name}})
			if cancel(); err == nil {
				cluster = r.Connect(load)
				return nil
			}
			refused = refused || apierrors.IsUnauthorized(err) || apierrors.IsForbidden(err)
		}
		if !refused && r.apiServerIsDown(ctx, watch) {
			return nil
		}
		return err
	})
	return cluster, err
}

func (r *renewRun) apiServerIsDown(ctx context.Context, watch *health.Watch) bool {
	if running, err := watch.Running(ctx, kubeinit.APIServer); running == nil {
		return err == nil
	}
	return readyz.Probe(ctx, r.Host, r.Config.LocalEndpoint()).Failing()
}

// revive restarts the kubelet to end the back-offs of a failing control plane, and waits for the control plane to be healthy.
func revive(ctx context.Context, replacer staticpod.Replacer, watch *health.Watch) error {
	if err := replacer.RestartKubelet(ctx); err != nil {
		return err
	}
	err := watch.Component(ctx, kubeinit.Etcd, loneEtcdTimeout)
	if running, _ := watch.Running(ctx, kubeinit.Etcd); err != nil && running != nil {
		event.Warn(ctx, "this node is ready, but etcd has no quorum yet: run the same command on the other control planes")
		return nil
	}
	if err != nil {
		return err
	}
	return watch.ControlPlane(ctx, replacer.Timeout)
}
