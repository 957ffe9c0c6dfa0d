package cmd

import (
	"context"
	"encoding/json"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	corev1 "k8s.io/api/core/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/phases/agent"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

const (
	keyFile        = "/etc/kubernetes/pki/kubeinit-encryption.yaml"
	plainCluster   = "apiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration\nencryptionAlgorithm: ECDSA-P256\n"
	settingsHeader = "---\napiVersion: config.kubeinit/v1\nkind: Settings\n"
	everySetting   = settingsHeader + `localLoadBalancer: true
kubeletServingCerts: true
encryptSecrets: true
virtualIP: 192.0.2.100
certificateRenewal: {}
backup: {directory: /var/backups}
files: [{flag: token-auth-file, content: "hunter2,a,1"}]
`
)

// hostWithSettings returns a control plane of a cluster that was given no endpoint.
func hostWithSettings(settings string) func(*testing.T) *simulatedHost {
	return func(t *testing.T) *simulatedHost {
		h := freshHost(t)
		h.run(strings.Replace(simulatedInit, "controlPlaneEndpoint: api.example.com\n", "", 1)+settings, "init", "--upload-certs")
		return h
	}
}

// applied runs a command that prints an ApplyResult.
func (h *simulatedHost) applied(config, line string) (result output.ApplyResult) {
	h.cluster.t.Helper()
	o := h.run(config, strings.Fields(line+" --yes -o json")...)
	expect.Equal(h.cluster.t, strings.Contains(o.stdout+o.stderr, "hunter2"), false)
	expect.NoError(h.cluster.t, json.Unmarshal([]byte(o.stdout), &result))
	return result
}

// secondControlPlane joins another control plane to a cluster from hostWithSettings.
func (c *simulatedCluster) secondControlPlane() *simulatedHost {
	h := c.joiner()
	h.run(simulatedControlPlane, "join")
	return h
}

// rollOut runs apply on the nodes that a result names, until none is left. after is called after each run.
func rollOut(result output.ApplyResult, after func(), hosts ...*simulatedHost) {
	for runs := 0; len(result.PendingNodes) > 0 || result.RunAgain; runs++ {
		if after(); runs == 12 {
			hosts[0].cluster.t.Fatalf("the change does not end: %+v", result)
		}
		for _, h := range hosts {
			if slices.Contains(result.PendingNodes, h.Facts.Name) {
				h.applied("", "apply")
				after()
			}
		}
		result = hosts[0].applied("", "apply")
	}
	after()
}

func TestSettingsFromInitAndFromApplyAgree(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		made, changed := hostWithSettings(everySetting)(t), hostWithSettings("")(t)
		expect.Equal(t, changed.applied(everySetting, "apply").RunAgain, false)
		for _, h := range []*simulatedHost{made, changed} {
			h.run(plainCluster+everySetting, "diff")
			h.do("diff")
			expect.Contains(t, h.Disk.Text(kubeinit.AdminKubeconfig), "192.0.2.100:6443")
			expect.Equal(t, strings.Contains(h.cluster.stored("kubeinit-settings", "settings"), "hunter2"), false)
		}
		expect.Equal(t, changed.cluster.stored("kubeinit-settings", "settings"), made.cluster.stored("kubeinit-settings", "settings"))
		expect.Equal(t, changed.Disk.Text("/etc/systemd/system/kubeinit-agent.service"), made.Disk.Text("/etc/systemd/system/kubeinit-agent.service"))
	})
}

func TestTurningEverySettingOffLeavesNoTrace(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := hostWithSettings("")(t)
		before := h.meaning()
		h.applied(everySetting, "apply")
		h.applied(settingsHeader, "apply")
		after := h.meaning()
		// These differ because kube-proxy and the kubelet were restarted, and because the Node records the last step that it applied.
		for _, name := range []string{"DaemonSet kube-system/kube-proxy", nodestate.RecordPath, "Node first"} {
			delete(before, name)
			delete(after, name)
		}
		expect.Equal(t, after, before)
	})
}

func TestNoAPIServerWritesWithAKeyThatAnotherLacks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		first := hostWithSettings(settingsHeader + "virtualIP: 192.0.2.100\n")(t)
		second := first.cluster.secondControlPlane()
		writtenWith := map[string]bool{}
		readable := func() {
			for _, pair := range [][2]*simulatedHost{{first, second}, {second, first}} {
				if written := firstKey.FindStringSubmatch(pair[0].Disk.Text(keyFile)); written != nil {
					writtenWith[written[1]] = true
					expect.Contains(t, pair[1].Disk.Text(keyFile), written[1])
					expect.Contains(t, pair[1].Disk.Text(kubeinit.ManifestPath(kubeinit.APIServer)), keyFile)
				}
			}
		}
		result := first.applied("", "apply --encrypt-secrets")
		expect.Equal(t, result.PendingNodes, []string{second.Facts.Name})
		first.refuse("", "secrets rotate-key --yes", "still turning encryption on")
		rollOut(result, readable, first, second)
		rollOut(second.applied("", "secrets rotate-key"), readable, first, second)
		expect.Equal(t, len(writtenWith), 2)
		expect.Equal(t, strings.Count(first.Disk.Text(keyFile), "secret:"), 1)
		expect.Equal(t, second.Disk.Text(keyFile), first.Disk.Text(keyFile))

		// The certificates that init uploaded do not include the encryption key for Secrets.
		third := first.cluster.newHost("third", "192.0.2.13")
		third.Disk.Put("/root/discovery.conf", second.Disk.Text("/root/discovery.conf"))
		third.refuse(simulatedControlPlane, "join", "encryption.yaml")

		rollOut(first.applied("", "apply --encrypt-secrets=false"), readable, first, second)
		expect.Equal(t, first.Exists(keyFile) || second.Exists(keyFile), false)
	})
}

func TestAKeyStaysWhileEtcdHoldsDataUnderIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := hostWithSettings(settingsHeader + "encryptSecrets: true\n")(t)
		values := h.cluster.etcd.Values
		h.cluster.etcd.Values = func() map[string]string {
			return map[string]string{"/registry/secrets/default/stubborn": "k8s:enc:secretbox:v1:key1:x"}
		}
		h.refuse("", "secrets rotate-key --yes", "default/stubborn", "no key is dropped")
		h.refuse("", "apply --yes --encrypt-secrets=false", "default/stubborn")
		expect.Contains(t, h.Disk.Text(keyFile), "name: key1")
		expect.Contains(t, h.diagnosis("SettingsRollout"), "warning", "still turning encryption off")
		h.cluster.etcd.Values = values
		h.applied("", "apply --encrypt-secrets")
		expect.Equal(t, strings.Contains(h.Disk.Text(keyFile), "name: key1"), false)
	})
}

func TestAControlPlaneDoesNotJoinWithAFormerKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		first := hostWithSettings(settingsHeader + "encryptSecrets: true\nvirtualIP: 192.0.2.100\n")(t)
		first.applied("", "secrets rotate-key")
		second := first.cluster.joiner()
		second.refuse(simulatedControlPlane, "join", "has been replaced since it was uploaded")
		expect.Equal(t, len(first.cluster.etcd.List()), 1)
		first.run(simulatedInit, "init", "phase", "upload-certs", "--upload-certs")
		second.run(simulatedControlPlane, "join")
		expect.Equal(t, second.Disk.Text(keyFile), first.Disk.Text(keyFile))
	})
}

func TestNothingIsRetiredWhileANodeUsesIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		first := hostWithSettings(settingsHeader + "localLoadBalancer: true\nvirtualIP: 192.0.2.100\n")(t)
		second := first.cluster.secondControlPlane()
		worker := first.cluster.newHost("worker", "192.0.2.14")
		worker.Disk.Put("/root/discovery.conf", second.Disk.Text("/root/discovery.conf"))
		worker.run(simulatedWorker, "join")
		first.refuse(settingsHeader, "apply --yes", "only one of the cluster's control planes")
		first.refuse(plainCluster+"controlPlaneEndpoint: 192.0.2.100\n"+settingsHeader, "apply --yes", "no control plane would hold")
		provided := func() {
			for _, user := range []*simulatedHost{first, second, worker} {
				for _, path := range []string{kubeinit.AdminKubeconfig, kubeinit.KubeletKubeconfig} {
					server := kubeconfig.Endpoint(user.Host.Host, path)
					if own, _ := agent.ReadConfig(user.Host.Host); server == kubeinit.LocalProxyEndpoint {
						expect.Equal(t, own.Listens(), true)
					}
					for _, holder := range []*simulatedHost{first, second} {
						if config, _ := agent.ReadConfig(holder.Host.Host); strings.HasPrefix(server, "192.0.2.10") {
							expect.Contains(t, strings.Join(config.VirtualIPs(), " "), kubeinit.EndpointHost(server))
						}
					}
				}
			}
		}
		rollOut(first.applied(settingsHeader+"virtualIP: 192.0.2.101\n", "apply"), provided, first, second, worker)
		expect.Contains(t, worker.Disk.Text(kubeinit.KubeletKubeconfig), "192.0.2.101:6443")
		expect.Contains(t, second.Disk.Text(kubeinit.AdminKubeconfig), "192.0.2.101:6443")
		expect.Equal(t, worker.Exists("/etc/systemd/system/kubeinit-agent.service"), false)
		expect.Equal(t, strings.Contains(second.Disk.Text("/etc/kubernetes/kubeinit-agent/config.json")+first.cluster.stored("kubeadm-config", "ClusterConfiguration"), "192.0.2.100"), false)
	})
}

func TestLostSettingsTurnNothingOff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := hostWithSettings(everySetting)(t)
		before := h.Disk.Snapshot()
		_, err := h.cluster.api.Delete(t.Context(), &corev1.ConfigMap{ObjectMeta: kube.System("kubeinit-settings")})
		expect.NoError(t, err)
		expect.Contains(t, h.do("apply --yes").stderr, "is left as it is")
		expect.Equal(t, h.Disk.Snapshot(), before)
	})
}

func TestFlagsWinOverTheSettings(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := hostWithSettings("")(t)
		h.applied(settingsHeader+"localLoadBalancer: true\n", "apply --local-load-balancer=false --kubelet-serving-certs")
		expect.Contains(t, h.cluster.stored("kubeinit-settings", "settings"), "localLoadBalancer: false", "kubeletServingCerts: true")
	})
}

func TestOnlyTheSettingsOwnTimersAreRemoved(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := hostWithSettings(settingsHeader + "certificateRenewal: {ifExpiring: 60d}\n")(t)
		expect.Contains(t, h.do("certs auto-renew status").stdout, "--if-expiring 60d")
		expect.Contains(t, h.diagnosis("BackupTimer"), "warning: this node makes no backups")
		h.do("backup schedule enable /var/backups")
		h.applied(settingsHeader, "apply")
		h.do("backup schedule status")
		expect.Contains(t, h.diagnosis("RenewalTimer"), "warning: nothing renews")
	})
}

func TestBadSettingsAreRefusedBeforeAnyWrite(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := hostWithSettings("")(t)
		h.Facts.Neighbors = map[netip.Addr]string{netip.MustParseAddr("192.0.2.50"): "02:00:00:00:00:50"}
		h.Disk.Put("/root/large", strings.Repeat("x", 1<<20))
		before := h.exact()
		for fields, message := range map[string]string{
			"encryptSecret: true":                                      "did you mean encryptSecrets",
			"virtualIP: 192.0.2.100/24":                                "no prefix length",
			"virtualIP: 10.96.0.5":                                     "Services or pods",
			"virtualIP: 192.0.2.50":                                    "02:00:00:00:00:50",
			"virtualIP: 192.0.2.11":                                    "already an address of this host",
			"virtualIP: 198.51.100.1":                                  "outside this host's subnets",
			"certificateRenewal: {ifExpiring: 1d}":                     "at least 2d",
			"backup: {directory: here}":                                "absolute path",
			"backup: {directory: /b, keep: 0}":                         "at least 1",
			"backup: {directory: /b, recipients: [hunter2]}":           "age public key",
			"addons: [/no/such/addon]":                                 "no such file",
			"files: [{name: ../x, content: hunter2}]":                  "must be a file name",
			"files: [{flag: --a, content: hunter2}]":                   "leading dashes",
			"files: [{flag: a}]":                                       "content or source",
			"files: [{flag: a, source: /root/none}]":                   "/root/none",
			"files: [{flag: a, source: /root/large}]":                  "900 KiB",
			"files: [{flag: a, content: x}, {name: a, content: y}]":    "same name or flag",
			"files: [{flag: encryption-provider-config, content: x}]":  "use encryptSecrets",
			"files: [{flag: audit-policy-file, content: hunter2 = 1}]": "kind Policy",
		} {
			o := h.refuse(settingsHeader+fields, "apply --yes", message)
			expect.Equal(t, strings.Contains(o.stdout+o.stderr, "hunter2"), false)
		}
		expect.Equal(t, h.exact(), before)
		explained := h.run(everySetting, "config", "explain").stdout
		expect.Contains(t, explained, "files[0].content", "192.0.2.100:6443")
		expect.Equal(t, strings.Contains(explained, "hunter2"), false)
	})
}

func TestUploadingAFileWithoutSettingsKeepsThem(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := hostWithSettings(everySetting)(t)
		h.run(plainCluster, "init", "phase", "upload-config", "all")
		h.run(plainCluster+everySetting, "diff")
	})
}

func TestTurningEncryptionOffWaitsForANodeThatWentFurther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		first := hostWithSettings(settingsHeader + "virtualIP: 192.0.2.100\n")(t)
		second := first.cluster.secondControlPlane()
		first.applied("", "apply --encrypt-secrets")
		// The second control plane applies step 1 and begins step 2, which it never confirms.
		second.fault = func(part string, op fake.Op, _ string) error {
			if part == "API" && op != fake.Read && firstKey.MatchString(second.Disk.Text(keyFile)) {
				return errInjected
			}
			return nil
		}
		second.refuse("", "apply --yes", errInjected.Error())
		expect.Equal(t, first.applied("", "apply --encrypt-secrets=false").PendingNodes, []string{second.Facts.Name})
		expect.Contains(t, first.Disk.Text(keyFile), firstKey.FindStringSubmatch(second.Disk.Text(keyFile))[1])
	})
}

func TestAMoveThatHasBegunIsNotCalledOff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := hostWithSettings("")(t)
		h.dieAt("kube-proxy", settingsHeader+"virtualIP: 192.0.2.100\n", "apply --yes")
		h.refuse(settingsHeader, "apply --yes", "still moving")
		h.applied("", "apply")
		h.applied(settingsHeader, "apply")
		expect.Contains(t, h.cluster.stored("kube-proxy", "kubeconfig.conf"), "192.0.2.11:6443")
	})
}

func TestARestoreNeedsTheKeysOfAnExternalEtcd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := freshHost(t)
		h.cluster.etcd.AddVoter("external", "192.0.2.30")
		h.run(plainCluster+"etcd: {external: {endpoints: ['http://192.0.2.30:2379']}}\n"+settingsHeader+"encryptSecrets: true", "init")
		h.do("backup create /root/earlier")
		h.applied("", "secrets rotate-key")
		h.do("backup create /root/later")
		h.refuse("", "backup restore --yes /root/earlier", "a key that this backup lacks")
		h.do("backup restore --yes /root/later")
	})
}

func TestApplySaysWhatItTurnsOff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := hostWithSettings(everySetting)(t)
		expect.Equal(t, strings.Contains(h.run(everySetting, "apply", "--dry-run").stderr, "turns off"), false)
		expect.Contains(t, h.run(settingsHeader+"localLoadBalancer: true\n", "apply", "--dry-run").stderr,
			"which the file lacks: backup, certificateRenewal, kubeletServingCerts, virtualIP, the file token-auth-file")
	})
}

func TestADryRunRefusesACalendarThatSystemdWould(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := hostWithSettings("")(t)
		h.CheckCalendar = func(_ context.Context, expression string) error { return errors.New("cannot parse " + expression) }
		h.refuses(settingsHeader+"backup: {directory: /b, calendar: hourlyy}\n", "apply --yes", "backup.calendar", "cannot parse hourlyy")
	})
}

func TestDoctorNamesTheNodesThatHaveYetToApply(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		first := hostWithSettings(settingsHeader + "virtualIP: 192.0.2.100\n")(t)
		second := first.cluster.secondControlPlane()
		result := first.applied("", "apply --local-load-balancer")
		expect.Contains(t, first.diagnosis("SettingsRollout"), "warning", "`kubeinit apply` on "+second.Facts.Name)
		rollOut(result, func() {}, first, second)
		expect.Equal(t, strings.Contains(first.diagnosis("SettingsRollout"), "warning"), false)
	})
}
