//go:build linux

package e2e

import (
	"errors"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kubeinit/kubeinit/test/lab"
)

func putFile(t *testing.T, h *lab.Host, from, to string) {
	t.Helper()
	file, err := os.Open(from)
	orFatal(t, err)
	orFatal(t, errors.Join(h.Put(t.Context(), to, file), file.Close()))
}

// strip leaves a host with a disabled kubelet and a runtime with no image. It moves kubeadm's
// files into a .deb that stands in for the official one.
func strip(t *testing.T, h *lab.Host) {
	t.Helper()
	h.WriteFile(t, "/root/kubeadm/DEBIAN/control", "Package: kubeadm\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: stands in for the official one\n")
	h.Sh(t, `systemctl disable --now kubelet
for file in /usr/bin/kubeadm /usr/lib/systemd/system/kubelet.service.d/10-kubeadm.conf; do install -D $file /root/kubeadm$file; rm $file; done
dpkg-deb -Znone --build /root/kubeadm /root/kubeadm.deb
rm /usr/local/bin/kubeinit
systemctl daemon-reload
ctr -n k8s.io images list -q | xargs ctr -n k8s.io images remove --sync`)
}

// TestInstall makes a cluster from the .deb of `make dist` and from archives of images, on hosts with only a kubelet and a runtime.
// Then it replaces the .deb with the .rpm.
func TestInstall(t *testing.T) {
	lab.Full(t)
	dist := t.TempDir()
	if out, err := exec.CommandContext(t.Context(), "make", "-C", "../..", "dist", "DIST="+dist, "ARCHES=amd64", "VERSION=v1.2.3", "COMMIT=abc123").CombinedOutput(); err != nil {
		t.Fatalf("%v:\n%s", err, out)
	}
	hosts := lab.New(t).Hosts(t, 1, 2)
	n1, n2 := hosts[0], hosts[1]
	images := append(strings.Fields(n1.Run(t, "kubeinit", "config", "images", "list")), lab.BusyboxImage)
	var archives []string
	for _, h := range hosts {
		strip(t, h)
		for _, name := range []string{"SHA256SUMS", "kubeinit_1.2.3_amd64.deb", "kubeinit-1.2.3-1.x86_64.rpm", "kubeinit-v1.2.3-linux-amd64.tar.gz"} {
			putFile(t, h, filepath.Join(dist, name), "/root/"+name)
		}
		h.Sh(t, "cd /root; sha256sum --check --ignore-missing SHA256SUMS; dpkg --install kubeinit_1.2.3_amd64.deb")
		archives = nil
		for _, image := range images {
			file := "/root/images/" + path.Base(image) + ".tar"
			putFile(t, h, lab.ImageArchive(image), file)
			archives = append(archives, "--image-archive", file)
		}
	}
	c := config{cluster: quickKeys}
	steps(t,
		step{"the package", func(t *testing.T) {
			wantText(t, n1.Run(t, "kubeinit", "version", "-o", "json"), `"v1.2.3"`, `"abc123"`)
			n1.Sh(t, "tar -xzOf /root/kubeinit-*.tar.gz --wildcards '*/kubeinit' | cmp - /usr/bin/kubeinit; ! ldd /usr/bin/kubeinit")
			wantText(t, n1.Run(t, "zcat", "/usr/share/man/man1/kubeinit-token-create.1.gz"), "print-join-command")
			wantText(t, n1.Sh(t, ". /usr/share/bash-completion/completions/kubeinit; complete -p kubeinit"), "__start_kubeinit")
			n1.Run(t, "ls", "/usr/share/zsh/vendor-completions/_kubeinit", "/usr/share/fish/vendor_completions.d/kubeinit.fish")
		}},
		step{"with no images, or a bad archive", func(t *testing.T) {
			wantRefusal(t, n1.Try(t, c.initCommand(t, n1, "kubeinit")...), "[ERROR ImagePull]")
			wantRefusal(t, n1.Try(t, c.initCommand(t, n1, "kubeinit", "--image-archive", "/etc/hosts")...), "[ERROR ImageArchive]", "must be a tar file")
			wantUntouched(t, n1)
		}},
		step{"init and join", func(t *testing.T) {
			n2.Run(t, joinWith("kubeinit", initCluster(t, n1, c, archives...).JoinCommand, archives...)...)
			checkTraffic(t, n1, n1, n2)
			wantText(t, n1.Run(t, c.initCommand(t, n1, "kubeinit", archives...)...), "Nothing was changed")
			n2.PowerOff(t)
			n2.PowerOn(t)
			awaitHealthy(t, n1, n2)
		}},
		step{"kubeadm's package comes, and kubeinit's goes", func(t *testing.T) {
			n2.Sh(t, "dpkg --install /root/kubeadm.deb; systemctl daemon-reload; systemctl restart kubelet")
			awaitHealthy(t, n2)
			n2.Sh(t, "dpkg --purge kubeadm; rm /etc/systemd/system/kubelet.service.d/*; systemctl daemon-reload")
			wantText(t, examine(t, n2).result("Service-Kubelet"), "has no drop-in")
			wantText(t, n2.Run(t, "kubeinit", "apply", "--yes"), "05-kubeinit.conf")
			n1.Sh(t, "dpkg --purge kubeinit; systemctl daemon-reload; systemctl restart kubelet")
			checkTraffic(t, n1, n1, n2)
		}},
		step{"the .rpm", func(t *testing.T) {
			n1.Sh(t, "rpm --install /root/kubeinit-*.rpm; rpm --verify kubeinit; systemctl daemon-reload; systemctl restart kubelet")
			n1.Sh(t, "tar -xzOf /root/kubeinit-*.tar.gz --wildcards '*/kubeinit' | cmp - /usr/bin/kubeinit")
			awaitHealthy(t, n1)
			n1.Sh(t, "rpm --erase kubeinit; test ! -e /usr/bin/kubeinit")
			checkTraffic(t, n1, n1, n2)
		}},
	)
}
