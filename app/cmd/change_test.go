package cmd

import (
	"errors"
	"net/netip"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

const (
	simulatedSettings = "apiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration\ncontrolPlaneEndpoint: api.example.com\nencryptionAlgorithm: ECDSA-P256\n"
	simulatedChange   = simulatedSettings + `apiServer:
  certSANs: [new.example.com]
  extraArgs: [{name: event-ttl, value: 2h}]
  extraEnvs: [{name: API_TOKEN, value: hunter2}]
---
{apiVersion: kubelet.config.k8s.io/v1beta1, kind: KubeletConfiguration, maxPods: 77}
---
{apiVersion: kubeproxy.config.k8s.io/v1alpha1, kind: KubeProxyConfiguration, mode: nftables}
`
)

// runningHost returns a control plane on which init has run.
func runningHost(t *testing.T) *simulatedHost {
	h := freshHost(t)
	h.mirrors = true
	h.run(simulatedInit, "init")
	h.cluster.publish(&corev1.ConfigMap{ObjectMeta: kube.System("extension-apiserver-authentication")})
	return h
}

func withWorker(t *testing.T) *simulatedHost {
	h := runningHost(t)
	h.cluster.publish(&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "worker"}})
	return h
}

func rotatedUpTo(passes ...string) func(*testing.T) *simulatedHost {
	return func(t *testing.T) *simulatedHost {
		h := runningHost(t)
		h.run("", "certs", "rotate-ca", "trust", "--yes", "--authorities", "all")
		for _, pass := range passes {
			h.run("", "certs", "rotate-ca", pass, "--yes")
		}
		return h
	}
}

// changeScenarios are the commands that change a running node.
func changeScenarios() []scenario {
	words := strings.Fields
	return []scenario{
		{name: "apply", config: simulatedChange, command: words("apply --yes"), host: withWorker},
		{name: "settings on", config: everySetting, command: words("apply --yes"), host: hostWithSettings("")},
		{name: "settings off", config: settingsHeader, command: words("apply --yes"), host: hostWithSettings(everySetting)},
		{name: "rotate-key", command: words("secrets rotate-key --yes"), host: hostWithSettings(settingsHeader + "encryptSecrets: true\n")},
		{name: "upgrade", command: words("upgrade apply --yes v1.35.0"), host: runningHost},
		{name: "renew", command: words("certs renew all --if-expiring 30d --restart"), host: func(t *testing.T) *simulatedHost {
			h := runningHost(t)
			time.Sleep(360 * 24 * time.Hour)
			return h
		}},
		{name: "readdress", command: words("node readdress --yes"), host: func(t *testing.T) *simulatedHost {
			h := runningHost(t)
			h.Facts.Addresses[0] = netip.MustParseAddr("192.0.2.21")
			return h
		}},
		{name: "restore", command: words("backup restore /root/backup --yes --ignore-preflight-errors=ClusterAlive"), host: func(t *testing.T) *simulatedHost {
			saved := freshHost(t)
			saved.run(simulatedInit, "init")
			saved.run("", "backup", "create", "/root/backup")
			h := saved.cluster.newHost("second", "192.0.2.12")
			h.Disk.Put("/root/backup", saved.Disk.Text("/root/backup"))
			return h
		}},
		{name: "trust", command: words("certs rotate-ca trust --yes --authorities all"), host: runningHost},
		{name: "switch", command: words("certs rotate-ca switch --yes"), host: rotatedUpTo()},
		{name: "drop", command: words("certs rotate-ca drop --yes"), host: rotatedUpTo("switch")},
	}
}

func TestChangesAreMadeOnceAndPlannedInMemory(t *testing.T) {
	for _, s := range changeScenarios() {
		s.test(t, func(t *testing.T, s scenario) {
			h := s.host(t)
			before := h.exact()
			planned := s.run(h, "--dry-run")
			expect.Equal(t, h.exact(), before)
			expect.Lacks(t, planned.stdout+planned.stderr, "PRIVATE KEY", "hunter2")
			if first := s.run(h); len(first.changes()) == 0 {
				t.Fatalf("the first run reports no change:\n%s", first.stderr)
			}
			// restore and rotate-key do their work again on every run. Any other second run must change nothing.
			if s.name != "restore" && s.name != "rotate-key" {
				expect.Equal(t, s.run(h).changes(), nil)
			}
			expect.Equal(t, h.run("", "diff").stdout, "")
		})
	}
}

func TestBadFlagIsRolledBackWhereverTheRunDies(t *testing.T) {
	manySerialRuns(t)
	synctest.Test(t, func(t *testing.T) {
		const broken = simulatedSettings + "scheduler: {extraArgs: [{name: broken, value: 'true'}]}"
		for n := 1; ; n++ {
			h, writes := runningHost(t), 0
			want := h.meaning()
			first := h.try(func() error {
				if writes++; writes >= n {
					return errors.New("injected failure")
				}
				return nil
			}, broken, "apply", "--yes")
			if writes < n {
				expect.Contains(t, first.stderr, "unknown flag: --broken", "kube-scheduler was rolled back")
				expect.Equal(t, h.meaning(), want)
				return
			}
			h.run("", "apply", "--yes")
			expect.Equal(t, h.meaning(), want)
		}
	})
}

func TestEncryptionIsNotTakenAway(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := runningHost(t)
		manifest := kubeinit.ManifestPath(kubeinit.APIServer)
		h.Disk.Put(manifest, strings.Replace(h.Disk.Text(manifest), "    - --allow-privileged=true\n", "    - --encryption-provider-config=/etc/kubernetes/pki/keys.yaml\n", 1))
		before := h.exact()
		for _, command := range []string{"apply --yes", "upgrade apply --yes v1.34.4", "backup create /root/backup"} {
			expect.Contains(t, h.try(nil, "", strings.Fields(command)...).stderr, "error: ", "encryption-provider-config")
		}
		expect.Equal(t, h.exact(), before)
	})
}

func TestUpgradeMindsEtcdsFloors(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := runningHost(t)
		for running, want := range map[string]string{
			"3.4.30": "[ERROR EtcdVersion]: etcd member first: it runs 3.4.30, and 3.6.6 needs at least 3.5.20",
			"3.5.16": "needs at least 3.5.20",
			"3.5.21": "too many learner members",
			"3.5.24": "[WARNING EtcdVersion]: etcd member first: it runs 3.5.24, and etcd advises at least 3.5.32",
			"3.7.0":  "whose data 3.6.6 cannot read",
		} {
			h.cluster.etcd.Release = running
			expect.Contains(t, h.try(nil, "", "upgrade", "plan", "v1.35.0").stderr, want)
		}
		h.cluster.etcd.Release = "3.5.32"
		expect.Equal(t, h.run("", "upgrade", "plan", "v1.35.0").stderr, "")
	})
}
