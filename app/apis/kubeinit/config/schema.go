package config

import (
	"cmp"
	"encoding/json"
	"path"
	"reflect"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	proxyconfig "k8s.io/kube-proxy/config/v1alpha1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/internal/v1beta3"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/util/pki"
)

// Schema is a JSON Schema of draft 7, which is the newest that editors widely read.
type Schema struct {
	Draft       string   `json:"$schema,omitempty"`
	Ref         string   `json:"$ref,omitempty"`
	Title       string   `json:"title,omitempty"`
	Description string   `json:"description,omitempty"`
	Type        []string `json:"type,omitempty"`
	Format      string   `json:"format,omitempty"`
	Pattern     string   `json:"pattern,omitempty"`
	Enum        []string `json:"enum,omitempty"`
	Required    []string `json:"required,omitempty"`

	Properties map[string]*Schema `json:"properties,omitempty"`
	// AdditionalProperties is false, or the *Schema of a map's values.
	AdditionalProperties any     `json:"additionalProperties,omitempty"`
	Items                *Schema `json:"items,omitempty"`

	AllOf       []*Schema          `json:"allOf,omitempty"`
	If          *Schema            `json:"if,omitempty"`
	Then        *Schema            `json:"then,omitempty"`
	Definitions map[string]*Schema `json:"definitions,omitempty"`
}

const durationPattern = `^[-+]?(0|(([0-9]+\.?[0-9]*|\.[0-9]+)(ns|us|µs|ms|s|m|h))+)$`

// NewSchema returns the schema of one document of a configuration file, of any kind and version that Load reads.
func NewSchema() *Schema {
	b := &schemaBuilder{definitions: map[string]*Schema{}, descriptions: map[string]map[string]string{
		reflect.TypeFor[v1beta4.Arg]().PkgPath(): v1beta4.Descriptions(), settingsType.PkgPath(): configv1.Descriptions(),
	}}
	kind, apiVersion := &Schema{}, &Schema{Enum: []string{v1beta4.APIVersion, v1beta3.APIVersion, kubeinit.KubeletAPIVersion, kubeinit.KubeProxyAPIVersion, configv1.APIVersion}}
	kind.Enum = Kinds()
	root := &Schema{
		Draft: "http://json-schema.org/draft-07/schema#", Title: "A document of a kubeadm configuration file", Type: []string{"object", "null"},
		Required: []string{"apiVersion", "kind"}, Properties: map[string]*Schema{"apiVersion": apiVersion, "kind": kind}, Definitions: b.definitions,
	}
	add := func(apiVersion string, types ...reflect.Type) {
		for _, t := range types {
			root.AllOf = append(root.AllOf, &Schema{Then: b.of(t), If: &Schema{
				Required:   root.Required,
				Properties: map[string]*Schema{"apiVersion": {Enum: []string{apiVersion}}, "kind": {Enum: []string{t.Name()}}},
			}})
		}
	}
	add(v1beta4.APIVersion, reflect.TypeFor[v1beta4.InitConfiguration](), reflect.TypeFor[v1beta4.ClusterConfiguration](),
		reflect.TypeFor[v1beta4.JoinConfiguration](), reflect.TypeFor[v1beta4.ResetConfiguration](), reflect.TypeFor[v1beta4.UpgradeConfiguration]())
	add(v1beta3.APIVersion, reflect.TypeFor[v1beta3.InitConfiguration](), reflect.TypeFor[v1beta3.ClusterConfiguration](), reflect.TypeFor[v1beta3.JoinConfiguration]())
	add(kubeinit.KubeletAPIVersion, reflect.TypeFor[kubeletconfig.KubeletConfiguration]())
	add(kubeinit.KubeProxyAPIVersion, reflect.TypeFor[proxyconfig.KubeProxyConfiguration]())
	add(configv1.APIVersion, settingsType, reflect.TypeFor[configv1.Hosts]())
	return root
}

var settingsType = reflect.TypeFor[configv1.Settings]()

type schemaBuilder struct {
	// descriptions holds the comments of our own packages, by import path.
	descriptions map[string]map[string]string
	definitions  map[string]*Schema
}

// of returns the schema of a Go type. Like Load, it allows null everywhere.
func (b *schemaBuilder) of(t reflect.Type) *Schema {
	for t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	nullable := func(name string) []string { return []string{name, "null"} }
	switch {
	case t == reflect.TypeFor[metav1.Duration]():
		return &Schema{Type: nullable("string"), Pattern: durationPattern}
	case t == reflect.TypeFor[metav1.Time]():
		return &Schema{Type: nullable("string"), Format: "date-time"}
	case reflect.PointerTo(t).Implements(reflect.TypeFor[json.Unmarshaler]()):
		return &Schema{Type: []string{"string", "number", "null"}}
	case t == reflect.TypeFor[corev1.PullPolicy]():
		return &Schema{Type: nullable("string"), Enum: []string{string(corev1.PullIfNotPresent), string(corev1.PullAlways), string(corev1.PullNever)}}
	}
	switch t.Kind() {
	case reflect.String:
		return &Schema{Type: nullable("string")}
	case reflect.Bool:
		return &Schema{Type: nullable("boolean")}
	case reflect.Float32, reflect.Float64:
		return &Schema{Type: nullable("number")}
	case reflect.Slice:
		return &Schema{Type: nullable("array"), Items: b.of(t.Elem())}
	case reflect.Map:
		return &Schema{Type: nullable("object"), AdditionalProperties: b.of(t.Elem())}
	case reflect.Struct:
		if t.Name() == "" {
			return b.object(t)
		}
		name := path.Base(t.PkgPath()) + "." + t.Name()
		if t.PkgPath() == settingsType.PkgPath() {
			name = "kubeinit." + t.Name()
		}
		if b.definitions[name] == nil {
			b.definitions[name] = b.object(t)
		}
		return &Schema{Ref: "#/definitions/" + name}
	}
	return &Schema{Type: nullable("integer")}
}

func (b *schemaBuilder) object(t reflect.Type) *Schema {
	object := &Schema{Type: []string{"object", "null"}, Description: b.describe(t, "", t.Name()), Properties: map[string]*Schema{}, AdditionalProperties: false}
	// A component's document may hold fields newer than our libraries.
	if strings.Contains(t.PkgPath(), "/config/") && t.PkgPath() != settingsType.PkgPath() {
		object.AdditionalProperties = nil
	}
	for _, field := range reflect.VisibleFields(t) {
		name := jsonName(field)
		if name == "" {
			continue
		}
		property, holder := b.of(field.Type), t
		if len(field.Index) > 1 {
			holder = t.FieldByIndex(field.Index[:len(field.Index)-1]).Type
		}
		// Draft 7 ignores keywords next to a $ref.
		if property.Ref != "" {
			property = &Schema{AllOf: []*Schema{property}}
		}
		property.Description = b.describe(holder, field.Name, name)
		if name == "encryptionAlgorithm" {
			for _, algorithm := range pki.Algorithms() {
				property.Enum = append(property.Enum, string(algorithm))
			}
		}
		object.Properties[name] = property
	}
	return object
}

// describe returns the comment of one of our types or fields, with the Go name replaced by the name that configuration files use.
func (b *schemaBuilder) describe(t reflect.Type, field, written string) string {
	return strings.Replace(b.descriptions[t.PkgPath()][strings.TrimSuffix(t.Name()+"."+field, ".")], cmp.Or(field, written), written, 1)
}
