package marknode

import (
	"context"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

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
)

// Pending returns the parts of the stored configuration that a Node has yet to apply.
func Pending(node *corev1.Node) []string {
	return strings.FieldsFunc(node.Annotations[pendingAnnotation], func(r rune) bool { return r == ',' })
}

// MarkPending notes parts on each Node but one. PendingControlPlane is for control planes alone.
func MarkPending(ctx context.Context, cluster *kube.Cluster, except string, parts []string) error {
	if len(parts) == 0 {
		return nil
	}
	nodes, err := kube.List[corev1.Node](ctx, cluster, "", metav1.ListOptions{})
	if err != nil {
		return err
	}
	for _, node := range nodes {
		pending := slices.DeleteFunc(slices.Concat(Pending(&node), parts), func(part string) bool { return part == PendingControlPlane && !IsControlPlane(&node) })
		if slices.Sort(pending); node.Name == except || len(pending) == 0 {
			continue
		}
		if err := Annotate(event.Quiet(ctx), cluster, node.Name, pendingAnnotation, strings.Join(slices.Compact(pending), ",")); err != nil && !apierrors.IsNotFound(err) {
			return err
		}
	}
	return nil
}

// ClearPending notes that a Node matches the stored configuration.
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
