package cmd

import (
	"bytes"
	"context"
	"fmt"
	"io/fs"
	"os"

	"github.com/spf13/cobra"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/configfile"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/ops/bootstrap"
	"github.com/kubeinit/kubeinit/app/internal/ops/teardown"
	upgradeops "github.com/kubeinit/kubeinit/app/internal/ops/upgrade"
	"github.com/kubeinit/kubeinit/app/util/event"
)

func (p *program) configCommand() *cobra.Command {
	command := &cobra.Command{Use: "config", Short: "Work with configuration files"}
	command.PersistentFlags().String("kubeconfig", "", "Draws a warning, and is here for scripts that pass it: no config command asks a cluster")
	group(command, p.configValidateCommand(), p.configExplainCommand(), p.configMigrateCommand(), p.configPrintCommand(), p.configImagesCommand(), &cobra.Command{
		Use:   "schema",
		Short: "Print a JSON Schema of the configuration, for editors",
		Example: p.example(`
			kubeinit config schema > kubeadm.schema.json

			# Then, as the first line of a configuration file:
			# yaml-language-server: $schema=kubeadm.schema.json`),
		Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			schema, err := indentedJSON(config.NewSchema())
			if err != nil {
				return err
			}
			return p.printDocument(schema)
		},
	})
	warnOfLegacyFlags(command)
	return command
}

// warnOfLegacyFlags makes each command of a tree warn about kubeadm flags that have no effect. It hooks each
// command separately, because a persistent hook would replace the root's.
func warnOfLegacyFlags(command *cobra.Command) {
	own := command.PreRun
	command.PreRun = func(command *cobra.Command, args []string) {
		if own != nil {
			own(command, args)
		}
		warnUnused(command, "here: no config command asks a cluster", "kubeconfig")
		warnUnused(command, "here: there is no experimental configuration API", experimentalFlag)
		warnUnused(command, "here: kubeinit always reads v1beta3", deprecatedFlag)
	}
	for _, sub := range command.Commands() {
		warnOfLegacyFlags(sub)
	}
}

const (
	deprecatedFlag    = "allow-deprecated-api"
	experimentalFlag  = "allow-experimental-api"
	experimentalUsage = "Draws a warning, and is here for scripts that pass it: there is no experimental API to allow"
)

// readWhole reads a file and checks all of its documents, with unknown fields as errors.
func (p *program) readWhole(ctx context.Context, path string) (*config.File, error) {
	file, err := p.readConfig(path)
	if err != nil {
		return nil, err
	}
	configfile.CheckSkipPhases(ctx, file, v1beta4.KindInit, "skipPhases", bootstrap.InitPhases(), file.Init.SkipPhases)
	configfile.CheckSkipPhases(ctx, file, v1beta4.KindJoin, "skipPhases", bootstrap.JoinPhases(), file.Join.SkipPhases)
	configfile.CheckSkipPhases(ctx, file, v1beta4.KindReset, "skipPhases", teardown.ResetPhases(), file.Reset.SkipPhases)
	configfile.CheckSkipPhases(ctx, file, v1beta4.KindUpgrade, "apply.skipPhases", upgradeops.ApplyPhases(), file.Upgrade.Apply.SkipPhases)
	configfile.CheckSkipPhases(ctx, file, v1beta4.KindUpgrade, "node.skipPhases", upgradeops.NodePhases(), file.Upgrade.Node.SkipPhases)
	file.AsTemplates = file.Has(configv1.KindHosts)
	warnings, err := file.Check(true, file.Documents()...)
	for _, warning := range warnings {
		event.Warn(ctx, "%s", warning)
	}
	if err == nil && len(file.Documents()) == 0 {
		err = failure.Because(output.ReasonInvalidConfiguration, fmt.Errorf("%s holds no configuration", path))
	}
	return file, err
}

func (p *program) configValidateCommand() *cobra.Command {
	var path string
	command := &cobra.Command{
		Use:   "validate",
		Short: "Report every error in a configuration file",
		Long: p.help(`
			Report every error in a configuration file, each with its line and field. Unknown fields
			are errors here, though init and join only warn of them. The host plays no part.`),
		Example: p.example(`kubeinit config validate --config cluster.yaml`),
		RunE: func(command *cobra.Command, args []string) error {
			if path == "" || len(args) > 0 {
				return failure.Usage("name the file with --config")
			}
			file, err := p.readWhole(command.Context(), path)
			if err != nil {
				return err
			}
			return p.print(&output.ConfigResult{Header: output.NewHeader("ConfigResult"), Path: path, Kinds: file.Documents()}, "ok\n")
		},
	}
	command.Flags().StringVar(&path, "config", "", "The file to check, or - for stdin (required)")
	command.Flags().Bool(experimentalFlag, false, experimentalUsage)
	command.Flags().Bool(deprecatedFlag, false, "Draws a warning, and is here for scripts that pass it: v1beta3 is always read")
	return command
}

func (p *program) configMigrateCommand() *cobra.Command {
	var from, to string
	command := &cobra.Command{
		Use:   "migrate",
		Short: "Rewrite a configuration file as v1beta4",
		Long: p.help(`
			Rewrite a configuration file as v1beta4, with the defaults that are the same on every host.
			It adds no name, address, socket, version or token, and keeps the kubelet's and kube-proxy's
			documents. Comments are not kept. A file with any error is refused.`),
		Example: p.example(`kubeinit config migrate --old-config old.yaml --new-config new.yaml`),
		Args:    cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			if from == "" {
				return failure.Usage("name the file with --old-config")
			}
			file, err := p.readWhole(command.Context(), from)
			if err != nil {
				return err
			}
			data, err := file.YAML(file.Documents()...)
			if err != nil {
				return err
			}
			if to == "" || to == "-" {
				return p.printDocument(string(data))
			}
			result := &output.ConfigResult{Header: output.NewHeader("ConfigResult"), Path: to, Kinds: file.Documents()}
			if result.Changed, err = p.saveMigrated(from, to, data); err != nil {
				return err
			}
			return p.print(result, "")
		},
	}
	command.Flags().StringVar(&from, "old-config", "", "The file to read, or - for stdin (required)")
	command.Flags().StringVar(&to, "new-config", "", "The file to write, which may be the same (default: stdout)")
	command.Flags().Bool(experimentalFlag, false, experimentalUsage)
	return command
}

// saveMigrated writes the migrated configuration. Its permissions are no wider than those of the old
// file, which may hold tokens, or of a file that it replaces.
func (p *program) saveMigrated(from, to string, data []byte) (changed bool, err error) {
	mode := fs.FileMode(0o600)
	if old, err := p.sys.Host.Files.Mode(from); err == nil && old.IsRegular() {
		mode = old.Perm()
	}
	// A device or a pipe, such as /dev/stdout, must not be replaced by a file.
	if existing, err := p.sys.Host.Files.Mode(to); err == nil && !existing.IsRegular() {
		return true, os.WriteFile(to, data, mode)
	} else if err == nil {
		mode &= existing.Perm()
		if present, _ := p.sys.Host.Read(to); bytes.Equal(present, data) && mode == existing.Perm() {
			return false, nil
		}
	}
	return true, p.sys.Host.Files.WriteFile(to, data, mode)
}
