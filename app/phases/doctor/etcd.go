package doctor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/kubeinit/kubeinit/app/phases/etcd"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	etcdutil "github.com/kubeinit/kubeinit/app/util/etcd"
)

func (n *Node) examineEtcd(ctx context.Context) []Finding {
	if !n.cfg.IsControlPlane() {
		return nil
	}
	local, err := etcd.ReadLocal(n.host)
	if err == nil && local == nil {
		return probe(ctx, preflight.ExternalEtcd(n.host, n.cfg.Cluster.Etcd.External, n.dialEtcd)...)
	}
	var membership etcdutil.Membership
	var members []etcdutil.Member
	if err == nil {
		membership, members, err = n.etcdMembers(ctx, local)
	}
	if err != nil {
		return []Finding{finding("Quorum", "", err)}
	}
	slices.SortFunc(members, func(a, b etcdutil.Member) int { return strings.Compare(a.String(), b.String()) })
	findings := make([]Finding, len(members))
	var group sync.WaitGroup
	voters := 0
	for i, member := range members {
		if !member.Learner {
			voters++
		}
		group.Go(func() { findings[i] = examineMember(ctx, membership, member) })
	}
	group.Wait()
	switch {
	case etcdutil.WithPeerURL(members, local.PeerURL) == nil:
		err = errors.New("this node has been removed from etcd; run reset, then join again")
	case voters == 2:
		err = preflight.Warning(errors.New(etcd.TwoVoters))
	}
	return append(findings, finding("Quorum", fmt.Sprintf("voters: %d, of which %d may fail", voters, (voters-1)/2), err))
}

func (n *Node) etcdMembers(ctx context.Context, local *etcd.Local) (etcdutil.Membership, []etcdutil.Member, error) {
	membership, err := local.Dial(n.host, n.dialEtcd, 0)
	if err != nil {
		return nil, nil, err
	}
	members, err := membership.Members(ctx)
	return membership, members, err
}

func examineMember(ctx context.Context, membership etcdutil.Membership, member etcdutil.Member) Finding {
	urls := strings.Join(member.PeerURLs, ",")
	err := membership.Check(ctx, member)
	switch {
	case member.Learner:
		err = preflight.Warning(fmt.Errorf("a learner at %s; if its join was abandoned, `kubeinit node remove %s` clears it", urls, member))
	case err != nil:
		err = fmt.Errorf("%w; if its host is dead, `kubeinit node remove %s` clears it", err, member)
	}
	return finding("Member-"+member.String(), urls, err)
}
