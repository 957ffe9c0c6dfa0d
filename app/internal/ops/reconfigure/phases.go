package reconfigure

import (
	"context"
	"errors"
	"fmt"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/encryption"
	"github.com/kubeinit/kubeinit/app/internal/flagfiles"
	"github.com/kubeinit/kubeinit/app/internal/hardening"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	"github.com/kubeinit/kubeinit/app/internal/schedule"
	"github.com/kubeinit/kubeinit/app/phases/addons"
	"github.com/kubeinit/kubeinit/app/phases/agent"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/certs/rotation"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
	"github.com/kubeinit/kubeinit/app/phases/marknode"
	"github.com/kubeinit/kubeinit/app/phases/nodeconfig"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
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
	storesCluster, storesKubelet, storesSettings bool
	// hasStored is set once those documents have been stored.
	hasStored bool
	// agentEverywhere means that every other node has followed the cluster's options for the agent.
	agentEverywhere bool

	// files is the content of the Settings' files. bundle holds their addons, and is nil unless the file has Settings.
	files  flagfiles.Content
	bundle *addons.Bundle
	keys   encryption.State
	// onlyKeys marks a run that changes only the encryption keys.
	onlyKeys bool
	// advancing marks a round after the first, and retiring one that takes away what is no longer used.
	advancing, retiring bool
}

type applyPhase = workflow.Phase[*applyRun]

// phases are those of one round. They run one after another.
func (r *applyRun) phases() []applyPhase {
	changesKeys := func(r *applyRun) bool { return r.keys.Goal != "" || r.advancing }
	keys := applyPhase{Name: "encryption", Short: "Change the keys for Secrets", When: changesKeys, Run: plan.Step((*applyRun).changeKeys)}
	confirm := applyPhase{Name: "confirm-encryption", When: changesKeys, Run: plan.Step((*applyRun).confirmKeys)}
	wait := applyPhase{Name: "wait", Short: "Wait for this node to be healthy", Run: plan.Step((*applyRun).AwaitHealthy)}
	if r.onlyKeys {
		restart := func(ctx context.Context, r *applyRun) error { return r.Replacer().Refresh(ctx, kubeinit.APIServer) }
		return []applyPhase{keys, {Name: "control-plane", Short: "Restart the API server", Run: restart}, wait, confirm}
	}
	var pods []applyPhase
	for _, component := range kubeinit.StaticPods() {
		pods = append(pods, applyPhase{Name: component, Run: plan.ForComponent((*applyRun).replacePod, component)})
	}
	onControlPlane, retiring := (*applyRun).IsControlPlane, func(r *applyRun) bool { return r.retiring }
	return []applyPhase{
		{Name: "images", Short: "Pull the images", When: onControlPlane, Run: plan.Step((*applyRun).pullImages)},
		{Name: "unused", When: retiring, Run: plan.Step((*applyRun).checkUnused)},
		{Name: "permissions", Run: func(ctx context.Context, r *applyRun) error { return certs.RestrictKeys(ctx, r.Host, r.Config) }},
		{Name: "certs", Short: "Change the names in the certificates", When: onControlPlane, Run: plan.Step((*applyRun).ensureCertificates)},
		keys,
		{Name: "control-plane", Short: "Replace the static pods that differ", When: onControlPlane, Phases: pods},
		{Name: "endpoint", Short: "Point the kubeconfigs at a new endpoint", When: func(r *applyRun) bool { return r.IsControlPlane() && r.followsMove() },
			Run: plan.Step((*applyRun).adoptEndpoint)},
		{Name: "agent", Short: "Install or remove the agent", When: func(r *applyRun) bool {
			installed, _ := agent.ReadConfig(r.Host)
			return r.Config.UsesAgent() || installed.Version != 0 || r.retiring
		}, Run: plan.Step((*applyRun).changeAgent)},
		{Name: "kubelet", Short: "Configure the kubelet", Run: plan.Step((*applyRun).replaceKubelet)},
		{Name: "profile", Run: func(ctx context.Context, r *applyRun) error { return hardening.Restrict(ctx, r.Host, r.Config) }},
		{Name: "other-pods", Run: func(ctx context.Context, r *applyRun) error { return r.Replacer().RefreshOthers(ctx) }},
		wait,
		confirm,
		{Name: "timers", Run: plan.Step((*applyRun).changeTimers)},
		{Name: "addon", Short: "Change kube-proxy and CoreDNS", When: onControlPlane, Run: plan.Step((*applyRun).changeAddons)},
		{Name: "manifests", Short: "Apply the Settings' addons", When: func(r *applyRun) bool { return r.bundle != nil }, Run: plan.Step((*applyRun).applyBundle)},
		{Name: "agent-access", When: retiring, Run: plan.Step((*applyRun).revokeAgent)},
		{Name: "upload-config", Short: "Store the configuration", Run: plan.Step((*applyRun).store)},
		{Name: "files", When: onControlPlane, Run: plan.Step((*applyRun).pruneFiles)},
	}
}

func (r *applyRun) replacePod(ctx context.Context, component string) error {
	return r.Replacer().Pod(ctx, component, func(ctx context.Context, h *host.Host) error {
		if err := r.files.Write(ctx, h, r.Config, component); err != nil {
			return err
		}
		return r.ManifestChange(component, true)(ctx, h)
	})
}

func (r *applyRun) pruneFiles(ctx context.Context) error {
	if err := flagfiles.Prune(ctx, r.Host, r.Config); err != nil {
		return err
	}
	return hardening.PruneFiles(ctx, r.Host, r.Config)
}

// changeTimers installs the Settings' timers. It removes timers only if the file or a pending mark shows that
// the Settings have changed, since the stored Settings may otherwise just have been lost.
func (r *applyRun) changeTimers(ctx context.Context) error {
	if err := schedule.Ensure(ctx, r.Host, r.Config); err != nil || r.bundle == nil && len(r.Pending) == 0 {
		return err
	}
	return schedule.Prune(ctx, r.Host, r.Config)
}

func (r *applyRun) applyBundle(ctx context.Context) error {
	if err := r.bundle.Apply(ctx, r.Admin); err != nil {
		return err
	}
	return r.bundle.Prune(ctx, r.Admin, r.Stored.Rollout.AddonObjects)
}

// pullImages pulls only the images that the current manifests do not use yet.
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

// ensureCertificates brings the leaf certificates up to date. It skips the CAs, which are never created on a running cluster.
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

func (r *applyRun) replaceKubelet(ctx context.Context) error {
	from := kubeconfig.Endpoint(r.Host, kubeinit.KubeletKubeconfig)
	to := r.kubeletEndpoint(from)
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
	if r.Stored.KubeProxy != nil {
		present, err := addons.FetchKubeProxy(ctx, r.Admin)
		if err != nil {
			return err
		}
		if present.Meaning() != r.Stored.KubeProxy.Meaning() {
			return fmt.Errorf("ConfigMap kube-system/%s %w", addons.KubeProxy, uploadconfig.ErrChanged)
		}
		if err := r.Replacer().KubeProxy(ctx, r.proxyEndpoint); err != nil {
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

// store saves the configuration in the cluster, and marks the other nodes as pending twice: before, because afterwards nothing shows that the
// configuration has changed, and after, because a node that was applying the earlier one may have cleared its marks meanwhile.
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

// storeDocuments stores the changed documents in an order that lets an interrupted run work out the rest.
// New Settings go before the documents derived from them, and the Settings of a later stage go after.
func (r *applyRun) storeDocuments(ctx context.Context) error {
	settings := func(ctx context.Context) error {
		if !r.storesSettings {
			return nil
		}
		if r.bundle != nil {
			if err := r.files.Store(ctx, r.Admin); err != nil {
				return err
			}
		}
		return r.Revision.StoreSettings(ctx, r.Admin, r.Config)
	}
	others := func(ctx context.Context) (err error) {
		if r.storesKubelet {
			err = r.Revision.StoreKubelet(ctx, r.Admin, r.Config)
		}
		if r.storesCluster && err == nil {
			err = r.Revision.StoreCluster(ctx, r.Admin, &kubeinit.ClusterRuntimeConfig{Cluster: r.Config.Cluster})
		}
		return err
	}
	if r.advancing {
		return plan.InOrder(ctx, others, settings)
	}
	err := plan.InOrder(ctx, settings, others, r.forgetProfile)
	r.hasStored = err == nil
	return err
}

// clearPending removes the pending marks that this run began with, unless the stored configuration has changed again since.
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

// pendingNodes names the nodes that have yet to apply the change. It is empty on a worker, which cannot see the other nodes.
func (r *applyRun) pendingNodes(ctx context.Context) ([]string, error) {
	if !r.IsControlPlane() {
		return []string{}, nil
	}
	marked, err := marknode.PendingNodes(ctx, r.Admin)
	if err != nil {
		return nil, err
	}
	lagging, err := r.keys.Lagging(ctx, r.Admin)
	return sets.List(sets.New(marked...).Insert(lagging...)), err
}
