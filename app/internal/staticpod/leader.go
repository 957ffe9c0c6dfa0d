package staticpod

import (
	"cmp"
	"context"
	"errors"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
)

// steadyLead is how long a controller manager must lead before it is taken to have started its controllers.
const steadyLead = 10 * time.Second

// awaitSteadyLeader waits until some controller manager has led for a while, with this node's still
// healthy. A controller manager reads most of its settings only once it leads. Where another node
// leads, the error shows on the last control plane to be changed, which then keeps the settings that work.
func (r Replacer) awaitSteadyLeader(ctx context.Context) error {
	const component = kubeinit.ControllerManager
	manifest, err := podmanifest.Read(r.Host, component)
	if manifest == nil {
		return err
	}
	name := metav1.ObjectMeta{
		Name:      cmp.Or(podmanifest.Flag(manifest, "leader-elect-resource-name"), component),
		Namespace: cmp.Or(podmanifest.Flag(manifest, "leader-elect-resource-namespace"), metav1.NamespaceSystem),
	}
	watch := r.watch()
	var firstSeen *metav1.MicroTime
	return watch.Until(ctx, "a controller manager to start its controllers", r.Timeout, func(ctx context.Context) error {
		own, err := watch.Running(ctx, component)
		if own == nil {
			return cmp.Or(err, errors.New("this node's has exited"))
		}
		lease := &coordinationv1.Lease{ObjectMeta: name}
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
