//go:build linux

package e2e

import (
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/kubeinit/kubeinit/test/lab"
)

// TestRotation replaces all the CAs and the service account key of three control planes and a worker.
func TestRotation(t *testing.T) {
	lab.Full(t)
	l := lab.New(t)
	controlPlanes, made := threeControlPlanes(t, l)
	n1, n2, n3, n4 := controlPlanes[0], controlPlanes[1], controlPlanes[2], l.Host(t, 4)
	n4.Sh(t, made.JoinCommand)
	all := []*lab.Host{n1, n2, n3, n4}
	awaitReady(t, n1, all...)
	stop := keepServing(t, n1, n4)
	n1.Sh(t, "cp /etc/kubernetes/admin.conf /root/old.conf; cp -r /etc/kubernetes/pki /root/old-pki; kubectl create token default >/root/old.token")
	readySince := func() string {
		return n1.Run(t, "kubectl", "get", "nodes", "-o", `jsonpath={range .items[*].status.conditions[?(@.type=="Ready")]}{.status} {.lastTransitionTime} {end}`)
	}
	since := readySince()
	pass := func(args ...string) []string {
		return slices.Concat([]string{"kubeinit", "certs", "rotate-ca"}, args, []string{"--yes"})
	}
	steps(t,
		step{"trust", func(t *testing.T) {
			before := hostState(t, n1)
			wantText(t, n1.Run(t, pass("trust", "--authorities", "all", "--dry-run")...), "+subject: CN=kubernetes.rotated-", "restart etcd")
			wantUnchanged(t, n1, before)
			wantRefusal(t, n1.Try(t, pass("switch")...), "no rotation is under way")
			killAfter(t, n1, "[certs] update /etc/kubernetes/pki/ca.crt", pass("trust", "--authorities", "all")...)
			follow := regexp.MustCompile(`kubeinit certs rotate-ca trust --certificate-key \w+`).FindString(n1.Run(t, pass("trust")...)) + " --yes"
			wantRefusal(t, n2.Try(t, pass("trust")...), "lacks the new keys")
			n2.Sh(t, follow)
			n3.Sh(t, follow)
			wantRefusal(t, n1.Try(t, pass("switch")...), "have not completed step 1 (trust), and would be cut off: n4;")
			wantText(t, n2.Run(t, "kubeinit", "certs", "rotate-ca", "status"), "none    n4")
			n4.Run(t, pass("trust")...)
		}},
		step{"switch", func(t *testing.T) {
			killAfter(t, n1, "[certs] update /etc/kubernetes/pki/ca.key", pass("switch")...)
			n1.Run(t, pass("switch")...)
			wantRefusal(t, n4.Try(t, pass("switch")...), "the control planes must complete step 2 (switch) first")
			for _, h := range all[1:] {
				h.Run(t, pass("switch")...)
			}
			// This client trusts the old CA alone.
			n1.Run(t, "kubectl", "--kubeconfig", "/root/old.conf", "get", "nodes")
		}},
		step{"drop", func(t *testing.T) {
			killAfter(t, n1, "[control-plane] restart kube-apiserver", pass("drop")...)
			for _, h := range all {
				h.Run(t, pass("drop")...)
			}
			wantText(t, n3.Run(t, "kubeinit", "certs", "rotate-ca", "status"), "The rotation is finished")
		}},
		step{"the old is refused, and all else goes on", func(t *testing.T) {
			for _, h := range controlPlanes {
				server := "--server=https://" + h.IP + ":6443"
				wantText(t, n1.Try(t, "kubectl", server, "--kubeconfig=/root/old.conf", "get", "nodes").Stderr, "You must be logged in")
				wantText(t, n1.Sh(t, `curl -sk -H "Authorization: Bearer $(cat /root/old.token)" https://`+h.IP+`:6443/api`), "Unauthorized")
				if n1.Try(t, "curl", "-sfk", "--cert", "/root/old-pki/etcd/peer.crt", "--key", "/root/old-pki/etcd/peer.key", "https://"+h.IP+":2379/version").ExitCode == 0 {
					t.Errorf("%s's etcd takes the old certificate", h.Name)
				}
			}
			if published := n1.Run(t, "kubectl", "-n", "kube-system", "get", "configmap", "extension-apiserver-authentication", "-o", "jsonpath={.data}"); strings.Count(published, "BEGIN CERT") != 2 {
				t.Errorf("want one CA of each kind in:\n%s", published)
			}
			// A pod from before the rotation has the new CA, and a token that works.
			awaitCommand(t, n1, "bash", "-c", `read() { kubectl exec client -- cat /var/run/secrets/kubernetes.io/serviceaccount/$1; }
read ca.crt | cmp - /etc/kubernetes/pki/ca.crt && curl -sfk -H "Authorization: Bearer $(read token)" https://192.0.2.19:6443/api`)
			stop()
			wantSame(t, "the Nodes' readiness", since, readySince())
			checkTraffic(t, n1, n2, n4)
			awaitHealthy(t, all...)
			wantNoDrift(t, all...)
			l.Host(t, 5).Sh(t, n2.Run(t, "kubeinit", "token", "create", "--print-join-command"))
			wantText(t, n3.Run(t, "kubeinit", "certs", "rotate-ca", "status"), "The rotation is finished")
		}},
	)
}
