package controlplane_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"pgregory.net/rapid"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/internal/property"
	"github.com/kubeinit/kubeinit/app/phases/controlplane"
)

// write returns the component's manifest as it is on the host afterwards.
func write(t *testing.T, h *fake.Host, cfg *kubeinit.ClusterRuntimeConfig, component string) *corev1.Pod {
	t.Helper()
	expect.NoError(t, controlplane.Ensure(t.Context(), h.Host, cfg, component, controlplane.Options{Startup: 4 * time.Minute}))
	pod, err := podmanifest.Read(h.Host, component)
	expect.NoError(t, err)
	return pod
}

func command(pod *corev1.Pod) string { return strings.Join(pod.Spec.Containers[0].Command, " ") }

func TestRepeatedFlagsKeepTheirOrderAndItCounts(t *testing.T) {
	h, cfg := fake.NewHost(), fake.Config()
	for _, issuers := range [][2]string{{"https://new.example.com", "https://legacy.example.com"}, {"https://legacy.example.com", "https://new.example.com"}} {
		cfg.Cluster.APIServer.ExtraArgs = []v1beta4.Arg{{Name: "service-account-issuer", Value: issuers[0]}, {Name: "service-account-issuer", Value: issuers[1]}}
		flags := command(write(t, h, cfg, kubeinit.APIServer))
		expect.Contains(t, flags, "--service-account-issuer="+issuers[0]+" --service-account-issuer="+issuers[1])
		expect.Lacks(t, flags, "kubernetes.default.svc")
	}
}

func TestUsersTextStaysText(t *testing.T) {
	property.Check(t, func(r *rapid.T) {
		cfg, text := fake.Config(), rapid.StringMatching(`[ -~\n\tü]*`).Draw(r, "text")
		cfg.Cluster.Scheduler = v1beta4.Component{ExtraArgs: []v1beta4.Arg{{Name: "x", Value: text}}, ExtraEnvs: []corev1.EnvVar{{Name: "X", Value: text}}}
		pod := write(t, fake.NewHost(), cfg, kubeinit.Scheduler)
		expect.Equal(r, podmanifest.Flag(pod, "x"), text)
		expect.Equal(r, pod.Spec.Containers[0].Env, cfg.Cluster.Scheduler.ExtraEnvs)
	})
}

func TestTuningAppliesOnlyAtCreation(t *testing.T) {
	h, cfg, path := fake.NewHost(), fake.Config(), kubeinit.ManifestPath(kubeinit.ControllerManager)
	write(t, h, cfg, kubeinit.ControllerManager)
	expect.Contains(t, command(write(t, h, cfg, kubeinit.ControllerManager)), "--kube-api-burst=400 --kube-api-qps=200")
	untuned := strings.Replace(h.Disk.Text(path), "    - --kube-api-burst=400\n    - --kube-api-qps=200\n", "", 1)
	h.Disk.Put(path, untuned)
	expect.Lacks(t, command(write(t, h, cfg, kubeinit.ControllerManager)), "--kube-api-")
	expect.Equal(t, h.Disk.Text(path), untuned)
}

func TestWhatDiffersByRelease(t *testing.T) {
	for version, want := range map[string]string{
		"v1.31.4": "/healthz 10259 true", "v1.32.3": "/livez 10259 true", "v1.35.0": "/livez probe-port true", "v1.36.0": "/livez probe-port false", "v1.39.0": "/livez probe-port false",
	} {
		h, cfg := fake.NewHost(), fake.Config()
		cfg.Cluster.KubernetesVersion = version
		probe := write(t, h, cfg, kubeinit.Scheduler).Spec.Containers[0].LivenessProbe.HTTPGet
		flex := strings.Contains(write(t, h, cfg, kubeinit.ControllerManager).String(), "flexvolume-dir")
		expect.Equal(t, fmt.Sprint(version, " ", probe.Path, " ", probe.Port.String(), " ", flex), version+" "+want)
	}
}

func TestProbesFollowTheFlags(t *testing.T) {
	cfg := fake.Config()
	cfg.Cluster.Scheduler.ExtraArgs = []v1beta4.Arg{{Name: "secure-port", Value: "11259"}, {Name: "bind-address", Value: "::"}}
	container := write(t, fake.NewHost(), cfg, kubeinit.Scheduler).Spec.Containers[0]
	expect.Equal(t, container.Ports[0].ContainerPort, 11259)
	expect.Equal(t, container.LivenessProbe.HTTPGet.Host, "")
}

func TestProxySettingsAreInheritedUnlessReplaced(t *testing.T) {
	h, cfg := fake.NewHost(), fake.Config()
	h.Facts.Env = []string{"no_proxy=a", "HTTPS_PROXY=b", "HTTP_PROXY=", "HOME=/root"}
	cfg.Cluster.APIServer.ExtraEnvs = []corev1.EnvVar{{Name: "no_proxy", Value: "c"}}
	expect.Equal(t, write(t, h, cfg, kubeinit.APIServer).Spec.Containers[0].Env, []corev1.EnvVar{{Name: "HTTPS_PROXY", Value: "b"}, {Name: "no_proxy", Value: "c"}})
}

func TestAnExternalCATurnsTheSignerOff(t *testing.T) {
	h, cfg := fake.NewHost(), fake.Config()
	h.Disk.Put(cfg.CertPath("ca.crt"), "")
	expect.Contains(t, command(write(t, h, cfg, kubeinit.ControllerManager)), "--cluster-signing-cert-file= --cluster-signing-key-file= ")
}

func TestEveryFileThatAFlagNamesIsMounted(t *testing.T) {
	h, cfg := fake.NewHost(), fake.Config()
	cfg.Cluster.Etcd = v1beta4.Etcd{External: &v1beta4.ExternalEtcd{Endpoints: []string{"https://a"}, CAFile: "/etc/etcd/ca.pem", CertFile: "/etc/etcd/tls/c.pem", KeyFile: "/etc/etcd-key/k.pem"}}
	for _, component := range []string{kubeinit.APIServer, kubeinit.ControllerManager, kubeinit.Scheduler} {
		expect.Equal(t, podmanifest.UnmountedFiles(write(t, h, cfg, component)), nil)
	}
	cfg.Cluster.APIServer.ExtraArgs = []v1beta4.Arg{{Name: "audit-policy-file", Value: "/etc/kubernetes/pki-audit.yaml"}}
	expect.Equal(t, podmanifest.UnmountedFiles(write(t, h, cfg, kubeinit.APIServer)), cfg.Cluster.APIServer.ExtraArgs)
}
