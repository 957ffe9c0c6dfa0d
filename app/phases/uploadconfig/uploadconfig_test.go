package uploadconfig_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/phases/uploadconfig"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// upload returns the text of the changes that it made.
func upload(t *testing.T, cluster *kube.Cluster, cfg *kubeinit.ClusterRuntimeConfig) string {
	t.Helper()
	ctx, events := fake.Record(t.Context())
	expect.NoError(t, errors.Join(uploadconfig.Cluster(ctx, cluster, cfg), uploadconfig.Kubelet(ctx, cluster, cfg)))
	return fmt.Sprint(events.Changes())
}

func TestNothingOfTheNodeAndNoSecretIsUploaded(t *testing.T) {
	key := strings.Repeat("5e", 32)
	file, err := config.Load("c.yaml", strings.NewReader(`apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
bootstrapTokens: [{token: `+fake.Token+`}]
certificateKey: "`+key+`"
nodeRegistration: {criSocket: /run/own.sock}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
clusterName: uploaded
certificateKey: "`+key+`"`))
	expect.NoError(t, err)
	cfg, err := file.Runtime(t.Context(), fake.NewHost().Host)
	expect.NoError(t, err)
	cluster, _ := fake.NewCluster()
	upload(t, cluster, cfg)

	stored, err := kube.List[corev1.ConfigMap](t.Context(), cluster, metav1.NamespaceSystem, metav1.ListOptions{})
	expect.NoError(t, err)
	expect.Contains(t, fmt.Sprint(stored), "clusterName: uploaded", "cgroupDriver: systemd")
	expect.Lacks(t, fmt.Sprint(stored), "abcdef", key, fake.NodeName, fake.Address, "own.sock")

	fetched, err := uploadconfig.Fetch(t.Context(), cluster)
	expect.NoError(t, err)
	expect.Equal(t, fetched.Cluster, cfg.Cluster)
	expect.Equal(t, fetched.Kubelet.Meaning(), cfg.Kubelet.Meaning())
}

func TestAStoredConfigurationThatMeansTheSameStays(t *testing.T) {
	cluster, _ := fake.NewCluster()
	cfg := fake.Config()
	args := []v1beta4.Arg{{Name: "b", Value: "1"}, {Name: "a", Value: "1"}, {Name: "a", Value: "2"}}
	cfg.Cluster.Scheduler.ExtraArgs = args
	cfg.Kubelet["resolvConf"], cfg.Kubelet["syncFrequency"] = "/run/systemd/resolve/resolv.conf", "0s"
	upload(t, cluster, cfg)

	cfg = fake.Config()
	cfg.Cluster.Scheduler.ExtraArgs = slices.Concat(args[1:], args[:1])
	expect.Equal(t, upload(t, cluster, cfg), "[]")
	slices.Reverse(cfg.Cluster.Scheduler.ExtraArgs)
	expect.Contains(t, upload(t, cluster, cfg), "kubeadm-config")
}

func TestFetchSaysWhatIsWrong(t *testing.T) {
	const header = "apiVersion: kubeadm.k8s.io/v1beta3\nkind: ClusterConfiguration\n"
	for text, want := range map[string]string{
		"":                                    "kubeadm-config is not in the cluster",
		header:                                "names no full kubernetesVersion",
		header + "certificatesDir: pki":       "kubeadm-config:3: certificatesDir",
		header + "kubernetesVersion: v1.31.4": "kubelet-config is not in the cluster",
	} {
		cluster, _ := fake.NewCluster()
		expect.NoError(t, cluster.Ensure(t.Context(), &corev1.ConfigMap{ObjectMeta: kube.System("kubeadm-config"), Data: map[string]string{v1beta4.KindCluster: text}}))
		_, err := uploadconfig.Fetch(t.Context(), cluster)
		expect.Error(t, err, want)
	}
}

func TestThePathsOfAddonsDoNotCountAsAChange(t *testing.T) {
	withAddons := func(paths ...string) *kubeinit.ClusterRuntimeConfig {
		cfg := &kubeinit.ClusterRuntimeConfig{}
		cfg.Settings.Addons = paths
		return cfg
	}
	expect.Equal(t, uploadconfig.SameSettings(withAddons("addons.json"), withAddons("kube-flannel.yml", "monitoring/")), true)
	expect.Equal(t, uploadconfig.SameSettings(withAddons("addons.json"), withAddons()), false)
}
