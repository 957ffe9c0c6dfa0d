//go:build linux

package lab

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/kubeinit/kubeinit/test/lab/internal/wire"
)

const searchPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// Command returns a command that runs as root in the host's namespaces and
// cgroups, in its root directory. Append to Env to add variables.
//
// The Cmd's own process is a shim. It passes on SIGINT, SIGTERM, SIGQUIT, SIGUSR1
// and SIGUSR2; killing it, or ending ctx, kills the real one. A command that a
// signal ends exits with 128 plus its number. Use [Machine.Spawn] to signal the
// real process directly or to measure it.
func (m *Machine) Command(ctx context.Context, name string, args ...string) *exec.Cmd {
	return m.command(ctx, false, append([]string{name}, args...))
}

func (m *Machine) command(ctx context.Context, report bool, argv []string) *exec.Cmd {
	pid1, alive := findDaemon(m.initFile())
	cmd := exec.CommandContext(ctx, filepath.Join(m.set.binDir(), wire.Shim),
		append([]string{"enter", strconv.Itoa(pid1.PID), strconv.FormatBool(report)}, argv...)...)
	if !alive {
		cmd.Err = fmt.Errorf("%s is not running", m.Name)
	} else if len(argv) == 0 {
		cmd.Err = errors.New("no command given")
	}
	cmd.Env = []string{"PATH=" + searchPath, "HOME=/root", "KUBECONFIG=/etc/kubernetes/admin.conf"}
	// Out of reach of the terminal and its Ctrl-C.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	cmd.Cancel = func() error { return cmd.Process.Signal(wire.KillSignal) }
	// A child left in the background may hold the output pipes for ever.
	cmd.WaitDelay = 2 * time.Second
	return cmd
}

// Exec runs a command to its end. A non-zero exit code is not an error.
func (m *Machine) Exec(ctx context.Context, args ...string) (Result, error) {
	p, err := m.Spawn(ctx, args...)
	if err != nil {
		return Result{}, err
	}
	return p.Wait(), ctx.Err()
}

// Output runs a command and returns its standard output. A non-zero exit code
// is an error that quotes all it printed.
func (m *Machine) Output(ctx context.Context, args ...string) (string, error) {
	p, err := m.Spawn(ctx, args...)
	if err != nil {
		return "", err
	}
	r := p.Wait()
	if r.ExitCode != 0 {
		return r.Stdout, fmt.Errorf("%s: %s: exit code %d\n%s", m.Name, strings.Join(args, " "), r.ExitCode, p.Output())
	}
	return r.Stdout, nil
}

// Put writes a file in the host, and makes its parents. A new file has mode 0644.
func (m *Machine) Put(ctx context.Context, path string, content io.Reader) error {
	return m.feed(ctx, content, "sh", "-c", `mkdir -p -- "$(dirname -- "$1")" && cat >"$1"`, "sh", path)
}

func (m *Machine) feed(ctx context.Context, stdin io.Reader, args ...string) error {
	cmd := m.command(ctx, false, args)
	cmd.Stdin = stdin
	out, err := cmd.CombinedOutput()
	return withOutput(cmd, out, err)
}

func withOutput(cmd *exec.Cmd, out []byte, err error) error {
	if err != nil {
		return fmt.Errorf("%s: %w\n%s", strings.Join(cmd.Args, " "), err, tail(string(out), 30))
	}
	return nil
}
