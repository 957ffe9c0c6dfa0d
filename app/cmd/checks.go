package cmd

import (
	"context"
	"slices"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/phases/nodeconfig"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// basicChecks need no configuration from the cluster, so a join makes them before it waits for one.
func (r *nodeRun) basicChecks(socket string) []preflight.Check {
	checks := []preflight.Check{preflight.Runtime(r.host, socket), preflight.KubeletUnit(r.host)}
	if !r.planning {
		checks = append([]preflight.Check{preflight.Root(r.host)}, checks...)
	}
	return checks
}

// identityChecks refuse a run that would split a cluster.
func (r *nodeRun) identityChecks() []preflight.Check {
	role := preflight.ExistingNode(preflight.RoleConflict(r.state, r.command, r.cfg.IsControlPlane()))
	if r.command == nodestate.Restore {
		// It sets aside whatever etcd's folder holds.
		return []preflight.Check{role}
	}
	return append([]preflight.Check{role}, preflight.EtcdData(r.host, r.cfg, r.state)...)
}

// isSameNode reports whether the identity checks pass by themselves.
func (r *nodeRun) isSameNode(ctx context.Context) bool {
	return !slices.ContainsFunc(preflight.Probe(ctx, r.identityChecks()), preflight.Failed)
}

// preflight makes the checks of any node together with some more, and then pulls images.
func (r *nodeRun) preflight(ctx context.Context, images []string, more ...preflight.Check) error {
	if r.inspecting {
		return nil
	}
	settings, err := kubelet.Configuration(ctx, r.host, r.cfg, r.patches)
	if err != nil {
		return err
	}
	pods, err := nodeconfig.StaticPods(r.host, r.cfg, r.patches, r.controlPlaneOptions().Startup)
	if err != nil {
		return err
	}
	checks := slices.Concat(more, r.identityChecks(), preflight.Host(r.host, r.cfg, settings), preflight.Ports(r.host, r.cfg, settings), preflight.Agent(r.host, r.cfg))
	checks = append(checks, preflight.NodeIP(r.host, r.cfg), preflight.AddressPlan(r.host, r.cfg))
	if r.cfg.IsControlPlane() {
		checks = append(checks, preflight.AdvertiseAddress(r.host, r.cfg), preflight.Mounts(pods), preflight.Webhooks(r.host, r.cfg, pods[0]))
	}
	if err := preflight.Run(ctx, r.ignored, checks...); err != nil {
		return err
	}
	if err := preflight.Run(ctx, r.ignored, preflight.Archives(r.host, r.cfg.Node.CRISocket, r.archives)); err != nil {
		return err
	}
	if r.planning && len(r.archives) > 0 {
		event.Emit(ctx, event.Event{Kind: event.Unknown, Text: "would look for the images once the archives are imported"})
		return nil
	}
	return preflight.Run(ctx, r.ignored, preflight.Images(r.host, r.cfg.Node, images))
}

// warnOfProxy belongs to the phases that pass the shell's proxy settings on, which run without preflight too.
func (r *nodeRun) warnOfProxy(ctx context.Context) {
	if !r.inspecting {
		// The check only warns.
		r.proxyWarning.Do(func() { _ = preflight.Run(ctx, nil, preflight.Proxy(r.host, r.cfg)) })
	}
}

// manifestChecks are those of the static pods that cfg gives.
func (r *changeRun) manifestChecks(withEtcd bool) ([]preflight.Check, error) {
	pods, err := nodeconfig.StaticPods(r.host, r.cfg, r.patches, r.startup)
	if err != nil || len(pods) == 0 {
		return nil, err
	}
	checks := []preflight.Check{preflight.Mounts(pods), preflight.Webhooks(r.host, r.cfg, pods[0]), preflight.Encryption(r.host, pods[0])}
	if withEtcd && r.runs(kubeinit.Etcd) {
		checks = append(checks, preflight.EtcdPlace(r.host, pods[len(pods)-1]))
	}
	return checks, nil
}
