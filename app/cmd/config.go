package cmd

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/phases/workflow"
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
		RunE: func(*cobra.Command, []string) error { return p.printJSON(config.NewSchema()) },
	})
	warnOfLegacyFlags(command)
	return command
}

// warnOfLegacyFlags hooks each command of a tree. One persistent hook would displace the root's.
func warnOfLegacyFlags(command *cobra.Command) {
	own := command.PreRun
	command.PreRun = func(command *cobra.Command, args []string) {
		if own != nil {
			own(command, args)
		}
		warnUnused(command, "here: no config command asks a cluster", "kubeconfig")
		warnUnused(command, "here: there is no experimental configuration API", experimentalFlag)
	}
	for _, sub := range command.Commands() {
		warnOfLegacyFlags(sub)
	}
}

const (
	experimentalFlag  = "allow-experimental-api"
	experimentalUsage = "Draws a warning, and is here for scripts that pass it: there is no experimental API to allow"
)

// check defaults and validates some documents of a file, and reports its warnings.
func check(ctx context.Context, file *config.File, kinds ...string) error {
	warnings, err := file.Check(false, kinds...)
	for _, warning := range warnings {
		event.Warn(ctx, "%s", warning)
	}
	return err
}

// checkSkipPhases adds a fault to the file for each name that is no phase.
func checkSkipPhases[T any](ctx context.Context, file *config.File, kind, field string, phases []workflow.Phase[T], skip []string) {
	for i := range skip {
		current := currentPhaseNames(event.Silent(ctx), skip[i:i+1])
		if err := workflow.Check(phases, workflow.Selection{Skip: current}); err != nil {
			file.Refuse(kind, fmt.Sprintf("%s[%d]", field, i), err)
		}
	}
}

// readWhole reads a file and checks all of its documents, with unknown fields as faults.
func (p *program) readWhole(ctx context.Context, path string) (*config.File, error) {
	file, err := p.readConfig(path)
	if err != nil {
		return nil, err
	}
	checkSkipPhases(ctx, file, v1beta4.KindInit, "skipPhases", initPhases(staged), file.Init.SkipPhases)
	checkSkipPhases(ctx, file, v1beta4.KindJoin, "skipPhases", joinPhases(staged), file.Join.SkipPhases)
	checkSkipPhases(ctx, file, v1beta4.KindReset, "skipPhases", resetPhases(), file.Reset.SkipPhases)
	checkSkipPhases(ctx, file, v1beta4.KindUpgrade, "apply.skipPhases", upgradePhases(true), file.Upgrade.Apply.SkipPhases)
	checkSkipPhases(ctx, file, v1beta4.KindUpgrade, "node.skipPhases", upgradePhases(false), file.Upgrade.Node.SkipPhases)
	warnings, err := file.Check(true, file.Documents()...)
	for _, warning := range warnings {
		event.Warn(ctx, "%s", warning)
	}
	if err == nil && len(file.Documents()) == 0 {
		err = fmt.Errorf("%s holds no configuration", path)
	}
	return file, err
}

func (p *program) configValidateCommand() *cobra.Command {
	var path string
	command := &cobra.Command{
		Use:   "validate",
		Short: "Report every fault in a configuration file",
		Long: p.help(`
			Report every fault in a configuration file, each with its line and field. Unknown fields
			are faults here, though init and join only warn of them. The host plays no part.`),
		Example: p.example(`kubeinit config validate --config cluster.yaml`),
		RunE: func(command *cobra.Command, args []string) error {
			if path == "" || len(args) > 0 {
				return errors.New("name the file with --config")
			}
			if _, err := p.readWhole(command.Context(), path); err != nil {
				return err
			}
			return p.printf("ok\n")
		},
	}
	command.Flags().StringVar(&path, "config", "", "The file to check, or - for stdin (required)")
	command.Flags().Bool(experimentalFlag, false, experimentalUsage)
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
			documents. Comments are not kept. A file with any fault is refused.`),
		Example: p.example(`kubeinit config migrate --old-config old.yaml --new-config new.yaml`),
		Args:    cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			if from == "" {
				return errors.New("name the file with --old-config")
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
				return p.printf("%s", data)
			}
			return p.saveMigrated(from, to, data)
		},
	}
	command.Flags().StringVar(&from, "old-config", "", "The file to read, or - for stdin (required)")
	command.Flags().StringVar(&to, "new-config", "", "The file to write, which may be the same (default: stdout)")
	command.Flags().Bool(experimentalFlag, false, experimentalUsage)
	return command
}

// saveMigrated makes the new file no more readable than the old, which may hold tokens, or than one that it replaces.
func (p *program) saveMigrated(from, to string, data []byte) error {
	mode := fs.FileMode(0o600)
	if old, err := p.host.Files.Mode(from); err == nil && old.IsRegular() {
		mode = old.Perm()
	}
	// A device or a pipe, such as /dev/stdout, must not be replaced by a file.
	if existing, err := p.host.Files.Mode(to); err == nil && !existing.IsRegular() {
		return os.WriteFile(to, data, mode)
	} else if err == nil {
		mode &= existing.Perm()
	}
	return p.host.Files.WriteFile(to, data, mode)
}

// keepFaults returns an error of check with only some of its faults, or nil if none is left.
func keepFaults(err error, keep func(config.Fault) bool) error {
	faults, ok := errors.AsType[config.Faults](err)
	if !ok {
		return err
	}
	if faults = slices.DeleteFunc(faults, func(f config.Fault) bool { return !keep(f) }); len(faults) == 0 {
		return nil
	}
	return faults
}
