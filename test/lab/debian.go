//go:build linux

package lab

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
)

const debianRelease = "bookworm"

var debianPackages = []string{
	"busybox-static", "ca-certificates", "conntrack", "containerd", "containernetworking-plugins", "curl",
	"dbus", "ethtool", "haproxy", "iproute2", "iptables", "kmod", "nftables", "openssh-client", "openssh-server", "openssl",
	"procps", "rpm", "runc", "socat", "sudo", "systemd",
}

// debianLeftovers are removed from the root. The first holds the links by which packages enabled
// their services; hostLinks enables the wanted services again.
var debianLeftovers = []string{
	"etc/systemd/system", "etc/apt/sources.list", "etc/resolv.conf", "var/cache/apt", "var/lib/apt",
	"usr/share/doc", "usr/share/locale", "usr/share/man",
}

// buildDebian makes the bottom layer of every host's root.
func (c *Cache) buildDebian(ctx context.Context) (string, error) {
	return c.bootstrap(ctx, "debian", debianPackages)
}

// bootstrap builds, as a cache step, a Debian root with the packages.
func (c *Cache) bootstrap(ctx context.Context, name string, packages []string) (string, error) {
	inputs := slices.Concat([]string{debianRelease}, packages, debianLeftovers)
	return c.step(ctx, name, inputs, func(dir string) error {
		if _, err := exec.LookPath("debootstrap"); err != nil {
			return errors.New("install the packages debootstrap and debian-archive-keyring")
		}
		cmd := tool(ctx, "debootstrap", "--variant=minbase", "--force-check-gpg",
			"--include="+strings.Join(packages, ","), debianRelease, dir, debianMirror(ctx))
		// With its own namespaces, debootstrap leaves no mount or child process behind.
		cmd.SysProcAttr.Unshareflags, cmd.SysProcAttr.Cloneflags = syscall.CLONE_NEWNS, syscall.CLONE_NEWPID
		if _, err := runTool(cmd); err != nil {
			return err
		}
		for _, path := range debianLeftovers {
			if err := os.RemoveAll(filepath.Join(dir, path)); err != nil {
				return err
			}
		}
		return nil
	})
}

// debianMirror returns the machine's own Debian mirror, if it has one.
func debianMirror(ctx context.Context) string {
	if out, err := runTool(tool(ctx, "apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian", "Component: main")); err == nil {
		for uri := range strings.FieldsSeq(out) {
			if strings.HasPrefix(uri, "http://") || strings.HasPrefix(uri, "https://") {
				return uri
			}
		}
	}
	return "http://deb.debian.org/debian"
}

// debianTool returns a command that runs a binary of the Debian root, so that
// the machine need not have it. The path must be absolute.
func (c *Cache) debianTool(ctx context.Context, path string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, path, args...)
	cmd.Dir, cmd.Env = "/", []string{"PATH=" + searchPath}
	cmd.SysProcAttr = &syscall.SysProcAttr{Chroot: c.debian}
	return cmd
}
