//go:build linux

package e2e

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/kubeinit/kubeinit/test/lab"
)

// smallDisk is a file system that a test can fill.
type smallDisk struct {
	*lab.Host
	mountPoint string
}

func newSmallDisk(t *testing.T, h *lab.Host, mountPoint string, dirs ...string) smallDisk {
	h.Run(t, "mkdir", mountPoint)
	h.Run(t, "mount", "-t", "tmpfs", "-o", "size=2g", "small", mountPoint)
	for _, dir := range dirs {
		h.Run(t, "mkdir", "-p", "-m", "700", dir, mountPoint+dir)
		h.Run(t, "mount", "--bind", mountPoint+dir, dir)
	}
	return smallDisk{h, mountPoint}
}

// fill leaves no room for another page. Shrinking the file system is quicker than writing to it.
func (d smallDisk) fill(t *testing.T) {
	awaitCommand(t, d.Host, "bash", "-c", `mount -o remount,size=$(df --output=used -B1 "$0" | tail -n 1 | tr -d ' ') "$0"`, d.mountPoint)
}

func (d smallDisk) free(t *testing.T) { d.Run(t, "mount", "-o", "remount,size=2g", d.mountPoint) }

// harass runs a command on a full disk, kills it twice, fills the disk under it, and then lets it finish. span is about how long it takes.
func (d smallDisk) harass(t *testing.T, span time.Duration, command ...string) {
	t.Helper()
	d.fill(t)
	wantRefusal(t, d.Try(t, command...), "no space left on device")
	d.free(t)

	// Each run resumes where the one before has stopped, so together they reach all the stages.
	instants := newKiller(t).instants(3, span/2)
	killAt(t, d.Host, instants[0], command...)
	p := d.Start(t, command...)
	select {
	case <-p.Done():
	case <-time.After(instants[1]):
	}
	d.fill(t)
	select {
	case <-p.Done():
		t.Logf("with the disk full from %s, the run exits %d", instants[1], p.Wait().ExitCode)
	case <-time.After(span / 2):
		kill(p)
	}
	d.free(t)
	killAt(t, d.Host, instants[2], command...)
	d.Run(t, command...)
}

// lastingClient returns a client that keeps working after a CA rotation or an address change: it uses a token, and connects over loopback.
func lastingClient(t *testing.T, h *lab.Host) corev1client.ConfigMapInterface {
	const group = "system:bootstrappers:writers"
	h.Run(t, "kubectl", "create", "rolebinding", "writers", "--clusterrole=cluster-admin", "--group="+group)
	token := strings.TrimSpace(h.Run(t, "kubeinit", "token", "create", "--groups", group))
	core, err := corev1client.NewForConfig(&rest.Config{
		Host: "https://127.0.0.1:6443", BearerToken: token, Dial: h.DialContext, QPS: -1, TLSClientConfig: rest.TLSClientConfig{Insecure: true},
	})
	orFatal(t, err)
	return core.ConfigMaps("default")
}

// TestInterruptedChanges kills each day-two command at random instants and fills the disk under it, while a client writes.
func TestInterruptedChanges(t *testing.T) {
	lab.Full(t)
	n1 := lab.New(t).Host(t, 1)
	// etcd exits on a full disk, and a command would then fail before its first write. Only a restore writes to etcd's disk.
	disk, etcdDisk := newSmallDisk(t, n1, "/disk", "/etc/kubernetes", "/var/lib/kubeinit"), newSmallDisk(t, n1, "/etcd-disk", "/var/lib/etcd")
	initCluster(t, n1, config{cluster: quickKeys})
	w := startWriter(t, lastingClient(t, n1))
	// undone lists the writes that a restore may revert: those from the backup until the end of the restore.
	var undone []string
	wantWhole := func(t *testing.T) {
		awaitHealthy(t, n1)
		wantNoDrift(t, n1)
		before := len(w.written())
		lab.Eventually(t, waitTimeout, "the client to write again", func() error {
			if len(w.written()) < before+20 {
				return errors.New("too few writes are acknowledged")
			}
			return nil
		})
		wantPresent(t, n1, slices.DeleteFunc(w.written(), func(name string) bool { return slices.Contains(undone, name) }))
	}
	rotate := func(pass string, span time.Duration) step {
		return step{"rotate-ca " + pass, func(t *testing.T) {
			disk.harass(t, span, "kubeinit", "certs", "rotate-ca", pass, "--yes")
			wantWhole(t)
		}}
	}
	steps(t,
		step{"apply", func(t *testing.T) {
			changed := config{proxy: kubeletDocument("maxPods: 77"), cluster: quickKeys + `apiServer: {certSANs: [api.example.com], extraArgs: [{name: event-ttl, value: 2h}]}
etcd: {local: {extraArgs: [{name: log-level, value: warn}]}}`}
			disk.harass(t, 30*time.Second, changed.applyCommand(t, n1)...)
			wantWhole(t)
			wantText(t, storedConfig(t, n1), "event-ttl", "maxPods: 77")
		}},
		step{"upgrade", func(t *testing.T) {
			// The next patch release is the same binaries under another tag.
			const next = "v1.34.99"
			n1.Sh(t, "for name in apiserver controller-manager scheduler proxy; do ctr --namespace k8s.io images tag "+
				"registry.k8s.io/kube-$name:"+lab.KubernetesVersion+" registry.k8s.io/kube-$name:"+next+"; done")
			disk.harass(t, 50*time.Second, "kubeinit", "upgrade", "apply", "--yes", "--etcd-upgrade=false", next)
			wantWhole(t)
			wantText(t, storedConfig(t, n1), "kubernetesVersion: "+next)
			n1.Sh(t, "for backup in /etc/kubernetes/tmp/kubeinit-before-*.tar.gz; do kubeinit backup verify $backup; done")
		}},
		step{"backup restore", func(t *testing.T) {
			saved := w.written()
			wantPresent(t, n1, saved)
			n1.Run(t, "kubeinit", "backup", "create", archivePath)
			etcdDisk.harass(t, 15*time.Second, "kubeinit", "backup", "restore", archivePath, "--yes")
			undone = w.written()[len(saved):]
			wantWhole(t)
		}},
		rotate("trust", 50*time.Second),
		rotate("switch", 30*time.Second),
		rotate("drop", 50*time.Second),
		step{"node readdress", func(t *testing.T) {
			moveHost(t, n1, "192.0.2.21")
			disk.harass(t, 15*time.Second, "kubeinit", "node", "readdress", "--yes")
			wantWhole(t)
			wantText(t, examine(t, n1).result("Member-n1"), "ok", "192.0.2.21:2380")
		}},
	)
}
