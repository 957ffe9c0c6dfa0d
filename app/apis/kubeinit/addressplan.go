package kubeinit

import (
	"fmt"
	"math/big"
	"net/netip"
	"slices"
	"strconv"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
)

// AddressPlan is the released name of output/v1's AddressPlan.
//
// Deprecated: use that type.
type AddressPlan = output.AddressPlan

// ServiceRange is the released name of output/v1's ServiceRange.
//
// Deprecated: use that type.
type ServiceRange = output.ServiceRange

// Band is the released name of output/v1's Band.
//
// Deprecated: use that type.
type Band = output.Band

func inBand(b *output.Band, address netip.Addr) bool {
	return b != nil && b.First.Compare(address) <= 0 && address.Compare(b.Last) <= 0
}

// PodRange is the released name of output/v1's PodRange.
//
// Deprecated: use that type.
type PodRange = output.PodRange

func addressAt(subnet netip.Prefix, offset int) netip.Addr {
	base := subnet.Addr().AsSlice()
	sum := new(big.Int).Add(new(big.Int).SetBytes(base), big.NewInt(int64(offset)))
	address, _ := netip.AddrFromSlice(sum.FillBytes(make([]byte, len(base)+1))[1:])
	return address
}

// divide splits a Service range into bands as the API server's allocator does. The low band is a
// sixteenth of the range, but at least 16 and at most 256 addresses.
func divide(subnet netip.Prefix) output.ServiceRange {
	band := func(first, last int) output.Band {
		return output.Band{First: addressAt(subnet, first), Last: addressAt(subnet, last), Size: last - first + 1}
	}
	size := 1 << (subnet.Addr().BitLen() - subnet.Bits())
	last := size - 1
	if subnet.Addr().Is4() {
		// Leave out the broadcast address.
		last--
	}
	if size <= 16 {
		return output.ServiceRange{Range: subnet, Dynamic: band(1, last)}
	}
	low := min(max(16, size/16), 256)
	return output.ServiceRange{Range: subnet, Low: new(band(1, low)), Dynamic: band(low+1, last)}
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

// AddressPlan returns how the cluster's Service and pod ranges are used.
func (c *ClusterRuntimeConfig) AddressPlan() output.AddressPlan {
	plan := output.AddressPlan{APIService: c.APIServiceAddress(), DNS: c.DNSAddress(), Pods: []output.PodRange{}}
	services, _ := ParseSubnets(c.Cluster.Networking.ServiceSubnet)
	for _, subnet := range services {
		plan.Services = append(plan.Services, divide(subnet))
	}
	pods, _ := ParseSubnets(c.Cluster.Networking.PodSubnet)
	for _, subnet := range pods {
		part := output.PodRange{Range: subnet}
		if mask, _, err := NodeMask(subnet, c.Cluster.ControllerManager.ExtraArgs, len(pods) == 1); err == nil && AllocatesNodeRanges(&c.Cluster) {
			part.NodeMask, part.Nodes = mask, 1<<(mask-subnet.Bits())
		}
		plan.Pods = append(plan.Pods, part)
	}
	return plan
}

// ClusterAddressWarnings returns warnings about choices in the cluster's address ranges that are valid but unwise.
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
			if !services.Range.Contains(server) || inBand(services.Low, server) {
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

// NodeAddressWarnings returns a warning for each pod or Service range that contains one of the node's addresses.
func (c *ClusterRuntimeConfig) NodeAddressWarnings(addresses []netip.Addr) (warnings []string) {
	for _, of := range [][2]string{{"pod", c.Cluster.Networking.PodSubnet}, {"service", c.Cluster.Networking.ServiceSubnet}} {
		subnets, _ := ParseSubnets(of[1])
		for _, subnet := range subnets {
			if i := slices.IndexFunc(addresses, subnet.Contains); i >= 0 {
				warning := fmt.Sprintf("this node's address %s is in the %s range %s, so traffic for the nodes' network may be misrouted; "+
					"choose a range that does not overlap that network", addresses[i], of[0], subnet)
				if of[0] == "pod" && c.Agent.KubeletServingCerts && !c.IsControlPlane() {
					warning += ". If this kubelet is denied its serving certificate for that, the denial names the label that allows it"
				}
				warnings = append(warnings, warning)
			}
		}
	}
	return warnings
}
