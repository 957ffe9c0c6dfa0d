//go:build linux

package e2e

import (
	"errors"
	"slices"
	"strings"
	"testing"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/test/lab"
)

const (
	// hidden is in a Secret and in a file of the Settings, and must show nowhere.
	hidden = "a-text-that-must-not-show"
)

func settingsDocument(fields string) string {
	return "---\napiVersion: config.kubeinit/v1\nkind: Settings\n" + fields + "\n"
}

// everySetting returns Settings with every feature on, and the given audit level. writeSettings provides the files that they name.
func everySetting(auditLevel string) string {
	return `localLoadBalancer: true
kubeletServingCerts: true
encryptSecrets: true
virtualIP: ` + virtualIP + `
addons: [addons/]
certificateRenewal: {}
backup: {directory: /var/backups/cluster, calendar: "Sun 03:00"}
files:
- flag: audit-policy-file
  content: |
    apiVersion: audit.k8s.io/v1
    kind: Policy
    rules: [{level: ` + auditLevel + `, resources: [{resources: [namespaces]}]}]
- {flag: token-auth-file, source: tokens.csv}`
}

// audited has the API server read its audit policy.
const audited = quickKeys + "apiServer: {extraArgs: [{name: audit-log-path, value: '-'}]}"

func writeSettings(t *testing.T, h *lab.Host, c config, fields string) {
	t.Helper()
	h.WriteFile(t, configPath, c.String()+settingsDocument(fields))
	h.WriteFile(t, "/root/tokens.csv", hidden+",static-user,1,system:masters\n")
	h.WriteFile(t, "/root/addons/idle.yaml", `{apiVersion: apps/v1, kind: Deployment, metadata: {name: idle}, spec: {replicas: 0, selector: {matchLabels: {a: b}},
  template: {metadata: {labels: {a: b}}, spec: {containers: [{name: main, image: none}]}}}}`)
}

// rollOut runs a command on the first host, and then apply wherever the results ask for it.
func rollOut(t *testing.T, hosts []*lab.Host, command ...string) {
	t.Helper()
	run := func(h *lab.Host, command ...string) output.ApplyResult {
		r := h.Try(t, append(command, "--yes", "-o", "json")...)
		if wantSuccess(t, r); strings.Contains(r.Stdout+r.Stderr, hidden) {
			t.Fatalf("a secret is shown:\n%s%s", r.Stdout, r.Stderr)
		}
		result := decode[output.ApplyResult](t, r.Stdout)
		t.Logf("%s: %d changes in %.0fs, leaving %s", h.Name, len(result.Changes), r.Elapsed.Seconds(), result.PendingNodes)
		return result
	}
	result := run(hosts[0], command...)
	for stages := 0; len(result.PendingNodes) > 0 || result.RunAgain; stages++ {
		if stages == 6 {
			t.Fatalf("the change does not end: %+v", result)
		}
		for _, h := range hosts {
			if slices.Contains(result.PendingNodes, h.Name) {
				run(h, "kubeinit", "apply")
			}
		}
		result = run(hosts[0], "kubeinit", "apply")
	}
}

// etcdHolds reports whether any page of a member's database has a text, whether or not that page is in use.
func etcdHolds(t *testing.T, h *lab.Host, text string) bool {
	t.Helper()
	return h.Try(t, "grep", "-qaF", text, "/var/lib/etcd/member/snap/db").ExitCode == 0
}

func wantSecretReadable(t *testing.T, h *lab.Host) {
	t.Helper()
	wantSame(t, "the Secret", hidden, awaitCommand(t, h, "kubectl", "get", "secret", "probe", "-o", "go-template={{.data.text|base64decode}}"))
}

// wantEverySetting checks what everySetting asks of control planes and a worker.
func wantEverySetting(t *testing.T, controlPlanes []*lab.Host, worker *lab.Host) {
	t.Helper()
	n1, all := controlPlanes[0], append(slices.Clone(controlPlanes), worker)
	awaitHealthy(t, all...)
	wantNoDrift(t, all...)
	wantSame(t, "the difference from the file", "", n1.Run(t, "kubeinit", "diff", "--config", configPath))
	n1.Run(t, "kubectl", "get", "deployment", "idle")
	wantText(t, worker.ReadFile(t, "/etc/kubernetes/kubelet.conf"), "127.0.0.1:6444")
	wantText(t, n1.Run(t, "kubeinit", "token", "create", "--print-join-command"), virtualIP+":6443")
	worker.Run(t, "kubeinit", "certs", "auto-renew", "status")
	for _, h := range controlPlanes {
		wantText(t, h.ReadFile(t, "/etc/kubernetes/admin.conf"), virtualIP+":6443")
		wantVerifiedKubelets(t, h, all...)
		h.Run(t, "curl", "-sf", "--cacert", "/etc/kubernetes/pki/ca.crt", "-H", "Authorization: Bearer "+hidden, "https://"+h.IP+":6443/api/v1/nodes")
		report := examine(t, h)
		for _, check := range []string{"RenewalTimer", "BackupTimer", "SettingsRollout", "VirtualIP"} {
			wantText(t, report.result(check), "ok: ")
		}
		if wantSecretReadable(t, h); etcdHolds(t, h, hidden) || !etcdHolds(t, h, "k8s:enc:secretbox:v1:") {
			t.Fatalf("etcd on %s holds a plain Secret, or no encrypted one", h.Name)
		}
	}
}

// TestSettingsFromOneFile makes three control planes and a worker with no flags, and then changes their files and their key.
func TestSettingsFromOneFile(t *testing.T) {
	lab.Full(t)
	hosts := lab.New(t).Hosts(t, 1, 2, 3, 4)
	n1, n2, controlPlanes, worker := hosts[0], hosts[1], hosts[:3], hosts[3]
	c, apply := config{cluster: audited}, []string{"kubeinit", "apply", "--config", configPath}
	steps(t,
		step{"init and join", func(t *testing.T) {
			writeSettings(t, n1, c, everySetting("Metadata"))
			wantText(t, n1.Run(t, "kubeinit", "init", "--config", configPath), "kubeinit join "+virtualIP+":6443")
			worker.Sh(t, n1.Run(t, "kubeinit", "token", "create", "--node", worker.Name, "--print-join-command"))
			for _, h := range controlPlanes[1:] {
				h.Sh(t, n1.Run(t, "kubeinit", "token", "create", "--control-plane"))
			}
			n1.Run(t, "kubectl", "create", "secret", "generic", "probe", "--from-literal=text="+hidden)
			wantEverySetting(t, controlPlanes, worker)
			wantText(t, n1.Run(t, "kubeinit", "init", "--config", configPath), "Nothing was changed")
		}},
		step{"CoreDNS spreads by itself", func(t *testing.T) {
			awaitCommand(t, n1, "bash", "-c", `[[ $(kubectl -n kube-system get pods -l k8s-app=kube-dns -o custom-columns=:spec.nodeName --no-headers | sort -u | wc -l) = 2 ]]`)
			awaitCommand(t, n1, "test", "!", "-e", "/etc/systemd/system/kubeinit-spread-dns.timer")
		}},
		step{"a bad file is rolled back, and a good one reaches every control plane", func(t *testing.T) {
			const policy = "/etc/kubernetes/kubeinit-files/kube-apiserver/audit-policy-file"
			writeSettings(t, n1, c, everySetting("Everything"))
			wantRefusal(t, n1.Try(t, append(apply, "--yes")...), "rolled back")
			wantText(t, n1.ReadFile(t, policy), "Metadata")
			wantNoDrift(t, n1)
			writeSettings(t, n1, c, everySetting("Request"))
			before := pidOf(t, n2, "kube-apiserver")
			rollOut(t, hosts, apply...)
			if wantText(t, n2.ReadFile(t, policy), "Request"); pidOf(t, n2, "kube-apiserver") == before {
				t.Fatal("the API server has not been restarted")
			}
		}},
		step{"the key is replaced through a kill", func(t *testing.T) {
			const keys = "/etc/kubernetes/pki/kubeinit-encryption.yaml"
			stopWriting := keepWriting(t, controlPlanes)
			killAfter(t, n1, "[control-plane] restart kube-apiserver", "kubeinit", "secrets", "rotate-key", "--yes")
			rollOut(t, hosts, "kubeinit", "secrets", "rotate-key")
			stopWriting()
			for _, h := range controlPlanes {
				wantSame(t, "the key file", n1.ReadFile(t, keys), h.ReadFile(t, keys))
				if file := h.ReadFile(t, keys); strings.Count(file, "secret:") != 1 || strings.Contains(file, "name: key1") || etcdHolds(t, h, "secretbox:v1:key1:") {
					t.Fatalf("%s still has the first key, or data under it", h.Name)
				}
			}
			wantEverySetting(t, controlPlanes, worker)
		}},
	)
}

// TestSettingsOnKubeadmCluster turns every setting on and off again, under a workload.
func TestSettingsOnKubeadmCluster(t *testing.T) {
	lab.Full(t)
	hosts := lab.New(t).Hosts(t, 1, 2)
	n1, worker := hosts[0], hosts[1]
	c, apply := config{cluster: audited}, []string{"kubeinit", "apply", "--config", configPath}
	n1.Run(t, c.initCommand(t, n1, "kubeadm")...)
	worker.Sh(t, n1.Run(t, "kubeadm", "token", "create", "--print-join-command"))
	n1.Run(t, "kubectl", "create", "secret", "generic", "probe", "--from-literal=text="+hidden)
	awaitHealthy(t, hosts...)
	stopServing := keepServing(t, n1, worker)
	traces := func() string {
		return n1.Sh(t, `kubectl get -A -o name configmaps,secrets,leases,roles,rolebindings,clusterroles,clusterrolebindings,flowschemas,deployments | grep -E 'kubeinit|idle' || true
openssl x509 -noout -ext subjectAltName -in /etc/kubernetes/pki/apiserver.crt; kubectl -n kube-system get configmap kube-proxy -o yaml | grep -o 'server: .*'`) +
			n1.Sh(t, settingsTraces) + worker.Sh(t, settingsTraces)
	}
	before := traces()
	steps(t,
		step{"doctor names the single points", func(t *testing.T) {
			lab.Eventually(t, waitTimeout, "doctor to see CoreDNS on one node", func() error {
				if result := examine(t, n1).result("CoreDNSSpread"); !strings.Contains(result, "warning: every CoreDNS replica is on") {
					return errors.New(result)
				}
				return nil
			})
			report := examine(t, n1)
			wantText(t, report.result("RenewalTimer")+report.result("BackupTimer"), "warning: nothing renews", "warning: this node makes no backups")
			wantText(t, n1.Run(t, "kubeinit", "addon", "spread-dns", "-o", "json"), `"action": "delete"`)
		}},
		step{"on, through a kill", func(t *testing.T) {
			if !etcdHolds(t, n1, hidden) {
				t.Fatal("the search does not find a plain Secret")
			}
			writeSettings(t, n1, c, everySetting("Metadata"))
			killAfter(t, n1, "[encryption] rewrite every Secret", append(apply, "--yes")...)
			rollOut(t, hosts, apply...)
			wantEverySetting(t, hosts[:1], worker)
			wantKubeadmAgrees(t, n1, lab.KubernetesVersion)
			n1.Run(t, "kubeinit", "backup", "create", "/root/on.tar.gz")
		}},
		step{"off", func(t *testing.T) {
			writeSettings(t, n1, c, "")
			rollOut(t, hosts, apply...)
			awaitHealthy(t, hosts...)
			wantNoDrift(t, hosts...)
			wantSecretReadable(t, n1)
			wantSame(t, "what the Settings touch", before, traces())
			stopServing()
			checkTraffic(t, n1, n1, worker)
		}},
		step{"the backup from when they were on is restored", func(t *testing.T) {
			n1.Run(t, "kubeinit", "backup", "restore", "--yes", "/root/on.tar.gz")
			wantSecretReadable(t, n1)
			wantText(t, n1.ReadFile(t, "/etc/kubernetes/admin.conf"), virtualIP)
			wantText(t, n1.ReadFile(t, "/etc/kubernetes/kubeinit-files/kube-apiserver/token-auth-file"), hidden)
			awaitHealthy(t, n1)
			wantNoDrift(t, n1)
		}},
	)
}

// settingsTraces prints what the Settings may change on a host.
const settingsTraces = `cd /etc; find kubernetes/kubeinit-* kubernetes/pki/kubeinit-* systemd/system/kubeinit-* -type f 2>/dev/null || true
grep -h server: kubernetes/*.conf; grep -h serverTLSBootstrap /var/lib/kubelet/config.yaml || true
pgrep -af '^kube-apiserver ' | cut -d' ' -f2-; ip -o address show dev eth0 | grep -o 'inet [^ ]*'`
