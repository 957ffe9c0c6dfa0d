package etcd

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
	etcdutil "github.com/kubeinit/kubeinit/app/util/etcd"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// etcd takes one learner at a time, so joiners take turns on a Lease. The Lease names its
// holder's peer URL, which lets the next joiner clear the learner of a join that died.
const (
	leaseName         = "kubeinit-etcd-join"
	peerURLAnnotation = "kubeinit/peer-url"
	leaseDuration     = 15 * time.Second
	renewInterval     = 3 * time.Second
	longestQueue      = 30 * time.Minute
)

var errTurnLost = errors.New("another joining node has taken this node's turn at etcd; run the same command again")

type turn struct{ node, peerURL string }

func newLease() *coordinationv1.Lease {
	return &coordinationv1.Lease{ObjectMeta: kube.System(leaseName)}
}

func holder(lease *coordinationv1.Lease) string { return ptr.Deref(lease.Spec.HolderIdentity, "") }

func (t turn) stamp(lease *coordinationv1.Lease) {
	metav1.SetMetaDataAnnotation(&lease.ObjectMeta, peerURLAnnotation, t.peerURL)
	lease.Spec = coordinationv1.LeaseSpec{
		HolderIdentity: &t.node, LeaseDurationSeconds: new(int32(leaseDuration / time.Second)), RenewTime: new(metav1.NowMicro()),
	}
}

// inTurn runs work while this node holds the Lease. If work fails, the Lease is left to run out.
func inTurn(ctx context.Context, h *host.Host, cluster *kube.Cluster, membership etcdutil.Membership, t turn, work func(context.Context) error) error {
	if err := h.Wait(ctx, "this node's turn to join etcd", longestQueue, t.acquire(cluster, membership)); err != nil {
		return err
	}
	holding, release := context.WithCancelCause(ctx)
	var renewal sync.WaitGroup
	renewal.Go(func() { release(t.renew(event.Quiet(holding), cluster)) })
	err := work(holding)
	if cause := context.Cause(holding); err != nil && errors.Is(cause, errTurnLost) {
		err = errTurnLost
	}
	release(nil)
	renewal.Wait()
	if err != nil {
		return err
	}
	return endTurn(ctx, cluster, t.node)
}

// acquire times another's Lease by this host's clock, from when it last changed, so that the hosts' clocks need not agree.
func (t turn) acquire(cluster *kube.Cluster, membership etcdutil.Membership) await.Probe {
	var seenVersion string
	var seenAt time.Time
	return func(ctx context.Context) error {
		lease := newLease()
		found, err := cluster.Get(ctx, lease)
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
		if lease.ResourceVersion != seenVersion {
			seenVersion, seenAt = lease.ResourceVersion, time.Now()
		}
		if holder(lease) != t.node && time.Since(seenAt) < leaseDuration {
			return fmt.Errorf("%s is joining", holder(lease))
		}
		// The learner goes first: once the Lease is ours, nothing says whose it was.
		if abandoned := lease.Annotations[peerURLAnnotation]; abandoned != t.peerURL {
			if err := removeLearner(ctx, membership, abandoned); err != nil {
				return await.Stop(err)
			}
		}
		expired := lease.Spec.RenewTime
		return cluster.Edit(event.Quiet(ctx), lease, func() error {
			if !lease.Spec.RenewTime.Equal(expired) {
				return errors.New("another node came first")
			}
			t.stamp(lease)
			return nil
		})
	}
}

func removeLearner(ctx context.Context, membership etcdutil.Membership, peerURL string) error {
	members, err := membership.Members(ctx)
	if member := etcdutil.WithPeerURL(members, peerURL); err == nil && member != nil && member.Learner {
		err = remove(ctx, membership, *member)
	}
	if errors.Is(err, etcdutil.ErrPromoted) {
		return nil
	}
	return err
}

// renew returns only when the context ends or the Lease has gone to another.
func (t turn) renew(ctx context.Context, cluster *kube.Cluster) error {
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(renewInterval):
		}
		lease := newLease()
		err := cluster.Edit(ctx, lease, func() error {
			if holder(lease) != t.node {
				return errTurnLost
			}
			t.stamp(lease)
			return nil
		})
		if errors.Is(err, errTurnLost) || apierrors.IsNotFound(err) {
			return errTurnLost
		}
	}
}

// endTurn deletes the Lease if this node holds it.
func endTurn(ctx context.Context, cluster *kube.Cluster, node string) error {
	lease := newLease()
	found, err := cluster.Get(ctx, lease)
	if found && holder(lease) == node {
		_, err = cluster.Delete(event.Quiet(ctx), lease)
	}
	return err
}
