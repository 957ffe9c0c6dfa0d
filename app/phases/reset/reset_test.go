package reset

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
)

const (
	pkiDir = "/etc/kubernetes/pki"
	volume = kubeinit.KubeletDir + "/pods/1/volumes/database"
)

func runningNode() *fake.Host {
	h := fake.NewHost()
	h.Disk.Mount(volume)
	for _, path := range []string{
		volume + "/rows", pkiDir + "/etcd/ca.key", kubeinit.TmpDir + "/backup", kubeinit.KubeletConfigFile, kubeinit.ManifestPath(kubeinit.APIServer),
		kubeinit.AdminKubeconfig, host.TemporaryPath(kubeinit.SuperAdminKubeconfig), kubeinit.KubeletKubeconfig, kubeinit.KubernetesDir + "/audit.yaml",
	} {
		h.Disk.Put(path, "data")
	}
	h.Systemd.Set("kubelet", host.Unit{Running: true})
	for i := range 3 * parallelRemovals {
		h.CRI.SetPod(host.Pod{ID: strconv.Itoa(i), Namespace: "default", Name: "web"})
	}
	return h
}

func filesLeft(h *fake.Host) []string {
	files := h.Disk.Snapshot()
	maps.DeleteFunc(files, func(_ string, file fake.File) bool { return file.Data != "data" })
	return slices.Sorted(maps.Keys(files))
}

func TestCleanup(t *testing.T) {
	h := runningNode()
	expect.NoError(t, Cleanup(t.Context(), h.Host, Options{CertificatesDir: pkiDir}))
	expect.Equal(t, filesLeft(h), []string{kubeinit.KubernetesDir + "/audit.yaml", kubeinit.TmpDir + "/backup"})
	pods, _ := h.CRI.Pods(t.Context())
	expect.Equal(t, pods, nil)
	expect.Contains(t, strings.Join(Leftovers(h.Host), "\n"), kubeinit.TmpDir+": backup")

	ctx, events := fake.Record(t.Context())
	expect.NoError(t, Cleanup(ctx, h.Host, Options{CertificatesDir: pkiDir, TmpDir: true}))
	expect.Equal(t, events.Changes(), []event.Event{{Kind: event.Deleted, Text: "the contents of " + kubeinit.TmpDir}})
}

func TestCleanupNeverDeletesThroughAMount(t *testing.T) {
	h := runningNode()
	h.Disk.Mount(pkiDir + "/etcd")
	h.Disk.Fail = fake.FailOn(fake.Unmount, volume, syscall.EBUSY)
	err := Cleanup(t.Context(), h.Host, Options{CertificatesDir: pkiDir, TmpDir: true})
	expect.Contains(t, fmt.Sprint(err), volume, pkiDir+"/etcd", "run reset again")
	expect.Equal(t, filesLeft(h), []string{kubeinit.KubernetesDir + "/audit.yaml", pkiDir + "/etcd/ca.key", volume + "/rows"})
}

func TestCleanupWithBrokenServices(t *testing.T) {
	broken := errors.New("broken")
	for name, c := range map[string]struct {
		systemd, runtime fake.Fault
		warning, err     string
	}{
		"the runtime is down":       {nil, fake.FailOn(fake.Read, "", broken), "containers may be left running", ""},
		"a pod stays":               {nil, fake.FailOn(fake.Remove, "5", broken), "remove the pod default/web", ""},
		"no systemd":                {fake.FailOn(fake.Read, "kubelet", host.ErrNoServiceManager), nil, "stop the kubelet yourself", ""},
		"the kubelet does not stop": {fake.FailOn(fake.Remove, "kubelet", broken), nil, "", "stop the kubelet: broken"},
	} {
		t.Run(name, func(t *testing.T) {
			h := runningNode()
			h.Systemd.Fail, h.CRI.Fail = c.systemd, c.runtime
			ctx, events := fake.Record(t.Context())
			expect.Error(t, Cleanup(ctx, h.Host, Options{CertificatesDir: pkiDir}), c.err)
			expect.Contains(t, events.Text(event.Warned), c.warning)
			expect.Equal(t, h.Exists(kubeinit.AdminKubeconfig), c.err != "")
		})
	}
}

// hangingShim is a containerd whose pod 5 does not answer until its shim is killed, and is refused for a second after that.
type hangingShim struct {
	host.Runtime
	killed time.Time
}

func (r *hangingShim) KillPodShims(context.Context) (int, error) {
	r.killed = time.Now()
	return 1, nil
}

func (r *hangingShim) RemovePod(ctx context.Context, id string) error {
	switch {
	case id == "5" && r.killed.IsZero():
		<-ctx.Done()
		return ctx.Err()
	case time.Since(r.killed) < time.Second:
		return errors.New("ttrpc: closed")
	}
	return r.Runtime.RemovePod(ctx, id)
}

func TestAHangingShimIsKilled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h, start := runningNode(), time.Now()
		expect.NoError(t, removePods(t.Context(), &hangingShim{Runtime: h.CRI}))
		expect.Equal(t, time.Since(start).Round(time.Second), shimTimeout+time.Second)
		pods, _ := h.CRI.Pods(t.Context())
		expect.Equal(t, pods, nil)
	})
}

func TestPlanListsWhatCleanupDoes(t *testing.T) {
	h := runningNode()
	before := h.Disk.Snapshot()
	ctx, planned := fake.Record(t.Context())
	expect.NoError(t, Cleanup(ctx, h.Plan(), Options{CertificatesDir: pkiDir}))
	expect.Equal(t, h.Disk.Snapshot(), before)
	ctx, done := fake.Record(t.Context())
	expect.NoError(t, Cleanup(ctx, h.Host, Options{CertificatesDir: pkiDir}))
	expect.Equal(t, planned.Of(), done.Of())
}

type linked struct {
	host.Files
	links map[string]string
}

func (l linked) Resolve(path string) (string, error) { return cmp.Or(l.links[path], path), nil }

func TestCheckCertificatesDir(t *testing.T) {
	h := &host.Host{Files: linked{links: map[string]string{"/lib": "/usr/lib", "/home": "/data/home", "/certs-link": "/etc"}}}
	for _, dir := range []string{"/", "/etc", "/lib", "/home", "/home/me", "/certs-link", "/etc/ssl/private", "/var/lib"} {
		expect.Error(t, CheckCertificatesDir(h, dir), "holds more than a cluster's certificates")
	}
	for _, dir := range []string{pkiDir, "/etc/kubernetes/ssl", "/var/lib/minikube/certs", "/certs", "/home/me/pki"} {
		expect.NoError(t, CheckCertificatesDir(h, dir))
	}
}
