package cmd

import (
	"cmp"
	"errors"

	"github.com/spf13/cobra"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/cmd/internal/ui"
	"github.com/kubeinit/kubeinit/app/phases/nodeconfig"
	"github.com/kubeinit/kubeinit/app/util/event"
)

func (p *program) upgradeDiffCommand() *cobra.Command {
	options := &upgradeOptions{}
	f := newUpgradeFlags(options)
	lines := f.IntP("context-lines", "c", 3, "How many unchanged lines surround each change")
	command := &cobra.Command{
		Use:     "diff [version]",
		Short:   "Show how an upgrade would change this node's static pods",
		Example: p.example(`kubeinit upgrade diff v1.34.3`),
		Args:    cobra.MaximumNArgs(1),
	}
	f.offer(command.Flags(), f.names()...)
	command.RunE = func(command *cobra.Command, args []string) error {
		ctx := command.Context()
		file, base, err := p.openUpgrade(ctx, f, options)
		if err != nil {
			return err
		}
		if !f.Changed("context-lines") {
			*lines = cmp.Or(file.Upgrade.Diff.ContextLines, *lines)
		}
		if *lines < 0 {
			return errors.New("--context-lines must not be negative")
		}
		target, err := targetVersion(ctx, args, file.Upgrade.Diff.KubernetesVersion)
		if err != nil {
			return err
		}
		r := &upgradeRun{settings: file.Upgrade.Apply}
		if err := r.aim(ctx, base.in(p.planWorld(false)), target); err != nil {
			return err
		}
		if err := r.writeFiles(event.Quiet(ctx)); err != nil {
			return err
		}
		var text string
		for _, component := range kubeinit.StaticPods() {
			before, beforeErr := nodeconfig.Manifest(p.host, component)
			after, afterErr := nodeconfig.Manifest(r.host, component)
			if err := cmp.Or(beforeErr, afterErr); err != nil {
				return err
			}
			text += event.DiffWithContext(kubeinit.ManifestPath(component), before, after, *lines)
		}
		return p.printf("%s", ui.PaintDiff(p.Out, event.Redact(text)))
	}
	return command
}
