package cmd

import (
	"context"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	"sigs.k8s.io/yaml"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/phases/uploadconfig"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// elaborateSettings has one of each kind of setting that can be read back from a node.
const elaborateSettings = `apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
controlPlaneEndpoint: api.example.com:6443
encryptionAlgorithm: ECDSA-P256
clusterName: production
imageRepository: registry.example.com/k8s
networking: {podSubnet: 10.244.0.0/16, serviceSubnet: 10.100.0.0/16, dnsDomain: example.internal}
apiServer:
  certSANs: [other.example.com]
  extraArgs: [{name: service-account-issuer, value: "https://new.example.com"}, {name: service-account-issuer, value: "https://kubernetes.default.svc.example.internal"}]
  extraVolumes: [{name: audit, hostPath: /etc/audit, mountPath: /audit, readOnly: true}]
scheduler: {extraEnvs: [{name: GOGC, value: "50"}]}
etcd: {local: {dataDir: /var/lib/etcd, extraArgs: [{name: snapshot-count, value: "5"}], peerCertSANs: [peer.example.com]}}
---
{apiVersion: kubelet.config.k8s.io/v1beta1, kind: KubeletConfiguration, maxPods: 77}
`

// forEachDamage runs a test on a control plane whose stored configuration is lost or corrupt. wantWhole checks that it has been restored.
func forEachDamage(t *testing.T, test func(t *testing.T, h *simulatedHost, wantWhole func())) {
	manySerialRuns(t)
	remove := func(names ...string) func(*simulatedCluster) error {
		return func(c *simulatedCluster) (err error) {
			for i := 0; i < len(names) && err == nil; i++ {
				_, err = c.api.Delete(context.Background(), &corev1.ConfigMap{ObjectMeta: kube.System(names[i])})
			}
			return err
		}
	}
	replace := func(text string) func(*simulatedCluster) error {
		return func(c *simulatedCluster) error {
			return c.editStored("kubeadm-config", "ClusterConfiguration", func(string) string { return text })
		}
	}
	for name, damage := range map[string]func(*simulatedCluster) error{
		"deleted":           remove("kubeadm-config"),
		"both deleted":      remove("kubeadm-config", "kubelet-config"),
		"not YAML":          replace("networking: [\n"),
		"only a comment":    replace("# nothing\n"),
		"without a version": replace("{apiVersion: kubeadm.k8s.io/v1beta4, kind: ClusterConfiguration}"),
	} {
		t.Run(name, func(t *testing.T) {
			onSimulatedHost(t, freshHost, func(t *testing.T, h *simulatedHost) {
				h.mirrors = true
				h.Disk.Put("/etc/audit/policy.yaml", "")
				h.run(elaborateSettings, "init", "--encrypt-secrets")
				stored := func() []string {
					cfg, err := uploadconfig.Fetch(t.Context(), h.cluster.api)
					expect.NoError(t, err)
					slices.SortStableFunc(cfg.Cluster.APIServer.ExtraArgs, func(a, b v1beta4.Arg) int { return strings.Compare(a.Name, b.Name) })
					cluster, err := yaml.Marshal(cfg.Cluster)
					expect.NoError(t, err)
					return []string{string(cluster), cfg.Kubelet.Meaning()}
				}
				want := stored()
				expect.NoError(t, damage(h.cluster))
				test(t, h, func() {
					expect.Equal(t, stored(), want)
					expect.Equal(t, h.do("diff").stdout, "")
				})
			})
		})
	}
}

func TestABackupOfADamagedClusterIsRestoredWhole(t *testing.T) {
	forEachDamage(t, func(t *testing.T, h *simulatedHost, wantWhole func()) {
		made := h.do("backup create /root/backup")
		expect.Contains(t, made.stderr, "ConfigMap kube-system/kubeadm-config is ", "rebuilt from this node")
		expect.Lacks(t, made.stderr, "API server", "a restore would lose it")
		expect.Contains(t, made.stdout, "at api.example.com:6443", "kubeinit-encryption.yaml")
		h.do("backup restore /root/backup --yes")
		wantWhole()
	})
}

func TestApplyRepairsTheStoredConfigurationFromAFile(t *testing.T) {
	forEachDamage(t, func(t *testing.T, h *simulatedHost, wantWhole func()) {
		h.refuse(simulatedSettings, "apply --yes", "networking.podSubnet is 10.244.0.0/16")
		expect.Lacks(t, h.run(elaborateSettings, "apply", "--yes").stdout, "restart")
		wantWhole()
	})
}

func TestTheAdviceForADamagedConfigurationLosesNothing(t *testing.T) {
	forEachDamage(t, func(t *testing.T, h *simulatedHost, wantWhole func()) {
		h.refuse("", "apply --yes", "`kubeinit apply --config FILE`")
		expect.Contains(t, h.check("StoredConfiguration"), "failed: ConfigMap kube-system/kubeadm-config is ")
		advice := h.refuse("", "upgrade apply --yes v1.34.4").stderr
		expect.Contains(t, advice, "init phase upload-config all`")
		for range 2 {
			h.do("init phase upload-config all")
			wantWhole()
		}
	})
}

func TestARebuiltConfigurationIsFitForAllNodes(t *testing.T) {
	onSimulatedHost(t, freshHost, func(t *testing.T, h *simulatedHost) {
		h.mirrors = true
		h.Disk.Put("/patches/kubeletconfiguration.yaml", "{maxPods: 33, featureGates: {OnThisNode: true}}")
		settings := simulatedInit + "\n---\n{apiVersion: kubelet.config.k8s.io/v1beta1, kind: KubeletConfiguration, featureGates: {Everywhere: true}}\n"
		h.run(settings, "init", "--patches", "/patches", "--kubelet-serving-certs")
		edit := func(path, from, to string) {
			expect.Contains(t, h.Disk.Text(path), from)
			h.Disk.Put(path, strings.Replace(h.Disk.Text(path), from, to, 1))
		}
		h.Disk.Put(kubeinit.KubeletConfigFile, h.Disk.Text(kubeinit.KubeletConfigFile)+"providerID: aws:///i-1\nstaticPodURLHeader: {Authorization: [hunter2]}\n")
		edit(kubeinit.ManifestPath(kubeinit.Scheduler), "    image:", "    env: [{name: VAULT_TOKEN, value: hunter2}]\n    image:")
		edit(kubeinit.AdminKubeconfig, "api.example.com", "192.0.2.11")
		before, err := uploadconfig.Fetch(t.Context(), h.cluster.api)
		expect.NoError(t, err)
		for _, object := range []kube.Object{
			&corev1.ConfigMap{ObjectMeta: kube.System("kubeadm-config")}, &corev1.ConfigMap{ObjectMeta: kube.System("kubelet-config")},
			&corev1.ConfigMap{ObjectMeta: kube.System("kubeinit-settings")}, &rbacv1.Role{ObjectMeta: kube.System("kubeadm:nodes-kubeadm-config")},
		} {
			found, err := h.cluster.api.Delete(t.Context(), object)
			expect.NoError(t, err)
			expect.Equal(t, found, true)
		}

		expect.Contains(t, h.do("init phase upload-config all").stderr, "leaves out VAULT_TOKEN, providerID, staticPodURLHeader")
		after, err := uploadconfig.Fetch(t.Context(), h.cluster.api)
		expect.NoError(t, err)
		expect.Equal(t, after.Kubelet.Meaning(), before.Kubelet.Meaning())
		expect.Equal(t, after.Agent, before.Agent)
		expect.Equal(t, after.Cluster.ControlPlaneEndpoint, "api.example.com:6443")
		expect.Equal(t, len(after.Cluster.Scheduler.ExtraEnvs), 0)
		// The file that made the cluster gives the endpoint without its port.
		h.run(settings, "apply", "--dry-run")
	})
}
