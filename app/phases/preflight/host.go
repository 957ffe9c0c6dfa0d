package preflight

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/phases/health"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/release"
)

// The minimum resources of a control plane.
const (
	minCPUs      = 2
	minMemoryMiB = 1700
)

// cgroupV2Controllers exists only under cgroup v2.
const cgroupV2Controllers = "/sys/fs/cgroup/cgroup.controllers"

// maxKubeletLag is how many minors a kubelet may be behind the API server.
const maxKubeletLag = 3

// Root checks that the user is root.
func Root(h *host.Host) Check {
	return Check{Name: "IsPrivilegedUser", Run: func(context.Context) error {
		if !h.Machine.Privileged() {
			return errors.New("this needs root, as with sudo; --dry-run does not")
		}
		return nil
	}}
}

// KubeletUnit checks that the kubelet's unit can be started.
func KubeletUnit(h *host.Host) Check {
	return Check{Name: "Service-Kubelet", Run: func(ctx context.Context) error {
		unit, err := h.Services.Status(ctx, kubelet.Unit)
		if err != nil {
			return Warning(err)
		}
		if failure := health.UnitFailure(unit); failure != nil {
			return failure
		}
		if kubelet.NeedsDropIn(unit) && h.Exists(kubeinit.KubeletKubeconfig) {
			return Warning(errors.New("the kubelet's unit has no drop-in, so it would start with no configuration; `kubeinit apply` provides one"))
		}
		if !unit.Enabled && !kubelet.NeedsDropIn(unit) {
			return Warning(errors.New("the kubelet will not start at boot; run `systemctl enable kubelet`"))
		}
		return nil
	}}
}

// Host returns the checks of the machine for any node. settings is the kubelet's configuration on this node.
func Host(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, settings kubeinit.Document) []Check {
	checks := []Check{
		{Name: "SystemVerification", Run: func(ctx context.Context) error { return checkCgroups(ctx, h, cfg, settings) }},
		{Name: "Swap", Run: func(context.Context) error { return checkSwap(h, cfg, settings) }},
		{Name: "KubeletVersion", Run: func(ctx context.Context) error { return checkKubeletVersion(ctx, h, cfg) }},
	}
	checks = append(checks, bridgeFiltering(h))
	binaries := []string{"mount"}
	if cfg.Release().NeedsConntrackProgram() {
		binaries = append(binaries, "conntrack")
	}
	for _, binary := range binaries {
		checks = append(checks, Check{Name: "FileExisting-" + binary, Run: func(context.Context) error {
			if !h.Machine.HasProgram(binary) {
				return fmt.Errorf("the binary %s is not on PATH; install it", binary)
			}
			return nil
		}})
	}
	subnets, _ := kubeinit.ParseSubnets(cfg.Cluster.Networking.ServiceSubnet)
	for _, subnet := range subnets {
		checks = append(checks, forwarding(h, subnet))
	}
	if cfg.IsControlPlane() {
		checks = append(checks,
			Check{Name: "NumCPU", Run: func(context.Context) error { return atLeast(h.Machine.CPUs(), minCPUs, "CPUs") }},
			Check{Name: "Mem", Run: func(context.Context) error { return checkMemory(h) }},
			Check{Name: "Firewalld", Run: func(ctx context.Context) error { return checkFirewalld(ctx, h, cfg) }})
	}
	return checks
}

func atLeast(have, want int, unit string) error {
	if have < want {
		return fmt.Errorf("the number of available %s %d is less than the required %d for a control plane", unit, have, want)
	}
	return nil
}

func checkMemory(h *host.Host) error {
	data, _ := h.Read("/proc/meminfo")
	if fields := strings.Fields(string(data)); len(fields) > 1 && fields[0] == "MemTotal:" {
		kib, _ := strconv.Atoi(fields[1])
		return atLeast(kib/1024, minMemoryMiB, "MiB of memory")
	}
	return nil
}

// kubeletFlag returns a boolean setting of the kubelet, whose flag wins over its file.
func kubeletFlag(cfg *kubeinit.ClusterRuntimeConfig, settings kubeinit.Document, flag, field string, fallback bool) bool {
	if text, given := kubeinit.ArgValue(cfg.Node.KubeletExtraArgs, flag); given {
		value, _ := strconv.ParseBool(text)
		return value
	}
	return settings.Flag(field, fallback)
}

// checkSwap only warns: a drop-in of the kubelet's unit may allow swap, and if none does, the kubelet's own refusal is reported.
func checkSwap(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, settings kubeinit.Document) error {
	data, _ := h.Read("/proc/swaps")
	if strings.Contains(strings.TrimSpace(string(data)), "\n") && kubeletFlag(cfg, settings, "fail-swap-on", "failSwapOn", true) {
		return Warning(errors.New("swap is on, and the kubelet refuses to start with it; run `kubeinit node prepare` or `swapoff -a`, or set failSwapOn: false in the KubeletConfiguration"))
	}
	return nil
}

func checkCgroups(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, settings kubeinit.Document) error {
	if runtime.GOOS != "linux" {
		return fmt.Errorf("a node runs Linux, not %s", runtime.GOOS)
	}
	// A kubelet may be older than its cluster.
	version, _ := h.Machine.KubeletVersion(ctx)
	installed, err := release.Parse(version)
	if err != nil {
		installed = cfg.Release()
	}
	unified, _ := h.Read(cgroupV2Controllers)
	enabled := strings.Fields(string(unified))
	if unified == nil {
		table, _ := h.Read("/proc/cgroups")
		for line := range strings.Lines(string(table)) {
			if fields := strings.Fields(line); len(fields) == 4 && fields[3] == "1" {
				enabled = append(enabled, fields[0])
			}
		}
	}
	missing := slices.DeleteFunc([]string{"cpu", "cpuset", "memory", "pids"}, func(name string) bool { return slices.Contains(enabled, name) })
	switch {
	case len(missing) > 0:
		return fmt.Errorf("the kubelet needs the cgroup controllers %s; enable them on the kernel's command line, as with cgroup_enable=memory", strings.Join(missing, ", "))
	case unified != nil:
		return nil
	case refusesCgroupV1(cfg, settings, installed):
		return errors.New("this host has cgroup v1, which this kubelet refuses; boot with cgroup v2, or set failCgroupV1: false in the KubeletConfiguration")
	}
	return Warning(errors.New("this host has cgroup v1, which Kubernetes is phasing out in favour of v2"))
}

func refusesCgroupV1(cfg *kubeinit.ClusterRuntimeConfig, settings kubeinit.Document, kubelet release.Kubernetes) bool {
	return kubeletFlag(cfg, settings, "fail-cgroupv1", "failCgroupV1", kubelet.KubeletRefusesCgroupV1())
}

// UpgradedKubelet checks that the kubelet of the release in cfg will start on this host, once it is installed.
func UpgradedKubelet(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, settings kubeinit.Document) Check {
	return Check{Name: "SystemVerification", Run: func(context.Context) error {
		if h.Exists(cgroupV2Controllers) || !refusesCgroupV1(cfg, settings, cfg.Release()) {
			return nil
		}
		return fmt.Errorf("this host has cgroup v1, on which the kubelet of %s refuses to start; "+
			"boot with cgroup v2, or first set failCgroupV1: false in the KubeletConfiguration with `kubeinit apply`", cfg.Release())
	}}
}

func checkKubeletVersion(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) error {
	text, err := h.Machine.KubeletVersion(ctx)
	if err != nil {
		return fmt.Errorf("the kubelet cannot be run; `kubeinit node prepare` installs it: %w", err)
	}
	return KubeletSkew(text, cfg.Release())
}

// KubeletSkew says why a kubelet of this version must not talk to that control plane, or returns nil.
func KubeletSkew(version string, cluster release.Kubernetes) error {
	installed, err := release.Parse(version)
	switch {
	case err != nil:
		return err
	case installed.Minor() > cluster.Minor():
		return fmt.Errorf("the kubelet, %s, is newer than the control plane, %s, and must not be", installed, cluster)
	case installed.Minor() < cluster.Minor()-maxKubeletLag:
		return fmt.Errorf("the kubelet, %s, is more than %d minors behind the control plane, %s", installed, maxKubeletLag, cluster)
	}
	return nil
}

func forwarding(h *host.Host, services netip.Prefix) Check {
	path, setting, prepare := "/proc/sys/net/ipv4/ip_forward", "net.ipv4.ip_forward", "kubeinit node prepare"
	if services.Addr().Is6() {
		path, setting, prepare = "/proc/sys/net/ipv6/conf/default/forwarding", "net.ipv6.conf.all.forwarding", prepare+" --service-cidr "+services.String()
	}
	return Check{Name: pathName("FileContent", path), Run: func(context.Context) error {
		if data, _ := h.Read(path); strings.TrimSpace(string(data)) != "1" {
			return fmt.Errorf("this host does not forward packets, which pods need; run `%s`, or run `sysctl -w %s=1` and keep that in /etc/sysctl.d", prepare, setting)
		}
		return nil
	}}
}

// bridgeFiltering only warns, since pod networks without a bridge do not need it.
func bridgeFiltering(h *host.Host) Check {
	const path = "/proc/sys/net/bridge/bridge-nf-call-iptables"
	return Check{Name: pathName("FileContent", path), Run: func(context.Context) error {
		switch data, _ := h.Read(path); strings.TrimSpace(string(data)) {
		case "1":
			return nil
		case "":
			return Warning(errors.New("the kernel module br_netfilter is not loaded, and Flannel and other pod networks with a bridge need it; " +
				"run `kubeinit node prepare`, or run `modprobe br_netfilter`, and list it in /etc/modules-load.d"))
		}
		return Warning(errors.New("bridged traffic bypasses iptables, which breaks Services under Flannel and other pod networks with a bridge; " +
			"run `sysctl -w net.bridge.bridge-nf-call-iptables=1`, and keep that in /etc/sysctl.d"))
	}}
}

func checkFirewalld(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) error {
	if unit, err := h.Services.Status(ctx, "firewalld"); err == nil && unit.Running {
		return Warning(fmt.Errorf("firewalld is running; open ports %d and %d", cfg.LocalAPIEndpoint.BindPort, kubeinit.KubeletPort))
	}
	return nil
}
