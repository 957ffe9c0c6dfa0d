package etcd

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	etcdutil "github.com/kubeinit/kubeinit/app/util/etcd"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// CheckNotNeededForQuorum is for a cluster that has no quorum now. It fails if the member at peerURL
// is one of several voters: it cannot leave, and without its data the quorum may never come back.
func CheckNotNeededForQuorum(ctx context.Context, membership etcdutil.Membership, peerURL string) error {
	// If no voter answers at all, there is no way to tell.
	members, _ := membership.LastKnownMembers(ctx)
	if voters := etcdutil.Voters(members); len(voters) > 1 && etcdutil.WithPeerURL(voters, peerURL) != nil {
		return fmt.Errorf("etcd has no quorum among its voters %s, and may never regain it without this one's data; "+
			"bring the others back first, unless the whole cluster is being given up", voters)
	}
	return nil
}

// CheckQuorumWithout fails if the voters that would remain without a member could not form a quorum.
// The last voter may go: that ends the cluster, as the user asked.
func CheckQuorumWithout(ctx context.Context, membership etcdutil.Membership, members []etcdutil.Member, leaving etcdutil.Member) error {
	remaining := slices.DeleteFunc(etcdutil.Voters(members), func(m etcdutil.Member) bool { return m.ID == leaving.ID })
	if leaving.Learner || len(remaining) == 0 {
		return nil
	}
	var down []string
	for _, member := range remaining {
		if membership.Check(ctx, member) != nil {
			down = append(down, member.String())
		}
	}
	if len(remaining)-len(down) > len(remaining)/2 {
		return nil
	}
	return fmt.Errorf("without %s, etcd would lose its quorum: of the %d voters that would remain, %s cannot be reached; "+
		"bring it back, or remove it with `kubeinit node remove %s`", leaving, len(remaining), strings.Join(down, " and "), down[0])
}

// RemoveMember takes a member out of the cluster, unless it is the last voter.
func RemoveMember(ctx context.Context, membership etcdutil.Membership, members []etcdutil.Member, leaving etcdutil.Member) error {
	remaining := len(etcdutil.Voters(members))
	if !leaving.Learner {
		remaining--
	}
	if remaining == 0 {
		return nil
	}
	if err := remove(ctx, membership, leaving); err != nil {
		return err
	}
	if remaining == 2 {
		event.Warn(ctx, "%s", TwoVoters)
	}
	return nil
}

// Erase stops this node's member and deletes its data. Where a damaged manifest hides the data's
// place, it warns and leaves the data.
func Erase(ctx context.Context, h *host.Host, criSocket string) error {
	local, err := ReadLocal(h)
	if errors.Is(err, event.ErrUnknown) || podmanifest.IsDiskFailure(err) {
		return err
	}
	if err != nil {
		event.Warn(ctx, "%v\n  So this node cannot leave etcd, and its data is left.", err)
	}
	// The record is best effort: a reset must work on a full disk, and with a damaged record.
	remember := func(dir string) {
		_ = nodestate.UpdateRecord(ctx, h, func(r *nodestate.Record) { r.EtcdDataDir = dir })
	}
	record, _ := nodestate.ReadRecord(h)
	dataDir := record.EtcdDataDir
	if local != nil {
		// Only the manifest names the directory, and it must go first, or etcd would start again.
		dataDir = local.DataDir
		remember(dataDir)
	}
	if dataDir == "" {
		return nil
	}
	if err := stop(ctx, h, criSocket); err != nil {
		return err
	}
	if err := h.EmptyDir(ctx, dataDir); err != nil {
		return err
	}
	remember("")
	return nil
}

// CheckQuorumDuringRestart fails if restarting the member at peerURL would lose the quorum only because others are down.
// With one or two voters a restart always pauses writes, and that is allowed.
func CheckQuorumDuringRestart(ctx context.Context, membership etcdutil.Membership, peerURL string) error {
	members, err := membership.Members(ctx)
	if err != nil {
		return err
	}
	voters := etcdutil.Voters(members)
	var down []string
	for _, member := range voters {
		if !slices.Contains(member.PeerURLs, peerURL) && membership.Check(ctx, member) != nil {
			down = append(down, member.String())
		}
	}
	if len(down) == 0 || len(voters)-1-len(down) > len(voters)/2 {
		return nil
	}
	return fmt.Errorf("a restart of this member would cost etcd its quorum, since %s cannot be reached; bring it back, or remove it with `kubeinit node remove %s`",
		strings.Join(down, " and "), down[0])
}
