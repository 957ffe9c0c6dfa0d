//go:build linux

package e2e

import (
	"archive/tar"
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/kubeinit/kubeinit/test/lab"
)

// withLargeImage adds to a registry an image of 2 GiB, behind an index that also lists a platform which the registry lacks. It returns that image's name, by digest.
func withLargeImage(t *testing.T, registry http.Handler) (http.Handler, string) {
	const size, oci = 2 << 30, "application/vnd.oci.image."
	layer, err := os.Create(filepath.Join(t.TempDir(), "layer"))
	orFatal(t, err)
	t.Cleanup(func() { _ = layer.Close() })
	orFatal(t, tar.NewWriter(layer).WriteHeader(&tar.Header{Name: "zeros", Size: size - 3*512}))
	orFatal(t, layer.Truncate(size))
	sum := sha256.New()
	_, err = io.Copy(sum, io.NewSectionReader(layer, 0, size))
	orFatal(t, err)
	layerDigest, documents := fmt.Sprintf("sha256:%x", sum.Sum(nil)), map[string][2]string{}
	describe := func(kind, format string, args ...any) (digest, descriptor string) {
		text := fmt.Sprintf(format, args...)
		digest = fmt.Sprintf("sha256:%x", sha256.Sum256([]byte(text)))
		documents[digest] = [2]string{oci + kind + ".v1+json", text}
		return digest, fmt.Sprintf(`"mediaType": %q, "digest": %q, "size": %d`, documents[digest][0], digest, len(text))
	}
	_, settings := describe("config", `{"os": "linux", "architecture": %q, "rootfs": {"type": "layers", "diff_ids": [%q]}}`, runtime.GOARCH, layerDigest)
	_, manifest := describe("manifest", `{"schemaVersion": 2, "config": {%s}, "layers": [{"mediaType": "%slayer.v1.tar", "digest": %q, "size": %d}]}`, settings, oci, layerDigest, size)
	missing, other := describe("manifest", `{"schemaVersion": 2}`)
	delete(documents, missing)
	index, _ := describe("index", `{"schemaVersion": 2, "manifests": [{%s, "platform": {"os": "linux", "architecture": "s390x"}}, {%s, "platform": {"os": "linux", "architecture": %q}}]}`,
		other, manifest, runtime.GOARCH)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch document, known := documents[path.Base(r.URL.Path)]; {
		case known:
			w.Header().Set("Content-Type", document[0])
			_, _ = io.WriteString(w, document[1])
		case strings.HasSuffix(r.URL.Path, layerDigest):
			_, _ = io.Copy(w, io.NewSectionReader(layer, 0, size))
		default:
			registry.ServeHTTP(w, r)
		}
	}), "example.com/large:1@" + index
}

// TestLargeBundle checks that making and using a bundle both stream.
func TestLargeBundle(t *testing.T) {
	lab.Full(t)
	files, image := withLargeImage(t, lab.Mirror(t, lab.KubernetesVersion))
	h := lab.New(t).Host(t, 1)
	h.Strip(t)
	const bundle = "/var/lib/bundle.tar"
	for _, command := range [][]string{
		append([]string{"kubeinit", "bundle", "create", bundle, "--arch", runtime.GOARCH, "--image", image}, serveMirror(t, h, files).flags()...),
		{"kubeinit", "node", "prepare", "--yes", "--bundle", bundle},
	} {
		r := h.Try(t, command...)
		wantSuccess(t, r)
		if t.Logf("%s took %.0fs and %d MB", command[1:3], r.Elapsed.Seconds(), r.PeakRSS/1e6); r.PeakRSS > 100e6 {
			t.Fatal("that is over 100 MB")
		}
	}
	h.Run(t, "crictl", "inspecti", image)
	wantText(t, h.Run(t, "kubeinit", "node", "prepare", "--bundle", bundle), "nothing to do")
}
