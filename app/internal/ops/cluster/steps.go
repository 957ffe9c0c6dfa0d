package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/cluster"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/journal"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	"github.com/kubeinit/kubeinit/app/internal/remote"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// checkLimits checks the flags that limit the work, and sets batchSize.
func (s *session) checkLimits() error {
	controlPlanes := len(s.controlPlanes())
	if s.MaxConnections <= controlPlanes {
		return failure.Usage("--max-connections must be more than the %d control planes, which hold one each", controlPlanes)
	}
	limit := intstr.Parse(cmp.Or(s.MaxUnavailable, "1"))
	if percent, err := intstr.GetScaledValueFromIntOrPercent(&limit, 100, false); err != nil || percent < 1 {
		return failure.Usage("--max-unavailable takes a number of workers, such as 2, or a share of them, such as 10%%")
	}
	size, err := intstr.GetScaledValueFromIntOrPercent(&limit, len(s.Hosts)-controlPlanes, false)
	s.batchSize = max(size, 1)
	return err
}

// describe says what a step does to one of its hosts.
func describe(step cluster.Step, h *cluster.Host) string {
	if step.Action == cluster.Init && step.Version.String() != "" {
		return "begin a new cluster on " + h.Name() + ", with Kubernetes " + step.Version.String()
	}
	if postponed := h.Preparation.Postponed; step.Action == cluster.RestartKubelet && len(postponed) > 0 {
		return strings.Join(postponed, "; ") + " (" + h.Name() + ")"
	}
	if step.Action == cluster.MarkNodes {
		node := cmp.Or(h.Node, &corev1.Node{}).DeepCopy()
		if changes, _ := cluster.Mark(node, h.Spec); len(changes) > 0 {
			return strings.Join(changes, "; ") + " (" + h.Name() + ")"
		}
	}
	return strings.NewReplacer("HOST", h.Name(), "ROLE", strings.ReplaceAll(h.Spec.Role, "-", " "), "VERSION", step.Version.String()).Replace(map[cluster.Action]string{
		cluster.Install:        "install this kubeinit on HOST",
		cluster.Prepare:        "prepare HOST",
		cluster.Init:           "begin a new cluster on HOST",
		cluster.Join:           "join HOST as a ROLE",
		cluster.Configure:      "apply the configuration on HOST",
		cluster.UpgradeFirst:   "upgrade the cluster to VERSION, beginning with HOST",
		cluster.Upgrade:        "upgrade HOST to VERSION",
		cluster.MarkNodes:      "give the Node HOST its labels and taints",
		cluster.Drain:          "drain HOST",
		cluster.RestartKubelet: "start the kubelet that is installed on HOST",
		cluster.Uncordon:       "uncordon HOST",
		cluster.Reset:          "reset HOST",
		cluster.Remove:         "remove HOST from the cluster",
		cluster.Restore:        "restore the backup on HOST",
		cluster.Readdress:      "give HOST the cluster's endpoint",
		cluster.RotateCA:       "rotate the CAs on HOST",
		cluster.Renew:          "renew the certificates of HOST",
	}[step.Action])
}

func phaseOf(action cluster.Action, h *cluster.Host) string { return string(action) + "/" + h.Name() }

// entryOf returns a general journal entry for a step on a host, for when its exact changes are not known.
func entryOf(step cluster.Step, h *cluster.Host) journal.Entry {
	return journal.Entry{Phase: phaseOf(step.Action, h), Action: journal.Do, What: describe(step, h)}
}

// relabel converts the changes from a node's command into journal entries that name the action and the host.
func relabel(action cluster.Action, h *cluster.Host, changes []output.Change) (entries []journal.Entry) {
	for _, c := range changes {
		entries = append(entries, journal.Entry{Phase: phaseOf(action, h), Action: journal.Action(c.Action), What: c.What + " (" + h.Name() + ")", Reason: c.Reason, Diff: c.Diff})
	}
	return entries
}

func (s *session) record(ctx context.Context, h *cluster.Host, entries ...journal.Entry) {
	for _, entry := range entries {
		// Record quietly, since the host's relayed progress has already shown the change.
		journal.Record(s.op.Quiet(ctx), entry)
		s.peers[h].changed = true
	}
}

// ignoring returns the flag that passes the user's ignored checks, and some more, to a node's command.
func (s *session) ignoring(more ...string) []string {
	if ignored := slices.Concat(s.IgnoredChecks, more); slices.Contains(ignored, "all") {
		return []string{"--ignore-preflight-errors=all"}
	} else if len(ignored) > 0 {
		return []string{"--ignore-preflight-errors=" + strings.Join(ignored, ",")}
	}
	return nil
}

// change runs a command on a host, and records what it has changed.
func (s *session) change(ctx context.Context, action cluster.Action, h *cluster.Host, call remote.Call) error {
	return s.changeFrom(ctx, h, action, h, call)
}

// changeFrom is change for a command that runs on another host than the one it concerns.
func (s *session) changeFrom(ctx context.Context, runner *cluster.Host, action cluster.Action, h *cluster.Host, call remote.Call) error {
	var result output.Operation
	err := s.peers[runner].For(h.Name()).Call(ctx, &result, call)
	s.record(ctx, h, relabel(action, h, result.Changes)...)
	return err
}

// execute shows the plan of steps, asks, and calls run.
func (s *session) execute(ctx context.Context, review plan.Plan, steps []cluster.Step, run func(context.Context) error) (*output.ClusterResult, error) {
	review.Complete = true
	shown := map[*cluster.Host]bool{}
	for _, step := range steps {
		for _, h := range step.Hosts {
			switch {
			case step.Action == cluster.Prepare:
				review.Entries = append(review.Entries, relabel(step.Action, h, h.Preparation.Changes)...)
			case step.Action == cluster.Configure && len(h.Drift) > 0 && !shown[h]:
				review.Entries, shown[h] = append(review.Entries, relabel(step.Action, h, h.Drift)...), true
			case step.Action == cluster.Configure && h == step.Hosts[0] && !shown[h] && slices.ContainsFunc(step.Hosts, func(h *cluster.Host) bool { return len(h.Drift) > 0 }):
				// Show no entry: on this host the step only confirms that the cluster has stored the file.
			default:
				review.Entries = append(review.Entries, entryOf(step, h))
			}
		}
	}
	if s.expect(steps); len(steps) == 0 {
		review.Summary = ""
	}
	if err := s.op.Execute(ctx, s.Reviewer, review, run); err != nil {
		return nil, err
	}
	s.passOverUnreached()
	return &output.ClusterResult{Operation: s.op.Result("ClusterResult"), LostEdits: append([]output.LostEdit{}, review.LostEdits...), Hosts: s.progress()}, nil
}

// changeCluster is withSession for a command that changes the cluster. It takes the cluster's lock and surveys every host before it calls work.
func changeCluster(ctx context.Context, sys *node.System, options Options, work func(context.Context, *session) (*output.ClusterResult, error)) (result *output.ClusterResult, err error) {
	err = withSession(ctx, sys, options, func(ctx context.Context, s *session) error {
		return s.whileHolding(ctx, func(ctx context.Context) (err error) {
			if err = s.survey(ctx, s.Hosts); err == nil {
				result, err = work(ctx, s)
			}
			return err
		})
	})
	return result, err
}

// each runs work on a step's hosts in parallel, with a line of progress for each. After a failure it starts no more, and lets those running finish.
func (s *session) each(ctx context.Context, step cluster.Step, work func(*cluster.Host) error) error {
	var failed atomic.Bool
	s.sideBySide(step.Hosts, func(h *cluster.Host) {
		if failed.Load() || ctx.Err() != nil {
			return
		}
		name, outcome := h.Name(), event.Finished
		event.Emit(ctx, event.Event{Kind: event.Started, Phase: name})
		event.Emit(ctx, event.Event{Kind: event.Relayed, Phase: name, Text: describe(step, h)})
		if err := work(h); err != nil {
			s.peers[h].failure, outcome = err, event.Failed
			failed.Store(true)
		}
		event.Emit(ctx, event.Event{Kind: outcome, Phase: name})
	})
	// Return only the first failure. The table of hosts shows the others.
	if i := slices.IndexFunc(step.Hosts, func(h *cluster.Host) bool { return s.peers[h].failure != nil }); i >= 0 && ctx.Err() == nil {
		h := step.Hosts[i]
		return failure.InPhase(phaseOf(step.Action, h), fmt.Errorf("%s: %w", h.Name(), s.peers[h].failure))
	}
	return context.Cause(ctx)
}

// inTurn is like each, but runs on the control planes one at a time, and then on the workers in batches.
func (s *session) inTurn(ctx context.Context, step cluster.Step, work func(*cluster.Host) error) error {
	for _, step.Hosts = range cluster.Batches(step.Hosts, s.batchSize) {
		if err := s.each(ctx, step, work); err != nil {
			return err
		}
	}
	return nil
}

// runSteps carries out steps in order. It handles Install and Prepare itself, and calls do for every other action.
func (s *session) runSteps(ctx context.Context, steps []cluster.Step, do func(context.Context, cluster.Step) error) error {
	s.expect(steps)
	run := func(step cluster.Step) error {
		work := do
		switch step.Action {
		case cluster.Install:
			work = s.install
		case cluster.Prepare:
			work = s.prepareHosts
		}
		if err := work(ctx, step); err != nil {
			return err
		}
		for _, h := range step.Hosts {
			s.peers[h].stepsLeft--
		}
		return nil
	}
	for len(steps) > 0 {
		var err error
		step := steps[0]
		if steps = steps[1:]; step.Action == cluster.Init && s.Leader == nil {
			s.Leader = step.Hosts[0]
		}
		// What an earlier attempt has stored would let hosts join before this one has corrected it.
		if step.Action == cluster.Init && !step.Hosts[0].IsNode() && len(steps) > 0 && steps[0].Action == cluster.Join {
			err, steps = s.initAndJoin(ctx, step, steps[0], run), steps[1:]
		} else {
			err = run(step)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// expect sets each host's count of remaining steps.
func (s *session) expect(steps []cluster.Step) {
	for _, p := range s.peers {
		p.stepsLeft = 0
	}
	for _, step := range steps {
		for _, h := range step.Hosts {
			s.peers[h].stepsLeft++
		}
	}
}

func (s *session) install(ctx context.Context, step cluster.Step) error {
	return s.each(ctx, step, func(h *cluster.Host) error {
		err := s.peers[h].Install(ctx)
		if h.Installed = err == nil; h.Installed {
			s.record(ctx, h, entryOf(step, h))
		}
		return err
	})
}

// hasBegun reports whether any host has been worked on, or passed over.
func (s *session) hasBegun() bool {
	for _, p := range s.peers {
		if p.changed || p.failure != nil {
			return true
		}
	}
	return len(s.leftovers) > 0
}

// passOverUnreached records the unreachable hosts as a deferred error, so that the run fails only at its end.
func (s *session) passOverUnreached() {
	if err := cluster.CheckReached(s.Hosts, "The other hosts are done. Bring these back, or take them out of the file, and re-run the same command."); err != nil && !s.DryRun {
		s.leftovers = append(s.leftovers, failure.Because(output.ReasonHostUnreachable, err))
	}
}

func memberOf(h *cluster.Host, state output.HostState, problem error) output.ClusterMember {
	described := output.ClusterMember{Node: h.Name(), Address: h.Spec.Address, Role: output.Role(h.Spec.Role), State: state}
	if problem != nil {
		described.Detail = event.Redact(failure.FirstLine(problem))
		// The failed checks are on the lines that follow.
		if checks := failure.Flatten(problem).Checks; len(checks) > 0 && strings.HasSuffix(described.Detail, ":") {
			described.Detail += " " + strings.Join(checks, ", ")
		}
	}
	return described
}

var errUnlisted = errors.New("the file does not list it; `cluster apply --prune` removes it")

// progress returns the state in which the run has left each host so far.
func (s *session) progress() (members []output.ClusterMember) {
	for i, h := range slices.Concat(s.Hosts, s.Unlisted) {
		state, problem, unlisted := output.HostUnchanged, error(nil), i >= len(s.Hosts)
		switch p := s.peers[h]; {
		case p.failure != nil:
			state, problem = output.HostFailed, p.failure
		case p.removed && h.Problem != nil:
			state, problem = output.HostRemoved, fmt.Errorf("it was not reset: %w", h.Problem)
		case p.removed:
			state = output.HostRemoved
		case p.stepsLeft > 0:
			state = output.HostPending
		case unlisted:
			state, problem = output.HostUnlisted, errUnlisted
		case h.Problem != nil:
			state, problem = output.HostUnreachable, h.Problem
		case p.changed:
			state = output.HostChanged
		}
		members = append(members, memberOf(h, state, problem))
	}
	return members
}
