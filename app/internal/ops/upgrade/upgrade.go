// Package upgrade holds upgrade plan, diff, apply and node.
package upgrade

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"k8s.io/utils/ptr"
	"sigs.k8s.io/yaml"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/configfile"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/upgrade"
	"github.com/kubeinit/kubeinit/app/phases/workflow"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/release"
)

// Options are those of each upgrade command.
type Options struct {
	// File holds the UpgradeConfiguration, with any flags laid over it.
	File *config.File
	// Version overrides the file's. It may be a label, such as stable-1.34.
	Version    string
	Kubeconfig string
	// Only is the path of the one phase to run, or empty for all.
	Only     string
	Reviewer plan.Reviewer
	// PrintConfig, if set, is given the stored ClusterConfiguration as YAML where the file asks for that.
	PrintConfig func(text string) error
}

// ApplyPhases lists the phases of Apply.
func ApplyPhases() plan.Outline { return plan.OutlineOf(upgradePhases(true)) }

// NodePhases lists the phases of Node.
func NodePhases() plan.Outline { return plan.OutlineOf(upgradePhases(false)) }

// Apply upgrades the first control plane, and stores the new version for the other nodes.
func Apply(ctx context.Context, sys *node.System, options Options) (*output.UpgradeResult, error) {
	if err := checkFile(ctx, options.File); err != nil {
		return nil, err
	}
	r := &upgradeRun{first: true, settings: options.File.Upgrade.Apply}
	target, err := targetVersion(ctx, options.Version, r.settings.KubernetesVersion)
	if err != nil {
		return nil, err
	}
	if target.Minor() == 0 && options.Only == "" {
		return nil, failure.New(output.ReasonInvalidArgument, "name the version to upgrade to", "`kubeinit upgrade plan` lists the available versions")
	}
	return r.run(ctx, sys, options, target)
}

// Node brings an additional control plane or a worker to the stored version.
func Node(ctx context.Context, sys *node.System, options Options) (*output.UpgradeResult, error) {
	if err := checkFile(ctx, options.File); err != nil {
		return nil, err
	}
	r := &upgradeRun{settings: v1beta4.UpgradeApply{UpgradeNode: options.File.Upgrade.Node}}
	return r.run(ctx, sys, options, release.Kubernetes{})
}

func (r *upgradeRun) run(ctx context.Context, sys *node.System, options Options, target release.Kubernetes) (*output.UpgradeResult, error) {
	if r.Selection = (workflow.Selection{Only: options.Only, Serial: true}); options.Only == "" {
		r.Selection.Skip = r.settings.SkipPhases
	}
	phases, dryRun := upgradePhases(r.first), ptr.Deref(r.settings.DryRun, false)
	if err := workflow.Check(phases, r.Selection); err != nil {
		return nil, failure.Because(output.ReasonInvalidConfiguration, err)
	}
	ctx, op, err := plan.BeginOnHost(ctx, sys, dryRun)
	if err != nil {
		return nil, err
	}
	defer op.End()
	base, err := sys.Open(ctx, node.OpenOptions{Kubeconfig: options.Kubeconfig, Timeouts: options.File.Upgrade.Timeouts, ReadOnly: dryRun})
	if err != nil {
		return nil, err
	}
	if r.first && !base.IsControlPlane() {
		return nil, failure.New(output.ReasonNotAControlPlane, node.ErrNotControlPlane.Error(), "on a worker, run `kubeinit upgrade node`")
	}
	if err := r.aim(ctx, base, target); err != nil {
		return nil, err
	}
	if err := options.printConfig(r.Stored, r.settings.PrintConfig); err != nil {
		return nil, err
	}
	review, err := r.review(ctx, sys)
	if err != nil {
		return nil, err
	}
	if dryRun {
		r.Node = *r.In(sys.DryRun())
	}
	err = op.Execute(ctx, options.Reviewer, review, func(ctx context.Context) error {
		err := plan.Run(ctx, op, phases, r, r.Selection)
		if ctx.Err() == nil {
			// Unless it was interrupted, this attempt is over, so the next one must take its own backup.
			err = errors.Join(err, nodestate.SetUpgradeBackup(ctx, r.Host, ""))
		}
		if err == nil {
			err = r.recordTarget(ctx, "")
		}
		return failure.Resumable(err)
	})
	if err != nil {
		return nil, err
	}
	return &output.UpgradeResult{
		Operation: op.Result("UpgradeResult"), Node: r.Config.Node.Name, FromVersion: r.from.String(), ToVersion: r.Config.Release().String(),
		LostEdits: append([]output.LostEdit{}, review.LostEdits...), PendingControlPlanes: append([]string{}, r.others...),
	}, nil
}

// review refuses what cannot work, and finds the edits that would be lost. It is a part of preflight, and changes nothing.
func (r *upgradeRun) review(ctx context.Context, sys *node.System) (review plan.Plan, err error) {
	if !r.Selection.Includes("preflight") {
		return review, nil
	}
	if err := r.check(ctx); err != nil {
		return review, err
	}
	planned := *r
	planned.Node = *r.In(sys.DryRun())
	files, err := plan.Exact(ctx, planned.writeFiles)
	if err != nil {
		return review, err
	}
	if r.first && !r.forced() {
		review.Summary = fmt.Sprintf("This upgrades the cluster from %s to %s, beginning with %s.", r.Stored.Release(), r.Config.Release(), r.Config.Node.Name)
		review.Recheck = r.CheckRevision
	}
	review.LostEdits, err = plan.FindLostEdits(ctx, sys, &r.Node, files)
	return review, err
}

func checkFile(ctx context.Context, file *config.File) error {
	for _, kind := range file.Documents() {
		if kind != v1beta4.KindUpgrade {
			event.Warn(ctx, "the file's %s is not used: an upgrade keeps the stored configuration, which `kubeinit apply` changes", kind)
		}
	}
	return configfile.Check(ctx, file, v1beta4.KindUpgrade)
}

// openToRead opens a control plane for a command that changes nothing.
func openToRead(ctx context.Context, sys *node.System, options Options) (*node.Node, error) {
	if err := checkFile(ctx, options.File); err != nil {
		return nil, err
	}
	base, err := sys.Open(ctx, node.OpenOptions{Kubeconfig: options.Kubeconfig, Timeouts: options.File.Upgrade.Timeouts, ReadOnly: true})
	if err == nil && !base.IsControlPlane() {
		err = node.ErrNotControlPlane
	}
	return base, err
}

// targetVersion reads the given version, or else the file's version. It returns the zero value for neither.
func targetVersion(ctx context.Context, given, inFile string) (release.Kubernetes, error) {
	text := strings.TrimPrefix(cmp.Or(given, inFile), "release/")
	switch {
	case text == "":
		return release.Kubernetes{}, nil
	case release.IsLabel(text):
		return release.ResolveLabel(ctx, release.LabelServer, text)
	}
	target, err := release.Parse(text)
	return target, failure.Because(output.ReasonInvalidArgument, err)
}

func policyOf(target v1beta4.UpgradeTarget) upgrade.Policy {
	return upgrade.Policy{Experimental: ptr.Deref(target.AllowExperimentalUpgrades, false), ReleaseCandidates: ptr.Deref(target.AllowRCUpgrades, false)}
}

func (o Options) printConfig(stored *kubeinit.ClusterRuntimeConfig, asked *bool) error {
	if !ptr.Deref(asked, false) || o.PrintConfig == nil {
		return nil
	}
	data, err := yaml.Marshal(stored.Cluster)
	if err != nil {
		return err
	}
	return o.PrintConfig(event.RedactYAML(string(data)))
}
