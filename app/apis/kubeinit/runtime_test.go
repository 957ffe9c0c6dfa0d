package kubeinit_test

import (
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/internal/property"
	"github.com/kubeinit/kubeinit/app/util/pki"
	"github.com/kubeinit/kubeinit/app/util/release"
)

func TestFlagsKeepTheUsersOrderAndReplaceDefaults(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		name := rapid.SampledFrom([]string{"a", "a-b", "b", "c"})
		defaults := rapid.MapOf(name, rapid.Just("default")).Draw(t, "defaults")
		extra := rapid.SliceOf(rapid.Custom(func(t *rapid.T) v1beta4.Arg {
			return v1beta4.Arg{Name: name.Draw(t, "name"), Value: rapid.String().Draw(t, "value")}
		})).Draw(t, "extra")
		parsed := kubeinit.ParseFlags(kubeinit.Flags(defaults, extra))
		for _, name := range []string{"a", "a-b", "b", "c"} {
			other := func(arg v1beta4.Arg) bool { return arg.Name != name }
			want := slices.DeleteFunc(slices.Clone(extra), other)
			if len(want) == 0 && defaults[name] != "" {
				want = []v1beta4.Arg{{Name: name, Value: "default"}}
			}
			expect.Equal(t, slices.DeleteFunc(slices.Clone(parsed), other), want)
		}
	})
}

func TestEndpoint(t *testing.T) {
	for given, want := range map[string]string{"": fake.Address + ":8443", "api": "api:8443", "api:443": "api:443", "fd00::1": "[fd00::1]:8443", "[fd00::1]:443": "[fd00::1]:443"} {
		cfg := fake.Config()
		cfg.LocalAPIEndpoint.BindPort, cfg.Cluster.ControlPlaneEndpoint = 8443, given
		expect.Equal(t, cfg.Endpoint(), want)
	}
}

func TestServiceAddressesAreInTheFirstRange(t *testing.T) {
	for subnets, want := range map[string]string{"10.96.7.7/12": "10.96.0.1 10.96.0.10", "fd00:96::/112,10.96.0.0/12": "fd00:96::1 fd00:96::a", "10.0.0.240/28": "10.0.0.241 10.0.0.250"} {
		cfg := fake.Config()
		cfg.Cluster.Networking.ServiceSubnet = subnets
		expect.Equal(t, cfg.APIServiceAddress().String()+" "+cfg.DNSAddress().String(), want)
	}
}

func TestTheECDSAGateWinsOverTheAlgorithm(t *testing.T) {
	cfg := fake.Config()
	cfg.Cluster.EncryptionAlgorithm = string(pki.RSA4096)
	expect.Equal(t, cfg.KeyAlgorithm(), pki.RSA4096)
	cfg.Cluster.FeatureGates = map[string]bool{release.PublicKeysECDSA: true}
	expect.Equal(t, cfg.KeyAlgorithm(), pki.ECDSAP256)
}

func document(t *testing.T, text string) kubeinit.Document {
	t.Helper()
	parsed, err := kubeinit.ParseDocument([]byte(text))
	expect.NoError(t, err)
	return parsed
}

func TestComponentDefaultsGiveWayToTheUser(t *testing.T) {
	cfg := fake.Config()
	cfg.Cluster.KubernetesVersion = "v1.37.0"
	given := document(t, "{cgroupDriver: cgroupfs, healthzPort: 0, clusterDomain: '', rotateCertificates: false, authentication: {anonymous: {enabled: true}}}")
	cfg.Kubelet, cfg.KubeProxy = given, nil
	cfg.SetComponentDefaults()
	expect.Contains(t, cfg.Kubelet.Meaning(), "cgroupDriver: cgroupfs", "healthzPort: 0", "clusterDomain: cluster.local", "rotateCertificates: true", "anonymous:\n    enabled: true")
	expect.Equal(t, cfg.KubeProxy.Text("mode"), "iptables")
	expect.Equal(t, len(given), 5)
}

func TestDocumentMeaning(t *testing.T) {
	for pair, same := range map[string]bool{
		"{} | {syncFrequency: 0s, memorySwap: {}, logging: {flushFrequency: 0, verbosity: 0}, containerRuntimeEndpoint: ''}": true,
		"{runtimeRequestTimeout: 15m} | {runtimeRequestTimeout: 15m0s}":                                                      true,
		"{} | {failSwapOn: false}":                                                false,
		"{} | {evictionHard: {nodefs.available: '0'}}":                            false,
		"{} | {featureGates: {A: false}}":                                         false,
		"{} | {enforceNodeAllocatable: []}":                                       false,
		"{} | {evictionHard: {}}":                                                 false,
		"{} | {enforceNodeAllocatable: null, featureGates: {}, futureStruct: {}}": true,
		"{future: 1} | {future: 2}":                                               false,
		"{kind: KubeProxyConfiguration} | {kind: KubeProxyConfiguration, conntrack: {maxPerCore: null}, mode: ''}": true,
		"{kind: KubeProxyConfiguration} | {kind: KubeProxyConfiguration, conntrack: {maxPerCore: 0}}":              false,
	} {
		a, b, _ := strings.Cut(pair, " | ")
		if got := document(t, a).Meaning() == document(t, b).Meaning(); got != same {
			t.Errorf("%s: the same is %t", pair, got)
		}
	}
}
