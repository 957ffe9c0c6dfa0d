// Package reconfigure holds diff and apply, which bring a running node and its cluster to a configuration.
package reconfigure

import (
	"cmp"
	"context"
	"errors"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/phases/uploadconfig"
)

// Options are those of Diff and Apply.
type Options struct {
	// File holds the documents to reach. What it lacks stays as it is stored.
	File       *config.File
	Kubeconfig string
	// Patches, if not nil, wins over the file's and over those that this node was last given.
	Patches *v1beta4.Patches
	// Agent holds the options to turn on.
	Agent kubeinit.AgentOptions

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
	planned, pending, err := r.plan(ctx, sys)
	return &output.Difference{
		Operation: output.Operation{Header: output.NewHeader("Difference"), Changes: planned.Changes(), Phases: []output.PhaseTime{}},
		Node:      r.Config.Node.Name, LostEdits: planned.LostEdits, PendingNodes: pending,
	}, err
}

// Apply changes this node, and on a control plane the stored configuration, to match a configuration.
func Apply(ctx context.Context, sys *node.System, options Options) (*output.ApplyResult, error) {
	ctx, op, err := plan.BeginOnHost(ctx, sys, options.DryRun)
	if err != nil {
		return nil, err
	}
	defer op.End()
	r, err := open(ctx, sys, options)
	if err != nil {
		return nil, err
	}
	planned, pending, err := r.plan(ctx, sys)
	if err != nil {
		return nil, err
	}
	err = op.Execute(ctx, options.Reviewer, planned, func(ctx context.Context) (err error) {
		if err := plan.Run(ctx, op, phases(), r, plan.Serial); err != nil {
			return r.explain(err)
		}
		pending, err = r.pendingNodes(ctx)
		return err
	})
	if err != nil {
		return nil, err
	}
	return &output.ApplyResult{
		Operation: op.Result("ApplyResult"), Node: r.Config.Node.Name, LostEdits: planned.LostEdits, PendingNodes: pending,
		RunAgain: r.IsControlPlane() && r.Config.Agent.Any() && !r.agentEverywhere,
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
	if err := r.adoptAgent(ctx, options.Agent); err != nil {
		return nil, err
	}
	return r, r.UsePatches(ctx, cmp.Or(options.Patches, inFile))
}

// plan makes the checks, and returns the plan and the nodes that would be left to follow it.
func (r *applyRun) plan(ctx context.Context, sys *node.System) (p plan.Plan, pending []string, err error) {
	checks, err := r.checks(ctx)
	if err == nil {
		err = preflight.Run(ctx, r.Ignored, checks...)
	}
	if err != nil {
		return p, nil, err
	}
	planned := *r
	planned.Node = *r.In(sys.DryRun())
	if p, err = plan.Exact(ctx, plan.Phases(phases(), &planned, plan.Serial)); err != nil {
		return p, nil, err
	}
	if pending, err = planned.pendingNodes(ctx); err != nil {
		return p, nil, err
	}
	p.Recheck = r.CheckRevision
	p.LostEdits, err = plan.FindLostEdits(ctx, sys, &r.Node, p)
	return p, pending, err
}

func (r *applyRun) explain(err error) error {
	if (r.storesCluster || r.storesKubelet) && !r.hasStored && r.Damage == nil && !errors.Is(err, uploadconfig.ErrChanged) {
		return failure.WithFix(err, "The configuration is not stored. Fix this and re-run the same command, or run `kubeinit apply` alone to go back to the stored one.")
	}
	return err
}
