//go:build linux

package lab

import (
	"context"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// guestCache is the lab's cache inside a guest.
const guestCache = "/var/cache/kubeinit"

// guestShell runs each line that arrives on the serial port as a base64 script, and follows its output with guestExit and the exit code.
const guestShell = `exec <>/dev/virtio-ports/lab >&0
export HOME=/root KUBECONFIG=/etc/kubernetes/admin.conf KUBEINIT_LAB_CACHE=` + guestCache + ` KUBEINIT_LAB_BINARY=/usr/local/bin/kubeinit
echo ` + guestBooted + `
while read -r script; do
	bash -ec "$(base64 -d <<<"$script")" </dev/null 2>&1 | cat
	printf '\n%s %d\n' ` + guestExit + ` "${PIPESTATUS[0]}"
done
`

// guestFiles prepare a node as the Kubernetes documentation says, and start guestShell.
var guestFiles = map[string]string{
	"etc/containerd/config.toml":      "version = 3\n[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.runc.options]\nSystemdCgroup = true\n",
	"etc/hostname":                    "n1\n",
	"etc/hosts":                       "127.0.0.1 localhost\n" + ipv4.host(1) + " n1\n",
	"etc/resolv.conf":                 "nameserver " + ipv4.hub + "\n",
	"etc/sysctl.d/k8s.conf":           "net.ipv4.ip_forward = 1\n",
	"etc/modules-load.d/k8s.conf":     "overlay\nbr_netfilter\n",
	"etc/systemd/network/lab.network": "[Match]\nDriver=virtio_net\n[Network]\nAddress=" + ipv4.host(1) + "/24\nGateway=" + ipv4.hub + "\n",
	"usr/local/lib/lab-shell":         guestShell,
	"usr/lib/systemd/system/lab-shell.service": `[Unit]
After=containerd.service dev-virtio\x2dports-lab.device
Wants=dev-virtio\x2dports-lab.device
[Service]
ExecStart=/bin/bash /usr/local/lib/lab-shell
`,
}

// buildGuestRoot makes a Debian root that has a kernel.
func (c *Cache) buildGuestRoot(ctx context.Context) (string, error) {
	return c.bootstrap(ctx, "debian-guest", append(slices.Clone(debianPackages), "linux-image-cloud-amd64"))
}

// createGuestDisk writes a file system with a node on it, and with all that `lab demo` needs.
func (c *Cache) createGuestDisk(ctx context.Context, root, disk string) (err error) {
	runtime, err := c.buildTool(ctx, "containerd", containerd2)
	if err != nil {
		return err
	}
	tree := disk + ".tree"
	defer func() { err = errors.Join(err, os.RemoveAll(tree)) }()
	if err := os.MkdirAll(tree+guestCache+"/steps", 0o755); err != nil {
		return err
	}
	// Hard links take no time, and no room on either disk.
	copies := [][2]string{{root + "/.", tree}, {c.kubernetes + "/.", tree}, {runtime + "/.", tree}}
	for step := range c.steps.Range {
		if step != root {
			copies = append(copies, [2]string{step.(string), tree + guestCache + "/steps"})
		}
	}
	for _, pair := range copies {
		if _, err := runTool(tool(ctx, "cp", "--archive", "--link", "--remove-destination", pair[0], pair[1])); err != nil {
			return err
		}
	}
	if err := errors.Join(cloneStore(c.store, tree+"/var/lib"), c.addGuestFiles(tree), c.addLab(ctx, tree)); err != nil {
		return err
	}
	_, err = runTool(tool(ctx, "mke2fs", "-q", "-t", "ext4", "-d", tree, disk, "16G"))
	return err
}

func (c *Cache) addGuestFiles(tree string) error {
	files, err := c.embeddedFiles()
	if err != nil {
		return err
	}
	maps.Copy(files, guestFiles)
	if files["etc/cni/net.d/10-lab.conflist"], err = podNetwork([]family{ipv4}, 1); err != nil {
		return err
	}
	for path, content := range files {
		// Remove any existing file first: it is a hard link into the cache, and must not be overwritten.
		if err := os.RemoveAll(filepath.Join(tree, path)); err != nil {
			return err
		}
		if err := createFile(filepath.Join(tree, path), strings.NewReader(content), 0o644); err != nil {
			return err
		}
	}
	links := map[string]string{"opt/cni/bin": "/usr/lib/cni"}
	for _, unit := range []string{"containerd", "kubelet", "lab-shell", "systemd-networkd"} {
		links["etc/systemd/system/multi-user.target.wants/"+unit+".service"] = "/lib/systemd/system/" + unit + ".service"
	}
	for path, target := range links {
		path = filepath.Join(tree, path)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.Symlink(target, path)); err != nil {
			return err
		}
	}
	return nil
}

// addLab adds kubeinit, the lab command, and the sources that the lab hashes to find its cached steps.
func (c *Cache) addLab(ctx context.Context, tree string) error {
	source, err := sourceDir()
	if err != nil {
		return err
	}
	for _, dir := range []string{"hack", "test/lab"} {
		if err := os.CopyFS(filepath.Join(tree, source, dir), os.DirFS(filepath.Join(source, dir))); err != nil {
			return err
		}
	}
	return errors.Join(
		copyFile(filepath.Join(source, "go.mod"), filepath.Join(tree, source, "go.mod"), 0o644),
		copyFile(c.kubeinit, tree+"/usr/local/bin/kubeinit", 0o755),
		BuildProgram(ctx, "./hack/lab", tree+"/usr/local/bin/lab"))
}
