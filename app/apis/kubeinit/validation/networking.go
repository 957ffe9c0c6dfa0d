package validation

import (
	"net/netip"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
)

const (
	minHostBits        = 4
	maxServiceHostBits = 20
	maxNodeBits        = 16
)

func (c *checker) networking(cluster *v1beta4.ClusterConfiguration) {
	networking := cluster.Networking
	if len(validation.IsDNS1123Subdomain(networking.DNSDomain)) > 0 {
		c.fail("networking.dnsDomain", "%q is not a DNS name in lower case", networking.DNSDomain)
	}
	for _, subnet := range c.subnets("networking.serviceSubnet", networking.ServiceSubnet) {
		if hostBits(subnet) > maxServiceHostBits {
			c.fail("networking.serviceSubnet", "%s is too large; the largest is /%d", subnet, subnet.Addr().BitLen()-maxServiceHostBits)
		}
	}
	if networking.PodSubnet == "" {
		return
	}
	pods := c.subnets("networking.podSubnet", networking.PodSubnet)
	if !kubeinit.AllocatesNodeRanges(cluster) {
		return
	}
	for _, subnet := range pods {
		c.nodeMask(subnet, cluster.ControllerManager.ExtraArgs, len(pods) == 1)
	}
}

const rangeCount = "give one range, or one IPv4 and one IPv6 range"

func oneOfEachFamily(subnets []netip.Prefix) bool {
	return len(subnets) == 1 || len(subnets) == 2 && subnets[0].Addr().Is4() != subnets[1].Addr().Is4()
}

func hostBits(subnet netip.Prefix) int { return subnet.Addr().BitLen() - subnet.Bits() }

// subnets returns the ranges in a field, or none if it is invalid.
func (c *checker) subnets(field, text string) []netip.Prefix {
	subnets, err := kubeinit.ParseSubnets(text)
	if !c.check(field, err) {
		return nil
	}
	if !oneOfEachFamily(subnets) {
		c.fail(field, rangeCount)
		return nil
	}
	for _, subnet := range subnets {
		if hostBits(subnet) < minHostBits {
			c.fail(field, "%s is too small; the smallest is /%d", subnet, subnet.Addr().BitLen()-minHostBits)
			return nil
		}
	}
	return subnets
}

// nodeMask checks that the controller manager can cut a pod range into one part for each node.
func (c *checker) nodeMask(subnet netip.Prefix, args []v1beta4.Arg, singleStack bool) {
	mask, flag, err := kubeinit.NodeMask(subnet, args, singleStack)
	if !c.check("controllerManager.extraArgs", err) {
		return
	}
	if mask < subnet.Bits() || mask > subnet.Bits()+maxNodeBits {
		c.fail("networking.podSubnet", "%s cannot be cut into the /%d that each node gets; in controllerManager.extraArgs, set %s to between %d and %d",
			subnet, mask, flag, subnet.Bits(), min(subnet.Bits()+maxNodeBits, subnet.Addr().BitLen()))
	}
}
