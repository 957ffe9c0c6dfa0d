package cmd

import (
	"strings"
	"testing"
	"testing/synctest"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
)

// onSimulatedHost runs a test in a synctest bubble, on the host that prepare returns.
func onSimulatedHost(t *testing.T, prepare func(*testing.T) *simulatedHost, test func(*testing.T, *simulatedHost)) {
	synctest.Test(t, func(t *testing.T) { test(t, prepare(t)) })
}

func TestEachPhaseThatPassesAProxyOnWarnsOnce(t *testing.T) {
	onSimulatedHost(t, freshHost, func(t *testing.T, h *simulatedHost) {
		h.Facts.Env = []string{"HTTPS_PROXY=http://proxy.example.com"}
		for _, command := range []string{"init", "init phase control-plane all", "init phase control-plane scheduler", "init phase addon kube-proxy"} {
			stderr := h.run(simulatedInit, strings.Fields(command)...).stderr
			expect.Equal(t, strings.Count(stderr, "add 10.96.0.0/12,192.0.2.11,api.example.com to NO_PROXY"), 1)
		}
	})
}

func TestSecretFlagsOfInit(t *testing.T) {
	onSimulatedHost(t, freshHost, func(t *testing.T, h *simulatedHost) {
		made := h.run(simulatedInit, "init", "--upload-certs", "--skip-certificate-key-print", "--token-ttl", "0")
		expect.Lacks(t, made.stdout, simulatedKey)
		expect.Contains(t, made.stdout, "--certificate-key "+"<value withheld>")
		id, _, _ := strings.Cut(fake.Token, ".")
		secret := h.meaning()["Secret kube-system/bootstrap-token"]
		expect.Equal(t, []int{strings.Count(secret, "token-id"), strings.Count(secret, "expiration")}, []int{2, 1})

		again := h.run(simulatedInit, "init", "--upload-certs", "--token", "second.0123456789abcdef")
		expect.Contains(t, again.stderr, "--upload-certs has no effect on a finished node", "the cluster has no token second")
		expect.Lacks(t, h.run(simulatedInit, "init").stderr, "no token "+id, "--upload-certs")
	})
}

func TestKubeadmsUnlistedPhasesCanBeSkipped(t *testing.T) {
	onSimulatedHost(t, freshHost, func(t *testing.T, h *simulatedHost) {
		h.run(simulatedInit, "init", "--skip-phases=kubelet-finalize/experimental-cert-rotation")
		expect.Contains(t, h.Disk.Text("/etc/kubernetes/kubelet.conf"), "client-certificate-data")
	})
	onSimulatedHost(t, joiningHost, func(t *testing.T, h *simulatedHost) {
		expect.Contains(t, h.run(simulatedControlPlane, "join", "--skip-phases=check-etcd").stderr, "skipping check-etcd has no effect")
	})
}

func TestFlagsOfReset(t *testing.T) {
	onSimulatedHost(t, joinedControlPlane, func(t *testing.T, h *simulatedHost) {
		const backup, data = "/etc/kubernetes/tmp/backup", "/var/lib/etcd/member/wal"
		h.Disk.Put(backup, "old manifests")
		keepEtcd := strings.Replace(simulatedReset, "force: true", "force: true, skipPhases: [remove-etcd-member]", 1)
		h.run(keepEtcd, "reset", "--skip-phases=")
		expect.Equal(t, []bool{h.Exists(data), h.Exists(backup)}, []bool{true, true})
		h.run(keepEtcd, "reset", "--cleanup-tmp-dir")
		expect.Equal(t, h.Exists(backup), false)
	})
}

func TestAPatchReachesKubeProxy(t *testing.T) {
	onSimulatedHost(t, freshHost, func(t *testing.T, h *simulatedHost) {
		h.Disk.Put("/root/patches/kubeproxydaemonset.labels.yaml", "metadata: {labels: {patched: here}}")
		h.run(simulatedInit, "init", "--patches", "/root/patches")
		expect.Contains(t, h.meaning()["DaemonSet kube-system/kube-proxy"], "patched: here")
	})
}

func TestALostDiscoveryFileIsNoOtherCluster(t *testing.T) {
	onSimulatedHost(t, joiningHost, func(t *testing.T, h *simulatedHost) {
		h.run(simulatedWorker, "join")
		expect.NoError(t, h.Disk.RemoveAll("/root/discovery.conf"))
		again := h.try(nil, simulatedWorker, "join")
		expect.Contains(t, again.stderr, "/root/discovery.conf")
		expect.Lacks(t, again.stderr, "reset")
	})
}

func TestAJoinGrantsKubeletAccessWhereItsCertificateHasNone(t *testing.T) {
	onSimulatedHost(t, freshHost, func(t *testing.T, h *simulatedHost) {
		h.run(simulatedInit, "init", "--upload-certs", "--kubernetes-version", "v1.34.9", "--skip-phases=bootstrap-token")
		expect.Contains(t, h.cluster.joiner().run(simulatedControlPlane, "join").stderr, "create ClusterRoleBinding kubeadm:apiserver-kubelet-client")
	})
}

func TestANodeThatRenewsNoCertificateIsFinishedToo(t *testing.T) {
	onSimulatedHost(t, freshHost, func(t *testing.T, h *simulatedHost) {
		h.Disk.Put("/root/patches/kubeletconfiguration.yaml", "rotateCertificates: false")
		h.run(simulatedInit, "init", "--patches", "/root/patches")
		expect.Equal(t, h.run(simulatedInit, "init", "--patches", "/root/patches").changes(), nil)
	})
}
