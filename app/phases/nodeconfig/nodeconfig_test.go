package nodeconfig

import (
	"errors"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/phases/addons"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/phases/uploadconfig"
	"github.com/kubeinit/kubeinit/app/util/patches"
)

// configure writes the kubelet's files and the manifests of cfg to a host.
func configure(t *testing.T, h *fake.Host, cfg *kubeinit.ClusterRuntimeConfig) *fake.Host {
	t.Helper()
	expect.NoError(t, kubelet.Configure(t.Context(), h.Host, cfg, patches.Set{}))
	pods, err := StaticPods(h.Host, cfg, patches.Set{}, 7*time.Minute)
	expect.NoError(t, err)
	for _, pod := range pods {
		expect.NoError(t, podmanifest.Write(t.Context(), h.Host, pod.Name, pod))
	}
	return h
}

func readBack(t *testing.T, h *fake.Host) *kubeinit.ClusterRuntimeConfig {
	t.Helper()
	cfg, err := FromHost(t.Context(), h.Host)
	expect.NoError(t, err)
	return cfg
}

func workerConfig() *kubeinit.ClusterRuntimeConfig {
	cfg := fake.Config()
	cfg.LocalAPIEndpoint = v1beta4.APIEndpoint{}
	return cfg
}

func editManifest(t *testing.T, h *fake.Host, component, from, to string) {
	t.Helper()
	path := kubeinit.ManifestPath(component)
	expect.Contains(t, h.Disk.Text(path), from)
	h.Disk.Put(path, strings.Replace(h.Disk.Text(path), from, to, 1))
}

func TestAControlPlaneIsReadBack(t *testing.T) {
	want := fake.Config()
	want.Node.Name, want.LocalAPIEndpoint = "renamed", v1beta4.APIEndpoint{AdvertiseAddress: "192.0.2.77", BindPort: 8443}
	want.Cluster.KubernetesVersion, want.Cluster.CertificatesDir, want.Cluster.Networking.ServiceSubnet = "v1.33.4", "/srv/pki", "10.7.0.0/16"
	want.Kubelet["maxPods"] = int64(42)
	got := readBack(t, configure(t, fake.NewHost(), want))
	expect.Equal(t, got.LocalAPIEndpoint, want.LocalAPIEndpoint)
	expect.Equal(t, []string{got.Node.Name, got.Cluster.KubernetesVersion, got.Cluster.CertificatesDir, got.Cluster.Networking.ServiceSubnet},
		[]string{"renamed", "v1.33.4", "/srv/pki", "10.7.0.0/16"})
	expect.Equal(t, got.Kubelet.Number("maxPods", 0), 42)
	expect.Equal(t, got.Cluster.Etcd.External, nil)
}

func TestADamagedManifestDoesNotBringBackTheDefaults(t *testing.T) {
	want := fake.Config()
	want.LocalAPIEndpoint.BindPort, want.Cluster.CertificatesDir = 8443, "/srv/pki"
	want.Cluster.Networking.PodSubnet, want.Cluster.Networking.ServiceSubnet = "10.244.0.0/16", "10.7.0.0/16"
	h := configure(t, fake.NewHost(), want)
	expect.NoError(t, certs.Table()[0].Ensure(t.Context(), h.Host, want))
	for _, file := range kubeconfig.Table() {
		expect.NoError(t, file.Ensure(t.Context(), h.Host, want, kubeinit.KubernetesDir))
	}
	for _, damaged := range []string{"", "spec: [", "kind: Pod"} {
		h.Disk.Put(kubeinit.ManifestPath(kubeinit.APIServer), damaged)
		got := readBack(t, h)
		expect.Equal(t, got.LocalAPIEndpoint, want.LocalAPIEndpoint)
		expect.Equal(t, []string{got.Cluster.CertificatesDir, got.Cluster.Networking.ServiceSubnet}, []string{"/srv/pki", "10.7.0.0/16"})
	}
}

func TestTheEndpointIsTheAnnotationsAndElseTheFlags(t *testing.T) {
	cfg := fake.Config()
	cfg.Cluster.APIServer.ExtraArgs = []v1beta4.Arg{{Name: "advertise-address", Value: "192.0.2.99"}, {Name: "secure-port", Value: "9443"}}
	h := configure(t, fake.NewHost(), cfg)
	expect.Equal(t, readBack(t, h).LocalAPIEndpoint, cfg.LocalAPIEndpoint)
	editManifest(t, h, kubeinit.APIServer, "advertise-address.endpoint", "other")
	expect.Equal(t, readBack(t, h).LocalAPIEndpoint, v1beta4.APIEndpoint{AdvertiseAddress: "192.0.2.99", BindPort: 9443})
}

func TestExternalEtcdIsToldFromALostManifest(t *testing.T) {
	cfg := fake.Config()
	cfg.Cluster.Etcd = v1beta4.Etcd{External: &v1beta4.ExternalEtcd{
		Endpoints: []string{"https://a:2379", "https://b:2379"}, CAFile: "/etcd/ca.crt", CertFile: "/etcd/client.crt", KeyFile: "/etcd/client.key",
	}}
	expect.Equal(t, readBack(t, configure(t, fake.NewHost(), cfg)).Cluster.Etcd, cfg.Cluster.Etcd)

	h := configure(t, fake.NewHost(), fake.Config())
	h.Disk.Put("/etc/kubernetes/pki/etcd/server.crt", "a certificate")
	expect.NoError(t, h.Disk.RemoveAll(kubeinit.ManifestPath(kubeinit.Etcd)))
	expect.Equal(t, readBack(t, h).Cluster.Etcd.External, nil)
}

func TestTheRoleFollowsFromTheManifests(t *testing.T) {
	expect.Equal(t, readBack(t, configure(t, fake.NewHost(), workerConfig())).IsControlPlane(), false)
	h := configure(t, fake.NewHost(), fake.Config())
	expect.NoError(t, h.Disk.RemoveAll(kubeinit.ManifestPath(kubeinit.APIServer)))
	expect.Equal(t, readBack(t, h).IsControlPlane(), true)
}

func TestTheNameIsTheCertificatesAfterTheHostIsRenamed(t *testing.T) {
	h, cfg := configure(t, fake.NewHost(), workerConfig()), fake.Config()
	expect.NoError(t, certs.Table()[0].Ensure(t.Context(), h.Host, cfg))
	for _, file := range kubeconfig.Table() {
		expect.NoError(t, file.Ensure(t.Context(), h.Host, cfg, kubeinit.KubernetesDir))
	}
	h.Facts.Name = "renamed"
	expect.Equal(t, readBack(t, h).Node.Name, fake.NodeName)
}

func TestUnreadableKubeletFlagsAreAnError(t *testing.T) {
	h := configure(t, fake.NewHost(), workerConfig())
	h.Disk.Fail = fake.FailOn(fake.Read, kubeinit.KubeletFlagsFile, errors.New("injected failure"))
	_, err := FromHost(t.Context(), h.Host)
	expect.Error(t, err, "injected failure")
}

func TestStoredJoinsTheClustersPartAndTheNodes(t *testing.T) {
	ctx, uploaded := t.Context(), fake.Config()
	cluster, store := fake.NewCluster()
	_, err := Stored(ctx, cluster, uploaded)
	expect.Equal(t, errors.Is(err, uploadconfig.ErrNotStored), true)

	uploaded.Cluster.ClusterName, uploaded.Kubelet["maxPods"], uploaded.KubeProxy["mode"] = "stored", int64(42), "nftables"
	expect.NoError(t, errors.Join(uploadconfig.Cluster(ctx, cluster, uploaded), uploadconfig.Kubelet(ctx, cluster, uploaded)))
	local := fake.Config()
	local.Node.Name, local.LocalAPIEndpoint.BindPort = "second", 8443
	stored := func(local *kubeinit.ClusterRuntimeConfig) *kubeinit.ClusterRuntimeConfig {
		cfg, err := Stored(ctx, cluster, local)
		expect.NoError(t, err)
		return cfg
	}
	cfg := stored(local)
	expect.Equal(t, []string{cfg.Cluster.ClusterName, cfg.Node.Name}, []string{"stored", "second"})
	expect.Equal(t, cfg.LocalAPIEndpoint, local.LocalAPIEndpoint)
	expect.Equal(t, cfg.Kubelet.Number("maxPods", 0), 42)
	expect.Equal(t, cfg.KubeProxy == nil, true)

	expect.NoError(t, addons.EnsureKubeProxy(ctx, cluster, uploaded, nil, patches.Set{}))
	expect.Equal(t, stored(local).KubeProxy.Text("mode"), "nftables")

	// A worker may not read kube-proxy's settings, and does not ask.
	store.Fail = fake.FailOn(fake.Read, "ConfigMap kube-system/kube-proxy", errors.New("injected failure"))
	expect.Equal(t, stored(workerConfig()).KubeProxy == nil, true)
	_, err = Stored(ctx, cluster, local)
	expect.Error(t, err, "injected failure")
}

func TestStartupAndImage(t *testing.T) {
	h := configure(t, fake.NewHost(), fake.Config())
	expect.Equal(t, Startup(h.Host, time.Minute), 7*time.Minute)
	expect.Equal(t, Image(h.Host, kubeinit.Scheduler), "registry.k8s.io/kube-scheduler:"+fake.Version)
	for _, manifest := range []string{"", "{", "spec: {containers: []}"} {
		h.Disk.Put(kubeinit.ManifestPath(kubeinit.Scheduler), manifest)
		expect.Equal(t, Startup(h.Host, time.Minute), time.Minute)
		expect.Equal(t, Image(h.Host, kubeinit.Scheduler), "")
		expect.Equal(t, Environ(h.Host, fake.Config()), nil)
	}
}

func TestEnvironIsOnlyWhatTheShellGave(t *testing.T) {
	h, cfg := fake.NewHost(), fake.Config()
	h.Facts.Env = []string{"HTTPS_PROXY=http://proxy.example.com", "no_proxy=example.com", "HOME=/root"}
	cfg.Cluster.Scheduler.ExtraEnvs = []corev1.EnvVar{{Name: "HTTP_PROXY", Value: "http://configured.example.com"}}
	expect.Equal(t, Environ(configure(t, h, cfg).Host, cfg), h.Facts.Env[:2])
}

func TestOnlyAChangeOfMeaningIsAnEdit(t *testing.T) {
	h, path := configure(t, fake.NewHost(), fake.Config()), kubeinit.ManifestPath(kubeinit.Scheduler)
	type state struct{ Unedited, Known, SameText bool }
	written, err := Manifest(h.Host, kubeinit.Scheduler)
	expect.NoError(t, err)
	look := func() state {
		unedited, known := Unedited(h.Host, path)
		text, err := Manifest(h.Host, kubeinit.Scheduler)
		expect.NoError(t, err)
		return state{unedited, known, text == written}
	}
	editManifest(t, h, kubeinit.Scheduler, "    - --leader-elect=true\n", "")
	expect.Equal(t, look(), state{Known: true})
	editManifest(t, h, kubeinit.Scheduler, "    - kube-scheduler\n", "    - kube-scheduler\n    # Moved up.\n    - --leader-elect=true\n")
	expect.Equal(t, look(), state{Unedited: true, Known: true, SameText: true})
	// kubeadm writes no hash.
	editManifest(t, h, kubeinit.Scheduler, podmanifest.HashAnnotation, "#")
	expect.Equal(t, look(), state{SameText: true})

	_, known := Unedited(h.Host, kubeinit.KubeletConfigFile)
	expect.Equal(t, known, false)
	h.Disk.Put(path, "{")
	_, err = Manifest(h.Host, kubeinit.Scheduler)
	expect.Error(t, err, path)
}

func TestStaticPodsArePatchedAndNotWritten(t *testing.T) {
	h := fake.NewHost()
	render := func(patch string) ([]*corev1.Pod, error) {
		h.Disk.Put("/patches/etcd+json.json", patch)
		set, err := patches.Load(t.Context(), h.Files, "/patches")
		expect.NoError(t, err)
		return StaticPods(h.Host, fake.Config(), set, time.Minute)
	}
	pods, err := render(`[{"op": "add", "path": "/metadata/labels/patched", "value": "here"}]`)
	expect.NoError(t, err)
	var names []string
	for _, pod := range pods {
		names = append(names, strings.TrimSpace(pod.Name+" "+pod.Labels["patched"]))
	}
	expect.Equal(t, names, []string{kubeinit.APIServer, kubeinit.ControllerManager, kubeinit.Scheduler, "etcd here"})
	expect.Equal(t, h.Exists(kubeinit.ManifestsDir), false)

	_, err = render(`[{"op": "remove", "path": "/spec/absent"}]`)
	expect.Error(t, err, "etcd+json.json")
}
