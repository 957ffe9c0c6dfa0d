package artifact

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"

	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/util/event"
)

func sumOf(text string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(text))) }

func TestOfficialAddresses(t *testing.T) {
	parts := For("v1.34.3", "arm64", configv1.Prepare{Versions: configv1.Versions{Runc: "v1.2.3"}}, configv1.Versions{Containerd: "2.3.4", CNIPlugins: "1.9.1", Crictl: "1.36.0"})
	var found []string
	for _, p := range []Part{parts.Kubelet, parts.Containerd, parts.StaticContainerd, parts.Runc, parts.CNIPlugins, parts.Crictl} {
		found = append(found, p.URL()+" "+strings.TrimPrefix(p.checksums, p.file))
	}
	expect.Equal(t, found, []string{
		"https://dl.k8s.io/release/v1.34.3/bin/linux/arm64/kubelet .sha256",
		"https://github.com/containerd/containerd/releases/download/v2.3.4/containerd-2.3.4-linux-arm64.tar.gz .sha256sum",
		"https://github.com/containerd/containerd/releases/download/v2.3.4/containerd-static-2.3.4-linux-arm64.tar.gz .sha256sum",
		"https://github.com/opencontainers/runc/releases/download/v1.2.3/runc.arm64 runc.sha256sum",
		"https://github.com/containernetworking/plugins/releases/download/v1.9.1/cni-plugins-linux-arm64-v1.9.1.tgz .sha256",
		"https://github.com/kubernetes-sigs/cri-tools/releases/download/v1.36.0/crictl-v1.36.0-linux-arm64.tar.gz .sha256",
	})
}

func TestDownload(t *testing.T) {
	good := sumOf("binary")
	for listing, want := range map[string]string{
		good: "", strings.ToUpper(good) + "\r\n": "", good + " *_output/kubelet\n": "",
		"Hash: SHA256\n\n" + sumOf("other") + "  kubectl\n" + good + "  kubelet\n-----BEGIN": "",
		sumOf("other"):     "kubelet 1.34.3 (kubelet): its checksum is sha256:" + good,
		good + "  kubectl": "has no SHA-256 checksum for kubelet",
		"<html>Log in":     "has no SHA-256 checksum for kubelet",
		"":                 "the server has no such file",
	} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			switch _, password, _ := r.BasicAuth(); {
			case listing == "" || password != "hidden":
				http.NotFound(w, r)
			case strings.HasSuffix(r.URL.Path, ".sha256"):
				_, _ = io.WriteString(w, listing)
			default:
				_, _ = io.WriteString(w, "binary")
			}
		}))
		t.Cleanup(server.Close)
		disk, mirror := &fake.Disk{}, strings.Replace(server.URL, "//", "//user:hidden@", 1)+"/"
		err := For("v1.34.3", "amd64", configv1.Prepare{KubernetesMirror: mirror}, Defaults).Kubelet.Download(t.Context(), disk, "/kubelet")
		if want == "" {
			expect.NoError(t, err)
			expect.Equal(t, disk.Text("/kubelet"), "binary")
			continue
		}
		expect.Error(t, err, want)
		expect.Lacks(t, err.Error(), "hidden")
		expect.Equal(t, disk.Text("/kubelet"), "")
	}
}

func TestABrokenOrSilentDownloadIsTriedAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, events := fake.Record(t.Context())
		disk, made := &fake.Disk{}, 0
		expect.NoError(t, Save(ctx, disk, "/file", "a file", sumOf("whole"), func(ctx context.Context) (io.ReadCloser, int64, error) {
			switch made++; made {
			case 1:
				return io.NopCloser(io.MultiReader(strings.NewReader("wh"), iotest.ErrReader(errors.New("reset by peer")))), 5, nil
			case 2:
				<-ctx.Done()
				return nil, 0, ctx.Err()
			}
			return io.NopCloser(strings.NewReader("whole")), 5, nil
		}))
		expect.Equal(t, disk.Text("/file"), "whole")
		expect.Contains(t, fmt.Sprint(events.Of(event.Waiting)), "reset by peer", "0 MiB have arrived", "nothing has arrived for 1m0s")
	})
}

func TestUnpack(t *testing.T) {
	unpack := func(headers ...tar.Header) ([]string, error) {
		var out bytes.Buffer
		compressed := gzip.NewWriter(&out)
		archive := tar.NewWriter(compressed)
		for _, header := range headers {
			expect.NoError(t, archive.WriteHeader(&header))
		}
		expect.NoError(t, errors.Join(archive.Close(), compressed.Close()))
		disk := &fake.Disk{}
		disk.Put("/download", out.String())
		return For("v1.34.3", "amd64", configv1.Prepare{}, Defaults).CNIPlugins.Unpack(disk, "/download", "/out")
	}
	bridge := tar.Header{Name: "./bridge", Mode: 0o755}
	names, err := unpack(tar.Header{Name: "./", Mode: 0o755}, bridge, tar.Header{Name: "./LICENSE", Mode: 0o644}, tar.Header{Name: "./vlan", Mode: 0o755})
	expect.NoError(t, err)
	expect.Equal(t, names, []string{"vlan", "bridge"})
	_, err = unpack(bridge, tar.Header{Name: "../sh", Mode: 0o755})
	expect.Error(t, err, "leads out of the archive")
	_, err = unpack(tar.Header{Name: "vlan", Mode: 0o755})
	expect.Error(t, err, "it holds no bridge")
}
