package staticpod

import (
	"cmp"
	"context"
	"errors"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// steadyLead is how long another node's controller manager must lead before it is assumed to have started its controllers.
// It cannot be asked, since it reports that only on its loopback address.
const steadyLead = 10 * time.Second

func leaderLease(manifest *corev1.Pod) *coordinationv1.Lease {
	return &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{
		Name:      cmp.Or(podmanifest.Flag(manifest, "leader-elect-resource-name"), kubeinit.ControllerManager),
		Namespace: cmp.Or(podmanifest.Flag(manifest, "leader-elect-resource-namespace"), metav1.NamespaceSystem),
	}}
}

// awaitSteadyLeader waits until some controller manager has started its controllers, while this node's stays healthy.
// A controller manager reads most of its settings only once it leads.
// If another node leads, a bad setting shows only on the last control plane to be changed, which then keeps the working settings.
func (r Replacer) awaitSteadyLeader(ctx context.Context) error {
	const component = kubeinit.ControllerManager
	manifest, err := podmanifest.Read(r.Host, component)
	if manifest == nil {
		return err
	}
	r.releaseFormerLeader(ctx, leaderLease(manifest))
	watch := r.watch()
	var firstSeen *metav1.MicroTime
	return watch.Until(ctx, "a controller manager to start its controllers", r.Timeout, func(ctx context.Context) error {
		own, err := watch.Running(ctx, component)
		if own == nil {
			return cmp.Or(err, errors.New("this node's has exited"))
		}
		if watch.RunsControllers(ctx) {
			return nil
		}
		lease := leaderLease(manifest)
		if _, err := r.Cluster.Get(ctx, lease); err != nil {
			return err
		}
		acquired, renewed := lease.Spec.AcquireTime, lease.Spec.RenewTime
		// Without an election it leads from its start.
		if podmanifest.Flag(manifest, "leader-elect") == "false" || acquired == nil || renewed == nil {
			if time.Since(own.Created) < steadyLead {
				return errors.New("it has only just started")
			}
			return nil
		}
		// The Lease of a leader that has been stopped is no longer renewed.
		switch firstSeen = cmp.Or(firstSeen, renewed); {
		case renewed.Equal(firstSeen):
			return errors.New("none has acquired the Lease yet")
		case renewed.Sub(acquired.Time) < steadyLead:
			return errors.New("the leader has only just acquired the Lease")
		}
		return nil
	}, component)
}

// leadingIdentity returns the holder of the Lease if the component is this node's controller manager and that leads, or else "".
func (r Replacer) leadingIdentity(ctx context.Context, component string) string {
	manifest, _ := podmanifest.Read(r.Host, component)
	if component != kubeinit.ControllerManager || r.Cluster == nil || podmanifest.Flag(manifest, "leader-elect") == "false" {
		return ""
	}
	// A leader exits before its Lease expires. So if it leads before and after the read, the Lease is its own.
	lease, watch := leaderLease(manifest), r.watch()
	if !watch.RunsControllers(ctx) {
		return ""
	}
	if found, _ := r.Cluster.Get(ctx, lease); !found || !watch.RunsControllers(ctx) {
		return ""
	}
	return ptr.Deref(lease.Spec.HolderIdentity, "")
}

// releaseFormerLeader releases the Lease of the replaced controller manager. Call it once the new one runs, which shows that the old one has exited.
// A controller manager exits without releasing its Lease, so no controller would run for the 15 s until it expires. If this fails, the Lease just expires.
func (r Replacer) releaseFormerLeader(ctx context.Context, lease *coordinationv1.Lease) {
	if r.formerLeader == "" {
		return
	}
	_ = r.Cluster.Edit(event.Silent(ctx), lease, func() error {
		if ptr.Deref(lease.Spec.HolderIdentity, "") == r.formerLeader {
			lease.Spec.HolderIdentity = new("")
		}
		return nil
	})
}
