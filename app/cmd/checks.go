package cmd

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/controlplane"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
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
	return r.preflightMaking(ctx, r.madeFiles(), images, more...)
}

// preflightMaking is preflight for a run that writes these files itself.
func (r *nodeRun) preflightMaking(ctx context.Context, made, images []string, more ...preflight.Check) error {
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
	checks = append(checks, preflight.NodeIP(r.host, r.cfg), preflight.AddressPlan(r.host, r.cfg), preflight.StrayManifests(r.host, r.cfg))
	checks = append(checks, preflight.Kubelet(r.host, r.cfg, settings, made)...)
	if r.cfg.IsControlPlane() {
		checks = append(checks, preflight.NodeAddress(r.host, r.cfg, ""), preflight.HostFiles(r.host, pods, made))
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

// issuedFiles lists the files that any command makes again from the CAs.
func issuedFiles(cfg *kubeinit.ClusterRuntimeConfig) []string {
	files := []string{controlplane.SignerPath(cfg)}
	for _, cert := range certs.Table() {
		if cert.Issuer != "" {
			files = append(files, cfg.CertPath(cert.File+".crt"), cfg.CertPath(cert.File+".key"))
		}
	}
	return files
}

// madeFiles lists the files that the run writes or downloads, or that another check looks for.
func (r *nodeRun) madeFiles() []string {
	files := []string{r.cfg.CertPath("ca.crt")}
	if !r.cfg.IsControlPlane() {
		return files
	}
	for _, file := range certs.Shared(r.cfg) {
		files = append(files, file.Path)
	}
	return slices.Concat(files, issuedFiles(r.cfg), kubeconfig.Paths())
}

// warnOfProxy belongs to the phases that pass the shell's proxy settings on, which run without preflight too.
func (r *nodeRun) warnOfProxy(ctx context.Context) {
	if !r.inspecting {
		// The check only warns.
		r.proxyWarning.Do(func() { _ = preflight.Run(ctx, nil, preflight.Proxy(r.host, r.cfg)) })
	}
}

// manifestChecks are those of the static pods and the kubelet's settings that cfg gives.
func (r *changeRun) manifestChecks(ctx context.Context, withEtcd bool) ([]preflight.Check, error) {
	pods, err := nodeconfig.StaticPods(r.host, r.cfg, r.patches, r.startup)
	if err != nil {
		return nil, err
	}
	settings, err := kubelet.Configuration(ctx, r.host, r.cfg, r.patches)
	if err != nil {
		return nil, err
	}
	checks := append(preflight.Kubelet(r.host, r.cfg, settings, issuedFiles(r.cfg)), preflight.StrayManifests(r.host, r.cfg))
	if len(pods) == 0 {
		return checks, nil
	}
	running := slices.DeleteFunc(slices.Clone(pods), func(pod *corev1.Pod) bool { return !r.runs(pod.Name) })
	checks = append(checks, preflight.Mounts(pods), preflight.HostFiles(r.host, running, issuedFiles(r.cfg)))
	checks = append(checks, preflight.Webhooks(r.host, r.cfg, pods[0]), preflight.Encryption(r.host, pods[0]))
	if withEtcd && r.runs(kubeinit.Etcd) {
		checks = append(checks, preflight.EtcdPlace(r.host, pods[len(pods)-1]))
	}
	return checks, nil
}
