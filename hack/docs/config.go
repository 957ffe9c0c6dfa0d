package main

import (
	"cmp"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
)

const configIntroduction = "# Configuration\n\n" +
	"A file holds YAML or JSON documents in any order, each with an `apiVersion` and a `kind`. The kinds below\n" +
	"are `kubeadm.k8s.io/v1beta4`, for which v1beta3 is read too, except for [`Settings`](#settings) and [`Hosts`](#hosts), which are `" + configv1.APIVersion + "`.\n" +
	"`KubeletConfiguration` (`" + kubeinit.KubeletAPIVersion + "`) and\n" +
	"`KubeProxyConfiguration` (`" + kubeinit.KubeProxyAPIVersion + "`) are passed on to their components. Their field names and types are checked, and few of their values.\n\n" +
	"`kubeinit config validate` checks a file, and `kubeinit config schema` prints this page as a JSON schema for editors. See also [the examples](../examples/README.md).\n"

// configPage describes our own types, each once, in the order in which they are first mentioned.
type configPage struct {
	strings.Builder
	definitions map[string]*config.Schema
	mentioned   []mention
}

// mention is a type, with the defaults that it has where it was first mentioned.
type mention struct {
	name     string
	defaults map[string]any
}

func configReference() string {
	page := &configPage{definitions: config.NewSchema().Definitions}
	page.WriteString(configIntroduction)
	for _, kind := range config.Kinds() {
		if page.definition(kind) != nil {
			page.mentioned = append(page.mentioned, mention{kind, defaultsOf(kind)})
		}
	}
	for i := 0; i < len(page.mentioned); i++ {
		page.writeType(page.mentioned[i])
	}
	return page.String()
}

func (p *configPage) definition(name string) *config.Schema {
	return cmp.Or(p.definitions["v1beta4."+name], p.definitions["kubeinit."+name])
}

// defaultsOf returns a document with nothing but its defaults, whose errors do not matter.
func defaultsOf(kind string) kubeinit.Document {
	file := &config.File{Settings: configv1.Settings{CertificateRenewal: &configv1.CertificateRenewal{}, Backup: &configv1.Backup{}}}
	_, _ = file.Check(false, kind)
	data, _ := file.YAML(kind)
	document, _ := kubeinit.ParseDocument(data)
	return document
}

func (p *configPage) writeType(t mention) {
	schema := p.definition(t.name)
	fmt.Fprintf(p, "\n## %s\n\n%s\n\n| Field | Type | Default | Meaning |\n|---|---|---|---|\n", t.name, schema.Description)
	for _, name := range slices.Sorted(maps.Keys(schema.Properties)) {
		if name != "apiVersion" && name != "kind" {
			field := schema.Properties[name]
			fmt.Fprintf(p, "| `%s` | %s | %s | %s |\n", name, p.typeOf(field, t.defaults[name]), defaultText(t.defaults[name]), cell(field.Description))
		}
	}
}

func (p *configPage) typeOf(schema *config.Schema, fallback any) string {
	switch values, isMap := schema.AdditionalProperties.(*config.Schema); {
	case schema.AllOf != nil:
		return p.typeOf(schema.AllOf[0], fallback)
	case schema.Items != nil:
		if items, _ := fallback.([]any); len(items) > 0 {
			fallback = items[0]
		}
		return "list of " + p.typeOf(schema.Items, fallback)
	case isMap:
		return "map of " + p.typeOf(values, nil)
	case schema.Pattern != "":
		return "duration"
	case schema.Format != "":
		return "time"
	case schema.Ref == "":
		return schema.Type[0]
	}
	version, name, _ := strings.Cut(path.Base(schema.Ref), ".")
	if version != "v1beta4" && version != "kubeinit" {
		return "Kubernetes' " + name
	}
	if !slices.ContainsFunc(p.mentioned, func(m mention) bool { return m.name == name }) {
		defaults, _ := fallback.(map[string]any)
		p.mentioned = append(p.mentioned, mention{name, defaults})
	}
	return fmt.Sprintf("[%s](#%s)", name, strings.ToLower(name))
}

func defaultText(value any) string {
	switch value := value.(type) {
	case nil, map[string]any:
		return ""
	case []any:
		var items []string
		for _, item := range value {
			items = append(items, defaultText(item))
		}
		return strings.Join(items, ", ")
	}
	return fmt.Sprintf("`%v`", value)
}
