package cmd

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/phases/agent"
	"github.com/kubeinit/kubeinit/app/phases/etcd"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// clusterIsDown refuses to start a second copy of a cluster that lives on elsewhere.
func (s *restoration) clusterIsDown(r *initRun) preflight.Check {
	return preflight.Check{Name: "ClusterAlive", Run: func(ctx context.Context) error {
		if r.cfg.Cluster.Etcd.Local == nil {
			return nil
		}
		const advice = "a restore would split the cluster in two. To replace one control plane, use `kubeinit node remove` and join; " +
			"to go back in time, stop the others first"
		var alone bool
		if local, _ := etcd.ReadLocal(r.host); local != nil {
			if membership, err := local.Dial(r.host, r.dialEtcd, 0); err == nil {
				members, _ := membership.Members(ctx)
				if alone = len(members) == 1; len(members) > 1 {
					return fmt.Errorf("etcd has a quorum among %s, and %s", members, advice)
				}
			}
		}
		// Data that has just been put back still lists the servers that the cluster had.
		resumed := s.recovery.Restored == s.archive.Digest
		isThisHost := func(endpoint string) bool {
			here, elsewhere := r.leadsTo(ctx, endpoint)
			return here && (resumed || alone && !elsewhere)
		}
		endpoints := append(names{s.archive.Config.Endpoint(), s.archive.Config.LocalEndpoint()}, s.archive.Servers...)
		for _, endpoint := range slices.Compact(slices.Sorted(slices.Values(endpoints))) {
			if r.mayBeReady(ctx, endpoint) && !isThisHost(endpoint) {
				return fmt.Errorf("an API server is ready at %s, and %s", endpoint, advice)
			}
		}
		return nil
	}}
}

// mayBeReady takes a server that refuses to say for ready, unless it fails a request with this host's credentials.
func (w world) mayBeReady(ctx context.Context, endpoint string) bool {
	err := w.host.Machine.Probe(ctx, "https://"+endpoint+"/readyz")
	status, answered := errors.AsType[*host.StatusError](err)
	if !answered || status.Code != http.StatusUnauthorized && status.Code != http.StatusForbidden {
		return err == nil
	}
	_, err = w.connect(w.kubeconfigFor(kubeinit.AdminKubeconfig, endpoint)).Get(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: metav1.NamespaceSystem}})
	// A server that has lost etcd lets requests time out.
	return !apierrors.IsInternalError(err) && !apierrors.IsTimeout(err) && !errors.Is(err, context.DeadlineExceeded)
}

// leadsTo reports whether an endpoint, which may be a load balancer, leads to this host's API server, and whether to others.
func (w world) leadsTo(ctx context.Context, endpoint string) (here, elsewhere bool) {
	owned := func(endpoint string) bool {
		address, err := netip.ParseAddrPort(endpoint)
		return err == nil && w.host.Machine.OwnsAddress(address.Addr())
	}
	if owned(endpoint) {
		return true, false

	}
	servers := agent.FetchServers(ctx, w.connect(w.kubeconfigFor(kubeinit.AdminKubeconfig, endpoint)))
	return slices.ContainsFunc(servers, owned), slices.ContainsFunc(servers, func(server string) bool { return !owned(server) })
}
