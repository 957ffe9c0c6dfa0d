package cmd

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	certsops "github.com/kubeinit/kubeinit/app/internal/ops/certs"
	"github.com/kubeinit/kubeinit/app/internal/ops/timers"
	"github.com/kubeinit/kubeinit/app/phases/timer"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// timerCommands returns the enable, disable and status commands of one timer. enable calls install.
func (p *program) timerCommands(name string, enable *cobra.Command, install func(ctx context.Context, args []string, dryRun bool) (*output.TimerStatus, error)) []*cobra.Command {
	var dryRun bool
	printResult := func(result *output.TimerStatus, err error) error {
		if err != nil {
			return err
		}
		return p.print(result, unlessDryRun(result.Operation, timerText(name, result.Timer)))
	}
	enable.RunE = func(command *cobra.Command, args []string) error {
		return printResult(install(command.Context(), args, dryRun))
	}
	disable := &cobra.Command{Use: "disable", Short: "Stop the timer, and remove its units", Args: cobra.NoArgs}
	disable.RunE = func(command *cobra.Command, _ []string) error {
		return printResult(timers.Disable(command.Context(), p.sys, name, dryRun))
	}
	enable.Flags().BoolVar(&dryRun, "dry-run", false, changeNothingUsage)
	disable.Flags().BoolVar(&dryRun, "dry-run", false, changeNothingUsage)
	status := &cobra.Command{Use: "status", Short: "Say when the timer is due; exit 1 if it is off or its last run has failed", Args: cobra.NoArgs}
	status.RunE = func(command *cobra.Command, _ []string) error {
		result, err := timers.Status(command.Context(), p.sys, name)
		if err = printResult(result, err); err == nil && (!result.Enabled || result.Failure != nil) {
			return exitCode(1)
		}
		return err
	}
	return []*cobra.Command{enable, disable, p.withTemplateFlags(status)}
}

func timerText(name string, status output.Timer) string {
	if !status.Enabled {
		return name + ".timer is disabled.\n"
	}
	text := fmt.Sprintf("%s.timer is enabled.\nIt runs: %s\nNext run: %s\n", name, status.Command, cmp.Or(status.NextRun, "after the one that is going on"))
	if status.Failure != nil {
		text += "Its last run has failed:\n  " + strings.Join(status.Failure, "\n  ") + "\n"
	}
	return event.Redact(text)
}

func (p *program) certsAutoRenewCommand() *cobra.Command {
	var within certsops.Period
	_ = within.Set(configv1.DefaultIfExpiring) // The default is valid.
	enable := &cobra.Command{Use: "enable", Short: "Install and start the timer", Example: p.example(`kubeinit certs auto-renew enable --if-expiring 60d`), Args: cobra.NoArgs}
	enable.Flags().Var(&within, "if-expiring", "Renew what expires within this time")
	return group(&cobra.Command{
		Use:   "auto-renew",
		Short: "Have systemd renew this node's certificates before they expire",
		Long: p.help(`
			Manage a systemd timer that runs "kubeinit certs renew all --if-expiring 30d --restart" once
			a day, between midnight and six. Enable it on each node.`),
	}, p.timerCommands(timer.Renewal, enable, func(ctx context.Context, _ []string, dryRun bool) (*output.TimerStatus, error) {
		return timers.EnableRenewal(ctx, p.sys, within, dryRun)
	})...)
}

func (p *program) backupScheduleCommand() *cobra.Command {
	enable := &cobra.Command{
		Use: "enable directory", Short: "Install and start the timer", Args: cobra.ExactArgs(1),
		Example: p.example(`kubeinit backup schedule enable /var/backups/kubernetes --keep 24 --calendar hourly`),
	}
	var options timers.BackupOptions
	enable.Flags().StringArrayVar(&options.Recipients, "recipient", nil, recipientUsage)
	enable.Flags().UintVar(&options.Keep, "keep", configv1.DefaultKeep, "How many backups to keep")
	enable.Flags().StringVar(&options.Calendar, "calendar", configv1.DefaultCalendar, "When to run, as systemd's OnCalendar takes it")
	return group(&cobra.Command{Use: "schedule", Short: "Have systemd make backups, and keep the last few"},
		p.timerCommands(timer.Backup, enable, func(ctx context.Context, args []string, dryRun bool) (*output.TimerStatus, error) {
			options.Path, options.DryRun = args[0], dryRun
			return timers.EnableBackups(ctx, p.sys, options)
		})...)
}
