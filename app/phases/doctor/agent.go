package doctor

import (
	"context"
	"errors"
	"strings"

	"github.com/kubeinit/kubeinit/app/phases/agent"
)

// examineAgent finds nothing in a cluster that has no use for the agent.
func (n *Node) examineAgent(ctx context.Context) (findings []Finding) {
	installed, err := agent.ReadConfig(n.host)
	options := n.cfg.Agent.Or(installed.AgentOptions)
	if agent.Needed(n.cfg) || installed.Version != 0 || err != nil {
		if err == nil && installed.AgentOptions != options {
			err = errors.New("the cluster's options need it, and this node has not followed them; run `kubeinit apply`")
		}
		if err == nil {
			err = agent.Diagnose(ctx, n.host)
		}
		servers, _ := agent.Servers(n.host)
		findings = append(findings, finding("Agent", "it knows the API servers "+strings.Join(servers, ", "), err))
	}
	if options.KubeletServingCerts {
		const cure = "`kubectl get csr` shows the kubelet's request, and `kubectl describe csr` why one was denied"
		serving, _ := n.host.Read(n.cfg.KubeletServerCertPath())
		if serving == nil {
			return append(findings, finding("KubeletServingCertificate", "", errors.New("the kubelet has none; "+cure)))
		}
		findings = append(findings, n.expiry("KubeletServingCertificate", serving, cure))
	}
	return findings
}
