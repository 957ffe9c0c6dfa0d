package cmd

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"net/http"
	"net/netip"
	"regexp"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/phases/certs/rotation"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/pki"
)

func TestRestoreIsRefusedWhileTheClusterLivesElsewhere(t *testing.T) {
	onSimulatedHost(t, runningHost, func(t *testing.T, h *simulatedHost) {
		h.do("backup create /root/backup")
		// This host has a healthy cluster of its own, as it would after a trial restore.
		other := newSimulatedCluster(t).newHost("other", "192.0.2.12")
		other.run(simulatedInit, "init")
		other.Disk.Put("/root/backup", h.Disk.Text("/root/backup"))
		before := other.exact()
		other.refuse("", "backup restore /root/backup --yes", "an API server is ready at 192.0.2.11:6443", "would split the cluster")
		for _, code := range []int{http.StatusUnauthorized, http.StatusForbidden} {
			other.Facts.Fail = func(fake.Op, string) error { return &host.StatusError{Code: code} }
			other.fault = func(part string, _ fake.Op, _ string) error {
				if part == "API" {
					return &tls.CertificateVerificationError{Err: x509.UnknownAuthorityError{}}
				}
				return nil
			}
			other.refuse("", "backup restore /root/backup --yes", "would split the cluster")
		}
		expect.Equal(t, other.exact(), before)
		// A restore in place is allowed, because the API server at the endpoint is the host's own.
		h.do("backup restore /root/backup --yes")
	})
}

func TestRestoreLeavesOneSetOfCAs(t *testing.T) {
	manySerialRuns(t)
	passes := []string{"trust --authorities all", "switch", "drop"}
	for saved := range len(passes) + 1 {
		for reached := max(saved, 1); reached <= len(passes); reached++ {
			t.Run(fmt.Sprintf("saved after %d steps, restored after %d", saved, reached), func(t *testing.T) {
				t.Parallel()
				onSimulatedHost(t, runningHost, func(t *testing.T, h *simulatedHost) {
					rotate := func(passes []string) {
						for _, pass := range passes {
							h.do("certs rotate-ca " + pass + " --yes")
						}
					}
					keys := func() map[string]string {
						files := map[string]string{}
						for path, file := range h.Disk.Snapshot() {
							if strings.HasPrefix(path, "/etc/kubernetes/pki/") && regexp.MustCompile(`(ca|sa|signer)\.\w+$`).MatchString(path) {
								files[path] = file.Data
							}
						}
						return files
					}
					rotate(passes[:saved])
					h.do("backup create /root/backup")
					want := keys()
					rotate(passes[saved:reached])
					trustedByWorkers := h.Disk.Text("/etc/kubernetes/pki/ca.crt")
					h.do("backup restore /root/backup --yes")
					expect.Equal(t, keys(), want)
					expect.Equal(t, h.mismatches(false), nil)
					if saved > 0 {
						h.wantServedChainTrustedBy(trustedByWorkers)
					}
				})
			})
		}
	}
}

func (h *simulatedHost) wantServedChainTrustedBy(bundle string) {
	h.cluster.t.Helper()
	const served = "/etc/kubernetes/pki/apiserver"
	server := pki.Identity{Usages: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}}
	expect.NoError(h.cluster.t, (&pki.CA{PEM: []byte(bundle)}).Check([]byte(h.Disk.Text(served+".crt")), []byte(h.Disk.Text(served+".key")), server, time.Now()))
}

// check returns the status and the detail of one of doctor's checks.
func (h *simulatedHost) check(name string) string {
	var report output.DoctorReport
	expect.NoError(h.cluster.t, json.Unmarshal([]byte(h.try(nil, "", "doctor", "-o", "json").stdout), &report))
	for _, check := range report.Checks {
		if check.Name == name {
			return string(check.Status) + ": " + check.Detail
		}
	}
	return "no such check"
}

func TestDoctorSeesKubeconfigsThatDoNotTrustTheSigningCA(t *testing.T) {
	manySerialRuns(t)
	onSimulatedHost(t, rotatedUpTo(), func(t *testing.T, h *simulatedHost) {
		const ca = "/etc/kubernetes/pki/ca"
		bundle, key := h.Disk.Text(ca+".crt"), h.Disk.Text(ca+".key")
		h.do("certs rotate-ca switch --yes")
		h.do("certs rotate-ca drop --yes")
		expect.Contains(t, h.check("scheduler.conf"), "ok")
		h.Disk.Put(ca+".crt", bundle)
		h.Disk.Put(ca+".key", key)
		expect.Contains(t, h.check("scheduler.conf"), "failed: it does not trust the CA")
		expect.Contains(t, h.check("apiserver.crt"), "warning: kubernetes.rotated-")
	})
}

func TestALateControlPlaneServesTheCrossSignedCA(t *testing.T) {
	onSimulatedHost(t, runningHost, func(t *testing.T, h *simulatedHost) {
		old := h.Disk.Text("/etc/kubernetes/pki/ca.crt")
		for _, pass := range []string{"trust", "switch", "drop"} {
			h.do("certs rotate-ca " + pass + " --yes")
		}
		h.do("backup create /root/backup")
		h.run(simulatedInit, "init", "phase", "upload-certs", "--upload-certs")
		joined := h.cluster.joiner()
		joined.run(simulatedControlPlane, "join")
		joined.wantServedChainTrustedBy(old)

		restored := h.cluster.newHost("third", "192.0.2.13")
		restored.Disk.Put("/root/backup", h.Disk.Text("/root/backup"))
		restored.do("backup restore /root/backup --yes --ignore-preflight-errors=ClusterAlive")
		restored.wantServedChainTrustedBy(old)
	})
}

func TestARotationDropsWhatALostOneHasLeftTrusted(t *testing.T) {
	manySerialRuns(t)
	for name, host := range map[string]func(*testing.T) *simulatedHost{"after trust": rotatedUpTo(), "after switch": rotatedUpTo("switch")} {
		t.Run(name, func(t *testing.T) {
			onSimulatedHost(t, host, func(t *testing.T, h *simulatedHost) {
				const dir = "/etc/kubernetes/pki/"
				expect.Contains(t, h.check("Rotation"), "warning: the rotation of")
				_, err := h.cluster.api.Delete(t.Context(), &corev1.ConfigMap{ObjectMeta: kube.System("kubeinit-ca-rotation")})
				expect.NoError(t, err)
				expect.Contains(t, h.check("Rotation"), "failed: this node still trusts the old ca, etcd-ca, front-proxy-ca, sa")
				for _, pass := range []string{"trust", "switch", "drop"} {
					h.do("certs rotate-ca " + pass + " --yes")
				}
				for _, bundle := range []string{"ca.crt", "etcd/ca.crt", "front-proxy-ca.crt", "sa.pub"} {
					expect.Equal(t, strings.Count(h.Disk.Text(dir+bundle), "-----BEGIN"), 1)
				}
				expect.Equal(t, h.mismatches(false), nil)
				expect.Equal(t, h.check("Rotation"), "ok: ")
			})
		})
	}
}

func TestRestoreBringsBackTheTimers(t *testing.T) {
	onSimulatedHost(t, runningHost, func(t *testing.T, h *simulatedHost) {
		h.run("", "backup", "schedule", "enable", `/srv/odd $HOME %h "name"`, "--keep", "3", "--calendar", "Mon 03:00")
		h.do("certs auto-renew enable --if-expiring 60d")
		h.do("backup create /root/backup")
		fresh := h.cluster.newHost("second", "192.0.2.12")
		fresh.Disk.Put("/root/backup", h.Disk.Text("/root/backup"))
		fresh.do("backup restore /root/backup --yes --ignore-preflight-errors=ClusterAlive")
		for _, unit := range []string{"backup.service", "backup.timer", "renew.service", "renew.timer"} {
			expect.Equal(t, fresh.Disk.Text("/etc/systemd/system/kubeinit-"+unit), h.Disk.Text("/etc/systemd/system/kubeinit-"+unit))
		}
		fresh.do("backup schedule status")
	})
}

func TestPruningKeepsTheBackupJustMade(t *testing.T) {
	onSimulatedHost(t, runningHost, func(t *testing.T, h *simulatedHost) {
		const future, old = "/backups/kubeinit-backup-first-20990101T000000Z.tar.gz", "/backups/kubeinit-backup-first-19990101T000000Z.tar.gz"
		h.Disk.Put(future, "")
		h.Disk.Put(old, "")
		made := h.do("backup create /backups/ --keep 1")
		expect.Contains(t, made.stderr, future+" is dated in the future")
		expect.Equal(t, []bool{h.Exists(strings.Fields(made.stdout)[1]), h.Exists(future), h.Exists(old)}, []bool{true, true, false})
	})
}

func TestAnInterruptedReaddressFollowsTheHostToItsNextAddress(t *testing.T) {
	manySerialRuns(t)
	const readdress = "node readdress --yes"
	// The endpoint is the node's own address, so that it moves too.
	for _, endpoint := range []string{"", "192.0.2.11:6443"} {
		at := func(t *testing.T, addresses ...string) *simulatedHost {
			h := freshHost(t)
			h.run(strings.Replace(simulatedInit, "api.example.com", `"`+endpoint+`"`, 1), "init")
			for _, address := range addresses {
				h.Facts.Addresses[0] = netip.MustParseAddr(address)
				h.do(readdress)
			}
			return h
		}
		for _, last := range []string{"192.0.2.31", "192.0.2.11"} {
			var want map[string]string
			synctest.Test(t, func(t *testing.T) { want = at(t, "192.0.2.21", last).meaning() })
			for _, death := range []string{kubeinit.AdminKubeconfig, kubeinit.ManifestPath(kubeinit.APIServer), "cluster-info", "kube-proxy"} {
				synctest.Test(t, func(t *testing.T) {
					h := at(t)
					for _, address := range []string{"192.0.2.21", "192.0.2.22"} {
						h.Facts.Addresses[0] = netip.MustParseAddr(address)
						h.dieAt(death, "", readdress)
					}
					h.Facts.Addresses[0] = netip.MustParseAddr(last)
					h.do(readdress)
					got := h.meaning()
					// kube-proxy is restarted only if it had been pointed elsewhere.
					delete(got, "DaemonSet kube-system/kube-proxy")
					delete(want, "DaemonSet kube-system/kube-proxy")
					expect.Equal(t, got, want)
				})
			}
		}
	}
}

func TestAnUnfinishedRestoreIsRefusedOnceTheClusterLivesElsewhere(t *testing.T) {
	onSimulatedHost(t, runningHost, func(t *testing.T, h *simulatedHost) {
		h.do("backup create /root/backup")
		other := newSimulatedCluster(t).newHost("other", "192.0.2.12")
		other.Disk.Put("/root/backup", h.Disk.Text("/root/backup"))
		other.dieAt(kubeinit.ManifestPath(kubeinit.APIServer), "", "backup restore /root/backup --yes --ignore-preflight-errors=ClusterAlive")
		other.Facts.Fail = nil
		other.refuse("", "backup restore /root/backup --yes", "would split the cluster")
	})
}

func TestARotationKeepsAnotherClustersCAAndDropsTheOriginalEverywhere(t *testing.T) {
	manySerialRuns(t)
	onSimulatedHost(t, runningHost, func(t *testing.T, h *simulatedHost) {
		const bundle = "/etc/kubernetes/pki/ca.crt"
		other := newSimulatedCluster(t).newHost("other", "192.0.2.12")
		other.run(simulatedInit, "init", "phase", "certs", "ca")
		original, foreign := h.Disk.Text(bundle), other.Disk.Text(bundle)
		h.Disk.Put(bundle, original+foreign)
		for range 2 {
			expect.Contains(t, h.do("certs rotate-ca trust --yes").stderr, bundle+" holds 1 more that no known rotation has made")
			h.do("certs rotate-ca switch --yes")
			h.do("certs rotate-ca drop --yes")
			expect.Contains(t, h.Disk.Text(bundle), foreign)
			expect.Equal(t, h.check("Rotation"), "ok: ")
			// A worker that had not completed the last step when the state was lost still trusts the original.
			latest, err := rotation.Load(t.Context(), h.cluster.api)
			expect.NoError(t, err)
			expect.Contains(t, latest.Replacements["ca"].Old, original)
			_, err = h.cluster.api.Delete(t.Context(), &corev1.ConfigMap{ObjectMeta: kube.System("kubeinit-ca-rotation")})
			expect.NoError(t, err)
		}
	})
}
