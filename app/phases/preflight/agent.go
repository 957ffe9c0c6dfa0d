package preflight

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"k8s.io/utils/ptr"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/phases/agent"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// Agent checks that the agent, if the node needs it, can listen and will be there after a reboot.
func Agent(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) []Check {
	if !agent.Needed(cfg) {
		return nil
	}
	free := port(h, "the local load balancer", kubeinit.LocalProxyPort)
	return []Check{{Name: free.Name, Run: func(ctx context.Context) error {
		if installed, _ := agent.ReadConfig(h); installed.Listens() || !cfg.ProvidedAgent().LocalLoadBalancer {
			return nil
		}
		return free.Run(ctx)
	}}, {Name: "AgentProgram", Run: func(context.Context) error {
		binary, err := agent.Program(h)
		if err != nil {
			return err
		}
		return h.CheckUnitBinary(binary)
	}}}
}

// VirtualIP checks that this control plane can hold the Settings' address. If the address is new to the cluster, no host may have it yet.
func VirtualIP(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, isNew bool) Check {
	return Check{Name: "VirtualIP", Run: func(ctx context.Context) error {
		address, _ := netip.ParseAddr(cfg.Settings.VirtualIP)
		if !address.IsValid() || !cfg.IsControlPlane() {
			return nil
		}
		endpoint := ptr.Deref(cfg.Rollout.NextEndpoint, cfg.Cluster.ControlPlaneEndpoint)
		if _, port, _ := kubeinit.SplitEndpoint(endpoint); kubeinit.EndpointHost(endpoint) == address.String() && port != "" && port != fmt.Sprint(cfg.LocalAPIEndpoint.BindPort) {
			return fmt.Errorf("clients use the port %s of %s, and this API server listens on %d; every control plane must use that port", port, address, cfg.LocalAPIEndpoint.BindPort)
		}
		if installed, _ := agent.ReadConfig(h); slices.Contains(installed.VirtualIPs(), cfg.Settings.VirtualIP) {
			return nil
		}
		nodeIPs, _ := cfg.NodeIPs()
		switch holder, err := h.Neighbor(ctx, address); {
		case h.Machine.OwnsAddress(address):
			return fmt.Errorf("%s is already an address of this host; choose an unused one", address)
		case err != nil:
			return err
		case holder != "" && isNew:
			return fmt.Errorf("%s is in use by the host with the hardware address %s; choose an unused one", address, holder)
		case address.Is6() && cfg.AdvertiseAddress().Is6() && !slices.ContainsFunc(nodeIPs, netip.Addr.IsGlobalUnicast):
			return fmt.Errorf("the kubelet would take %s for its Node's address, since Linux lists the newest IPv6 address first; "+
				"give this node's own with --node-ip, or as node-ip in kubeletExtraArgs", address)
		case h.Exists(cfg.CertPath("ca.crt")) && !h.Exists(cfg.CertPath("ca.key")) && isNew:
			return errors.New("the agent needs a certificate to hold it, and the cluster's CA is external")
		}
		return nil
	}}
}
