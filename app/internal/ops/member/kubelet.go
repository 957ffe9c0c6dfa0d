package member

import (
	"context"
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// configHash is the annotation by which a kubelet tells one version of a static pod from another.
const configHash = "kubernetes.io/config.hash"

// RestartKubelet starts the kubelet that is installed on this node, and waits until it and the static pods are Ready.
func RestartKubelet(ctx context.Context, sys *node.System) error {
	unlock, err := sys.Lock(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	return ReplaceKubelet(ctx, sys, nil)
}

// ReplaceKubelet is RestartKubelet for a caller that holds the host's lock.
// If install is not nil, it is called first to replace the binary, and the previous binary is restored unless the new kubelet becomes Ready.
func ReplaceKubelet(ctx context.Context, sys *node.System, install func(context.Context) error) error {
	n, err := sys.Open(ctx, node.OpenOptions{})
	if err != nil {
		return err
	}
	return n.Replacer().UpgradeKubelet(ctx, install, func(ctx context.Context) error {
		installed, err := n.Host.Machine.KubeletVersion(ctx)
		if err != nil {
			return err
		}
		runtime, err := n.Host.Runtime(n.Config.Node.CRISocket).Info(ctx)
		if err != nil {
			return err
		}
		object := nodeNamed(n.Config.Node.Name)
		switch _, err := n.Admin.Get(ctx, object); {
		case err != nil:
			return err
		case object.Status.NodeInfo.KubeletVersion != installed:
			return fmt.Errorf("it still shows %s", object.Status.NodeInfo.KubeletVersion)
		// No Node is Ready without a pod network, whatever its kubelet.
		case runtime.NetworkReady && !preflight.IsReady(object):
			return errors.New("it is not Ready")
		case !n.IsControlPlane():
			return nil
		}
		return checkStaticPods(ctx, sys, n)
	})
}

// checkStaticPods fails until the kubelet's current versions of the static pods are Ready.
// A kubelet of another minor version gives them new UIDs, and so recreates them a few seconds after it starts.
func checkStaticPods(ctx context.Context, sys *node.System, n *node.Node) error {
	api, err := coreClient(sys)
	if err != nil {
		return err
	}
	name := n.Config.Node.Name
	var wanted corev1.PodList
	if err := api.RESTClient().Get().Resource("nodes").Name(name).SubResource("proxy").Suffix("pods").Do(ctx).Into(&wanted); err != nil {
		return err
	}
	mirrors, err := kube.List[corev1.Pod](ctx, n.Admin, metav1.NamespaceSystem, metav1.ListOptions{LabelSelector: "tier=control-plane", FieldSelector: "spec.nodeName=" + name})
	if err != nil {
		return err
	}
	ready := map[string]bool{}
	for _, pod := range mirrors {
		ready[pod.Annotations[configHash]] = len(pod.Status.ContainerStatuses) > 0 && pod.Status.ContainerStatuses[0].Ready
	}
	err = errors.New("the kubelet has not read its manifests")
	for _, pod := range wanted.Items {
		if hash := pod.Annotations[configHash]; hash != "" && pod.Labels["tier"] == "control-plane" {
			if err = nil; !ready[hash] {
				return fmt.Errorf("the pod %s is not Ready", pod.Name)
			}
		}
	}
	return err
}
