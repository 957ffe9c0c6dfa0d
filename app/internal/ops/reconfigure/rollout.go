package reconfigure

import (
	"cmp"
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/encryption"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/phases/addons"
	"github.com/kubeinit/kubeinit/app/phases/marknode"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// A change to the Settings goes through up to three stages, each once every node concerned has applied the one before:
// the control planes provide what is new, the clients move to it, and what is no longer used is retired.

// beginRollout notes what the Settings turn off, and where they move the endpoint. fromFile means that Config has a file's ClusterConfiguration.
func (r *applyRun) beginRollout(ctx context.Context, fromFile bool) error {
	was, is := r.Stored, r.Config
	former := &is.Rollout.Former
	if address := is.Settings.VirtualIP; address != was.Settings.VirtualIP {
		if former.VirtualIP != "" && former.VirtualIP != address && was.Settings.VirtualIP != "" {
			return errRolloutUnfinished
		}
		if former.VirtualIP = cmp.Or(was.Settings.VirtualIP, former.VirtualIP); former.VirtualIP == address {
			former.VirtualIP = ""
		}
	}
	if len(is.VirtualIPs()) > 0 {
		if err := r.planMove(fromFile); err != nil {
			return err
		}
	}
	if err := r.checkNotMoving(ctx); err != nil {
		return err
	}
	r.stageClients()
	target := ptr.Deref(is.Rollout.NextEndpoint, is.Cluster.ControlPlaneEndpoint)
	if !r.IsControlPlane() || target != "" || is.Settings.LocalLoadBalancer || !was.TakesControlPlanes() {
		return nil
	}
	controlPlanes, err := kube.List[corev1.Node](ctx, r.Admin, "", metav1.ListOptions{LabelSelector: marknode.ControlPlaneRole})
	if len(controlPlanes) > 1 && (was.Agent.LocalLoadBalancer || is.Rollout.NextEndpoint != nil) {
		return failure.New(output.ReasonInvalidConfiguration, "nodes would reach only one of the cluster's control planes",
			"keep localLoadBalancer or a virtualIP, or give a controlPlaneEndpoint")
	}
	return err
}

var errRolloutUnfinished = failure.New(output.ReasonOperationUnfinished, "the cluster is still moving from a former endpoint or virtual IP",
	"finish that first: run `kubeinit apply` with no file here, and then on the nodes that it names")

// planMove works out the endpoint of a cluster that has or had a virtual IP. Config keeps the stored one for now.
func (r *applyRun) planMove(fromFile bool) error {
	is, rollout := r.Config, &r.Config.Rollout
	present := r.Stored.Cluster.ControlPlaneEndpoint
	planned := ptr.Deref(r.Stored.Rollout.NextEndpoint, present)
	wanted := is.Cluster.ControlPlaneEndpoint
	if !fromFile {
		wanted = planned
	}
	if address := rollout.Former.VirtualIP; address != "" && kubeinit.EndpointHost(wanted) == address {
		if fromFile {
			return failure.New(output.ReasonInvalidConfiguration, "controlPlaneEndpoint is "+address+", which no control plane would hold any more", "remove it, or give another")
		}
		wanted = ""
	}
	switch address := is.Settings.VirtualIP; {
	case wanted != "" || address == "":
	case kubeinit.EndpointHost(planned) == address:
		wanted = planned
	case kubeinit.EndpointHost(present) == address:
		wanted = present
	default:
		wanted = is.EndpointAt(address)
	}
	is.Cluster.ControlPlaneEndpoint, rollout.NextEndpoint = present, nil
	switch {
	case wanted == present && rollout.Former.Endpoint == present:
		rollout.Former.Endpoint = ""
	case wanted == present:
	case rollout.Former.Endpoint != "" && rollout.Former.Endpoint != present:
		return errRolloutUnfinished
	default:
		rollout.NextEndpoint, rollout.Former.Endpoint = &wanted, present
	}
	return nil
}

// stageClients plans how nodes leave the local load balancer: only once the endpoint has finished moving, and for the endpoint in Rollout.Server.
func (r *applyRun) stageClients() {
	was, is := r.Stored, r.Config
	rollout := is.Rollout
	rollout.DropLoadBalancer = was.Agent.LocalLoadBalancer && !is.Settings.LocalLoadBalancer && rollout.NextEndpoint != nil
	is.SetSettings(is.Settings, rollout)
	former := &is.Rollout.Former
	former.LocalLoadBalancer = was.ProvidedAgent().LocalLoadBalancer && !is.Agent.LocalLoadBalancer
	former.KubeletServingCerts = was.ProvidedAgent().KubeletServingCerts && !is.Agent.KubeletServingCerts
	stale := rollout.Server == "" || kubeinit.EndpointHost(rollout.Server) == kubeinit.EndpointHost(former.Endpoint)
	switch {
	case !former.LocalLoadBalancer && former.Endpoint == "":
		is.Rollout.Server = ""
	case stale && rollout.NextEndpoint == nil && r.IsControlPlane():
		is.Rollout.Server = is.Endpoint()
	}
}

// rounds runs the phases, and runs them again for each further stage that is not waiting for another node.
func (r *applyRun) rounds(ctx context.Context, run func(context.Context, []applyPhase) error) error {
	for {
		if err := run(ctx, r.phases()); err != nil {
			return err
		}
		if again, err := r.nextRound(ctx); err != nil || !again {
			return err
		}
	}
}

func (r *applyRun) nextRound(ctx context.Context) (again bool, err error) {
	if !r.IsControlPlane() || !r.Config.Rollout.Unfinished() && r.keys.Goal == "" {
		return false, nil
	}
	// The load balancer may be on its way out, and admin.conf may have moved.
	next := applyRun{Node: *r.In(r.Environment), files: r.files, onlyKeys: r.onlyKeys, advancing: true}
	next.Stored, next.Config, next.Pending, next.Damage = r.Config, new(*r.Config), nil, nil
	// In a dry run, nothing serves the new endpoint.
	if next.Record.Inputs.PatchesDir = r.PatchesDir; r.DryRun {
		next.Admin = r.Admin
	}
	if again, err = next.advanceKeys(ctx); err != nil {
		return false, err
	}
	if !r.onlyKeys {
		next.dropAddedNames()
		advanced, err := next.advanceRollout(ctx)
		if err == nil {
			err = next.derive(ctx)
		}
		if again = again || advanced; err != nil {
			return false, err
		}
	}
	if again {
		*r = next
	}
	return again, nil
}

// advanceKeys reads the keys' state again, since another control plane may have advanced it meanwhile.
func (r *applyRun) advanceKeys(ctx context.Context) (advanced bool, err error) {
	if r.keys, err = encryption.Load(ctx, r.Admin, r.Stored); err != nil || r.keys.Goal == "" {
		return false, err
	}
	r.Config.Settings.EncryptSecrets = r.keys.On()
	lagging, err := r.keys.Lagging(ctx, r.Admin)
	if len(lagging) == 0 {
		r.keys = r.keys.Next()
	}
	return len(lagging) == 0 || slices.Contains(lagging, r.Config.Node.Name), err
}

func (r *applyRun) advanceRollout(ctx context.Context) (advanced bool, err error) {
	rollout := &r.Config.Rollout
	blocking := []string{marknode.PendingControlPlane, marknode.PendingVirtualIP}
	if rollout.NextEndpoint == nil {
		blocking = append(blocking, marknode.PendingAgent, marknode.PendingEndpoint)
	}
	nodes, err := r.Nodes(ctx)
	if err != nil || !rollout.Unfinished() || slices.ContainsFunc(nodes, func(node corev1.Node) bool { return sets.New(marknode.Pending(&node)...).HasAny(blocking...) }) {
		return false, err
	}
	if rollout.NextEndpoint != nil {
		r.Config.Cluster.ControlPlaneEndpoint, rollout.NextEndpoint = *rollout.NextEndpoint, nil
		r.stageClients()
		return true, nil
	}
	if inUse := r.checkFormerAddress(ctx); inUse != nil {
		event.Warn(ctx, "%v", inUse)
		return false, nil
	}
	if rollout.Former.KubeletServingCerts {
		r.Config.Kubelet = r.Config.Kubelet.Clone()
		delete(r.Config.Kubelet, "serverTLSBootstrap")
	}
	rollout.Former, rollout.Server, r.retiring = kubeinit.Former{}, "", true
	return true, nil
}

// checkUnused verifies that what is about to be retired is no longer used.
// The Nodes' marks show that the kubelets have moved, and this function waits until kube-proxy has too.
func (r *applyRun) checkUnused(ctx context.Context) error {
	if err := r.checkRemovedNames(ctx); err != nil || r.Stored.Rollout.Server == "" {
		return err
	}
	return r.Host.Wait(ctx, "kube-proxy to restart on every node", r.Timeouts.UpgradeManifests.Duration, func(ctx context.Context) error {
		return addons.CheckRolledOut(ctx, r.Admin)
	})
}

// unfinished reports whether a stage is left, for a control plane to begin once the other nodes have followed.
func (r *applyRun) unfinished() bool {
	return r.Config.Rollout.Unfinished() || r.keys.Goal != "" || r.IsControlPlane() && r.Config.Agent.Any() && !r.agentEverywhere && !r.onlyKeys
}
