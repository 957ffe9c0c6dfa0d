package host

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
)

// ErrNoServiceManager means that the host was not booted by systemd.
var ErrNoServiceManager = errors.New("systemd is not running on this host")

type systemd struct{}

func (s systemd) Status(ctx context.Context, unit string) (Unit, error) {
	output, err := s.systemctl(ctx, "show", "--property=LoadState,UnitFileState,ActiveState,SubState,InvocationID,NextElapseUSecRealtime,ExecStart", unit)
	if err != nil {
		return Unit{}, err
	}
	property := map[string]string{}
	for line := range strings.Lines(output) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), "=")
		property[name] = value
	}
	// ExecStart has the form { path=... ; argv[]=COMMAND ; ... }.
	_, command, _ := strings.Cut(property["ExecStart"], " argv[]=")
	command, _, _ = strings.Cut(command, " ;")
	return Unit{
		Command:    command,
		Missing:    property["LoadState"] == "not-found",
		Masked:     property["LoadState"] == "masked" || strings.HasPrefix(property["UnitFileState"], "masked"),
		Enabled:    property["UnitFileState"] != "disabled",
		Running:    property["ActiveState"] == "active" || property["ActiveState"] == "reloading" || strings.HasPrefix(property["SubState"], "start"),
		Crashed:    property["ActiveState"] == "failed" || strings.HasPrefix(property["SubState"], "auto-restart"),
		Invocation: property["InvocationID"],
		NextRun:    property["NextElapseUSecRealtime"],
	}, nil
}

func (s systemd) Restart(ctx context.Context, unit string) error {
	stale, err := s.systemctl(ctx, "show", "--value", "--property=NeedDaemonReload", unit)
	if err != nil {
		return err
	}
	// A reload takes a good part of a second, and systemd knows when it is due.
	if strings.TrimSpace(stale) != "no" {
		if _, err := s.systemctl(ctx, "daemon-reload"); err != nil {
			return err
		}
	}
	_, err = s.systemctl(ctx, "restart", unit)
	return err
}

func (s systemd) Stop(ctx context.Context, unit string) error {
	_, err := s.systemctl(ctx, "stop", unit)
	return err
}

// Enable relies on `systemctl enable` to reread the unit files.
func (s systemd) Enable(ctx context.Context, unit string) error {
	if _, err := s.systemctl(ctx, "enable", unit); err != nil {
		return err
	}
	return s.Restart(ctx, unit)
}

func (s systemd) Disable(ctx context.Context, unit string) error {
	_, err := s.systemctl(ctx, "disable", "--now", unit)
	return err
}

func (systemd) Log(ctx context.Context, invocation string) ([]string, error) {
	output, err := run(ctx, "journalctl", "--no-pager", "--quiet", "--output=cat", "--lines=400", "_SYSTEMD_INVOCATION_ID="+invocation)
	return strings.FieldsFunc(output, func(r rune) bool { return r == '\n' }), err
}

func (systemd) systemctl(ctx context.Context, args ...string) (string, error) {
	// The test of sd_booted(3).
	if _, err := os.Stat("/run/systemd/system"); err != nil {
		return "", ErrNoServiceManager
	}
	return run(ctx, "systemctl", args...)
}

func run(ctx context.Context, program string, args ...string) (string, error) {
	var stderr bytes.Buffer
	command := exec.CommandContext(ctx, program, args...)
	command.Stderr = &stderr
	output, err := command.Output()
	if err != nil {
		return "", fmt.Errorf("%s %s: %w: %s", program, strings.Join(args, " "), err, bytes.TrimSpace(stderr.Bytes()))
	}
	return string(output), nil
}

// checkCalendar accepts anything where systemd-analyze is not installed. Starting the timer then judges it.
func checkCalendar(ctx context.Context, expression string) error {
	_, err := run(ctx, "systemd-analyze", "calendar", "--", expression)
	if errors.Is(err, exec.ErrNotFound) {
		return nil
	}
	return err
}
