package config_test

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"reflect"
	"strings"
	"testing"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/util/release"
)

func runtimeOf(t *testing.T, h *fake.Host, text string) *kubeinit.ClusterRuntimeConfig {
	t.Helper()
	file, err := config.Load("c.yaml", strings.NewReader(text))
	expect.NoError(t, err)
	cfg, err := file.Runtime(t.Context(), h.Host)
	expect.NoError(t, err)
	return cfg
}

func TestVersionComesFromTheFileThenTheManifestThenTheKubelet(t *testing.T) {
	h := fake.NewHost()
	version := func(text string) string { return runtimeOf(t, h, clusterHeader+text).Cluster.KubernetesVersion }
	h.Facts.Kubelet = ""
	expect.Equal(t, version(""), release.Default)
	h.Facts.Kubelet = "v1.33.2-eks-1"
	expect.Equal(t, version(""), "v1.33.2")
	h.Disk.Put(kubeinit.ManifestPath(kubeinit.APIServer), "spec: {containers: [{image: 'mirror:5000/kube-apiserver:v1.32.1_build.7@sha256:00'}]}")
	expect.Equal(t, version(""), "v1.32.1+build.7")
	expect.Equal(t, version("kubernetesVersion: 1.31.4"), "v1.31.4")
	expect.Equal(t, version("kubernetesVersion: release/v1.31.5"), "v1.31.5")
}

func TestNodeName(t *testing.T) {
	h := fake.NewHost()
	h.Facts.Name = "Worker-A"
	name := func(text string) string { return runtimeOf(t, h, initHeader+text).Node.Name }
	expect.Equal(t, name(""), "worker-a")
	expect.Equal(t, name("nodeRegistration: {name: Given}"), "given")
	expect.Equal(t, name("nodeRegistration: {name: given, kubeletExtraArgs: [{name: hostname-override, value: flag}]}"), "flag")
	h.Facts.Name = "lab_one"
	_, err := config.NodeName(h.Host, v1beta4.NodeRegistrationOptions{})
	expect.Error(t, err, "--node-name")
}

func TestAddressFollowsTheServiceRangesFamily(t *testing.T) {
	h := fake.NewHost()
	h.Facts.Addresses = append(h.Facts.Addresses, netip.MustParseAddr("2001:db8::10"))
	address := func(text string) string { return runtimeOf(t, h, text).LocalAPIEndpoint.AdvertiseAddress }
	expect.Equal(t, address(""), fake.Address)
	expect.Equal(t, address(clusterHeader+"networking: {serviceSubnet: 'fd00:96::/112'}"), "2001:db8::10")
	expect.Equal(t, address(initHeader+"localAPIEndpoint: {advertiseAddress: '::'}"), "2001:db8::10")
	expect.Equal(t, address(initHeader+"localAPIEndpoint: {advertiseAddress: '2001:DB8:0::7'}"), "2001:db8::7")
}

func TestRemovedAndContradictedGatesAreNotKept(t *testing.T) {
	cfg := runtimeOf(t, fake.NewHost(), clusterHeader+"kubernetesVersion: v1.36.0\nfeatureGates: {ControlPlaneKubeletLocalMode: true, NodeLocalCRISocket: false, RootlessControlPlane: false}")
	expect.Equal(t, cfg.Cluster.FeatureGates, map[string]bool{release.RootlessControlPlane: false})
	expect.Equal(t, cfg.GateEnabled(release.ControlPlaneKubeletLocalMode), true)
}

func TestCRISocket(t *testing.T) {
	h := fake.NewHost()
	socket := func(given string) string {
		found, err := config.CRISocket(t.Context(), h.Host, given)
		expect.NoError(t, err)
		return found
	}
	expect.Equal(t, socket(""), config.DefaultCRISocket)
	expect.Equal(t, socket("/run/crio/crio.sock"), "unix:///run/crio/crio.sock")
	h.Disk.Put("/var/run/containerd/containerd.sock", "")
	h.Disk.Put("/var/run/crio/crio.sock", "")
	_, err := config.CRISocket(t.Context(), h.Host, "")
	expect.Error(t, err, "several container runtimes")
	h.Disk.Put(kubeinit.KubeletFlagsFile, `KUBELET_KUBEADM_ARGS="--container-runtime-endpoint=unix:///own.sock"`)
	expect.Equal(t, socket(""), "unix:///own.sock")
}

// reach lists the type and text of every string that can be reached from v.
func reach(v reflect.Value, found *strings.Builder) {
	switch v.Kind() {
	case reflect.String:
		fmt.Fprintln(found, v.Type(), v.String())
	case reflect.Pointer, reflect.Interface:
		reach(v.Elem(), found)
	case reflect.Struct:
		for i := range v.NumField() {
			reach(v.Field(i), found)
		}
	case reflect.Slice, reflect.Map:
		for _, element := range v.Seq2() {
			reach(element, found)
		}
	}
}

func TestTheRuntimeConfigHoldsNoSecret(t *testing.T) {
	key := strings.Repeat("5e", 32)
	cfg := runtimeOf(t, fake.NewHost(), initHeader+"bootstrapTokens: [{token: "+fake.Token+"}]\ncertificateKey: '"+key+"'\nnodeRegistration: {name: reached}\n---\n"+
		joinHeader+"discovery: {tlsBootstrapToken: "+fake.Token+"}\ncontrolPlane: {certificateKey: '"+key+"'}")
	var found strings.Builder
	reach(reflect.ValueOf(cfg), &found)
	expect.Contains(t, found.String(), "string reached")
	expect.Lacks(t, found.String(), "0123456789abcdef", key, "Secret")
	_, err := json.Marshal(cfg)
	expect.Error(t, err, "not serialised")
}

func TestSecretsDoNotPrint(t *testing.T) {
	init := v1beta4.InitConfiguration{BootstrapTokens: []v1beta4.BootstrapToken{{Token: fake.Token}}, CertificateKey: "0123456789abcdef"}
	expect.Lacks(t, fmt.Sprintf("%v %+[1]v %#[1]v %q", init, init.CertificateKey), "0123456789abcdef")
}
