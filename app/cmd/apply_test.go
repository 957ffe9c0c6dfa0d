package cmd

import (
	"context"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/phases/marknode"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

func (c *simulatedCluster) stored(name, key string) string {
	configMap := &corev1.ConfigMap{ObjectMeta: kube.System(name)}
	_, err := c.api.Get(context.Background(), configMap)
	expect.NoError(c.t, err)
	return configMap.Data[key]
}

// editStored changes a ConfigMap as another administrator would.
func (c *simulatedCluster) editStored(name, key string, change func(string) string) error {
	configMap := &corev1.ConfigMap{ObjectMeta: kube.System(name)}
	return c.api.Edit(context.Background(), configMap, func() error {
		configMap.Data[key] = change(configMap.Data[key])
		return nil
	})
}

func (c *simulatedCluster) marks(name string) string {
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}}
	_, err := c.api.Get(context.Background(), node)
	expect.NoError(c.t, err)
	return strings.Join(marknode.Pending(node), ",")
}

const schedulerChange = simulatedSettings + "scheduler: {extraArgs: [{name: v, value: '3'}]}\n"

func TestApplyFailsWhereItCannotTellWhatToChange(t *testing.T) {
	manySerialRuns(t)
	synctest.Test(t, func(t *testing.T) {
		// After apply's first write, fail the nth read of kube-proxy's ConfigMap, for each n in turn.
		for n := 1; ; n++ {
			h, reads, began := runningHost(t), 0, false
			h.fault = func(_ string, op fake.Op, subject string) error {
				if began = began || op != fake.Read; began && op == fake.Read && subject == "kube-proxy" {
					if reads++; reads == n {
						return errInjected
					}
				}
				return nil
			}
			o := h.try(nil, simulatedChange, "apply", "--yes")
			if o.code == 0 {
				expect.Contains(t, h.cluster.stored("kube-proxy", "config.conf"), "nftables")
			}
			if reads < n {
				expect.Equal(t, o.code, 0)
				return
			}
		}
	})
}

func TestAChangeMadeMeanwhileIsNotOverwritten(t *testing.T) {
	manySerialRuns(t)
	const kubeProxyChange = "---\n{apiVersion: kubeproxy.config.k8s.io/v1alpha1, kind: KubeProxyConfiguration, mode: nftables}"
	const kubeletChange = "---\n{apiVersion: kubelet.config.k8s.io/v1beta1, kind: KubeletConfiguration, maxPods: 77}"
	manifest := kubeinit.ManifestPath(kubeinit.Scheduler)
	for name, test := range map[string]struct{ config, command, at, configMap, key, addition string }{
		"apply":                  {schedulerChange, "apply --yes", manifest, "kubeadm-config", "ClusterConfiguration", "featureGates: {PublicKeysECDSA: true}"},
		"at the last instant":    {schedulerChange, "apply --yes", "kubeadm-config", "kubeadm-config", "ClusterConfiguration", "featureGates: {PublicKeysECDSA: true}"},
		"the kubelet's":          {schedulerChange + kubeletChange, "apply --yes", manifest, "kubelet-config", "kubelet", "podsPerCore: 9"},
		"kube-proxy's":           {schedulerChange + kubeProxyChange, "apply --yes", manifest, "kube-proxy", "config.conf", "oomScoreAdj: -9"},
		"a document not in file": {schedulerChange, "apply --yes", manifest, "kube-proxy", "config.conf", "oomScoreAdj: -9"},
		"upgrade":                {"", "upgrade apply --yes v1.34.4", manifest, "kubelet-config", "kubelet", "podsPerCore: 9"},
	} {
		t.Run(name, func(t *testing.T) {
			onSimulatedHost(t, runningHost, func(t *testing.T, h *simulatedHost) {
				h.once(fake.Write, test.at, func() error {
					return h.cluster.editStored(test.configMap, test.key, func(text string) string { return text + test.addition + "\n" })
				})
				h.refuse(test.config, test.command, test.configMap+" has been changed since this run read it")
				expect.Contains(t, h.cluster.stored(test.configMap, test.key), test.addition)
			})
		})
	}
}

func TestApplyKeepsTheMarksOfALaterChange(t *testing.T) {
	manySerialRuns(t)
	kubeletWith := func(setting string) string {
		return "{apiVersion: kubelet.config.k8s.io/v1beta1, kind: KubeletConfiguration, " + setting + "}"
	}
	// The second change arrives while the worker applies the first, or just as it clears the pending mark on its Node.
	for _, at := range []string{kubeinit.KubeletConfigFile, "second"} {
		onSimulatedHost(t, joiningHost, func(t *testing.T, worker *simulatedHost) {
			first := worker.cluster.first
			worker.run(simulatedWorker, "join")
			first.run(kubeletWith("maxPods: 77"), "apply", "--yes")
			worker.once(fake.Write, at, func() error {
				first.run(kubeletWith("maxPods: 78"), "apply", "--yes")
				return nil
			})
			worker.refuse("", "apply --yes", "has been changed since this run read it")
			expect.Equal(t, worker.cluster.marks("second"), "kubelet")
			worker.do("apply --yes")
			expect.Contains(t, worker.Disk.Text(kubeinit.KubeletConfigFile), "maxPods: 78")
			expect.Equal(t, worker.cluster.marks("second"), "")
		})
	}
}

func TestARemovedNameLeavesEveryControlPlanesCertificate(t *testing.T) {
	manySerialRuns(t)
	onSimulatedHost(t, joinedControlPlane, func(t *testing.T, second *simulatedHost) {
		first := second.cluster.first
		names := func(h *simulatedHost) string {
			return describeFile(h.Disk.Text("/etc/kubernetes/pki/apiserver.crt")) + describeFile(h.Disk.Text("/etc/kubernetes/pki/etcd/peer.crt"))
		}
		first.run(simulatedSettings+"apiServer: {certSANs: [kept.example.com, gone.example.com, '2001:DB8::7', kubernetes]}\n"+
			"etcd: {local: {peerCertSANs: [peer.example.com]}}", "apply", "--yes")
		second.do("apply --yes")
		expect.Contains(t, names(second), "gone.example.com", "2001:db8::7", "peer.example.com")

		expect.Contains(t, first.run(simulatedSettings+"apiServer: {certSANs: [kept.example.com]}", "apply", "--yes").stdout, "-name: gone.example.com")
		second.do("apply --yes")
		for _, h := range []*simulatedHost{first, second} {
			expect.Contains(t, names(h), "kept.example.com", "api.example.com", " kubernetes ")
			expect.Lacks(t, names(h), "gone.example.com", "2001:db8::7", "peer.example.com")
			expect.Equal(t, h.do("diff").stdout, "")
		}
		expect.Equal(t, first.cluster.marks("second"), "")

		first.Disk.Put(kubeinit.AdminKubeconfig, strings.Replace(first.Disk.Text(kubeinit.AdminKubeconfig), "//api.", "//kept.", 1))
		first.refuse(simulatedSettings, "apply --yes", "admin.conf reaches the API server as kept.example.com")
	})
}

func TestAControllerManagerThatFailsOnceItLeadsIsRolledBack(t *testing.T) {
	onSimulatedHost(t, runningHost, func(t *testing.T, h *simulatedHost) {
		want := h.meaning()
		h.refuse(simulatedSettings+"controllerManager: {extraArgs: [{name: late, value: 'true'}]}", "apply --yes", "--late", "kube-controller-manager was rolled back")
		expect.Equal(t, h.meaning(), want)
	})
}

func TestEachUpgradeAttemptMakesItsOwnBackup(t *testing.T) {
	manySerialRuns(t)
	const upgrade = "upgrade apply --yes v1.35.0"
	backups := func(h *simulatedHost) int {
		names, err := h.List(kubeinit.TmpDir)
		expect.NoError(h.cluster.t, err)
		return len(slices.DeleteFunc(names, func(name string) bool { return !strings.HasSuffix(name, ".tar.gz") }))
	}
	for _, component := range []string{kubeinit.APIServer, kubeinit.Scheduler} {
		onSimulatedHost(t, runningHost, func(t *testing.T, h *simulatedHost) {
			h.Disk.Put("/root/patches/"+component+"+json.yaml", "[{op: add, path: /spec/containers/0/command/-, value: --broken=true}]")
			h.refuse("", upgrade+" --patches /root/patches", component+" was rolled back")
			h.do(upgrade)
			expect.Equal(t, backups(h), 2)
		})
	}
	for pause, want := range map[time.Duration]int{time.Minute: 1, 2 * time.Hour: 2} {
		onSimulatedHost(t, runningHost, func(t *testing.T, h *simulatedHost) {
			h.dieAt(kubeinit.ManifestPath(kubeinit.APIServer), "", upgrade)
			time.Sleep(pause)
			h.do(upgrade)
			expect.Equal(t, backups(h), want)
		})
	}
}

func TestAnUpgradeNarrowsTheKubeletClientAndWaitsForItsNode(t *testing.T) {
	onSimulatedHost(t, runningHost, func(t *testing.T, h *simulatedHost) {
		subject := func() string { return describeFile(h.Disk.Text("/etc/kubernetes/pki/apiserver-kubelet-client.crt")) }
		expect.Contains(t, subject(), "kubeadm:cluster-admins")
		h.setNodeStatus("first", `{"conditions": [{"type": "Ready", "status": "Unknown"}]}`)
		h.refuse("", "upgrade apply --yes v1.35.12", "its kubelet has not reported")
		h.setNodeStatus("first", `{"conditions": [{"type": "Ready", "status": "True"}]}`)
		h.do("upgrade apply --yes v1.35.12")
		expect.Lacks(t, subject(), "kubeadm:cluster-admins")
	})
}
