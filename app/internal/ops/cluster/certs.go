package cluster

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/cluster"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	"github.com/kubeinit/kubeinit/app/internal/remote"
	"github.com/kubeinit/kubeinit/app/phases/certs/rotation"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// Renew renews the certificates of every node, and restarts what holds them. ifExpiring may be empty. It works with the cluster down.
func Renew(ctx context.Context, sys *node.System, options Options, ifExpiring string) (*output.ClusterResult, error) {
	call := remote.Call{Args: []string{"certs", "renew", "all", "--restart"}}
	if ifExpiring != "" {
		call.Args = append(call.Args, "--if-expiring="+ifExpiring)
	}
	return changeCluster(ctx, sys, options, func(ctx context.Context, s *session) (*output.ClusterResult, error) {
		if err := s.checkMembers(); err != nil {
			return nil, err
		}
		// Without --if-expiring, workers are skipped: their kubelets renew all of their certificates.
		due := cluster.Select(s.Hosts, (*cluster.Host).IsMember, func(h *cluster.Host) bool { return h.IsControlPlane() || ifExpiring != "" })
		var steps cluster.Steps
		steps.Install(due)
		steps.InTurn(cluster.Renew, s.Stored, s.batchSize, due)
		return s.executeEach(ctx, "", steps, func(ctx context.Context, h *cluster.Host) error { return s.change(ctx, cluster.Renew, h, call) })
	})
}

// checkMembers refuses unless the nodes are one cluster, and are control planes where the file says so.
func (s *session) checkMembers() error {
	if err := s.requireCluster(); err != nil {
		return err
	}
	return cluster.Refuse(s.CheckOneCluster(nil, ""), s.CheckRoles())
}

// executeEach is like execute, but calls work for each host of each step. runSteps still handles Install and Prepare itself.
func (s *session) executeEach(ctx context.Context, summary string, steps cluster.Steps, work func(context.Context, *cluster.Host) error) (*output.ClusterResult, error) {
	return s.execute(ctx, plan.Plan{Summary: summary}, steps, func(ctx context.Context) error {
		return s.runSteps(ctx, steps, func(ctx context.Context, step cluster.Step) error {
			return s.each(ctx, step, func(h *cluster.Host) error { return work(ctx, h) })
		})
	})
}

// RotateCA takes every node through the three steps of a rotation, or through what is left of one. authorities may be nil.
func RotateCA(ctx context.Context, sys *node.System, options Options, authorities []string) (*output.ClusterResult, error) {
	if slices.ContainsFunc(authorities, func(name string) bool { return name != "all" && !slices.Contains(rotation.Authorities(), name) }) {
		return nil, failure.Usage("--authorities takes %s, or all", strings.Join(rotation.Authorities(), ", "))
	}
	return changeCluster(ctx, sys, options, func(ctx context.Context, s *session) (*output.ClusterResult, error) {
		if err := s.checkAllPresent(ctx); err != nil {
			return nil, err
		}
		r := &rotator{session: s, authorities: authorities}
		if err := r.locate(ctx); err != nil {
			return nil, err
		}
		summary := "This replaces the cluster's keys (" + cmp.Or(strings.Join(authorities, ", "), "ca") + "). Kubeconfigs and tokens that the old ones signed stop working."
		if r.begins = r.NextStep == ""; !r.begins {
			summary = fmt.Sprintf("This finishes the rotation of %s, from the step %s.", strings.Join(r.Authorities, ", "), r.NextStep)
			event.Note(ctx, "a rotation of %s is under way, and is finished in place of a new one", strings.Join(r.Authorities, ", "))
		}
		var steps cluster.Steps
		members := cluster.Select(s.Hosts, (*cluster.Host).IsMember)
		steps.Install(members)
		steps.Together(cluster.RotateCA, s.Stored, members...)
		return s.execute(ctx, plan.Plan{Summary: summary}, steps, func(ctx context.Context) error { return s.runSteps(ctx, steps, r.finish) })
	})
}

// checkAllPresent refuses unless every Node can take part. One that missed a rotation would be locked out.
func (s *session) checkAllPresent(ctx context.Context) error {
	if err := cluster.CheckReached(s.Hosts, "Every node must take part. Bring these back, or remove them with `kubeinit cluster apply --prune`."); err != nil {
		return failure.Because(output.ReasonHostUnreachable, err)
	}
	if err := s.checkMembers(); err != nil {
		return err
	}
	if err := s.list(ctx); err != nil {
		return err
	}
	unfinished := cluster.Select(s.Hosts, (*cluster.Host).IsNode, func(h *cluster.Host) bool { return !h.IsMember() || h.Node == nil })
	if absent := slices.Concat(s.Unlisted, unfinished); len(absent) > 0 {
		return cluster.Refuse(fmt.Errorf("every node must take part, and these are not in the file or have not joined: %s; run `kubeinit cluster apply` first", cluster.Names(absent)))
	}
	return nil
}

// rotator drives a CA rotation. It takes each next step from the rotation state that is stored in the cluster.
type rotator struct {
	*session
	output.Rotation
	authorities []string
	// begins means that a new rotation has yet to be started.
	begins bool
}

func (r *rotator) locate(ctx context.Context) error {
	var status output.RotationStatus
	err := r.peers[r.Leader].Call(ctx, &status, remote.Call{Args: []string{"certs", "rotate-ca", "status"}})
	r.Rotation = status.Rotation
	return err
}

func (r *rotator) finish(ctx context.Context, step cluster.Step) error {
	// Each of three steps may need a second round, in which a control plane publishes its outcome.
	const maxRounds = 9
	// The last run may have stopped because a pod network still had an old token, and only the switch step checks that again.
	if switched := rotation.Switch.String(); r.Step == switched && len(r.PendingNodes) == 0 {
		call := remote.Call{Args: append([]string{"certs", "rotate-ca", switched, "--yes"}, r.ignoring()...)}
		if err := r.inTurn(ctx, step, func(h *cluster.Host) error { return r.change(ctx, step.Action, h, call) }); err != nil {
			return err
		}
	}
	for range maxRounds {
		if !r.begins && r.NextStep == "" {
			return nil
		}
		if err := r.round(ctx, step); err != nil {
			return err
		}
		if err := r.locate(ctx); err != nil {
			return err
		}
	}
	return fmt.Errorf("the rotation is still at %s after %d rounds; `kubeinit certs rotate-ca status` on a control plane says why", r.Step, maxRounds)
}

// round runs the next step on a control plane that has the new keys, and then on the nodes that are behind.
func (r *rotator) round(ctx context.Context, step cluster.Step) error {
	trust := rotation.Trust.String()
	args, first := append([]string{"certs", "rotate-ca", r.NextStep, "--yes"}, r.ignoring()...), []string(nil)
	if r.begins || r.NextStep == trust {
		args = []string{"certs", "rotate-ca", trust, "--yes"}
	}
	if r.begins && r.authorities != nil {
		first = []string{"--authorities=" + strings.Join(r.authorities, ",")}
	}
	var result output.RotationResult
	source := r.source()
	step.Hosts, r.begins = []*cluster.Host{source}, false
	err := r.each(ctx, step, func(h *cluster.Host) error {
		err := r.peers[h].Call(ctx, &result, remote.Call{Args: slices.Concat(args, first)})
		r.record(ctx, h, relabel(step.Action, h, result.Changes)...)
		return err
	})
	if err != nil {
		return err
	}
	step.Hosts = cluster.Select(r.Hosts, (*cluster.Host).IsMember, func(h *cluster.Host) bool { return slices.Contains(result.PendingNodes, h.Name()) })
	return r.inTurn(ctx, step, func(h *cluster.Host) error {
		call := remote.Call{Args: args}
		if h.IsControlPlane() && result.CertificateKey != "" {
			call.Args, call.Files = slices.Concat(args, []string{"--certificate-key-file=key"}), map[string][]byte{"key": []byte(result.CertificateKey)}
		}
		return r.change(ctx, step.Action, h, call)
	})
}

// source picks the control plane that starts a round. It prefers one that has completed the first step, and then one that was interrupted in it.
func (r *rotator) source() *cluster.Host {
	if r.begins {
		return r.Leader
	}
	controlPlanes := cluster.Select(r.controlPlanes(), (*cluster.Host).IsMember)
	trusts := func(h *cluster.Host) bool {
		return slices.ContainsFunc(r.Nodes, func(n output.RotationNode) bool { return n.Name == h.Name() && n.Done != rotation.Pass(0).String() })
	}
	return slices.Concat(cluster.Select(controlPlanes, trusts), cluster.Select(controlPlanes, (*cluster.Host).IsRotating), []*cluster.Host{r.Leader})[0]
}
