package bootstrap

import (
	"context"
	"slices"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/internal/schedule"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/phases/nodeconfig"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// BasicChecks returns the checks that need no configuration from the cluster, so that a join can run them before it waits for one.
func (r *Setup) BasicChecks(socket string) []preflight.Check {
	checks := []preflight.Check{preflight.Runtime(r.Host, socket), preflight.KubeletUnit(r.Host)}
	if !r.DryRun {
		checks = append([]preflight.Check{preflight.Root(r.Host)}, checks...)
	}
	return checks
}

// identityChecks returns the checks of the host's role and etcd data. They refuse a run that would split a cluster.
func (r *Setup) identityChecks() []preflight.Check {
	role := preflight.ExistingNode(preflight.RoleConflict(r.State, r.command, r.Config.IsControlPlane()))
	if r.command == nodestate.Restore {
		// A restore moves away whatever is in etcd's directory, so the data needs no check.
		return []preflight.Check{role}
	}
	return append([]preflight.Check{role}, preflight.EtcdData(r.Host, r.Config, r.State)...)
}

// isSameNode reports whether the identity checks pass without any being ignored.
func (r *Setup) isSameNode(ctx context.Context) bool {
	return !slices.ContainsFunc(preflight.Probe(ctx, r.identityChecks()), preflight.Failed)
}

// Preflight runs the checks that every node needs, together with the given ones, and then pulls images.
func (r *Setup) Preflight(ctx context.Context, images []string, more ...preflight.Check) error {
	return r.preflightMaking(ctx, r.madeFiles(), images, more...)
}

// preflightMaking is Preflight with an explicit list of the files that the run creates itself, and that therefore need not exist yet.
func (r *Setup) preflightMaking(ctx context.Context, made, images []string, more ...preflight.Check) error {
	if r.inspecting {
		return nil
	}
	settings, err := kubelet.Configuration(ctx, r.Host, r.Config, r.Patches)
	if err != nil {
		return err
	}
	pods, err := nodeconfig.StaticPods(r.Host, r.Config, r.Patches, r.controlPlaneOptions().Startup)
	if err != nil {
		return err
	}
	checks := slices.Concat(more, r.identityChecks(), preflight.Host(r.Host, r.Config, settings), preflight.Ports(r.Host, r.Config, settings), preflight.Agent(r.Host, r.Config))
	checks = append(checks, preflight.NodeIP(r.Host, r.Config), preflight.AddressPlan(r.Host, r.Config), preflight.StrayManifests(r.Host, r.Config), schedule.Check(r.Host, r.Config))
	checks = append(checks, preflight.Kubelet(r.Host, r.Config, settings, made)...)
	if r.Config.IsControlPlane() {
		checks = append(checks, preflight.NodeAddress(r.Host, r.Config, ""), preflight.HostFiles(r.Host, pods, made))
		checks = append(checks, preflight.AdvertiseAddress(r.Host, r.Config), preflight.Mounts(pods), preflight.Webhooks(r.Host, r.Config, pods[0]))
	}
	if err := preflight.Run(ctx, r.Ignored, checks...); err != nil {
		return err
	}
	if err := preflight.Run(ctx, r.Ignored, preflight.Archives(r.Host, r.Config.Node.CRISocket, r.archives)); err != nil {
		return err
	}
	if r.DryRun && len(r.archives) > 0 {
		event.Emit(ctx, event.Event{Kind: event.Unknown, Text: "would look for the images once the archives are imported"})
		return nil
	}
	// A restore runs these checks before it asks for confirmation, and pulls images in a separate phase.
	if err := preflight.Run(ctx, r.Ignored, preflight.Images(r.Host, r.Config.Node, images)); err != nil || r.command == nodestate.Restore {
		return err
	}
	return preflight.Run(ctx, r.Ignored, preflight.SandboxImage(r.Host, r.Config))
}

// madeFiles lists the files that the run writes or downloads, or that another check looks for.
func (r *Setup) madeFiles() []string {
	files := []string{r.Config.CertPath("ca.crt")}
	if !r.Config.IsControlPlane() {
		return files
	}
	for _, file := range certs.Shared(r.Config) {
		files = append(files, file.Path)
	}
	return slices.Concat(files, node.IssuedFiles(r.Config), kubeconfig.Paths(), r.Config.SettingsFiles(kubeinit.StaticPods()...))
}

// warnOfProxy runs the proxy check once. The phases that pass on the shell's proxy variables call it, since they can run without preflight.
func (r *Setup) warnOfProxy(ctx context.Context) {
	if !r.inspecting {
		// The check only warns.
		r.proxyWarning.Do(func() { _ = preflight.Run(ctx, nil, preflight.Proxy(r.Host, r.Config)) })
	}
}
