package cmd

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/phases/controlplane"
	"github.com/kubeinit/kubeinit/app/phases/etcd"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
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
	return append([]preflight.Check{role}, preflight.EtcdData(r.host, r.cfg, r.state)...)
}

// isSameNode reports whether the identity checks pass by themselves.
func (r *nodeRun) isSameNode(ctx context.Context) bool {
	return !slices.ContainsFunc(preflight.Probe(ctx, r.identityChecks()), preflight.Failed)
}

// staticPods renders this node's manifests, the API server's first, which also shows that the patches apply.
func (r *nodeRun) staticPods() ([]*corev1.Pod, error) {
	if !r.cfg.IsControlPlane() {
		return nil, nil
	}
	var pods []*corev1.Pod
	for _, component := range []string{kubeinit.APIServer, kubeinit.ControllerManager, kubeinit.Scheduler} {
		pod, err := controlplane.Pod(r.host, r.cfg, component, r.controlPlaneOptions())
		if err != nil {
			return nil, err
		}
		pods = append(pods, pod)
	}
	if r.cfg.Cluster.Etcd.Local == nil {
		return pods, nil
	}
	pod, err := etcd.Pod(r.cfg, r.etcdOptions())
	return append(pods, pod), err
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
	pods, err := r.staticPods()
	if err != nil {
		return err
	}
	checks := slices.Concat(more, r.identityChecks(), preflight.Host(r.host, r.cfg, settings), preflight.Ports(r.host, r.cfg, settings))
	checks = append(checks, preflight.NodeIP(r.host, r.cfg), preflight.AddressPlan(r.host, r.cfg))
	if r.cfg.IsControlPlane() {
		checks = append(checks, preflight.AdvertiseAddress(r.host, r.cfg), preflight.Mounts(pods), preflight.Webhooks(r.host, r.cfg, pods[0]))
	}
	if err := preflight.Run(ctx, r.ignored, checks...); err != nil {
		return err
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
