package bootstrap

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/kubeinit/kubeinit/app/internal/cis"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/hardening"
	addonops "github.com/kubeinit/kubeinit/app/internal/ops/addon"
	"github.com/kubeinit/kubeinit/app/internal/schedule"
	"github.com/kubeinit/kubeinit/app/phases/addons"
	"github.com/kubeinit/kubeinit/app/phases/marknode"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

func (r *initRun) installsKubeProxy() bool {
	return !r.Config.Cluster.Proxy.Disabled && (!r.whole() || r.Selection.Includes("addon/kube-proxy"))
}

func (r *initRun) installsCoreDNS() bool {
	return !r.Config.Cluster.DNS.Disabled && (!r.whole() || r.Selection.Includes("addon/coredns"))
}

func (r *initRun) installCoreDNS(ctx context.Context) error {
	if !r.installsCoreDNS() {
		return nil
	}
	return addons.EnsureCoreDNS(ctx, r.Admin, r.Config, r.Patches, r.watchCoreDNS)
}

func (r *initRun) installKubeProxy(ctx context.Context) error {
	if !r.installsKubeProxy() {
		return nil
	}
	r.warnOfProxy(ctx)
	return addons.EnsureKubeProxy(ctx, r.Admin, r.Config, r.Host.Machine.Environ(), r.Patches)
}

// readAddons reads and validates the addon manifests, so that bad ones are refused before the host is changed.
func (r *initRun) readAddons(load kube.Loader) (err error) {
	if len(r.options.AddonPaths) > 0 && !r.Selection.Includes("addon/manifests") {
		return failure.Usage("--addon needs the phase addon/manifests, which is skipped")
	}
	paths := r.options.AddonPaths
	if len(paths) > 0 {
		r.Config.Settings.Addons = nil
	} else if r.Selection.Includes("addon/manifests") || r.Selection.Includes("upload-config/kubeadm") {
		paths = addonops.SettingsPaths(r.options.File)
	}
	if r.bundle, err = addonops.ReadBundle(load, paths); err == nil && r.whole() && r.State.Stage == nodestate.Fresh {
		err = r.bundle.CheckForNewCluster(r.Config.Release())
	}
	switch {
	case len(r.options.AddonPaths) == 0 && err != nil:
		return addonops.InvalidSettings(err)
	case err != nil:
		return failure.Usage("--addon: %w", err)
	case len(r.options.AddonPaths) == 0:
		r.Config.Rollout.AddonObjects = r.bundle.Names()
	}
	return nil
}

// podSecurityCheck warns of addons that would be installed, and never get a pod.
func (r *initRun) podSecurityCheck() preflight.Check {
	return preflight.Check{Name: cis.PodSecurity, Run: func(context.Context) error {
		if !hardening.EnforcesPodSecurity(r.Config) {
			return nil
		}
		if refused := hardening.RefusedManifests(r.bundle.Manifests()); len(refused) > 0 {
			return preflight.Warning(fmt.Errorf("the profile refuses the pods of these addons: %s; %s", strings.Join(refused, ", "), hardening.Exemption))
		}
		return nil
	}}
}

// scheduleSpread installs the timer that moves a CoreDNS replica to a second node. A joining worker is not authorized to move a pod itself.
func (r *initRun) scheduleSpread(ctx context.Context) error {
	job, unfit := schedule.WithBinary(r.Host, schedule.SpreadDNSJob())
	// If the timer cannot be installed, doctor tells the user which command to run.
	if r.whole() && r.State.Stage == nodestate.Established || !r.installsCoreDNS() || unfit != nil {
		return nil //nolint:nilerr // See above.
	}
	if err := job.Ensure(ctx, r.Host); !errors.Is(err, host.ErrNoServiceManager) {
		return err
	}
	return nil
}

func (r *initRun) installBundle(ctx context.Context) error {
	if r.inspecting || r.bundle.IsEmpty() {
		return nil
	}
	return r.bundle.Apply(ctx, r.Admin)
}

func (r *initRun) watchKubeProxy(ctx context.Context) error {
	if !r.installsKubeProxy() || !r.Selection.Includes("wait-control-plane") {
		return nil
	}
	return r.Watch.Addon(ctx, addons.KubeProxy)
}

func (r *initRun) watchCoreDNS(ctx context.Context) error {
	if !r.installsKubeProxy() || !r.Selection.Includes("wait-control-plane") || !r.Selection.Includes("addon-health") {
		return nil
	}
	// CoreDNS tolerates neither a cloud's taint nor the user's own, so it will start elsewhere or later.
	if r.Config.UsesExternalCloud() || slices.ContainsFunc(r.Config.Node.Taints, func(t corev1.Taint) bool { return t.Key != marknode.ControlPlaneRole }) {
		return nil
	}
	// Without a pod network CoreDNS cannot start at all, which is the user's next step and not an error.
	if info, err := r.Host.Runtime(r.Config.Node.CRISocket).Info(ctx); err != nil || !info.NetworkReady {
		return ctx.Err()
	}
	return r.Watch.CoreDNS(ctx, r.Admin)
}
