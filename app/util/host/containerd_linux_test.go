package host

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/prometheus/procfs"

	"github.com/kubeinit/kubeinit/app/internal/expect"
)

// startShim starts a shell that has a shim's command line and one child, and returns both PIDs.
func startShim(t *testing.T, args string) []int {
	t.Helper()
	shim := exec.Command("sh")
	shim.Args = append([]string{"/usr/bin/containerd-shim-runc-v2", "-c", "exec 3<&0; cat <&3 & echo $!; wait", "sh"}, strings.Fields(args)...)
	stdin, err := shim.StdinPipe()
	expect.NoError(t, err)
	stdout, err := shim.StdoutPipe()
	expect.NoError(t, err)
	expect.NoError(t, shim.Start())
	t.Cleanup(func() { _, _ = stdin.Close(), shim.Wait() })
	var child int
	_, err = fmt.Fscan(stdout, &child)
	expect.NoError(t, err)
	return []int{shim.Process.Pid, child}
}

func isRunning(pid int) bool {
	proc, err := procfs.NewProc(pid)
	if err != nil {
		return false
	}
	stat, err := proc.Stat()
	return err == nil && stat.State != "Z"
}

func TestOnlyTheShimsOfPodsAreKilled(t *testing.T) {
	dir := t.TempDir()
	socket, link, other := filepath.Join(dir, "socket"), filepath.Join(dir, "link"), filepath.Join(dir, "other")
	expect.NoError(t, os.WriteFile(socket, nil, 0o600))
	expect.NoError(t, os.WriteFile(other, nil, 0o600))
	expect.NoError(t, os.Symlink(socket, link))
	survives := map[string]bool{
		"-namespace k8s.io -id pod -address " + socket:             false,
		"-namespace k8s.io -id pod -address " + link:               false,
		"-namespace k8s.io -id pod -address " + other:              true,
		"-namespace k8s.io -id pod -address":                       true,
		"-namespace k8s.io -id pod -address " + socket + " delete": true,
		"-namespace k8s.io -id builder -address " + socket:         true,
		"-namespace moby -id pod -address " + socket:               true,
	}
	pids := map[string][]int{}
	for args := range survives {
		pids[args] = startShim(t, args)
	}
	shims, err := killShims(t.Context(), socket, []string{"builder"})
	expect.NoError(t, err)
	expect.Equal(t, shims, 2)
	for args, want := range survives {
		if shim, child := isRunning(pids[args][0]), isRunning(pids[args][1]); shim != want || child != want {
			t.Errorf("%s: the shim runs: %t, its child runs: %t, want %t", args, shim, child, want)
		}
	}
}
