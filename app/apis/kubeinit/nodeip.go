package kubeinit

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

// NodeIPFlag is the kubelet's flag for its Node's addresses.
const NodeIPFlag = "node-ip"

// ParseNodeIPs reads one address, or one of each family. A lone unspecified address, which the
// kubelet takes as a choice of family, is allowed.
func ParseNodeIPs(text string) ([]netip.Addr, error) {
	var addresses []netip.Addr
	for part := range strings.SplitSeq(text, ",") {
		address, err := netip.ParseAddr(strings.TrimSpace(part))
		if err != nil || address.Zone() != "" {
			return nil, fmt.Errorf("%q is not an IP address", part)
		}
		if address = address.Unmap(); !address.IsGlobalUnicast() && !address.IsUnspecified() {
			return nil, fmt.Errorf("other nodes cannot reach %s", address)
		}
		addresses = append(addresses, address)
	}
	if len(addresses) > 2 || len(addresses) == 2 && (addresses[0].Is4() == addresses[1].Is4() || slices.ContainsFunc(addresses, netip.Addr.IsUnspecified)) {
		return nil, errors.New("give one address, or one IPv4 and one IPv6 address")
	}
	return addresses, nil
}

// NodeIPs returns the addresses that the kubelet is given, which may be none.
func (c *ClusterRuntimeConfig) NodeIPs() ([]netip.Addr, error) {
	text, _ := ArgValue(c.Node.KubeletExtraArgs, NodeIPFlag)
	// A templated configuration may leave one side of the comma empty. The kubelet ignores that side.
	if text = strings.Trim(text, ", \n"); text != "" {
		return ParseNodeIPs(text)
	}
	return nil, nil
}

// AdvertiseNodeIP uses the kubelet's node IP as the advertise address of a control plane that has none yet. With two node IPs, it
// takes the one in the address family of the kubernetes Service, as the API server requires.
func (c *ClusterRuntimeConfig) AdvertiseNodeIP() {
	addresses, _ := c.NodeIPs()
	if given := c.AdvertiseAddress(); len(addresses) == 0 || !c.IsControlPlane() || given.IsValid() && !given.IsUnspecified() {
		return
	}
	matching := slices.IndexFunc(addresses, func(a netip.Addr) bool { return a.Is4() == c.APIServiceAddress().Is4() })
	c.LocalAPIEndpoint.AdvertiseAddress = addresses[max(matching, 0)].String()
}

// UsesExternalCloud reports whether an external cloud controller, and not the kubelet, initializes this node's Node.
func (c *ClusterRuntimeConfig) UsesExternalCloud() bool {
	provider, _ := ArgValue(c.Node.KubeletExtraArgs, "cloud-provider")
	return provider == "external"
}
