package doctor

import (
	"context"
	"errors"
	"strings"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/phases/agent"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
)

// examineAgent checks the agent. It returns no finding in a cluster that does not use the agent.
func (n *Node) examineAgent(ctx context.Context) (findings []output.Check) {
	installed, err := agent.ReadConfig(n.host)
	options := n.cfg.Agent.Or(installed.AgentOptions)
	if agent.Needed(n.cfg) || installed.Version != 0 || err != nil {
		if err == nil && (installed.AgentOptions != options || installed.Version == 0) {
			err = errors.New("the cluster's Settings need it, and this node has not followed them; run `kubeinit apply`")
		}
		if err == nil {
			err = mayPass(agent.Diagnose(ctx, n.host))
		}
		servers, _ := agent.Servers(n.host)
		findings = append(findings, finding("Agent", "it knows the API servers "+strings.Join(servers, ", "), err))
	}
	if installed.KubeletServingCerts {
		if server, _ := podmanifest.Read(n.host, kubeinit.APIServer); server != nil && podmanifest.Flag(server, kubeinit.KubeletCAFlag) == "" {
			findings = append(findings, finding("KubeletVerification", "", preflight.Warning(errors.New(
				"this API server does not verify kubelets yet; once every node has run `kubeinit apply`, run it here again"))))
		}
		const fix = "`kubectl get csr` shows the kubelet's request, and `kubectl describe csr` why one was denied"
		serving, _ := n.host.Read(n.cfg.KubeletServerCertPath())
		if serving == nil {
			return append(findings, finding("KubeletServingCertificate", "", mayPass(errors.New("the kubelet has none; "+fix))))
		}
		findings = append(findings, n.expiry("KubeletServingCertificate", serving, fix))
	}
	return findings
}
