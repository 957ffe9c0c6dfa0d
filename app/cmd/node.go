package cmd

import (
	"fmt"

	"github.com/spf13/cobra"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	readdressops "github.com/kubeinit/kubeinit/app/internal/ops/readdress"
	"github.com/kubeinit/kubeinit/app/internal/ops/teardown"
)

func (p *program) nodeCommand() *cobra.Command {
	return group(&cobra.Command{Use: "node", Short: "Prepare, show, repair and remove nodes"}, p.nodePrepareCommand(), p.nodeStatusCommand(), p.nodeRemoveCommand(), p.readdressCommand())
}

func (p *program) nodeRemoveCommand() *cobra.Command {
	review := &reviewer{program: p, flag: "--yes"}
	options := teardown.RemoveOptions{Reviewer: review}
	command := &cobra.Command{
		Use:   "remove name",
		Short: "Clear a dead node's etcd member and Node",
		Long: p.help(`
			Clear a dead node from the cluster: its etcd member, if it has one, and its Node. Run this
			on a surviving control plane. A Node that is Ready is refused: run "kubeinit reset" on that host.

			A learner that never started has no name; give its ID, as doctor shows it.`),
		Example: p.example(`kubeinit node remove cp-2`),
		Args:    cobra.ExactArgs(1),
		RunE: func(command *cobra.Command, args []string) error {
			// Without a terminal, skip the confirmation: scripts do not expect it, and cannot answer.
			options.Name, review.agreed = args[0], review.agreed || !p.isInteractive()
			result, err := teardown.Remove(command.Context(), p.sys, options)
			if err != nil {
				return err
			}
			return p.print(result, unlessDryRun(result.Operation, args[0]+" is removed. If its host comes back, reset it before it joins again.\n"))
		},
	}
	addClusterAccessFlags(command, &options.Kubeconfig, &options.DryRun)
	command.Flags().BoolVarP(&review.agreed, "yes", "y", false, "Do not ask first; it asks only on a terminal")
	command.Flags().StringSliceVar(&options.IgnoredChecks, "ignore-preflight-errors", nil, "Checks whose errors become warnings: NodeReady, EtcdQuorum, or all")
	return command
}

func (p *program) readdressCommand() *cobra.Command {
	var options readdressops.Options
	command := &cobra.Command{
		Use:   "readdress [address]",
		Short: "Repair this node after its address, or the cluster's endpoint, has changed",
		Long: p.help(`
			Move a control plane to the address that its host has now: certificates, kubeconfigs,
			manifests, its etcd member and the ConfigMaps. It works with the API server down. The
			address defaults to that of the default route, if the old one has gone.

			If the cluster's endpoint has moved, it prints the command for each other node.`),
		Example: p.example(`
			kubeinit node readdress 192.0.2.20
			kubeinit node readdress --control-plane-endpoint 192.0.2.20:6443   # on each other node`),
		Args: cobra.MaximumNArgs(1),
	}
	options.Reviewer = p.addReviewFlags(command, &options.DryRun)
	command.Flags().StringVar(&options.Endpoint, "control-plane-endpoint", "", "The host or host:port at which the API is now (default: where it was, unless that was this node's address)")
	command.RunE = func(command *cobra.Command, args []string) error {
		options.Address = append(args, "")[0]
		result, err := readdressops.Run(command.Context(), p.sys, options)
		if err != nil {
			return err
		}
		var text string
		switch previous := " Its earlier files are in " + result.PreviousFilesDir + ".\n"; {
		case result.PreviousFilesDir == "" && !result.Changed:
			text = "This node already has the right address and endpoint. Nothing was changed.\n"
		case result.DryRun:
			text = dryRunDone
		case result.PreviousFilesDir == "":
			text = "\nThe interrupted change to this node is finished.\n"
		case result.ControlPlane:
			text = "\nThis control plane is at " + result.ToAddress + "." + previous + p.endpointAdvice(result.Move)
		default:
			text = "\nThis node reaches the API at " + result.ToEndpoint + "." + previous
		}
		return p.print(result, text)
	}
	return command
}

func (p *program) endpointAdvice(move output.Move) string {
	if move.FromEndpoint == move.ToEndpoint {
		return ""
	}
	return fmt.Sprintf("\nThe cluster's endpoint has moved. Existing kubeconfigs still name the old one, so get new ones.\nRun this on each node where you have not run it yet:\n\n"+
		"  %s node readdress --yes --control-plane-endpoint %s\n", p.name, move.ToEndpoint)
}
