package podmanifest_test

import (
	"context"
	"strings"
	"sync"
	"testing"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/release"
)

func rootlessHost() (*fake.Host, *kubeinit.ClusterRuntimeConfig) {
	h, cfg := fake.NewHost(), fake.Config()
	cfg.Cluster.FeatureGates = map[string]bool{release.RootlessControlPlane: true}
	h.Disk.Put("/etc/passwd", "root:x:0:0::/root:/bin/sh\n# A comment.\nkubeadm-kas:x:900:900:::/bin/false\ntaken:x:201:201:::")
	h.Disk.Put("/etc/group", "root:x:0:\nkubeadm-kas:x:900:\n")
	h.Disk.Put("/etc/login.defs", "SYS_UID_MIN\t200\n#SYS_GID_MIN 300\n")
	for _, file := range []string{cfg.CertPath("sa.key"), cfg.CertPath("apiserver.key"), cfg.CertPath("etcd/ca.key"), "/var/lib/etcd/member/wal"} {
		h.Disk.Put(file, "")
	}
	return h, cfg
}

func TestDropRoot(t *testing.T) {
	h, cfg := rootlessHost()
	dropAll := func() {
		var group sync.WaitGroup
		for component, uid := range map[string]int64{kubeinit.Etcd: 200, kubeinit.APIServer: 900, kubeinit.ControllerManager: 202, kubeinit.Scheduler: 203} {
			group.Go(func() {
				pod := newPod(component)
				if err := podmanifest.DropRoot(t.Context(), h.Host, cfg, component, pod); err != nil {
					t.Error(err)
					return
				}
				expect.Equal(t, *pod.Spec.SecurityContext.RunAsUser, uid)
			})
		}
		group.Wait()
	}
	dropAll()
	expect.Equal(t, h.Disk.Text("/etc/passwd"), "root:x:0:0::/root:/bin/sh\n# A comment.\nkubeadm-kas:x:900:900:::/bin/false\ntaken:x:201:201:::\n"+
		"kubeadm-etcd:x:200:100:::/bin/false\nkubeadm-kcm:x:202:101:::/bin/false\nkubeadm-ks:x:203:102:::/bin/false\n")
	access := func(path string) host.Access {
		found, err := h.Files.Access(path)
		expect.NoError(t, err)
		return found
	}
	expect.Equal(t, access(cfg.CertPath("apiserver.key")), host.Access{UID: 900, GID: 900, Mode: 0o600})
	expect.Equal(t, access(cfg.CertPath("sa.key")), host.Access{GID: 103, Mode: 0o640})
	expect.Equal(t, access(cfg.CertPath("etcd/ca.key")).UID, 0)
	expect.Equal(t, access("/var/lib/etcd/member/wal").UID, 200)
	before := h.Disk.Snapshot()
	dropAll()
	expect.Equal(t, h.Disk.Snapshot(), before)
}

func TestDropRootKeepsAPatchedUser(t *testing.T) {
	h, cfg := rootlessHost()
	pod := newPod(kubeinit.Scheduler)
	pod.Spec.SecurityContext.RunAsUser = new(int64(7))
	expect.NoError(t, podmanifest.DropRoot(t.Context(), h.Host, cfg, kubeinit.Scheduler, pod))
	expect.Equal(t, *pod.Spec.SecurityContext.RunAsUser, 7)
}

func TestDropRootWritesNothingWithoutEnoughIDs(t *testing.T) {
	h, cfg := rootlessHost()
	h.Disk.Put("/etc/login.defs", "SYS_UID_MIN 200\nSYS_UID_MAX 202\n")
	before := h.Disk.Snapshot()
	expect.Error(t, podmanifest.DropRoot(t.Context(), h.Host, cfg, kubeinit.Etcd, newPod(kubeinit.Etcd)), "no free system ID for kubeadm-ks")
	expect.Equal(t, h.Disk.Snapshot(), before)
}

func TestAccountsAreMadeByTheSystemsTools(t *testing.T) {
	h, cfg := rootlessHost()
	var commands []string
	h.Run = func(_ context.Context, program string, args ...string) error {
		commands = append(commands, program+" "+strings.Join(args, " "))
		return nil
	}
	users, groups := h.Disk.Text("/etc/passwd"), h.Disk.Text("/etc/group")
	expect.NoError(t, podmanifest.DropRoot(t.Context(), h.Host, cfg, kubeinit.Etcd, newPod(kubeinit.Etcd)))
	expect.Equal(t, []string{h.Disk.Text("/etc/passwd"), h.Disk.Text("/etc/group")}, []string{users, groups})
	expect.Contains(t, strings.Join(commands, "\n"), "groupadd --system --gid 103 kubeadm-sa-key-readers\nuseradd ",
		"--gid kubeadm-kcm --groups kubeadm-kcm,kubeadm-sa-key-readers --uid 202 kubeadm-kcm")
	expect.Equal(t, len(commands), 7)
}
