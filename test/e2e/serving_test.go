//go:build linux

package e2e

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/kubeinit/kubeinit/test/lab"
)

// wantVerifiedKubelets reaches each node's kubelet through an API server that verifies it.
func wantVerifiedKubelets(t *testing.T, controlPlane *lab.Host, nodes ...*lab.Host) {
	t.Helper()
	wantText(t, controlPlane.Run(t, "pgrep", "-af", "^kube-apiserver "), "--kubelet-certificate-authority=/etc/kubernetes/pki/ca.crt")
	for _, node := range nodes {
		awaitCommand(t, controlPlane, "bash", "-c", `kubectl -n kube-system logs $(kubectl -n kube-system get pods -l k8s-app=kube-proxy --field-selector spec.nodeName=$0 -o name) | grep -q .`, node.Name)
	}
}

// requestServing asks for a serving certificate with a kubeconfig, and returns the verdict.
func requestServing(t *testing.T, controlPlane, h *lab.Host, kubeconfig, node, names string) string {
	t.Helper()
	name := h.Sh(t, fmt.Sprintf(`request=$(openssl req -new -newkey ed25519 -nodes -keyout /dev/null -subj /O=system:nodes/CN=system:node:%s -addext subjectAltName=%s | base64 -w0)
kubectl --kubeconfig %s create -o jsonpath={.metadata.name} -f - <<EOT
apiVersion: certificates.k8s.io/v1
kind: CertificateSigningRequest
metadata: {generateName: by-hand-}
spec: {signerName: kubernetes.io/kubelet-serving, usages: [digital signature, server auth], request: $request}
EOT`, node, names, kubeconfig))
	awaitCommand(t, controlPlane, "kubectl", "wait", "--for=jsonpath={.status.conditions[0].type}", "csr/"+name)
	return controlPlane.Run(t, "kubectl", "get", "csr", name, "-o", "jsonpath={.status.conditions[0].type}: {.status.conditions[0].message}")
}

func testForgedRequests(t *testing.T, n1, n2 *lab.Host) {
	const own = "/etc/kubernetes/kubelet.conf"
	wantText(t, requestServing(t, n1, n2, own, "n2", "DNS:n2,IP:"+n2.IP), "Approved")
	wantText(t, requestServing(t, n1, n1, "/etc/kubernetes/admin.conf", "n2", "DNS:n2"), "Denied: the requester is not a node")
	wantText(t, requestServing(t, n1, n2, own, "n2", "DNS:example.com"), "Denied", "not among the Node's addresses")
	// A kubelet writes its Node's addresses, so a rogue one would put there what it asks for.
	n2.Run(t, "systemctl", "stop", "kubelet")
	for name, reason := range map[string]string{
		"IP:" + n1.IP: "the API server", "DNS:n1": "also claimed by the node n1", "IP:10.96.0.10": "a Service",
		"DNS:kubernetes.default.svc": "a Service", "DNS:api.example.com": "the API server",
	} {
		san, address, _ := strings.Cut(name, ":")
		kind := map[string]string{"IP": "InternalIP", "DNS": "InternalDNS"}[san]
		n2.Run(t, "curl", "-sf", "--cacert", "/etc/kubernetes/pki/ca.crt", "--cert", "/var/lib/kubelet/pki/kubelet-client-current.pem", "https://127.0.0.1:6444/api/v1/nodes/n2/status",
			"-XPATCH", "-HContent-Type: application/merge-patch+json", "-d", `{"status":{"addresses":[{"type":"`+kind+`","address":"`+address+`"}]}}`)
		wantText(t, requestServing(t, n1, n2, own, "n2", name), "Denied", reason)
	}
	n2.Run(t, "systemctl", "start", "kubelet")
	// Only an administrator can say that an address which a Service uses is the node's.
	n1.Run(t, "kubectl", "expose", "-n", "kube-system", "deployment/coredns", "--name=outside", "--external-ip="+n2.IP)
	awaitCommand(t, n1, "kubectl", "wait", "--for=jsonpath={.status.addresses[0].address}="+n2.IP, "node/n2")
	fix := regexp.MustCompile("kubectl label [^`]*").FindString(requestServing(t, n1, n2, own, "n2", "IP:"+n2.IP))
	wantText(t, n2.Try(t, append(strings.Fields(fix), "--kubeconfig", own)...).Stderr, "is not allowed to modify labels")
	n1.Sh(t, fix)
	wantText(t, requestServing(t, n1, n2, own, "n2", "IP:"+n2.IP), "Approved")
	for _, action := range []string{"get secrets -A", "create pods", "approve signers.certificates.k8s.io/kubernetes.io/kube-apiserver-client", "update nodes"} {
		wantSame(t, "whether the agent can "+action, "no\n", n1.Try(t, append([]string{"kubectl", "auth", "can-i", "--as=kubeinit:agent"}, strings.Fields(action)...)...).Stdout)
	}
	wantSame(t, "the keys that the agent sees", "/etc/kubernetes/kubeinit-agent/approver.pem\n", n1.Sh(t,
		`cd /proc/$(systemctl show --value -p MainPID kubeinit-agent)/root; grep -rlE 'PRIVATE KEY|client-key-data' etc/kubernetes var | grep -v ^var/lib/kubelet/pki/ | sed 's,^,/,'`))
}

// TestServingCerts turns the agent on in a cluster that kubeadm made, and takes that through a new CA, a new address and a restore.
func TestServingCerts(t *testing.T) {
	lab.Full(t)
	hosts := lab.New(t).Hosts(t, 1, 2, 3)
	n1, n2, n3 := hosts[0], hosts[1], hosts[2]
	n1.Run(t, config{cluster: quickKeys + "apiServer: {certSANs: [api.example.com]}"}.initCommand(t, n1, "kubeadm")...)
	n2.Sh(t, n1.Run(t, "kubeinit", "token", "create", "--print-join-command"))
	awaitHealthy(t, n1, n2)
	follow := func(t *testing.T, printed string) {
		n2.Sh(t, regexp.MustCompile(`kubeinit node readdress .*`).FindString(printed))
	}
	steps(t,
		step{"apply turns it on", func(t *testing.T) {
			n2.Run(t, "test", "!", "-e", "/etc/systemd/system/kubeinit-agent.service")
			wantText(t, n1.Run(t, "kubeinit", "apply", "--yes", "--local-load-balancer", "--kubelet-serving-certs"), "still need `kubeinit apply`: n2", "once more on a control plane")
			checkTraffic(t, n1, n2, n1)
			wantText(t, examine(t, n2).result("Agent"), "failed", "`kubeinit apply`")
			n2.Run(t, "kubeinit", "apply", "--yes")
			wantText(t, examine(t, n1).result("KubeletVerification"), "warning", "run it here again")
			n1.Run(t, "kubeinit", "apply", "--yes")
			wantText(t, n2.ReadFile(t, "/etc/kubernetes/kubelet.conf"), "https://127.0.0.1:6444")
			wantText(t, storedConfig(t, n1), "https://127.0.0.1:6444")
			wantVerifiedKubelets(t, n1, n1, n2)
			n1.Run(t, "curl", "-s", "--cacert", "/etc/kubernetes/pki/ca.crt", "https://"+n2.IP+":10250/")
			awaitHealthy(t, n1, n2)
			wantNoDrift(t, n1, n2)
		}},
		step{"forged requests are denied", func(t *testing.T) { testForgedRequests(t, n1, n2) }},
		step{"a new CA", func(t *testing.T) {
			for _, pass := range []string{"trust", "switch", "drop"} {
				n1.Run(t, "kubeinit", "certs", "rotate-ca", pass, "--yes")
				n2.Run(t, "kubeinit", "certs", "rotate-ca", pass, "--yes")
			}
			wantVerifiedKubelets(t, n1, n1, n2)
			awaitHealthy(t, n1, n2)
		}},
		step{"a new address", func(t *testing.T) {
			moveHost(t, n1, "192.0.2.21", n2, n3)
			follow(t, n1.Run(t, "kubeinit", "node", "readdress", "--yes"))
			wantVerifiedKubelets(t, n1, n1, n2)
			awaitHealthy(t, n1, n2)
		}},
		step{"a restore on another host", func(t *testing.T) {
			n1.Run(t, "kubeinit", "backup", "create", archivePath)
			n1.CopyTo(t, n3, archivePath)
			n1.PowerOff(t)
			follow(t, n3.Run(t, "kubeinit", "backup", "restore", archivePath, "--yes"))
			wantVerifiedKubelets(t, n3, n2, n3)
			checkTraffic(t, n3, n2, n3)
			awaitHealthy(t, n2, n3)
			wantNoDrift(t, n2, n3)
		}},
	)
}
