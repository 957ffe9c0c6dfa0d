package reconfigure

import (
	"context"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/phases/agent"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
	"github.com/kubeinit/kubeinit/app/phases/marknode"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// changeAgent installs, changes or removes the agent.
func (r *applyRun) changeAgent(ctx context.Context) error {
	installed, _ := agent.ReadConfig(r.Host) // A damaged file is replaced.
	provided := r.Config.ProvidedAgent()
	closes := installed.Listens() && !provided.LocalLoadBalancer
	drops := closes || installed.Approves && !provided.KubeletServingCerts || !sets.New(r.Config.VirtualIPs()...).HasAll(installed.VirtualIPs()...)
	told := r.retiring || sets.New(r.Pending...).HasAny(marknode.PendingAgent, marknode.PendingVirtualIP)
	// Remove no feature unless told to: the stored Settings may have been lost, and the cluster may still depend on it.
	if drops && (!told || closes && kubeconfig.Endpoint(r.Host, kubeinit.KubeletKubeconfig) == kubeinit.LocalProxyEndpoint) {
		event.Warn(ctx, "this node's agent does more than the stored Settings ask, and is left as it is; apply Settings that turn its features on, and then off if they are not wanted")
		return nil
	}
	if r.IsControlPlane() {
		if err := agent.GrantAccess(ctx, r.Admin, r.Config); err != nil {
			return err
		}
		// init may have skipped the phase that does this.
		if err := agent.EndFounding(ctx, r.Host); err != nil {
			return err
		}
	}
	if !agent.Needed(r.Config) {
		return agent.Remove(ctx, r.Host)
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

// revokeAgent deletes the cluster's objects for what is retired.
func (r *applyRun) revokeAgent(ctx context.Context) error {
	if err := agent.RevokeAccess(ctx, r.Admin, r.Config); err != nil || r.Stored.Rollout.Former.VirtualIP == "" {
		return err
	}
	return agent.DeleteLease(ctx, r.Admin, r.Stored.Rollout.Former.VirtualIP)
}
