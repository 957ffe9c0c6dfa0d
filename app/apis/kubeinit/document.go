package kubeinit

import (
	"encoding/json"
	"fmt"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	proxyconfig "k8s.io/kube-proxy/config/v1alpha1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"
	"sigs.k8s.io/yaml"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
)

// The apiVersions of the component documents.
const (
	KubeletAPIVersion   = "kubelet.config.k8s.io/v1beta1"
	KubeProxyAPIVersion = "kubeproxy.config.k8s.io/v1alpha1"
)

// Document is a KubeletConfiguration or KubeProxyConfiguration. It stays generic so that fields
// newer than our libraries reach the component.
type Document map[string]any

// ParseDocument reads one YAML or JSON document.
func ParseDocument(data []byte) (Document, error) {
	document := Document{}
	if err := yaml.Unmarshal(data, &document); err != nil {
		return nil, fmt.Errorf("read the component configuration: %w", err)
	}
	return document, nil
}

// Clone returns a deep copy, which is never nil.
func (d Document) Clone() Document {
	if d == nil {
		return Document{}
	}
	return runtime.DeepCopyJSON(d)
}

// Text returns the string at a path of fields, or "".
func (d Document) Text(fields ...string) string {
	text, _, _ := unstructured.NestedString(d, fields...)
	return text
}

// Flag returns the boolean in a field, or fallback if it is absent.
func (d Document) Flag(field string, fallback bool) bool {
	if value, set := d[field].(bool); set {
		return value
	}
	return fallback
}

// Number returns the integer in a field, or fallback if it is absent.
func (d Document) Number(field string, fallback int) int {
	switch value := d[field].(type) {
	case int64:
		return int(value)
	case float64:
		return int(value)
	}
	return fallback
}

// Meaning returns the document as canonical YAML, which is equal for any two documents that the component treats
// the same. It omits fields at their zero value, which kubeadm writes out.
func (d Document) Meaning() string {
	var filled, blank any = &kubeletconfig.KubeletConfiguration{}, &kubeletconfig.KubeletConfiguration{}
	if d.Text("kind") == v1beta4.KindKubeProxy {
		filled, blank = &proxyconfig.KubeProxyConfiguration{}, &proxyconfig.KubeProxyConfiguration{}
	}
	meaning := map[string]any(d.Clone())
	if convert(d, filled) == nil {
		var known, zero map[string]any
		if convert(filled, &known) == nil && convert(blank, &zero) == nil {
			normalise(meaning, known, zero)
		}
	}
	data, _ := yaml.Marshal(meaning)
	return string(data)
}

func convert(from, to any) error {
	data, err := json.Marshal(from)
	if err != nil {
		return err
	}
	return json.Unmarshal(data, to)
}

// normalise rewrites each field of written as it appears in known, and drops the fields that equal those in zero. known is the same
// document after a round trip through its Go type, and zero is an empty document of that type.
func normalise(written, known, zero map[string]any) {
	for name, value := range written {
		typed, isKnown := known[name]
		fields, isMap := value.(map[string]any)
		typedFields, _ := typed.(map[string]any)
		zeroFields, isStruct := zero[name].(map[string]any)
		switch {
		case isMap && isStruct:
			if normalise(fields, typedFields, zeroFields); len(fields) == 0 {
				delete(written, name)
			}
		case overridesDefault(name, value):
		case isKnown && fmt.Sprint(typed) == fmt.Sprint(zero[name]), !isKnown && isBlank(value):
			delete(written, name)
		case isKnown && !isMap:
			written[name] = typed
		}
	}
}

// overridesDefault reports whether an empty value means something other than an absent one. kubeadm
// writes an absent list as null, and an absent mapping that is not a struct as null or not at all.
func overridesDefault(name string, value any) bool {
	switch value := value.(type) {
	case []any:
		return len(value) == 0
	case map[string]any:
		// The kubelet has defaults for no other mapping.
		return len(value) == 0 && name == "evictionHard"
	}
	return false
}

func isBlank(value any) bool {
	switch fmt.Sprint(value) {
	case "", "0", "0s", "false", "<nil>", "map[]":
		return true
	}
	return false
}
