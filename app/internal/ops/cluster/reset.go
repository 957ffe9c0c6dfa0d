package cluster

import (
	"context"
	"slices"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/cluster"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// Reset undoes the cluster on every host of the file.
func Reset(ctx context.Context, sys *node.System, options Options) (*output.ClusterResult, error) {
	return changeCluster(ctx, sys, options, func(ctx context.Context, s *session) (*output.ClusterResult, error) {
		if err := cluster.Refuse(s.CheckOneCluster(nil, "")); err != nil {
			return nil, err
		}
		// The cluster may be down, which is often why it is being reset.
		if s.Leader != nil && s.Leader.Status.Cluster != nil && s.Leader.Status.Cluster.Reachable && s.list(ctx) == nil && len(s.Unlisted) > 0 {
			event.Warn(ctx, "the file does not list these nodes, so they are not reset, and may lose their cluster: %s", cluster.Names(s.Unlisted))
		}
		s.Unlisted = nil
		nodes := cluster.Select(s.Hosts, func(h *cluster.Host) bool { return h.IsNode() || h.Unfinished() != "" })
		var steps cluster.Steps
		steps.InTurn(cluster.Reset, s.Stored, len(nodes), nodes)
		slices.Reverse(steps)
		summary := "This destroys the cluster: its pods, its keys and etcd's data are deleted on " + cluster.Names(nodes) + "."
		return s.executeEach(ctx, summary, steps, func(ctx context.Context, h *cluster.Host) error {
			return s.change(ctx, cluster.Reset, h, s.documents.resetCall(h, append(s.ignoring("EtcdQuorum"), leaveNoKeys)...))
		})
	})
}

// leaveNoKeys has reset delete the backups that upgrades have made, which hold the cluster's keys.
const leaveNoKeys = "--cleanup-tmp-dir"
