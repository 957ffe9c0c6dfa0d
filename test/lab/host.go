//go:build linux

package lab

import (
	"context"
	"errors"
	"net"
	"os"
	"strings"
	"sync"
	"testing"
)

// Host is a [Machine] with methods that fail a test on an error. They do not
// use the test's context, so they also work in its cleanup functions.
type Host struct {
	*Machine

	firstBoot sync.Once
	bootErr   error
}

// Start starts a command. If it still runs when the test ends, it is killed.
func (h *Host) Start(t testing.TB, args ...string) *Process {
	t.Helper()
	p, err := h.Spawn(context.Background(), args...)
	must(t, err)
	t.Cleanup(func() {
		p.Signal(os.Kill)
		p.Wait()
	})
	return p
}

// Try runs a command, whatever its exit code.
func (h *Host) Try(t testing.TB, args ...string) Result {
	t.Helper()
	r, err := h.Exec(context.Background(), args...)
	must(t, err)
	return r
}

// Run runs a command that must succeed, and returns its standard output.
func (h *Host) Run(t testing.TB, args ...string) string {
	t.Helper()
	out, err := h.Output(context.Background(), args...)
	must(t, err)
	return out
}

// Sh is Run for a bash script, which stops at the first command that fails.
func (h *Host) Sh(t testing.TB, script string) string {
	t.Helper()
	return h.Run(t, "bash", "-ec", script)
}

// WriteFile writes a file in the host, and makes its parents.
func (h *Host) WriteFile(t testing.TB, path, content string) {
	t.Helper()
	must(t, h.Put(context.Background(), path, strings.NewReader(content)))
}

// ReadFile returns the content of a file in the host.
func (h *Host) ReadFile(t testing.TB, path string) string {
	t.Helper()
	return h.Run(t, "cat", "--", path)
}

// CopyTo copies a file of any size to the same path on another host.
func (h *Host) CopyTo(t testing.TB, other *Host, path string) {
	t.Helper()
	cat := h.Command(context.Background(), "cat", "--", path)
	content, err := cat.StdoutPipe()
	must(t, err)
	must(t, cat.Start())
	must(t, errors.Join(other.Put(context.Background(), path, content), cat.Wait()))
}

// PowerOff cuts the power. The disk is kept.
func (h *Host) PowerOff(t testing.TB) {
	t.Helper()
	must(t, h.Halt(context.Background()))
}

// PowerOn boots the host from its disk.
func (h *Host) PowerOn(t testing.TB) {
	t.Helper()
	must(t, h.Boot(context.Background()))
}

// Disconnect drops the host's packets in silence. Commands still run in it.
func (h *Host) Disconnect(t testing.TB) {
	t.Helper()
	must(t, h.SetConnected(context.Background(), false))
}

// Reconnect undoes Disconnect.
func (h *Host) Reconnect(t testing.TB) {
	t.Helper()
	must(t, h.SetConnected(context.Background(), true))
}

// Listen listens for TCP inside the host until the test ends.
func (h *Host) Listen(t testing.TB, address string) net.Listener {
	t.Helper()
	l, err := h.ListenTCP(address)
	must(t, err)
	t.Cleanup(func() { _ = l.Close() }) // The test may have closed it.
	return l
}
