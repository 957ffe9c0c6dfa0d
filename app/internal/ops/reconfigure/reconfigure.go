// Package reconfigure holds diff, apply and secrets rotate-key, which bring a running node and its cluster to a configuration.
package reconfigure

import (
	"cmp"
	"context"
	"errors"
	"strings"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/hardening"
	"github.com/kubeinit/kubeinit/app/internal/journal"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/phases/uploadconfig"
)

// Options are those of Diff and Apply.
type Options struct {
	// File holds the desired documents. Any document that it lacks keeps its stored value.
	File       *config.File
	Kubeconfig string
	// Patches, if not nil, overrides the file's patches and those that this node was last given.
	Patches *v1beta4.Patches
	// The rest are for Apply alone.
	IgnoredChecks []string
	DryRun        bool
	Reviewer      plan.Reviewer
}

// Diff returns what Apply would change.
func Diff(ctx context.Context, sys *node.System, options Options) (*output.Difference, error) {
	options.DryRun = true
	r, err := open(ctx, sys, options)
	if err != nil {
		return nil, err
	}
	// What apply would refuse is a warning here.
	r.Ignored = []string{"all"}
	planned, left, err := r.plan(ctx, sys)
	return &output.Difference{
		Operation: output.Operation{Header: output.NewHeader("Difference"), Changes: planned.Changes(), Phases: []output.PhaseTime{}},
		Node:      r.Config.Node.Name, LostEdits: planned.LostEdits, PendingNodes: left.nodes, RunAgain: left.stage,
	}, err
}

// Apply changes this node, and on a control plane the stored configuration, to match a configuration.
func Apply(ctx context.Context, sys *node.System, options Options) (*output.ApplyResult, error) {
	return carryOut(ctx, sys, options, open)
}

func carryOut(ctx context.Context, sys *node.System, options Options, open func(context.Context, *node.System, Options) (*applyRun, error)) (*output.ApplyResult, error) {
	ctx, op, err := plan.BeginOnHost(ctx, sys, options.DryRun)
	if err != nil {
		return nil, err
	}
	defer op.End()
	r, err := open(ctx, sys, options)
	if err != nil {
		return nil, err
	}
	planned, left, err := r.plan(ctx, sys)
	if err != nil {
		return nil, err
	}
	err = op.Execute(ctx, options.Reviewer, planned, func(ctx context.Context) (err error) {
		err = r.rounds(ctx, func(ctx context.Context, phases []applyPhase) error { return plan.Run(ctx, op, phases, r, plan.Serial) })
		if err != nil {
			return r.explain(err)
		}
		left, err = r.remainder(ctx)
		return err
	})
	if err != nil {
		return nil, err
	}
	return &output.ApplyResult{
		Operation: op.Result("ApplyResult"), Node: r.Config.Node.Name, LostEdits: planned.LostEdits, PendingNodes: left.nodes, RunAgain: left.stage,
	}, nil
}

// open reads the node and the cluster, and lays the file over them.
func open(ctx context.Context, sys *node.System, options Options) (*applyRun, error) {
	file := options.File
	// A bad file is refused before anything is touched, an interrupted change included.
	if _, err := file.Check(false); err != nil {
		return nil, err
	}
	opened, err := sys.Open(ctx, node.OpenOptions{
		Kubeconfig: options.Kubeconfig, Timeouts: cmp.Or(file.Init.Timeouts, file.Join.Timeouts).WithDefaults(), ReadOnly: options.DryRun, AllowDamage: true,
	})
	if err != nil {
		return nil, err
	}
	r := &applyRun{Node: *opened}
	r.Ignored = options.IgnoredChecks
	inFile, err := r.adopt(ctx, file)
	if err != nil {
		return nil, err
	}
	if err := r.planRepair(ctx, file); err != nil {
		return nil, err
	}
	if err := r.adoptSettings(ctx, file); err != nil {
		return nil, err
	}
	return r, r.UsePatches(ctx, cmp.Or(options.Patches, inFile))
}

// remainder is what a run leaves to do: the nodes that have yet to follow it, and whether another stage comes after them.
type remainder struct {
	nodes []string
	stage bool
}

func (r *applyRun) remainder(ctx context.Context) (remainder, error) {
	nodes, err := r.pendingNodes(ctx)
	return remainder{nodes, r.unfinished()}, err
}

// plan runs the preflight checks, and returns the plan and what would remain to be done after it.
func (r *applyRun) plan(ctx context.Context, sys *node.System) (p plan.Plan, left remainder, err error) {
	if !r.onlyKeys {
		checks, err := r.checks(ctx, sys)
		if err == nil {
			err = preflight.Run(ctx, r.Ignored, checks...)
		}
		if err != nil {
			return p, left, err
		}
	}
	planned := *r
	planned.Node = *r.In(sys.DryRun())
	p, err = plan.Exact(ctx, func(ctx context.Context) error {
		return planned.rounds(ctx, func(ctx context.Context, phases []applyPhase) error {
			return plan.Phases(phases, &planned, plan.Serial)(ctx)
		})
	})
	if err != nil {
		return p, left, err
	}
	if left, err = planned.remainder(ctx); err != nil || r.onlyKeys {
		return p, left, err
	}
	if err := r.planPodSecurity(ctx, &p); err != nil {
		return p, left, err
	}
	p.Recheck = r.CheckRevision
	p.LostEdits, err = plan.FindLostEdits(ctx, sys, &r.Node, p)
	return p, left, err
}

// planPodSecurity adds an entry to a plan that turns Pod Security on. The entry lists the workloads that would be refused.
func (r *applyRun) planPodSecurity(ctx context.Context, p *plan.Plan) error {
	if !r.IsControlPlane() || hardening.EnforcesPodSecurity(r.Stored) || !hardening.EnforcesPodSecurity(r.Config) {
		return nil
	}
	refused, err := hardening.RefusedWorkloads(ctx, r.Admin)
	entry := journal.Entry{Phase: "profile", Action: journal.Do, What: "enforce the Pod Security level baseline", Reason: "every running workload meets it"}
	if len(refused) > 0 {
		entry.Reason = "these workloads keep their running pods, and get no new ones; " + hardening.Exemption + "\n  " + strings.Join(refused, "\n  ")
	}
	p.Entries = append(p.Entries, entry)
	return err
}

func (r *applyRun) explain(err error) error {
	if r.advancing || r.keys.Goal != "" {
		return failure.Resumable(err)
	}
	if (r.storesCluster || r.storesKubelet || r.storesSettings) && !r.hasStored && r.Damage == nil && !errors.Is(err, uploadconfig.ErrChanged) {
		return failure.WithFix(err, "The configuration is not stored. Fix this and re-run the same command, or run `kubeinit apply` alone to go back to the stored one.")
	}
	return err
}
