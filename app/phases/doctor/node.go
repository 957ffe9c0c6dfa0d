package doctor

import (
	"context"
	"errors"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/hardening"
	"github.com/kubeinit/kubeinit/app/phases/addons"
	"github.com/kubeinit/kubeinit/app/phases/agent"
	"github.com/kubeinit/kubeinit/app/phases/health"
	"github.com/kubeinit/kubeinit/app/phases/nodeconfig"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/uploadconfig"
	"github.com/kubeinit/kubeinit/app/util/etcd"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// Node is a host with what can be learnt of its configuration.
type Node struct {
	host     *host.Host
	dialEtcd etcd.Dialer
	cfg      *kubeinit.ClusterRuntimeConfig
	watch    *health.Watch
	state    nodestate.State
	stateErr error
	// cluster is reached as the administrator on a control plane, and otherwise as the kubelet.
	cluster    *kube.Cluster
	kubeconfig string
	// clusterErr says why the cluster cannot be asked.
	clusterErr error
	// configErr says why its stored configuration cannot be used.
	configErr error
	// storedKubelet is the cluster's KubeletConfiguration, where cfg has the node's own. It is nil if it cannot be read.
	storedKubelet kubeinit.Document
}

// Find works out a node's configuration from its own files, and from the cluster if that answers.
// criSocket may be empty.
func Find(ctx context.Context, h *host.Host, connect func(kube.Loader) *kube.Cluster, dialEtcd etcd.Dialer, criSocket string) (*Node, error) {
	n := &Node{host: h, dialEtcd: dialEtcd, kubeconfig: kubeinit.KubeletKubeconfig}
	n.state, n.stateErr = nodestate.Classify(h)
	var err error
	if n.cfg, err = nodeconfig.FromHost(ctx, h); err != nil {
		return nil, err
	}
	if n.cfg.Node.CRISocket, err = config.CRISocket(ctx, h, criSocket); err != nil {
		return nil, err
	}
	if n.isNode() {
		if n.cfg.IsControlPlane() && h.Exists(kubeinit.AdminKubeconfig) {
			n.kubeconfig = kubeinit.AdminKubeconfig
		}
		// Do not go through a local load balancer, since the address in admin.conf is being checked too.
		n.cluster = connect(func() (*clientcmdapi.Config, error) { return kube.ReadKubeconfig(h.Files.ReadFile, n.kubeconfig) })
		// The stored Settings cannot be read while no control plane holds the address.
		installed, _ := agent.ReadConfig(h)
		n.cfg.Settings.VirtualIP = installed.VirtualIP
		n.clusterErr = n.readCluster(ctx)
	}
	n.watch = health.NewWatch(h, n.cfg)
	return n, nil
}

// ExamineProfile compares the node with the profile cis.
func (n *Node) ExamineProfile() []output.Check {
	cfg := *n.cfg
	cfg.Kubelet = n.storedKubelet
	return hardening.Examine(n.host, &cfg)
}

// Name is the node's name in its cluster.
func (n *Node) Name() string { return n.cfg.Node.Name }

// Role is control-plane, worker or none.
func (n *Node) Role() string {
	switch {
	case n.cfg.IsControlPlane():
		return "control-plane"
	case n.isNode():
		return "worker"
	}
	return "none"
}

// isNode reports whether the host is a node. A host with a damaged record counts as one, so that every check runs.
func (n *Node) isNode() bool { return n.state.Stage != nodestate.Fresh || n.stateErr != nil }

func (n *Node) readCluster(ctx context.Context) error {
	stored, err := uploadconfig.Fetch(ctx, n.cluster)
	if uploadconfig.Repairable(err) {
		n.configErr = err
		return nil
	}
	if err != nil {
		return err
	}
	n.cfg.Cluster, n.cfg.Agent, n.cfg.Settings, n.cfg.Rollout = stored.Cluster, stored.Agent, stored.Settings, stored.Rollout
	n.storedKubelet = stored.Kubelet
	// A worker may read this only while kube-proxy runs on it.
	if proxy, _ := addons.FetchKubeProxy(ctx, n.cluster); proxy != nil {
		n.cfg.KubeProxy = proxy
	}
	return nil
}

// asAdmin says why a check that needs the administrator's view is skipped, or returns nil.
func (n *Node) asAdmin() error {
	switch {
	case n.kubeconfig != kubeinit.AdminKubeconfig:
		return skipped{errors.New("only a control plane can see this")}
	case n.clusterErr != nil:
		return errNoCluster
	}
	return nil
}

var errNoCluster = skipped{errors.New("the cluster cannot be asked")}

func (n *Node) object() *corev1.Node {
	return &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: n.cfg.Node.Name}}
}
