//go:build linux

package lab

import (
	"context"
	"path/filepath"
	"testing"
)

var (
	flannel = goTool{module: "github.com/flannel-io/flannel", version: "v0.28.4", packages: []string{""}, rootName: "flanneld", cgo: true,
		newer: []string{"github.com/tencentcloud/tencentcloud-sdk-go/tencentcloud/common v1.3.103"}}
	// flannelPlugin is the last release of the CNI project that has it.
	flannelPlugin = goTool{module: "github.com/containernetworking/plugins", version: "v0.9.1", packages: []string{"plugins/meta/flannel"}}
	metricsServer = goTool{module: "sigs.k8s.io/metrics-server", version: "v0.8.1", packages: []string{"cmd/metrics-server"}}
)

// ImportAddons gives the host the images of Flannel and metrics-server, which are built on first use.
func (h *Host) ImportAddons(t testing.TB) {
	t.Helper()
	archives, err := h.set.cache.buildAddonImages(t.Context())
	must(t, err)
	for _, archive := range archives {
		must(t, h.importImage(t.Context(), archive))
	}
}

func (c *Cache) buildAddonImages(ctx context.Context) (archives []string, err error) {
	steps := map[string]string{}
	for name, g := range map[string]goTool{"flanneld": flannel, "flannel": flannelPlugin, "metrics-server": metricsServer} {
		if steps[name], err = c.buildTool(ctx, name, g); err != nil {
			return nil, err
		}
	}
	for _, r := range []recipe{
		{ref: "registry.k8s.io/metrics-server/metrics-server:" + metricsServer.version, step: steps["metrics-server"], name: "metrics-server", path: "/metrics-server", entrypoint: true},
		{ref: "ghcr.io/flannel-io/flannel:" + flannel.version, step: steps["flanneld"], name: "flanneld", path: "/opt/bin/flanneld", entrypoint: true, extras: func(ctx context.Context, l *layer) error {
			l.files["/flannel"] = binaryPath(steps["flannel"], "flannel")
			l.files["/bin/cp"] = filepath.Join(c.debian, "bin/busybox")
			return c.addNetfilterTools(ctx, l)
		}},
	} {
		archive, err := c.buildImage(ctx, r)
		if err != nil {
			return nil, err
		}
		archives = append(archives, archive)
	}
	return archives, nil
}
