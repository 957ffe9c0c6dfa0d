package cmd

import (
	"github.com/spf13/cobra"

	"github.com/kubeinit/kubeinit/app/phases/agent"
)

func (p *program) agentCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "agent",
		Short: "Run this node's load balancer, the approver of kubelets' certificates and the virtual IP",
		Long: p.help(`
			Run what the settings localLoadBalancer, kubeletServingCerts and virtualIP need. init, join and
			apply install this as a systemd unit where the cluster has any, and reset removes it.`),
		Example: p.example(`journalctl -u kubeinit-agent`),
		Args:    cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			return agent.Run(command.Context(), p.sys.Host, p.ErrOut)
		},
	}
}
