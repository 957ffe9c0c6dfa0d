package timer

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/util/host"
)

const (
	servicePath = "/etc/systemd/system/kubeinit-backup.service"
	timerPath   = "/etc/systemd/system/kubeinit-backup.timer"
)

func nightly() Job {
	return Job{
		Name: Backup, Description: "Back up", Calendar: "03:00", Spread: time.Hour,
		Command: []string{"/usr/bin/kubeinit", "backup", "create", "/backups/"},
	}
}

func hostWith(t *testing.T, job Job) *fake.Host {
	t.Helper()
	h := fake.NewHost()
	expect.NoError(t, job.Ensure(t.Context(), h.Host))
	return h
}

func statusOf(t *testing.T, h *fake.Host) Status {
	t.Helper()
	status, err := Read(t.Context(), h.Host, Backup)
	expect.NoError(t, err)
	return status
}

// refuseSchedule has systemd refuse to start a timer with this calendar expression.
func refuseSchedule(h *fake.Host, calendar string) {
	h.Systemd.Fail = func(op fake.Op, _ string) error {
		if op == fake.Write && strings.Contains(h.Disk.Text(timerPath), "OnCalendar="+calendar) {
			return errors.New("bad unit file setting")
		}
		return nil
	}
}

func TestEnsureStartsTheTimerOnce(t *testing.T) {
	h := hostWith(t, nightly())
	expect.Contains(t, h.Disk.Text(servicePath), "Type=oneshot\n", "ExecStart=/usr/bin/kubeinit backup create /backups/\n")
	expect.Contains(t, h.Disk.Text(timerPath), "OnCalendar=03:00\n", "RandomizedDelaySec=3600\n", "Persistent=true\n", "WantedBy=timers.target\n")
	expect.Equal(t, statusOf(t, h), Status{Enabled: true, Command: "/usr/bin/kubeinit backup create /backups/"})

	ctx, events := fake.Record(t.Context())
	expect.NoError(t, nightly().Ensure(ctx, h.Host))
	expect.Equal(t, events.Changes(), nil)
}

func TestEnsureRestartsATimerThatIsOffOrHasChanged(t *testing.T) {
	for name, disturb := range map[string]func(*fake.Host){
		"stopped":  func(h *fake.Host) { h.Systemd.Set(Backup+".timer", host.Unit{Enabled: true}) },
		"disabled": func(h *fake.Host) { h.Systemd.Set(Backup+".timer", host.Unit{Running: true}) },
		"schedule": func(h *fake.Host) { h.Disk.Put(timerPath, "[Timer]\nOnCalendar=weekly\n") },
		"command":  func(h *fake.Host) { h.Disk.Put(servicePath, "[Service]\nExecStart=/bin/true\n") },
	} {
		t.Run(name, func(t *testing.T) {
			h := hostWith(t, nightly())
			want := statusOf(t, h)
			disturb(h)
			ctx, events := fake.Record(t.Context())
			expect.NoError(t, nightly().Ensure(ctx, h.Host))
			expect.Contains(t, events.Text(), "start kubeinit-backup.timer")
			expect.Equal(t, statusOf(t, h), want)
		})
	}
}

func TestEachWordReachesTheCommandLiterally(t *testing.T) {
	for want, command := range map[string][]string{
		`/bin/k "/my backups/"`:    {"/bin/k", "/my backups/"},
		`/bin/k "100%%" "$$HOME"`:  {"/bin/k", "100%", "$HOME"},
		`"/opt/$a/k" ""`:           {"/opt/$a/k", ""},
		`/bin/k ";" "a\"b\\c"`:     {"/bin/k", ";", `a"b\c`},
		`/bin/k "a\nUser=someone"`: {"/bin/k", "a\nUser=someone"},
	} {
		job := nightly()
		job.Command = command
		expect.Equal(t, statusOf(t, hostWith(t, job)).Command, want)
	}
}

func TestOnlyACalendarExpressionReachesTheUnit(t *testing.T) {
	for calendar, want := range map[string]string{
		"Mon..Fri *-*-* 02:00/15": "", "*-02~03 Europe/Berlin": "",
		"": "calendar expression", "daily\n": "calendar expression", "daily\nUnit=other": "calendar expression",
	} {
		h, job := fake.NewHost(), nightly()
		job.Calendar = calendar
		expect.Error(t, job.Ensure(t.Context(), h.Host), want)
		expect.Equal(t, h.Exists(timerPath), want == "")
	}
}

func TestARefusedScheduleLeavesTheHostAsItWas(t *testing.T) {
	for _, h := range []*fake.Host{fake.NewHost(), hostWith(t, nightly())} {
		units := func() []string { return []string{h.Disk.Text(servicePath), h.Disk.Text(timerPath)} }
		before, status := units(), statusOf(t, h)
		refuseSchedule(h, "sometimes")
		job := nightly()
		job.Calendar, job.Command = "sometimes", []string{"/bin/other"}
		expect.Error(t, job.Ensure(t.Context(), h.Host), "bad unit file setting")
		expect.Equal(t, units(), before)
		expect.Equal(t, statusOf(t, h), status)
	}
}

func TestRemove(t *testing.T) {
	h := hostWith(t, nightly())
	h.Systemd.Fail = fake.FailOn(fake.Remove, Backup+".timer", errors.New("systemd is busy"))
	expect.Error(t, Remove(t.Context(), h.Host, Backup), "systemd is busy")
	expect.Equal(t, statusOf(t, h).Enabled, true)

	h.Systemd.Fail = nil
	expect.NoError(t, Remove(t.Context(), h.Host, Backup))
	unit, err := h.Services.Status(t.Context(), Backup+".timer")
	expect.NoError(t, err)
	expect.Equal(t, []bool{unit.Running, unit.Enabled, h.Exists(servicePath), h.Exists(timerPath)}, make([]bool, 4))

	ctx, events := fake.Record(t.Context())
	expect.NoError(t, Remove(ctx, h.Host, Backup))
	expect.Equal(t, events.Changes(), nil)
}

func TestReadReportsTheLastFailure(t *testing.T) {
	h := hostWith(t, nightly())
	h.Systemd.Set(Backup+".timer", host.Unit{Enabled: true, Running: true, NextRun: "tomorrow"})
	h.Systemd.Set(Backup+".service", host.Unit{Invocation: "good"}, "all is well")
	expect.Equal(t, statusOf(t, h).NextRun, "tomorrow")
	expect.Equal(t, statusOf(t, h).Failure, nil)

	h.Systemd.Set(Backup+".service", host.Unit{Crashed: true, Invocation: "long"}, strings.Fields("1 2 3 4 5 6 7")...)
	expect.Equal(t, statusOf(t, h).Failure, strings.Fields("3 4 5 6 7"))
	h.Systemd.Set(Backup+".service", host.Unit{Crashed: true, Invocation: "silent"})
	expect.Contains(t, strings.Join(statusOf(t, h).Failure, "\n"), "journalctl -u kubeinit-backup")
}

func TestReadDoesNotTakeAFailureForADisabledTimer(t *testing.T) {
	failure := errors.New("injected failure")
	for _, subject := range []string{servicePath, Backup + ".timer", Backup + ".service"} {
		h := hostWith(t, nightly())
		h.Disk.Fail, h.Systemd.Fail = fake.FailOn(fake.Read, subject, failure), fake.FailOn(fake.Read, subject, failure)
		_, err := Read(t.Context(), h.Host, Backup)
		expect.Error(t, err, failure.Error())
	}
}

func TestAScheduleThatSystemdHasNotReadIsStartedByTheNextRun(t *testing.T) {
	h, started := hostWith(t, nightly()), false
	h.Systemd.Fail = func(op fake.Op, _ string) error {
		started = started || op == fake.Write
		return nil
	}
	expect.NoError(t, nightly().Ensure(t.Context(), h.Host))
	expect.Equal(t, started, true)
}

func TestARefusedScheduleLeavesADisabledTimerDisabled(t *testing.T) {
	h, job := hostWith(t, nightly()), nightly()
	h.Systemd.Set(Backup+".timer", host.Unit{})
	job.Calendar = "never ever"
	h.Systemd.Fail = func(op fake.Op, _ string) error {
		if op == fake.Write && strings.Contains(h.Disk.Text(timerPath), job.Calendar) {
			return errors.New("bad unit file setting")
		}
		return nil
	}
	expect.Error(t, job.Ensure(t.Context(), h.Host), "systemd does not accept the timer")
	expect.Equal(t, statusOf(t, h).Enabled, false)
}

func TestInstalledReadsBackWhatEnsureWrote(t *testing.T) {
	job := nightly()
	job.Command = []string{"/opt/$a/k", "100%", "%%", "$$HOME", `a"b\c`, "", "two words"}
	h := hostWith(t, job)
	found, err := Installed(t.Context(), h.Host, Backup)
	expect.NoError(t, err)
	expect.Equal(t, found, &job)

	h.Disk.Put(servicePath, "[Service]\nExecStart=/bin/sh -c 'kubeinit backup create %t'\n")
	_, err = Installed(t.Context(), h.Host, Backup)
	expect.Error(t, err, "edited by hand")
}
