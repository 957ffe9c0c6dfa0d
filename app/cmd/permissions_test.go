package cmd

import (
	"strings"
	"testing"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/util/host"
)

func (h *simulatedHost) access(path string) host.Access {
	access, err := h.Files.Access(path)
	expect.NoError(h.cluster.t, err)
	return access
}

func TestNoCommandLoosensWhatWasTightened(t *testing.T) {
	manySerialRuns(t)
	for _, s := range changeScenarios() {
		if s.name == "restore" {
			s.command, s.host = strings.Fields("backup restore /root/backup --yes"), func(t *testing.T) *simulatedHost {
				h := runningHost(t)
				h.do("backup create /root/backup")
				h.do("certs rotate-ca trust --yes")
				return h
			}
		}
		s.test(t, func(t *testing.T, s scenario) {
			h := s.host(t)
			for path, file := range h.Disk.Snapshot() {
				if !file.Mode.IsDir() {
					expect.NoError(t, h.Files.SetAccess(path, host.Access{Mode: 0o600}))
				}
			}
			s.run(h)
			for path, file := range h.Disk.Snapshot() {
				// The simulated kubelet and etcd write the others.
				ours := strings.HasPrefix(path, kubeinit.KubernetesDir) || path == kubeinit.KubeletConfigFile || path == kubeinit.KubeletFlagsFile
				if ours && !file.Mode.IsDir() && file.Mode != 0o600 {
					t.Errorf("%s has the mode %s", path, file.Mode)
				}
			}
		})
	}
}

func TestAKeyThatOthersCanReadIsReportedAndFixed(t *testing.T) {
	onSimulatedHost(t, runningHost, func(t *testing.T, h *simulatedHost) {
		const exposed, shared = "/etc/kubernetes/pki/ca.key", "/etc/kubernetes/pki/etcd/healthcheck-client.key"
		expect.NoError(t, h.Files.SetAccess(exposed, host.Access{Mode: 0o644}))
		expect.NoError(t, h.Files.SetAccess(shared, host.Access{GID: 7, Mode: 0o640}))
		shown := h.refuse("", "diff").stdout
		expect.Contains(t, shown, exposed+": others have access to this key")
		expect.Lacks(t, shown, shared)
		expect.Contains(t, h.check("KeyPermissions"), "warning: others have access to "+exposed)
		h.do("apply --yes")
		h.do("certs renew all")
		expect.Equal(t, []host.Access{h.access(exposed), h.access(shared)}, []host.Access{{Mode: 0o600}, {GID: 7, Mode: 0o640}})
	})
}

func TestARootlessControlPlaneKeepsItsFiles(t *testing.T) {
	onSimulatedHost(t, freshHost, func(t *testing.T, h *simulatedHost) {
		const key = "/etc/kubernetes/pki/sa.key"
		h.Disk.Put("/etc/passwd", "root:x:0:0::/root:/bin/sh\n")
		h.Disk.Put("/etc/group", "root:x:0:\n")
		h.run(simulatedInit+"featureGates: {RootlessControlPlane: true}", "init")
		want := h.access(key)
		h.do("certs rotate-ca trust --yes --authorities sa")
		h.do("certs rotate-ca switch --yes")
		expect.Equal(t, h.access(key), want)

		h.do("backup create /root/backup")
		h.do("backup restore /root/backup --yes")
		expect.Equal(t, []int{h.access("/var/lib/etcd").UID, h.access("/var/lib/etcd/member").UID}, []int{100, 100})
		expect.Equal(t, h.access(key), want)
	})
}
