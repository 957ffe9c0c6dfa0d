package cmd

import (
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/timer"
)

// status runs node status, and checks that the command has changed nothing.
func (h *simulatedHost) status() (status output.NodeStatus) {
	t := h.cluster.t
	t.Helper()
	before := h.exact()
	decodeOnly(t, h.do("node status -o json"), &status)
	expect.Equal(t, h.exact(), before)
	return status
}

func TestStatusOfABareHost(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		h := freshHost(t)
		h.Facts.Kubelet = ""
		h.Disk.Put("/usr/lib/os-release", "# A comment\r\nID=debian\nVERSION_ID='12'\nPRETTY_NAME=\"Debian GNU/Linux 12 (bookworm)\"\r\n")
		h.Disk.Put("/proc/sys/kernel/osrelease", "6.1.0\n")
		h.Disk.Put("/etc/machine-id", "c0ffee\n")
		h.fault = func(part string, _ fake.Op, _ string) error { return map[string]error{"runtime": errInjected}[part] }
		s := h.status()
		expect.Equal(t, s.Host.OS, output.OS{ID: "debian", VersionID: "12", Name: "Debian GNU/Linux 12 (bookworm)", Kernel: "6.1.0"})
		expect.Equal(t, names{s.Host.Hostname, s.Host.MachineID, s.Host.DefaultAddress, s.KubeletVersion, s.Node}, names{"first", "c0ffee", "192.0.2.11", "", ""})
		expect.Equal(t, s.Host.Addresses, names{"192.0.2.11"})
		if s.Role != output.RoleNone || s.Runtime != nil || s.Cluster != nil || len(s.Events) > 0 || !s.Host.Clock.Time.Equal(time.Now()) {
			t.Errorf("got %+v", s)
		}
		expect.Contains(t, h.do("node status").stdout, "Debian GNU/Linux 12", "not installed")
	})
}

func TestStatusOfNodes(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		first := freshHost(t)
		var made output.InitResult
		decodeOnly(t, first.run(simulatedInit, "init", "-o", "json"), &made)
		worker := first.cluster.joiner()
		worker.run(simulatedWorker, "join")
		first.do("certs auto-renew enable")

		s := first.status()
		expect.Equal(t, s.Role, output.RoleControlPlane)
		expect.Equal(t, *s.Cluster, output.Cluster{Endpoint: made.Endpoint, CACertHashes: made.CACertHashes, Reachable: true, KubernetesVersion: made.KubernetesVersion})
		expect.Equal(t, len(s.Components), 4)
		for _, c := range s.Components {
			if !c.Running || c.Name != kubeinit.Etcd && c.Version != made.KubernetesVersion {
				t.Errorf("got %+v", c)
			}
		}
		if !slices.ContainsFunc(s.Certificates, func(c output.Certificate) bool { return c.Name == "apiserver" && c.ResidualTime > 0 }) {
			t.Errorf("got %+v", s.Certificates)
		}
		expect.Equal(t, []bool{s.Timers[timer.Renewal+".timer"].Enabled, s.Timers[timer.Backup+".timer"].Enabled}, []bool{true, false})
		expect.Equal(t, s.UnfinishedOperation, "")
		expect.Equal(t, worker.status().PendingChanges, names{})

		first.run(simulatedChange, "apply", "--yes")
		s = worker.status()
		expect.Equal(t, s.Role, output.RoleWorker)
		expect.Equal(t, s.Cluster.CACertHashes, made.CACertHashes)
		expect.Contains(t, strings.Join(s.PendingChanges, " "), "kubelet")

		first.do("certs rotate-ca trust --yes")
		expect.Equal(t, first.status().UnfinishedOperation, "certs rotate-ca")
	})
}

func TestStatusOfABrokenNode(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		h := freshHost(t)
		h.dieAt(kubeinit.ManifestPath(kubeinit.Scheduler), simulatedInit, "init")
		expect.Equal(t, h.status().UnfinishedOperation, "init")
		h.run(simulatedInit, "init")

		h.Disk.Put(nodestate.RollbackDir+"/kubelet.json", "{}")
		h.Disk.Put(nodestate.RecordPath, "damaged")
		h.Disk.Put("/etc/kubernetes/pki/apiserver.crt", "damaged")
		h.fault = func(part string, _ fake.Op, _ string) error { return map[string]error{"API": errInjected}[part] }
		s := h.status()
		if s.Role != output.RoleControlPlane || s.Cluster.Reachable || s.PendingChanges != nil || len(s.Cluster.CACertHashes) != 1 || len(s.Certificates) == 0 {
			t.Errorf("got %+v", s)
		}
		expect.Equal(t, s.InterruptedChanges, names{"kubelet"})
		var warnings string
		for _, e := range s.Events {
			warnings += e.Message + "\n"
		}
		expect.Contains(t, warnings, "the node record", "apiserver.crt", "the cluster: ")
		expect.Contains(t, h.do("node status").stdout, "not reachable", "unknown")
	})
}
