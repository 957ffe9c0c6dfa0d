package podmanifest_test

import (
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"pgregory.net/rapid"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/internal/property"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

func newPod(component string) *corev1.Pod {
	return podmanifest.Spec{
		Name: component, Image: "image", CPU: "100m", Flags: []string{"--a=1", "--a-b=2", "--c=3"},
		Env:    []corev1.EnvVar{{Name: "A"}, {Name: "B"}},
		Mounts: []v1beta4.HostPathMount{podmanifest.Mount("x", "/x", "", true), podmanifest.Mount("y", "/y", "", true), podmanifest.Mount("x", "/z", "", false)},
	}.Pod(fake.Config().Release(), 95*time.Second)
}

func TestPod(t *testing.T) {
	container := newPod(kubeinit.Scheduler).Spec.Containers[0]
	expect.Equal(t, container.VolumeMounts, []corev1.VolumeMount{{Name: "x", MountPath: "/z"}, {Name: "y", MountPath: "/y", ReadOnly: true}})
	expect.Equal(t, container.StartupProbe.FailureThreshold, 10)
}

func TestAManifestThatMeansTheSameStaysByteForByte(t *testing.T) {
	path := kubeinit.ManifestPath(kubeinit.Scheduler)
	property.Check(t, func(r *rapid.T) {
		h, shuffled := fake.NewHost(), newPod(kubeinit.Scheduler)
		container := &shuffled.Spec.Containers[0]
		container.Command = slices.Concat(container.Command[:1], rapid.Permutation(container.Command[1:]).Draw(r, "flags"))
		container.Env = rapid.Permutation(container.Env).Draw(r, "env")
		container.VolumeMounts = rapid.Permutation(container.VolumeMounts).Draw(r, "mounts")
		data, err := kube.YAML(shuffled)
		expect.NoError(r, err)
		h.Disk.Put(path, string(data)+"status: {}\n")
		expect.NoError(r, podmanifest.Write(t.Context(), h.Host, kubeinit.Scheduler, newPod(kubeinit.Scheduler)))
		expect.Equal(r, h.Disk.Text(path), string(data)+"status: {}\n")
	})
}

func TestAChangeGivesANewHash(t *testing.T) {
	h, hashes := fake.NewHost(), map[string]bool{}
	h.Disk.Put(kubeinit.ManifestPath(kubeinit.Etcd), "spec: [")
	for _, image := range []string{"a", "b", "a"} {
		pod := newPod(kubeinit.Etcd)
		pod.Spec.Containers[0].Image = image
		expect.NoError(t, podmanifest.Write(t.Context(), h.Host, kubeinit.Etcd, pod))
		written, err := podmanifest.Read(h.Host, kubeinit.Etcd)
		expect.NoError(t, err)
		hashes[written.Annotations[podmanifest.HashAnnotation]] = true
	}
	expect.Equal(t, len(hashes), 2)
}
