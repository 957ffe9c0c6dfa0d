package cmd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/phases/timer"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// timerStatus is the result of a timer's status command with -o.
type timerStatus struct {
	metav1.TypeMeta `json:",inline"`
	timer.Status
}

// timerCommands returns enable, disable and status for one job. job completes it when enable runs,
// with a Command that lacks the program.
func (p *program) timerCommands(name string, enable *cobra.Command, job func(args []string) (timer.Job, error)) []*cobra.Command {
	changing := func(command *cobra.Command, change func(ctx context.Context, h *host.Host, args []string) error) *cobra.Command {
		dryRun := command.Flags().Bool("dry-run", false, "Show what would change, and change nothing")
		command.RunE = func(command *cobra.Command, args []string) error {
			if err := change(command.Context(), p.world(*dryRun, 0).host, args); err != nil {
				return err
			}
			if *dryRun {
				return p.printf(dryRunDone)
			}
			return p.printTimer(command.Context(), name)
		}
		return command
	}
	changing(enable, func(ctx context.Context, h *host.Host, args []string) error {
		wanted, err := job(args)
		if err != nil {
			return err
		}
		self, err := h.Machine.Executable()
		if err != nil {
			return err
		}
		wanted.Name, wanted.Command = name, append([]string{self}, wanted.Command...)
		return wanted.Ensure(ctx, h)
	})
	disable := changing(&cobra.Command{Use: "disable", Short: "Stop the timer, and remove its units", Args: cobra.NoArgs},
		func(ctx context.Context, h *host.Host, _ []string) error { return timer.Remove(ctx, h, name) })
	status := &cobra.Command{Use: "status", Short: "Say when the timer is due; exit 1 if it is off or its last run has failed", Args: cobra.NoArgs}
	printer := kube.NewPrinter(status)
	status.RunE = func(command *cobra.Command, _ []string) error {
		structured, err := printer.Structured()
		if err != nil {
			return err
		}
		found, err := timer.Read(command.Context(), p.host, name)
		if err == nil && structured {
			err = printer.Print(p.Out, &timerStatus{metav1.TypeMeta{APIVersion: resultVersion, Kind: "TimerStatus"}, found})
		} else if err == nil {
			err = p.printTimer(command.Context(), name)
		}
		if err == nil && (!found.Enabled || found.Failure != nil) {
			return exitCode(1)
		}
		return err
	}
	return []*cobra.Command{enable, disable, status}
}

func (p *program) printTimer(ctx context.Context, name string) error {
	status, err := timer.Read(ctx, p.host, name)
	if err != nil {
		return err
	}
	if !status.Enabled {
		return p.printf("%s.timer is disabled.\n", name)
	}
	text := fmt.Sprintf("%s.timer is enabled.\nIt runs: %s\nNext run: %s\n", name, status.Command, cmp.Or(status.NextRun, "after the one that is going on"))
	if status.Failure != nil {
		text += "Its last run has failed:\n  " + strings.Join(status.Failure, "\n  ") + "\n"
	}
	return p.printf("%s", event.Redact(text))
}

func (p *program) certsAutoRenewCommand() *cobra.Command {
	within := period{30 * 24 * time.Hour, "30d"}
	enable := &cobra.Command{Use: "enable", Short: "Install and start the timer", Example: p.example(`kubeinit certs auto-renew enable --if-expiring 60d`), Args: cobra.NoArgs}
	enable.Flags().Var(&within, "if-expiring", "Renew what expires within this time")
	return group(&cobra.Command{
		Use:   "auto-renew",
		Short: "Have systemd renew this node's certificates before they expire",
		Long: p.help(`
			Manage a systemd timer that runs "kubeinit certs renew all --if-expiring 30d --restart" once
			a day, between midnight and six. Enable it on each node.`),
	}, p.timerCommands(timer.Renewal, enable, func([]string) (timer.Job, error) {
		job := timer.Job{
			Description: "Renew the Kubernetes certificates that are about to expire", Calendar: "daily", Spread: 6 * time.Hour,
			Command: names{"certs", "renew", "all", "--if-expiring", within.text, "--restart"},
		}
		switch {
		case !p.host.Exists(kubeinit.KubeletKubeconfig):
			return job, errNoNode
		case within.Duration < 48*time.Hour:
			return job, errors.New("--if-expiring must be at least 2d, or a certificate could expire between two daily runs")
		}
		return job, nil
	})...)
}
