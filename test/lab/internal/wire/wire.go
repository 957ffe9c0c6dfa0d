//go:build linux

// Package wire holds what the lab and its shim binary agree on.
package wire

import (
	"syscall"
	"time"
)

const (
	// BinDir is where a host sees kubeinit and the shim.
	BinDir = "/opt/lab/bin"
	// Shim is the shim's file name.
	Shim = "lab-shim"
	// KillSignal makes the shim kill its command with SIGKILL and reap it.
	KillSignal = syscall.SIGHUP
)

// Boot tells the shim what a host is made of. Paths are the machine's.
type Boot struct {
	Hostname string
	Layers   []string // Read-only layers of the root, topmost first.
	Disk     string   // Holds upper, work, root and var.
	Bin      string   // Mounted at BinDir.
}

// Started is the shim's first report: the command is running.
type Started struct {
	PID int // As the machine sees it.
}

// Ended is the shim's last report.
type Ended struct {
	Elapsed time.Duration
	PeakRSS int64 // Bytes.
}
