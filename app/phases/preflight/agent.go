package preflight

import (
	"context"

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
		if installed, _ := agent.ReadConfig(h); installed.LocalLoadBalancer || !cfg.Agent.LocalLoadBalancer {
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
