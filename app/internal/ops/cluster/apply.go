package cluster

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"

	"k8s.io/utils/ptr"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/cluster"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/phases/upgrade"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/release"
)

// Apply makes the hosts the cluster that the file describes. Its dry run is diff.
func Apply(ctx context.Context, sys *node.System, options Options) (*output.ClusterResult, error) {
	return changeCluster(ctx, sys, options, func(ctx context.Context, s *session) (*output.ClusterResult, error) {
		if err := s.checkHosts(ctx, nil, ""); err != nil {
			return nil, err
		}
		steps, lost, err := s.plan(ctx, false)
		if err != nil {
			return nil, err
		}
		return s.execute(ctx, plan.Plan{Summary: summarize(steps), LostEdits: lost}, steps, func(ctx context.Context) error { return s.runSteps(ctx, steps, s.do) })
	})
}

// checkHosts refuses hosts that cannot be one cluster. pins, if not nil, say which cluster that must be.
func (s *session) checkHosts(ctx context.Context, pins []string, whose string) error {
	if err := s.documents.attach(s.sys.Host); err != nil {
		return err
	}
	fix := "Correct each one's entry, or bring it back."
	if s.Leader != nil {
		fix += " To replace a dead control plane, put its successor in its place in the file, and add --prune."
	} else if !slices.ContainsFunc(s.controlPlanes(), func(h *cluster.Host) bool { return h.Problem != nil && failure.Flatten(h.Problem).Fix == "" }) {
		fix = "Then re-run the same command."
	}
	if err := cluster.CheckReached(s.controlPlanes(), fix); err != nil {
		return failure.Because(output.ReasonHostUnreachable, err)
	}
	if err := cluster.Refuse(s.CheckOneCluster(pins, whose), s.CheckHosts()); err != nil {
		return err
	}
	return preflight.Run(ctx, s.IgnoredChecks, s.Checks()...)
}

// plan reads the cluster's state. It returns the steps that make the cluster match the file, and the manual edits that those steps would undo.
func (s *session) plan(ctx context.Context, pruneReplaced bool) (steps []cluster.Step, lost []output.LostEdit, err error) {
	if err := plan.InOrder(ctx, s.list, s.checkEndpoint); err != nil {
		return nil, nil, err
	}
	if s.Prune && s.Leader != nil {
		if err := s.surveyUnlisted(ctx); err != nil {
			return nil, nil, err
		}
	}
	if s.Leader != nil && !s.IsUpgrading() {
		if lost, err = s.findDrift(ctx); err != nil {
			return nil, nil, err
		}
	}
	if err := s.findPreparations(ctx, cmp.Or(s.documents.version, s.Stored)); err != nil {
		return nil, nil, err
	}
	target := s.File.Upgrade.Apply.UpgradeTarget
	steps, err = cluster.Plan(&s.Facts, cluster.Goal{
		Version: s.documents.version, Prune: s.Prune, PruneReplaced: pruneReplaced, MaxUnavailable: s.batchSize,
		Policy: upgrade.Policy{Experimental: ptr.Deref(target.AllowExperimentalUpgrades, false), ReleaseCandidates: ptr.Deref(target.AllowRCUpgrades, false)},
	})
	if err == nil {
		s.advise(ctx, steps)
	}
	return steps, lost, err
}

func (s *session) checkEndpoint(context.Context) error {
	file := s.File
	if s.Leader != nil || len(s.controlPlanes()) == 1 || file.Cluster.ControlPlaneEndpoint != "" || file.Settings.VirtualIP != "" || file.Settings.LocalLoadBalancer {
		return nil
	}
	return failure.New(output.ReasonInvalidConfiguration, "nodes would reach only one of the cluster's control planes",
		"give the Settings a virtualIP or localLoadBalancer, or the ClusterConfiguration a controlPlaneEndpoint")
}

// findDrift asks each member what apply would change on it. A worker that cannot answer is treated as unreachable.
func (s *session) findDrift(ctx context.Context) (lost []output.LostEdit, err error) {
	members := cluster.Select(s.Hosts, (*cluster.Host).IsMember, func(h *cluster.Host) bool { return h.Node != nil })
	var mu sync.Mutex
	results, problems := map[*cluster.Host]output.ApplyResult{}, map[*cluster.Host]error{}
	s.sideBySide(members, func(h *cluster.Host) {
		var result output.ApplyResult
		err := repeatWhile(ctx, h.Name()+" to read the cluster", isPassing, func() (err error) {
			result, err = s.askDrift(ctx, h)
			return err
		})
		mu.Lock()
		defer mu.Unlock()
		results[h], problems[h] = result, err
	})
	// Every control plane reports the same changes to cluster objects, but only the leader will make them.
	stored := map[string]bool{}
	for _, c := range results[s.Leader].Changes {
		stored[c.What] = c.Action != output.ActionDo && !strings.HasPrefix(c.What, "/")
	}
	for _, h := range members {
		switch result, err := results[h], problems[h]; {
		case err != nil && (h.IsControlPlane() || ctx.Err() != nil || hasReason(err, output.ReasonInvalidConfiguration, output.ReasonPreflightFailed)):
			return nil, fmt.Errorf("%s: %w", h.Name(), err)
		case err != nil:
			h.Status, h.Problem = nil, err
		default:
			h.Drift = slices.DeleteFunc(result.Changes, func(c output.Change) bool { return h != s.Leader && stored[c.What] })
			for _, edit := range result.LostEdits {
				lost = append(lost, output.LostEdit{What: edit.What + " (" + h.Name() + ")", Lines: edit.Lines})
			}
		}
	}
	s.Pending = append(s.Pending, results[s.Leader].PendingNodes...)
	return lost, nil
}

func (s *session) askDrift(ctx context.Context, h *cluster.Host) (result output.ApplyResult, err error) {
	call := s.documents.applyCall(h, append(s.ignoring(), "--dry-run")...)
	if h.IsControlPlane() {
		call = s.documents.withShared(call, s.Stored)
	}
	// Show only the leader's warnings. They are about the file, so the other hosts would repeat them.
	call.Quiet = h != s.Leader
	if err := s.peers[h].Call(ctx, &result, call); err != nil || h.IsControlPlane() || !s.runsOlderKubelet(h) {
		return result, err
	}
	// Only a worker whose kubelet is behind can have missed the end of an upgrade.
	var upgraded output.UpgradeResult
	call = s.documents.upgradeCall(append([]string{"node", "--dry-run"}, s.ignoring()...)...)
	call.Quiet = true
	err = s.peers[h].Call(ctx, &upgraded, call)
	h.StaleKubeletFiles = upgraded.Changed
	return result, err
}

func (s *session) runsOlderKubelet(h *cluster.Host) bool {
	running, err := release.Parse(config.WithoutDistribution(h.KubeletVersion()))
	return err == nil && running.Compare(s.Stored) < 0
}

func hostsOf(steps []cluster.Step, actions ...cluster.Action) (hosts []*cluster.Host) {
	for _, step := range steps {
		if slices.Contains(actions, step.Action) {
			hosts = append(hosts, step.Hosts...)
		}
	}
	return hosts
}

// advise tells the user what the plan leaves undone, and what may block it.
func (s *session) advise(ctx context.Context, steps []cluster.Step) {
	if len(s.tightBudgets) > 0 && len(hostsOf(steps, cluster.Drain)) > 0 {
		event.Warn(ctx, "these PodDisruptionBudgets let no pod go now, and may hold up a drain: %s", strings.Join(s.tightBudgets, ", "))
	}
	if lost := cluster.Select(hostsOf(steps, cluster.Remove), cluster.Not((*cluster.Host).IsReached)); len(lost) > 0 {
		event.Warn(ctx, "these nodes cannot be reached, and so keep their keys and data; erase or reset them before they are on the network again: %s", cluster.Names(lost))
	}
	version := cmp.Or(s.documents.version, s.Stored)
	if lagging := cluster.Select(s.Hosts, (*cluster.Host).IsMember, func(h *cluster.Host) bool { return h.KubeletLags(version) }); len(lagging) > 0 {
		event.Note(ctx, "these hosts keep a kubelet older than %s, which kubeinit has not installed; install the new one without restarting it, "+
			"and `kubeinit cluster apply` drains each and starts it: %s", version, cluster.Names(lagging))
	}
}

func summarize(steps []cluster.Step) string {
	var sentences []string
	if removed := hostsOf(steps, cluster.Remove); len(removed) > 0 {
		sentences = append(sentences, "This removes "+cluster.Names(removed)+" from the cluster. Each that can be reached loses its keys, its etcd data and its pods' emptyDir volumes.")
	}
	if drained := hostsOf(steps, cluster.Drain); len(drained) > 0 {
		sentences = append(sentences, "The pods of "+cluster.Names(drained)+" are evicted, and lose what they have in emptyDir volumes.")
	}
	return strings.Join(sentences, "\n")
}
