//go:build linux

package e2e

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/kubeinit/kubeinit/test/lab"
)

// TestLab checks the guarantees of the lab that the other tests rely on.
func TestLab(t *testing.T) {
	var traces labTraces
	if t.Run("hosts", func(t *testing.T) {
		hosts := lab.New(t, lab.DualStack()).Hosts(t, 1, 2)
		n1, n2 := hosts[0], hosts[1]
		t.Run("network", func(t *testing.T) { testLabNetwork(t, n1, n2) })
		t.Run("registry", func(t *testing.T) { testLabRegistry(t, n1, n2) })
		t.Run("commands", func(t *testing.T) { testLabCommands(t, n1) })
		t.Run("confinement", func(t *testing.T) { testLabConfinement(t, n1) })
		t.Run("power", func(t *testing.T) { testLabPower(t, n2) })
		traces = findLabTraces(t, n2.Command(t.Context(), "true").Args)
	}) {
		traces.wantGone(t)
	}
}

func testLabNetwork(t *testing.T, n1, n2 *lab.Host) {
	listener := n2.Listen(t, ":8080")
	go func() {
		_ = http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.WriteString(w, r.RemoteAddr)
		}))
	}()
	for from, to := range map[string]string{n1.IP: n2.IP, n1.IPv6: n2.IPv6} {
		seen := n1.Run(t, "curl", "-sS", "http://"+net.JoinHostPort(to, "8080"))
		if host, _, _ := net.SplitHostPort(seen); host != from {
			t.Errorf("n2 saw the client as %s, want %s", seen, from)
		}
	}
	dial := func(from *lab.Host, address string) error {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		conn, err := from.DialContext(ctx, "tcp", address)
		if err != nil {
			return err
		}
		return conn.Close()
	}
	if err := dial(lab.New(t).Host(t, 2), "n2:8080"); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("the same address in another lab: got %v, want a refusal", err)
	}
	n2.Disconnect(t)
	for _, to := range []string{n2.IP, n2.IPv6} {
		if err := dial(n1, net.JoinHostPort(to, "8080")); !os.IsTimeout(err) {
			t.Errorf("%s, disconnected: got %v, want a timeout", to, err)
		}
	}
	n2.Reconnect(t)
	if err := dial(n1, "n2:8080"); err != nil {
		t.Errorf("reconnected: %v", err)
	}
}

func testLabRegistry(t *testing.T, n1, n2 *lab.Host) {
	listener := n2.Listen(t, ":5000")
	go func() { _ = http.Serve(listener, lab.Registry()) }()
	// A containerd namespace of its own, where no layer is unpacked yet.
	const ref = "n2:5000/mirror/busybox:lab"
	n1.Run(t, "ctr", "--namespace", "pulled", "images", "pull", "--plain-http", ref)
	if got := n1.Run(t, "ctr", "--namespace", "pulled", "images", "list", "--quiet"); got != ref+"\n" {
		t.Errorf("images after the pull: %q", got)
	}
}

func testLabCommands(t *testing.T, h *lab.Host) {
	if r := h.Try(t, "sh", "-c", "hostname; echo oops >&2; exit 3"); r.Stdout != "n1\n" || r.Stderr != "oops\n" || r.ExitCode != 3 {
		t.Errorf("got %+v", r)
	}
	if own, host := h.ReadFile(t, "/proc/self/cgroup"), h.ReadFile(t, "/proc/1/cgroup"); own != host {
		t.Errorf("a command's cgroups are\n%s\nbut the host's are\n%s", own, host)
	}
	const megabyte = 1 << 20
	if rss := h.Try(t, "true").PeakRSS; rss > 10*megabyte {
		t.Errorf("true is said to use %d bytes", rss)
	}
	if rss := h.Try(t, "dd", "if=/dev/zero", "of=/dev/null", "bs=64M", "count=1").PeakRSS; rss < 64*megabyte || rss > 80*megabyte {
		t.Errorf("dd with a 64 MB buffer is said to use %d bytes", rss)
	}
	for _, sig := range []syscall.Signal{syscall.SIGINT, syscall.SIGKILL} {
		p := h.Start(t, "sleep", "1000")
		p.Signal(sig)
		if code := p.Wait().ExitCode; code != 128+int(sig) {
			t.Errorf("exit code after %s: %d", sig, code)
		}
	}
	sleeping := func(want bool) func() error {
		return func() error {
			if got := h.Try(t, "pgrep", "--exact", "--runstates", "S", "sleep").ExitCode == 0; got != want {
				return fmt.Errorf("sleep is running: %t", got)
			}
			return nil
		}
	}
	for _, how := range []string{"cancel", "kill"} {
		ctx, cancel := context.WithCancel(t.Context())
		cmd := h.Command(ctx, "sleep", "1000")
		if err := cmd.Start(); err != nil {
			t.Fatal(err)
		}
		lab.Eventually(t, time.Minute, "sleep to start", sleeping(true))
		if how == "cancel" {
			cancel()
		} else if err := cmd.Process.Kill(); err != nil {
			t.Error(err)
		}
		if cmd.Wait() == nil {
			t.Errorf("sleep succeeded after %s", how)
		}
		cancel()
		lab.Eventually(t, time.Minute, "sleep to end after "+how, sleeping(false))
	}
}

// testLabConfinement checks that a host cannot change the machine's kernel settings. It only reads, since a write that succeeded would do so.
func testLabConfinement(t *testing.T, h *lab.Host) {
	for path, want := range map[string]string{
		"/proc/sys/kernel/core_pattern": "ro", "/proc/sys/fs/file-max": "ro", "/sys/kernel": "ro", "/proc/sys/net/ipv4": "rw",
	} {
		if options := h.Run(t, "findmnt", "-no", "VFS-OPTIONS", "--first-only", "--direction", "backward", "--target", path); !strings.HasPrefix(options, want) {
			t.Errorf("%s is mounted %s, want %s", path, options, want)
		}
	}
	if fstype := h.Run(t, "stat", "-fc", "%T", "/proc/sys/vm/overcommit_memory"); fstype != "tmpfs\n" {
		t.Errorf("the kubelet's sysctls are on %s", fstype)
	}
}

func testLabPower(t *testing.T, h *lab.Host) {
	h.WriteFile(t, "/etc/lab/on-disk", "kept")
	h.WriteFile(t, "/run/in-memory", "lost")
	p := h.Start(t, "sleep", "1000")
	h.PowerOff(t)
	if code := p.Wait().ExitCode; code != 128+int(syscall.SIGKILL) {
		t.Errorf("exit code after a power cut: %d", code)
	}
	if _, err := h.Exec(t.Context(), "true"); err == nil {
		t.Error("a command ran on a host without power")
	}
	h.PowerOn(t)
	if got := h.Sh(t, "cat /etc/lab/on-disk; test ! -e /run/in-memory"); got != "kept" {
		t.Errorf("the file on disk holds %q", got)
	}
	if images := h.Run(t, "ctr", "--namespace", "k8s.io", "images", "list", "--quiet"); !strings.Contains(images, lab.BusyboxImage) {
		t.Errorf("images after a power cut:\n%s", images)
	}
}

// holdHostVariable makes the test binary boot a host and wait to be killed.
const holdHostVariable = "KUBEINIT_TEST_HOLD_HOST"

func holdHost() {
	ctx := context.Background()
	cache, err := lab.Prepare(ctx, lab.KubernetesVersion, log.Printf)
	if err != nil {
		log.Fatal(err)
	}
	set, err := cache.NewSet(ctx)
	if err != nil {
		log.Fatal(err)
	}
	machines, err := set.Boot(ctx, 1)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(strings.Join(machines[0].Command(ctx, "true").Args, "\t"))
	_, err = io.Copy(io.Discard, os.Stdin)
	log.Fatal("the test has gone: ", errors.Join(err, set.Close()))
}

func TestLabDiesWithItsProcess(t *testing.T) {
	cmd := exec.CommandContext(t.Context(), os.Args[0])
	cmd.Env, cmd.Stderr = append(os.Environ(), holdHostVariable+"=1"), t.Output()
	if _, err := cmd.StdinPipe(); err != nil {
		t.Fatal(err)
	}
	stdout, err := cmd.StdoutPipe()
	if err != nil {
		t.Fatal(err)
	}
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	line, err := bufio.NewReader(stdout).ReadString('\n')
	if err != nil {
		t.Fatal(errors.Join(err, cmd.Wait()))
	}
	traces := findLabTraces(t, strings.Split(line, "\t"))
	if err := cmd.Process.Kill(); err != nil {
		t.Fatal(err)
	}
	_ = cmd.Wait() // It was killed.
	lab.Eventually(t, time.Minute, "the host to die", func() error {
		if _, err := os.Readlink(traces.initNamespace); err == nil {
			return errors.New("its init is running")
		}
		return nil
	})
	if _, err := lab.Prepare(t.Context(), lab.KubernetesVersion, t.Logf); err != nil {
		t.Fatal(err)
	}
	traces.wantGone(t)
}

// labTraces is what a running host has on the machine.
type labTraces struct {
	initNamespace string // A link that dangles once the host's init has ended.
	dirs          []string
}

// findLabTraces takes the arguments of a host's Command, which start with the
// shim in the set's directory, "enter", and the PID of the host's init.
func findLabTraces(t *testing.T, args []string) labTraces {
	t.Helper()
	set := filepath.Dir(filepath.Dir(args[0]))
	traces := labTraces{initNamespace: "/proc/" + args[2] + "/ns/net", dirs: []string{set}}
	if _, err := os.Readlink(traces.initNamespace); err != nil {
		t.Fatal(err)
	}
	// Cgroups come and go during the walk, so its errors mean nothing.
	_ = filepath.WalkDir("/sys/fs/cgroup", func(path string, _ fs.DirEntry, _ error) error {
		if strings.Contains(filepath.Base(path), filepath.Base(set)) {
			traces.dirs = append(traces.dirs, path)
		}
		return nil
	})
	if len(traces.dirs) == 1 {
		t.Fatal("the host has no cgroup")
	}
	if mounts, err := os.ReadFile("/proc/self/mountinfo"); err != nil || strings.Contains(string(mounts), set) {
		t.Errorf("the machine sees the host's mounts (error: %v):\n%s", err, mounts)
	}
	return traces
}

func (traces labTraces) wantGone(t *testing.T) {
	t.Helper()
	for _, path := range append(traces.dirs, traces.initNamespace) {
		if _, err := os.Stat(path); err == nil {
			t.Errorf("%s was left behind", path)
		}
	}
}
