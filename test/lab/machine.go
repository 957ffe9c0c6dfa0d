//go:build linux

package lab

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"github.com/kubeinit/kubeinit/test/lab/internal/cgroup"
	"github.com/kubeinit/kubeinit/test/lab/internal/wire"
)

const (
	bootTimeout = 3 * time.Minute
	stopTimeout = 2 * time.Minute
)

// Machine is one host, with methods that return errors. Tests use [Host].
type Machine struct {
	Name string
	IP   string // The primary address: IPv4, unless the lab is IPv6 only.
	IPv6 string // Empty if the lab is IPv4 only.

	set   *Set
	n     int
	dir   string
	power sync.Mutex
}

func hostName(n int) string { return fmt.Sprintf("n%d", n) }

func newMachine(s *Set, n int) *Machine {
	m := &Machine{Name: hostName(n), IP: s.config.families()[0].host(n), set: s, n: n, dir: filepath.Join(s.dir, hostName(n))}
	if s.config.IPv6 {
		m.IPv6 = ipv6.host(n)
	}
	return m
}

func (m *Machine) initFile() string { return filepath.Join(m.dir, "init.json") }

// Running reports whether the host has power.
func (m *Machine) Running() bool {
	_, alive := findDaemon(m.initFile())
	return alive
}

// Boot starts the host, unless it is running, and waits until containerd answers.
func (m *Machine) Boot(ctx context.Context) error {
	m.power.Lock()
	defer m.power.Unlock()
	if m.Running() {
		return nil
	}
	err := m.start(ctx)
	if err == nil {
		err = m.awaitBoot(ctx)
	}
	if err != nil {
		console, _ := os.ReadFile(filepath.Join(m.dir, "console.log")) // There may be none yet.
		m.saveJournal()
		return errors.Join(fmt.Errorf("booting %s: %w\n%s", m.Name, err, tail(string(console), 20)), stopHost(m.dir))
	}
	return nil
}

func (m *Machine) start(ctx context.Context) error {
	s := m.set
	s.mu.RLock()
	defer s.mu.RUnlock()
	if s.closed {
		return errClosed
	}
	// A host that stopped by itself has left its link and its cgroups.
	if err := errors.Join(m.unplug(ctx), stopHost(m.dir)); err != nil {
		return err
	}
	if err := m.createDisk(); err != nil {
		return err
	}
	groups, err := cgroup.Plan(fmt.Sprintf("kubeinit-%s-%s-%s", digest(s.cache.dir)[:4], filepath.Base(s.dir), m.Name))
	if err != nil {
		return err
	}
	// Record the cgroups before creating them, so that a kill at any instant leaks none.
	if err := writeJSON(filepath.Join(m.dir, "cgroups.json"), groups); err != nil {
		return err
	}
	console, err := os.Create(filepath.Join(m.dir, "console.log"))
	if err != nil {
		return err
	}
	defer func() { _ = console.Close() }()
	cmd := exec.Command(filepath.Join(s.binDir(), wire.Shim), "boot")
	cmd.Stdout, cmd.Stderr = console, console
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: syscall.CLONE_NEWNS | syscall.CLONE_NEWPID | syscall.CLONE_NEWNET | syscall.CLONE_NEWUTS | syscall.CLONE_NEWIPC,
	}
	spec, err := cmd.StdinPipe()
	if err != nil {
		return err
	}
	defer func() { _ = spec.Close() }()
	pid1, err := startDaemon(cmd, m.initFile(), s.config.Keep)
	if err != nil {
		return err
	}
	for _, dir := range groups {
		if err := cgroup.Create(dir); err != nil {
			return err
		}
		if err := cgroup.Add(dir, pid1.PID); err != nil {
			return err
		}
	}
	if err := m.plugIn(ctx, pid1.PID); err != nil {
		return err
	}
	return json.NewEncoder(spec).Encode(wire.Boot{
		Hostname: m.Name,
		Layers:   s.layers,
		Disk:     m.disk(),
		Bin:      s.binDir(),
	})
}

func (m *Machine) awaitBoot(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, bootTimeout)
	defer cancel()
	return poll(ctx, bootTimeout, 20*time.Millisecond, func() error {
		pid1, alive := findDaemon(m.initFile())
		if !alive {
			cancel()
			return errors.New("its init has ended")
		}
		// Until the root has been switched, this path reaches the machine's files.
		root := fmt.Sprintf("/proc/%d/root", pid1.PID)
		if !exists(root+wire.BinDir+"/"+wire.Shim) || !exists(root+"/run/systemd/private") {
			return errors.New("systemd has not started")
		}
		// This waits for the boot to end. Its verdict is of no use: the kubelet
		// fails until it has a configuration, and a test may break other units.
		state, err := m.Exec(ctx, "systemctl", "is-system-running", "--wait")
		if err == nil && state.Stdout != "running\n" && state.Stdout != "degraded\n" {
			err = fmt.Errorf("systemd says: %s%s", state.Stdout, state.Stderr)
		}
		return err
	})
}

// Halt cuts the power: no process shuts down, and no peer is told. The disk is kept.
func (m *Machine) Halt(ctx context.Context) error {
	m.power.Lock()
	defer m.power.Unlock()
	if err := m.unplug(ctx); err != nil {
		return err
	}
	m.saveJournal()
	return stopHost(m.dir)
}

// stopHost kills a host's init, and with it every process in its PID namespace,
// and removes its cgroups.
func stopHost(dir string) error {
	var groups []string
	if err := readJSON(filepath.Join(dir, "cgroups.json"), &groups); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return poll(context.Background(), stopTimeout, 20*time.Millisecond, func() error {
		errs := []error{killDaemon(filepath.Join(dir, "init.json"))}
		for _, group := range groups {
			errs = append(errs, cgroup.Remove(group))
		}
		return errors.Join(errs...)
	})
}
