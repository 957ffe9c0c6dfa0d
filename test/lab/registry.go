//go:build linux

package lab

import (
	"archive/tar"
	"encoding/json"
	"io"
	"net/http"
	"os"
	"path"
	"regexp"
	"strings"
	"time"
)

var registryPath = regexp.MustCompile(`^/v2/(?:.+/)?([^/]+)/(manifests|blobs)/([^/]+)$`)

// Registry returns a read-only image registry that serves the lab's images.
// Only the last part of a name counts, so any repository prefix works.
func (c *Cache) Registry() http.Handler { return registryOf(c.images) }

// registryOf serves images from a map of image references to archive paths.
func registryOf(images map[string]string) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/v2/" {
			return
		}
		if m := registryPath.FindStringSubmatch(r.URL.Path); m != nil {
			for ref, archive := range images {
				if name, tag, _ := strings.Cut(path.Base(ref), ":"); name == m[1] && serveBlob(w, r, archive, tag, m[2] == "manifests", m[3]) == nil {
					return
				}
			}
		}
		http.NotFound(w, r)
	})
}

// serveBlob serves a manifest or blob from an archive. wanted is a digest or the image's tag.
func serveBlob(w http.ResponseWriter, r *http.Request, archive, tag string, isManifest bool, wanted string) error {
	f, err := os.Open(archive)
	if err != nil {
		return err
	}
	defer func() { _ = f.Close() }()
	if isManifest && wanted == tag {
		content, err := tarEntry(f, "index.json")
		if err != nil {
			return err
		}
		var index imageIndex
		if err := json.NewDecoder(content).Decode(&index); err != nil {
			return err
		}
		wanted = index.Manifests[0].Digest
	}
	content, err := tarEntry(f, blobPath(wanted))
	if err != nil {
		return err
	}
	if isManifest {
		w.Header().Set("Content-Type", manifestType)
	}
	w.Header().Set("Docker-Content-Digest", wanted)
	http.ServeContent(w, r, "", time.Time{}, content)
	return nil
}

func tarEntry(f *os.File, name string) (*io.SectionReader, error) {
	if _, err := f.Seek(0, io.SeekStart); err != nil {
		return nil, err
	}
	for entries := tar.NewReader(f); ; {
		h, err := entries.Next()
		if err != nil {
			return nil, &os.PathError{Op: "find", Path: name, Err: err}
		}
		if h.Name == name {
			offset, err := f.Seek(0, io.SeekCurrent)
			return io.NewSectionReader(f, offset, h.Size), err
		}
	}
}
