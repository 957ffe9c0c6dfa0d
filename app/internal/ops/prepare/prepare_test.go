package prepare

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"path"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	"github.com/kubeinit/kubeinit/app/internal/cluster"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// publish returns a file of the mirror. Each binary's content is its version.
func publish(address string) []byte {
	version, name := []byte(printedVersion.FindString(address)), path.Base(address)
	if !strings.HasSuffix(name, "gz") {
		return version
	}
	var out bytes.Buffer
	compressed := gzip.NewWriter(&out)
	archive := tar.NewWriter(compressed)
	for _, binary := range map[string][]string{"con": {"bin/containerd", "bin/ctr"}, "cni": {"bridge", "vlan"}, "cri": {"crictl"}}[name[:3]] {
		_ = archive.WriteHeader(&tar.Header{Name: binary, Mode: 0o755, Size: int64(len(version))})
		_, _ = archive.Write(version)
	}
	_ = errors.Join(archive.Close(), compressed.Close())
	return out.Bytes()
}

// bareHost has systemd and swap, and nothing else.
type bareHost struct {
	*fake.Host
	request Request
	// answers maps the start of a command line to the command's output.
	answers  map[string]string
	commands []string
	warnings string
}

const fstab = "//nas/share /mnt cifs password=hidden 0 0\r\n# /old none swap sw 0 0\nUUID=1\tnone\tswap\tsw 0 0"

func newBareHost(t *testing.T) *bareHost {
	mirror := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if file, _, isChecksum := strings.Cut(r.URL.Path, ".sha256"); isChecksum {
			_, _ = fmt.Fprintf(w, "%x", sha256.Sum256(publish(file)))
		} else {
			_, _ = w.Write(publish(file))
		}
	}))
	t.Cleanup(mirror.Close)
	h := &bareHost{Host: fake.NewHost(), answers: map[string]string{"getconf": "glibc 2.36\n"}, request: Request{Goal: Goal{
		KubernetesVersion: "v1.34.3", SandboxImage: "registry.test/pause:3", Settings: configv1.Prepare{KubernetesMirror: mirror.URL, GitHubMirror: mirror.URL},
	}}}
	h.Systemd.Set("kubelet", host.Unit{Missing: true})
	expect.NoError(t, h.Disk.RemoveAll("/proc/sys/net"))
	h.Disk.Put("/proc/swaps", "Filename\n/dev/sda2\n")
	h.Disk.Put("/etc/fstab", fstab)
	h.Disk.Put("/usr/bin/dpkg-query", "")
	h.Run, h.Ask = h.run, func(_ context.Context, program string, args ...string) (string, error) {
		for start, answer := range h.answers {
			if strings.HasPrefix(program+" "+strings.Join(args, " "), start) {
				return answer, nil
			}
		}
		content, err := h.Disk.ReadFile(program)
		return string(content), err
	}
	return h
}

func (h *bareHost) run(_ context.Context, program string, args ...string) error {
	h.commands = append(h.commands, path.Base(program)+" "+args[0])
	switch path.Base(program) + " " + path.Ext(args[0]) {
	case "modprobe ":
		h.Disk.Put(map[string]string{"overlay": "/proc/filesystems", "br_netfilter": "/proc/sys/net/bridge/other"}[args[0]], "nodev overlay")
	case "swapoff ":
		h.Disk.Put("/proc/swaps", "Filename\n")
	case "systemd-sysctl .conf":
		for line := range strings.Lines(strings.TrimPrefix(h.Disk.Text(args[0]), ownMark)) {
			h.Disk.Put("/proc/sys/"+strings.ReplaceAll(strings.Fields(line)[0], ".", "/"), "1\n")
		}
	}
	return nil
}

func (h *bareHost) try(t *testing.T) (*cluster.Preparation, error) {
	ctx, events := fake.Record(t.Context())
	done, err := Run(ctx, &node.System{Host: h.Host.Host, LockPath: filepath.Join(t.TempDir(), "lock")}, h.request, nil)
	h.warnings = events.Text(event.Warned)
	return done, err
}

// prepare returns the changes, as text.
func (h *bareHost) prepare(t *testing.T) string {
	t.Helper()
	done, err := h.try(t)
	expect.NoError(t, err)
	return strings.Trim(fmt.Sprint(done.Changes), "[]")
}

// installed returns the content of each file on the disk, by path.
func (h *bareHost) installed() map[string]string {
	files := map[string]string{}
	for name := range h.Disk.Snapshot() {
		if mode, _ := h.Disk.Mode(name); !mode.IsDir() {
			files[name] = h.Disk.Text(name)
		}
	}
	return files
}

func TestABareHostIsPrepared(t *testing.T) {
	h := newBareHost(t)
	before := h.installed()
	h.request.DryRun = true
	planned := h.prepare(t)
	expect.Equal(t, h.installed(), before)
	expect.Equal(t, h.commands, nil)
	expect.Contains(t, h.warnings, "apt-get install iptables")
	expect.Lacks(t, planned, "hidden")
	h.request.DryRun = false
	expect.Equal(t, h.prepare(t), planned)
	expect.Equal(t, h.commands, []string{
		"modprobe overlay", "modprobe br_netfilter", "systemd-sysctl /etc/sysctl.d/99-zz-kubeinit.conf", "systemctl mask", "swapoff --all", "systemctl daemon-reload",
	})
	expect.Equal(t, h.Disk.Text("/etc/fstab"), strings.Replace(fstab, "UUID", "# Turned off by kubeinit: UUID", 1))
	expect.Equal(t, h.Disk.Text("/usr/local/bin/kubelet")+" "+h.Disk.Text("/usr/local/sbin/runc")+" "+h.Disk.Text("/opt/cni/bin/vlan"), "1.34.3 1.4.3 1.9.1")
	expect.Contains(t, h.Disk.Text(containerdConfig), "version = 3", `sandbox = "registry.test/pause:3"`, "SystemdCgroup = true")
	expect.Equal(t, h.prepare(t), "")
}

func TestAFailureAtAnyWriteIsFinishedByTheNextRun(t *testing.T) {
	whole := newBareHost(t)
	whole.prepare(t)
	for failing := 0; ; failing++ {
		h := newBareHost(t)
		var writes atomic.Int64
		h.Disk.Fail = func(op fake.Op, _ string) error {
			if op != fake.Read && writes.Add(1) > int64(failing) {
				return fs.ErrInvalid
			}
			return nil
		}
		if _, err := h.try(t); err == nil {
			expect.Equal(t, failing > 20, true)
			return
		}
		h.Disk.Fail = nil
		h.prepare(t)
		expect.Equal(t, h.installed(), whole.installed())
		unit, _ := h.Systemd.Status(t.Context(), containerdUnit)
		expect.Equal(t, unit.Running && unit.Enabled, true)
	}
}

func TestWhatOthersOwnIsLeftAlone(t *testing.T) {
	h := newBareHost(t)
	h.request.KeepSwap = true
	h.Disk.Put("/usr/bin/kubelet", "1.33.1")
	h.Disk.Put("/usr/bin/containerd", "1.7.1")
	h.Systemd.Set("kubelet", host.Unit{Command: "/usr/bin/kubelet"})
	h.answers["rpm --query --queryformat=%{NAME} --file /usr/bin/kubelet"], h.answers["dpkg-query --search /usr/bin/containerd"] = "kubelet", "containerd.io: /usr/bin/containerd"
	h.CRI.Driver = "cgroupfs"
	h.Systemd.Set("firewalld", host.Unit{Running: true})
	h.request.OnlyOwn = true
	expect.Equal(t, h.prepare(t), "")
	h.request.OnlyOwn = false
	expect.Lacks(t, h.prepare(t), "kubelet", "containerd", "runc", "fstab")
	expect.Contains(t, h.warnings, "`dnf install kubelet-1.34.3`", "the package containerd.io", "SystemdCgroup = true", "firewall-cmd")
}

func TestTheRuntimeFollowsTheSettings(t *testing.T) {
	h := newBareHost(t)
	h.answers["getconf"], h.request.AllMirrors = "glibc 2.34", true
	h.request.Settings.Versions.Containerd = "1.7.28"
	h.request.Settings.RegistryMirrors = map[string][]string{"docker.io": {"https://one.test/v2/hub", "http://two.test/"}}
	h.Disk.Put(mirrorPath("quay.io"), "the user's own")
	expect.Contains(t, h.prepare(t), "containerd-static-1.7.28-")
	expect.Contains(t, h.Disk.Text(containerdConfig), "version = 2", "sandbox_image")
	expect.Equal(t, h.Disk.Text(mirrorPath("docker.io")), ownMark+`
[host."https://one.test/v2/hub"]
capabilities = ["pull", "resolve"]
override_path = true

[host."http://two.test"]
capabilities = ["pull", "resolve"]
`)
	h.request.Settings.Versions.Containerd, h.request.Settings.RegistryMirrors = "", nil
	expect.Lacks(t, h.prepare(t), "install", "restart")
	expect.Equal(t, h.Exists(mirrorsDir+"/docker.io"), false)
	expect.Equal(t, h.Disk.Text(mirrorPath("quay.io")), "the user's own")
	h.request.Settings.Versions.Containerd = "2.3.4"
	expect.Contains(t, h.prepare(t), "in place of 1.7.28", "restart containerd")
	expect.Contains(t, h.Disk.Text(containerdConfig), "version = 3")
}

func TestARunningNodesRestartsArePostponed(t *testing.T) {
	h := newBareHost(t)
	h.prepare(t)
	h.Disk.Put("/client.pem", "")
	h.Disk.Put(kubeinit.KubeletKubeconfig, `apiVersion: v1
kind: Config
current-context: a
contexts: [{name: a, context: {cluster: a, user: a}}]
clusters: [{name: a, cluster: {server: "https://a"}}]
users: [{name: a, user: {client-certificate: /client.pem}}]`)
	h.request.KubernetesVersion, h.request.SandboxImage, h.request.Postpone, h.request.OnlyOwn = "v1.35.0", "registry.test/pause:4", true, true
	expect.Contains(t, h.prepare(t), "v1.35.0/bin/linux/", "install kubectl 1.35.0")
	again, err := h.try(t)
	expect.NoError(t, err)
	expect.Equal(t, again.Changed, false)
	expect.Equal(t, again.Postponed, []string{"restart containerd with its new configuration", "install kubelet 1.35.0 in /usr/local/bin, in place of 1.34.3"})
	expect.Equal(t, h.Disk.Text("/usr/local/bin/kubelet"), "1.34.3")

	// A kubelet binary that has been lost is reinstalled without asking the cluster.
	expect.NoError(t, h.Disk.RemoveAll("/usr/local/bin/kubelet"))
	h.request.Postpone = false
	expect.Contains(t, h.prepare(t), "install kubelet 1.35.0", "restart kubelet")
}

func TestARuntimeIsFinishedBesideAnothersKubelet(t *testing.T) {
	h := newBareHost(t)
	h.request.OnlyOwn = true
	h.Disk.Put("/usr/local/bin/kubelet", "1.33.1")
	h.Systemd.Set("kubelet", host.Unit{Command: "/usr/local/bin/kubelet"})
	h.Systemd.Fail = fake.FailOn(fake.Write, containerdUnit, fs.ErrInvalid)
	_, err := h.try(t)
	expect.Error(t, err, "start containerd")
	h.Systemd.Fail = nil
	expect.Contains(t, h.prepare(t), "start containerd")
	expect.Equal(t, h.Disk.Text("/usr/local/bin/kubelet"), "1.33.1")
}
