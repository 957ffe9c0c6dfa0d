// Package schedule defines the jobs that kubeinit has systemd run, and keeps those of the Settings on a node.
package schedule

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/phases/timer"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// SpreadDNS names the timer that waits for a second node, and then moves a CoreDNS replica there.
const SpreadDNS = "kubeinit-spread-dns"

// fromSettings ends the description of a timer that was created from the Settings. Prune never removes a timer that was enabled by hand.
const fromSettings = ", as the cluster's Settings say"

// Renewal returns the job that renews the certificates which expire within a period. As with the jobs below, WithBinary must add the binary's path.
func Renewal(within string) timer.Job {
	return timer.Job{
		Name: timer.Renewal, Description: "Renew the Kubernetes certificates that are about to expire", Calendar: "daily", Spread: 6 * time.Hour,
		Command: []string{"certs", "renew", "all", "--if-expiring", within, "--restart"},
	}
}

// Backup returns the job that makes backups in a directory.
func Backup(dir, calendar string, keep uint, recipients []string) timer.Job {
	job := timer.Job{
		Name: timer.Backup, Description: "Back up the Kubernetes control plane", Calendar: calendar,
		Command: []string{"backup", "create", strings.TrimSuffix(dir, "/") + "/", "--keep", fmt.Sprint(keep)},
	}
	for _, key := range recipients {
		job.Command = append(job.Command, "--recipient", strings.TrimSpace(key))
	}
	return job
}

// SpreadDNSJob returns the job of the timer SpreadDNS.
func SpreadDNSJob() timer.Job {
	return timer.Job{
		Name: SpreadDNS, Description: "Move a CoreDNS replica to another node, once there is one", Calendar: "minutely",
		Command: []string{"addon", "spread-dns", "--kubeconfig", kubeinit.AdminKubeconfig, "--remove-timer"},
	}
}

// WithBinary returns a job that runs this binary.
func WithBinary(h *host.Host, job timer.Job) (timer.Job, error) {
	self, err := h.Machine.Executable()
	if err != nil {
		return job, err
	}
	job.Command = append([]string{self}, job.Command...)
	return job, failure.Because(output.ReasonPreflightFailed, h.CheckUnitBinary(self))
}

// wanted returns the jobs that the Settings give this node, by name. An installed job keeps its binary's path while that file exists.
func wanted(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) (map[string]timer.Job, error) {
	jobs := map[string]timer.Job{}
	if renewal := cfg.Settings.CertificateRenewal; renewal != nil {
		jobs[timer.Renewal] = Renewal(renewal.IfExpiring)
	}
	if backup := cfg.Settings.Backup; backup != nil && cfg.IsControlPlane() {
		jobs[timer.Backup] = Backup(backup.Directory, backup.Calendar, uint(*backup.Keep), backup.Recipients)
	}
	for name, job := range jobs {
		job.Description += fromSettings
		var err error
		if installed, _ := timer.Installed(ctx, h, name); installed != nil && h.Exists(installed.Command[0]) {
			job.Command = append(installed.Command[:1], job.Command...)
		} else if job, err = WithBinary(h, job); err != nil {
			return nil, err
		}
		jobs[name] = job
	}
	return jobs, nil
}

// Check refuses timers that systemd could not run.
func Check(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) preflight.Check {
	return preflight.Check{Name: "Timers", Run: func(ctx context.Context) error {
		jobs, err := wanted(ctx, h, cfg)
		if backup, scheduled := jobs[timer.Backup]; scheduled && h.CheckCalendar != nil {
			if err := h.CheckCalendar(ctx, backup.Calendar); err != nil {
				return fmt.Errorf("backup.calendar must be a systemd calendar expression, such as daily or 03:00: %w", err)
			}
		}
		return err
	}}
}

// Ensure gives this node the timers of the Settings.
func Ensure(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) error {
	jobs, err := wanted(ctx, h, cfg)
	for _, name := range timer.Names() {
		if job, scheduled := jobs[name]; scheduled && err == nil {
			err = job.Ensure(ctx, h)
		}
	}
	return err
}

// Prune removes the timers that were created from the Settings and are no longer in them.
func Prune(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) error {
	jobs, err := wanted(ctx, h, cfg)
	for _, name := range timer.Names() {
		description, _ := timer.Description(h, name) // What cannot be read is left.
		if _, scheduled := jobs[name]; !scheduled && err == nil && strings.HasSuffix(description, fromSettings) {
			err = timer.Remove(ctx, h, name)
		}
	}
	return err
}
