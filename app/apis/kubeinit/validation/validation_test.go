package validation_test

import (
	"fmt"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/validation"
	"github.com/kubeinit/kubeinit/app/internal/expect"
)

// verdicts validates each document in cases. The map's value is the start of the one expected error, or "" if the document is valid.
func verdicts[T any, P interface {
	*T
	SetDefaults()
}](t *testing.T, validate func(P) []validation.Fault, cases map[string]string) {
	t.Helper()
	for text, want := range cases {
		document := P(new(T))
		expect.NoError(t, yaml.UnmarshalStrict([]byte(text), document))
		document.SetDefaults()
		var lines []string
		for _, fault := range validate(document) {
			lines = append(lines, fmt.Sprintf("%s%s: %s", map[bool]string{true: "warning "}[fault.Warning], fault.Field, fault.Message))
		}
		if got := strings.Join(lines, "\n"); len(lines) != min(len(want), 1) || !strings.HasPrefix(got, want) {
			t.Errorf("%s\ngives %q\nwant  %q", text, got, want)
		}
		expect.Lacks(t, strings.Join(lines, "\n"), "0123456789abcde")
	}
}

func TestCluster(t *testing.T) {
	const mask = "controllerManager: {extraArgs: [{name: %s, value: '%s'}]}\nnetworking: {podSubnet: '%s'}"
	verdicts(t, validation.Cluster, map[string]string{
		"{}":                             "",
		"kubernetesVersion: stable-1.34": "",
		"{kubernetesVersion: v1.33.4, encryptionAlgorithm: ECDSA-P384}": "warning encryptionAlgorithm: the kubeadm of Kubernetes v1.33.4",
		"kubernetesVersion: v1.37.0-rc.0":                               "",
		"kubernetesVersion: v1.38.0":                                    "warning kubernetesVersion: v1.38.0 is newer",
		"kubernetesVersion: v1.30.9":                                    "kubernetesVersion: v1.30.9 is older",
		"kubernetesVersion: v1.34":                                      `kubernetesVersion: "v1.34" is not a Kubernetes version`,
		"kubernetesVersion: ci/latest":                                  "kubernetesVersion: for a CI build",
		"controlPlaneEndpoint: API.example":                             "",
		"controlPlaneEndpoint: '[fd00::1]:1'":                           "",
		"controlPlaneEndpoint: lab_one:6443":                            `controlPlaneEndpoint: "lab_one" is neither`,
		"controlPlaneEndpoint: https://a:6443":                          `controlPlaneEndpoint: "https://a:6443" must be a host`,
		"controlPlaneEndpoint: a:65536":                                 "controlPlaneEndpoint: the port",

		"networking: {podSubnet: 10.80.0.1/12}":                          "",
		"networking: {serviceSubnet: '10.96.0.0/28, fd00::/108'}":        "",
		"networking: {serviceSubnet: 10.96.0.0/29}":                      "networking.serviceSubnet: 10.96.0.0/29 is too small",
		"networking: {serviceSubnet: 10.96.0.0/11}":                      "networking.serviceSubnet: 10.96.0.0/11 is too large",
		"networking: {serviceSubnet: '10.96.0.0/16,10.97.0.0/16'}":       "networking.serviceSubnet: give one range",
		"networking: {dnsDomain: a_b}":                                   "networking.dnsDomain",
		fmt.Sprintf(mask, "node-cidr-mask-size-ipv6", "96", "fd00::/80"): "",
		fmt.Sprintf(mask, "allocate-node-cidrs", "false", "10.0.0.0/25"): "",
		fmt.Sprintf(mask, "node-cidr-mask-size", "26", "10.0.0.0/25"):    "",
		fmt.Sprintf(mask, "node-cidr-mask-size", "x", "10.0.0.0/16"):     "controllerManager.extraArgs: node-cidr-mask-size must be a number",
		"networking: {podSubnet: 'fd00:244::/80', serviceSubnet: 'fd00:96::/112'}": "networking.podSubnet: fd00:244::/80 cannot be cut into the /64 that each node gets; " +
			"in controllerManager.extraArgs, set node-cidr-mask-size-ipv6 to between 80 and 96",

		"featureGates: {RootlessControlPlane: true}":                               "",
		"featureGates: {Foo: true}":                                                "featureGates.Foo: no such gate",
		"{kubernetesVersion: v1.35.0, featureGates: {NodeLocalCRISocket: false}}":  "",
		"{kubernetesVersion: v1.36.0, featureGates: {NodeLocalCRISocket: false}}":  "warning featureGates.NodeLocalCRISocket: is always true",
		"{kubernetesVersion: v1.37.0, featureGates: {NodeLocalCRISocket: true}}":   "warning featureGates.NodeLocalCRISocket: does not exist",
		"apiServer: {certSANs: ['*.example.com', '::1', Upper]}":                   "",
		"apiServer: {certSANs: [a, 'a:6443']}":                                     "apiServer.certSANs[1]",
		"scheduler: {extraArgs: [{name: --v, value: '1'}]}":                        "scheduler.extraArgs[0].name: write the flag without",
		"scheduler: {extraVolumes: [{name: a, hostPath: a, mountPath: /a}]}":       "scheduler.extraVolumes[0].hostPath",
		"scheduler: {extraEnvs: [{name: a, valueFrom: {secretKeyRef: {key: k}}}]}": "scheduler.extraEnvs[0].valueFrom",
		"imageRepository: https://mirror":                                          "imageRepository",
		"dns: {imageTag: 'a b'}":                                                   "dns.imageTag",
		"certificatesDir: pki":                                                     "certificatesDir",
		"encryptionAlgorithm: ed25519":                                             "encryptionAlgorithm",
		"certificateValidityPeriod: 100000h":                                       "warning certificateValidityPeriod",
		"caCertificateValidityPeriod: 0s":                                          "caCertificateValidityPeriod: must be longer",
		"etcd: {local: {}, external: {endpoints: ['http://a']}}":                   "etcd: give either",
		"etcd: {external: {endpoints: ['etcd:2379']}}":                             "",
		"{kubernetesVersion: v1.31.0, featureGates: {EtcdLearnerMode: false}}":     "warning featureGates.EtcdLearnerMode: false has no effect",
		"etcd: {external: {}}":                                                     "etcd.external.endpoints",
		"etcd: {external: {endpoints: ['192.0.2.1:2379']}}":                        "etcd.external.endpoints[0]: must be a URL",
		"etcd: {external: {endpoints: ['https://a:2379'], certFile: /client.crt}}": "etcd.external: give both",
	})
}

func TestInit(t *testing.T) {
	verdicts(t, validation.Init, map[string]string{
		"{}":                                     "",
		"bootstrapTokens: [{usages: [signing]}]": "",
		"bootstrapTokens: [{token: abcde.0123456789abcdef}]":               "bootstrapTokens[0].token: a token is",
		"bootstrapTokens: [{}, {usages: [all]}]":                           "bootstrapTokens[1].usages",
		"bootstrapTokens: [{groups: ['system:masters']}]":                  "bootstrapTokens[0].groups",
		"bootstrapTokens: [{ttl: -1s}]":                                    "bootstrapTokens[0].ttl",
		"bootstrapTokens: [{ttl: 1h, expires: 2030-01-01T00:00:00Z}]":      "bootstrapTokens[0].expires",
		"certificateKey: 0123456789abcdef":                                 "certificateKey",
		"localAPIEndpoint: {advertiseAddress: api.example.com}":            "localAPIEndpoint.advertiseAddress",
		"localAPIEndpoint: {advertiseAddress: 127.0.0.1}":                  "warning localAPIEndpoint.advertiseAddress",
		"localAPIEndpoint: {bindPort: 65536}":                              "localAPIEndpoint.bindPort",
		"nodeRegistration: {name: a_b}":                                    "nodeRegistration.name",
		"nodeRegistration: {criSocket: /run/crio/crio.sock}":               "",
		"nodeRegistration: {criSocket: 'tcp://a'}":                         "nodeRegistration.criSocket",
		`nodeRegistration: {kubeletExtraArgs: [{name: a, value: "b\nc"}]}`: "nodeRegistration.kubeletExtraArgs[0].value: must be one line",
		`nodeRegistration: {kubeletExtraArgs: [{name: a, value: "b\n"}]}`:  "",
		"timeouts: {discovery: 0s}":                                        "timeouts.discovery",
	})
}

func TestJoin(t *testing.T) {
	const byToken = "discovery: {bootstrapToken: {token: abcdef.0123456789abcdef, apiServerEndpoint: '%s', caCertHashes: [%s]}}"
	pin := "'sha256:" + strings.Repeat("a", 64) + "'"
	verdicts(t, validation.Join, map[string]string{
		"{}":                                "discovery: give either",
		fmt.Sprintf(byToken, "a:6443", pin): "",
		fmt.Sprintf(byToken, "a.example.com.:6443", pin):                               "",
		fmt.Sprintf(byToken, "a", pin):                                                 "discovery.bootstrapToken.apiServerEndpoint",
		fmt.Sprintf(byToken, "a:6443", ""):                                             "discovery.bootstrapToken.caCertHashes: a CA pin is required",
		fmt.Sprintf(byToken, "a:6443", "'sha256:0123'"):                                "discovery.bootstrapToken.caCertHashes[0]: a CA pin is sha256: followed by 64",
		"discovery: {file: {kubeConfigPath: 'http://a/b'}}":                            "discovery.file.kubeConfigPath",
		"discovery: {file: {kubeConfigPath: /a}, tlsBootstrapToken: 0123456789abcdef}": "discovery.tlsBootstrapToken",
	})
}

func TestResetAndUpgrade(t *testing.T) {
	verdicts(t, validation.Reset, map[string]string{"unmountFlags: [MNT_DETACH]": "", "unmountFlags: [lazy]": "unmountFlags[0]", "certificatesDir: pki": "certificatesDir"})
	verdicts(t, validation.Upgrade, map[string]string{"apply: {kubernetesVersion: v1.35.0, dryRun: true}": "", "node: {imagePullPolicy: Maybe}": "node.imagePullPolicy"})
}

func TestATokenThatOnlySignsGetsNoGroup(t *testing.T) {
	token := v1beta4.BootstrapToken{Usages: []string{"signing"}}
	token.SetDefaults()
	expect.Equal(t, token.Groups, nil)
}
