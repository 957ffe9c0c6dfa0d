package patches_test

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/patches"
)

// patch applies files to a pod of etcd, and returns it with the warnings.
func patch(t *testing.T, files map[string]string) (*corev1.Pod, string, error) {
	disk := &fake.Disk{}
	for name, text := range files {
		disk.Put("/patches/"+name, text)
	}
	ctx, events := fake.Record(t.Context())
	set, err := patches.Load(ctx, disk, "/patches")
	if err != nil {
		return nil, "", err
	}
	pod := &corev1.Pod{Spec: corev1.PodSpec{Containers: []corev1.Container{{Name: "etcd", Image: "old", Command: []string{"etcd"}}}}}
	pod, err = patches.Apply(set, "etcd", pod, corev1.Pod{})
	return pod, events.Text(event.Warned), err
}

func TestKinds(t *testing.T) {
	const image = "spec: {containers: [{name: etcd, image: new}]}"
	kept, replaced := corev1.Container{Name: "etcd", Image: "new", Command: []string{"etcd"}}, corev1.Container{Name: "etcd", Image: "new"}
	for name, c := range map[string]struct {
		text string
		want corev1.Container
	}{
		"etcd.yaml":            {image, kept},
		"etcd1+strategic.yaml": {"\ufeff# From Windows.\r\n---\r\n" + image + "\r\n---\r\n", kept},
		"etcd+merge.yaml":      {image, replaced},
		"etcd+json.json":       {`[{"op": "replace", "path": "/spec/containers/0/image", "value": "new"}]`, kept},
	} {
		pod, _, err := patch(t, map[string]string{name: c.text})
		expect.NoError(t, err)
		expect.Equal(t, pod.Spec.Containers, []corev1.Container{c.want})
	}
}

func TestOrderAndTargets(t *testing.T) {
	add := func(flag string) string {
		return "- {op: add, path: /spec/containers/0/command/-, value: " + flag + "}\n"
	}
	pod, warnings, err := patch(t, map[string]string{
		"etcd2+json.yaml": add("c"), "etcd1+json.yaml": add("a") + "---\n" + add("b"), "kube-scheduler+json.yaml": add("other"),
		"etcd3+json.yml": add("misnamed"), ".etcd.yaml.swp": "", "empty/etcd.yaml": "",
	})
	expect.NoError(t, err)
	expect.Equal(t, pod.Spec.Containers[0].Command, []string{"etcd", "a", "b", "c"})
	expect.Contains(t, warnings, "/patches/etcd3+json.yml is not applied")
	expect.Lacks(t, warnings, ".swp", "empty")
}

func TestErrorsNameTheFile(t *testing.T) {
	for name, c := range map[string]struct{ text, want string }{
		"etcd+jsn.yaml":   {"{}", `the type "jsn" is not one of`},
		"etcd.json":       {"[]", "belongs in a file named +json"},
		"etcd+json.yaml":  {"- {op: remove, path: /spec/absent}", "apply the patch"},
		"etcd-type.yaml":  {"spec: {hostNetwork: maybe}", "hostNetwork"},
		"etcd-bad.yaml":   {"a: [", "yaml"},
		"etcd-large.yaml": {strings.Repeat("#", 1<<20+1), "larger than the limit of 1 MiB"},
		"etcd-alias.yaml": {"a: &a " + strings.Repeat("x", 1e6) + "\nb: [" + strings.Repeat("*a,", 5000) + "]", "with its aliases expanded"},
	} {
		_, _, err := patch(t, map[string]string{name: c.text})
		expect.Error(t, err, c.want)
		expect.Error(t, err, "/patches/"+name)
	}
}
