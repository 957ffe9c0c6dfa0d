//go:build linux

package lab

import (
	"crypto/rand"
	"embed"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/kubeinit/kubeinit/test/lab/internal/wire"
)

//go:embed rootfs
var rootfs embed.FS

// maskedUnits would act on the machine's kernel, or have no use in a host.
var maskedUnits = []string{
	"systemd-sysctl.service", "systemd-modules-load.service", "systemd-binfmt.service", "modprobe@.service",
	"systemd-random-seed.service", "systemd-pstore.service", "systemd-remount-fs.service",
	"proc-sys-fs-binfmt_misc.automount", "sys-kernel-debug.mount", "sys-kernel-tracing.mount",
	"sys-kernel-config.mount", "sys-fs-fuse-connections.mount", "dev-hugepages.mount",
	"systemd-journald-audit.socket", "systemd-logind.service", "getty.target", "timers.target",
}

// containerd2Limits keep containerd 2 from reaching the machine's kernel; see the configuration in rootfs.
const containerd2Limits = `version = 3

[plugins."io.containerd.cri.v1.runtime"]
restrict_oom_score_adj = true
disable_apparmor = true
`

// containerd2Config keeps the other defaults. So the cgroup driver is cgroupfs, and the sandbox image is containerd2Sandbox.
const containerd2Config = containerd2Limits + `
# Without this, containerd 2.3 does not read the hosts.toml that points it at the lab's registry.
[plugins."io.containerd.cri.v1.images".registry]
config_path = "/etc/containerd/certs.d"
`

const containerd2Sandbox = "registry.k8s.io/pause:3.10.2"

func (m *Machine) disk() string { return filepath.Join(m.dir, "disk") }

// createDisk gives a new host its files. An existing disk is left as it is.
func (m *Machine) createDisk() error {
	if exists(m.disk()) {
		return nil
	}
	partial := m.disk() + ".partial"
	if err := os.RemoveAll(partial); err != nil {
		return err
	}
	for _, dir := range []string{
		"root", "work", "var/log/journal", "var/lib/kubelet", "upper/etc/kubernetes/manifests", "upper/etc/cni/net.d",
		"upper/etc/systemd/system/multi-user.target.wants", "upper/usr/lib/modules", "upper/usr/local/bin", "var/lib/haproxy", "upper/opt/cni",
	} {
		if err := os.MkdirAll(filepath.Join(partial, dir), 0o755); err != nil {
			return err
		}
	}
	files, err := m.hostFiles()
	if err != nil {
		return err
	}
	for path, content := range files {
		if err := createFile(filepath.Join(partial, "upper", path), strings.NewReader(content), 0o644); err != nil {
			return err
		}
	}
	for path, target := range hostLinks() {
		if err := os.Symlink(target, filepath.Join(partial, "upper", path)); err != nil {
			return err
		}
	}
	// The host that builds the store starts without one.
	if store := m.set.cache.store; store != "" {
		if err := cloneStore(store, filepath.Join(partial, "var/lib")); err != nil {
			return err
		}
	}
	return os.Rename(partial, m.disk())
}

func hostLinks() map[string]string {
	links := map[string]string{"usr/local/bin/kubeinit": wire.BinDir + "/kubeinit", "opt/cni/bin": "/usr/lib/cni"}
	for _, unit := range maskedUnits {
		links["etc/systemd/system/"+unit] = "/dev/null"
	}
	for _, unit := range []string{"containerd.service", "kubelet.service"} {
		links["etc/systemd/system/multi-user.target.wants/"+unit] = "/lib/systemd/system/" + unit
	}
	return links
}

// embeddedFiles returns the units and configuration files that every host has, by path.
func (c *Cache) embeddedFiles() (map[string]string, error) {
	embedded, err := readTree(rootfs)
	files := map[string]string{}
	for path, content := range embedded {
		files[strings.TrimPrefix(path, "rootfs/")] = strings.ReplaceAll(content, "@PAUSE_IMAGE@", c.pause)
	}
	return files, err
}

func (m *Machine) hostFiles() (map[string]string, error) {
	files, err := m.set.cache.embeddedFiles()
	if err != nil {
		return nil, err
	}
	if m.set.config.Containerd2 {
		files["etc/containerd/config.toml"] = containerd2Config
	}
	families := m.set.config.families()
	files["etc/hostname"] = m.Name + "\n"
	files["etc/machine-id"] = digest(rand.Text()) + digest(rand.Text()) + digest(rand.Text())[:8] + "\n"
	files["etc/resolv.conf"] = "nameserver " + families[0].hub + "\n"
	files["etc/hosts"] = "127.0.0.1 localhost\n::1 localhost\n"
	for n := 1; n <= maxHosts; n++ {
		for _, f := range families {
			files["etc/hosts"] += fmt.Sprintf("%s n%d\n", f.host(n), n)
		}
	}
	// Preflight checks read the kernel's configuration from /proc or from here.
	var uname unix.Utsname
	if err := unix.Uname(&uname); err != nil {
		return nil, err
	}
	kernelConfig := "/boot/config-" + unix.ByteSliceToString(uname.Release[:])
	if content, err := os.ReadFile(kernelConfig); err == nil {
		files[kernelConfig] = string(content)
	}
	if !m.set.config.NoPodNetwork {
		files["etc/cni/net.d/10-lab.conflist"], err = podNetwork(families, m.n)
	}
	return files, err
}

func podNetwork(families []family, n int) (string, error) {
	type object = map[string]any
	var ranges [][]object
	for _, f := range families {
		ranges = append(ranges, []object{{"subnet": f.pods(n)}})
	}
	content, err := json.Marshal(object{"cniVersion": "0.4.0", "name": "lab", "plugins": []object{{
		"type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true,
		// Under /run, so that leases do not outlive a power cut.
		"ipam": object{"type": "host-local", "ranges": ranges, "dataDir": "/run/cni-ipam"},
	}}})
	return string(content), err
}
