package marknode

import (
	"errors"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

func TestControlPlane(t *testing.T) {
	type taints = []corev1.Taint
	notReady := corev1.Taint{Key: "not-ready", Value: "old", Effect: corev1.TaintEffectNoSchedule}
	revalued := corev1.Taint{Key: "not-ready", Value: "new", Effect: corev1.TaintEffectNoSchedule}
	for name, c := range map[string]struct{ given, want taints }{
		"nil is the default": {nil, taints{notReady, {Key: ControlPlaneRole, Effect: corev1.TaintEffectNoSchedule}}},
		"empty is none":      {taints{}, taints{notReady}},
		"a value changes":    {taints{revalued}, taints{revalued}},
	} {
		t.Run(name, func(t *testing.T) {
			cluster, store := fake.NewCluster()
			cfg, ctx := fake.Config(), t.Context()
			cfg.Node.Taints = c.given
			node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: fake.NodeName, Labels: map[string]string{ControlPlaneRole: "true"}}, Spec: corev1.NodeSpec{Taints: taints{notReady}}}
			expect.NoError(t, cluster.Create(ctx, node))
			for range 2 {
				expect.NoError(t, errors.Join(ControlPlane(ctx, cluster, cfg), CRISocket(ctx, cluster, cfg)))
				expect.Equal(t, store.Writes(), 3)
			}
			_, err := cluster.Get(ctx, node)
			expect.NoError(t, err)
			expect.Equal(t, node.Spec.Taints, c.want)
			expect.Equal(t, node.Labels, map[string]string{ControlPlaneRole: "true", corev1.LabelNodeExcludeBalancers: ""})
			expect.Equal(t, node.Annotations, map[string]string{"kubeadm.alpha.kubernetes.io/cri-socket": cfg.Node.CRISocket})
		})
	}
}

func TestOnlyAPlanMarksAnAbsentNode(t *testing.T) {
	cluster, store := fake.NewCluster()
	expect.Error(t, ControlPlane(t.Context(), cluster, fake.Config()), "not found")
	ctx, events := fake.Record(t.Context())
	expect.NoError(t, ControlPlane(ctx, &kube.Cluster{Store: new(kube.Plan).Over(store)}, fake.Config()))
	expect.Contains(t, events.Text(event.Updated), "Node node-a", ControlPlaneRole)
	expect.Equal(t, store.Writes(), 0)
}
