// Package ssh runs commands on other hosts through the system's ssh, so that the user's configuration, agent and keys apply.
package ssh

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Target says where and how to log in. What it leaves empty comes from ssh's own configuration.
type Target struct {
	Address, User, IdentityFile, ProxyJump string
	Port                                   int
	// AcceptNewKey records the key of a host that is not known yet. A key that has changed is always refused.
	AcceptNewKey bool
}

func (t Target) options() []string {
	// Neither the agent nor any port is forwarded, since an attacker may control the host.
	options := []string{
		"-T", "-a", "-x", "-o", "BatchMode=yes", "-o", "ClearAllForwardings=yes", "-o", "RemoteCommand=none", "-o", "ControlPersist=no",
		"-o", "ConnectTimeout=10", "-o", "ServerAliveInterval=5", "-o", "ServerAliveCountMax=3",
	}
	add := func(given bool, words ...string) {
		if given {
			options = append(options, words...)
		}
	}
	add(t.User != "", "-l", t.User)
	add(t.Port != 0, "-p", strconv.Itoa(t.Port))
	add(t.IdentityFile != "", "-i", t.IdentityFile, "-o", "IdentitiesOnly=yes")
	add(t.ProxyJump != "", "-o", "ProxyJump="+t.ProxyJump)
	add(t.AcceptNewKey, "-o", "StrictHostKeyChecking=accept-new")
	add(!t.AcceptNewKey, "-o", "StrictHostKeyChecking=yes")
	return options
}

// Command is a script for /bin/sh.
type Command struct {
	// Script is one line, which every login shell can pass on. It gets Args as $1 and so on.
	Script string
	Args   []string
	Stdin  io.Reader
	// Stdout gets only what the script prints, and nothing from the login shell's own files.
	Stdout, Stderr io.Writer
}

// marker is the line with which a script's output begins.
const marker = "kubeinit-output-begins"

// line returns the command for the login shell.
func (c Command) line() string {
	words := slices.Concat([]string{"/bin/sh", "-c", "echo " + marker + "; " + c.Script, "sh"}, c.Args)
	for i, word := range words {
		// Backslashes stand outside the quotes, where fish reads them as sh does.
		words[i] = "'" + strings.NewReplacer(`'`, `'\''`, `\`, `'\\'`).Replace(word) + "'"
	}
	return strings.Join(words, " ")
}

// afterMarker drops what is written up to and including the marker's line.
type afterMarker struct {
	out  io.Writer
	seen []byte
	// begun is closed once the marker has passed.
	begun chan struct{}
}

func newAfterMarker(out io.Writer) *afterMarker {
	if out == nil {
		out = io.Discard
	}
	return &afterMarker{out: out, begun: make(chan struct{})}
}

func (w *afterMarker) hasBegun() bool {
	select {
	case <-w.begun:
		return true
	default:
		return false
	}
}

func (w *afterMarker) Write(data []byte) (int, error) {
	if w.hasBegun() {
		return w.out.Write(data)
	}
	w.seen = append(w.seen, data...)
	_, rest, found := bytes.Cut(w.seen, []byte(marker+"\n"))
	if !found {
		w.seen = w.seen[max(len(w.seen)-len(marker), 0):]
		return len(data), nil
	}
	close(w.begun)
	_, err := w.out.Write(rest)
	return len(data), err
}

// tail keeps the end of what is written to it.
type tail struct{ data []byte }

func (t *tail) Write(data []byte) (int, error) {
	const limit = 2 << 10
	t.data = append(t.data, data...)
	t.data = t.data[max(len(t.data)-limit, 0):]
	return len(data), nil
}

// String returns the last lines as one. A banner comes before the cause of a failure.
func (t *tail) String() string {
	lines := strings.FieldsFunc(string(t.data), func(r rune) bool { return r < ' ' })
	return strings.Join(lines[max(len(lines)-3, 0):], " ")
}

// ConnectionError means that the login has failed, or that the connection was lost. A command may then still be running.
type ConnectionError struct{ Detail string }

func (e *ConnectionError) Error() string { return e.Detail }

// ExitError is a script's failure.
type ExitError struct {
	Code int
	// Stderr is the end of what it printed there.
	Stderr string
}

func (e *ExitError) Error() string { return fmt.Sprintf("exit code %d: %s", e.Code, e.Stderr) }

// pipeGrace is how long output may take to arrive once ssh has ended. A connection's master keeps a killed session's pipes open.
const pipeGrace = 5 * time.Second

// run runs a command as a session of a connection.
func (c *connection) run(ctx context.Context, command Command) error {
	// Without the ProxyCommand, ssh would log in again if the master had gone.
	session := exec.CommandContext(ctx, "ssh", "-F", "/dev/null", "-S", c.socket, "-o", "ProxyCommand=false", "-T", "--", c.target.Address, command.line())
	stdout, stderr := newAfterMarker(command.Stdout), &tail{}
	session.Stdin, session.Stdout, session.Stderr, session.WaitDelay = command.Stdin, stdout, stderr, pipeGrace
	if command.Stderr != nil {
		session.Stderr = io.MultiWriter(stderr, command.Stderr)
	}
	err := session.Run()
	exit, exited := errors.AsType[*exec.ExitError](err)
	switch {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case !exited:
		return err
	case exit.ExitCode() == 255 || !exit.Exited():
		return &ConnectionError{"the SSH connection was lost"}
	}
	return &ExitError{exit.ExitCode(), stderr.String()}
}
