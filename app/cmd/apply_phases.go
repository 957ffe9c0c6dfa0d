package cmd

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/phases/addons"
	"github.com/kubeinit/kubeinit/app/phases/bootstraptoken/master"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/certs/rotation"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
	"github.com/kubeinit/kubeinit/app/phases/marknode"
	"github.com/kubeinit/kubeinit/app/phases/nodeconfig"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/phases/readdress"
	"github.com/kubeinit/kubeinit/app/phases/uploadconfig"
	"github.com/kubeinit/kubeinit/app/phases/workflow"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/patches"
)

// applyRun is one run of apply, or the plan that diff shows.
type applyRun struct {
	changeRun
	// These say which documents the file has for the cluster to store.
	storesCluster, storesKubelet bool
	// hasStored is set once they are.
	hasStored bool
	// agentEverywhere means that every other node has followed the cluster's options for the agent.
	agentEverywhere bool
}

func (r applyRun) in(w world) *applyRun {
	r.changeRun = *r.changeRun.in(w)
	return &r
}

type applyPhase = workflow.Phase[*applyRun]

// applyPhases is apply. Its phases run one after another.
func applyPhases() []applyPhase {
	var pods []applyPhase
	for _, component := range kubeinit.StaticPods() {
		pods = append(pods, applyPhase{Name: component, Run: func(ctx context.Context, r *applyRun) error {
			return r.replacer().Pod(ctx, component, r.manifestChange(component, true))
		}})
	}
	onControlPlane := (*applyRun).isControlPlane
	return []applyPhase{
		{Name: "images", Short: "Pull the images", When: onControlPlane, Run: step((*applyRun).pullImages)},
		{Name: "permissions", Run: func(ctx context.Context, r *applyRun) error { return certs.RestrictKeys(ctx, r.host, r.cfg) }},
		{Name: "certs", Short: "Change the names in the certificates", When: onControlPlane, Run: step((*applyRun).ensureCertificates)},
		{Name: "control-plane", Short: "Replace the static pods that differ", When: onControlPlane, Phases: pods},
		{Name: "endpoint", Short: "Point the kubeconfigs at a new endpoint", When: (*applyRun).gainsEndpoint, Run: step((*applyRun).adoptEndpoint)},
		{Name: "agent", Short: "Install the agent", When: func(r *applyRun) bool { return r.cfg.Agent.Any() }, Run: step((*applyRun).installAgent)},
		{Name: "kubelet", Short: "Configure the kubelet", Run: step((*applyRun).replaceKubelet)},
		{Name: "wait", Short: "Wait for this node to be healthy", Run: step((*applyRun).awaitHealthy)},
		{Name: "addon", Short: "Change kube-proxy and CoreDNS", When: onControlPlane, Run: step((*applyRun).changeAddons)},
		{Name: "upload-config", Short: "Store the configuration", Run: step((*applyRun).store)},
	}
}

// pullImages pulls only those that no manifest names yet.
func (r *applyRun) pullImages(ctx context.Context) error {
	plan := r.host.Plan()
	var images []string
	for _, component := range kubeinit.StaticPods() {
		if err := r.manifestChange(component, true)(event.Silent(ctx), plan); err != nil {
			return err
		}
		if image := nodeconfig.Image(plan, component); image != nodeconfig.Image(r.host, component) {
			images = append(images, image)
		}
	}
	return preflight.Run(ctx, r.ignored, preflight.Images(r.host, r.cfg.Node, images))
}

// ensureCertificates leaves out the CAs, which a running cluster never needs made.
func (r *applyRun) ensureCertificates(ctx context.Context) error {
	for _, cert := range certs.Table() {
		if cert.Issuer == "" {
			continue
		}
		if err := cert.Ensure(ctx, r.host, r.cfg); err != nil {
			return err
		}
		if err := cert.DropNames(ctx, r.host, r.cfg, r.removedNames(cert)); err != nil {
			return err
		}
	}
	return rotation.EnsureChain(ctx, r.host, r.admin, r.cfg)
}

func (r *applyRun) adoptEndpoint(ctx context.Context) error {
	if err := r.awaitEndpoint(ctx, r.kubeconfig, r.cfg.Endpoint(), r.cfg.Node.Name); err != nil {
		return err
	}
	if err := kubeconfig.Repoint(ctx, r.host, r.stored.Endpoint(), r.cfg.Endpoint(), kubeinit.AdminKubeconfig, kubeinit.SuperAdminKubeconfig); err != nil {
		return err
	}
	return master.RepointClusterInfo(ctx, r.admin, r.cfg.Endpoint())
}

func (r *applyRun) replaceKubelet(ctx context.Context) error {
	from := kubeconfig.Endpoint(r.host, kubeinit.KubeletKubeconfig)
	to := from
	switch {
	case r.isControlPlane() && from == r.cfg.LocalEndpoint():
	case r.cfg.Agent.LocalLoadBalancer:
		to = r.cfg.NodeEndpoint()
	case slices.Contains(r.pending, marknode.PendingEndpoint):
		to = readdress.Endpoint(netip.Addr{}, netip.Addr{}, from, r.cfg.Cluster.ControlPlaneEndpoint)
	}
	if to != from {
		if err := r.awaitEndpoint(ctx, kubeinit.KubeletKubeconfig, to, r.cfg.Node.Name); err != nil {
			return err
		}
	}
	return r.replacer().Kubelet(ctx, func(ctx context.Context, h *host.Host) error {
		if err := kubeconfig.Repoint(ctx, h, from, to, kubeinit.KubeletKubeconfig); err != nil {
			return err
		}
		return r.configureKubelet(ctx, h)
	})
}

// changeAddons touches an addon only if the configuration changes it: operators edit them too.
func (r *applyRun) changeAddons(ctx context.Context) error {
	repatched := func(target string) bool {
		return r.patches.Has(target) && (r.storesCluster || r.patchesDir != r.record.Inputs.PatchesDir)
	}
	repoint := func(endpoint string) string {
		switch {
		case r.cfg.Agent.LocalLoadBalancer && r.agentEverywhere:
			return r.cfg.NodeEndpoint()
		case endpoint == r.stored.Endpoint():
			return r.cfg.Endpoint()
		}
		return endpoint
	}
	if r.stored.KubeProxy != nil {
		present, err := addons.FetchKubeProxy(ctx, r.admin)
		if err != nil {
			return err
		}
		if present.Meaning() != r.stored.KubeProxy.Meaning() {
			return fmt.Errorf("ConfigMap kube-system/%s %w", addons.KubeProxy, uploadconfig.ErrChanged)
		}
		if err := r.replacer().KubeProxy(ctx, repoint); err != nil {
			return err
		}
	}
	if r.stored.KubernetesImage(addons.KubeProxy) != r.cfg.KubernetesImage(addons.KubeProxy) || repatched(patches.KubeProxyDaemonSet) {
		if err := r.updateKubeProxy(ctx); err != nil {
			return err
		}
	}
	if r.stored.CoreDNSImage() != r.cfg.CoreDNSImage() || repatched(patches.CoreDNSDeployment) {
		return r.updateCoreDNS(ctx)
	}
	return nil
}

// updateKubeProxy brings back no addon that has been removed.
func (r *changeRun) updateKubeProxy(ctx context.Context) error {
	if image, err := addons.Image(ctx, r.admin, addons.KubeProxy); image == "" || r.cfg.KubeProxy == nil || r.cfg.Cluster.Proxy.Disabled {
		return err
	}
	return addons.UpdateKubeProxy(ctx, r.admin, r.cfg, r.host.Machine.Environ(), r.patches)
}

func (r *changeRun) updateCoreDNS(ctx context.Context) error {
	if image, err := addons.Image(ctx, r.admin, addons.CoreDNS); image == "" || r.cfg.Cluster.DNS.Disabled {
		return err
	}
	return addons.EnsureCoreDNS(ctx, r.admin, r.cfg, r.patches, func(context.Context) error { return nil })
}

// store marks the other nodes twice. Before, because afterwards nothing says that the configuration has
// changed; and after, because a node that was applying the earlier one may have cleared its marks meanwhile.
func (r *applyRun) store(ctx context.Context) error {
	if r.isControlPlane() {
		mark := func(ctx context.Context) error {
			return marknode.MarkPending(ctx, r.admin, r.cfg.Node.Name, r.changedParts())
		}
		if err := inOrder(ctx, r.checkRevision, mark, r.storeDocuments, mark); err != nil {
			return err
		}
	}
	return inOrder(ctx, r.recordPatches, r.clearPending)
}

func (r *changeRun) checkRevision(ctx context.Context) error { return r.revision.Check(ctx, r.admin) }

func (r *applyRun) storeDocuments(ctx context.Context) (err error) {
	if r.storesKubelet {
		err = r.revision.StoreKubelet(ctx, r.admin, r.cfg)
	}
	if r.storesCluster && err == nil {
		err = r.revision.StoreCluster(ctx, r.admin, r.cfg)
	}
	r.hasStored = err == nil
	return err
}

// clearPending removes the marks that this run began with, unless they stand for a later configuration by now.
func (r *applyRun) clearPending(ctx context.Context) error {
	if err := r.checkRevision(ctx); err != nil || len(r.pending) == 0 {
		return err
	}
	if err := marknode.EditPending(ctx, r.admin, r.cfg.Node.Name, nil, r.pending); err != nil {
		return err
	}
	if err := r.checkRevision(ctx); err != nil {
		return errors.Join(err, marknode.EditPending(ctx, r.admin, r.cfg.Node.Name, r.pending, nil))
	}
	return nil
}

// pendingNodes is empty on a worker, which cannot see the others.
func (r *applyRun) pendingNodes(ctx context.Context) ([]string, error) {
	if !r.isControlPlane() {
		return []string{}, nil
	}
	return marknode.PendingNodes(ctx, r.admin)
}
