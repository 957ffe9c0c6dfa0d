package status

import (
	"cmp"
	"net"
	"net/netip"
	"runtime"
	"slices"
	"strings"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// readHost describes the machine. It leaves empty what the machine lacks, such as the product UUID of a board without DMI.
func readHost(h *host.Host) output.Host {
	text := func(paths ...string) string {
		for _, path := range paths {
			if data, _ := h.Read(path); data != nil {
				return strings.TrimSpace(string(data))
			}
		}
		return ""
	}
	described := output.Host{
		OS: parseOSRelease(text("/etc/os-release", "/usr/lib/os-release")), Architecture: runtime.GOARCH, Addresses: []string{},
		MachineID: text("/etc/machine-id"), ProductUUID: text("/sys/class/dmi/id/product_uuid"),
		Clock: output.Clock{Time: h.Machine.Now().UTC(), Synchronized: clockIsSynchronized()},
	}
	described.Hostname, _ = h.Machine.Hostname()
	described.OS.Kernel = text("/proc/sys/kernel/osrelease")
	if address, err := h.Machine.DefaultAddress(netip.Addr{}); err == nil {
		described.DefaultAddress, described.HardwareAddress = address.String(), hardwareAddress(address)
	}
	for _, address := range h.Machine.InterfaceAddresses() {
		if address.IsGlobalUnicast() {
			described.Addresses = append(described.Addresses, address.String())
		}
	}
	return described
}

func hardwareAddress(address netip.Addr) string {
	interfaces, _ := net.Interfaces()
	for _, each := range interfaces {
		prefixes, _ := each.Addrs()
		if slices.ContainsFunc(prefixes, func(prefix net.Addr) bool { return strings.HasPrefix(prefix.String(), address.String()+"/") }) {
			return each.HardwareAddr.String()
		}
	}
	return ""
}

// parseOSRelease reads the shell-style assignments of os-release(5).
func parseOSRelease(text string) output.OS {
	values := map[string]string{}
	for line := range strings.Lines(text) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), "=")
		values[name] = strings.Trim(value, `"'`)
	}
	return output.OS{ID: values["ID"], VersionID: values["VERSION_ID"], Name: cmp.Or(values["PRETTY_NAME"], values["NAME"])}
}
