package kubeinit

import (
	"slices"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
)

// Where each node's own load balancer listens.
const (
	LocalProxyAddress  = "127.0.0.1"
	LocalProxyPort     = 6444
	LocalProxyEndpoint = "127.0.0.1:6444"
)

// AgentConfigMap is in kube-system, and stores the AgentOptions of a cluster that has no stored Settings.
const AgentConfigMap = "kubeinit-agent"

// KubeletCAFlag is the API server's flag that names the CA with which it verifies kubelets.
const KubeletCAFlag = "kubelet-certificate-authority"

// AgentOptions are the cluster-wide features that need `kubeinit agent`. They are stored separately from kubeadm's configuration.
type AgentOptions struct {
	// LocalLoadBalancer has each node reach the API servers through a proxy of its own.
	LocalLoadBalancer bool `json:"localLoadBalancer,omitempty"`
	// KubeletServingCerts makes the cluster's CA sign the kubelets' serving certificates.
	KubeletServingCerts bool `json:"kubeletServingCerts,omitempty"`
}

// Any reports whether an option is on.
func (o AgentOptions) Any() bool { return o != AgentOptions{} }

// Or returns the options that are on in o or in other.
func (o AgentOptions) Or(other AgentOptions) AgentOptions {
	return AgentOptions{o.LocalLoadBalancer || other.LocalLoadBalancer, o.KubeletServingCerts || other.KubeletServingCerts}
}

// UseAgent sets the agent's options, and adds the certificate SAN and the kubelet setting that they need from the start.
func (c *ClusterRuntimeConfig) UseAgent(options AgentOptions) {
	c.Agent = options
	if names := &c.Cluster.APIServer.CertSANs; options.LocalLoadBalancer && !slices.Contains(*names, LocalProxyAddress) {
		*names = append(slices.Clone(*names), LocalProxyAddress)
	}
	if options.KubeletServingCerts {
		c.Kubelet = c.Kubelet.Clone()
		c.Kubelet["serverTLSBootstrap"] = true
	}
}

// VerifyKubelets makes the API server verify every kubelet against the cluster's CA, unless the configuration names another CA.
func (c *ClusterRuntimeConfig) VerifyKubelets() {
	c.addAPIServerArg(KubeletCAFlag, c.CertPath("ca.crt"))
}

func (c *ClusterRuntimeConfig) addAPIServerArg(name, value string) {
	args := &c.Cluster.APIServer.ExtraArgs
	if _, given := ArgValue(*args, name); !given {
		*args = append(slices.Clone(*args), v1beta4.Arg{Name: name, Value: value})
	}
}

// NodeEndpoint returns the host:port at which kubelets and kube-proxy reach the API.
func (c *ClusterRuntimeConfig) NodeEndpoint() string {
	if c.Agent.LocalLoadBalancer {
		return LocalProxyEndpoint
	}
	return c.Endpoint()
}

// TakesControlPlanes reports whether nodes could reach a second control plane: through a controlPlaneEndpoint or the local load balancer.
func (c *ClusterRuntimeConfig) TakesControlPlanes() bool {
	return c.Cluster.ControlPlaneEndpoint != "" || c.Agent.LocalLoadBalancer
}
