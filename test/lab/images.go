//go:build linux

package lab

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
)

// BusyboxImage is on every host, for test pods. It has all of busybox's applets.
const BusyboxImage = "docker.io/library/busybox:lab"

// imageRecipe is part of each image's cache key. Increase it with any change to what goes into an image.
const imageRecipe = "1"

// ImageArchive returns the path of an image as a tar file in OCI layout.
func (c *Cache) ImageArchive(ref string) (string, error) {
	path, ok := c.images[ref]
	if !ok {
		return "", fmt.Errorf("the lab has no image %s", ref)
	}
	return path, nil
}

// recipe describes the image ref, which holds the binary called name, from the cache step in step, at path.
type recipe struct {
	ref, step, name, path string
	entrypoint            bool
	extras                func(context.Context, *layer) error
}

// buildImages assembles stand-ins for the official images from the binaries.
func (c *Cache) buildImages(ctx context.Context, tags release, coredns, pause string) error {
	recipes := []recipe{
		{ref: "registry.k8s.io/etcd:" + tags.etcd, step: c.etcd, name: "etcd", path: "/usr/local/bin/etcd"},
		{ref: "registry.k8s.io/coredns/coredns:" + tags.coredns, step: coredns, name: "coredns", path: "/coredns", entrypoint: true},
		{ref: c.pause, step: pause, name: "pause", path: "/pause", entrypoint: true},
		{ref: BusyboxImage, step: c.debian, name: "busybox", path: "/bin/busybox", extras: c.addApplets},
	}
	for _, name := range []string{"kube-apiserver", "kube-controller-manager", "kube-scheduler", "kube-proxy"} {
		r := recipe{ref: "registry.k8s.io/" + name + ":" + c.version, step: c.kubernetes, name: name, path: "/usr/local/bin/" + name}
		// conda-forge's binaries look static, but need the dynamic loader.
		r.extras = func(ctx context.Context, l *layer) error { return c.addLibraries(ctx, l, "/bin/true") }
		if name == "kube-proxy" {
			r.extras = c.addNetfilterTools
		}
		recipes = append(recipes, r)
	}
	c.images = map[string]string{}
	for _, r := range recipes {
		archive, err := c.buildImage(ctx, r)
		if err != nil {
			return err
		}
		c.images[r.ref] = archive
	}
	return nil
}

// buildImage returns the path of the image's archive.
func (c *Cache) buildImage(ctx context.Context, r recipe) (string, error) {
	inputs := []string{imageRecipe, r.ref, filepath.Base(r.step), r.path}
	if r.extras != nil {
		inputs = append(inputs, filepath.Base(c.debian))
	}
	dir, err := c.step(ctx, "image-"+r.name, inputs, func(dir string) error {
		l := &layer{files: map[string]string{r.path: binaryPath(r.step, r.name)}, links: map[string]string{}}
		if r.extras != nil {
			if err := r.extras(ctx, l); err != nil {
				return err
			}
		}
		var entrypoint []string
		if r.entrypoint {
			entrypoint = []string{r.path}
		}
		return writeImage(filepath.Join(dir, "image.tar"), r.ref, entrypoint, l)
	})
	return filepath.Join(dir, "image.tar"), err
}

func (c *Cache) addApplets(ctx context.Context, l *layer) error {
	applets, err := runTool(c.debianTool(ctx, "/bin/busybox", "--list"))
	for applet := range strings.FieldsSeq(applets) {
		if applet != "busybox" {
			l.links["/bin/"+applet] = "busybox"
		}
	}
	return err
}

// addNetfilterTools adds what kube-proxy runs in its iptables and nftables modes.
func (c *Cache) addNetfilterTools(ctx context.Context, l *layer) error {
	paths := []string{"/usr/sbin/xtables-nft-multi", "/usr/sbin/nft", "/usr/sbin/conntrack"}
	extensions, err := filepath.Glob(c.debian + "/usr/lib/*/xtables/*.so")
	if err != nil {
		return err
	}
	for _, e := range extensions {
		paths = append(paths, strings.TrimPrefix(e, c.debian))
	}
	for _, path := range append(paths, "/etc/protocols") {
		l.files[path] = c.debian + path
	}
	for _, name := range []string{"iptables", "ip6tables"} {
		for _, suffix := range []string{"", "-save", "-restore"} {
			l.links["/usr/sbin/"+name+suffix] = "xtables-nft-multi"
		}
	}
	return c.addLibraries(ctx, l, paths...)
}

var lddLine = regexp.MustCompile(`(/\S+) \(0x`)

// addLibraries adds the loader and libraries that binaries of the Debian root need.
func (c *Cache) addLibraries(ctx context.Context, l *layer, binaries ...string) error {
	out, err := runTool(c.debianTool(ctx, "/usr/bin/ldd", binaries...))
	if err != nil {
		return err
	}
	for _, match := range lddLine.FindAllStringSubmatch(out, -1) {
		source := c.debian + match[1]
		// An absolute link must not resolve to the machine's own library.
		if target, err := os.Readlink(source); err == nil && filepath.IsAbs(target) {
			source = c.debian + target
		}
		l.files[match[1]] = source
	}
	return nil
}
