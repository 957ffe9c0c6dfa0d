package kubeinit

import (
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
)

// SetComponentDefaults merges the defaults into the kubelet and kube-proxy documents. The user's values override the
// defaults, except for rotateCertificates, which the kubelet's kubeconfig relies on.
func (c *ClusterRuntimeConfig) SetComponentDefaults() {
	kubelet := c.Kubelet.Clone()
	kubelet["apiVersion"], kubelet["kind"] = KubeletAPIVersion, v1beta4.KindKubelet
	kubelet["rotateCertificates"] = true
	kubelet.setDefault(false, "authentication", "anonymous", "enabled")
	kubelet.setDefault(true, "authentication", "webhook", "enabled")
	kubelet.setDefault(c.CertPath("ca.crt"), "authentication", "x509", "clientCAFile")
	kubelet.setDefault("Webhook", "authorization", "mode")
	kubelet.setDefault("systemd", "cgroupDriver")
	kubelet.setDefault([]any{c.DNSAddress().String()}, "clusterDNS")
	kubelet.setDefault(c.Cluster.Networking.DNSDomain, "clusterDomain")
	kubelet.setDefault("127.0.0.1", "healthzBindAddress")
	kubelet.setDefault(int64(10248), "healthzPort")
	kubelet.setDefault(ManifestsDir, "staticPodPath")
	c.Kubelet = kubelet

	proxy := c.KubeProxy.Clone()
	proxy["apiVersion"], proxy["kind"] = KubeProxyAPIVersion, v1beta4.KindKubeProxy
	if c.AdvertiseAddress().Is6() {
		proxy.setDefault("::", "bindAddress")
	}
	proxy.setDefault("0.0.0.0", "bindAddress")
	proxy.setDefault("/var/lib/kube-proxy/kubeconfig.conf", "clientConnection", "kubeconfig")
	if c.Cluster.Networking.PodSubnet != "" {
		proxy.setDefault(c.Cluster.Networking.PodSubnet, "clusterCIDR")
	}
	if c.Release().ProxyNeedsExplicitMode() {
		proxy.setDefault("iptables", "mode")
	}
	c.KubeProxy = proxy
}

// setDefault fills a field that is absent, null or the empty string.
func (d Document) setDefault(value any, fields ...string) {
	if present, _, _ := unstructured.NestedFieldNoCopy(d, fields...); present == nil || present == "" {
		// This fails only under a field of the wrong type, which loading has already refused.
		_ = unstructured.SetNestedField(d, value, fields...)
	}
}
