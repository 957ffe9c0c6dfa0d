//go:build linux

package lab

import (
	"bufio"
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"
)

// The lines by which guestShell says that it has started, and that a script has ended.
const guestBooted, guestExit = "lab-shell-started", "lab-shell-exit"

// guestTimeout bounds a boot or a script. Emulation is about ten times slower than the machine.
const guestTimeout = 40 * time.Minute

// Guest is an emulated machine with Debian's kernel, cgroup v2 and containerd 2, and no way out to a network.
// It is a host named n1 with the lab's first address. It also has the command `lab`, with a cache for its version.
type Guest struct {
	root, dir string
	slowed    bool

	// These belong to the present run of qemu.
	kill  func()
	input io.Writer
	lines <-chan string
}

// NewGuest boots a guest that has one of the [Versions]. It is removed when the test has passed.
func NewGuest(t testing.TB, version string) *Guest {
	t.Helper()
	return newGuest(t, preparedAt(t, version), false)
}

// NewSlowedGuest is NewGuest with a clock that runs at a quarter of the real speed, so that its processes see a machine four times as fast. At the
// real speed, the probes and housekeeping of two nodes use all the emulated CPU, and every timeout expires.
func NewSlowedGuest(t testing.TB, version string) *Guest {
	t.Helper()
	return newGuest(t, preparedAt(t, version), true)
}

func newGuest(t testing.TB, cache *Cache, slowed bool) *Guest {
	t.Helper()
	if runtime.GOARCH != "amd64" {
		t.Skip("the guest is an amd64 machine, and runs this machine's binaries")
	}
	root, err := cache.buildGuestRoot(t.Context())
	must(t, err)
	// Only one test process runs at a time, so an existing directory was left by a failed test.
	g := &Guest{root: root, dir: filepath.Join(cache.dir, "guest"), slowed: slowed, kill: func() {}}
	must(t, os.RemoveAll(g.dir))
	must(t, os.Mkdir(g.dir, 0o755))
	t.Cleanup(func() {
		g.PowerOff()
		if console, err := os.ReadFile(filepath.Join(g.dir, "console.log")); err == nil && t.Failed() {
			t.Logf("the guest's console ends:\n%s\nAll of it, and the disk, are in %s", tail(string(console), 30), g.dir)
			return
		}
		must(t, os.RemoveAll(g.dir))
	})
	must(t, cache.createGuestDisk(t.Context(), root, filepath.Join(g.dir, "disk")))
	g.PowerOn(t)
	return g
}

// PowerOn boots the guest from its disk.
func (g *Guest) PowerOn(t testing.TB) {
	t.Helper()
	ctx, cancel := context.WithCancel(context.Background())
	qemu := tool(ctx, "qemu-system-x86_64", "-nodefaults", "-display", "none", "-accel", "tcg,tb-size=1024", "-cpu", "qemu64,+aes,+pclmulqdq,+ssse3,+sse4.1,+sse4.2,+popcnt", "-smp", "2", "-m", "6G",
		"-kernel", g.root+"/vmlinuz", "-initrd", g.root+"/initrd.img",
		// Linux distrusts the TSC of this processor, and would read an emulated HPET whenever a program asks for the time.
		"-append", "root=/dev/vda rw init=/lib/systemd/systemd console=ttyS0 quiet mitigations=off tsc=reliable no_timer_check systemd.journald.forward_to_console",
		// cache=unsafe loses nothing: what the guest has flushed is in the machine's page cache, which outlives qemu.
		"-drive", "file=disk,format=raw,if=virtio,cache=unsafe", "-device", "virtio-rng",
		"-nic", "user,model=virtio-net-pci,restrict=on,net=192.0.2.0/24,host="+ipv4.hub,
		"-chardev", "file,id=console,path=console.log,append=on", "-serial", "chardev:console",
		"-chardev", "stdio,id=shell", "-device", "virtio-serial", "-device", "virtserialport,chardev=shell,name=lab")
	qemu.Dir, qemu.Stderr = g.dir, os.Stderr
	if g.slowed {
		// Preload the library, because the faketime command would run qemu as a child that survives when faketime is killed.
		qemu.Env = append(os.Environ(), "LD_PRELOAD=/usr/$LIB/faketime/libfaketimeMT.so.1", "FAKETIME=+0 x0.25")
	}
	g.kill = cancel
	input, err := qemu.StdinPipe()
	must(t, err)
	output, err := qemu.StdoutPipe()
	must(t, err)
	must(t, startTied(qemu))
	lines := make(chan string)
	go func() {
		defer close(lines)
		for scanner := bufio.NewScanner(output); scanner.Scan(); {
			lines <- scanner.Text()
		}
		_ = qemu.Wait() // It only ever ends by being killed.
	}()
	g.input, g.lines = input, lines
	g.kill = func() {
		cancel()
		for range lines { //nolint:revive // The channel closes once qemu has gone.
		}
	}
	g.readUntil(t, guestBooted)
}

// PowerOff cuts the power. What the guest's kernel has not written to its disk is lost.
func (g *Guest) PowerOff() { g.kill() }

// Reboot has systemd reboot the guest, and returns when it is up again.
func (g *Guest) Reboot(t testing.TB) {
	t.Helper()
	g.send(t, "systemctl reboot")
	g.readUntil(t, guestBooted)
}

// Sh runs a bash script that must succeed, and returns what it printed on both streams.
func (g *Guest) Sh(t testing.TB, script string) string {
	t.Helper()
	g.send(t, script)
	printed, last := g.readUntil(t, guestExit)
	if last != guestExit+" 0" {
		t.Fatalf("%s: exit code%s\n%s", script, strings.TrimPrefix(last, guestExit), printed)
	}
	return strings.TrimSuffix(printed, "\n")
}

// PowerOffAt runs a bash script, and cuts the power as soon as it has printed a text.
func (g *Guest) PowerOffAt(t testing.TB, text, script string) {
	t.Helper()
	g.send(t, script)
	if printed, last := g.readUntil(t, text, guestExit); !strings.Contains(last, text) {
		t.Fatalf("%s has ended without printing %q:\n%s", script, text, printed)
	}
	g.PowerOff()
}

func (g *Guest) send(t testing.TB, script string) {
	t.Helper()
	_, err := fmt.Fprintln(g.input, base64.StdEncoding.EncodeToString([]byte(script)))
	must(t, err)
}

// readUntil returns the first line that holds one of the texts, and what came before it.
func (g *Guest) readUntil(t testing.TB, texts ...string) (before, last string) {
	t.Helper()
	for timeout := time.After(guestTimeout); ; {
		select {
		case line, running := <-g.lines:
			if !running {
				t.Fatalf("qemu has ended after:\n%s", before)
			}
			for _, text := range texts {
				if strings.Contains(line, text) {
					return before, line
				}
			}
			before += line + "\n"
		case <-timeout:
			t.Fatalf("the guest has not printed %q within %s:\n%s", texts, guestTimeout, before)
		}
	}
}
