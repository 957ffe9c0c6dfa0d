package cmd

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	corev1 "k8s.io/api/core/v1"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/phases/agent"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
	"github.com/kubeinit/kubeinit/app/phases/marknode"
	"github.com/kubeinit/kubeinit/app/phases/readdress"
	"github.com/kubeinit/kubeinit/app/phases/uploadconfig"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

func (p *program) agentCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "agent",
		Short: "Run this node's load balancer and the approver of kubelets' certificates",
		Long: p.help(`
			Run what --local-load-balancer and --kubelet-serving-certs need. init, join and apply install
			this as a systemd unit where the cluster has either, and reset removes it.`),
		Example: p.example(`journalctl -u kubeinit-agent`),
		Args:    cobra.NoArgs,
		RunE:    func(command *cobra.Command, _ []string) error { return agent.Run(command.Context(), p.host, p.ErrOut) },
	}
}

// agentFlags name the options of the agent.
func agentFlags() names { return names{"local-load-balancer", "kubelet-serving-certs"} }

func addAgentFlags(flags *pflag.FlagSet, options *kubeinit.AgentOptions) {
	flags.BoolVar(&options.LocalLoadBalancer, agentFlags()[0], false, "Have each node reach all the API servers through a proxy of its own, with no load balancer")
	flags.BoolVar(&options.KubeletServingCerts, agentFlags()[1], false, "Have the cluster's CA sign what kubelets serve, and the API server verify that")
}

// ensureAgent installs the agent. via is a host:port that is known to lead to an API server.
func (w world) ensureAgent(ctx context.Context, cfg *kubeinit.ClusterRuntimeConfig, ca []byte, via string, more ...string) error {
	options := agent.Options{CA: ca, Seeds: more}
	if cfg.IsControlPlane() {
		options.Seeds = append(options.Seeds, cfg.LocalEndpoint())
	}
	switch present, _ := agent.ReadConfig(w.host); {
	case cfg.Cluster.ControlPlaneEndpoint == "":
	case cfg.IsControlPlane():
		options.Endpoint = cfg.Endpoint()
	case via == kubeinit.LocalProxyEndpoint:
		// The stored endpoint may have no port, and the proxy's is not it.
		options.Endpoint = readdress.Endpoint(netip.Addr{}, netip.Addr{}, cmp.Or(present.Endpoint, ":6443"), cfg.Cluster.ControlPlaneEndpoint)
	default:
		options.Endpoint = readdress.Endpoint(netip.Addr{}, netip.Addr{}, via, cfg.Cluster.ControlPlaneEndpoint)
	}
	if via != kubeinit.LocalProxyEndpoint && via != options.Endpoint {
		options.Seeds = append(options.Seeds, via)
	}
	return agent.Ensure(ctx, w.host, cfg, options)
}

// balance leads a kubeconfig for this node's cluster through the node's load balancer, if that is listening.
func (w world) balance(load kube.Loader) kube.Loader {
	return func() (*clientcmdapi.Config, error) {
		config, err := load()
		if err != nil {
			return nil, err
		}
		if cluster, _ := kube.Current(config); cluster != nil && agent.Balances(w.host, cluster.CertificateAuthorityData) {
			cluster.Server = "https://" + kubeinit.LocalProxyEndpoint
		}
		return config, nil
	}
}

func (w world) balanced(path string) kube.Loader { return w.balance(w.kubeconfigAt(path)) }

func (r *initRun) installAgent(ctx context.Context) error {
	if !r.cfg.Agent.Any() {
		return nil
	}
	ca, err := certs.LoadCA(r.host, r.cfg, "ca")
	if err != nil {
		return err
	}
	return r.ensureAgent(ctx, r.cfg, ca.PEM, r.cfg.LocalEndpoint())
}

func (r *joinRun) installAgent(ctx context.Context) error {
	if !r.cfg.Agent.Any() {
		return nil
	}
	if err := r.ensureAgent(ctx, r.cfg, r.info.CA, strings.TrimPrefix(r.info.Server, "https://"), agent.FetchServers(ctx, r.reader)...); err != nil {
		return err
	}
	return agent.Await(ctx, r.host, r.timeouts.KubernetesAPICall.Duration)
}

// preferDiscoveryEndpoint has a node go on through the control plane that it was sent to, in a cluster
// where any will do. The one that cluster-info names may be gone. Discovery has verified this one.
func (r *joinRun) preferDiscoveryEndpoint(ctx context.Context) error {
	byToken := r.settings.Discovery.BootstrapToken
	if byToken == nil || r.identified || r.info.Server == "https://"+byToken.APIServerEndpoint {
		return nil
	}
	credentials := r.credentials.DeepCopy()
	cluster, _ := kube.Current(credentials)
	cluster.Server = "https://" + byToken.APIServerEndpoint
	reader := r.read(fixed(credentials))
	options, err := uploadconfig.FetchAgent(ctx, reader)
	if options.LocalLoadBalancer {
		r.credentials, r.reader, r.info.Server = credentials, reader, cluster.Server
	}
	return err
}

// adoptAgent turns options on in two stages. What would cut off a node that lacks the agent, or its
// kubelet's certificate, waits until no other node has yet to follow the first.
func (r *applyRun) adoptAgent(ctx context.Context, asked kubeinit.AgentOptions) error {
	r.cfg.UseAgent(r.stored.Agent.Or(asked))
	if _, verifying := kubeinit.ArgValue(r.stored.Cluster.APIServer.ExtraArgs, kubeinit.KubeletCAFlag); verifying && r.cfg.Agent.KubeletServingCerts {
		r.cfg.VerifyKubelets()
	}
	if !r.cfg.Agent.Any() || !r.isControlPlane() {
		return nil
	}
	nodes, err := r.nodes(ctx)
	if err != nil {
		return err
	}
	r.agentEverywhere = !slices.ContainsFunc(nodes, func(node corev1.Node) bool {
		return node.Name != r.cfg.Node.Name && (r.cfg.Agent != r.stored.Agent || slices.Contains(marknode.Pending(&node), marknode.PendingAgent))
	})
	if r.cfg.Agent.KubeletServingCerts && r.agentEverywhere {
		r.cfg.VerifyKubelets()
	}
	r.storesCluster = r.storesCluster || r.cfg.Agent != r.stored.Agent || !uploadconfig.SameCluster(r.stored.Cluster, r.cfg.Cluster)
	r.storesKubelet = r.storesKubelet || !uploadconfig.SameKubelet(r.stored.Kubelet, r.cfg.Kubelet)
	return nil
}

func (r *applyRun) installAgent(ctx context.Context) error {
	if r.isControlPlane() {
		if err := agent.EnsureAccess(ctx, r.admin, r.cfg.Agent); err != nil {
			return err
		}
	}
	info, err := clusterInfo(r.kubeconfigAt(ownKubeconfig(r.cfg)))
	if err != nil {
		return err
	}
	if err := r.ensureAgent(ctx, r.cfg, info.CA, kubeconfig.Endpoint(r.host, ownKubeconfig(r.cfg)), agent.FetchServers(ctx, r.admin)...); err != nil {
		return err
	}
	return agent.Await(ctx, r.host, r.timeouts.KubernetesAPICall.Duration)
}
