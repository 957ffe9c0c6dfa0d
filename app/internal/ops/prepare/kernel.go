package prepare

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/util/host"
)

func (r *run) text(path string) string {
	data, _ := r.host.Read(path)
	return strings.TrimSpace(string(data))
}

func (r *run) configureKernel(ctx context.Context) error {
	if err := r.write(ctx, ownFile("/etc/modules-load.d/kubeinit.conf", "overlay\nbr_netfilter\n")); err != nil {
		return err
	}
	// A module that is built in has no entry in /sys/module.
	loaded := map[string]bool{"overlay": slices.Contains(strings.Fields(r.text("/proc/filesystems")), "overlay"), "br_netfilter": r.host.Exists("/proc/sys/net/bridge")}
	for _, module := range []string{"overlay", "br_netfilter"} {
		if loaded[module] {
			continue
		}
		if err := r.command(ctx, "load the kernel module "+module, "modprobe", module); err != nil {
			return failure.WithFix(err, "Install kmod, and the modules of the running kernel. On RHEL 10, run `dnf install kernel-modules-extra-$(uname -r)`.")
		}
	}
	// The names sort after 99-sysctl.conf, in which hardened images turn forwarding off.
	err := r.setSysctls(ctx, "/etc/sysctl.d/99-zz-kubeinit.conf", "net.ipv4.ip_forward", "net.bridge.bridge-nf-call-iptables", "net.bridge.bridge-nf-call-ip6tables")
	// A host that forwards IPv6 ignores router advertisements, and may lose its default route. So only a cluster that needs it gets it.
	if err != nil || !r.IPv6 {
		return err
	}
	return r.setSysctls(ctx, "/etc/sysctl.d/99-zz-kubeinit-ipv6.conf", "net.ipv6.conf.all.forwarding")
}

// setSysctls sets the named sysctls to 1, now and at each boot.
func (r *run) setSysctls(ctx context.Context, path string, names ...string) error {
	if err := r.write(ctx, ownFile(path, strings.Join(names, " = 1\n")+" = 1\n")); err != nil {
		return err
	}
	off := func() []string {
		return slices.DeleteFunc(slices.Clone(names), func(name string) bool { return r.text("/proc/sys/"+strings.ReplaceAll(name, ".", "/")) == "1" })
	}
	if len(off()) == 0 || !isOwn(r.host, path) {
		return nil
	}
	return r.act(ctx, "turn on "+strings.Join(off(), ", "), func() error {
		// This is what applies the file at boot. A minimal host has no sysctl command.
		if err := r.host.Run(ctx, "/lib/systemd/systemd-sysctl", path); err != nil || len(off()) == 0 {
			return err
		}
		return fmt.Errorf("the kernel has not taken %s; in a container, /proc/sys may be read-only", strings.Join(off(), ", "))
	})
}

// disableSwap turns swap off, now and at each boot. It skips a running node, whose kubelet already works with the current setting.
func (r *run) disableSwap(ctx context.Context) error {
	if r.KeepSwap || r.isNode {
		return nil
	}
	const fstab = "/etc/fstab"
	table, err := r.host.Read(fstab)
	if err != nil {
		return err
	}
	edited, active := withoutSwap(string(table)), strings.Contains(r.text("/proc/swaps"), "\n")
	if edited == string(table) && !active {
		return nil
	}
	// zram, swap units and partitions that systemd finds by itself are all started through this target.
	if target, _ := r.host.Services.Status(ctx, "swap.target"); !target.Masked {
		if err := r.command(ctx, "mask swap.target", "systemctl", "mask", "swap.target"); err != nil {
			return err
		}
	}
	if edited != string(table) {
		// The file is marked Secret because its other lines may contain passwords.
		if err := r.host.EnsureFile(ctx, host.File{Path: fstab, Data: []byte(edited), Mode: 0o644, Secret: true, Summary: swapLines}); err != nil {
			return err
		}
	}
	if !active {
		return nil
	}
	return r.command(ctx, "turn swap off", "swapoff", "--all")
}

// isSwap reports whether a line of fstab(5) turns on swap.
func isSwap(line string) bool {
	fields := strings.Fields(line)
	return len(fields) > 2 && fields[2] == "swap" && !strings.HasPrefix(fields[0], "#")
}

func withoutSwap(fstab string) string {
	var edited strings.Builder
	for line := range strings.Lines(fstab) {
		if isSwap(line) {
			edited.WriteString("# Turned off by kubeinit: ")
		}
		edited.WriteString(line)
	}
	return edited.String()
}

func swapLines(fstab []byte) string {
	return strings.Join(slices.DeleteFunc(slices.Collect(strings.Lines(string(fstab))), func(line string) bool { return !isSwap(line) }), "")
}
