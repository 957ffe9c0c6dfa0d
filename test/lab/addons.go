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
	// flannelPlugin is built from the last release of the CNI plugins that includes flannel.
	flannelPlugin = goTool{module: "github.com/containernetworking/plugins", version: "v0.9.1", packages: []string{"plugins/meta/flannel"}}
	metricsServer = goTool{module: "sigs.k8s.io/metrics-server", version: "v0.8.1", packages: []string{"cmd/metrics-server"}}
)

var flannelImage = "ghcr.io/flannel-io/flannel:" + flannel.version

// ImportAddons gives the host the images of Flannel and metrics-server, which are built on first use.
func (h *Host) ImportAddons(t testing.TB) {
	t.Helper()
	for _, build := range []func(context.Context) (string, error){h.set.cache.buildFlannelImage, h.set.cache.buildMetricsServerImage} {
		archive, err := build(t.Context())
		must(t, err)
		must(t, h.importImage(t.Context(), archive))
	}
}

func (c *Cache) buildMetricsServerImage(ctx context.Context) (string, error) {
	step, err := c.buildTool(ctx, "metrics-server", metricsServer)
	if err != nil {
		return "", err
	}
	return c.buildImage(ctx, recipe{
		ref: "registry.k8s.io/metrics-server/metrics-server:" + metricsServer.version, step: step, name: "metrics-server", path: "/metrics-server", entrypoint: true,
	})
}

func (c *Cache) buildFlannelImage(ctx context.Context) (string, error) {
	daemon, err := c.buildTool(ctx, "flanneld", flannel)
	if err != nil {
		return "", err
	}
	plugin, err := c.buildTool(ctx, "flannel", flannelPlugin)
	if err != nil {
		return "", err
	}
	return c.buildImage(ctx, recipe{ref: flannelImage, step: daemon, name: "flanneld", path: "/opt/bin/flanneld", entrypoint: true, extras: func(ctx context.Context, l *layer) error {
		l.files["/flannel"] = binaryPath(plugin, "flannel")
		l.files["/bin/cp"] = filepath.Join(c.debian, "bin/busybox")
		return c.addNetfilterTools(ctx, l)
	}})
}
