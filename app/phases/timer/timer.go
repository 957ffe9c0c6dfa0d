// Package timer has systemd run a command on a schedule.
package timer

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/phases/internal/systemdunit"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// The names of the jobs.
const (
	Renewal = "kubeinit-renew"
	Backup  = "kubeinit-backup"
)

// Names lists them.
func Names() []string { return []string{Renewal, Backup} }

// Job is a command and when to run it. Backups hold it as JSON.
type Job struct {
	// Name is that of its service and of its timer.
	Name        string   `json:"name"`
	Description string   `json:"description"`
	Command     []string `json:"command"`
	// Calendar is an OnCalendar expression, and Spread the longest random delay after it.
	Calendar string        `json:"calendar"`
	Spread   time.Duration `json:"spread,omitempty"`
}

const (
	serviceFormat = `[Unit]
Description=%s
After=network-online.target kubelet.service

[Service]
Type=oneshot
ExecStart=%s
`
	timerFormat = `[Unit]
Description=%s

[Timer]
OnCalendar=%s
RandomizedDelaySec=%d
Persistent=true

[Install]
WantedBy=timers.target
`
)

var (
	plainWord = regexp.MustCompile(`^[\w/.,:=@+-]+$`)
	// calendar matches the characters that are safe in a unit file. systemd validates the expression itself.
	calendar = regexp.MustCompile(`^[\w *:,./~+-]+$`)
)

// quote keeps a word whole and literal in ExecStart; see systemd.service(5). Variables are not expanded in the first.
func quote(word string, first bool) string {
	if plainWord.MatchString(word) {
		return word
	}
	if !first {
		word = strings.ReplaceAll(word, "$", "$$")
	}
	return strings.ReplaceAll(strconv.Quote(word), "%", "%%")
}

// Ensure writes the units and starts the timer. If systemd refuses them, the earlier ones are put back.
func (j Job) Ensure(ctx context.Context, h *host.Host) error {
	if !calendar.MatchString(j.Calendar) {
		return fmt.Errorf("%q is not a systemd calendar expression, such as daily or 03:00", j.Calendar)
	}
	words := make([]string, len(j.Command))
	for i, word := range j.Command {
		words[i] = quote(word, i == 0)
	}
	unit, err := h.Services.Status(ctx, j.Name+".timer")
	if err != nil {
		return err
	}
	settled := unit.Running && unit.Enabled
	var earlier []host.File
	for _, file := range []host.File{
		{Path: systemdunit.Dir + j.Name + ".service", Mode: 0o644, Data: fmt.Appendf(nil, serviceFormat, j.Description, strings.Join(words, " "))},
		{Path: systemdunit.Dir + j.Name + ".timer", Mode: 0o644, Data: fmt.Appendf(nil, timerFormat, j.Description, j.Calendar, j.Spread/time.Second)},
	} {
		old, _ := h.Read(file.Path)
		if settled = settled && bytes.Equal(old, file.Data); old != nil {
			earlier = append(earlier, host.File{Path: file.Path, Mode: file.Mode, Data: old})
		}
		if err := h.EnsureFile(ctx, file); err != nil {
			return err
		}
	}
	// Restart even an unchanged timer: a killed run may have written the units before systemd read them.
	if err := h.Services.Enable(ctx, j.Name+".timer"); err != nil {
		return errors.Join(fmt.Errorf("systemd does not accept the timer; `systemd-analyze calendar %q` checks its schedule: %w", j.Calendar, err),
			j.putBack(event.Quiet(ctx), h, earlier, unit.Enabled))
	}
	if !settled {
		event.Act(ctx, "start %s.timer", j.Name)
	}
	return nil
}

func (j Job) putBack(ctx context.Context, h *host.Host, earlier []host.File, enabled bool) error {
	if len(earlier) < 2 {
		return Remove(ctx, h, j.Name)
	}
	for _, file := range earlier {
		if err := h.EnsureFile(ctx, file); err != nil {
			return err
		}
	}
	if !enabled {
		return h.Services.Disable(ctx, j.Name+".timer")
	}
	return h.Services.Enable(ctx, j.Name+".timer")
}

// Remove stops a job's timer and deletes its units, if it has any.
func Remove(ctx context.Context, h *host.Host, name string) error {
	if err := systemdunit.Remove(ctx, h, name+".timer"); err != nil {
		return err
	}
	return h.Remove(ctx, systemdunit.Dir+name+".service")
}

// Status is an alias of output/v1's Timer, kept for compatibility.
//
// Deprecated: use that type.
type Status = output.Timer

var execStart = regexp.MustCompile(`(?m)^ExecStart=(.*)$`)

// Read returns the status of a job.
func Read(ctx context.Context, h *host.Host, name string) (output.Timer, error) {
	data, err := h.Read(systemdunit.Dir + name + ".service")
	match := execStart.FindSubmatch(data)
	if match == nil {
		return output.Timer{}, err
	}
	timer, err := h.Services.Status(ctx, name+".timer")
	if err != nil {
		return output.Timer{}, err
	}
	status := output.Timer{Enabled: timer.Running && timer.Enabled, Command: string(match[1]), NextRun: timer.NextRun}
	service, err := h.Services.Status(ctx, name+".service")
	if service.Crashed {
		log, _ := h.Services.Log(ctx, service.Invocation)
		if status.Failure = log[max(len(log)-5, 0):]; len(log) == 0 {
			status.Failure = []string{"see `journalctl -u " + name + "`"}
		}
	}
	return status, err
}
