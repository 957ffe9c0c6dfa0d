//go:build linux

package remote

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/ssh"
)

// The programs of a host whose user is not root. sudo wants what the file "password" holds, if there is one, and notes each attempt.
var programs = map[string]string{
	"id":    "echo 1000",
	"uname": "echo Linux x86_64",
	"sudo": `dir=${0%/*}
if [ -e "$dir/password" ]; then
	[ "$1" = -S ] || { echo "sudo: a password is required" >&2; exit 1; }
	IFS= read -r given; echo tried >>"$dir/attempts"
	[ "$given" = "$(cat "$dir/password")" ] || { echo "sudo: 1 incorrect password attempt" >&2; exit 1; }
	shift 2
fi
shift 2; exec "$@"`,
	"kubeinit": `case $1 in
echo) printf '{"kind": "Operation", "node": "%s"}' "$(cat)" ;;
fail) echo '{"kind": "Error", "reason": "NotANode", "cause": "this is no node", "fix": "join it", "changes": [{"what": "a file"}]}'; exit 1 ;;
crash) echo panic >&2; exit 2 ;;
hold) echo held; cat >/dev/null ;;
expire) echo held; read -r _ ;;
esac`,
}

// shell runs each command on this machine, with those programs first on the PATH.
type shell struct{ dir string }

func (s shell) Run(ctx context.Context, _ ssh.Target, command ssh.Command) error {
	var stderr strings.Builder
	process := exec.CommandContext(ctx, "/bin/sh", slices.Concat([]string{"-c", command.Script, "sh"}, command.Args)...)
	process.Env = []string{"PATH=" + s.dir + ":" + os.Getenv("PATH")}
	process.Stdin, process.Stdout, process.Stderr = command.Stdin, command.Stdout, &stderr
	err := process.Run()
	if exit, exited := errors.AsType[*exec.ExitError](err); exited {
		return &ssh.ExitError{Code: exit.ExitCode(), Stderr: stderr.String()}
	}
	return err
}

func newDialer(t *testing.T) (dialer *Dialer, programDir string) {
	dir := t.TempDir()
	for name, script := range programs {
		expect.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte("#!/bin/sh\n"+script+"\n"), 0o700))
	}
	path := filepath.Join(dir, "kubeinit")
	return &Dialer{
		SSH: shell{dir}, Directory: filepath.Join(t.TempDir(), "it's a directory"),
		Binaries: Binaries{"x86_64": {path: path, identify: func() (identity, error) { return identify(path) }}},
	}, dir
}

func open(t *testing.T, d *Dialer) *Host {
	t.Helper()
	h, err := d.Open(t.Context(), ssh.Target{Address: "n1"})
	expect.NoError(t, err)
	return h
}

// echo returns what kubeinit has read from its stdin.
func echo(t *testing.T, h *Host, text string) string {
	t.Helper()
	var result struct {
		output.Header
		Node string `json:"node"`
	}
	expect.NoError(t, h.Call(t.Context(), &result, Call{Args: []string{"echo"}, Stdin: []byte(text)}))
	return result.Node
}

func TestAnUploadIsInstalledOnlyOnRequest(t *testing.T) {
	d, _ := newDialer(t)
	h := open(t, d)
	expect.NoError(t, os.WriteFile(h.InstallPath(), []byte("an earlier release"), 0o700))
	expect.NoError(t, os.WriteFile(filepath.Join(d.Directory, ".kubeinit-earlier"), nil, 0o700))
	// An upload that is not whole is made again.
	expect.NoError(t, os.Truncate(filepath.Join(d.Directory, h.binary.stagedName()), 3))
	h = open(t, d)
	expect.Equal(t, h.Installed, false)
	expect.Equal(t, echo(t, h, "staged"), "staged")

	expect.NoError(t, h.Install(t.Context()))
	h = open(t, d)
	expect.Equal(t, h.Installed, true)
	expect.Equal(t, echo(t, h, "installed"), "installed")
	files, err := filepath.Glob(filepath.Join(d.Directory, "*"))
	expect.NoError(t, err)
	expect.Equal(t, files, []string{filepath.Join(d.Directory, h.binary.stagedName()), h.InstallPath()})
}

func TestADamagedUploadIsNotKept(t *testing.T) {
	d, _ := newDialer(t)
	d.Binaries["x86_64"] = Binary{path: d.Binaries["x86_64"].path, identify: func() (identity, error) { return identity{digest: strings.Repeat("0", 64)}, nil }}
	_, err := d.Open(t.Context(), ssh.Target{})
	expect.Error(t, err, "did NOT match")
	files, err := os.ReadDir(d.Directory)
	expect.NoError(t, err)
	expect.Equal(t, len(files), 0)
}

func TestAHostOfAnotherArchitectureNeedsItsBuild(t *testing.T) {
	d, _ := newDialer(t)
	d.Binaries = Binaries{"aarch64": d.Binaries["x86_64"]}
	_, err := d.Open(t.Context(), ssh.Target{})
	expect.Error(t, err, "a kubeinit for Linux on x86_64")
}

func TestThePasswordReachesOnlySudo(t *testing.T) {
	d, dir := newDialer(t)
	expect.NoError(t, os.WriteFile(filepath.Join(dir, "password"), []byte(" it's $right "), 0o600))
	d.Password = func() (string, error) { return " it's $right ", nil }
	expect.Equal(t, echo(t, open(t, d), "the input"), "the input")
}

func TestAWrongPasswordIsTriedOnce(t *testing.T) {
	d, dir := newDialer(t)
	expect.NoError(t, os.WriteFile(filepath.Join(dir, "password"), []byte("right"), 0o600))
	d.Password = func() (string, error) { return "wrong", nil }
	var group sync.WaitGroup
	for range 5 {
		group.Go(func() {
			if _, err := d.Open(t.Context(), ssh.Target{}); failure.Flatten(err).Reason != output.ReasonPermissionDenied {
				t.Errorf("got %v, want a refusal by sudo", err)
			}
		})
	}
	group.Wait()
	attempts, err := os.ReadFile(filepath.Join(dir, "attempts"))
	expect.NoError(t, err)
	expect.Equal(t, string(attempts), "tried\n")
}

func TestAFailureKeepsItsParts(t *testing.T) {
	d, _ := newDialer(t)
	h := open(t, d)
	var result output.Operation
	failed := failure.Flatten(h.Call(t.Context(), &result, Call{Args: []string{"fail"}}))
	expect.Equal(t, result.Changes, []output.Change{{What: "a file"}})
	expect.Equal(t, failed.Reason, output.ReasonNotANode)
	expect.Equal(t, failed.Fix, "join it")
	expect.Error(t, h.Call(t.Context(), &output.Operation{}, Call{Args: []string{"crash"}}), "exit code 2: panic")
}

func TestHold(t *testing.T) {
	d, _ := newDialer(t)
	h := open(t, d)
	lost := make(chan error, 2)
	hold := func(command string) (func(), error) {
		return h.Hold(t.Context(), []string{command}, func(err error) { lost <- err })
	}
	release, err := hold("hold")
	expect.NoError(t, err)
	release()
	_, err = hold("fail")
	expect.Error(t, err, "this is no node")
	expect.Equal(t, len(lost), 0)

	release, err = hold("expire")
	expect.NoError(t, err)
	expect.Error(t, <-lost, "the cluster's lock was lost")
	release()
}
