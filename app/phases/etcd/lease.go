package etcd

import (
	"context"
	"errors"
	"time"

	"github.com/kubeinit/kubeinit/app/internal/leaselock"
	etcdutil "github.com/kubeinit/kubeinit/app/util/etcd"
)

const (
	leaseName         = "kubeinit-etcd-join"
	peerURLAnnotation = "kubeinit/peer-url"
	leaseDuration     = 15 * time.Second
)

// joinLock is needed because etcd takes one learner at a time. The Lease names its holder's peer
// URL, which lets the next joiner clear the learner of a join that died.
func joinLock(node, peerURL string, membership etcdutil.Membership) leaselock.Lock {
	return leaselock.Lock{
		Lease: leaseName, Node: node, Purpose: "join etcd", Activity: "joining", Duration: leaseDuration,
		Annotations: map[string]string{peerURLAnnotation: peerURL},
		Inherit: func(ctx context.Context, annotations map[string]string) error {
			if abandoned := annotations[peerURLAnnotation]; abandoned != peerURL {
				return removeLearner(ctx, membership, abandoned)
			}
			return nil
		},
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
