package kubeinit

import (
	"fmt"
	"math/big"
	"net/netip"
	"slices"
	"strconv"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
)

// AddressPlan is how a cluster's ranges are used.
type AddressPlan struct {
	APIService netip.Addr     `json:"apiService"`
	DNS        netip.Addr     `json:"dns"`
	Services   []ServiceRange `json:"services"`
	Pods       []PodRange     `json:"pods"`
}

// ServiceRange is a range of Service addresses, in its two bands.
type ServiceRange struct {
	Range netip.Prefix `json:"range"`
	// Low is for addresses that are chosen by hand: the API server hands them out only once Dynamic
	// is full. A range of 16 addresses has none.
	Low     *Band `json:"lowBand,omitempty"`
	Dynamic Band  `json:"dynamicBand"`
}

// Band is a run of addresses, with both ends.
type Band struct {
	First netip.Addr `json:"first"`
	Last  netip.Addr `json:"last"`
	Size  int        `json:"size"`
}

// String returns a form such as "10.96.0.1 to 10.96.1.0".
func (b Band) String() string { return b.First.String() + " to " + b.Last.String() }

func (b *Band) contains(address netip.Addr) bool {
	return b != nil && b.First.Compare(address) <= 0 && address.Compare(b.Last) <= 0
}

// PodRange is a range of pod addresses. Nodes is zero if the controller manager does not divide it.
type PodRange struct {
	Range    netip.Prefix `json:"range"`
	NodeMask int          `json:"nodeMask,omitempty"`
	Nodes    int          `json:"nodes,omitempty"`
}

func addressAt(subnet netip.Prefix, offset int) netip.Addr {
	base := subnet.Addr().AsSlice()
	sum := new(big.Int).Add(new(big.Int).SetBytes(base), big.NewInt(int64(offset)))
	address, _ := netip.AddrFromSlice(sum.FillBytes(make([]byte, len(base)+1))[1:])
	return address
}

// divide follows the API server's allocator: a sixteenth of the range, from 16 to 256 addresses.
func divide(subnet netip.Prefix) ServiceRange {
	band := func(first, last int) Band {
		return Band{addressAt(subnet, first), addressAt(subnet, last), last - first + 1}
	}
	size := 1 << (subnet.Addr().BitLen() - subnet.Bits())
	last := size - 1
	if subnet.Addr().Is4() {
		// The broadcast address.
		last--
	}
	if size <= 16 {
		return ServiceRange{Range: subnet, Dynamic: band(1, last)}
	}
	low := min(max(16, size/16), 256)
	return ServiceRange{Range: subnet, Low: new(band(1, low)), Dynamic: band(low+1, last)}
}

// AllocatesNodeRanges reports whether the controller manager gives each node a part of the pod range.
func AllocatesNodeRanges(cluster *v1beta4.ClusterConfiguration) bool {
	if allocate, given := ArgValue(cluster.ControllerManager.ExtraArgs, "allocate-node-cidrs"); given {
		return allocate != "false"
	}
	return cluster.Networking.PodSubnet != ""
}

// NodeMask returns the prefix length of each node's part of a pod range, and the controller manager's flag that sets it.
func NodeMask(subnet netip.Prefix, args []v1beta4.Arg, singleStack bool) (mask int, flag string, err error) {
	flag, mask = "node-cidr-mask-size-ipv4", 24
	if subnet.Addr().Is6() {
		flag, mask = "node-cidr-mask-size-ipv6", 64
	}
	text, given := ArgValue(args, flag)
	if plain, plainGiven := ArgValue(args, "node-cidr-mask-size"); plainGiven && !given && singleStack {
		flag, text, given = "node-cidr-mask-size", plain, true
	}
	if !given {
		return mask, flag, nil
	}
	if mask, err = strconv.Atoi(text); err != nil {
		return 0, flag, fmt.Errorf("%s must be a number, not %q", flag, text)
	}
	return mask, flag, nil
}

// AddressPlan returns the cluster's plan.
func (c *ClusterRuntimeConfig) AddressPlan() AddressPlan {
	plan := AddressPlan{APIService: c.APIServiceAddress(), DNS: c.DNSAddress(), Pods: []PodRange{}}
	services, _ := ParseSubnets(c.Cluster.Networking.ServiceSubnet)
	for _, subnet := range services {
		plan.Services = append(plan.Services, divide(subnet))
	}
	pods, _ := ParseSubnets(c.Cluster.Networking.PodSubnet)
	for _, subnet := range pods {
		part := PodRange{Range: subnet}
		if mask, _, err := NodeMask(subnet, c.Cluster.ControllerManager.ExtraArgs, len(pods) == 1); err == nil && AllocatesNodeRanges(&c.Cluster) {
			part.NodeMask, part.Nodes = mask, 1<<(mask-subnet.Bits())
		}
		plan.Pods = append(plan.Pods, part)
	}
	return plan
}

// ClusterAddressWarnings names what is unwise in the cluster's ranges.
func (c *ClusterRuntimeConfig) ClusterAddressWarnings() (warnings []string) {
	plan := c.AddressPlan()
	servers := []netip.Addr{plan.DNS}
	listed, _ := c.Kubelet["clusterDNS"].([]any)
	for _, item := range listed {
		if address, err := netip.ParseAddr(fmt.Sprint(item)); err == nil && !slices.Contains(servers, address) {
			servers = append(servers, address)
		}
	}
	for _, services := range plan.Services {
		for _, server := range servers {
			if !services.Range.Contains(server) || services.Low.contains(server) {
				continue
			}
			fix := "a range of 16 addresses has no low band, so give a larger one"
			if services.Low != nil {
				fix = "the low band is " + services.Low.String()
			}
			warnings = append(warnings, fmt.Sprintf("the DNS address %s is outside the low band of %s, so another Service may be given it; %s", server, services.Range, fix))
		}
		for _, pods := range plan.Pods {
			if pods.Range.Overlaps(services.Range) {
				warnings = append(warnings, fmt.Sprintf("the pod range %s overlaps the service range %s, so a pod and a Service may get one address", pods.Range, services.Range))
			}
		}
	}
	return warnings
}

// NodeAddressWarnings names each of a node's addresses that is in one of the cluster's ranges.
func (c *ClusterRuntimeConfig) NodeAddressWarnings(addresses []netip.Addr) (warnings []string) {
	for _, of := range [][2]string{{"pod", c.Cluster.Networking.PodSubnet}, {"service", c.Cluster.Networking.ServiceSubnet}} {
		subnets, _ := ParseSubnets(of[1])
		for _, subnet := range subnets {
			if i := slices.IndexFunc(addresses, subnet.Contains); i >= 0 {
				warnings = append(warnings, fmt.Sprintf("this node's address %s is in the %s range %s, so traffic for the nodes' network may be misrouted; choose a range that does not overlap that network", addresses[i], of[0], subnet))
			}
		}
	}
	return warnings
}
