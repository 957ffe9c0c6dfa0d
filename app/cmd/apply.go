package cmd

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/phases/uploadconfig"
	"github.com/kubeinit/kubeinit/app/phases/workflow"
)

// applyOptions are the flags of diff and apply.
type applyOptions struct {
	flags               *configFlags
	kubeconfig, patches string
	ignored             []string
	agent               kubeinit.AgentOptions
	askFlags
	output resultFormat
}

func newApplyOptions(command *cobra.Command) *applyOptions {
	o := &applyOptions{flags: newConfigFlags()}
	o.flags.Lookup("config").Usage = "A kubeadm configuration file, or - for stdin (default: the cluster's stored configuration)"
	flags := command.Flags()
	o.flags.offer(flags, "config")
	flags.StringVar(&o.kubeconfig, "kubeconfig", "", ownKubeconfigUsage)
	flags.StringVar(&o.patches, "patches", "", "A folder of patches (default: the one that this node was last given)")
	addAgentFlags(flags, &o.agent)
	o.output.addFlag(flags)
	return o
}

const ownKubeconfigUsage = "The kubeconfig with which to reach the cluster (default: admin.conf, or on a worker kubelet.conf)"

func (p *program) diffCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "diff",
		Short: "Show what apply would change on this node and in the cluster",
		Long: p.help(`
			Show how this node and the cluster's stored configuration differ from a file, or with no
			file how this node has drifted from the stored configuration. It changes nothing.

			The exit code is diff's: 0 for no difference, 1 for some, and 2 for trouble.`),
		Example: p.example(`
			kubeinit diff
			kubeinit diff --config cluster.yaml -o json`),
		Args:        cobra.NoArgs,
		Annotations: map[string]string{troubleIsTwo: ""},
	}
	options := newApplyOptions(command)
	command.RunE = func(command *cobra.Command, _ []string) error {
		ctx := command.Context()
		r, err := p.openApply(command, options, true)
		if err != nil {
			return err
		}
		checks, err := r.checks(ctx)
		if err == nil {
			// What apply would refuse is a warning here.
			err = preflight.Run(ctx, names{"all"}, checks...)
		}
		if err != nil {
			return err
		}
		plan, err := p.planApply(ctx, r)
		if err != nil {
			return err
		}
		if options.output.json {
			err = p.printJSON(plan.result("Difference"))
		} else {
			err = p.printPlan(p.Out, plan)
		}
		if err == nil && len(plan.Changes) > 0 {
			return exitCode(1)
		}
		return err
	}
	return command
}

func (p *program) applyCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "apply",
		Short: "Change this node and the cluster to match a configuration",
		Long: p.help(`
			Show what diff shows, ask, and carry it out. Only what has changed is restarted, by one
			control plane at a time, and a component that does not come up gets its old settings back.

			With --config, on a control plane, the file is stored in the cluster once this node is
			healthy. Without, this node is brought to the stored configuration: run that on each other node.`),
		Example: p.example(`
			kubeinit apply --config cluster.yaml   # on one control plane
			kubeinit apply --yes                   # on each node that it names`),
		Args: cobra.NoArgs,
	}
	options := newApplyOptions(command)
	options.add(command)
	command.Flags().StringSliceVar(&options.ignored, "ignore-preflight-errors", nil, "Checks whose errors become warnings, or all")
	command.RunE = func(command *cobra.Command, _ []string) error { return p.runApply(command, options) }
	return command
}

func (p *program) runApply(command *cobra.Command, options *applyOptions) error {
	ctx := command.Context()
	unlock, err := p.lockUnless(options.dryRun, command)
	if err != nil {
		return err
	}
	defer unlock()
	r, err := p.openApply(command, options, options.dryRun)
	if err != nil {
		return err
	}
	checks, err := r.checks(ctx)
	if err == nil {
		err = preflight.Run(ctx, r.ignored, checks...)
	}
	if err != nil {
		return err
	}
	plan, err := p.planApply(ctx, r)
	if err != nil {
		return err
	}
	shown := p.Out
	if options.output.json {
		shown = p.ErrOut
	}
	if err := p.printPlan(shown, plan); err != nil {
		return err
	}
	if !options.dryRun {
		if len(plan.Changes) > 0 && !options.yes {
			if err := p.confirm("--yes"); err != nil {
				return err
			}
		}
		// The question may have waited long for its answer.
		if err := r.checkRevision(ctx); err != nil {
			return err
		}
		if _, err := runWorkflow(ctx, p, applyPhases(), r, workflow.Selection{Serial: true}); err != nil {
			return r.explain(err)
		}
		if plan.PendingNodes, err = r.pendingNodes(ctx); err != nil {
			return err
		}
	}
	plan.DryRun = options.dryRun
	switch {
	case options.output.json:
		return p.printJSON(plan.result("ApplyResult"))
	case options.dryRun:
		return p.printf(dryRunDone)
	}
	text := "\nThis node matches the stored configuration.\n"
	if len(plan.Changes) == 0 {
		text = "This node already matches the stored configuration. Nothing was changed.\n"
	}
	if len(plan.PendingNodes) > 0 {
		text += "These nodes still need `" + p.name + " apply`: " + strings.Join(plan.PendingNodes, ", ") + "\n"
	}
	if r.isControlPlane() && r.cfg.Agent.Any() && !r.agentEverywhere {
		text += "After them, run it once more on a control plane, which finishes turning the agent's options on.\n"
	}
	return p.printf("%s", text)
}

func (r *applyRun) explain(err error) error {
	if (r.storesCluster || r.storesKubelet) && !r.hasStored && r.damage == nil && !errors.Is(err, uploadconfig.ErrChanged) {
		return fmt.Errorf("%w\nThe configuration is not stored. Fix this and re-run the same command, or run `kubeinit apply` alone to go back to the stored one", err)
	}
	return err
}

// openApply reads the node and the cluster, and lays the file over them.
func (p *program) openApply(command *cobra.Command, options *applyOptions, look bool) (*applyRun, error) {
	ctx := command.Context()
	file, err := p.load(options.flags, v1beta4.KindCluster, v1beta4.KindKubelet, v1beta4.KindKubeProxy, v1beta4.KindInit, v1beta4.KindJoin)
	if err != nil {
		return nil, err
	}
	// A bad file is refused before anything is touched, an interrupted change included.
	if _, err := file.Check(false); err != nil {
		return nil, err
	}
	base, err := p.openDamagedNode(ctx, options.kubeconfig, cmp.Or(file.Init.Timeouts, file.Join.Timeouts).WithDefaults(), look)
	if err != nil {
		return nil, err
	}
	r := &applyRun{changeRun: *base}
	r.ignored = options.ignored
	given, err := r.adopt(ctx, file)
	if err != nil {
		return nil, err
	}
	if err := r.planRepair(ctx, file); err != nil {
		return nil, err
	}
	for _, flag := range agentFlags() {
		if on, _ := command.Flags().GetBool(flag); command.Flags().Changed(flag) && !on {
			return nil, fmt.Errorf("--%s can be turned on, and not off", flag)
		}
	}
	if err := r.adoptAgent(ctx, options.agent); err != nil {
		return nil, err
	}
	if command.Flags().Changed("patches") {
		given = &v1beta4.Patches{Directory: options.patches}
	}
	return r, r.usePatches(ctx, given)
}
