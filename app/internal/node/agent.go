package node

import (
	"cmp"
	"context"
	"net/netip"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/phases/agent"
	"github.com/kubeinit/kubeinit/app/phases/readdress"
)

// EnsureAgent installs the agent. via is a host:port that is known to reach an API server.
func (e Environment) EnsureAgent(ctx context.Context, cfg *kubeinit.ClusterRuntimeConfig, ca []byte, via string, more ...string) error {
	options := agent.Options{CA: ca, Seeds: more}
	if cfg.IsControlPlane() {
		options.Seeds = append(options.Seeds, cfg.LocalEndpoint())
	}
	switch present, _ := agent.ReadConfig(e.Host); {
	case cfg.Cluster.ControlPlaneEndpoint == "":
	case cfg.IsControlPlane():
		options.Endpoint = cfg.Endpoint()
	case via == kubeinit.LocalProxyEndpoint:
		// The stored endpoint may have no port, and the local proxy's port must not be used for it.
		options.Endpoint = readdress.Endpoint(netip.Addr{}, netip.Addr{}, cmp.Or(present.Endpoint, ":6443"), cfg.Cluster.ControlPlaneEndpoint)
	default:
		options.Endpoint = readdress.Endpoint(netip.Addr{}, netip.Addr{}, via, cfg.Cluster.ControlPlaneEndpoint)
	}
	if via != kubeinit.LocalProxyEndpoint && via != options.Endpoint {
		options.Seeds = append(options.Seeds, via)
	}
	return agent.Ensure(ctx, e.Host, cfg, options)
}
