package kubelet

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"pgregory.net/rapid"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/internal/property"
	"github.com/kubeinit/kubeinit/app/util/patches"
)

func renderedFiles(t *testing.T, h *fake.Host, cfg *kubeinit.ClusterRuntimeConfig, set patches.Set) map[string]string {
	t.Helper()
	inputs, err := files(t.Context(), h.Host, cfg, set)
	expect.NoError(t, err)
	expect.Equal(t, inputs[len(inputs)-1].Path, kubeinit.KubeletConfigFile)
	texts := map[string]string{}
	for _, file := range inputs {
		texts[file.Path] = string(file.Data)
	}
	return texts
}

func TestFilesByRelease(t *testing.T) {
	const instance = "containerRuntimeEndpoint: \"unix:///cri.sock\"\n"
	for version, want := range map[string][2]string{
		"v1.33.4": {"--container-runtime-endpoint=unix:///cri.sock --pod-infra-container-image=registry.k8s.io/pause:3.10", ""},
		"v1.34.3": {"--pod-infra-container-image=registry.k8s.io/pause:3.10.1", instance},
		"v1.35.0": {"", instance},
	} {
		cfg := fake.Config()
		cfg.Cluster.KubernetesVersion, cfg.Node.CRISocket = version, "unix:///cri.sock"
		texts := renderedFiles(t, fake.NewHost(), cfg, patches.Set{})
		expect.Equal(t, texts[kubeinit.KubeletFlagsFile], `KUBELET_KUBEADM_ARGS="`+want[0]+"\"\n")
		expect.Equal(t, texts[kubeinit.KubeletInstanceFile], want[1])
		expect.Equal(t, strings.Contains(texts[kubeinit.KubeletConfigFile], "cri.sock"), want[1] != "")
	}
}

func TestFilesOfAWorker(t *testing.T) {
	h, cfg := fake.NewHost(), fake.Config()
	cfg.LocalAPIEndpoint, cfg.Node.Name = v1beta4.APIEndpoint{}, "other"
	cfg.Node.Taints = []corev1.Taint{{Key: "a", Value: "b", Effect: "NoSchedule"}, {Key: "c", Effect: "NoExecute"}}
	h.Disk.Put("/patches/kubeletconfiguration.yaml", "{containerRuntimeEndpoint: patched, fieldOfTheFuture: 1}")
	set, err := patches.Load(t.Context(), h.Disk, "/patches")
	expect.NoError(t, err)
	texts := renderedFiles(t, h, cfg, set)
	expect.Contains(t, texts[kubeinit.KubeletFlagsFile], "--hostname-override=other", "--register-with-taints=a=b:NoSchedule,c:NoExecute")
	expect.Contains(t, texts[kubeinit.KubeletConfigFile], "containerRuntimeEndpoint: patched", "fieldOfTheFuture: 1")
}

// unescapeOnce takes one level of backslashes off, and splits at the unescaped characters in separators.
func unescapeOnce(text, separators string) []string {
	words := []string{""}
	for i := 0; i < len(text); i++ {
		if strings.IndexByte(separators, text[i]) >= 0 {
			words = append(words, "")
			continue
		}
		if text[i] == '\\' {
			i++
		}
		words[len(words)-1] += text[i : i+1]
	}
	return words
}

func TestFlagsSurviveTheEnvironmentFile(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		given := rapid.SliceOfN(rapid.StringMatching("--a=[a \t'\"\\\\$`#ü]*z"), 1, 3).Draw(t, "flags")
		quoted := unescapeOnce(string(environmentFile(given)), "\"$`")
		expect.Equal(t, len(quoted), 3)
		expect.Equal(t, unescapeOnce(quoted[1], " \t'\""), given)
	})
}

func TestFlagsMeaningHeedsOnlyTheOrderOfRepeats(t *testing.T) {
	meaning := func(flags ...string) string { return flagsMeaning(environmentFile(flags)) }
	expect.Equal(t, meaning("--b=1", "--a=1", "--a=2"), meaning("--a=1", "--a=2", "--b=1"))
	expect.Equal(t, meaning("--a=1\n"), meaning("--a=1"))
	expect.Lacks(t, meaning("--a=2", "--a=1"), meaning("--a=1", "--a=2"))
}

func TestArgsAreReadBack(t *testing.T) {
	h := fake.NewHost()
	awkward := []v1beta4.Arg{{Name: "a", Value: `two "words" $HOME \ 'x' ` + "`y`"}, {Name: "b", Value: "memory<5%,k=v"}, {Name: "c"}}
	for text, want := range map[string][]v1beta4.Arg{
		string(environmentFile(kubeinit.Flags(nil, awkward))):            awkward,
		"# by hand\r\nKUBELET_KUBEADM_ARGS=\"--v 2 --on --n='a b'\"\r\n": {{Name: "v", Value: "2"}, {Name: "on", Value: "true"}, {Name: "n", Value: "a b"}},
		"KUBELET_KUBEADM_ARGS=--v=2\n":                                   {{Name: "v", Value: "2"}},
		"KUBELET_KUBEADM_ARGS=\"\"\n":                                    nil,
	} {
		h.Disk.Put(kubeinit.KubeletFlagsFile, text)
		got, err := Args(h.Host)
		expect.NoError(t, err)
		expect.Equal(t, got, want)
	}
}
