//go:build linux

package e2e

import (
	"fmt"
	"os"
	"testing"

	"github.com/kubeinit/kubeinit/test/lab"
)

// guestConfig returns a script that writes a configuration with the default kubelet and kube-proxy settings, which work on a guest's own kernel.
func guestConfig(more string) string {
	return fmt.Sprintf(`cat >%s <<EOT
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: %s
networking: {podSubnet: 10.244.0.0/16}
%s
EOT
`, configPath, lab.NewestVersion(), quickKeys+more)
}

// awaitInGuest repeats a command in the guest until it succeeds, and returns what it printed then.
func awaitInGuest(t *testing.T, g *lab.Guest, command string) string {
	t.Helper()
	return g.Sh(t, "until printed=$("+command+" 2>&1); do ((SECONDS < 900)) || { echo \"$printed\"; exit 1; }; sleep 5; done; echo \"$printed\"")
}

// TestGuestNode runs the newest Kubernetes on a kernel of its own with cgroup v2, through a reboot and a power cut.
func TestGuestNode(t *testing.T) {
	lab.Full(t)
	g := lab.NewGuest(t, lab.NewestVersion())
	wantServing := func(t *testing.T) {
		wantText(t, awaitInGuest(t, g, "kubectl exec client -- timeout 20 wget -qO- http://web.default.svc.cluster.local"), "hello")
		awaitInGuest(t, g, "kubeinit doctor")
	}
	const bootID = "cat /proc/sys/kernel/random/boot_id"
	steps(t,
		step{"init and a pod", func(t *testing.T) {
			wantText(t, g.Sh(t, "stat -fc %T /sys/fs/cgroup; containerd --version"), "cgroup2fs", "containerd/v2")
			t.Log(g.Sh(t, guestConfig("")+"kubeinit init --config "+configPath+" >/dev/null"))
			g.Sh(t, "cat >/root/workload.yaml <<'EOT'\n"+fmt.Sprintf(workload, lab.BusyboxImage, "n1", "n1")+"EOT")
			awaitInGuest(t, g, "kubectl apply -f /root/workload.yaml")
			wantServing(t)
		}},
		step{"the cluster comes back after a reboot", func(t *testing.T) {
			before := g.Sh(t, bootID)
			if g.Reboot(t); g.Sh(t, bootID) == before {
				t.Fatal("the kernel is the same")
			}
			wantServing(t)
		}},
		step{"apply finishes after a power cut", func(t *testing.T) {
			apply := "kubeinit apply --yes --config " + configPath
			g.Sh(t, guestConfig("apiServer: {extraArgs: [{name: event-ttl, value: 2h}]}\nscheduler: {extraArgs: [{name: v, value: '1'}]}")+"sync")
			g.PowerOffAt(t, "[control-plane] restart kube-apiserver", apply)
			g.PowerOn(t)
			g.Sh(t, "grep event-ttl=2h /etc/kubernetes/manifests/kube-apiserver.yaml")
			wantText(t, g.Sh(t, apply), "finish the interrupted change to kube-apiserver")
			wantSame(t, "the Lease", "", g.Sh(t, "kubectl -n kube-system get lease kubeinit-restart --ignore-not-found"))
			wantText(t, g.Sh(t, "pgrep -af ^kube-"), "--event-ttl=2h", "--v=1")
			wantServing(t)
			g.Sh(t, "kubeinit diff --config "+configPath+"; kubeinit diff")
		}},
	)
}

// TestGuestDemo runs `make demo`'s hosts on a machine with cgroup v2, as most developers have.
func TestGuestDemo(t *testing.T) {
	lab.Full(t)
	if os.Getenv("KUBEINIT_LAB_K8S_DIR") != "" {
		t.Skip("the lab in the guest would look for binaries that were downloaded")
	}
	g := lab.NewSlowedGuest(t, lab.KubernetesVersion)
	wantText(t, g.Sh(t, "systemctl stop kubelet containerd; lab demo"), "on cgroup v2", "Hello from the pod web")
	wantSame(t, "the cgroups that are left", "", g.Sh(t, "lab --set demo down; find /sys/fs/cgroup -name 'kubeinit-*'"))
}
