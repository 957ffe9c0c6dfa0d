//go:build linux

// Command shim does for the lab what needs a process of its own:
//
//	boot                       become a host's PID 1, as told on standard input
//	enter PID REPORT CMD...    run CMD in the host whose init is PID
//	exec CMD...                the half of enter that runs inside the host
//
// It is kept small because a child's peak memory, as the kernel reports it, is
// never less than its parent's.
package main

import (
	"errors"
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// Namespaces, capabilities and the parent-death signal belong to a thread.
func init() { runtime.LockOSThread() }

func main() {
	var err error
	switch args := os.Args[1:]; {
	case len(args) == 1 && args[0] == "boot":
		err = boot()
	case len(args) > 3 && args[0] == "enter":
		err = enter(args[1], args[2] == "true", args[3:])
	case len(args) > 1 && args[0] == "exec":
		err = execInside(args[1:])
	default:
		err = errors.New("only the lab runs this binary")
	}
	// On success each of them has replaced or ended the process.
	fmt.Fprintln(os.Stderr, "lab:", err)
	os.Exit(127)
}

// dropMachineCapabilities drops the capabilities that no namespace confines, for every process that is executed from here on.
func dropMachineCapabilities() error {
	for _, c := range []uintptr{
		unix.CAP_SYS_MODULE, unix.CAP_SYS_TIME, unix.CAP_SYS_RAWIO, unix.CAP_SYS_BOOT,
		unix.CAP_MAC_ADMIN, unix.CAP_AUDIT_CONTROL,
	} {
		if err := unix.Prctl(unix.PR_CAPBSET_DROP, c, 0, 0, 0); err != nil {
			return fmt.Errorf("dropping capability %d: %w", c, err)
		}
	}
	return nil
}
