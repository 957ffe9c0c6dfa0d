//go:build linux

package e2e

import (
	cryptorand "crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/pem"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kubeinit/kubeinit/test/lab"
)

// expire re-signs every certificate of a host so that it expired an hour ago. The hosts share one clock, so time cannot be advanced instead.
func expire(t *testing.T, h, signer *lab.Host) {
	t.Helper()
	var cas []tls.Certificate
	for _, name := range []string{"ca", "front-proxy-ca", "etcd/ca"} {
		ca, err := tls.X509KeyPair([]byte(signer.ReadFile(t, "/etc/kubernetes/pki/"+name+".crt")), []byte(signer.ReadFile(t, "/etc/kubernetes/pki/"+name+".key")))
		orFatal(t, err)
		cas = append(cas, ca)
	}
	expired := func(text string) string {
		block, rest := pem.Decode([]byte(text))
		cert, err := x509.ParseCertificate(block.Bytes)
		orFatal(t, err)
		issuer := cas[slices.IndexFunc(cas, func(ca tls.Certificate) bool { return cert.CheckSignatureFrom(ca.Leaf) == nil })]
		cert.NotBefore, cert.NotAfter = time.Now().AddDate(-1, 0, 0), time.Now().Add(-time.Hour)
		block.Bytes, err = x509.CreateCertificate(cryptorand.Reader, cert, issuer.Leaf, cert.PublicKey, issuer.PrivateKey)
		orFatal(t, err)
		return string(pem.EncodeToMemory(block)) + string(rest)
	}
	for path := range strings.FieldsSeq(h.Sh(t, `find /etc/kubernetes/pki -name '*.crt' ! -name '*ca.crt'; readlink -f /var/lib/kubelet/pki/kubelet-client-current.pem`)) {
		h.WriteFile(t, path, expired(h.ReadFile(t, path)))
	}
	embedded := regexp.MustCompile(`client-certificate-data: \S+`)
	for path := range strings.FieldsSeq(h.Sh(t, "ls /etc/kubernetes/*.conf")) {
		h.WriteFile(t, path, embedded.ReplaceAllStringFunc(h.ReadFile(t, path), func(line string) string {
			name, value, _ := strings.Cut(line, " ")
			cert, err := base64.StdEncoding.DecodeString(value)
			orFatal(t, err)
			return name + " " + base64.StdEncoding.EncodeToString([]byte(expired(string(cert))))
		}))
	}
	h.PowerOff(t)
	h.PowerOn(t)
}

// TestDayTwo takes a control plane and a worker through renewals, a patch upgrade and a rotation of the CA.
func TestDayTwo(t *testing.T) {
	hosts := lab.New(t).Hosts(t, 1, 2)
	n1, n2 := hosts[0], hosts[1]
	// On a terminal, init shows the join command before it has finished.
	first := n1.Start(t, "script", "--quiet", "--return", "--command", "TERM=xterm "+strings.Join(config{cluster: quickKeys}.initCommand(t, n1, "kubeinit"), " "), "/dev/null")
	awaitText(t, first, "Workers can join now", "sha256:")
	n2.Sh(t, regexp.MustCompile(`kubeinit join \S+ --token \S+ \S+ sha256:\w+`).FindString(first.Output()))
	wantSuccess(t, first.Wait())
	n1.Run(t, "kubectl", "get", "node", n2.Name)
	renewDue := []string{"kubeinit", "certs", "renew", "all", "--if-expiring", "30d", "--restart"}
	steps(t,
		step{"nothing is due", func(t *testing.T) {
			for _, h := range hosts {
				before := hostState(t, h)
				wantText(t, h.Run(t, "kubeinit", "certs", "check-expiration", "--fail-within", "30d"), "kubelet-client", "kubelet-server")
				wantText(t, h.Run(t, renewDue...), "Nothing is due")
				wantUnchanged(t, h, before)
				wantRefusal(t, h.Try(t, "kubeinit", "certs", "check-expiration", "--fail-within", "400d"), "these expire within 400d", "kubelet-server")
			}
		}},
		step{"only the holder is restarted", func(t *testing.T) {
			server, scheduler := pidOf(t, n1, "kube-apiserver"), pidOf(t, n1, "kube-scheduler")
			for _, name := range []string{"apiserver", "etcd-server", "scheduler.conf"} {
				n1.Run(t, "kubeinit", "certs", "renew", name, "--restart")
			}
			if pidOf(t, n1, "kube-apiserver") != server || pidOf(t, n1, "kube-scheduler") == scheduler {
				t.Error("want the scheduler restarted, and the API server not")
			}
		}},
		step{"the timer", func(t *testing.T) {
			serving := n2.ReadFile(t, "/var/lib/kubelet/pki/kubelet.crt")
			wantSame(t, "the exit code of status", 1, n2.Try(t, "kubeinit", "certs", "auto-renew", "status").ExitCode)
			wantMatch(t, `Next run: \w+ \d{4}-`, n2.Run(t, "kubeinit", "certs", "auto-renew", "enable", "--if-expiring", "400d"))
			n2.Run(t, "systemctl", "start", "kubeinit-renew.service")
			if n2.ReadFile(t, "/var/lib/kubelet/pki/kubelet.crt") == serving {
				t.Error("the kubelet's serving certificate was not renewed")
			}
			n2.Run(t, "kubeinit", "certs", "auto-renew", "status")
			n2.Run(t, "kubeinit", "certs", "auto-renew", "disable")
			wantSame(t, "the units", "", n2.Sh(t, "find /etc/systemd -name 'kubeinit*'"))
		}},
		step{"a patch upgrade", func(t *testing.T) {
			// The next patch is the same binaries under another tag.
			const next = "v1.34.4"
			for _, h := range hosts {
				h.Run(t, "sh", "-ec", `for name in apiserver controller-manager scheduler proxy; do ctr -n k8s.io images tag registry.k8s.io/kube-$name:$0 registry.k8s.io/kube-$name:$1; done`,
					lab.KubernetesVersion, next)
			}
			n1.Run(t, "kubeinit", "upgrade", "apply", "--yes", next)
			n2.Run(t, "kubeinit", "upgrade", "node")
			awaitCommand(t, n1, "bash", "-c", `test "$(kubectl -n kube-system get pods -o jsonpath='{..spec.containers[*].image}' | grep -o :$0 | wc -l)" = 5`, next)
			wantNoDrift(t, hosts...)
		}},
		step{"kube-proxy's settings, just after the API server's restart", func(t *testing.T) {
			n1.WriteFile(t, configPath, "{apiVersion: kubeproxy.config.k8s.io/v1alpha1, kind: KubeProxyConfiguration, conntrack: {maxPerCore: 0}, metricsBindAddress: '127.0.0.1:10300'}")
			n1.Run(t, "kubeinit", "apply", "--yes", "--config", configPath)
			for _, h := range hosts {
				awaitCommand(t, h, "curl", "-sf", "http://127.0.0.1:10300/proxyMode")
			}
			wantSame(t, "what the check of the kubelets has left", "", n1.Sh(t, "kubectl -n kube-system get pods,configmaps -o yaml | grep cache-check || true"))
		}},
		step{"a rotation of the CA", func(t *testing.T) {
			n1.Run(t, "cp", "/etc/kubernetes/admin.conf", "/root/old.conf")
			for _, pass := range []string{"trust", "switch", "drop"} {
				for _, h := range hosts {
					h.Run(t, "kubeinit", "certs", "rotate-ca", pass, "--yes")
				}
			}
			wantText(t, n1.Run(t, "kubeinit", "certs", "rotate-ca", "status"), "The rotation is finished")
			wantText(t, n1.Try(t, "kubectl", "--kubeconfig=/root/old.conf", "--insecure-skip-tls-verify", "get", "nodes").Stderr, "You must be logged in")
		}},
		step{"an expired cluster is revived", func(t *testing.T) {
			expire(t, n2, n1)
			expire(t, n1, n1)
			if n1.Try(t, "kubectl", "get", "nodes").ExitCode == 0 {
				t.Fatal("the cluster still answers")
			}
			n1.Run(t, renewDue...)
			n1.Run(t, "kubeinit", "certs", "check-expiration", "--fail-within", "30d")
			wantRefusal(t, n2.Try(t, renewDue...), "the kubelet's certificate has expired", "--print-join-command")
			n2.Sh(t, n1.Run(t, "kubeinit", "token", "create", "--print-join-command"))
			checkTraffic(t, n1, n1, n2)
			awaitHealthy(t, n1, n2)
		}},
	)
}
