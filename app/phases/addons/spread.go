package addons

import (
	"context"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"github.com/kubeinit/kubeinit/app/util/kube"
)

// Placement is where the CoreDNS replicas are.
type Placement struct {
	// Nodes are the nodes that run a replica.
	Nodes []string
	// Movable is a replica that should move, because all replicas are on one node and another node could run it.
	Movable *corev1.Pod
	// Settled means that there is nothing to move, now or later: the replicas are on several nodes, or there is at most one.
	Settled bool
}

// FindCoreDNS returns where the CoreDNS replicas run.
func FindCoreDNS(ctx context.Context, cluster *kube.Cluster) (p Placement, err error) {
	deployment := &appsv1.Deployment{ObjectMeta: kube.System(CoreDNS)}
	if found, err := cluster.Get(ctx, deployment); !found || ptr.Deref(deployment.Spec.Replicas, 1) < 2 {
		return Placement{Settled: true}, err
	}
	pods, err := kube.List[corev1.Pod](ctx, cluster, metav1.NamespaceSystem, metav1.ListOptions{LabelSelector: metav1.FormatLabelSelector(deployment.Spec.Selector)})
	if err != nil {
		return p, err
	}
	pods = slices.DeleteFunc(pods, func(pod corev1.Pod) bool {
		return pod.DeletionTimestamp != nil || !slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
			return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
		})
	})
	for _, pod := range pods {
		p.Nodes = append(p.Nodes, pod.Spec.NodeName)
	}
	slices.Sort(p.Nodes)
	p.Nodes = slices.Compact(p.Nodes)
	if p.Settled = len(p.Nodes) > 1; p.Settled || len(pods) < 2 {
		return p, nil
	}
	nodes, err := kube.List[corev1.Node](ctx, cluster, "", metav1.ListOptions{LabelSelector: labels.Set(pods[0].Spec.NodeSelector).String()})
	if slices.ContainsFunc(nodes, func(node corev1.Node) bool { return node.Name != p.Nodes[0] && admits(&node, &pods[0]) }) {
		p.Movable = &pods[0]
	}
	return p, err
}

// admits reports whether a node can run the pod. It looks only at taints, which also mark a node that is cordoned or not ready.
func admits(node *corev1.Node, pod *corev1.Pod) bool {
	return !slices.ContainsFunc(node.Spec.Taints, func(taint corev1.Taint) bool {
		return taint.Effect != corev1.TaintEffectPreferNoSchedule && !slices.ContainsFunc(pod.Spec.Tolerations, func(toleration corev1.Toleration) bool {
			return toleration.ToleratesTaint(klog.Background(), &taint, false)
		})
	})
}
