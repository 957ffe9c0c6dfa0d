package hardening

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/yaml"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

func TestOnlyAStaticPodsProcessCounts(t *testing.T) {
	h := fake.NewHost()
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: kubeinit.Scheduler}, Spec: corev1.PodSpec{Containers: []corev1.Container{{Command: []string{"kube-scheduler", "--profiling=false"}}}}}
	expect.NoError(t, podmanifest.Write(t.Context(), h.Host, kubeinit.Scheduler, pod))
	run := func(pid, uid string, words ...string) (findings string) {
		h.Disk.Put("/proc/"+pid+"/cmdline", strings.Join(words, "\x00")+"\x00")
		h.Disk.Put("/proc/"+pid+"/cgroup", "0::/kubepods.slice/kubepods-pod"+uid+".slice/a.scope\n")
		return fmt.Sprint(Examine(h.Host, fake.Config()))
	}
	expect.Contains(t, run("7", "3ddef1fe_03f7_45f7_9f3f_634e63789962", "kube-scheduler"), "1.4.1 ok", "kube-scheduler failed it is not running")
	expect.Contains(t, run("8", strings.Repeat("a", 32), "/bin/kube-scheduler", "--profiling", "--bind-address", "0.0.0.0"),
		"1.4.1 failed in the running kube-scheduler, --profiling is true", "1.4.2 failed")
}

func TestRefusedManifests(t *testing.T) {
	var manifests []kube.Manifest
	add := func(format string, args ...any) {
		object := &unstructured.Unstructured{}
		expect.NoError(t, yaml.Unmarshal(fmt.Appendf(nil, format, args...), object))
		manifests = append(manifests, kube.Manifest{Unstructured: object})
	}
	add("{apiVersion: v1, kind: Namespace, metadata: {name: labelled, labels: {pod-security.kubernetes.io/enforce: privileged}}}")
	for _, namespace := range []string{"kube-flannel", "labelled", "storage"} {
		add("{apiVersion: apps/v1, kind: DaemonSet, metadata: {name: a, namespace: %s}, spec: {template: {spec: {hostNetwork: true}}}}", namespace)
	}
	add("{apiVersion: apps/v1, kind: Deployment, metadata: {name: plain}, spec: {template: {spec: {containers: [{name: a}]}}}}")
	expect.Equal(t, RefusedManifests(manifests), []string{"DaemonSet storage/a (host namespaces)"})
}
