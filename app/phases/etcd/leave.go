package etcd

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	etcdutil "github.com/kubeinit/kubeinit/app/util/etcd"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
)

func voters(members []etcdutil.Member) []etcdutil.Member {
	return slices.DeleteFunc(slices.Clone(members), func(m etcdutil.Member) bool { return m.Learner })
}

// CheckQuorumWithout fails if the voters that would remain without a member could not form a quorum.
// The last voter may go: that ends the cluster, as the user asked.
func CheckQuorumWithout(ctx context.Context, membership etcdutil.Membership, members []etcdutil.Member, leaving etcdutil.Member) error {
	remaining := slices.DeleteFunc(voters(members), func(m etcdutil.Member) bool { return m.ID == leaving.ID })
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
		"bring that back, or clear it with `kubeinit node remove %s`", leaving, len(remaining), strings.Join(down, " and "), down[0])
}

// RemoveMember takes a member out of the cluster, unless it is the last voter.
func RemoveMember(ctx context.Context, membership etcdutil.Membership, members []etcdutil.Member, leaving etcdutil.Member) error {
	remaining := len(voters(members))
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

// Erase stops this node's member and deletes its data.
func Erase(ctx context.Context, h *host.Host, criSocket string) error {
	local, err := ReadLocal(h)
	if err != nil {
		return err
	}
	if local != nil {
		// Only the manifest names the folder, and it must go first, or etcd would start again.
		if err := nodestate.UpdateRecord(ctx, h, func(r *nodestate.Record) { r.EtcdDataDir = local.DataDir }); err != nil {
			return err
		}
	}
	record, err := nodestate.ReadRecord(h)
	if err != nil || record.EtcdDataDir == "" {
		return err
	}
	if err := stop(ctx, h, criSocket); err != nil {
		return err
	}
	if err := h.EmptyDir(ctx, record.EtcdDataDir); err != nil {
		return err
	}
	return nodestate.UpdateRecord(ctx, h, func(r *nodestate.Record) { r.EtcdDataDir = "" })
}
