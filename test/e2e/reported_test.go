//go:build linux

package e2e

import (
	"strings"
	"testing"

	"github.com/kubeinit/kubeinit/test/lab"
)

// TestReportedFaults covers faults from public bug reports that only real components show.
func TestReportedFaults(t *testing.T) {
	lab.Full(t)
	hosts := lab.New(t).Hosts(t, 1, 2)
	n1, n2 := hosts[0], hosts[1]
	const policy, policyFile = "apiVersion: audit.k8s.io/v1\nkind: Policy\nrules: [{level: None}]\n", "/etc/audit/policy.yaml"
	const resolvConf = "/run/systemd/resolve/resolv.conf"
	c := config{init: "localAPIEndpoint: {advertiseAddress: " + n1.IP + "}", proxy: kubeletDocument("resolvConf: " + resolvConf), cluster: quickKeys + `
controlPlaneEndpoint: ` + n1.IP + `
etcd: {local: {extraArgs: [{name: quota-backend-bytes, value: "16000000"}]}}
apiServer:
  extraArgs: [{name: audit-policy-file, value: ` + policyFile + `}]
  extraVolumes: [{name: audit, hostPath: /etc/audit, mountPath: /etc/audit, readOnly: true}]`}
	n1.WriteFile(t, policyFile, policy)
	n1.WriteFile(t, resolvConf, "nameserver 192.0.2.1\n")
	var join []string
	wantHealthyNow := func(t *testing.T, h *lab.Host) {
		t.Helper()
		r := h.Try(t, "kubeinit", "doctor")
		wantSuccess(t, r)
		t.Logf("doctor took %.1fs: %s", r.Elapsed.Seconds(), r.Stderr)
	}
	steps(t,
		step{"cgroup drivers that differ", func(t *testing.T) {
			wantRefusal(t, n1.Try(t, config{proxy: kubeletDocument("cgroupDriver: cgroupfs")}.initCommand(t, n1, "kubeinit")...), "containerd uses systemd")
			n2.Sh(t, "sed -i.kept /SystemdCgroup/d /etc/containerd/config.toml; systemctl restart containerd")
			wantRefusal(t, n2.Try(t, config{}.initCommand(t, n2, "kubeinit", "--dry-run")...), "SystemdCgroup = true")
			n2.Sh(t, "mv /etc/containerd/config.toml.kept /etc/containerd/config.toml; systemctl restart containerd")
			wantUntouched(t, n1)
		}},
		step{"a late runtime, and a default route through NAT", func(t *testing.T) {
			for _, h := range hosts {
				h.Sh(t, `ip link add nat type veth peer name nat-peer; ip link set nat up; ip link set nat-peer up
ip address add 10.0.2.15/24 dev nat; ip route replace default via 10.0.2.2; echo 127.0.0.1 localhost >/etc/hosts`)
			}
			n1.Run(t, "systemctl", "stop", "containerd")
			run := n1.Start(t, c.initCommand(t, n1, "kubeinit", "--upload-certs", "-o", "json")...)
			awaitText(t, run, "waiting for the container runtime")
			n1.Run(t, "systemctl", "start", "containerd")
			r := run.Wait()
			wantSuccess(t, r)
			made := decode[nodeResult](t, r.Stdout)
			join = joinWith("kubeinit", made.ControlPlaneJoinCommand)
			wantText(t, r.Stderr, "the address 10.0.2.15", "--node-ip "+n1.IP)
			wantText(t, n2.Try(t, joinWith("kubeinit", made.JoinCommand, "--dry-run")...).Stderr, "--node-ip "+n2.IP)
			wantText(t, examine(t, n1).result("NodeAddress"), "warning", "10.0.2.15")
			for _, h := range hosts {
				h.Sh(t, "ip link delete nat; ip route replace default via 192.0.2.1")
			}
			wantHealthyNow(t, n1)
		}},
		step{"hand edits of the addons", func(t *testing.T) {
			n1.Sh(t, `kubectl -n kube-system set resources deployment/coredns daemonset/kube-proxy --limits=memory=600Mi
kubectl -n kube-system patch deployment/coredns --type=json -p '[{"op": "add", "path": "/spec/template/spec/tolerations/-", "value": {"key": "infra"}}]'`)
			n1.WriteFile(t, "/root/patches/corednsdeployment.yaml",
				"spec: {template: {spec: {containers: [{name: coredns, env: [{name: PATCHED, value: x}]}]}}}")
			addons := func() string {
				return n1.Run(t, "kubectl", "-n", "kube-system", "get", "deployment/coredns", "daemonset/kube-proxy", "-o", "jsonpath={.items[*].spec}")
			}
			edited := addons()
			upgrade := []string{"kubeinit", "upgrade", "apply", "-y", lab.KubernetesVersion}
			n1.Run(t, append(upgrade, "--patches", "/root/patches")...)
			wantText(t, addons(), "PATCHED", "600Mi", "infra")
			if again := n1.Try(t, append(upgrade, "--dry-run")...); strings.Contains(again.Stderr, "update Deployment") {
				t.Errorf("a second upgrade would change CoreDNS:\n%s", again.Stderr)
			}
			n1.Run(t, append(upgrade, "--patches=")...)
			wantSame(t, "the addons", edited, addons())
		}},
		step{"a stray manifest", func(t *testing.T) {
			const stray = "/etc/kubernetes/manifests/kube-scheduler.yaml.bak"
			n1.Run(t, "cp", strings.TrimSuffix(stray, ".bak"), stray)
			wantRefusal(t, n1.Try(t, "kubeinit", "upgrade", "apply", "-y", lab.KubernetesVersion), stray)
			wantText(t, examine(t, n1).result("StrayManifests"), "failed", stray)
			n1.Sh(t, "mv "+stray+" /etc/kubernetes/; systemctl restart kubelet")
			wantHealthyNow(t, n1)
		}},
		step{"a control plane that lacks files", func(t *testing.T) {
			wantRefusal(t, n2.Try(t, append(join, "--dry-run")...), policyFile)
			wantRefusal(t, n2.Try(t, join...), policyFile)
			wantUntouched(t, n2)
			wantSame(t, "the members", "n1=ok", examine(t, n1).members())
			n2.WriteFile(t, policyFile, policy)
			n2.Run(t, join...)
			n2.Sh(t, "! grep resolvConf /var/lib/kubelet/config.yaml")
			wantHealthyNow(t, n2)
		}},
		step{"a member with no Node", func(t *testing.T) {
			n2.Run(t, "systemctl", "stop", "kubelet")
			n1.Run(t, "kubectl", "delete", "node", n2.Name)
			wantText(t, examine(t, n1).result("MemberNodes"), "failed", "etcd member n2")
			resetHost(t, n2)
		}},
		step{"doctor right after kubeadm's init", func(t *testing.T) {
			n2.Run(t, config{cluster: quickKeys}.initCommand(t, n2, "kubeadm")...)
			wantHealthyNow(t, n2)
			n2.PowerOff(t)
		}},
		step{"doctor right after a reboot", func(t *testing.T) {
			n1.PowerOff(t)
			n1.PowerOn(t)
			n1.WriteFile(t, resolvConf, "nameserver 192.0.2.1\n")
			wantHealthyNow(t, n1)
		}},
		step{"a full etcd", func(t *testing.T) {
			wantText(t, n1.Sh(t, `head -c 700000 /dev/urandom >/root/filler
for i in $(seq 40); do kubectl create configmap filler-$i --from-file /root/filler 2>&1 || break; done`), "database space exceeded")
			member := examine(t, n1).result("Member-n1")
			wantText(t, member, "failed", "NOSPACE", "etcdctl defrag", "etcdctl alarm disarm", "--quota-backend-bytes")
			if strings.Contains(member, "node remove") {
				t.Errorf("doctor suggests removing the only member: %s", member)
			}
		}},
		step{"a changed host name", func(t *testing.T) {
			n1.Sh(t, "hostname renamed; systemctl restart kubelet; sleep 5")
			table := n1.Try(t, "kubeinit", "doctor")
			wantRefusal(t, table, "Hostname")
			if wantText(t, table.Stdout, "the host name has changed from n1 to renamed"); strings.Contains(table.Stdout, "holds that port") {
				t.Errorf("doctor blames a port:\n%s", table.Stdout)
			}
		}},
	)
}
