package cmd

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"strings"
	"time"

	"filippo.io/age"
	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/phases/backup"
	"github.com/kubeinit/kubeinit/app/phases/etcd"
	"github.com/kubeinit/kubeinit/app/phases/nodeconfig"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/timer"
	"github.com/kubeinit/kubeinit/app/phases/uploadconfig"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// backupResult is the result of backup create and verify with -o.
type backupResult struct {
	metav1.TypeMeta   `json:",inline"`
	Path              string    `json:"path"`
	Format            int       `json:"format"`
	Created           time.Time `json:"created"`
	Node              string    `json:"node"`
	KubernetesVersion string    `json:"kubernetesVersion"`
	Endpoint          string    `json:"endpoint"`
	SnapshotBytes     int64     `json:"snapshotBytes"`
	Files             []string  `json:"files"`
	Patches           []string  `json:"patches"`
}

func (p *program) backupCommand() *cobra.Command {
	return group(&cobra.Command{Use: "backup", Short: "Save a control plane with etcd's data, and restore it"},
		p.backupCreateCommand(), p.backupVerifyCommand(), p.backupRestoreCommand(), p.backupScheduleCommand())
}

const recipientUsage = "Encrypt to this age public key, such as age1...; may repeat"

// parseRecipients quotes nothing: the mistake to expect is a secret key.
func parseRecipients(keys []string) ([]age.Recipient, error) {
	if len(keys) == 0 {
		return nil, nil
	}
	recipients, err := age.ParseRecipients(strings.NewReader(strings.Join(keys, "\n")))
	if err != nil || len(recipients) != len(keys) {
		return nil, errors.New("--recipient takes an age public key, which starts with age1; `age-keygen -y KEYFILE` prints it")
	}
	return recipients, nil
}

func (p *program) backupCreateCommand() *cobra.Command {
	var keys []string
	var keep uint
	var dryRun bool
	command := &cobra.Command{
		Use:   "create file",
		Short: "Save etcd's data, the keys and the configuration in one archive",
		Long: p.help(`
			Write one archive from which "backup restore" rebuilds this control plane. Given a folder,
			it makes up a name there. It works without a quorum, so long as this node's etcd runs.

			Whoever can read the archive owns the cluster: encrypt it, and keep it off this host.`),
		Example: p.example(`
			kubeinit backup create /root/cluster.tar.gz
			kubeinit backup create /var/backups/kubernetes/ --keep 7 --recipient "$(age-keygen -y key.txt)"`),
		Args:        cobra.ExactArgs(1),
		Annotations: map[string]string{runsOnTimer: ""},
	}
	command.Flags().StringArrayVar(&keys, "recipient", nil, recipientUsage)
	command.Flags().UintVar(&keep, "keep", 0, "In a folder, delete all but this many of this node's backups afterwards")
	command.Flags().BoolVar(&dryRun, "dry-run", false, "Say what would be saved, and write nothing")
	printer := kube.NewPrinter(command)
	command.RunE = func(command *cobra.Command, args []string) error {
		ctx, options := command.Context(), backup.Options{Path: args[0]}
		structured, err := printer.Structured()
		if err == nil {
			options.Recipients, err = parseRecipients(keys)
		}
		mode, _ := p.host.Files.Mode(args[0])
		folder := mode.IsDir() || strings.HasSuffix(args[0], "/")
		switch {
		case err != nil:
			return err
		case !folder && p.host.Exists(args[0]):
			return fmt.Errorf("%s exists, and a backup replaces no file", args[0])
		case !folder && keep > 0:
			return errors.New("--keep needs a folder; end its name with /")
		case args[0] == "-":
			return errors.New("a backup goes to a file, so that one that fails leaves nothing")
		}
		unlock, err := p.lockUnless(dryRun, command)
		if err != nil {
			return err
		}
		defer unlock()
		cfg, record, err := p.configToSave(ctx)
		if err != nil {
			return err
		}
		w := p.world(dryRun, 0)
		if options.PatchesDir, options.Environ = record.Inputs.PatchesDir, nodeconfig.Environ(p.host, cfg); folder {
			options.Path = backup.NameIn(w.host, args[0], cfg.Node.Name, len(keys) > 0)
			if err := w.host.EnsureDir(filepath.Clean(args[0]), 0o700); err != nil {
				return err
			}
		}
		archive, err := backup.Create(ctx, w.host, w.dialEtcd, cfg, options)
		if err == nil && keep > 0 {
			err = backup.Prune(ctx, w.host, args[0], cfg.Node.Name, int(keep))
		}
		if err != nil {
			return err
		}
		if err := p.printBackup(archive, options.Path, printer, structured); err != nil || !dryRun || structured {
			return err
		}
		return p.printf(dryRunDone)
	}
	return command
}

// configToSave returns the stored configuration, from this node's etcd if no API server answers. What neither has is rebuilt from this node.
func (p *program) configToSave(ctx context.Context) (*kubeinit.ClusterRuntimeConfig, nodestate.Record, error) {
	record, _ := nodestate.ReadRecord(p.host) // readNode reports a damaged one.
	local, err := p.readNode(ctx)
	if err != nil {
		return nil, record, err
	}
	if !local.IsControlPlane() {
		return nil, record, errNoControlPlane
	}
	asked, cancel := context.WithTimeout(ctx, 2*storedConfigPatience)
	defer cancel()
	w := p.realWorld(0)
	cluster := w.connect(w.balanced(kubeinit.AdminKubeconfig))
	revision, unread := uploadconfig.Read(asked, cluster)
	if unread != nil {
		cluster = nil
	}

	if member, _ := etcd.ReadLocal(p.host); unread != nil && member != nil {
		event.Warn(ctx, "the API server does not give the configuration, so it is read from etcd: %v", unread)
		revision, unread = p.revisionInEtcd(ctx, member)
	}
	cfg, damage, err := nodeconfig.Recover(ctx, p.host, cluster, revision, local)
	if err == nil && damage != nil {
		event.Warn(ctx, "%s\n  The backup holds the configuration as it is rebuilt from this node.", firstLine(cmp.Or(unread, damage)))
	}
	return cfg, record, err
}

func (p *program) revisionInEtcd(ctx context.Context, member *etcd.Local) (*uploadconfig.Revision, error) {
	membership, err := member.Dial(p.host, p.dialEtcd, 0)
	if err != nil {
		return nil, err
	}
	cluster, err := uploadconfig.InEtcd(ctx, membership)
	if err != nil {
		return nil, err
	}
	return uploadconfig.Read(ctx, cluster)
}

func (p *program) printBackup(archive *backup.Archive, path string, printer *kube.Printer, structured bool) error {
	result := &backupResult{
		TypeMeta: metav1.TypeMeta{APIVersion: resultVersion, Kind: "Backup"}, Path: path, Format: archive.Version, Created: archive.Created, Node: archive.Node,
		KubernetesVersion: archive.KubernetesVersion, Endpoint: archive.Config.Endpoint(), SnapshotBytes: archive.SnapshotSize, Files: []string{}, Patches: []string{},
	}
	for _, file := range archive.Files {
		result.Files = append(result.Files, file.Path)
	}
	for _, patch := range archive.Patches {
		result.Patches = append(result.Patches, patch.Path)
	}
	if structured {
		return printer.Print(p.Out, result)
	}
	data := "none: etcd is external"
	if archive.EtcdTag != "" {
		data = "a snapshot by etcd " + archive.EtcdTag
	}
	if archive.SnapshotSize > 0 {
		data += fmt.Sprintf(", %.1f MiB", float64(archive.SnapshotSize)/(1<<20))
	}
	const more = "\n            "
	return p.printf("Backup:     %s\nMade:       %s, on %s\nKubernetes: %s, at %s\nData:       %s\nFiles:      %s\nPatches:    %s\n",
		path, result.Created.Format(time.RFC3339), result.Node, result.KubernetesVersion, result.Endpoint, data,
		strings.Join(result.Files, more), cmp.Or(strings.Join(result.Patches, more), "none"))
}

// addIdentityFlag returns what opens an archive with that flag's keys.
func (p *program) addIdentityFlag(command *cobra.Command) func(path string) (backup.Source, error) {
	keyFile := command.Flags().String("identity", "", "A file with the age secret key that decrypts the archive")
	return func(path string) (backup.Source, error) {
		source := backup.Source{Path: path}
		if *keyFile == "" {
			return source, nil
		}
		// The name is not quoted, in case it is the key itself.
		data, err := p.host.Files.ReadFile(*keyFile)
		if pathError, ok := errors.AsType[*fs.PathError](err); ok {
			return source, fmt.Errorf("read the file that --identity names: %w", pathError.Err)
		}
		if source.Identities, err = age.ParseIdentities(bytes.NewReader(data)); err != nil {
			return source, fmt.Errorf("%s is not an age key file as age-keygen writes it, with a line that starts with AGE-SECRET-KEY-", *keyFile)
		}
		return source, nil
	}
}

func (p *program) backupVerifyCommand() *cobra.Command {
	command := &cobra.Command{
		Use:     "verify file",
		Short:   "Check a whole archive, and say what it holds",
		Example: p.example(`kubeinit backup verify cluster.tar.gz.age --identity key.txt`),
		Args:    cobra.ExactArgs(1),
	}
	open, printer := p.addIdentityFlag(command), kube.NewPrinter(command)
	command.RunE = func(command *cobra.Command, args []string) error {
		structured, err := printer.Structured()
		if err != nil {
			return err
		}
		source, err := open(args[0])
		if err != nil {
			return err
		}
		archive, err := source.Verify(command.Context(), p.host)
		if err != nil {
			return err
		}
		if err := p.printBackup(archive, args[0], printer, structured); err != nil || structured {
			return err
		}
		return p.printf("\nThe archive is whole.\n")
	}
	return command
}

func (p *program) backupScheduleCommand() *cobra.Command {
	enable := &cobra.Command{
		Use: "enable folder", Short: "Install and start the timer", Args: cobra.ExactArgs(1),
		Example: p.example(`kubeinit backup schedule enable /var/backups/kubernetes --keep 24 --calendar hourly`),
	}
	keys := enable.Flags().StringArray("recipient", nil, recipientUsage)
	keep := enable.Flags().Uint("keep", 7, "How many backups to keep")
	calendar := enable.Flags().String("calendar", "daily", "When to run, as systemd's OnCalendar takes it")
	return group(&cobra.Command{Use: "schedule", Short: "Have systemd make backups, and keep the last few"},
		p.timerCommands(timer.Backup, enable, func(args []string) (timer.Job, error) {
			dir, err := filepath.Abs(args[0])
			job := timer.Job{Description: "Back up the Kubernetes control plane", Calendar: *calendar, Command: names{"backup", "create", dir + "/", "--keep", fmt.Sprint(*keep)}}
			for _, key := range *keys {
				job.Command = append(job.Command, "--recipient", strings.TrimSpace(key))
			}
			if err == nil {
				_, err = parseRecipients(*keys)
			}
			switch {
			case err == nil && *keep == 0:
				err = errors.New("--keep must be at least 1")
			case err == nil && !p.host.Exists(kubeinit.ManifestPath(kubeinit.APIServer)):
				err = errNoControlPlane
			}
			return job, err
		})...)
}
