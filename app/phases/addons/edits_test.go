package addons

import (
	"errors"
	"testing"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/patches"
)

func podOf(t *testing.T, cluster *kube.Cluster, addon string) corev1.PodSpec {
	object, template := workload(addon)
	_, err := cluster.Get(t.Context(), object)
	expect.NoError(t, err)
	return template.Spec
}

func editPod(t *testing.T, cluster *kube.Cluster, addon string, edit func(*corev1.PodSpec)) {
	object, template := workload(addon)
	expect.NoError(t, cluster.Edit(t.Context(), object, func() error { edit(&template.Spec); return nil }))
}

// upgrade runs both addons' updates at a version, with a patch of CoreDNS if one is given.
func upgrade(t *testing.T, cluster *kube.Cluster, version, patchFile, patch string) *fake.Events {
	disk, cfg := &fake.Disk{}, fake.Config()
	cfg.Cluster.KubernetesVersion = version
	var set patches.Set
	if patch != "" {
		disk.Put("/patches/"+patchFile, patch)
		var err error
		set, err = patches.Load(t.Context(), disk, "/patches")
		expect.NoError(t, err)
	}
	ctx, events := fake.Record(t.Context())
	expect.NoError(t, errors.Join(EnsureCoreDNS(ctx, cluster, cfg, set, noWait), UpdateKubeProxy(ctx, cluster, cfg, nil, set)))
	return events
}

func TestAnUpgradeKeepsHandEdits(t *testing.T) {
	cluster, _ := fake.NewCluster()
	upgrade(t, cluster, "v1.34.3", "", "")
	edited := map[string]corev1.PodSpec{}
	for _, addon := range []string{CoreDNS, KubeProxy} {
		editPod(t, cluster, addon, func(pod *corev1.PodSpec) {
			c := &pod.Containers[0]
			c.Resources = corev1.ResourceRequirements{Limits: corev1.ResourceList{corev1.ResourceMemory: resource.MustParse("600Mi")}}
			c.Args, c.Command, c.Env = append(c.Args, "-quiet"), append(c.Command, "--v=2"), append(c.Env, corev1.EnvVar{Name: "GOGC", Value: "50"})
			c.VolumeMounts = append(c.VolumeMounts, corev1.VolumeMount{Name: "extra", MountPath: "/extra"})
			pod.Volumes = append(pod.Volumes, corev1.Volume{Name: "extra", VolumeSource: corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}})
			pod.Containers = append([]corev1.Container{{Name: "sidecar", Image: "sidecar"}}, pod.Containers...)
			pod.Tolerations, pod.Affinity, pod.NodeSelector = []corev1.Toleration{{Key: "infra"}}, nil, map[string]string{"pool": "infra"}
		})
		edited[addon] = podOf(t, cluster, addon)
	}
	role := &rbacv1.ClusterRole{ObjectMeta: metav1.ObjectMeta{Name: "system:coredns"}}
	expect.NoError(t, cluster.Edit(t.Context(), role, func() error {
		role.Rules = append(role.Rules, rbacv1.PolicyRule{Verbs: []string{"get"}, Resources: []string{"nodes"}})
		return nil
	}))

	expect.Equal(t, len(upgrade(t, cluster, "v1.35.0", "", "").Changes()), 2)
	for addon, want := range edited {
		got := podOf(t, cluster, addon)
		if image := &want.Containers[1].Image; len(got.Containers) == 2 && got.Containers[1].Image != *image {
			*image = got.Containers[1].Image
		} else {
			t.Errorf("%s has not got a new image", addon)
		}
		expect.Equal(t, got, want)
	}
	expect.Equal(t, upgrade(t, cluster, "v1.35.0", "", "").Changes(), nil)
}

func TestAnUpgradeBringsNewDefaults(t *testing.T) {
	upgraded, _ := fake.NewCluster()
	fresh, _ := fake.NewCluster()
	upgrade(t, upgraded, "v1.33.4", "", "")
	upgrade(t, upgraded, "v1.34.3", "", "")
	upgrade(t, fresh, "v1.34.3", "", "")
	expect.Equal(t, podOf(t, upgraded, CoreDNS), podOf(t, fresh, CoreDNS))
}

func TestAPatchDecidesItsFieldsUntilItIsRemoved(t *testing.T) {
	const file, patch = "corednsdeployment+json.yaml", `
- {op: add, path: /spec/template/spec/containers/0/args/-, value: -quiet}
- {op: add, path: /spec/template/spec/containers/0/env, value: [{name: A, value: patched}]}
- {op: add, path: /spec/template/spec/containers/-, value: {name: sidecar, image: sidecar}}
- {op: remove, path: /spec/template/spec/affinity}
- {op: replace, path: /spec/template/spec/containers/0/resources/limits/memory, value: 300Mi}`
	cluster, _ := fake.NewCluster()
	upgrade(t, cluster, "v1.34.3", "", "")
	byHand := func(pod *corev1.PodSpec) { pod.Containers[0].Env = []corev1.EnvVar{{Name: "B", Value: "by hand"}} }
	editPod(t, cluster, CoreDNS, byHand)
	want := podOf(t, cluster, CoreDNS)
	editPod(t, cluster, CoreDNS, func(pod *corev1.PodSpec) {
		pod.Containers[0].Resources.Limits[corev1.ResourceMemory] = resource.MustParse("600Mi")
	})

	expect.Contains(t, upgrade(t, cluster, "v1.34.3", file, patch).Text(event.Warned), "containers[coredns].resources.limits.memory")
	pod := podOf(t, cluster, CoreDNS)
	expect.Equal(t, []int{len(pod.Containers), len(pod.Containers[0].Args), len(pod.Containers[0].Env)}, []int{2, 3, 2})
	expect.Equal(t, pod.Containers[0].Resources.Limits.Memory().String(), "300Mi")
	expect.Equal(t, pod.Affinity, nil)
	expect.Equal(t, upgrade(t, cluster, "v1.34.3", file, patch).Changes(), nil)

	upgrade(t, cluster, "v1.34.3", "", "")
	expect.Equal(t, podOf(t, cluster, CoreDNS), want)
}
