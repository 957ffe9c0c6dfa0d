package kube

import (
	"fmt"
	"reflect"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/scheme"
	"sigs.k8s.io/yaml"

	"github.com/kubeinit/kubeinit/app/util/event"
)

// Object is a pointer to a Kubernetes object, such as *corev1.ConfigMap.
type Object interface {
	metav1.Object
	runtime.Object
}

// System returns the metadata that names an object in kube-system.
func System(name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Name: name, Namespace: metav1.NamespaceSystem}
}

func refTo(object Object) Ref {
	ref := Ref{Kind: object.GetObjectKind().GroupVersionKind(), Namespace: object.GetNamespace(), Name: object.GetName()}
	if kinds, _, err := scheme.Scheme.ObjectKinds(object); err == nil {
		ref.Kind = kinds[0]
	}
	return ref
}

func encode(object Object) (*unstructured.Unstructured, error) {
	fields, err := runtime.DefaultUnstructuredConverter.ToUnstructured(object)
	if err != nil {
		return nil, fmt.Errorf("encode %s: %w", refTo(object), err)
	}
	u := &unstructured.Unstructured{Object: fields}
	u.SetGroupVersionKind(refTo(object).Kind)
	u.Object = content(u)
	return u, nil
}

func decode(u *unstructured.Unstructured, into Object) error {
	reflect.ValueOf(into).Elem().SetZero()
	if err := runtime.DefaultUnstructuredConverter.FromUnstructured(u.Object, into); err != nil {
		return fmt.Errorf("decode %s: %w", refOf(u), err)
	}
	return nil
}

// YAML returns an object as a manifest.
func YAML(object Object) ([]byte, error) {
	u, err := encode(object)
	if err != nil {
		return nil, err
	}
	return yaml.Marshal(u.Object)
}

// covers reports whether live has every field of want, with the same value. Servers add defaults, so live may have more.
func covers(live, want any) bool {
	switch want := want.(type) {
	case map[string]any:
		fields, _ := live.(map[string]any)
		for name, value := range want {
			if !covers(fields[name], value) {
				return false
			}
		}
		return true
	case []any:
		items, _ := live.([]any)
		if len(items) != len(want) {
			return false
		}
		for i := range want {
			if !covers(items[i], want[i]) {
				return false
			}
		}
		return true
	case nil:
		return true
	}
	return live == want
}

// diff shows a change to anything but a Secret. before may be nil.
func diff(before, after *unstructured.Unstructured) string {
	if after.GetKind() == "Secret" {
		return ""
	}
	text := func(u *unstructured.Unstructured) string {
		if u == nil {
			return ""
		}
		data, _ := yaml.Marshal(content(u))
		return string(data)
	}
	return event.Diff(refOf(after).String(), text(before), text(after))
}
