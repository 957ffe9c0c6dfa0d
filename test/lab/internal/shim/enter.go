//go:build linux

package main

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kubeinit/kubeinit/test/lab/internal/cgroup"
	"github.com/kubeinit/kubeinit/test/lab/internal/wire"
)

// enter runs a command in a host, passes signals on, and exits as a shell
// would: with the command's code, or 128 plus the signal that ended it.
// If asked, it reports on descriptor 3.
func enter(initPID string, report bool, argv []string) error {
	reports := json.NewEncoder(io.Discard)
	if report {
		unix.CloseOnExec(3)
		reports = json.NewEncoder(os.NewFile(3, "reports"))
	}
	if err := join(initPID); err != nil {
		return fmt.Errorf("entering the host: %w", err)
	}
	lifeline, theirs, err := os.Pipe()
	if err != nil {
		return err
	}
	signals := make(chan os.Signal, 8)
	signal.Notify(signals, wire.KillSignal, unix.SIGINT, unix.SIGTERM, unix.SIGQUIT, unix.SIGUSR1, unix.SIGUSR2)
	child, err := os.StartProcess(wire.BinDir+"/"+wire.Shim, append([]string{wire.Shim, "exec"}, argv...),
		&os.ProcAttr{Files: []*os.File{os.Stdin, os.Stdout, os.Stderr, theirs}})
	if err != nil {
		return err
	}
	if err := theirs.Close(); err != nil {
		return err
	}
	// The pipe closes when the child has become the command.
	if _, err := io.Copy(io.Discard, lifeline); err != nil {
		return err
	}
	start := time.Now()
	go func() {
		for sig := range signals {
			if sig == wire.KillSignal {
				sig = unix.SIGKILL
			}
			_ = child.Signal(sig) // It may have ended.
		}
	}()
	// A lab that has died reads no report, but the child must still be reaped.
	_ = reports.Encode(wire.Started{PID: child.Pid})
	state, err := child.Wait()
	if err != nil {
		return err
	}
	_ = reports.Encode(wire.Ended{Elapsed: time.Since(start), PeakRSS: state.SysUsage().(*syscall.Rusage).Maxrss << 10})
	if status := state.Sys().(syscall.WaitStatus); status.Signaled() {
		os.Exit(128 + int(status.Signal()))
	}
	os.Exit(state.ExitCode())
	return nil
}

// join moves this thread into the cgroups and namespaces of a process.
func join(pid string) error {
	groups, err := cgroup.Of(pid)
	if err != nil {
		return err
	}
	for _, g := range groups {
		if err := cgroup.Add(g.Dir(), os.Getpid()); err != nil {
			return err
		}
	}
	// A thread that shares its root with others may not change mount namespace.
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return err
	}
	// Enter the mount namespace last, because that replaces /proc.
	for _, kind := range []string{"cgroup", "ipc", "uts", "net", "pid", "mnt"} {
		fd, err := unix.Open("/proc/"+pid+"/ns/"+kind, unix.O_RDONLY|unix.O_CLOEXEC, 0)
		if err == nil {
			err = unix.Setns(fd, 0)
		}
		if err != nil {
			return fmt.Errorf("%s namespace: %w", kind, err)
		}
	}
	return dropMachineCapabilities()
}

// execInside sets a parent-death signal, so that it dies with enter, and then execs the command. Go's Pdeathsig
// cannot do this: it mistakes a parent in another PID namespace for a dead one.
func execInside(argv []string) error {
	if err := unix.Prctl(unix.PR_SET_PDEATHSIG, uintptr(unix.SIGKILL), 0, 0, 0); err != nil {
		return err
	}
	if _, err := unix.Write(3, []byte{0}); err != nil {
		return fmt.Errorf("the command was abandoned: %w", err)
	}
	unix.CloseOnExec(3)
	path, err := exec.LookPath(argv[0])
	if err != nil {
		return err
	}
	return syscall.Exec(path, argv, os.Environ())
}
