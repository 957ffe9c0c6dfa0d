// Package leaselock lets nodes do something one at a time, through a Lease that expires if its holder dies.
package leaselock

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/kubeinit/kubeinit/app/util/await"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

const (
	renewInterval = 3 * time.Second
	longestQueue  = 30 * time.Minute
)

// ErrLost means that the Lease expired while its holder was at work.
var ErrLost = errors.New("this node's Lease expired and another node acquired it; re-run the same command")

// Lock is one node's claim on a Lease in kube-system.
type Lock struct {
	Lease, Node string
	// Purpose completes "the Lease that lets this node ...", and Activity "the holder is ...".
	Purpose, Activity string
	Duration          time.Duration
	// Annotations tell the next holder what this one was doing.
	Annotations map[string]string
	// Inherit, if set, is called with the annotations of an expired Lease before this node acquires it.
	Inherit func(ctx context.Context, annotations map[string]string) error
}

func (t Lock) lease() *coordinationv1.Lease {
	return &coordinationv1.Lease{ObjectMeta: kube.System(t.Lease)}
}

func holder(lease *coordinationv1.Lease) string { return ptr.Deref(lease.Spec.HolderIdentity, "") }

func (t Lock) stamp(lease *coordinationv1.Lease) {
	for key, value := range t.Annotations {
		metav1.SetMetaDataAnnotation(&lease.ObjectMeta, key, value)
	}
	lease.Spec = coordinationv1.LeaseSpec{
		HolderIdentity: &t.Node, LeaseDurationSeconds: new(int32(t.Duration / time.Second)), RenewTime: new(metav1.NowMicro()),
	}
}

// Run runs work while this node holds the Lease. If work fails, the Lease is left to expire.
func (t Lock) Run(ctx context.Context, h *host.Host, cluster *kube.Cluster, work func(context.Context) error) error {
	if err := h.Wait(ctx, "the Lease that lets this node "+t.Purpose, longestQueue, t.acquire(cluster)); err != nil {
		return err
	}
	holding, release := context.WithCancelCause(ctx)
	var renewal sync.WaitGroup
	renewal.Go(func() { release(t.renew(event.Silent(holding), cluster)) })
	err := work(holding)
	if cause := context.Cause(holding); err != nil && errors.Is(cause, ErrLost) {
		err = ErrLost
	}
	release(nil)
	renewal.Wait()
	if err != nil {
		return err
	}
	return t.End(ctx, cluster)
}

// acquire returns a probe that tries to acquire the Lease.
// It measures expiry on this host's clock, from when it last saw the Lease change, so that the hosts' clocks need not agree.
func (t Lock) acquire(cluster *kube.Cluster) await.Probe {
	var seenVersion string
	var seenAt time.Time
	return func(ctx context.Context) error {
		lease, asked := t.lease(), time.Now()
		found, err := cluster.Get(ctx, lease)
		// Restart the expiry timer: the holder's own work may be why the API server is down, and it cannot renew meanwhile.
		if err != nil && seenVersion != "" {
			seenAt = time.Now()
			return err
		}
		if err != nil {
			return await.Stop(err)
		}
		if !found {
			t.stamp(lease)
			err := cluster.Create(event.Quiet(ctx), lease)
			if apierrors.IsAlreadyExists(err) {
				return err
			}
			return await.Stop(err)
		}
		if lease.ResourceVersion != seenVersion || time.Since(asked) > renewInterval {
			seenVersion, seenAt = lease.ResourceVersion, time.Now()
		}
		if holder(lease) != t.Node && time.Since(seenAt) < t.Duration {
			return fmt.Errorf("%s is %s", holder(lease), t.Activity)
		}
		if t.Inherit != nil {
			if err := t.Inherit(ctx, lease.Annotations); err != nil {
				return await.Stop(err)
			}
		}
		expired := lease.Spec.RenewTime
		return cluster.Edit(event.Quiet(ctx), lease, func() error {
			if !lease.Spec.RenewTime.Equal(expired) {
				return errors.New("another node acquired the Lease first")
			}
			t.stamp(lease)
			return nil
		})
	}
}

// renew keeps renewing the Lease. It returns only when the context ends or the Lease is lost.
func (t Lock) renew(ctx context.Context, cluster *kube.Cluster) error {
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(renewInterval):
		}
		lease := t.lease()
		err := cluster.Edit(ctx, lease, func() error {
			if holder(lease) != t.Node {
				return ErrLost
			}
			t.stamp(lease)
			return nil
		})
		if errors.Is(err, ErrLost) || apierrors.IsNotFound(err) {
			return ErrLost
		}
	}
}

// End deletes the Lease if this node holds it.
func (t Lock) End(ctx context.Context, cluster *kube.Cluster) error {
	lease := t.lease()
	found, err := cluster.Get(ctx, lease)
	if found && holder(lease) == t.Node {
		// A conflict means that another node has acquired it meanwhile.
		if _, err = cluster.DeleteUnchanged(event.Quiet(ctx), lease); apierrors.IsConflict(err) {
			return nil
		}
	}
	return err
}
