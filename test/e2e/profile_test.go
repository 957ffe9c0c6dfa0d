//go:build linux

package e2e

import (
	"fmt"
	"strings"
	"testing"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/test/lab"
)

// drift names the checks of the profile that do not pass on a host.
func drift(t *testing.T, h *lab.Host) (names, details string) {
	t.Helper()
	report := decode[output.DoctorReport](t, h.Try(t, "kubeinit", "doctor", "--profile", "cis", "-o", "json").Stdout)
	if len(report.Checks) < 20 {
		t.Fatalf("%s has only these checks: %v", h.Name, report.Checks)
	}
	for _, check := range report.Checks {
		if check.Status != output.CheckOK {
			names, details = strings.TrimSpace(names+" "+check.Name), details+check.Detail+"\n"
		}
	}
	return names, details
}

func awaitDrift(t *testing.T, h *lab.Host, want string) {
	t.Helper()
	lab.Eventually(t, waitTimeout, fmt.Sprintf("the drift of %s to be %q", h.Name, want), func() error {
		if names, details := drift(t, h); names != want {
			return fmt.Errorf("it is %q:\n%s", names, details)
		}
		return nil
	})
}

// wantHardened looks at a cluster from outside, and at its hosts as kube-bench does.
func wantHardened(t *testing.T, controlPlane *lab.Host, others ...*lab.Host) {
	t.Helper()
	for _, h := range append(others, controlPlane) {
		awaitDrift(t, h, "")
		wantSame(t, "the kubelet's files", "600\n600\n", h.Sh(t, "stat -c %a /var/lib/kubelet/config.yaml $(systemctl show --value --property=FragmentPath kubelet)"))
	}
	wantSame(t, "etcd's directory", "etcd:etcd 700\n", controlPlane.Run(t, "stat", "-c", "%U:%G %a", "/var/lib/etcd"))
	wantSame(t, "the answers to anonymous requests", "401 401 200 200 ", controlPlane.Sh(t, `for path in version api readyz api/v1/namespaces/kube-public/configmaps/cluster-info; do
	curl -sk -o /dev/null -w '%{http_code} ' https://127.0.0.1:6443/$path; done`))
	awaitCommand(t, controlPlane, "kubectl", "get", "serviceaccount", "default")
	wantRefusal(t, controlPlane.Try(t, "kubectl", "run", "intruder", "--privileged", "--image", lab.BusyboxImage), `violates PodSecurity "baseline:latest"`)
	wantText(t, controlPlane.Try(t, "kubectl", "run", "plain", "--dry-run=server", "--image", lab.BusyboxImage).Stderr, `would violate PodSecurity "restricted:latest"`)
}

// TestProfile takes three hardened control planes and a worker from bare hosts through an upgrade, and restores them.
func TestProfile(t *testing.T) {
	lab.Full(t)
	next := nextVersion()
	files, l := lab.Mirror(t, lab.KubernetesVersion, next), lab.New(t, lab.NoPodNetwork())
	b := newBareCluster(t, l, files)
	b.settings, b.controlPlanes = "profile: cis\nvirtualIP: "+virtualIP, 3
	b.write(t, lab.KubernetesVersion)
	n1, worker := b.nodes[0], l.Host(t, 4)
	steps(t,
		step{"three control planes, and a worker with a token", func(t *testing.T) {
			b.change(t, "apply")
			worker.Strip(t)
			worker.Run(t, append([]string{"kubeinit", "node", "prepare", "--yes"}, b.mirror.flags()...)...)
			worker.Sh(t, n1.Run(t, "kubeinit", "token", "create", "--print-join-command"))
			awaitReady(t, n1, append(b.nodes, worker)...)
			wantHardened(t, b.nodes[1], n1, b.nodes[2], worker)
			checkTraffic(t, n1, worker, b.nodes[2])
			b.run(t, "diff")
			b.run(t, "doctor", "--profile", "cis")
		}},
		step{"seccomp, encryption and the audit log", func(t *testing.T) {
			n1.Run(t, "kubectl", "run", "filtered", "--image", lab.BusyboxImage, "--restart=Never", "--", "grep", "^Seccomp:", "/proc/self/status")
			awaitCommand(t, n1, "kubectl", "wait", "--for=jsonpath={.status.phase}=Succeeded", "pod/filtered")
			wantSame(t, "its seccomp mode", "Seccomp:\t2\n", n1.Run(t, "kubectl", "logs", "filtered"))
			n1.Run(t, "kubectl", "delete", "pod", "filtered")
			n1.Run(t, "kubectl", "--server=https://"+n1.IP+":6443", "create", "secret", "generic", "probe", "--from-literal=text="+hidden)
			wantText(t, n1.Sh(t, `grep '"name":"probe"' /var/log/kubernetes/audit/audit.log`), `"verb":"create"`, "kubernetes-admin")
			n1.Sh(t, "! grep -rl -e "+hidden+" -e $(printf "+hidden+" | base64) /var/log/kubernetes /var/lib/etcd")
			worker.Run(t, "kubeinit", "reset", "--force")
			n1.Run(t, "kubeinit", "node", "remove", worker.Name, "--ignore-preflight-errors=NodeReady")
		}},
		step{"an upgrade", func(t *testing.T) {
			b.write(t, next)
			b.change(t, "apply")
			wantHardened(t, n1, b.nodes[1:]...)
			b.wantSettled(t)
		}},
		step{"a restore", func(t *testing.T) {
			b.run(t, "backup", "/home/alice/cluster.tar.gz")
			b.change(t, "reset")
			for _, h := range b.nodes {
				wantUntouched(t, h)
				h.Sh(t, "chown root:root /var/lib/etcd; chmod 644 /etc/systemd/system/kubelet.service")
			}
			b.change(t, "restore", "/home/alice/cluster.tar.gz")
			wantHardened(t, n1, b.nodes[1:]...)
			wantSecretReadable(t, n1)
			checkTraffic(t, n1, b.nodes[1], b.nodes[2])
		}},
	)
}

const privilegedWorkload = `apiVersion: apps/v1
kind: Deployment
metadata: {name: agent}
spec:
  selector: {matchLabels: {app: agent}}
  template:
    metadata: {labels: {app: agent}}
    spec:
      hostPID: true
      containers: [{name: main, image: ` + lab.BusyboxImage + `, command: [sleep, inf]}]
`

// TestProfileOnKubeadmsCluster turns the profile on and off, and undoes parts of it by hand.
func TestProfileOnKubeadmsCluster(t *testing.T) {
	lab.Full(t)
	hosts := lab.New(t).Hosts(t, 1, 2)
	n1, n2 := hosts[0], hosts[1]
	n1.Run(t, config{cluster: quickKeys}.initCommand(t, n1, "kubeadm")...)
	n2.Sh(t, n1.Run(t, "kubeadm", "token", "create", "--print-join-command"))
	n1.WriteFile(t, "/root/agent.yaml", privilegedWorkload)
	n1.Run(t, "kubectl", "apply", "-f", "/root/agent.yaml")
	awaitCommand(t, n1, "kubectl", "rollout", "status", "deployment/agent")
	steps(t,
		step{"on", func(t *testing.T) {
			awaitDrift(t, n2, "4.1.1 4.1.9 4.2.11 4.2.12 4.2.13 4.2.14")
			wantText(t, n1.Run(t, "kubeinit", "apply", "--profile", "cis", "--yes"), "Deployment default/agent (host namespaces)")
			n2.Run(t, "kubeinit", "apply", "--yes")
			n1.Run(t, "kubeinit", "apply", "--yes")
			wantHardened(t, n1, n2)
			checkTraffic(t, n1, n2, n1)
			n1.Run(t, "kubeinit", "diff")
			n2.Run(t, "kubeinit", "diff")
		}},
		step{"drift in files and in a process", func(t *testing.T) {
			n1.Sh(t, `chown root /var/lib/etcd; chmod 644 /var/lib/kubelet/config.yaml; sed -i /seccompDefault/d /var/lib/kubelet/config.yaml
sed -i 's/enforce: baseline/enforce: privileged/' /etc/kubernetes/kubeinit-files/cis/admission.yaml
sed -i /--profiling/d /etc/kubernetes/manifests/kube-scheduler.yaml`)
			awaitDrift(t, n1, "1.1.12 1.4.1 4.1.9 4.2.14 PodSecurity")
			n1.Run(t, "kubeinit", "apply", "--yes")
			awaitDrift(t, n1, "")
			n2.Sh(t, "echo KUBELET_EXTRA_ARGS=--read-only-port=10255 >/etc/default/kubelet; systemctl restart kubelet")
			awaitDrift(t, n2, "4.2.4")
		}},
		step{"off", func(t *testing.T) {
			n1.Run(t, "kubeinit", "apply", "--profile", "none", "--yes")
			n2.Run(t, "kubeinit", "apply", "--yes")
			n1.Run(t, "kubectl", "run", "allowed", "--privileged", "--dry-run=server", "--image", lab.BusyboxImage)
			wantSame(t, "the profile's files", "", n1.Run(t, "find", "/etc/kubernetes/kubeinit-files", "-type", "f"))
			awaitHealthy(t, n1, n2)
		}},
	)
}

// TestProfileAtEachEnd starts the oldest and the newest Kubernetes that take the profile.
func TestProfileAtEachEnd(t *testing.T) {
	lab.Full(t)
	for _, version := range []string{lab.Versions()[1], lab.NewestVersion()} {
		t.Run(version, func(t *testing.T) {
			h := lab.NewAt(t, version, runtimeFor(version)...).Host(t, 1)
			initCluster(t, h, config{version: version, cluster: quickKeys, proxy: anyCgroupVersion}, "--profile", "cis")
			wantHardened(t, h)
			checkTraffic(t, h, h, h)
		})
	}
}
