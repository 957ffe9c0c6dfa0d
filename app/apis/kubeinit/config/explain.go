package config

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/cis"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// Setting is the released name of output/v1's Setting.
//
// Deprecated: use that type.
type Setting = output.Setting

// Explain lists each value of cfg together with its source. cfg must be what Runtime returned for this file.
func (f *File) Explain(cfg *kubeinit.ClusterRuntimeConfig) ([]output.Setting, error) {
	init := f.Init
	init.NodeRegistration, init.LocalAPIEndpoint = cfg.Node, cfg.LocalAPIEndpoint
	documents := map[string]any{v1beta4.KindInit: init, v1beta4.KindCluster: cfg.Cluster, v1beta4.KindKubelet: cfg.Kubelet, v1beta4.KindKubeProxy: cfg.KubeProxy}
	documents[configv1.KindSettings] = f.Settings
	var settings []output.Setting
	for _, kind := range Kinds() {
		var fields map[string]any
		data, err := json.Marshal(documents[kind])
		if err == nil {
			err = json.Unmarshal(data, &fields)
		}
		if err != nil {
			return nil, fmt.Errorf("encode the %s: %w", kind, err)
		}
		delete(fields, "apiVersion")
		delete(fields, "kind")
		flatten("", fields, func(field, value string) {
			setting := output.Setting{Kind: kind, Field: field, Value: event.Redact(value)}
			setting.Source, setting.Reason = f.origin(cfg, kind, field, value)
			settings = append(settings, setting)
		})
	}
	return settings, nil
}

// origin returns the source of a value and, if the profile set the value, the reason.
func (f *File) origin(cfg *kubeinit.ClusterRuntimeConfig, kind, field, value string) (source, reason string) {
	if f.gives(kind, field) {
		return f.source(kind, field), ""
	}
	// A value that is derived from a field of the Settings has the same source as that field.
	switch {
	case cfg.Settings.KubeletServingCerts && (field == "serverTLSBootstrap" || strings.HasPrefix(value, "--"+kubeinit.KubeletCAFlag+"=")):
		return f.origin(cfg, configv1.KindSettings, "kubeletServingCerts", "true")
	case cfg.Settings.EncryptSecrets && strings.HasPrefix(value, "--"+kubeinit.EncryptionFlag+"="):
		return f.origin(cfg, configv1.KindSettings, "encryptSecrets", "true")
	}
	if cis.IsOn(cfg) {
		if reason := cis.Explain(cfg, kind, field, value); reason != "" {
			return "profile", reason
		}
	}
	return f.source(kind, field), ""
}

// flatten visits the leaves of a JSON value. An extra argument or an environment variable counts as one leaf.
func flatten(field string, value any, visit func(field, value string)) {
	const masked = "<redacted>"
	list, _, _ := strings.Cut(field[strings.LastIndex(field, ".")+1:], "[")
	// Misspelt and malformed fields are listed too, so the match for this secret field is loose.
	if value != nil && strings.HasPrefix(strings.ToLower(list), "staticpodurlheader") {
		visit(field, masked)
		return
	}
	switch value := value.(type) {
	case nil:
	case []any:
		if len(value) == 0 {
			visit(field, "[]")
		}
		for i, item := range value {
			flatten(fmt.Sprintf("%s[%d]", field, i), item, visit)
		}
	case map[string]any:
		switch list {
		case "extraArgs", "kubeletExtraArgs":
			flag := fmt.Sprintf("--%s=", value["name"])
			// If the flag's name marks a secret, mask the whole value and not just its first word.
			if text := fmt.Sprint(value["value"]); strings.HasPrefix(event.Redact(flag+text), flag+masked) {
				visit(field, flag+masked)
			} else {
				visit(field, flag+text)
			}
		case "extraEnvs":
			// Mask every environment variable, because its name does not reliably tell whether it is a secret.
			visit(field, fmt.Sprintf("%s=%s", value["name"], masked))
		default:
			for _, name := range slices.Sorted(maps.Keys(value)) {
				flatten(strings.TrimPrefix(field+"."+name, "."), value[name], visit)
			}
		}
	case string:
		if list == "token" || list == "certificateKey" || list == "content" {
			value = masked
		}
		if value != "" {
			visit(field, value)
		}
	default:
		text, _ := json.Marshal(value)
		visit(field, string(text))
	}
}

func (f *File) source(kind, field string) string {
	for _, ancestor := range lineage(field) {
		if flag := f.flags[location{kind, ancestor}]; flag != "" {
			return flag
		}
	}
	line := f.lines[location{kind, field}]
	// v1beta3 has its arguments in a mapping.
	if list, _, indexed := strings.Cut(field, "Args["); line == 0 && indexed {
		line = f.lines[location{kind, list + "Args"}]
	}
	switch {
	case line != 0:
		return fmt.Sprintf("%s:%d", f.name, line)
	case field == "controlPlaneEndpoint":
		return f.source(configv1.KindSettings, "virtualIP")
	case field == "localAPIEndpoint.advertiseAddress" && f.AdvertiseNodeIP:
		return "--" + kubeinit.NodeIPFlag
	case slices.Contains([]string{"kubernetesVersion", "localAPIEndpoint.advertiseAddress", "nodeRegistration.name", "nodeRegistration.criSocket"}, field):
		return "host"
	}
	return "default"
}
