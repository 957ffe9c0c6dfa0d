package cmd

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/util/event"
)

func (p *program) configCommand() *cobra.Command {
	return group(&cobra.Command{Use: "config", Short: "Work with configuration files"}, p.configValidateCommand())
}

// check defaults and validates some documents of a file, and reports its warnings.
func check(ctx context.Context, file *config.File, kinds ...string) error {
	warnings, err := file.Check(false, kinds...)
	for _, warning := range warnings {
		event.Warn(ctx, "%s", warning)
	}
	return err
}

func (p *program) configValidateCommand() *cobra.Command {
	flags := newConfigFlags()
	command := &cobra.Command{
		Use:   "validate",
		Short: "Report every fault in a configuration file",
		Long: p.help(`
			Report every fault in a configuration file, each with its line and field. Unknown fields
			are faults here, though init and join only warn of them. The host plays no part.`),
		Example: p.example(`kubeinit config validate --config cluster.yaml`),
		Args:    cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			if flags.path == "" {
				return errors.New("name the file with --config")
			}
			file, err := p.readConfig(flags.path)
			if err != nil {
				return err
			}
			kinds := slices.DeleteFunc([]string{
				v1beta4.KindInit, v1beta4.KindCluster, v1beta4.KindJoin, v1beta4.KindReset, v1beta4.KindKubelet, v1beta4.KindKubeProxy,
			}, func(kind string) bool { return !file.Has(kind) })
			warnings, err := file.Check(true, kinds...)
			for _, warning := range warnings {
				event.Warn(command.Context(), "%s", warning)
			}
			switch {
			case err != nil:
				return err
			case len(kinds) == 0:
				return fmt.Errorf("%s holds no configuration", flags.path)
			}
			return p.printf("ok\n")
		},
	}
	flags.offer(command.Flags(), "config")
	return command
}
