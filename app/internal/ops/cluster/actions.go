package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/cluster"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/remote"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// do carries out a step of cluster.Plan.
func (s *session) do(ctx context.Context, step cluster.Step) error {
	switch step.Action {
	case cluster.Configure:
		return s.configure(ctx, step)
	case cluster.Join:
		return s.join(ctx, step)
	case cluster.MarkNodes:
		return s.mark(ctx, step)
	}
	return s.each(ctx, step, func(h *cluster.Host) error { return s.doOn(ctx, step, h) })
}

func (s *session) doOn(ctx context.Context, step cluster.Step, h *cluster.Host) error {
	d := s.documents
	onHost := func(call remote.Call) error { return s.change(ctx, step.Action, h, call) }
	onLeader := func(args ...string) error {
		return s.changeFrom(ctx, s.Leader, step.Action, h, remote.Call{Args: args})
	}
	switch step.Action {
	case cluster.Init:
		return becomeMember(h, onHost(d.initCall(h, step.Version, s.ignoring()...)))
	case cluster.UpgradeFirst:
		return onHost(d.upgradeCall(append([]string{"apply", "--yes", step.Version.String()}, s.ignoring()...)...))
	case cluster.Upgrade:
		return onHost(d.upgradeCall(append([]string{"node"}, s.ignoring()...)...))
	case cluster.Drain:
		return onLeader(append(remoteArgs("drain", "--timeout="+s.DrainTimeout.String(), h.Name()), s.ignoring()...)...)
	case cluster.RestartKubelet:
		if len(h.Preparation.Postponed) > 0 {
			// If prepareOn installs a kubelet it also starts it, so no further restart is needed.
			if err := s.prepareOn(ctx, step, h); err != nil || h.Preparation.Kubelet != "" {
				return err
			}
		}
		return onHost(remote.Call{Args: remoteArgs("restart-kubelet")})
	case cluster.Uncordon:
		return onLeader(remoteArgs("uncordon", h.Name())...)
	case cluster.Reset:
		return onHost(d.resetCall(h, append(s.ignoring(), leaveNoKeys)...))
	case cluster.Remove:
		// A Node that has just been reset still shows as Ready.
		err := onLeader(append([]string{"node", "remove", "--yes", h.Name()}, s.ignoring("NodeReady")...)...)
		s.peers[h].removed = err == nil
		return err
	}
	return fmt.Errorf("%s: %w", step.Action, errors.ErrUnsupported)
}

// becomeMember updates a host's status after a successful init or join, so that later steps treat it as a node. It returns err.
func becomeMember(h *cluster.Host, err error) error {
	if err == nil {
		status := *h.Status
		status.Node, status.Role, status.UnfinishedOperation = h.Name(), output.Role(h.Spec.Role), ""
		h.Status = &status
	}
	return err
}

// configure applies the file on the step's first host and then on the other nodes, and repeats that until the change has no stage left.
func (s *session) configure(ctx context.Context, step cluster.Step) error {
	// This exceeds the number of stages of all Settings together.
	const maxRounds = 12
	first, due := step.Hosts[0], step.Hosts[1:]
	for range maxRounds {
		var result output.ApplyResult
		step.Hosts = []*cluster.Host{first}
		err := s.each(ctx, step, func(h *cluster.Host) error {
			err := s.peers[h].Call(ctx, &result, s.documents.withShared(s.documents.applyCall(h, s.ignoring()...), step.Version))
			s.record(ctx, h, relabel(step.Action, h, result.Changes)...)
			return err
		})
		if err != nil {
			return err
		}
		step.Hosts = cluster.Select(s.Hosts, (*cluster.Host).IsMember, func(h *cluster.Host) bool {
			return h != first && (slices.Contains(due, h) || slices.Contains(result.PendingNodes, h.Name()))
		})
		if due = nil; len(step.Hosts) == 0 && (!result.RunAgain || !result.Changed) {
			s.reportRemainder(ctx, result)
			return nil
		}
		err = s.inTurn(ctx, step, func(h *cluster.Host) error {
			return s.change(ctx, step.Action, h, s.documents.applyCall(h, s.ignoring()...))
		})
		if err != nil {
			return err
		}
	}
	return fmt.Errorf("the nodes still have changes to apply after %d rounds; `kubeinit cluster diff` shows them", maxRounds)
}

// reportRemainder reports the nodes that still have to apply the change but cannot, because they are unlisted, unreachable or not joined yet.
func (s *session) reportRemainder(ctx context.Context, result output.ApplyResult) {
	pending := strings.Join(result.PendingNodes, ", ")
	switch {
	case result.RunAgain && pending != "":
		s.leftovers = append(s.leftovers, failure.New(output.ReasonOperationUnfinished, "the change has another stage, which waits for "+pending,
			"list each in the file and bring it back, or remove it with --prune, and re-run the same command"))
	case pending != "":
		event.Warn(ctx, "these nodes have yet to apply the change, and this run cannot have them do so: %s", pending)
	}
}

// mark has the leader mark all of the step's Nodes in one command.
func (s *session) mark(ctx context.Context, step cluster.Step) error {
	var specs []configv1.Host
	for _, h := range step.Hosts {
		spec := h.Spec
		spec.Name = h.Name()
		specs = append(specs, spec)
	}
	text, err := json.Marshal(specs)
	if err == nil {
		err = s.peers[s.Leader].Call(ctx, &output.Operation{}, remote.Call{Args: remoteArgs("mark"), Stdin: text})
	}
	if err != nil {
		return failure.InPhase(phaseOf(step.Action, s.Leader), err)
	}
	for _, h := range step.Hosts {
		s.record(ctx, h, entryOf(step, h))
	}
	return nil
}
