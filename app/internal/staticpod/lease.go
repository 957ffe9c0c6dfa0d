package staticpod

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/leaselock"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/internal/readyz"
	"github.com/kubeinit/kubeinit/app/phases/agent"
	"github.com/kubeinit/kubeinit/app/phases/controlplane"
	"github.com/kubeinit/kubeinit/app/phases/etcd"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

const (
	restartLease = "kubeinit-restart"
	// restartLeaseDuration outlasts a restart during which its holder cannot reach any API server.
	restartLeaseDuration = time.Minute
	// quorumTimeout lets a member that has just been restarted elsewhere come back.
	quorumTimeout = 20 * time.Second
)

// withLease calls restart while holding the restart Lease, so that no other control plane restarts at the same time.
// A component that is already down is restarted without the Lease.
func (r Replacer) withLease(ctx context.Context, component string, restart func() error) error {
	container, err := r.watch().Running(ctx, component)
	// A damaged manifest runs nothing. Any other error leaves open whether the pod is up.
	if _, damaged := podmanifest.Read(r.Host, component); err != nil && damaged == nil {
		return err
	}
	if container == nil || r.Cluster == nil {
		return restart()
	}
	var began bool
	var outcome error
	// The restart continues if the Lease is lost, because a rollback must not be interrupted.
	err = r.restartLock(component).Run(ctx, r.Host, r.Cluster, func(context.Context) error {
		if began, outcome = true, r.awaitOthers(ctx, component); outcome != nil {
			return nil //nolint:nilerr // Nothing was restarted, so the Lease is released.
		}
		if component == kubeinit.Etcd || component == kubeinit.APIServer {
			agent.Yield(ctx, r.Host)
		}
		if outcome = restart(); outcome != nil && !errors.As(outcome, new(*rolledBack)) {
			return outcome
		}
		return nil
	})
	if began {
		// A Lease that could not be released expires.
		return outcome
	}
	return err
}

func (r Replacer) restartLock(component string) leaselock.Lock {
	return leaselock.Lock{Lease: restartLease, Node: r.Config.Node.Name, Purpose: "restart " + component, Activity: "restarting a component", Duration: restartLeaseDuration}
}

// awaitOthers waits until the other etcd members or API servers are up.
// The Lease alone is not enough: its last holder may have failed to renew it, or failed to restart.
func (r Replacer) awaitOthers(ctx context.Context, component string) error {
	switch {
	case component == kubeinit.Etcd:
		return r.awaitQuorum(ctx)
	case component == kubeinit.APIServer && r.watch().Diagnose(ctx, component) == nil:
		return r.awaitAPIServers(ctx)
	}
	return nil
}

// awaitAPIServers waits while another API server refuses connections or is not ready.
// It skips a host that does not answer at all, since no change causes that and the host may be gone for good.
func (r Replacer) awaitAPIServers(ctx context.Context) error {
	pods, err := kube.List[corev1.Pod](ctx, r.Cluster, metav1.NamespaceSystem, metav1.ListOptions{LabelSelector: "tier=control-plane,component=" + kubeinit.APIServer})
	if err != nil {
		return err
	}
	return r.Host.Wait(ctx, "the other API servers", restartLeaseDuration, func(ctx context.Context) error {
		for _, pod := range pods {
			endpoint := pod.Annotations[controlplane.EndpointAnnotation]
			if pod.Spec.NodeName == r.Config.Node.Name || endpoint == "" {
				continue
			}
			if answer := readyz.Probe(ctx, r.Host, endpoint); errors.Is(answer.Err, syscall.ECONNREFUSED) || answer.Failing() {
				return fmt.Errorf("the API server on %s is down, and the same cause may stop this one; fix it first, or remove that node with `kubeinit node remove %[1]s`", pod.Spec.NodeName)
			}
		}
		return nil
	})
}

func (r Replacer) awaitQuorum(ctx context.Context) error {
	local, err := etcd.ReadLocal(r.Host)
	if local == nil {
		return err
	}
	membership, err := local.Dial(r.Host, r.Dial, 0)
	if err != nil {
		return err
	}
	return r.Host.Wait(ctx, "the other etcd members", quorumTimeout, func(ctx context.Context) error {
		return etcd.CheckQuorumDuringRestart(ctx, membership, local.PeerURL)
	})
}
