// Package kubelet configures and starts the kubelet, and makes sure that it gets a certificate of its own.
package kubelet

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"

	kubeletconfig "k8s.io/kubelet/config/v1beta1"
	"sigs.k8s.io/yaml"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/patches"
	"github.com/kubeinit/kubeinit/app/util/release"
)

// ResolvedConf lists the real name servers on a host where systemd-resolved stands in for them.
// Pods cannot reach its stub on the loopback.
const ResolvedConf = "/run/systemd/resolve/resolv.conf"

// Configuration returns this node's KubeletConfiguration: the cluster's, with what belongs to the host, patched.
func Configuration(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, set patches.Set) (kubeinit.Document, error) {
	document := cfg.Kubelet.Clone()
	// kubeadm stores this path for all nodes if the first one has systemd-resolved.
	if document.Text("resolvConf") == ResolvedConf && !h.Exists(ResolvedConf) {
		delete(document, "resolvConf")
	}
	if _, given := document["resolvConf"]; !given && h.Exists(ResolvedConf) {
		if resolved, err := h.Services.Status(ctx, "systemd-resolved"); err == nil && resolved.Running {
			document["resolvConf"] = ResolvedConf
		}
	}
	if cfg.GateEnabled(release.NodeLocalCRISocket) {
		document["containerRuntimeEndpoint"] = cfg.Node.CRISocket
	}
	return patches.Apply(set, patches.KubeletConfiguration, document, kubeletconfig.KubeletConfiguration{})
}

// files returns the kubelet's inputs. config.yaml is last: other tools take it as the sign of a configured node.
func files(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, set patches.Set) ([]host.File, error) {
	document, err := Configuration(ctx, h, cfg, set)
	if err != nil {
		return nil, err
	}
	configuration, err := yaml.Marshal(document)
	if err != nil {
		return nil, fmt.Errorf("encode the kubelet's configuration: %w", err)
	}
	inputs := []host.File{{Path: kubeinit.KubeletFlagsFile, Data: environmentFile(flags(h, cfg)), Mode: 0o644, Meaning: flagsMeaning}}
	if cfg.GateEnabled(release.NodeLocalCRISocket) {
		instance := fmt.Appendf(nil, "containerRuntimeEndpoint: %q\n", cfg.Node.CRISocket)
		inputs = append(inputs, host.File{Path: kubeinit.KubeletInstanceFile, Data: instance, Mode: 0o644, Meaning: documentMeaning})
	}
	return append(inputs, host.File{Path: kubeinit.KubeletConfigFile, Data: configuration, Mode: 0o644, Meaning: documentMeaning}), nil
}

func flags(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) []string {
	defaults := map[string]string{}
	if !cfg.GateEnabled(release.NodeLocalCRISocket) {
		defaults["container-runtime-endpoint"] = cfg.Node.CRISocket
	}
	if cfg.Release().KubeletTakesPauseFlag() {
		defaults["pod-infra-container-image"] = cfg.PauseImage()
	}
	if hostname, _ := h.Machine.Hostname(); strings.ToLower(hostname) != cfg.Node.Name {
		defaults["hostname-override"] = cfg.Node.Name
	}
	// A control plane is tainted afterwards, through the API.
	if !cfg.IsControlPlane() && len(cfg.Node.Taints) > 0 {
		taints := make([]string, len(cfg.Node.Taints))
		for i, taint := range cfg.Node.Taints {
			taints[i] = taint.ToString()
		}
		defaults["register-with-taints"] = strings.Join(taints, ",")
	}
	return kubeinit.Flags(defaults, cfg.Node.KubeletExtraArgs)
}

var (
	specialInWord   = regexp.MustCompile(`[\s'"\\]`)
	specialInQuotes = regexp.MustCompile("[\"\\\\$`]")
)

// environmentFile escapes twice, because systemd unescapes twice: when it reads the quoted value,
// and when it splits $KUBELET_KUBEADM_ARGS into words. Space at the end of a flag, such as the line
// end of a YAML block, is dropped, as it is under kubeadm.
func environmentFile(flags []string) []byte {
	words := make([]string, len(flags))
	for i, flag := range flags {
		words[i] = specialInWord.ReplaceAllString(strings.TrimSpace(flag), `\$0`)
	}
	return []byte(`KUBELET_KUBEADM_ARGS="` + specialInQuotes.ReplaceAllString(strings.Join(words, " "), `\$0`) + "\"\n")
}

var (
	escapedInQuotes = regexp.MustCompile("\\\\([\"\\\\$`])")
	escapedInWord   = regexp.MustCompile(`(?s)\\(.)|['"]`)
	word            = regexp.MustCompile(`(?s)(?:\\.|'[^']*'|"[^"]*"|\S)+`)
	assignment      = regexp.MustCompile(`(?ms)^KUBELET_KUBEADM_ARGS=(?:"((?:\\.|[^"])*)"|([^\n]*))`)
)

// Args reads back the flags with which the kubelet is started. One without a value is a switch, or has it in the next word.
func Args(h *host.Host) ([]v1beta4.Arg, error) {
	data, err := h.Read(kubeinit.KubeletFlagsFile)
	match := assignment.FindStringSubmatch(string(data))
	if match == nil {
		return nil, err
	}
	var args []v1beta4.Arg
	for _, text := range word.FindAllString(escapedInQuotes.ReplaceAllString(match[1]+strings.Trim(match[2], "'\r"), "$1"), -1) {
		text = escapedInWord.ReplaceAllString(text, "$1")
		name, value, assigned := strings.Cut(strings.TrimLeft(text, "-"), "=")
		switch {
		case !strings.HasPrefix(text, "-") && len(args) > 0:
			args[len(args)-1].Value = text
		case assigned:
			args = append(args, v1beta4.Arg{Name: name, Value: value})
		default:
			args = append(args, v1beta4.Arg{Name: name, Value: "true"})
		}
	}
	return args, nil
}

func flagsMeaning(data []byte) string {
	value := strings.TrimSuffix(strings.TrimPrefix(strings.TrimSpace(string(data)), `KUBELET_KUBEADM_ARGS="`), `"`)
	words := strings.Split(" "+value, " --")[1:]
	slices.SortStableFunc(words, func(a, b string) int {
		a, _, _ = strings.Cut(a, "=")
		b, _, _ = strings.Cut(b, "=")
		return strings.Compare(a, b)
	})
	if !strings.HasPrefix(value, "--") {
		return value + "\n"
	}
	return "--" + strings.Join(words, "\n--") + "\n"
}

func documentMeaning(data []byte) string {
	document, err := kubeinit.ParseDocument(data)
	if err != nil {
		return string(data)
	}
	return document.Meaning()
}
