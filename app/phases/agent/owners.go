package agent

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/kubernetes"
	"sigs.k8s.io/yaml"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/phases/marknode"
	"github.com/kubeinit/kubeinit/app/util/token/clusterinfo"
)

// owners records who owns each name and address in the cluster. Its keys are in the form that canonical returns.
type owners struct {
	// nodes maps a name or address to the Nodes that use it, and controlPlanes says of each Node whether it is a control plane.
	nodes         map[string][]string
	controlPlanes map[string]bool
	podRanges     map[netip.Prefix]string
	// vouched holds each Node's labels under vouchPrefix, as node/name.
	vouched map[string]bool
	// external holds the addresses of Services from outside the cluster's ranges.
	api, services, external map[string]bool
	serviceRanges           []netip.Prefix
	domain                  string
}

func canonical(name string) string {
	if address, err := netip.ParseAddr(name); err == nil {
		return address.Unmap().String()
	}
	return strings.TrimSuffix(strings.ToLower(name), ".")
}

func survey(ctx context.Context, client kubernetes.Interface) (*owners, error) {
	o := &owners{nodes: map[string][]string{}, controlPlanes: map[string]bool{}, podRanges: map[netip.Prefix]string{}, api: map[string]bool{}, services: map[string]bool{}, external: map[string]bool{}, vouched: map[string]bool{}}
	stored, err := client.CoreV1().ConfigMaps(metav1.NamespaceSystem).Get(ctx, clusterConfigMap, metav1.GetOptions{})
	if err != nil {
		return nil, err
	}
	// These fields are the same in every version of the ClusterConfiguration.
	var cluster struct {
		ControlPlaneEndpoint string
		APIServer            struct{ CertSANs []string }
		Networking           v1beta4.Networking
	}
	if err := yaml.Unmarshal([]byte(stored.Data[v1beta4.KindCluster]), &cluster); err != nil {
		return nil, fmt.Errorf("read %s: %w", clusterConfigMap, err)
	}
	slice, err := client.DiscoveryV1().EndpointSlices(serversSlice().Namespace).Get(ctx, serversSlice().Name, metav1.GetOptions{})
	if err != nil {
		return nil, err
	}
	// It may name a control plane that is gone, as kubeconfigs do.
	published, err := client.CoreV1().ConfigMaps(clusterinfo.Meta().Namespace).Get(ctx, clusterinfo.Meta().Name, metav1.GetOptions{})
	if err != nil && !apierrors.IsNotFound(err) {
		return nil, err
	}
	info, _ := clusterinfo.FromConfigMap(published)
	for _, endpoint := range append(serversIn(slice), cluster.ControlPlaneEndpoint, strings.TrimPrefix(info.Server, "https://")) {
		name, _, _ := kubeinit.SplitEndpoint(endpoint)
		o.api[canonical(name)] = true
	}
	for _, name := range cluster.APIServer.CertSANs {
		o.api[canonical(name)] = true
	}
	o.domain = cmp.Or(cluster.Networking.DNSDomain, v1beta4.DefaultDNSDomain)
	if o.serviceRanges, err = kubeinit.ParseSubnets(cmp.Or(cluster.Networking.ServiceSubnet, v1beta4.DefaultServiceSubnet)); err != nil {
		return nil, err
	}
	if err := each(ctx, client.CoreV1().Nodes().List, "", o.addNode); err != nil {
		return nil, err
	}
	return o, each(ctx, client.CoreV1().Services("").List, "", o.addService)
}

func (o *owners) addNode(node *corev1.Node) {
	o.controlPlanes[node.Name] = marknode.IsControlPlane(node)
	o.nodes[node.Name] = append(o.nodes[node.Name], node.Name)
	for _, address := range node.Status.Addresses {
		o.nodes[canonical(address.Address)] = append(o.nodes[canonical(address.Address)], node.Name)
	}
	for label := range node.Labels {
		if name, found := strings.CutPrefix(label, vouchPrefix); found {
			o.vouched[node.Name+"/"+name] = true
		}
	}
	for _, cidr := range node.Spec.PodCIDRs {
		if subnet, err := netip.ParsePrefix(cidr); err == nil {
			o.podRanges[subnet] = node.Name
		}
	}
}

func (o *owners) addService(service *corev1.Service) {
	o.services[service.Name], o.services[service.Name+"."+service.Namespace] = true, true
	for _, address := range service.Spec.ClusterIPs {
		o.services[canonical(address)] = true
	}
	for _, address := range service.Spec.ExternalIPs {
		o.external[canonical(address)] = true
	}
	for _, ingress := range service.Status.LoadBalancer.Ingress {
		o.external[canonical(ingress.IP)], o.external[canonical(ingress.Hostname)] = true, true
	}
}

// isService reports whether a name may be a Service's. That includes the short names that a pod's DNS search path completes,
// and the names of headless Services' pods.
func (o *owners) isService(name string) bool {
	address, _ := netip.ParseAddr(name)
	_, parent, _ := strings.Cut(name, ".")
	return o.services[name] || o.services[parent] && strings.Contains(parent, ".") ||
		strings.HasSuffix(name, ".svc") || strings.HasSuffix(name, ".svc."+o.domain) || strings.HasSuffix(name, ".pod."+o.domain) ||
		slices.ContainsFunc(o.serviceRanges, func(subnet netip.Prefix) bool { return subnet.Contains(address) })
}

// objection returns the reason why a Node must not have a name or address in its certificate.
// It does not rely on the Node's status alone, since the kubelet writes that.
func (o *owners) objection(node, name string) string {
	address, _ := netip.ParseAddr(name)
	_, parent, _ := strings.Cut(name, ".")
	other := slices.IndexFunc(o.nodes[name], func(claimant string) bool { return claimant != node })
	label := strings.ReplaceAll(name, ":", "_")
	vouched := o.controlPlanes[node] || o.vouched[node+"/"+label]
	fix := fmt.Sprintf("; if it belongs to this node, run `kubectl label node %s %s%s=`", node, vouchPrefix, label)
	switch {
	case !address.IsValid() && len(validation.IsDNS1123Subdomain(name)) > 0, name == "localhost", address.IsValid() && !address.IsGlobalUnicast():
		return "cannot be one host's"
	// A control plane may have the API server's names. It holds the CA's key anyway.
	case name == "kubernetes", (o.api[name] || o.api["*."+parent]) && !o.controlPlanes[node]:
		return "belongs to the API server"
	case o.isService(name) && (name != node || parent != ""):
		return "belongs to a Service"
	case o.external[name] && !vouched:
		return "belongs to a Service" + fix
	case other >= 0 && !vouched:
		return "is also claimed by the node " + o.nodes[name][other] + fix
	case !slices.Contains(o.nodes[name], node):
		return "is not among the Node's addresses"
	}
	for subnet, holder := range o.podRanges {
		// Calico ignores these ranges, and its default is the usual one of a LAN.
		if holder != node && subnet.Contains(address) && !vouched {
			return "belongs to a pod on the node " + holder + fix
		}
	}
	return ""
}
