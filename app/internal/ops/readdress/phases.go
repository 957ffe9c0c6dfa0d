package readdress

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	"github.com/kubeinit/kubeinit/app/internal/staticpod"
	"github.com/kubeinit/kubeinit/app/phases/addons"
	"github.com/kubeinit/kubeinit/app/phases/agent"
	"github.com/kubeinit/kubeinit/app/phases/bootstraptoken/master"
	"github.com/kubeinit/kubeinit/app/phases/etcd"
	"github.com/kubeinit/kubeinit/app/phases/health"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/readdress"
	"github.com/kubeinit/kubeinit/app/phases/workflow"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
)

func phases() []workflow.Phase[*readdressRun] {
	onControlPlane := func(r *readdressRun) bool { return r.Config.IsControlPlane() }
	return []workflow.Phase[*readdressRun]{
		{Name: "kubelet", Short: "Point the kubelet at the API", When: func(r *readdressRun) bool { return !onControlPlane(r) }, Run: plan.Step((*readdressRun).moveWorker)},
		{Name: "files", Short: "Rewrite the certificates, kubeconfigs and manifests", When: onControlPlane, Run: plan.Step((*readdressRun).moveFiles)},
		{Name: "etcd", Short: "Move this node's etcd member", When: onControlPlane, Run: plan.Step((*readdressRun).moveMember)},
		{Name: "wait-control-plane", Short: "Wait for the control plane", When: onControlPlane, Run: func(ctx context.Context, r *readdressRun) error {
			return health.NewWatch(r.Host, r.Config).ControlPlane(ctx, r.replacer().Timeout)
		}},
		{Name: "configmaps", Short: "Rewrite the ConfigMaps", When: onControlPlane, Run: plan.Step((*readdressRun).moveCluster)},
	}
}

func (r *readdressRun) replacer() staticpod.Replacer {
	return staticpod.Replacer{Host: r.Host, Config: r.Config, Dial: r.DialEtcd, Timeout: node.DefaultTimeouts().ControlPlaneComponentHealthCheck.Duration}
}

func (r *readdressRun) moveWorker(ctx context.Context) error {
	m := r.move
	if err := r.AwaitEndpoint(ctx, kubeinit.KubeletKubeconfig, m.ToEndpoint, r.Config.Node.Name); err != nil {
		return err
	}
	// The kubelet stays with its own load balancer, which learns the other servers from this one.
	if m.FromEndpoint == kubeinit.LocalProxyEndpoint && m.ToEndpoint != m.FromEndpoint {
		if err := agent.AddServer(ctx, r.Host, m.ToEndpoint); err != nil {
			return err
		}
		m.ToEndpoint = m.FromEndpoint
	}
	if err := r.Host.KeepCopies(r.previousDir, kubeinit.KubeletKubeconfig, kubeinit.KubeletFlagsFile, kubeinit.KubeletConfigFile); err != nil {
		return err
	}
	m.WarnOfOthers(ctx, r.Host)
	err := r.replacer().Kubelet(ctx, func(ctx context.Context, h *host.Host) error {
		if err := kubeconfig.Repoint(ctx, h, m.FromEndpoint, m.ToEndpoint, kubeinit.KubeletKubeconfig); err != nil {
			return err
		}
		return m.KubeletSettings(ctx, h)
	})
	if err != nil {
		return err
	}
	return r.replacer().RefreshOthers(ctx)
}

func (r *readdressRun) moveFiles(ctx context.Context) error {
	m, replacer := r.move, r.replacer()
	var abandoned []string
	for _, move := range r.abandoned {
		abandoned = append(abandoned, move.From.String()+"="+move.FromEndpoint)
	}
	err := nodestate.UpdateRecord(ctx, r.Host, func(record *nodestate.Record) {
		record.Unfinished = nodestate.Readdress
		record.Recovery = nodestate.Recovery{
			Aside: r.previousDir, FormerAddress: m.From.String(), Address: m.To.String(), FormerEndpoint: m.FromEndpoint, Endpoint: m.Given,
			Abandoned: strings.Join(abandoned, " "),
		}
	})
	if err == nil && slices.ContainsFunc(r.moves(), func(m readdress.Move) bool { return m.From != m.To }) {
		err = replacer.Halt(ctx)
	}
	if err != nil {
		return err
	}
	if err := agent.AddServer(ctx, r.Host, netip.AddrPortFrom(m.To, uint16(r.Config.LocalAPIEndpoint.BindPort)).String()); err != nil {
		return err
	}
	for _, move := range r.moves() {
		move.WarnOfOthers(ctx, r.Host)
		if err := move.Host(ctx, r.Host, r.Config, r.previousDir); err != nil {
			return err
		}
	}
	return plan.InOrder(ctx, replacer.RestartKubelet, replacer.RefreshAll)
}

func (r *readdressRun) moveMember(ctx context.Context) error {
	// Tell the other members the new address first: a member that is far behind becomes ready only once the leader can reach it.
	// If none answers, the member itself is told below.
	if local, _ := etcd.ReadLocal(r.Host); local != nil && !r.DryRun {
		asked, cancel := context.WithTimeout(event.Silent(ctx), node.QuickTimeout)
		others, _ := etcd.Endpoints(asked, r.Cluster(node.Access{Path: kubeinit.AdminKubeconfig}))
		if cancel(); len(others) > 1 || len(local.Endpoints) > 1 {
			for _, move := range r.moves() {
				_ = move.Member(event.Silent(ctx), r.Host, r.DialEtcd, node.QuickTimeout, others...)
			}
		}
	}
	if err := health.NewWatch(r.Host, r.Config).Component(ctx, kubeinit.Etcd, r.replacer().Timeout); err != nil {
		return err
	}
	for _, move := range r.moves() {
		if err := move.Member(ctx, r.Host, r.DialEtcd, node.DefaultTimeouts().EtcdAPICall.Duration); err != nil {
			return err
		}
	}
	return nil
}

// moveCluster rewrites the cluster's ConfigMaps. It uses this node's own API server, since a load balancer may not know the new address yet.
func (r *readdressRun) moveCluster(ctx context.Context) error {
	own := r.move.To
	if r.DryRun {
		// In a dry run the API server is still at its old address.
		own = r.move.From
	}
	admin := r.Cluster(node.Access{Path: kubeinit.AdminKubeconfig, Server: netip.AddrPortFrom(own, uint16(r.Config.LocalAPIEndpoint.BindPort)).String()})
	if r.DryRun && !r.Host.Machine.OwnsAddress(own) {
		return fmt.Errorf("the ConfigMaps %w", event.ErrUnknown)
	}
	for _, move := range r.abandoned {
		if _, err := move.Cluster(ctx, admin, r.Config, r.Host.Machine.Now()); err != nil {
			return err
		}
		// An interrupted run may have repointed kube-proxy and cluster-info, but not yet the stored endpoint by which Move.Cluster finds them.
		if move.FromEndpoint != move.ToEndpoint {
			if err := addons.RepointKubeProxy(ctx, admin, move.FromEndpoint, move.ToEndpoint, r.Host.Machine.Now()); err != nil {
				return err
			}
			if err := master.RepointClusterInfo(ctx, admin, move.ToEndpoint); err != nil {
				return err
			}
		}
	}
	var err error
	if r.move, err = r.move.Cluster(ctx, admin, r.Config, r.Host.Machine.Now()); err != nil {
		return err
	}
	return nodestate.UpdateRecord(ctx, r.Host, func(record *nodestate.Record) { record.Unfinished, record.Recovery = "", nodestate.Recovery{} })
}
