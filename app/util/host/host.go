// Package host is the machine as the phases see it. It has a few small interfaces, each with a real and a dry-run
// implementation (see Plan), and helpers that first read the current state and then change only what differs.
package host

import (
	"context"
	"io"
	"io/fs"
	"net/netip"
	"os/exec"
	"time"

	"github.com/kubeinit/kubeinit/app/internal/vip"
	"github.com/kubeinit/kubeinit/app/util/await"
)

// Host is one machine. Real gives the one that this process runs on.
type Host struct {
	Files    Files
	Services Services
	// Runtime returns the container runtime behind a CRI socket such as unix:///run/crio/crio.sock.
	Runtime func(socket string) Runtime
	Machine Machine
	// Wait has the contract of await.Until.
	Wait func(ctx context.Context, what string, timeout time.Duration, probe await.Probe) error
	// Run runs a command that changes the host. It is nil in a dry run.
	Run func(ctx context.Context, program string, args ...string) error
	// Ask runs a command that changes nothing, and returns what it has printed on both streams, even if it fails.
	Ask func(ctx context.Context, program string, args ...string) (string, error)
	// Neighbor returns the hardware address of another host that answers for an address, or "". It fails for an address outside this host's subnets.
	Neighbor func(ctx context.Context, address netip.Addr) (string, error)
	// CheckCalendar fails for a calendar expression that systemd would refuse.
	CheckCalendar func(ctx context.Context, expression string) error
	// PassedChecks returns the names of the checks that a Kubernetes component's health URL lists as passed. It may be nil.
	PassedChecks func(ctx context.Context, url string) []string
}

// Real returns the machine that this process runs on.
func Real() *Host {
	machine := newMachine()
	return &Host{
		Files: disk{}, Services: systemd{}, Runtime: newRuntimes().at, Machine: machine, Wait: await.Until, Neighbor: vip.Neighbor,
		CheckCalendar: checkCalendar, PassedChecks: machine.passedChecks,
		Ask: func(ctx context.Context, program string, args ...string) (string, error) {
			printed, err := exec.CommandContext(ctx, program, args...).CombinedOutput()
			return string(printed), err
		},
		Run: func(ctx context.Context, program string, args ...string) error {
			_, err := run(ctx, program, args...)
			return err
		},
	}
}

// Files is a file system. A missing path gives an error that matches fs.ErrNotExist.
type Files interface {
	ReadFile(path string) ([]byte, error)
	// Open is ReadFile for a file of any size.
	Open(path string) (io.ReadCloser, error)
	// ModTime follows symbolic links.
	ModTime(path string) (time.Time, error)
	// ReadDir returns the sorted names in a directory.
	ReadDir(path string) ([]string, error)
	// Mode follows symbolic links.
	Mode(path string) (fs.FileMode, error)
	// Resolve returns the absolute path with symbolic links followed.
	Resolve(path string) (string, error)
	// Access and SetAccess follow symbolic links.
	Access(path string) (Access, error)
	SetAccess(path string, access Access) error
	// WriteFile replaces a file atomically and durably, keeping its owner, and makes missing parents.
	WriteFile(path string, data []byte, mode fs.FileMode) error
	// WriteStream is WriteFile for content of any size. If fill fails, nothing is replaced.
	WriteStream(path string, mode fs.FileMode, fill func(io.Writer) error) error
	MkdirAll(path string, mode fs.FileMode) error
	// RemoveAll does not stop at mounts; Host.EmptyDir does.
	RemoveAll(path string) error
	Rename(from, to string) error
	// Mounts returns the mount points at or below a resolved path, in the order they were mounted.
	Mounts(under string) ([]string, error)
	// Unmount takes flags by their names in umount(2), such as MNT_DETACH.
	Unmount(path string, flags []string) error
}

// Services is the service manager.
type Services interface {
	Status(ctx context.Context, unit string) (Unit, error)
	// Restart rereads the unit files, and starts the unit if it is stopped.
	Restart(ctx context.Context, unit string) error
	Stop(ctx context.Context, unit string) error
	// Enable is Restart for a unit that is also to start at each boot.
	Enable(ctx context.Context, unit string) error
	// Disable stops a unit, and undoes Enable.
	Disable(ctx context.Context, unit string) error
	// Log returns the last lines that one start of a unit wrote.
	Log(ctx context.Context, invocation string) ([]string, error)
}

// Unit is the state of a service.
type Unit struct {
	// Missing, Masked and Enabled describe the unit file.
	Missing, Masked, Enabled bool
	Running                  bool
	// Crashed means that its last start ended in failure.
	Crashed bool
	// Invocation identifies its last start.
	Invocation string
	// Command is what it runs, before variables are expanded.
	Command string
	// NextRun is when a timer is due, in systemd's words.
	NextRun string
}

// Runtime is a container runtime.
type Runtime interface {
	// Info fails unless the runtime is up and ready to run containers.
	Info(ctx context.Context) (RuntimeInfo, error)
	HasImage(ctx context.Context, image string) (bool, error)
	PullImage(ctx context.Context, image string) error
	// ImportImages loads the images in a tar file. The CRI has no call for that, so it works with containerd alone.
	ImportImages(ctx context.Context, archive string) error
	// Pods returns the pod sandboxes, newest first.
	Pods(ctx context.Context) ([]Pod, error)
	// Containers returns the containers of a sandbox, newest first.
	Containers(ctx context.Context, podID string) ([]Container, error)
	// PodAddress returns a sandbox's first address on the pod network, or "".
	PodAddress(ctx context.Context, podID string) (string, error)
	// StopContainer tells a container to end, kills it after grace, and returns once it has gone.
	StopContainer(ctx context.Context, id string, grace time.Duration) error
	// RemovePod stops and removes a sandbox with its containers.
	RemovePod(ctx context.Context, podID string) error
}

// RuntimeInfo describes a container runtime.
type RuntimeInfo struct {
	Name, Version string
	// NetworkReady is false until a pod network is installed.
	NetworkReady bool
}

// Pod is a pod sandbox.
type Pod struct {
	ID, Name, Namespace string
	Labels, Annotations map[string]string
	Running             bool
}

// Container is one attempt to run a container.
type Container struct {
	ID, Name string
	Running  bool
	Created  time.Time
	// Finished is the zero time until the container has exited.
	Finished time.Time
	ExitCode int
	// Message is the runtime's own account of a failed start.
	Message string
	// Log holds the last lines of a container that has exited.
	Log []string
}

// Machine answers questions about the host and changes nothing.
type Machine interface {
	Hostname() (string, error)
	// DefaultAddress is the address of the interface with the default route. The family of
	// preferred comes first, if it is valid.
	DefaultAddress(preferred netip.Addr) (netip.Addr, error)
	// HasAddress reports whether a process here can listen on the address.
	HasAddress(address netip.Addr) bool
	// OwnsAddress reports whether one of the interfaces has it. With ip_nonlocal_bind, that is stricter.
	OwnsAddress(address netip.Addr) bool
	// InterfaceAddresses returns the addresses of all interfaces.
	InterfaceAddresses() []netip.Addr
	// PortHolder returns the process that listens on a TCP port, or nil if the port is free.
	PortHolder(port int) *Process
	CPUs() int
	Privileged() bool
	Environ() []string
	HasProgram(name string) bool
	// Executable is the path of this binary, with symbolic links followed.
	Executable() (string, error)
	// KubeletVersion returns the version of the kubelet on PATH.
	KubeletVersion(ctx context.Context) (string, error)
	// Probe fails unless a health URL answers 200. It verifies no certificate and sends no credential.
	Probe(ctx context.Context, url string) error
	Now() time.Time
}

// Process is a running program. Its fields are zero where they cannot be read.
type Process struct {
	PID  int
	Name string
}

// WithEnviron returns the same host as seen from a process with another environment.
func (h *Host) WithEnviron(environ []string) *Host {
	other := *h
	other.Machine = withEnviron{h.Machine, environ}
	return &other
}

type withEnviron struct {
	Machine
	environ []string
}

func (m withEnviron) Environ() []string { return m.environ }
