package bundle

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"fmt"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
)

var manifest = Manifest{Version: 1, KubernetesVersion: "v1.34.3", Architecture: "amd64", Downloads: []string{"downloads/a"}}

func written(t *testing.T) string {
	var out bytes.Buffer
	expect.NoError(t, Write(t.Context(), &out, manifest, fstest.MapFS{"downloads/a": {Data: []byte("first")}, "z": {Data: []byte("last")}}))
	return out.String()
}

// extract opens and extracts an archive, and returns the content of the download that was saved.
func extract(t *testing.T, archive string) (string, error) {
	disk := &fake.Disk{}
	disk.Put("/bundle", archive)
	b, err := Open(t.Context(), disk, "/bundle")
	if err == nil {
		expect.Equal(t, b.Manifest, manifest)
		err = b.Extract(t.Context(), disk, "/out", b.Downloads...)
	}
	return disk.Text("/out/downloads/a"), err
}

func TestNoDamageGoesUnseen(t *testing.T) {
	archive := written(t)
	saved, err := extract(t, archive)
	expect.NoError(t, err)
	expect.Equal(t, saved, "first")
	for i := range strings.LastIndex(archive, "last") + len("last") {
		if _, err := extract(t, archive[:i]); err == nil {
			t.Fatalf("a bundle that ends at byte %d is taken", i)
		}
		// Padding means nothing, and neither does the space that ends a header's checksum.
		if archive[i] == 0 || i%512 == 155 {
			continue
		}
		if saved, err := extract(t, archive[:i]+string([]byte{archive[i] ^ 0x40})+archive[i+1:]); err == nil || saved != "" && saved != "first" {
			t.Fatalf("with byte %d changed, it saves %q: %v", i, saved, err)
		}
	}
}

func TestForeignEntriesAreRefused(t *testing.T) {
	const described = `{"version": 1, "kubernetesVersion": "v1.34.3", "architecture": "amd64", "downloads": ["downloads/a"]}`
	build := func(described string, headers ...tar.Header) string {
		sums := fmt.Sprintf("%x  bundle.json\n%x  %s\n", sha256.Sum256([]byte(described)), sha256.Sum256(nil), headers[0].Name)
		var out bytes.Buffer
		archive := tar.NewWriter(&out)
		for i, header := range append([]tar.Header{{Name: "SHA256SUMS", Size: int64(len(sums))}, {Name: "bundle.json", Size: int64(len(described))}}, headers...) {
			expect.NoError(t, archive.WriteHeader(&header))
			_, err := archive.Write([]byte([]string{sums, described, ""}[min(i, 2)]))
			expect.NoError(t, err)
		}
		expect.NoError(t, archive.Close())
		return out.String()
	}
	for archive, want := range map[string]string{
		build(described, tar.Header{Name: "../etc/passwd"}):                                  "leads out of the archive",
		build(described, tar.Header{Name: "/etc/passwd"}):                                    "leads out of the archive",
		build(described, tar.Header{Name: "a", Typeflag: tar.TypeSymlink, Linkname: "/etc"}): "is not a plain file",
		build(described, tar.Header{Name: "a"}, tar.Header{Name: "a"}):                       "is repeated",
		build(described, tar.Header{Name: "a"}, tar.Header{Name: "b"}):                       "has no checksum",
		build(`{"version": 2, "images": {}}`, tar.Header{Name: "a"}):                         "needs a later release",
		"apiVersion: v1": "no bundle at all",
	} {
		_, err := extract(t, archive)
		expect.Error(t, err, want)
	}
}

func TestABundleFitsItsFileAndHost(t *testing.T) {
	disk, file := &fake.Disk{}, &config.File{}
	disk.Put("/bundle", written(t))
	set, err := OpenSet(t.Context(), disk, []string{"/bundle"}, file)
	expect.NoError(t, err)
	expect.Equal(t, file.Cluster.KubernetesVersion, "v1.34.3")
	_, err = set.For("arm64")
	expect.Error(t, err, "--arch arm64")
	file.Cluster.KubernetesVersion = "1.35.0"
	_, err = OpenSet(t.Context(), disk, []string{"/bundle"}, file)
	expect.Error(t, err, "is for Kubernetes v1.34.3, not v1.35.0")
}
