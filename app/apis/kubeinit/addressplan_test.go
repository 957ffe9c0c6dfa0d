package kubeinit_test

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
)

func TestBands(t *testing.T) {
	for subnet, want := range map[string]string{
		"10.96.0.0/28":  "<nil>, 10.96.0.1 to 10.96.0.14",
		"10.96.0.0/27":  "10.96.0.1 to 10.96.0.16, 10.96.0.17 to 10.96.0.30",
		"10.96.0.9/24":  "10.96.0.1 to 10.96.0.16, 10.96.0.17 to 10.96.0.254",
		"10.96.0.0/22":  "10.96.0.1 to 10.96.0.64, 10.96.0.65 to 10.96.3.254",
		"10.96.0.0/12":  "10.96.0.1 to 10.96.1.0, 10.96.1.1 to 10.111.255.254",
		"fd00:96::/112": "fd00:96::1 to fd00:96::100, fd00:96::101 to fd00:96::ffff",
	} {
		cfg := fake.Config()
		cfg.Cluster.Networking.ServiceSubnet = subnet
		services := cfg.AddressPlan().Services[0]
		expect.Equal(t, fmt.Sprintf("%v, %v", services.Low, services.Dynamic), want)
	}
}

func TestAddressWarnings(t *testing.T) {
	for _, c := range []struct{ services, pods, dns, want string }{
		{"10.96.0.0/12", "10.244.0.0/16", "169.254.20.10", ""},
		{"10.96.0.0/28", "", "10.96.0.10", "a range of 16 addresses has no low band"},
		{"10.96.0.0/24", "", "10.96.0.53", "10.96.0.53 is outside the low band"},
		{"10.96.0.0/12", "10.0.0.0/8", "10.96.0.10", "the pod range 10.0.0.0/8 overlaps"},
		{"10.96.0.0/12", "192.0.0.0/16", "10.96.0.10", "192.0.2.7 is in the pod range"},
		{"192.0.2.0/24", "", "192.0.2.10", "192.0.2.7 is in the service range"},
	} {
		cfg := fake.Config()
		cfg.Cluster.Networking.ServiceSubnet, cfg.Cluster.Networking.PodSubnet, cfg.Kubelet["clusterDNS"] = c.services, c.pods, []any{c.dns}
		warnings := append(cfg.ClusterAddressWarnings(), cfg.NodeAddressWarnings([]netip.Addr{netip.MustParseAddr("192.0.2.7")})...)
		expect.Equal(t, len(warnings), min(len(c.want), 1))
		expect.Contains(t, strings.Join(warnings, ""), c.want)
	}
}

func TestNodeIPs(t *testing.T) {
	for text, want := range map[string]string{
		"192.0.2.7": "", "::": "", "2001:db8::7, 192.0.2.7": "",
		"192.0.2.7,192.0.2.8": "one IPv4 and one IPv6", "0.0.0.0,2001:db8::7": "one IPv4 and one IPv6", "127.0.0.1": "cannot reach", "eth0": "not an IP address",
	} {
		_, err := kubeinit.ParseNodeIPs(text)
		expect.Error(t, err, want)
	}
	for given, want := range map[string]string{"": "192.0.2.7", "0.0.0.0": "192.0.2.7", "192.0.2.8": "192.0.2.8"} {
		cfg := fake.Config()
		cfg.LocalAPIEndpoint.AdvertiseAddress, cfg.Node.KubeletExtraArgs = given, []v1beta4.Arg{{Name: "node-ip", Value: "2001:db8::7,192.0.2.7"}}
		cfg.AdvertiseNodeIP()
		expect.Equal(t, cfg.LocalAPIEndpoint.AdvertiseAddress, want)
	}
}
