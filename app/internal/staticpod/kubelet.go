package staticpod

import (
	"context"
	"errors"
	"fmt"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/phases/health"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/util/await"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// Kubelet applies a change to the kubelet's files, and restarts the kubelet if any file changes. Its pods keep running.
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

// RestartKubelet restarts the kubelet without changing its files, which ends its back-offs.
func (r Replacer) RestartKubelet(ctx context.Context) error {
	event.Act(ctx, "restart %s", kubelet.Unit)
	return r.startKubelet(ctx)
}

// UpgradeKubelet starts a kubelet of another release, and also waits for isReady. That may restart every static pod, so it takes the same
// precautions as a restart of etcd. If install is not nil it replaces the binary, and a failure restores the previous one.
func (r Replacer) UpgradeKubelet(ctx context.Context, install func(context.Context) error, isReady await.Probe) error {
	s := r.kubelet()
	s.start = func(ctx context.Context) error {
		if err := r.startKubelet(ctx); err != nil {
			return err
		}
		return r.Host.Wait(ctx, "the kubelet's Node", r.Timeout, isReady)
	}
	restart := func() error {
		if install == nil {
			event.Act(ctx, "restart %s", kubelet.Unit)
			return s.start(ctx)
		}
		return r.attempt(ctx, s, func(ctx context.Context) error {
			if binary := r.kubeletBinary(ctx); r.Host.Exists(binary) && !r.Host.Exists(earlierKubelet) {
				if err := host.Copy(r.Host.Files, binary, earlierKubelet, 0o600); err != nil {
					return err
				}
			}
			return install(ctx)
		})
	}
	for _, component := range []string{kubeinit.Etcd, kubeinit.APIServer} {
		if r.Host.Exists(kubeinit.ManifestPath(component)) {
			return r.withLease(ctx, component, restart)
		}
	}
	return restart()
}

// earlierKubelet is a copy of the kubelet's binary, while another is being tried.
const earlierKubelet = nodestate.RollbackDir + "/kubelet.binary"

func (r Replacer) kubeletBinary(ctx context.Context) string {
	unit, _ := r.Host.Services.Status(ctx, kubelet.Unit)
	return kubelet.Binary(r.Host, unit)
}

func (r Replacer) kubelet() subject {
	s := r.onFiles(kubelet.Unit, r.startKubelet, func() []string {
		return []string{kubeinit.KubeletFlagsFile, kubeinit.KubeletInstanceFile, kubeinit.KubeletConfigFile, kubeinit.KubeletKubeconfig}
	})
	writeFiles := s.write
	s.write = func(ctx context.Context, files map[string]string) (err error) {
		if r.Host.Exists(earlierKubelet) {
			err = host.Copy(r.Host.Files, earlierKubelet, r.kubeletBinary(ctx), 0o755)
		}
		return errors.Join(err, writeFiles(ctx, files))
	}
	s.savedApart = earlierKubelet
	return s
}

func (r Replacer) startKubelet(ctx context.Context) error {
	// Once the kubelet's files have changed, an interruption must not leave it running with the old ones.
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
