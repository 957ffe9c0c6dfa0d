package cmd

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	backupops "github.com/kubeinit/kubeinit/app/internal/ops/backup"
)

func (p *program) backupCommand() *cobra.Command {
	return group(&cobra.Command{Use: "backup", Short: "Save a control plane with etcd's data, and restore it"},
		p.backupCreateCommand(), p.backupVerifyCommand(), p.backupRestoreCommand(), p.backupScheduleCommand())
}

const recipientUsage = "Encrypt to this age public key, such as age1...; may repeat"

func (p *program) backupCreateCommand() *cobra.Command {
	var options backupops.CreateOptions
	command := &cobra.Command{
		Use:   "create file",
		Short: "Save etcd's data, the keys and the configuration in one archive",
		Long: p.help(`
			Write one archive from which "backup restore" rebuilds this control plane. Given a directory,
			it chooses a name there. It works without a quorum, so long as this node's etcd runs.

			Whoever can read the archive owns the cluster: encrypt it, and keep it off this host.`),
		Example: p.example(`
			kubeinit backup create /root/cluster.tar.gz
			kubeinit backup create /var/backups/kubernetes/ --keep 7 --recipient "$(age-keygen -y key.txt)"`),
		Args:        cobra.ExactArgs(1),
		Annotations: map[string]string{runsOnTimer: ""},
	}
	command.Flags().StringArrayVar(&options.Recipients, "recipient", nil, recipientUsage)
	command.Flags().UintVar(&options.Keep, "keep", 0, "In a directory, delete all but this many of this node's backups afterwards")
	command.Flags().BoolVar(&options.DryRun, "dry-run", false, "Say what would be saved, and write nothing")
	command.RunE = func(command *cobra.Command, args []string) error {
		options.Path = args[0]
		result, err := backupops.Create(command.Context(), p.sys, options)
		if err != nil {
			return err
		}
		return p.print(result, backupText(result)+unlessDryRun(result.Operation, ""))
	}
	return p.withTemplateFlags(command)
}

func backupText(result *output.Backup) string {
	data := "none: etcd is external"
	if result.EtcdVersion != "" {
		data = "a snapshot by etcd " + result.EtcdVersion
	}
	if result.SnapshotBytes > 0 {
		data += fmt.Sprintf(", %.1f MiB", float64(result.SnapshotBytes)/(1<<20))
	}
	const more = "\n            "
	return fmt.Sprintf("Backup:     %s\nMade:       %s, on %s\nKubernetes: %s, at %s\nData:       %s\nFiles:      %s\nPatches:    %s\n",
		result.Path, result.Created.Format(time.RFC3339), result.Node, result.KubernetesVersion, result.Endpoint, data,
		strings.Join(result.Files, more), cmp.Or(strings.Join(result.Patches, more), "none"))
}

func addIdentityFlag(command *cobra.Command, source *backupops.Source) {
	command.Flags().StringVar(&source.IdentityFile, "identity", "", "A file with the age secret key that decrypts the archive")
}

func (p *program) backupVerifyCommand() *cobra.Command {
	command := &cobra.Command{
		Use:     "verify file",
		Short:   "Check a whole archive, and say what it holds",
		Example: p.example(`kubeinit backup verify cluster.tar.gz.age --identity key.txt`),
		Args:    cobra.ExactArgs(1),
	}
	var source backupops.Source
	addIdentityFlag(command, &source)
	command.RunE = func(command *cobra.Command, args []string) error {
		source.Path = args[0]
		result, err := backupops.Verify(command.Context(), p.sys, source)
		if err != nil {
			return err
		}
		return p.print(result, backupText(result)+"\nThe archive is whole.\n")
	}
	return p.withTemplateFlags(command)
}

func (p *program) backupRestoreCommand() *cobra.Command {
	var options backupops.RestoreOptions
	command := &cobra.Command{
		Use:   "restore file",
		Short: "Rebuild the control plane from an archive, on a fresh host or in place",
		Long: p.help(`
			Make this host the one control plane of the cluster in an archive. Its name and address may
			differ from those of the host that was saved. Workers need not join again.

			The cluster goes back to the time of the backup. Its other control planes are cleared from
			it, and must stay off until they are reset. The files and data that it replaces on this host are kept.`),
		Example: p.example(`kubeinit backup restore cluster.tar.gz.age --identity key.txt`),
		Args:    cobra.ExactArgs(1),
	}
	options.Reviewer = p.addReviewFlags(command, &options.DryRun)
	addIdentityFlag(command, &options.Source)
	flags := command.Flags()
	flags.StringVar(&options.NodeName, "node-name", "", "The Node's name (default: the one that this host has, or the host name)")
	flags.StringVar(&options.Address, "apiserver-advertise-address", "", "The API server's address (default: the one that it has on this host, or that of the default route)")
	flags.StringVar(&options.Endpoint, "control-plane-endpoint", "", "A new host or host:port for the API (default: the backup's, unless that was the saved node's address)")
	flags.StringVar(&options.CRISocket, "cri-socket", "", criSocketUsage)
	flags.StringSliceVar(&options.IgnoredChecks, "ignore-preflight-errors", nil, ignoreUsage)
	command.RunE = func(command *cobra.Command, args []string) error {
		options.Path = args[0]
		result, err := backupops.Restore(command.Context(), p.sys, options)
		if err != nil {
			return err
		}
		return p.print(result, unlessDryRun(result.Operation, p.restoreText(result)))
	}
	return command
}

func (p *program) restoreText(result *output.RestoreResult) string {
	text := fmt.Sprintf("\nThe cluster is back as it was at %s, with %s as its control plane.\n", result.BackupCreated.Format(time.RFC3339), result.Node)
	if result.PreviousFilesDir != "" {
		text += "This host's earlier files are in " + result.PreviousFilesDir + ", and any earlier data is beside etcd's.\n"
	}
	if result.WithoutTimers {
		text += "The backup holds no timers. To have them here, run `" + p.name + " backup schedule enable` and `" + p.name + " certs auto-renew enable`.\n"
	}
	if result.Rotating {
		text += "The backup is from during a CA rotation, which must still be finished: `" + p.name + " certs rotate-ca status` says what comes next.\n"
	}
	text += "The other control planes still have the old data. Start only one at a time, and reset it before you start the next;\n`" + p.name + " token create --control-plane` lets it join again.\n"
	return text + p.endpointAdvice(result.Move)
}
