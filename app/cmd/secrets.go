package cmd

import (
	"github.com/spf13/cobra"

	"github.com/kubeinit/kubeinit/app/internal/ops/reconfigure"
)

func (p *program) secretsCommand() *cobra.Command {
	rotate := &cobra.Command{
		Use:   "rotate-key",
		Short: "Replace the key that encrypts Secrets, with the cluster running",
		Long: p.help(`
			Replace the key in three steps: every API server reads with the new key, then writes with it,
			and once all Secrets are rewritten drops the old one. Each step restarts each API server.
			Run it on one control plane, and then "kubeinit apply" on those that it names, until none is
			left. After an interruption the same command resumes.`),
		Example: p.example(`kubeinit secrets rotate-key`),
		Args:    cobra.NoArgs,
	}
	var options reconfigure.Options
	options.Reviewer = p.addReviewFlags(rotate, &options.DryRun)
	rotate.Flags().StringVar(&options.Kubeconfig, "kubeconfig", "", "The kubeconfig with which to reach the cluster (default: admin.conf)")
	rotate.RunE = func(command *cobra.Command, _ []string) error {
		result, err := reconfigure.RotateKey(command.Context(), p.sys, options)
		if err != nil {
			return err
		}
		text := "\nThe key has been replaced. Make a new backup: earlier ones hold the former key, and can still be restored.\n"
		if result.RunAgain {
			text = "\nThe rotation is not finished yet.\n"
		}
		return p.print(result, unlessDryRun(result.Operation, text+p.remainderText(result)))
	}
	return group(&cobra.Command{Use: "secrets", Short: "Manage the encryption of Secrets in etcd"}, rotate)
}
