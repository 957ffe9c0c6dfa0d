package cmd

import (
	"strings"

	"github.com/spf13/cobra"

	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/cmd/internal/ui"
	"github.com/kubeinit/kubeinit/app/internal/ops/reconfigure"
)

const ownKubeconfigUsage = "The kubeconfig with which to reach the cluster (default: admin.conf, or on a worker kubelet.conf)"

// addApplyFlags adds the flags of diff and apply, and returns a function that fills in options from the parsed flags.
func (p *program) addApplyFlags(command *cobra.Command, options *reconfigure.Options) (load func() error) {
	f, flags := newConfigFlags(), command.Flags()
	f.Lookup("config").Usage = "A kubeadm configuration file, or - for stdin (default: the cluster's stored configuration)"
	f.addSettingsFlags()
	f.offer(flags, f.settings...)
	flags.StringVar(&options.Kubeconfig, "kubeconfig", "", ownKubeconfigUsage)
	patches := flags.String("patches", "", "A directory of patches (default: the one that this node was last given)")
	return func() (err error) {
		if flags.Changed("patches") {
			options.Patches = &v1beta4.Patches{Directory: *patches}
		}
		options.File, err = p.load(f, v1beta4.KindCluster, v1beta4.KindKubelet, v1beta4.KindKubeProxy, v1beta4.KindInit, v1beta4.KindJoin, configv1.KindSettings)
		return err
	}
}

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
	var options reconfigure.Options
	load := p.addApplyFlags(command, &options)
	command.RunE = func(command *cobra.Command, _ []string) error {
		if err := load(); err != nil {
			return err
		}
		result, err := reconfigure.Diff(command.Context(), p.sys, options)
		if err != nil {
			return err
		}
		if err := p.print(result, ui.PaintDiff(p.Out, planText(result.Changes, result.LostEdits))); err != nil || len(result.Changes) == 0 {
			return err
		}
		return exitCode(1)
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
	var options reconfigure.Options
	load := p.addApplyFlags(command, &options)
	options.Reviewer = p.addReviewFlags(command, &options.DryRun)
	command.Flags().StringSliceVar(&options.IgnoredChecks, "ignore-preflight-errors", nil, anyCheckUsage)
	command.RunE = func(command *cobra.Command, _ []string) error {
		if err := load(); err != nil {
			return err
		}
		result, err := reconfigure.Apply(command.Context(), p.sys, options)
		if err != nil {
			return err
		}
		text := "\nThis node matches the stored configuration.\n"
		if !result.Changed {
			text = "This node already matches the stored configuration. Nothing was changed.\n"
		}
		return p.print(result, unlessDryRun(result.Operation, text+p.remainderText(result)))
	}
	return command
}

// remainderText says what is left to do on other nodes.
func (p *program) remainderText(result *output.ApplyResult) (text string) {
	if len(result.PendingNodes) > 0 {
		text = "These nodes still need `" + p.name + " apply`: " + strings.Join(result.PendingNodes, ", ") + "\n"
	}
	if result.RunAgain {
		text += "The change to the Settings has another stage. When every node has applied this one, run `" + p.name + " apply` again on a control plane.\n"
	}
	return text
}
