package cmd

import (
	"fmt"

	"github.com/spf13/cobra"

	addonops "github.com/kubeinit/kubeinit/app/internal/ops/addon"
)

func (p *program) addonCommand() *cobra.Command {
	var options addonops.Options
	apply := &cobra.Command{
		Use:   "apply path...",
		Short: "Install manifests from files, directories and kustomizations",
		Long: p.help(`
			Install manifests by server-side apply, with namespaces and CRDs before their users. A path
			is a file, a directory with a kustomization, or any other directory, which is read with its
			subdirectories. If one manifest is bad, none is applied. Nothing is ever deleted.`),
		Example: p.example(`kubeinit addon apply pod-network.yaml monitoring/`),
		Args:    cobra.MinimumNArgs(1),
	}
	addClusterAccessFlags(apply, &options.Kubeconfig, &options.DryRun)
	apply.RunE = func(command *cobra.Command, paths []string) error {
		options.Paths = paths
		result, err := addonops.Apply(command.Context(), p.sys, options)
		if err != nil {
			return err
		}
		return p.print(result, unlessDryRun(result.Operation, fmt.Sprintf("The manifests are applied; objects changed: %d.\n", len(result.Changes))))
	}
	return group(&cobra.Command{Use: "addon", Short: "Install your own manifests, such as a pod network"}, p.withTemplateFlags(apply), p.spreadDNSCommand())
}

func (p *program) spreadDNSCommand() *cobra.Command {
	var options addonops.SpreadOptions
	command := &cobra.Command{
		Use:   "spread-dns",
		Short: "Move a CoreDNS replica to another node, if all are on one",
		Long: p.help(`
			Delete one CoreDNS pod if all are ready on one node and another node could run it, so that
			the scheduler puts it there. init leaves a timer that does this once a second node is ready.`),
		Example: p.example(`kubeinit addon spread-dns`),
		Args:    cobra.NoArgs,
	}
	addClusterAccessFlags(command, &options.Kubeconfig, &options.DryRun)
	command.Flags().BoolVar(&options.RemoveTimer, "remove-timer", false, "Remove that timer, unless it still has to wait for a second node")
	command.RunE = func(command *cobra.Command, _ []string) error {
		result, err := addonops.SpreadDNS(command.Context(), p.sys, options)
		if err != nil {
			return err
		}
		text := "No CoreDNS replica can be moved, or none needs to be.\n"
		if result.Changed {
			text = ""
		}
		return p.print(result, unlessDryRun(result.Operation, text))
	}
	return p.withTemplateFlags(command)
}
