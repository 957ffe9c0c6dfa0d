package reconfigure

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/phases/bootstraptoken/master"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
	"github.com/kubeinit/kubeinit/app/phases/marknode"
	"github.com/kubeinit/kubeinit/app/phases/readdress"
	"github.com/kubeinit/kubeinit/app/util/token/clusterinfo"
)

// followsMove reports whether this node's clients have an endpoint to move to.
func (r *applyRun) followsMove() bool {
	return r.movesClients() || slices.Contains(r.Pending, marknode.PendingEndpoint)
}

// adoptEndpoint points cluster-info and the administrators' kubeconfigs at the new endpoint. It skips a kubeconfig that was pointed elsewhere by hand.
func (r *applyRun) adoptEndpoint(ctx context.Context) error {
	to := r.Config.Endpoint()
	if err := r.AwaitEndpoint(ctx, r.KubeconfigPath, to, r.Config.Node.Name); err != nil {
		return err
	}
	// cluster-info goes first, since it is what shows that a move has begun.
	if r.movesClients() {
		if err := master.RepointClusterInfo(ctx, r.Admin, to); err != nil {
			return err
		}
	}
	former := *r.Config
	former.Cluster.ControlPlaneEndpoint = r.Config.Rollout.Former.Endpoint
	for _, from := range []string{r.Stored.Endpoint(), former.Endpoint()} {
		if from == to {
			continue
		}
		if err := kubeconfig.Repoint(ctx, r.Host, from, to, kubeinit.AdminKubeconfig, kubeinit.SuperAdminKubeconfig); err != nil {
			return err
		}
	}
	return nil
}

// checkNotMoving refuses to call off a move once an interrupted run has begun to point clients at the next endpoint.
func (r *applyRun) checkNotMoving(ctx context.Context) error {
	next := r.Stored.Rollout.NextEndpoint
	if next == nil || !r.IsControlPlane() || *next == r.Stored.Cluster.ControlPlaneEndpoint || ptr.Equal(next, r.Config.Rollout.NextEndpoint) {
		return nil
	}
	configMap := &corev1.ConfigMap{ObjectMeta: clusterinfo.Meta()}
	if found, err := r.Admin.Get(ctx, configMap); !found {
		return err
	}
	info, err := clusterinfo.FromConfigMap(configMap)
	published := kubeinit.EndpointHost(strings.TrimPrefix(info.Server, "https://"))
	if published == kubeinit.EndpointHost(*next) || *next == "" && published != kubeinit.EndpointHost(r.Stored.Cluster.ControlPlaneEndpoint) {
		return errRolloutUnfinished
	}
	return err
}

// checkFormerAddress fails while the endpoint's name resolves to a virtual IP that is to be retired.
func (r *applyRun) checkFormerAddress(ctx context.Context) error {
	address, name := r.Config.Rollout.Former.VirtualIP, kubeinit.EndpointHost(r.Config.Cluster.ControlPlaneEndpoint)
	if address == "" || name == "" {
		return nil
	}
	if found, _ := net.DefaultResolver.LookupHost(ctx, name); slices.Contains(found, address) {
		return fmt.Errorf("controlPlaneEndpoint %s resolves to %s, so the control planes keep that address; point the name elsewhere, and run `kubeinit apply` again", name, address)
	}
	return nil
}

// kubeletEndpoint returns the endpoint that the kubelet should use, given the one that it uses now.
func (r *applyRun) kubeletEndpoint(from string) string {
	switch {
	case r.IsControlPlane() && from == r.Config.LocalEndpoint():
		return from
	case r.Config.Agent.LocalLoadBalancer:
		return r.Config.NodeEndpoint()
	case !r.followsMove() && (from != kubeinit.LocalProxyEndpoint || !r.Config.Rollout.Former.LocalLoadBalancer):
		return from
	case r.IsControlPlane():
		return r.Config.Endpoint()
	}
	return readdress.Endpoint(netip.Addr{}, netip.Addr{}, cmp.Or(r.Config.Rollout.Server, from), r.Config.Cluster.ControlPlaneEndpoint)
}

// proxyEndpoint is kubeletEndpoint for kube-proxy.
func (r *applyRun) proxyEndpoint(from string) string {
	switch {
	case r.Config.Agent.LocalLoadBalancer && r.agentEverywhere:
		return r.Config.NodeEndpoint()
	case from == r.Stored.Endpoint(), from == kubeinit.LocalProxyEndpoint && r.Config.Rollout.Former.LocalLoadBalancer:
		return r.Config.Endpoint()
	}
	return from
}
