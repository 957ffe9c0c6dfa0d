package cmd

import (
	"context"
	"strings"

	"github.com/spf13/cobra"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	backupops "github.com/kubeinit/kubeinit/app/internal/ops/backup"
	certsops "github.com/kubeinit/kubeinit/app/internal/ops/certs"
	clusterops "github.com/kubeinit/kubeinit/app/internal/ops/cluster"
	"github.com/kubeinit/kubeinit/app/phases/certs/rotation"
)

func (p *program) clusterBackupCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "backup file",
		Short: "Save the cluster in one archive on this workstation",
		Long: p.help(`
			Have a control plane make a backup, and save it here. Given a directory, it chooses a name there.

			Whoever can read the archive owns the cluster: encrypt it.`),
		Example: p.example(`kubeinit cluster backup backups/ --config cluster.yaml --recipient "$(age-keygen -y key.txt)"`),
		Args:    cobra.ExactArgs(1),
	}
	var options clusterops.Options
	recipients := command.Flags().StringArray("recipient", nil, recipientUsage)
	return p.onCluster(command, &options, func(ctx context.Context, args []string) error {
		result, err := clusterops.Backup(ctx, p.sys, options, args[0], *recipients)
		if err != nil {
			return err
		}
		return p.print(result, backupText(result))
	})
}

func (p *program) clusterRestoreCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "restore file",
		Short: "Rebuild the whole cluster from an archive, on fresh hosts or in place",
		Long: p.help(`
			Restore a backup on one control plane, after resetting the others, and then apply the file.
			The cluster goes back to the time of the backup. Workers that it knows need not join again.`),
		Example: p.example(`kubeinit cluster restore cluster.tar.gz.age --config cluster.yaml --identity key.txt`),
		Args:    cobra.ExactArgs(1),
	}
	var options clusterops.Options
	var source backupops.Source
	addIdentityFlag(command, &source)
	addPlanFlags(command, &options)
	addDrainFlag(command, &options)
	return p.changingCluster(command, &options, func(ctx context.Context, args []string) (*output.ClusterResult, error) {
		source.Path = args[0]
		return clusterops.Restore(ctx, p.sys, options, source)
	})
}

func (p *program) clusterRenewCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "renew",
		Short: "Renew the certificates of every node",
		Long:  p.help(`Run "kubeinit certs renew all --restart" on one control plane at a time, and with --if-expiring on the workers too.`),
	}
	var options clusterops.Options
	var ifExpiring certsops.Period
	command.Flags().Var(&ifExpiring, "if-expiring", "Renew only what expires within this time, such as 30d")
	addBatchFlag(command, &options)
	return p.changingCluster(command, &options, func(ctx context.Context, _ []string) (*output.ClusterResult, error) {
		return clusterops.Renew(ctx, p.sys, options, ifExpiring.Text)
	})
}

func (p *program) clusterRotateCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "rotate-ca",
		Short: "Replace the cluster's CAs, on every node",
		Long: p.help(`
			Run the three steps of "kubeinit certs rotate-ca" on every node, or what is left of them.
			Afterwards, kubeconfigs from before no longer work: get a new one with "kubeinit cluster kubeconfig".`),
	}
	var options clusterops.Options
	authorities := command.Flags().StringSlice("authorities", nil, "What a new rotation replaces: any of "+strings.Join(rotation.Authorities(), ", ")+", or all (default ca)")
	addIgnoredChecksFlag(command, &options)
	addBatchFlag(command, &options)
	return p.changingCluster(command, &options, func(ctx context.Context, _ []string) (*output.ClusterResult, error) {
		return clusterops.RotateCA(ctx, p.sys, options, *authorities)
	})
}
