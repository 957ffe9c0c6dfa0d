//go:build linux

package e2e

import (
	"testing"

	"github.com/kubeinit/kubeinit/test/lab"
)

// TestRealAddons installs Flannel and metrics-server with --addon, on the newest Kubernetes.
func TestRealAddons(t *testing.T) {
	lab.Full(t)
	hosts := lab.NewAt(t, lab.NewestVersion(), lab.Containerd2(), lab.NoPodNetwork()).Hosts(t, 1, 2)
	n1, n2 := hosts[0], hosts[1]
	for _, h := range hosts {
		h.ImportAddons(t)
	}
	for _, name := range []string{"flannel.yaml", "metrics-server.yaml"} {
		putFile(t, n1, "testdata/addons/"+name, "/root/addons/"+name)
	}
	c := config{version: lab.NewestVersion(), cluster: quickKeys, proxy: anyCgroupVersion}
	steps(t,
		step{"pods talk across nodes", func(t *testing.T) {
			n2.Sh(t, initCluster(t, n1, c, "--kubelet-serving-certs", "--addon", "/root/addons").JoinCommand)
			awaitReady(t, n1, n1, n2)
			checkTraffic(t, n1, n1, n2)
			checkTraffic(t, n1, n2, n1)
			wantText(t, n2.Run(t, "ip", "route", "get", "10.244.0.2"), "dev flannel.1")
		}},
		step{"metrics come from verified kubelets", func(t *testing.T) {
			wantVerifiedKubelets(t, n1, n1, n2)
			for _, h := range hosts {
				wantMatch(t, `(?m)^`+h.Name+` +\d+m `, awaitCommand(t, n1, "kubectl", "top", "node", h.Name))
			}
			awaitHealthy(t, hosts...)
		}},
		step{"applying them again changes nothing", func(t *testing.T) {
			wantText(t, n1.Run(t, "kubeinit", "addon", "apply", "/root/addons", "-o", "json"), `"changed": false`)
		}},
		step{"reset", func(t *testing.T) {
			resetHost(t, n2)
			resetHost(t, n1)
		}},
	)
}
