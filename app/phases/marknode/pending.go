package marknode

import (
	"context"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// pendingAnnotation lists, on a Node, the parts of the stored configuration that it has yet to apply.
const pendingAnnotation = "kubeinit/needs-apply"

// The parts that can be pending.
const (
	PendingControlPlane = "control-plane"
	PendingKubelet      = "kubelet"
	PendingEndpoint     = "endpoint"
	PendingAgent        = "agent"
	PendingVirtualIP    = "virtual-ip"
	PendingTimers       = "timers"
)

// PendingRemoval is the prefix of a part that continues with CERTIFICATE=NAME. It stands for a name that was removed
// from the configuration, and that a control plane has yet to remove from that certificate.
const PendingRemoval = "remove-name:"

// Pending returns the parts of the stored configuration that a Node has yet to apply.
func Pending(node *corev1.Node) []string {
	return strings.FieldsFunc(node.Annotations[pendingAnnotation], func(r rune) bool { return r == ',' })
}

// MarkPending marks parts as pending on every Node but one. PendingControlPlane, PendingVirtualIP and PendingRemoval apply only to control planes.
func MarkPending(ctx context.Context, cluster *kube.Cluster, except string, parts []string) error {
	if len(parts) == 0 {
		return nil
	}
	nodes, err := kube.List[corev1.Node](ctx, cluster, "", metav1.ListOptions{})
	if err != nil {
		return err
	}
	for _, node := range nodes {
		add := slices.DeleteFunc(slices.Clone(parts), func(part string) bool {
			return !IsControlPlane(&node) && (part == PendingControlPlane || part == PendingVirtualIP || strings.HasPrefix(part, PendingRemoval))
		})
		if node.Name == except || len(add) == 0 {
			continue
		}
		if err := EditPending(ctx, cluster, node.Name, add, nil); err != nil && !apierrors.IsNotFound(err) {
			return err
		}
	}
	return nil
}

// EditPending adds pending parts to a Node and removes others. It keeps the rest, including any that another run has added meanwhile.
func EditPending(ctx context.Context, cluster *kube.Cluster, name string, add, remove []string) error {
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}}
	return cluster.Edit(event.Quiet(ctx), node, func() error {
		if parts := sets.List(sets.New(Pending(node)...).Insert(add...).Delete(remove...)); len(parts) > 0 {
			metav1.SetMetaDataAnnotation(&node.ObjectMeta, pendingAnnotation, strings.Join(parts, ","))
		} else {
			delete(node.Annotations, pendingAnnotation)
		}
		return nil
	})
}

// ClearPending notes that a Node matches the stored configuration.
//
// Deprecated: It also clears the parts that were noted after the caller read the Node. Use EditPending.
func ClearPending(ctx context.Context, cluster *kube.Cluster, name string) error {
	return Annotate(event.Quiet(ctx), cluster, name, pendingAnnotation, "")
}

// PendingNodes names the Nodes that have something to apply.
func PendingNodes(ctx context.Context, cluster *kube.Cluster) ([]string, error) {
	nodes, err := kube.List[corev1.Node](ctx, cluster, "", metav1.ListOptions{})
	names := []string{}
	for _, node := range nodes {
		if len(Pending(&node)) > 0 {
			names = append(names, node.Name)
		}
	}
	return names, err
}
