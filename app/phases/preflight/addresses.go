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
