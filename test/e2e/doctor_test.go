//go:build linux

package e2e

import (
	"regexp"
	"strings"
	"testing"
)

func (c *cluster) testDoctor(t *testing.T) {
	n1, n2 := c.controlPlane, c.worker
	awaitHealthy(t, n1, n2, c.spare)
	before := hostState(t, n1)
	report := examine(t, n1)
	for _, name := range []string{"DiskSpace", "CRI", "kubelet", "Node", "etcd", "kube-apiserver", "kube-scheduler", "kube-proxy", "Member-n1", "ca.crt", "admin.conf", "BootstrapTokens", "Skew"} {
		wantText(t, name+" "+report.result(name), name+" ok")
	}
	wantUnchanged(t, n1, before)
	wantUntouched(t, c.spare)
	if roles := report.Role + " " + examine(t, n2).Role + " " + examine(t, c.spare).Role; roles != "control-plane worker none" {
		t.Errorf("the roles are %s", roles)
	}

	c.spare.Sh(t, "mount -t tmpfs -o size=1m tmpfs /var/lib/kubelet; head -c 1000k /dev/zero >/var/lib/kubelet/filler")
	wantText(t, examine(t, c.spare).result("DiskSpace"), "warning", "/var/lib/kubelet has 2% free")
	c.spare.Run(t, "umount", "/var/lib/kubelet")

	n2.Run(t, "systemctl", "stop", "kubelet")
	wantText(t, examine(t, n2).result("kubelet"), "failed", "systemctl start kubelet")
	n2.Run(t, "systemctl", "start", "kubelet")

	const cert = "/etc/kubernetes/pki/etcd/healthcheck-client.crt"
	n1.Run(t, "truncate", "--size", "100", cert)
	table := n1.Try(t, "kubeinit", "doctor")
	wantRefusal(t, table, "etcd/healthcheck-client.crt")
	wantText(t, table.Stdout, "FAILED", "`kubeinit init phase certs etcd-healthcheck-client --config FILE`")
	n1.Run(t, "kubeinit", "init", "phase", "certs", "etcd-healthcheck-client")

	n1.WriteFile(t, "/root/old.yaml", `{apiVersion: v1, kind: Node, metadata: {name: ancient}, status: {nodeInfo: {kubeletVersion: v1.29.0}}}`)
	n1.Run(t, "kubectl", "create", "-f", "/root/old.yaml")
	wantText(t, examine(t, n1).result("Skew"), "failed", "ancient", "v1.29.0")
	n1.Run(t, "kubeinit", "node", "remove", "ancient")
	awaitHealthy(t, n1, n2)
}

func (c *cluster) testBundle(t *testing.T) {
	n1 := c.controlPlane
	// A component that logs secrets is the worst case.
	n1.Sh(t, `log=$(echo /var/log/pods/kube-system_kube-scheduler-*/kube-scheduler)/99.log
{ echo "planted `+fixedToken+`"; cat /etc/kubernetes/pki/ca.key /etc/kubernetes/admin.conf; kubectl create token default; } >"$log"
kubeinit doctor --bundle /root/bundle.tar.gz
rm "$log"`)
	wantText(t, n1.Run(t, "tar", "-tzf", "/root/bundle.tar.gz"), "report.json", "manifests/etcd.yaml", "kubelet/config.yaml", "logs/kubelet.log", "logs/kube-system_kube-apiserver-n1")
	content := n1.Run(t, "tar", "-xzOf", "/root/bundle.tar.gz")
	wantText(t, content, "planted abcdef.<redacted>")
	secrets := strings.Fields(n1.Sh(t, `sed -sn 3p /etc/kubernetes/pki/*.key; sed -n 's/.*client-key-data: .\{100\}\(.\{40\}\).*/\1/p' /etc/kubernetes/*.conf`))
	for _, secret := range append(secrets, "0123456789abcdef") {
		if strings.Contains(content, secret) {
			t.Errorf("the bundle holds %q", secret)
		}
	}
	if found := regexp.MustCompile(`PRIVATE KEY|eyJhbGci`).FindString(content); found != "" {
		t.Errorf("the bundle holds %q", found)
	}
	wantText(t, n1.Run(t, "stat", "--format=%a", "/root/bundle.tar.gz"), "600")
	wantRefusal(t, n1.Try(t, "kubeinit", "doctor", "--bundle", "/etc/kubernetes/pki/ca.key"), "never replaces a file")
}
