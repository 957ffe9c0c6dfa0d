package validation

import (
	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
)

// KubeProxy checks the values of enumerated fields, and that the settings which detectLocalMode needs are present.
func KubeProxy(proxy kubeinit.Document, cluster *v1beta4.ClusterConfiguration) []Fault {
	if cluster.Proxy.Disabled {
		return nil
	}
	c := &checker{kind: v1beta4.KindKubeProxy}
	c.enumFields(proxy, proxyEnums)
	c.allowNewerValues(cluster)
	const field = "detectLocalMode"
	mode, ranges := proxy.Text(field), proxy.Text("clusterCIDR")
	if ranges != "" {
		subnets, err := kubeinit.ParseSubnets(ranges)
		if c.check("clusterCIDR", err) && !oneOfEachFamily(subnets) {
			c.fail("clusterCIDR", rangeCount)
		}
	}
	needs := func(name string) {
		if proxy.Text("detectLocal", name) == "" {
			c.fail(field, "%s needs detectLocal.%s", mode, name)
		}
	}
	_, chosen := kubeinit.ArgValue(cluster.ControllerManager.ExtraArgs, "allocate-node-cidrs")
	switch mode {
	case "ClusterCIDR":
		if ranges == "" && cluster.Networking.PodSubnet == "" {
			c.fail(field, "ClusterCIDR needs clusterCIDR, or the networking.podSubnet that it defaults to")
		}
	case "NodeCIDR":
		switch {
		case kubeinit.AllocatesNodeRanges(cluster):
		case chosen:
			c.warn(field, "with allocate-node-cidrs off, kube-proxy starts only once something else has set each Node's spec.podCIDRs")
		default:
			c.fail(field, "NodeCIDR needs networking.podSubnet, from which each Node gets its range")
		}
	case "BridgeInterface":
		needs("bridgeInterface")
	case "InterfaceNamePrefix":
		needs("interfaceNamePrefix")
	default:
		oneOf(c, field, mode, "", "ClusterCIDR", "NodeCIDR", "BridgeInterface", "InterfaceNamePrefix")
	}
	return c.faults
}
