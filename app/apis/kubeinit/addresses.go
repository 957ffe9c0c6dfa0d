package kubeinit

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
)

// The components' default ports.
const (
	EtcdClientPort        = 2379
	EtcdPeerPort          = 2380
	EtcdMetricsPort       = 2381
	KubeletPort           = 10250
	ControllerManagerPort = 10257
	SchedulerPort         = 10259
)

// ParseSubnets reads a comma-separated list of CIDRs.
func ParseSubnets(text string) ([]netip.Prefix, error) {
	var subnets []netip.Prefix
	for cidr := range strings.SplitSeq(text, ",") {
		subnet, err := netip.ParsePrefix(strings.TrimSpace(cidr))
		if err != nil {
			return nil, fmt.Errorf("%q is not a CIDR such as 10.96.0.0/12", cidr)
		}
		subnets = append(subnets, subnet.Masked())
	}
	return subnets, nil
}

// SplitEndpoint reads host, host:port or [address]:port. The port is empty if none is given.
func SplitEndpoint(endpoint string) (host, port string, err error) {
	if strings.Contains(endpoint, "://") {
		return "", "", fmt.Errorf("%q must be a host or host:port, with no scheme", endpoint)
	}
	host, port, err = net.SplitHostPort(endpoint)
	if err != nil {
		host, port = endpoint, ""
	} else if number, err := strconv.ParseUint(port, 10, 16); err != nil || number == 0 {
		return "", "", fmt.Errorf("the port of %q must be from 1 to 65535", endpoint)
	}
	if net.ParseIP(host) == nil && len(validation.IsDNS1123Subdomain(strings.ToLower(host))) > 0 {
		return "", "", fmt.Errorf("%q is neither an IP address nor a DNS name (letters, digits, - and .)", host)
	}
	return host, port, nil
}

// AdvertiseAddress returns this control plane's address.
func (c *ClusterRuntimeConfig) AdvertiseAddress() netip.Addr {
	address, _ := netip.ParseAddr(c.LocalAPIEndpoint.AdvertiseAddress)
	return address
}

// Loopback returns the loopback address of the advertise address's family.
func (c *ClusterRuntimeConfig) Loopback() netip.Addr {
	if c.AdvertiseAddress().Is6() {
		return netip.IPv6Loopback()
	}
	return netip.AddrFrom4([4]byte{127, 0, 0, 1})
}

// LocalEndpoint returns the host:port of this node's own API server.
func (c *ClusterRuntimeConfig) LocalEndpoint() string {
	return net.JoinHostPort(c.LocalAPIEndpoint.AdvertiseAddress, strconv.Itoa(int(c.LocalAPIEndpoint.BindPort)))
}

// Endpoint returns the host:port at which the cluster's clients reach the API.
func (c *ClusterRuntimeConfig) Endpoint() string {
	host, port, err := SplitEndpoint(c.Cluster.ControlPlaneEndpoint)
	if err != nil {
		return c.LocalEndpoint()
	}
	return net.JoinHostPort(host, cmp.Or(port, strconv.Itoa(int(c.LocalAPIEndpoint.BindPort))))
}

// APIServiceAddress returns the address of the kubernetes Service.
func (c *ClusterRuntimeConfig) APIServiceAddress() netip.Addr { return c.serviceAddress(1) }

// DNSAddress returns the address of the cluster's DNS Service.
func (c *ClusterRuntimeConfig) DNSAddress() netip.Addr { return c.serviceAddress(10) }

// serviceAddress returns the address at an offset from the start of the first Service range.
func (c *ClusterRuntimeConfig) serviceAddress(offset int) netip.Addr {
	subnets, err := ParseSubnets(c.Cluster.Networking.ServiceSubnet)
	if err != nil {
		return netip.Addr{}
	}
	return addressAt(subnets[0], offset)
}
