// Package timers holds certs auto-renew and backup schedule, which manage systemd timers.
package timers

import (
	"context"
	"fmt"
	"path/filepath"
	"strings"
	"time"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/node"
	backupops "github.com/kubeinit/kubeinit/app/internal/ops/backup"
	certsops "github.com/kubeinit/kubeinit/app/internal/ops/certs"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	"github.com/kubeinit/kubeinit/app/phases/timer"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// EnableRenewal installs the timer that renews the certificates which expire within a period, as --if-expiring takes it.
func EnableRenewal(ctx context.Context, sys *node.System, within certsops.Period, dryRun bool) (*output.TimerStatus, error) {
	switch {
	case !sys.Host.Exists(kubeinit.KubeletKubeconfig):
		return nil, node.ErrNotANode
	case within.Duration < 48*time.Hour:
		return nil, failure.Usage("--if-expiring must be at least 2d, or a certificate could expire between two daily runs")
	}
	return enable(ctx, sys, dryRun, timer.Job{
		Name: timer.Renewal, Description: "Renew the Kubernetes certificates that are about to expire", Calendar: "daily", Spread: 6 * time.Hour,
		Command: []string{"certs", "renew", "all", "--if-expiring", within.Text, "--restart"},
	})
}

// BackupOptions are the options of EnableBackups.
type BackupOptions struct {
	// Path is the directory of the backups.
	backupops.CreateOptions
	// Calendar is as systemd's OnCalendar takes it.
	Calendar string
}

// EnableBackups installs the timer that makes backups.
func EnableBackups(ctx context.Context, sys *node.System, options BackupOptions) (*output.TimerStatus, error) {
	dir, err := filepath.Abs(options.Path)
	if err == nil {
		_, err = backupops.ParseRecipients(options.Recipients)
	}
	switch {
	case err != nil:
		return nil, err
	case options.Keep == 0:
		return nil, failure.Usage("--keep must be at least 1")
	case !sys.Host.Exists(kubeinit.ManifestPath(kubeinit.APIServer)):
		return nil, node.ErrNotControlPlane
	}
	job := timer.Job{
		Name: timer.Backup, Description: "Back up the Kubernetes control plane", Calendar: options.Calendar,
		Command: []string{"backup", "create", dir + "/", "--keep", fmt.Sprint(options.Keep)},
	}
	for _, key := range options.Recipients {
		job.Command = append(job.Command, "--recipient", strings.TrimSpace(key))
	}
	return enable(ctx, sys, options.DryRun, job)
}

// enable takes a job whose Command lacks the binary.
func enable(ctx context.Context, sys *node.System, dryRun bool, job timer.Job) (*output.TimerStatus, error) {
	self, err := sys.Host.Machine.Executable()
	if err != nil {
		return nil, err
	}
	if err := sys.Host.CheckUnitBinary(self); err != nil {
		return nil, failure.Because(output.ReasonPreflightFailed, err)
	}
	job.Command = append([]string{self}, job.Command...)
	return change(ctx, sys, job.Name, dryRun, job.Ensure)
}

// Disable stops a timer, and removes its units.
func Disable(ctx context.Context, sys *node.System, name string, dryRun bool) (*output.TimerStatus, error) {
	return change(ctx, sys, name, dryRun, func(ctx context.Context, h *host.Host) error { return timer.Remove(ctx, h, name) })
}

// Status says when a timer is due, and whether its last run has failed.
func Status(ctx context.Context, sys *node.System, name string) (*output.TimerStatus, error) {
	return change(ctx, sys, name, false, func(context.Context, *host.Host) error { return nil })
}

func change(ctx context.Context, sys *node.System, name string, dryRun bool, work func(context.Context, *host.Host) error) (*output.TimerStatus, error) {
	ctx, op := plan.Begin(ctx, sys, dryRun)
	if err := work(ctx, op.Environment(0).Host); err != nil {
		return nil, err
	}
	status, err := timer.Read(ctx, sys.Host, name)
	for i, line := range status.Failure {
		status.Failure[i] = event.Redact(line)
	}
	return &output.TimerStatus{Operation: op.Result("TimerStatus"), Timer: status}, err
}
