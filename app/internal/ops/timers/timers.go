// Package timers holds certs auto-renew and backup schedule, which manage systemd timers.
package timers

import (
	"context"
	"path/filepath"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/node"
	backupops "github.com/kubeinit/kubeinit/app/internal/ops/backup"
	certsops "github.com/kubeinit/kubeinit/app/internal/ops/certs"
	"github.com/kubeinit/kubeinit/app/internal/period"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	"github.com/kubeinit/kubeinit/app/internal/schedule"
	"github.com/kubeinit/kubeinit/app/phases/timer"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// EnableRenewal installs the timer that renews the certificates which expire within a period, as --if-expiring takes it.
func EnableRenewal(ctx context.Context, sys *node.System, within certsops.Period, dryRun bool) (*output.TimerStatus, error) {
	if !sys.Host.Exists(kubeinit.KubeletKubeconfig) {
		return nil, node.ErrNotANode
	}
	if err := period.CheckRenewal(within.Duration); err != nil {
		return nil, failure.Usage("--if-expiring %w", err)
	}
	return enable(ctx, sys, dryRun, schedule.Renewal(within.Text))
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
	return enable(ctx, sys, options.DryRun, schedule.Backup(dir, options.Calendar, options.Keep, options.Recipients))
}

// enable installs a job's timer, after putting this binary's path at the start of its Command.
func enable(ctx context.Context, sys *node.System, dryRun bool, job timer.Job) (*output.TimerStatus, error) {
	job, err := schedule.WithBinary(sys.Host, job)
	if err != nil {
		return nil, err
	}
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
