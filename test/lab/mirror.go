//go:build linux

package lab

import (
	"context"
	"errors"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
)

var crictl = goTool{module: "sigs.k8s.io/cri-tools", version: "v1.34.0", packages: []string{"cmd/crictl"}}

// publishRuntime lays out the runtime's parts as GitHub has them, under the versions that kubeinit asks for by default.
// Each project's checksum file has that project's form. runc and the CNI plugins are Debian's.
const publishRuntime = `arch=$1 debian=$2 containerd=$3 crictl=$4 root=$PWD
release() { mkdir -p "$root/$1/releases/download/v$2"; cd "$root/$1/releases/download/v$2"; }
archive() { name=$1 suffix=$2; shift 2; tar -c "$@" | gzip -1 >"$name"; sha256sum "$name" >"$name$suffix"; }

release containerd/containerd 2.3.7
archive containerd-2.3.7-linux-$arch.tar.gz .sha256sum -C "$containerd/usr" bin
release containernetworking/plugins 1.9.1
archive cni-plugins-linux-$arch-v1.9.1.tgz .sha256 -C "$debian/usr/lib/cni" .
release kubernetes-sigs/cri-tools 1.36.0
archive crictl-v1.36.0-linux-$arch.tar.gz .sha256 -C "$crictl/usr/bin" crictl
sed -i 's/ .*//' *.sha256
release opencontainers/runc 1.4.3
cp "$debian/usr/sbin/runc" runc.$arch
{ printf -- '-----BEGIN PGP SIGNED MESSAGE-----\nHash: SHA256\n\n'; sha256sum /dev/null runc.$arch; } >runc.sha256sum`

// publishKubernetes lays out a version's kubelet and kubectl as dl.k8s.io has them.
const publishKubernetes = `mkdir -p release/$2/bin/linux/$1; cd release/$2/bin/linux/$1
for name in kubelet kubectl; do ln "$3/usr/bin/$name" .; sha256sum $name | head -c 64 >$name.sha256; done`

// publish makes a step that holds what a script writes in its working directory.
func (c *Cache) publish(ctx context.Context, script string, args ...string) (string, error) {
	return c.step(ctx, "published", append([]string{script}, args...), func(dir string) error {
		cmd := tool(ctx, "bash", append([]string{"-ec", "set -o pipefail; " + script, "bash", runtime.GOARCH}, args...)...)
		cmd.Dir = dir
		_, err := runTool(cmd)
		return err
	})
}

// publishAll returns the directories that together are a mirror of all that a node of this version downloads.
func (c *Cache) publishAll(ctx context.Context) (dirs []string, err error) {
	containerdStep, err := c.buildTool(ctx, "containerd", containerd2)
	if err != nil {
		return nil, err
	}
	crictlStep, err := c.buildTool(ctx, "crictl", crictl)
	if err != nil {
		return nil, err
	}
	parts, partsErr := c.publish(ctx, publishRuntime, c.debian, containerdStep, crictlStep)
	kubernetes, err := c.publish(ctx, publishKubernetes, c.version, c.kubernetes)
	return []string{parts, kubernetes}, errors.Join(partsErr, err)
}

// Mirror stands in for dl.k8s.io, GitHub's releases and every image registry, for some of the [Versions].
// It has Flannel's image too. Serve it on a [Host.Listen] listener.
func Mirror(t testing.TB, versions ...string) http.Handler {
	t.Helper()
	var dirs []string
	images := map[string]string{}
	for _, version := range versions {
		cache := preparedAt(t, version)
		published, err := cache.publishAll(t.Context())
		must(t, err)
		dirs = append(dirs, published...)
		maps.Copy(images, cache.images)
	}
	var err error
	images[flannelImage], err = prepared().buildFlannelImage(t.Context())
	must(t, err)
	registry := registryOf(images)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if i := slices.IndexFunc(dirs, func(dir string) bool { return exists(filepath.Join(dir, r.URL.Path)) }); i >= 0 {
			http.ServeFileFS(w, r, os.DirFS(dirs[i]), strings.TrimPrefix(r.URL.Path, "/"))
		} else {
			registry.ServeHTTP(w, r)
		}
	})
}

// stripHost takes away all that makes a host more than Debian with systemd, sshd and iptables.
const stripHost = `systemctl disable --now kubelet containerd
dpkg --purge --force-depends containerd runc containernetworking-plugins conntrack socat ethtool nftables
rm -rf /usr/bin/{kube*,containerd*,ctr} /usr/lib/systemd/system/{kubelet,containerd}.service* /etc/systemd/system/containerd.service \
	/opt/cni /etc/cni /etc/containerd /etc/kubernetes /var/lib/{containerd,kubelet} /run/containerd /etc/{sysctl.d,modules-load.d}/k8s.conf
systemctl daemon-reload
echo 0 >/proc/sys/net/ipv4/ip_forward
test -z "$(type -P kubelet kubectl containerd runc)"`

// UsePackages gives the host dpkg's database, which its own /var/lib hides.
func (h *Host) UsePackages(t testing.TB) {
	t.Helper()
	must(t, os.CopyFS(filepath.Join(h.disk(), "var/lib/dpkg"), os.DirFS(filepath.Join(h.set.cache.debian, "var/lib/dpkg"))))
}

// Strip makes the host a bare one, with no kubelet, container runtime or image.
func (h *Host) Strip(t testing.TB) {
	t.Helper()
	h.UsePackages(t)
	h.Sh(t, stripHost)
	h.WriteFile(t, "/etc/containerd/conf.d/lab.toml", containerd2Limits)
}

// NewBareGuest is like NewGuest, for a bare host. Until it is rebooted, the guest serves a mirror of the
// downloads at url. archives are the paths of the image archives in the guest.
func NewBareGuest(t testing.TB) (g *Guest, url string, archives []string) {
	t.Helper()
	cache := preparedAt(t, KubernetesVersion)
	published, err := cache.publishAll(t.Context())
	must(t, err)
	g = newGuest(t, cache, false)
	inGuest := strings.NewReplacer(cache.dir, guestCache).Replace
	g.Sh(t, "cp -a /etc/cni /root/cni\n"+stripHost+"\nmodprobe -r br_netfilter overlay; mv /root/cni /etc/cni\n"+
		"mkdir /srv/mirror; cp -al "+inGuest(strings.Join(published, "/* "))+"/* /srv/mirror; systemd-run busybox httpd -f -p 8080 -h /srv/mirror")
	for _, archive := range cache.images {
		archives = append(archives, inGuest(archive))
	}
	return g, "http://127.0.0.1:8080", archives
}
