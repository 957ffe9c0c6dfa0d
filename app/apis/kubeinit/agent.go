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

// KubeletCAFlag has the API server verify kubelets.
const KubeletCAFlag = "kubelet-certificate-authority"

// AgentOptions are the cluster's choices that need `kubeinit agent`. They are stored apart from kubeadm's configuration.
type AgentOptions struct {
	// LocalLoadBalancer has each node reach the API servers through a proxy of its own.
	LocalLoadBalancer bool `json:"localLoadBalancer,omitempty"`
	// KubeletServingCerts has the cluster's CA sign what kubelets serve.
	KubeletServingCerts bool `json:"kubeletServingCerts,omitempty"`
}

// Any reports whether an option is on.
func (o AgentOptions) Any() bool { return o != AgentOptions{} }

// Or returns the options that either has.
func (o AgentOptions) Or(other AgentOptions) AgentOptions {
	return AgentOptions{o.LocalLoadBalancer || other.LocalLoadBalancer, o.KubeletServingCerts || other.KubeletServingCerts}
}

// UseAgent sets the options, and adds to the configuration what they need from the start.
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

// VerifyKubelets has the API server demand the cluster's CA of every kubelet, unless the configuration names another.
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

// TakesControlPlanes reports whether nodes would ever use a second control plane.
func (c *ClusterRuntimeConfig) TakesControlPlanes() bool {
	return c.Cluster.ControlPlaneEndpoint != "" || c.Agent.LocalLoadBalancer
}
