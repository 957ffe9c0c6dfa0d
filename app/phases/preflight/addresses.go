package preflight

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// NodeIP checks that the kubelet can give its Node an address.
func NodeIP(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) Check {
	return Check{Name: "NodeIP", Run: func(context.Context) error {
		addresses, err := cfg.NodeIPs()
		if err != nil {
			return fmt.Errorf("the kubelet's node-ip: %w", err)
		}
		for _, address := range addresses {
			if !address.IsUnspecified() && !h.Machine.OwnsAddress(address) {
				return fmt.Errorf("the node IP %s is not an address of this host, so the kubelet would refuse it", address)
			}
		}
		if len(addresses) == 0 && cfg.UsesExternalCloud() {
			return Warning(errors.New("with cloud-provider=external and no node IP, this Node has no address until the cloud controller runs, " +
				"so logs, exec and some pod networks fail; give --node-ip"))
		}
		return nil
	}}
}

// router is a Machine that can tell from which of its addresses it reaches another.
type router interface {
	SourceAddress(to netip.Addr) netip.Addr
}

// NodeAddress warns if the kubelet, given no node IP, would pick an address other than the one that this node uses
// in the cluster: a control plane's advertise address, or the one from which a worker reaches the API server's URL.
func NodeAddress(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, server string) Check {
	return Check{Name: "NodeAddress", Run: func(context.Context) error {
		used, use := cfg.AdvertiseAddress(), "the API server advertises"
		if machine, routes := h.Machine.(router); routes && !cfg.IsControlPlane() {
			endpoint, _ := netip.ParseAddrPort(strings.TrimPrefix(server, "https://"))
			used, use = machine.SourceAddress(endpoint.Addr()), "this host reaches the cluster from"
		}
		if kubeletArg(h, cfg, kubeinit.NodeIPFlag) != "" || cfg.UsesExternalCloud() || !used.IsGlobalUnicast() || !h.Machine.OwnsAddress(used) {
			return nil
		}
		if picked := kubeletAddress(h, cfg.Node.Name); picked.IsValid() && picked != used {
			return Warning(fmt.Errorf("%s %s, but the kubelet will give its Node the address %s, where other nodes may not reach it; add --node-ip %[2]s",
				use, used, picked))
		}
		return nil
	}}
}

// kubeletAddress is the kubelet's own choice, short of asking DNS: an address of this host that has the node's name, or else the default route's.
func kubeletAddress(h *host.Host, name string) netip.Addr {
	hosts, _ := h.Read("/etc/hosts")
	var named []netip.Addr
	for line := range strings.Lines(name + " " + name + "\n" + strings.ToLower(string(hosts))) {
		line, _, _ = strings.Cut(line, "#")
		if fields := strings.Fields(line); len(fields) > 1 && slices.Contains(fields[1:], name) {
			if address, _ := netip.ParseAddr(fields[0]); address.IsGlobalUnicast() && h.Machine.OwnsAddress(address) {
				named = append(named, address)
			}
		}
	}
	if len(named) > 0 {
		return named[max(slices.IndexFunc(named, netip.Addr.Is4), 0)]
	}
	address, _ := h.Machine.DefaultAddress(netip.Addr{})
	return address
}

// AddressWarnings names what overlaps or is unwise among the cluster's ranges and this node's addresses.
func AddressWarnings(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) []string {
	addresses, _ := cfg.NodeIPs()
	if addresses = slices.DeleteFunc(addresses, netip.Addr.IsUnspecified); len(addresses) == 0 {
		detected, _ := h.Machine.DefaultAddress(netip.Addr{})
		addresses = append(addresses, detected)
	}
	return append(cfg.ClusterAddressWarnings(), cfg.NodeAddressWarnings(append(addresses, cfg.AdvertiseAddress()))...)
}

// AddressPlan reports AddressWarnings.
func AddressPlan(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) Check {
	return Check{Name: "AddressPlan", Run: func(context.Context) error {
		if warnings := AddressWarnings(h, cfg); len(warnings) > 0 {
			return Warning(errors.New(strings.Join(warnings, "\n  ")))
		}
		return nil
	}}
}
