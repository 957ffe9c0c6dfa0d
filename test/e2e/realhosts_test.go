//go:build linux

package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/kubeinit/kubeinit/test/lab"
)

const virtualIP = "192.0.2.100"

// vipPod imitates kube-vip's static pod, which reads admin.conf once. Its format arguments are the image, and a command to run after that read.
const vipPod = `apiVersion: v1
kind: Pod
metadata: {name: kube-vip, namespace: kube-system}
spec:
  hostNetwork: true
  containers:
  - name: kube-vip
    image: %s
    command: [sh, -c, 'cp /etc/kubernetes/admin.conf /tmp/read || exit; %s; trap exit TERM; sleep inf & wait']
    securityContext: {capabilities: {add: [NET_ADMIN]}}
    volumeMounts: [{name: kubeconfig, mountPath: /etc/kubernetes/admin.conf}]
  volumes: [{name: kubeconfig, hostPath: {path: /etc/kubernetes/admin.conf}}]
`

// apiPlugin wraps the bridge CNI plugin so that, like Calico, it calls the API server when it releases an address.
const apiPlugin = `#!/bin/sh
if [ "$CNI_COMMAND" = DEL ]; then
	# One write, since pods are removed side by side.
	echo "$(curl -sk -m 2 https://127.0.0.1:6443/readyz)." >>/root/releases
fi
exec /usr/lib/cni/real/bridge
`

// TestRealHosts simulates the peculiarities of Fedora CoreOS, Flatcar, kube-vip and Calico on one cluster.
func TestRealHosts(t *testing.T) {
	lab.Full(t)
	hosts := lab.New(t).Hosts(t, 1, 2, 3)
	n1, n2 := hosts[0], hosts[1]
	n1.Sh(t, `mv /usr/local /var/usrlocal; ln -s /var/usrlocal /usr/local; cp --remove-destination /opt/lab/bin/kubeinit /usr/local/bin
mount -t tmpfs -o ro none /usr/libexec
mkdir /etc/kubernetes/admin.conf /usr/lib/cni/real; mv /usr/lib/cni/bridge /usr/lib/cni/real`)
	n1.WriteFile(t, "/usr/lib/cni/bridge", apiPlugin)
	n1.Run(t, "chmod", "+x", "/usr/lib/cni/bridge")
	n1.WriteFile(t, "/etc/kubernetes/manifests/kube-vip.yaml", fmt.Sprintf(vipPod, lab.BusyboxImage, "ip address add "+virtualIP+"/32 dev eth0"))
	n2.WriteFile(t, "/etc/kubernetes/manifests/kube-vip.yaml", fmt.Sprintf(vipPod, lab.BusyboxImage, "true"))
	command := config{cluster: "controlPlaneEndpoint: " + virtualIP}.initCommand(t, n1, "kubeinit", "--kubelet-serving-certs")
	refusedWithRuntimeSetting := func(t *testing.T, edit string, want ...string) {
		n1.Sh(t, "sed -i.saved '"+edit+"' /etc/containerd/config.toml; systemctl restart containerd")
		wantRefusal(t, n1.Try(t, command...), want...)
		n1.Sh(t, "mv /etc/containerd/config.toml.saved /etc/containerd/config.toml; systemctl restart containerd")
	}
	awaitRead := func(t *testing.T, h *lab.Host) {
		awaitCommand(t, h, "sh", "-c", "kubectl -n kube-system exec kube-vip-"+h.Name+" -- cat /tmp/read | cmp - /etc/kubernetes/admin.conf")
	}
	rotate := func(step ...string) []string {
		return slices.Concat([]string{"kubeinit", "certs", "rotate-ca"}, step, []string{"--yes"})
	}
	steps(t,
		step{"cgroupfs", func(t *testing.T) {
			refusedWithRuntimeSetting(t, "/SystemdCgroup/d", "[ERROR CgroupDriver]", "SystemdCgroup = true")
		}},
		step{"a sandbox image that cannot be pulled", func(t *testing.T) {
			refusedWithRuntimeSetting(t, `s|^sandbox_image.*|sandbox_image = "127.0.0.1:1/pause:3.6"|`, "[ERROR SandboxImage]: pull the image 127.0.0.1:1/pause:3.6")
		}},
		step{"an agent that cannot start", func(t *testing.T) {
			const dropIn = "/etc/systemd/system/kubeinit-agent.service.d/broken.conf"
			n1.WriteFile(t, dropIn, "[Service]\nInaccessiblePaths=/no/such/path\n")
			wantRefusal(t, n1.Try(t, command...), "kubeinit-agent.service is not running")
			n1.Run(t, "rm", dropIn)
		}},
		step{"init", func(t *testing.T) {
			n1.Run(t, command...)
			awaitRead(t, n1)
			wantNoDrift(t, n1)
		}},
		step{"a timer's binary", func(t *testing.T) {
			n1.Sh(t, "cp /usr/local/bin/kubeinit /tmp; install -o nobody /tmp/kubeinit /usr/local/bin/theirs")
			wantRefusal(t, n1.Try(t, "/tmp/kubeinit", "certs", "auto-renew", "enable"), "`install` it in /usr/local/bin")
			wantRefusal(t, n1.Try(t, "theirs", "certs", "auto-renew", "enable"), "other users can replace it")
			n1.Run(t, "kubeinit", "certs", "auto-renew", "enable")
		}},
		step{"renewal", func(t *testing.T) {
			wantText(t, n1.Sh(t, "kubeinit certs renew admin.conf --restart 2>&1"), "restart kube-system/kube-vip")
			awaitRead(t, n1)
		}},
		step{"a token in the CNI directory", func(t *testing.T) {
			worker := hosts[2]
			worker.Sh(t, n1.Run(t, "kubeinit", "token", "create", "--print-join-command"))
			renew := func(h *lab.Host) {
				h.WriteFile(t, "/etc/cni/net.d/calico-kubeconfig", "token: "+n1.Run(t, "kubectl", "create", "token", "default"))
			}
			renew(n1)
			renew(worker)
			n1.Run(t, rotate("trust", "--authorities", "sa")...)
			worker.Run(t, rotate("trust")...)
			switched := n1.Try(t, rotate("switch")...)
			wantSuccess(t, switched)
			wantText(t, switched.Stderr, "calico-kubeconfig holds a token that the old key has signed")
			worker.Run(t, rotate("switch")...)
			wantRefusal(t, n1.Try(t, rotate("drop")...), "[ERROR CNITokens]", "calico-node")
			renew(n1)
			wantRefusal(t, n1.Try(t, rotate("drop")...), "[ERROR CNITokens]", "has signed: n3")
			renew(worker)
			worker.Run(t, rotate("switch")...)
			n1.Run(t, rotate("drop")...)
			worker.Run(t, rotate("drop")...)
			resetHost(t, worker, "--cleanup-tmp-dir")
			n1.Run(t, "kubectl", "delete", "node", worker.Name)
		}},
		step{"join", func(t *testing.T) {
			n2.Sh(t, n1.Run(t, "kubeinit", "token", "create", "--control-plane", "--print-join-command"))
			awaitRead(t, n2)
			resetHost(t, n2)
		}},
		step{"reset", func(t *testing.T) {
			awaitCommand(t, n1, "sh", "-c", "kubectl -n kube-system rollout status deployment/coredns && ! kubectl -n kube-system get pods | grep 'coredns.*Terminating'")
			n1.Sh(t, ": >/root/releases")
			// The rotation has kept the replaced files in the tmp directory.
			resetHost(t, n1, "--cleanup-tmp-dir")
			if releases := n1.Run(t, "cat", "/root/releases"); releases == "" || strings.ReplaceAll(releases, "ok.\n", "") != "" {
				t.Errorf("the API server did not answer each release of an address:\n%s", releases)
			}
		}},
	)
}
