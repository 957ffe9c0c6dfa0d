// Package remote runs kubeinit as root on another host: it logs in, gets past sudo, uploads the binary, and reads the results.
package remote

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/ssh"
)

// Runner runs a command on a host, as an *ssh.Pool does.
type Runner interface {
	Run(ctx context.Context, target ssh.Target, command ssh.Command) error
}

// Dialer opens hosts. It is safe for concurrent use.
type Dialer struct {
	SSH      Runner
	Binaries Binaries
	// Directory is where kubeinit is put on each host.
	Directory string
	// Password is called at most once, when sudo first asks.
	Password func() (string, error)

	firstAsked  sync.Once
	password    string
	passwordErr error
}

// Host is a machine on which kubeinit can be run.
type Host struct {
	// Name labels its progress.
	Name string
	// Installed means that the host's installed kubeinit is the same build as the workstation's. Until then, the uploaded copy is run.
	Installed bool

	dialer *Dialer
	target ssh.Target
	binary identity
	// sudo is the command that gains root, and password what it reads first. Either may be empty.
	sudo, password string
}

// For returns a copy of the host whose progress is labelled with name, for a command that it runs on behalf of another host.
func (h *Host) For(name string) *Host {
	other := *h
	other.Name = name
	return &other
}

// probe prints the kernel and the machine type, then what it takes to be root, and then each upload with its size.
const probe = `uname -sm; if [ "$(id -u)" = 0 ]; then echo root; elif said=$(LC_ALL=C sudo -n -k true 2>&1); then echo sudo; else echo refused $said; fi; ` +
	`cd "$1" 2>/dev/null || exit 0; for file in .kubeinit-*; do [ -r "$file" ] || continue; ` +
	`echo "$file" $(wc -c <"$file") $([ "$file" -ef kubeinit ] && echo installed); done`

// Open logs in to a host, and uploads kubeinit if the host lacks this very build.
func (d *Dialer) Open(ctx context.Context, target ssh.Target) (*Host, error) {
	h := &Host{Name: target.Address, dialer: d, target: target}
	var found strings.Builder
	if err := h.run(ctx, ssh.Command{Script: probe, Args: []string{d.Directory}, Stdout: &found}); err != nil {
		return nil, err
	}
	lines := append(strings.Split(found.String(), "\n"), "")
	machine, isLinux := strings.CutPrefix(lines[0], "Linux ")
	if !isLinux {
		return nil, fmt.Errorf("it runs %q, and a node needs Linux", lines[0])
	}
	binary, exists := d.Binaries[machine]
	if !exists {
		return nil, failure.New(output.ReasonInvalidArgument, "it needs a kubeinit for Linux on "+machine, "name that build of this release with --binary")
	}
	var err error
	if h.binary, err = binary.identify(); err != nil {
		return nil, err
	}
	if err := h.gainRoot(ctx, lines[1]); err != nil {
		return nil, err
	}
	if h.Installed = slices.Contains(lines, h.binary.listing()+" installed"); h.Installed || slices.Contains(lines, h.binary.listing()) {
		return h, nil
	}
	return h, h.stage(ctx, binary)
}

// gainRoot works out how to become root from the probe's answer.
// With -k, sudo asks for the password every time or never, so the password never reaches a command's stdin.
func (h *Host) gainRoot(ctx context.Context, answer string) error {
	said := strings.TrimPrefix(answer, "refused ")
	switch {
	case answer == "root":
		return nil
	case answer == "sudo":
		h.sudo = "sudo -n -k"
		return nil
	case strings.Contains(said, "tty"):
		return failure.New(output.ReasonPermissionDenied, said, "add `Defaults:USER !requiretty` to its sudoers, or log in as root")
	case strings.Contains(said, "not found"):
		return failure.New(output.ReasonPermissionDenied, "it has no sudo", "install that, or log in as root")
	}
	// One host tries the password before any other does, so that a typing error locks no account.
	d, tried := h.dialer, false
	d.firstAsked.Do(func() {
		if d.password, d.passwordErr = d.Password(); d.passwordErr != nil {
			return
		}
		if err := h.tryPassword(ctx); errors.As(err, new(*ssh.ExitError)) {
			d.passwordErr = fmt.Errorf("on %s, %w", h.Name, err)
		} else {
			tried = err == nil
		}
	})
	if d.passwordErr != nil || tried {
		return d.passwordErr
	}
	return h.tryPassword(ctx)
}

func (h *Host) tryPassword(ctx context.Context) error {
	h.sudo, h.password = `sudo -S -k -p ""`, h.dialer.password+"\n"
	err := h.asRoot(ctx, ssh.Command{Script: "true"})
	if errors.As(err, new(*ssh.ExitError)) {
		return failure.Because(output.ReasonPermissionDenied, fmt.Errorf("sudo has refused the user or the password: %w", err))
	}
	return err
}

func (h *Host) asRoot(ctx context.Context, command ssh.Command) error {
	// Some distributions leave /usr/local out of sudo's PATH.
	script := `PATH="$PATH:/usr/local/sbin:/usr/local/bin:/usr/sbin:/sbin:/opt/bin"; ` + command.Script
	command.Script, command.Args = "exec "+h.sudo+` /bin/sh -c "$@"`, slices.Concat([]string{script, "sh"}, command.Args)
	if h.password != "" {
		readers := []io.Reader{strings.NewReader(h.password)}
		if command.Stdin != nil {
			readers = append(readers, command.Stdin)
		}
		command.Stdin = io.MultiReader(readers...)
	}
	return h.run(ctx, command)
}

func (h *Host) run(ctx context.Context, command ssh.Command) error {
	err := h.dialer.SSH.Run(ctx, h.target, command)
	lost, isLost := errors.AsType[*ssh.ConnectionError](err)
	switch {
	case !isLost:
		return err
	case strings.Contains(lost.Detail, "host key is known"):
		return failure.New(output.ReasonHostUnreachable, strings.TrimSuffix(lost.Detail, "."), "add the key to known_hosts, or trust it on first use with --accept-new-host-keys, which does not cover a bastion")
	}
	return failure.Because(output.ReasonHostUnreachable, err)
}

// Put writes a file that only root can read.
func (h *Host) Put(ctx context.Context, path string, content io.Reader) error {
	return h.asRoot(ctx, ssh.Command{Script: `umask 077; mkdir -p "${1%/*}" && cat >"$1"`, Args: []string{path}, Stdin: content})
}

// Get reads a file.
func (h *Host) Get(ctx context.Context, path string, to io.Writer) error {
	return h.asRoot(ctx, ssh.Command{Script: `exec cat "$1"`, Args: []string{path}, Stdout: to})
}

// Remove deletes a file or a directory, if it is there.
func (h *Host) Remove(ctx context.Context, path string) error {
	return h.asRoot(ctx, ssh.Command{Script: `rm -rf "$1"`, Args: []string{path}})
}
