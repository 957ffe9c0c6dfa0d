package cmd

import (
	"cmp"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/cmd/internal/ui"
	upgradeops "github.com/kubeinit/kubeinit/app/internal/ops/upgrade"
)

func (p *program) upgradePlanCommand() *cobra.Command {
	f := newUpgradeFlags()
	f.addTargetFlags("plan", func(c *config.File) *v1beta4.UpgradeTarget { return &c.Upgrade.Plan.UpgradeTarget })
	f.addSwitch("etcd-upgrade", true, "plan.etcdUpgrade", "Include etcd in the plan", func(c *config.File) **bool { return &c.Upgrade.Plan.EtcdUpgrade })
	f.addIgnoreFlag(v1beta4.KindUpgrade, "plan.ignorePreflightErrors", anyCheckUsage, func(c *config.File) *[]string { return &c.Upgrade.Plan.IgnorePreflightErrors })
	command := &cobra.Command{
		Use:   "plan [version]",
		Short: "List the available upgrades, and check that the cluster is fit for them",
		Long: p.help(`
			List what an upgrade would change. With no version, the newest patches of this minor and of
			the next are looked up online; without a network, the installed kubelet's version is offered.`),
		Example: p.example(`kubeinit upgrade plan v1.34.3`),
		Args:    cobra.MaximumNArgs(1),
	}
	f.offer(command.Flags(), f.names()...)
	command.RunE = func(command *cobra.Command, args []string) error {
		options, err := p.upgradeOptions(command.Context(), f, args)
		if err != nil {
			return err
		}
		result, err := upgradeops.Plan(command.Context(), p.sys, options)
		if err != nil {
			return err
		}
		return p.print(&result.UpgradePlan, p.upgradePlanText(result))
	}
	return p.asKubeadmListing(command)
}

func (p *program) upgradePlanText(result *upgradeops.PlanResult) string {
	text := fmt.Sprintf("The cluster is at %s.\n", result.Stored)
	if len(result.AvailableUpgrades) == 0 {
		text += "No later release is available.\n"
	}
	for i, offer := range result.AvailableUpgrades {
		text += "\nUpgrade to " + offer.Description + ":\n\n" + table(func(cells io.Writer) {
			fmt.Fprintln(cells, "COMPONENT\tNODE\tCURRENT\tTARGET")
			for _, row := range offer.Components {
				fmt.Fprintf(cells, "%s\t%s\t%s\t%s\n", row.Name, row.NodeName, row.CurrentVersion, row.NewVersion)
			}
		})
		text += fmt.Sprintf("\nUpgrade the kubelets yourself afterwards. Begin with:\n\n\t%s upgrade apply %s\n", p.name, result.Targets[i])
	}
	return text
}

func (p *program) upgradeDiffCommand() *cobra.Command {
	f := newUpgradeFlags()
	lines := f.IntP("context-lines", "c", 3, "How many unchanged lines surround each change")
	command := &cobra.Command{
		Use:     "diff [version]",
		Short:   "Show how an upgrade would change this node's static pods",
		Example: p.example(`kubeinit upgrade diff v1.34.3`),
		Args:    cobra.MaximumNArgs(1),
	}
	f.offer(command.Flags(), f.names()...)
	command.RunE = func(command *cobra.Command, args []string) error {
		options, err := p.upgradeOptions(command.Context(), f, args)
		if err != nil {
			return err
		}
		if !f.Changed("context-lines") {
			*lines = cmp.Or(options.File.Upgrade.Diff.ContextLines, *lines)
		}
		diff, err := upgradeops.Diff(command.Context(), p.sys, options, *lines)
		if err != nil {
			return err
		}
		return p.print(&output.Document{Header: output.NewHeader("Document"), Content: diff}, ui.PaintDiff(p.Out, diff))
	}
	return command
}
