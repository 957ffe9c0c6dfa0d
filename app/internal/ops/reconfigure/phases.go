package reconfigure

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	"github.com/kubeinit/kubeinit/app/phases/addons"
	"github.com/kubeinit/kubeinit/app/phases/agent"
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
	node.Node
	// These say which documents the file has for the cluster to store.
	storesCluster, storesKubelet bool
	// hasStored is set once they are.
	hasStored bool
	// agentEverywhere means that every other node has followed the cluster's options for the agent.
	agentEverywhere bool
}

type applyPhase = workflow.Phase[*applyRun]

// phases run one after another.
func phases() []applyPhase {
	var pods []applyPhase
	for _, component := range kubeinit.StaticPods() {
		pods = append(pods, applyPhase{Name: component, Run: func(ctx context.Context, r *applyRun) error {
			return r.Replacer().Pod(ctx, component, r.ManifestChange(component, true))
		}})
	}
	onControlPlane := (*applyRun).IsControlPlane
	return []applyPhase{
		{Name: "images", Short: "Pull the images", When: onControlPlane, Run: plan.Step((*applyRun).pullImages)},
		{Name: "permissions", Run: func(ctx context.Context, r *applyRun) error { return certs.RestrictKeys(ctx, r.Host, r.Config) }},
		{Name: "certs", Short: "Change the names in the certificates", When: onControlPlane, Run: plan.Step((*applyRun).ensureCertificates)},
		{Name: "control-plane", Short: "Replace the static pods that differ", When: onControlPlane, Phases: pods},
		{Name: "endpoint", Short: "Point the kubeconfigs at a new endpoint", When: (*applyRun).gainsEndpoint, Run: plan.Step((*applyRun).adoptEndpoint)},
		{Name: "agent", Short: "Install the agent", When: func(r *applyRun) bool { return r.Config.Agent.Any() }, Run: plan.Step((*applyRun).installAgent)},
		{Name: "kubelet", Short: "Configure the kubelet", Run: plan.Step((*applyRun).replaceKubelet)},
		{Name: "other-pods", Run: func(ctx context.Context, r *applyRun) error { return r.Replacer().RefreshOthers(ctx) }},
		{Name: "wait", Short: "Wait for this node to be healthy", Run: plan.Step((*applyRun).AwaitHealthy)},
		{Name: "addon", Short: "Change kube-proxy and CoreDNS", When: onControlPlane, Run: plan.Step((*applyRun).changeAddons)},
		{Name: "upload-config", Short: "Store the configuration", Run: plan.Step((*applyRun).store)},
	}
}

// pullImages pulls only those that no manifest names yet.
func (r *applyRun) pullImages(ctx context.Context) error {
	dryRun := r.Host.Plan()
	var images []string
	for _, component := range kubeinit.StaticPods() {
		if err := r.ManifestChange(component, true)(event.Silent(ctx), dryRun); err != nil {
			return err
		}
		if image := nodeconfig.Image(dryRun, component); image != nodeconfig.Image(r.Host, component) {
			images = append(images, image)
		}
	}
	return preflight.Run(ctx, r.Ignored, preflight.Images(r.Host, r.Config.Node, images))
}

// ensureCertificates leaves out the CAs, which a running cluster never needs made.
func (r *applyRun) ensureCertificates(ctx context.Context) error {
	for _, cert := range certs.Table() {
		if cert.Issuer == "" {
			continue
		}
		if err := cert.Ensure(ctx, r.Host, r.Config); err != nil {
			return err
		}
		if err := cert.DropNames(ctx, r.Host, r.Config, r.removedNames(cert)); err != nil {
			return err
		}
	}
	return rotation.EnsureChain(ctx, r.Host, r.Admin, r.Config)
}

func (r *applyRun) adoptEndpoint(ctx context.Context) error {
	if err := r.AwaitEndpoint(ctx, r.KubeconfigPath, r.Config.Endpoint(), r.Config.Node.Name); err != nil {
		return err
	}
	if err := kubeconfig.Repoint(ctx, r.Host, r.Stored.Endpoint(), r.Config.Endpoint(), kubeinit.AdminKubeconfig, kubeinit.SuperAdminKubeconfig); err != nil {
		return err
	}
	return master.RepointClusterInfo(ctx, r.Admin, r.Config.Endpoint())
}

func (r *applyRun) installAgent(ctx context.Context) error {
	if r.IsControlPlane() {
		if err := agent.EnsureAccess(ctx, r.Admin, r.Config.Agent); err != nil {
			return err
		}
	}
	info, err := node.ClusterInfo(r.Kubeconfig(node.Access{Path: node.OwnKubeconfig(r.Config)}))
	if err != nil {
		return err
	}
	if err := r.EnsureAgent(ctx, r.Config, info.CA, kubeconfig.Endpoint(r.Host, node.OwnKubeconfig(r.Config)), agent.FetchServers(ctx, r.Admin)...); err != nil {
		return err
	}
	return agent.Await(ctx, r.Host, r.Timeouts.KubernetesAPICall.Duration)
}

func (r *applyRun) replaceKubelet(ctx context.Context) error {
	from := kubeconfig.Endpoint(r.Host, kubeinit.KubeletKubeconfig)
	to := from
	switch {
	case r.IsControlPlane() && from == r.Config.LocalEndpoint():
	case r.Config.Agent.LocalLoadBalancer:
		to = r.Config.NodeEndpoint()
	case slices.Contains(r.Pending, marknode.PendingEndpoint):
		to = readdress.Endpoint(netip.Addr{}, netip.Addr{}, from, r.Config.Cluster.ControlPlaneEndpoint)
	}
	if to != from {
		if err := r.AwaitEndpoint(ctx, kubeinit.KubeletKubeconfig, to, r.Config.Node.Name); err != nil {
			return err
		}
	}
	return r.Replacer().Kubelet(ctx, func(ctx context.Context, h *host.Host) error {
		if err := kubeconfig.Repoint(ctx, h, from, to, kubeinit.KubeletKubeconfig); err != nil {
			return err
		}
		return r.ConfigureKubelet(ctx, h)
	})
}

// changeAddons touches an addon only if the configuration changes it: operators edit them too.
func (r *applyRun) changeAddons(ctx context.Context) error {
	repatched := func(target string) bool {
		return r.Patches.Has(target) && (r.storesCluster || r.PatchesDir != r.Record.Inputs.PatchesDir)
	}
	repoint := func(endpoint string) string {
		switch {
		case r.Config.Agent.LocalLoadBalancer && r.agentEverywhere:
			return r.Config.NodeEndpoint()
		case endpoint == r.Stored.Endpoint():
			return r.Config.Endpoint()
		}
		return endpoint
	}
	if r.Stored.KubeProxy != nil {
		present, err := addons.FetchKubeProxy(ctx, r.Admin)
		if err != nil {
			return err
		}
		if present.Meaning() != r.Stored.KubeProxy.Meaning() {
			return fmt.Errorf("ConfigMap kube-system/%s %w", addons.KubeProxy, uploadconfig.ErrChanged)
		}
		if err := r.Replacer().KubeProxy(ctx, repoint); err != nil {
			return err
		}
	}
	if r.Stored.KubernetesImage(addons.KubeProxy) != r.Config.KubernetesImage(addons.KubeProxy) || repatched(patches.KubeProxyDaemonSet) {
		if err := r.UpdateKubeProxy(ctx); err != nil {
			return err
		}
	}
	if r.Stored.CoreDNSImage() != r.Config.CoreDNSImage() || repatched(patches.CoreDNSDeployment) {
		return r.UpdateCoreDNS(ctx)
	}
	return nil
}

// store marks the other nodes twice. Before, because afterwards nothing says that the configuration has
// changed; and after, because a node that was applying the earlier one may have cleared its marks meanwhile.
func (r *applyRun) store(ctx context.Context) error {
	if r.IsControlPlane() {
		mark := func(ctx context.Context) error {
			return marknode.MarkPending(ctx, r.Admin, r.Config.Node.Name, r.changedParts())
		}
		if err := plan.InOrder(ctx, r.CheckRevision, mark, r.storeDocuments, mark); err != nil {
			return err
		}
	}
	return plan.InOrder(ctx, r.RecordPatches, r.clearPending)
}

func (r *applyRun) storeDocuments(ctx context.Context) (err error) {
	if r.storesKubelet {
		err = r.Revision.StoreKubelet(ctx, r.Admin, r.Config)
	}
	if r.storesCluster && err == nil {
		err = r.Revision.StoreCluster(ctx, r.Admin, r.Config)
	}
	r.hasStored = err == nil
	return err
}

// clearPending removes the marks that this run began with, unless they stand for a later configuration by now.
func (r *applyRun) clearPending(ctx context.Context) error {
	if err := r.CheckRevision(ctx); err != nil || len(r.Pending) == 0 {
		return err
	}
	if err := marknode.EditPending(ctx, r.Admin, r.Config.Node.Name, nil, r.Pending); err != nil {
		return err
	}
	if err := r.CheckRevision(ctx); err != nil {
		return errors.Join(err, marknode.EditPending(ctx, r.Admin, r.Config.Node.Name, r.Pending, nil))
	}
	return nil
}

// pendingNodes is empty on a worker, which cannot see the others.
func (r *applyRun) pendingNodes(ctx context.Context) ([]string, error) {
	if !r.IsControlPlane() {
		return []string{}, nil
	}
	return marknode.PendingNodes(ctx, r.Admin)
}
