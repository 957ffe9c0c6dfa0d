//go:build linux

package e2e

import (
	"strings"
	"syscall"
	"testing"

	"github.com/kubeinit/kubeinit/test/lab"
)

// TestDayTwoSafety takes a rootless control plane and its worker through the mishaps in which a command could lose or hide something.
func TestDayTwoSafety(t *testing.T) {
	lab.Full(t)
	hosts := lab.New(t).Hosts(t, 1, 2)
	n1, n2 := hosts[0], hosts[1]
	const settings = quickKeys + "controlPlaneEndpoint: n1:6443\nfeatureGates: {RootlessControlPlane: true}\n"
	base := config{cluster: settings}
	n2.Sh(t, initCluster(t, n1, config{cluster: settings + "apiServer: {certSANs: [gone.example.com]}"}).JoinCommand)
	awaitHealthy(t, n1, n2)
	rotate := func(pass string, flags ...string) []string {
		return append([]string{"kubeinit", "certs", "rotate-ca", pass, "--yes"}, flags...)
	}
	steps(t,
		step{"a removed name and an exposed key", func(t *testing.T) {
			n1.Sh(t, "pwck --read-only --quiet; chmod 644 /etc/kubernetes/pki/etcd/ca.key; chmod 600 /var/lib/kubelet/config.yaml")
			wantText(t, n1.Try(t, "kubeinit", "diff").Stdout, "etcd/ca.key: others have access to this key")
			base.proxy = kubeletDocument("maxPods: 77")
			n1.Run(t, base.applyCommand(t, n1)...)
			n2.Run(t, "kubeinit", "apply", "--yes")
			wantSame(t, "the modes", "600\n600\n", n1.Run(t, "stat", "--format=%a", "/etc/kubernetes/pki/etcd/ca.key", "/var/lib/kubelet/config.yaml"))
			wantText(t, n1.Try(t, "kubectl", "--tls-server-name", "gone.example.com", "get", "nodes").Stderr, "not gone.example.com")
		}},
		step{"a timer waits for the lock", func(t *testing.T) {
			n1.Run(t, "kubeinit", "backup", "schedule", "enable", "/root/backups", "--calendar", "2099-01-01")
			holder := n1.Start(t, "flock", "--no-fork", "/run/kubeinit.lock", "sh", "-c", "echo held; exec sleep inf")
			awaitText(t, holder, "held")
			run := n1.Start(t, "systemctl", "start", "kubeinit-backup.service")
			awaitCommand(t, n1, "bash", "-c", "journalctl -u kubeinit-backup | grep 'waiting for this host'")
			kill(holder)
			wantSuccess(t, run.Wait())
			wantText(t, n1.Run(t, "ls", "/root/backups"), "kubeinit-backup-n1-")
		}},
		step{"node remove asks only on a terminal", func(t *testing.T) {
			n1.Sh(t, "echo '{apiVersion: v1, kind: Node, metadata: {name: dead}}' | kubectl create -f -")
			wantText(t, n1.Try(t, "bash", "-c", "echo n | script --quiet --command 'kubeinit node remove dead' /dev/null").Stdout, "This deletes the Node dead", "nothing was changed")
			wantText(t, n1.Run(t, "kubeinit", "node", "remove", "dead"), "dead is removed")
		}},
		step{"a hangup, and a controller manager that fails once it leads", func(t *testing.T) {
			manifest := n1.ReadFile(t, "/etc/kubernetes/manifests/kube-controller-manager.yaml")
			// The cluster has no IPv6 pod range, and only the controller that allocates the nodes' ranges rejects this flag.
			apply := config{cluster: settings + "controllerManager: {extraArgs: [{name: node-cidr-mask-size-ipv6, value: '64'}]}", proxy: base.proxy}.applyCommand(t, n1)
			p := n1.Start(t, apply...)
			awaitText(t, p, "restore the previous settings of kube-controller-manager")
			p.Signal(syscall.SIGHUP)
			wantSame(t, "the exit code", 130, p.Wait().ExitCode)
			wantSame(t, "the manifest", manifest, n1.ReadFile(t, "/etc/kubernetes/manifests/kube-controller-manager.yaml"))
			n1.Run(t, "kubeinit", "apply", "--yes")
			wantNoDrift(t, n1)
		}},
		step{"a lost kubeadm-config", func(t *testing.T) {
			lose := func() { n1.Run(t, "kubectl", "-n", "kube-system", "delete", "configmap", "kubeadm-config") }
			stored := storedConfig(t, n1)
			lose()
			wantText(t, n1.Run(t, "kubeinit", "backup", "create", "/root/damaged.backup"), "at n1:6443")
			wantText(t, examine(t, n1).result("StoredConfiguration"), "failed", "kubeadm-config is not in the cluster")
			wantRefusal(t, n1.Try(t, "kubeinit", "upgrade", "apply", "--yes", lab.KubernetesVersion), "`kubeinit init phase upload-config all`")
			n1.Run(t, "kubeinit", "init", "phase", "upload-config", "all")
			wantSame(t, "the rebuilt configuration", stored, storedConfig(t, n1))
			lose()
			n1.Run(t, base.applyCommand(t, n1)...)
			wantSame(t, "the repaired configuration", stored, storedConfig(t, n1))
			wantNoDrift(t, n1, n2)
		}},
		step{"a rotation that is killed as the API server restarts", func(t *testing.T) {
			n1.Run(t, rotate("trust", "--authorities", "ca,sa")...)
			n2.Run(t, rotate("trust")...)
			n1.Run(t, "kubeinit", "backup", "create", archivePath)
			for _, pass := range []string{"switch", "drop"} {
				server := pidOf(t, n1, "kube-apiserver")
				p := n1.Start(t, rotate(pass)...)
				awaitText(t, p, "restart kube-apiserver")
				awaitCommand(t, n1, "test", "!", "-e", "/proc/"+strings.TrimSpace(server))
				kill(p)
				n1.Run(t, rotate(pass)...)
				n2.Run(t, rotate(pass)...)
			}
			wantSame(t, "sa.key", "640 kubeadm-sa-key-readers\n", n1.Run(t, "stat", "--format=%a %G", "/etc/kubernetes/pki/sa.key"))
		}},
		step{"a restore in place to the middle of the rotation", func(t *testing.T) {
			n1.Run(t, "kubeinit", "backup", "schedule", "disable")
			wantText(t, n1.Run(t, "kubeinit", "backup", "restore", archivePath, "--yes"), "during a CA rotation")
			wantSame(t, "what etcd does not own", "", n1.Run(t, "find", "/var/lib/etcd/member", "!", "-user", "kubeadm-etcd"))
			n1.Run(t, "kubeinit", "backup", "schedule", "status")
			n1.Run(t, "kubeinit", "certs", "renew", "apiserver")
			awaitCommand(t, n1, "bash", "-c", "openssl s_client -connect n1:6443 </dev/null | openssl x509 | cmp - <(openssl x509 -in /etc/kubernetes/pki/apiserver.crt)")
			for _, name := range []string{"admin", "scheduler", "controller-manager", "kubelet"} {
				n1.Run(t, "kubectl", "--kubeconfig", "/etc/kubernetes/"+name+".conf", "auth", "whoami")
			}
			// The restore has brought back the old CA as the signer, but the worker has already dropped that CA.
			n2.Run(t, "kubectl", "--kubeconfig", "/etc/kubernetes/kubelet.conf", "get", "node", "n2")
			awaitHealthy(t, n1, n2)
		}},
	)
}
