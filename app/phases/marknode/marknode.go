// Package marknode puts on a Node the labels, taints and annotation that say what it is.
package marknode

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/release"
)

// ControlPlaneRole is both the label and the default taint of a control plane.
const ControlPlaneRole = "node-role.kubernetes.io/control-plane"

const criSocketAnnotation = "kubeadm.alpha.kubernetes.io/cri-socket"

// ControlPlane labels and taints this node as a control plane. Its other taints stay.
func ControlPlane(ctx context.Context, cluster *kube.Cluster, cfg *kubeinit.ClusterRuntimeConfig) error {
	taints := cfg.Node.Taints
	if taints == nil {
		taints = []corev1.Taint{{Key: ControlPlaneRole, Effect: corev1.TaintEffectNoSchedule}}
	}
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: cfg.Node.Name}}
	return cluster.EditOnceMade(ctx, node, func() error {
		for _, label := range []string{ControlPlaneRole, corev1.LabelNodeExcludeBalancers} {
			if !metav1.HasLabel(node.ObjectMeta, label) {
				metav1.SetMetaDataLabel(&node.ObjectMeta, label, "")
			}
		}
		for _, taint := range taints {
			if i := slices.IndexFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.MatchTaint(&taint) }); i >= 0 {
				node.Spec.Taints[i].Value = taint.Value
			} else {
				node.Spec.Taints = append(node.Spec.Taints, taint)
			}
		}
		return nil
	})
}

// KeepsCRISocket reports whether this cluster's Nodes carry their CRI socket as an annotation.
// Newer clusters keep it in a file on each node.
func KeepsCRISocket(cfg *kubeinit.ClusterRuntimeConfig) bool {
	return !cfg.GateEnabled(release.NodeLocalCRISocket)
}

// CRISocket annotates the Node with its socket, for kubeadm's upgrade and reset to find.
func CRISocket(ctx context.Context, cluster *kube.Cluster, cfg *kubeinit.ClusterRuntimeConfig) error {
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: cfg.Node.Name}}
	return cluster.EditOnceMade(ctx, node, func() error {
		metav1.SetMetaDataAnnotation(&node.ObjectMeta, criSocketAnnotation, cfg.Node.CRISocket)
		return nil
	})
}

// DropCRISocket removes that annotation.
func DropCRISocket(ctx context.Context, cluster *kube.Cluster, cfg *kubeinit.ClusterRuntimeConfig) error {
	return Annotate(ctx, cluster, cfg.Node.Name, criSocketAnnotation, "")
}

// Annotate sets an annotation on a Node, or with an empty value removes it.
func Annotate(ctx context.Context, cluster *kube.Cluster, name, key, value string) error {
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}}
	return cluster.Edit(ctx, node, func() error {
		if value == "" {
			delete(node.Annotations, key)
		} else {
			metav1.SetMetaDataAnnotation(&node.ObjectMeta, key, value)
		}
		return nil
	})
}

// IsControlPlane reports whether a Node is marked as a control plane.
func IsControlPlane(node *corev1.Node) bool {
	return metav1.HasLabel(node.ObjectMeta, ControlPlaneRole)
}
