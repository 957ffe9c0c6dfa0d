package backup

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/internal/readyz"
	"github.com/kubeinit/kubeinit/app/phases/agent"
	"github.com/kubeinit/kubeinit/app/phases/etcd"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
)

// clusterIsDown returns a check that refuses to start a second copy of a cluster that is still running elsewhere.
func (r *restoreRun) clusterIsDown() preflight.Check {
	return preflight.Check{Name: "ClusterAlive", Run: func(ctx context.Context) error {
		if r.Config.Cluster.Etcd.Local == nil {
			return nil
		}
		const advice = "a restore would split the cluster in two. To replace one control plane, use `kubeinit node remove` and join; " +
			"to go back in time, stop the others first"
		var alone bool
		if local, _ := etcd.ReadLocal(r.Host); local != nil {
			if membership, err := local.Dial(r.Host, r.DialEtcd, 0); err == nil {
				members, _ := membership.Members(ctx)
				if alone = len(members) == 1; len(members) > 1 {
					return fmt.Errorf("etcd has a quorum among %s, and %s", members, advice)
				}
			}
		}
		// Data that has just been put back still lists the servers that the cluster had.
		resumed := r.recovery.Restored == r.archive.Digest
		isThisHost := func(endpoint string) bool {
			here, elsewhere := r.reaches(ctx, endpoint)
			return here && (resumed || alone && !elsewhere)
		}
		endpoints := append([]string{r.archive.Config.Endpoint(), r.archive.Config.LocalEndpoint()}, r.archive.Servers...)
		for _, endpoint := range slices.Compact(slices.Sorted(slices.Values(endpoints))) {
			if r.mayBeReady(ctx, endpoint) && !isThisHost(endpoint) {
				return fmt.Errorf("an API server is ready at %s, and %s", endpoint, advice)
			}
		}
		return nil
	}}
}

// mayBeReady reports whether the API server at an endpoint may be ready.
// A server that denies anonymous probes counts as ready, unless a request with this host's credentials times out or gets an internal error.
func (r *restoreRun) mayBeReady(ctx context.Context, endpoint string) bool {
	if answer := readyz.Probe(ctx, r.Host, endpoint); !answer.Denied() {
		return answer.Err == nil
	}
	_, err := r.Cluster(node.Access{Path: kubeinit.AdminKubeconfig, Server: endpoint}).Get(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: metav1.NamespaceSystem}})
	// A server that has lost etcd lets requests time out.
	return !apierrors.IsInternalError(err) && !apierrors.IsTimeout(err) && !errors.Is(err, context.DeadlineExceeded)
}

// reaches reports whether an endpoint, which may be a load balancer, forwards to this host's API server, and whether it forwards to others.
func (r *restoreRun) reaches(ctx context.Context, endpoint string) (here, elsewhere bool) {
	owned := func(endpoint string) bool {
		address, err := netip.ParseAddrPort(endpoint)
		return err == nil && r.Host.Machine.OwnsAddress(address.Addr())
	}
	if owned(endpoint) {
		return true, false

	}
	servers := agent.FetchServers(ctx, r.Cluster(node.Access{Path: kubeinit.AdminKubeconfig, Server: endpoint}))
	return slices.ContainsFunc(servers, owned), slices.ContainsFunc(servers, func(server string) bool { return !owned(server) })
}
