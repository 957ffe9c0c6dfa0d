package config_test

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"unicode/utf16"

	"pgregory.net/rapid"
	"sigs.k8s.io/yaml"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/property"
)

const (
	initHeader    = "apiVersion: kubeadm.k8s.io/v1beta4\nkind: InitConfiguration\n"
	clusterHeader = "apiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration\n"
	joinHeader    = "apiVersion: kubeadm.k8s.io/v1beta4\nkind: JoinConfiguration\n"
	kubeletHeader = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n"
)

func cleanDocuments() []string {
	return []string{
		initHeader + "bootstrapTokens:\n- token: abcdef.0123456789abcdef\n  ttl: 0s\nnodeRegistration:\n  name: a\n  taints: []\n",
		clusterHeader + "apiServer:\n  extraArgs:\n  - {name: v, value: \"2\"}\nscheduler:\n  extraArgs:\n  - {name: v, value: \"2\"}\nnetworking:\n  podSubnet: 10.244.0.0/16\n",
		kubeletHeader + "failSwapOn: false\nmaxPods: 250\n",
	}
}

// migrate returns what a file means, as `config migrate` prints it.
func migrate(text string) (string, error) {
	file, err := config.Load("c.yaml", strings.NewReader(text))
	if err != nil {
		return "", err
	}
	if _, err := file.Check(true, file.Documents()...); err != nil {
		return "", err
	}
	data, err := file.YAML(file.Documents()...)
	return string(data), err
}

func meaning(t expect.T, text string) string {
	t.Helper()
	migrated, err := migrate(text)
	expect.NoError(t, err)
	return migrated
}

func TestLoadReadsFilesAsPeopleWriteThem(t *testing.T) {
	want := meaning(t, strings.Join(cleanDocuments(), "---\n"))
	expect.Contains(t, want, "ttl: 0s", "taints: []", "maxPods: 250", "podSubnet: 10.244.0.0/16")
	property.Check(t, func(t *rapid.T) {
		text := rapid.SampledFrom([]string{"", "---\n", "# A comment.\n---\n", "\n\n---\n---\n", "%YAML 1.1\n---\n"}).Draw(t, "start")
		for _, document := range rapid.Permutation(cleanDocuments()).Draw(t, "order") {
			if indent := rapid.SampledFrom([]string{"none", "", "  ", "\t"}).Draw(t, "JSON indent"); indent != "none" {
				var value any
				expect.NoError(t, yaml.Unmarshal([]byte(document), &value))
				data, err := json.MarshalIndent(value, "", indent)
				expect.NoError(t, err)
				document = string(data) + "\n"
			}
			text += document + rapid.SampledFrom([]string{"---\n", "--- # Next.\n", "---\n\n# Empty.\n---\n", "...\n---\n", "---  \n"}).Draw(t, "separator")
		}
		if rapid.Bool().Draw(t, "CRLF") {
			text = strings.ReplaceAll(text, "\n", "\r\n")
		}
		switch rapid.SampledFrom([]string{"UTF-8", "BOM", "UTF-16"}).Draw(t, "encoding") {
		case "BOM":
			text = "\ufeff" + text
		case "UTF-16":
			var data []byte
			for _, unit := range utf16.Encode([]rune("\ufeff" + text)) {
				data = append(data, byte(unit), byte(unit>>8))
			}
			text = string(data)
		}
		expect.Equal(t, meaning(t, text), want)
	})
}

func TestLoadFollowsAnchors(t *testing.T) {
	const rest = "networking: {podSubnet: 10.244.0.0/16}\n"
	for _, text := range []string{
		"apiServer: &all {extraArgs: [{name: v, value: '2'}]}\nscheduler: *all\n",
		"apiServer: &all {extraArgs: [{name: v, value: '2'}]}\nscheduler: {<<: *all}\n",
		"apiServer: {extraArgs: [&v {name: v, value: '2'}]}\nscheduler: {extraArgs: [{name: v, <<: [*v, {name: w, value: '9'}]}]}\n",
	} {
		expect.Equal(t, meaning(t, clusterHeader+text+rest), meaning(t, cleanDocuments()[1]))
	}
}

func TestLoadReadsBooleansAsKubernetesDoes(t *testing.T) {
	expect.Contains(t, meaning(t, kubeletHeader+"failSwapOn: no\nserverTLSBootstrap: On\n"), "failSwapOn: false", "serverTLSBootstrap: true")
	expect.Contains(t, meaning(t, clusterHeader+"clusterName: no\n"), `clusterName: "no"`)
}

func TestLoadConvertsV1beta3(t *testing.T) {
	old := strings.ReplaceAll(clusterHeader+`apiServer: {timeoutForControlPlane: 9m, certSANs: [a], extraArgs: {b: "2", a: "1"}, extraVolumes: [{name: v, hostPath: /a, mountPath: /b}]}
dns: {imageTag: t}
etcd: {local: {dataDir: /d, imageRepository: r, extraArgs: {c: "3"}, peerCertSANs: [p], serverCertSANs: [s]}}
---
`+joinHeader+`discovery: {timeout: 7m, file: {kubeConfigPath: /f}}
nodeRegistration: {kubeletExtraArgs: {v: "2"}, ignorePreflightErrors: [Swap]}
controlPlane: {}
`, "v1beta4", "v1beta3")
	expect.Equal(t, meaning(t, old), meaning(t, initHeader+"timeouts: {controlPlaneComponentHealthCheck: 9m}\n---\n"+clusterHeader+
		`apiServer: {certSANs: [a], extraArgs: [{name: a, value: "1"}, {name: b, value: "2"}], extraVolumes: [{name: v, hostPath: /a, mountPath: /b}]}
dns: {imageTag: t}
etcd: {local: {dataDir: /d, imageRepository: r, extraArgs: [{name: c, value: "3"}], peerCertSANs: [p], serverCertSANs: [s]}}
---
`+joinHeader+`discovery: {file: {kubeConfigPath: /f}}
timeouts: {discovery: 7m}
nodeRegistration: {kubeletExtraArgs: [{name: v, value: "2"}], ignorePreflightErrors: [Swap]}
controlPlane: {}
`))
}

func TestMigrationKeepsAnyText(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		value := rapid.OneOf(rapid.StringMatching(`[ -~\n\tü]*`), rapid.SampledFrom([]string{"no", "010", "1e3", "~", "<<", "\n---\n", "1:30"})).Draw(t, "value")
		quoted, _ := json.Marshal(value)
		file, err := config.Load("c.yaml", strings.NewReader(meaning(t, clusterHeader+fmt.Sprintf("scheduler: {extraArgs: [{name: a, value: %s}]}", quoted))))
		expect.NoError(t, err)
		expect.Equal(t, file.Cluster.Scheduler.ExtraArgs, []v1beta4.Arg{{Name: "a", Value: value}})
	})
}

func invalidFiles() map[string]string {
	return map[string]string{
		clusterHeader + "networking:\n  podSubnt: a":                                         "c.yaml:4: networking.podSubnt: unknown field; did you mean podSubnet?",
		clusterHeader + "ClusterName: a":                                                     "c.yaml:3: ClusterName: unknown field; did you mean clusterName?",
		clusterHeader + "\"a\\e[2Jb\": 1":                                                    `c.yaml:3: "a\x1b[2Jb": unknown field`,
		clusterHeader + "clusterName: a\nclusterName: b":                                     "c.yaml:4: clusterName: is also given on line 3",
		clusterHeader + "kubernetesVersion: 1.34":                                            "c.yaml:3: kubernetesVersion: must be text; put it in quotes",
		clusterHeader + "certificateValidityPeriod: 1y":                                      "c.yaml:3: certificateValidityPeriod: must be a duration",
		clusterHeader + "---\n" + clusterHeader:                                              "c.yaml:5: kind: a second ClusterConfiguration; the first is on line 1",
		"```yaml\n" + clusterHeader:                                                          "c.yaml:1: not valid YAML: the line is a Markdown code fence",
		clusterHeader + "dns:\n\tdisabled: true":                                             "c.yaml:4: not valid YAML: the line is indented with a tab",
		clusterHeader + "dns: *absent":                                                       "c.yaml:3: not valid YAML: unknown anchor",
		clusterHeader + "dns:\u00a0{}\nproxy: {}":                                            "line 3 has a no-break space",
		clusterHeader + "dns:\n\u00a0\u00a0disabled: true":                                   `c.yaml:4: "\u00a0\u00a0disabled": unknown field`,
		initHeader + "nodeRegistration:\n  name: a\n  taints: []\n\tcriSocket: b":            "c.yaml:6: not valid YAML: the line is indented with a tab",
		clusterHeader + "dns: &a {imageTag: *a}":                                             "c.yaml:3: dns.imageTag: must be text",
		clusterHeader + "x: &a [*a]":                                                         "nested deeper than the limit",
		strings.Replace(clusterHeader, "Cluster", "Clustr", 1):                               `c.yaml:2: kind: unknown kind "ClustrConfiguration"; did you mean ClusterConfiguration?`,
		strings.Replace(clusterHeader, "v1beta4", "v1beta2", 1):                              `c.yaml:1: apiVersion: "kubeadm.k8s.io/v1beta2" is not supported`,
		strings.Replace(kubeletHeader, "v1beta1", "v1", 1):                                   "use kubelet.config.k8s.io/v1beta1",
		kubeletHeader + "maxPods: many":                                                      "c.yaml:3: maxPods: must be a number",
		"clusterName: a":                                                                     "c.yaml:1: each document needs a kind and an apiVersion",
		"- a\n- b":                                                                           "c.yaml:1: each document needs a kind and an apiVersion",
		initHeader + "localAPIEndpoint: {bindPort: 99999999999}":                             "c.yaml:3: localAPIEndpoint.bindPort: must be a number in range",
		initHeader + "nodeRegistration:\n  taints:\n  - key: a":                              `c.yaml:5: nodeRegistration.taints[0].effect: "" is not one of`,
		clusterHeader + "---\n" + initHeader + "a:\n  b: 1\n  c: 2\n  name: \"a\" b\n  d: 3": "c.yaml:9: not valid YAML",
	}
}

func TestErrorsPointIntoTheFile(t *testing.T) {
	for text, want := range invalidFiles() {
		_, err := migrate(text)
		expect.Contains(t, fmt.Sprint(err), want)
	}
}

func TestAValueOfTheWrongTypeIsOneError(t *testing.T) {
	_, err := migrate(joinHeader + "discovery: {file: {kubeConfigPath: [a]}}")
	expect.Equal(t, fmt.Sprint(err), "c.yaml:3: discovery.file.kubeConfigPath: must be text, not a list or a mapping")
}

func TestUnknownFieldsWarnOutsideAStrictCheck(t *testing.T) {
	file, err := config.Load("c.yaml", strings.NewReader(clusterHeader+"metadata: {name: config}\n---\n"+kubeletHeader+"fieldOfTheFuture: {a: 1}\n---\napiVersion: v1\nkind: Pod"))
	expect.NoError(t, err)
	warnings, err := file.Check(false, file.Documents()...)
	expect.NoError(t, err)
	expect.Equal(t, fmt.Sprint(warnings), `[c.yaml:3: metadata: unknown field c.yaml:7: fieldOfTheFuture: unknown field c.yaml:10: kind: "Pod" documents are not used]`)
	expect.Equal(t, fmt.Sprint(file.Kubelet["fieldOfTheFuture"]), "map[a:1]")
}

// FuzzLoad checks that no file causes a panic, and that migrating a sound one twice is the same as once.
func FuzzLoad(f *testing.F) {
	for _, text := range slices.Concat(cleanDocuments(), []string{strings.ReplaceAll(cleanDocuments()[0], "v1beta4", "v1beta3"),
		joinHeader + "discovery: {file: {kubeConfigPath: /f}}\ncontrolPlane: {}", strings.Replace(joinHeader, "Join", "Upgrade", 1) + "diff: {contextLines: 3}"}) {
		f.Add(text)
	}
	for text := range invalidFiles() {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if once, err := migrate(text); err == nil {
			expect.Equal(t, meaning(t, once), once)
		}
	})
}
