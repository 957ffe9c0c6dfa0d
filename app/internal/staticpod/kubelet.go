package staticpod

import (
	"context"
	"errors"
	"fmt"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/phases/health"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/util/await"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// Kubelet makes a change to the kubelet's files, and restarts it if any differs. Its pods keep running.
func (r Replacer) Kubelet(ctx context.Context, change Change) error {
	changes, err := r.changes(ctx, change)
	if err != nil {
		return err
	}
	switch unit, err := r.Host.Services.Status(ctx, kubelet.Unit); {
	case err != nil && !errors.Is(err, host.ErrNoServiceManager):
		return err
	case !changes && !kubelet.NeedsDropIn(unit):
		return change(ctx, r.Host)
	}
	return r.attempt(ctx, r.kubelet(), func(ctx context.Context) error { return change(ctx, r.Host) })
}

// RestartKubelet restarts it as it is, which ends its back-offs.
func (r Replacer) RestartKubelet(ctx context.Context) error {
	event.Act(ctx, "restart %s", kubelet.Unit)
	return r.startKubelet(ctx)
}

// UpgradeKubelet is RestartKubelet for a kubelet of another release, and waits for isReady too. That may restart
// every static pod, so it takes the same care as a restart of etcd.
func (r Replacer) UpgradeKubelet(ctx context.Context, isReady await.Probe) error {
	restart := func() error {
		if err := r.RestartKubelet(ctx); err != nil {
			return err
		}
		return r.Host.Wait(ctx, "the new kubelet", r.Timeout, isReady)
	}
	for _, component := range []string{kubeinit.Etcd, kubeinit.APIServer} {
		if r.Host.Exists(kubeinit.ManifestPath(component)) {
			return r.withLease(ctx, component, restart)
		}
	}
	return restart()
}

func (r Replacer) kubelet() subject {
	return r.onFiles(kubelet.Unit, r.startKubelet, func() []string {
		return []string{kubeinit.KubeletFlagsFile, kubeinit.KubeletInstanceFile, kubeinit.KubeletConfigFile, kubeinit.KubeletKubeconfig}
	})
}

func (r Replacer) startKubelet(ctx context.Context) error {
	// Once its files have changed, an interruption must not keep it running with the earlier ones.
	if err := kubelet.Restart(context.WithoutCancel(ctx), r.Host); err != nil {
		return fmt.Errorf("restart the kubelet: %w", err)
	}
	if err := kubelet.AssumeCurrent(ctx, r.Host); err != nil {
		return err
	}
	// The flags may have moved its health port.
	cfg := *r.Config
	cfg.Node.KubeletExtraArgs, _ = kubelet.Args(r.Host)
	return health.NewWatch(r.Host, &cfg).KubeletSteady(ctx, r.Timeout)
}
