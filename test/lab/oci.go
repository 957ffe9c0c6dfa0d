//go:build linux

package lab

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path"
	"runtime"
	"slices"
	"strings"
)

const manifestType = "application/vnd.oci.image.manifest.v1+json"

// layer is the content of an image, by absolute path.
type layer struct {
	files map[string]string // To the file on the machine.
	links map[string]string // To the symbolic link's target.
}

type descriptor struct {
	MediaType   string            `json:"mediaType"`
	Digest      string            `json:"digest"`
	Size        int               `json:"size"`
	Annotations map[string]string `json:"annotations,omitempty"`
}

type imageIndex struct {
	SchemaVersion int          `json:"schemaVersion"`
	Manifests     []descriptor `json:"manifests"`
}

func blobPath(digest string) string { return "blobs/" + strings.Replace(digest, ":", "/", 1) }

// tarWriter writes a reproducible archive, and keeps the first error for close.
type tarWriter struct {
	w   *tar.Writer
	err error
}

func (t *tarWriter) add(h tar.Header, content []byte) {
	h.Name, h.Size = strings.TrimPrefix(h.Name, "/"), int64(len(content))
	if t.err == nil {
		t.err = t.w.WriteHeader(&h)
	}
	if t.err == nil {
		_, t.err = t.w.Write(content)
	}
}

func (t *tarWriter) blob(mediaType string, content []byte) descriptor {
	d := descriptor{MediaType: mediaType, Digest: fmt.Sprintf("sha256:%x", sha256.Sum256(content)), Size: len(content)}
	t.add(tar.Header{Name: blobPath(d.Digest), Mode: 0o644}, content)
	return d
}

func (t *tarWriter) json(v any) []byte {
	content, err := json.Marshal(v)
	t.err = errors.Join(t.err, err)
	return content
}

func (t *tarWriter) close() error { return errors.Join(t.err, t.w.Close()) }

func (l *layer) archive() ([]byte, error) {
	var buf bytes.Buffer
	t := &tarWriter{w: tar.NewWriter(&buf)}
	t.add(tar.Header{Name: "tmp/", Typeflag: tar.TypeDir, Mode: 0o1777}, nil)
	made := map[string]bool{"/": true}
	var mkdir func(dir string)
	mkdir = func(dir string) {
		if !made[dir] {
			made[dir] = true
			mkdir(path.Dir(dir))
			t.add(tar.Header{Name: dir + "/", Typeflag: tar.TypeDir, Mode: 0o755}, nil)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(l.files)) {
		content, err := os.ReadFile(l.files[name])
		if err != nil {
			return nil, err
		}
		mkdir(path.Dir(name))
		t.add(tar.Header{Name: name, Mode: 0o755}, content)
	}
	for _, name := range slices.Sorted(maps.Keys(l.links)) {
		mkdir(path.Dir(name))
		t.add(tar.Header{Name: name, Typeflag: tar.TypeSymlink, Linkname: l.links[name], Mode: 0o777}, nil)
	}
	err := t.close()
	return buf.Bytes(), err
}

// writeImage writes an image of one uncompressed layer as a tar file in OCI layout.
func writeImage(file, ref string, entrypoint []string, l *layer) error {
	content, err := l.archive()
	if err != nil {
		return err
	}
	f, err := os.Create(file)
	if err != nil {
		return err
	}
	type object = map[string]any
	t := &tarWriter{w: tar.NewWriter(f)}
	rootfs := t.blob("application/vnd.oci.image.layer.v1.tar", content)
	config := t.blob("application/vnd.oci.image.config.v1+json", t.json(object{
		"architecture": runtime.GOARCH,
		"os":           "linux",
		"rootfs":       object{"type": "layers", "diff_ids": []string{rootfs.Digest}},
		"config":       object{"Env": []string{"PATH=" + searchPath}, "Entrypoint": entrypoint},
	}))
	manifest := t.blob(manifestType, t.json(object{
		"schemaVersion": 2, "mediaType": manifestType, "config": config, "layers": []descriptor{rootfs},
	}))
	manifest.Annotations = map[string]string{"io.containerd.image.name": ref}
	t.add(tar.Header{Name: "index.json", Mode: 0o644}, t.json(imageIndex{2, []descriptor{manifest}}))
	t.add(tar.Header{Name: "oci-layout", Mode: 0o644}, t.json(object{"imageLayoutVersion": "1.0.0"}))
	return errors.Join(t.close(), f.Close())
}
