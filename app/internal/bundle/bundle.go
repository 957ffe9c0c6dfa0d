// Package bundle reads and writes the archive that takes a cluster's binaries and images across an air gap.
// docs/reference/stored-formats.md describes its format.
package bundle

import (
	"archive/tar"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/util/host"
)

const (
	formatVersion = 1
	// The first two entries. The checksums cover every other entry, the manifest too.
	checksumsName, manifestName = "SHA256SUMS", "bundle.json"
	maxMetadata                 = 4 << 20
)

// Manifest says what a bundle holds.
type Manifest struct {
	Version           int    `json:"version"`
	KubernetesVersion string `json:"kubernetesVersion"`
	Architecture      string `json:"architecture"`
	ImageRepository   string `json:"imageRepository"`
	// Versions are those of the runtime's parts, and Downloads the entries that hold all binaries.
	Versions  configv1.Versions `json:"versions"`
	Downloads []string          `json:"downloads"`
	Images    []string          `json:"images"`
}

// Bundle is an archive of which the manifest has been read.
type Bundle struct {
	Path string
	Manifest
}

// Open reads a bundle's manifest, and nothing after it.
func Open(ctx context.Context, files host.Files, path string) (*Bundle, error) {
	b := &Bundle{Path: path}
	return b, b.read(ctx, files, func(r *reader) (err error) {
		b.Manifest, err = r.manifest()
		return err
	})
}

// Extract reads the whole bundle, and fails unless every entry is there with its checksum.
// It saves the wanted entries, each only if it is intact, at their own paths below dir.
func (b *Bundle) Extract(ctx context.Context, files host.Files, dir string, wanted ...string) error {
	return b.read(ctx, files, func(r *reader) error {
		if _, err := r.manifest(); err != nil {
			return err
		}
		for {
			name, err := r.next()
			switch {
			case errors.Is(err, io.EOF) && len(r.unread) > 0:
				return damaged("it lacks %s", slices.Min(slices.Collect(maps.Keys(r.unread))))
			case errors.Is(err, io.EOF):
				return nil
			case err == nil && slices.Contains(wanted, name):
				err = files.WriteStream(filepath.Join(dir, name), 0o600, func(out io.Writer) error { return r.copy(name, out) })
			case err == nil:
				err = r.copy(name, io.Discard)
			}
			if err != nil {
				return err
			}
		}
	})
}

func (b *Bundle) read(ctx context.Context, files host.Files, work func(*reader) error) error {
	file, err := files.Open(b.Path)
	if err != nil {
		return failure.Because(output.ReasonNotFound, fmt.Errorf("read the bundle: %w", err))
	}
	defer func() { _ = file.Close() }()
	defer context.AfterFunc(ctx, func() { _ = file.Close() })()
	if err = work(&reader{entries: tar.NewReader(file)}); ctx.Err() != nil {
		return context.Cause(ctx)
	} else if err != nil {
		return fmt.Errorf("the bundle %s: %w", b.Path, err)
	}
	return nil
}

func damaged(format string, args ...any) error {
	return failure.New(output.ReasonDamaged, fmt.Sprintf(format, args...), "copy it again, or make a new one with `kubeinit bundle create`")
}

type reader struct {
	entries *tar.Reader
	// unread maps the name of each entry that has not been read yet to its checksum.
	unread map[string]string
}

func (r *reader) manifest() (m Manifest, err error) {
	if first, err := r.entries.Next(); err != nil || first.Name != checksumsName || first.Size > maxMetadata {
		return m, damaged("it is damaged, compressed, or no bundle at all")
	}
	listing, err := io.ReadAll(r.entries)
	if err != nil {
		return m, damaged("it cannot be read: %v", err)
	}
	r.unread = map[string]string{}
	for line := range strings.Lines(string(listing)) {
		digest, name, _ := strings.Cut(strings.TrimSuffix(line, "\n"), "  ")
		r.unread[name] = digest
	}
	var text strings.Builder
	if second, err := r.entries.Next(); err != nil || second.Name != manifestName || second.Size > maxMetadata {
		return m, damaged("it lacks %s", manifestName)
	}
	if err := r.copy(manifestName, &text); err != nil {
		return m, err
	}
	if err := json.Unmarshal([]byte(text.String()), &m); m.Version > formatVersion {
		return m, failure.Usage("it has format %d, and needs a later release of kubeinit; `tar -xf BUNDLE kubeinit` gives the one that made it", m.Version)
	} else if err != nil || m.Version != formatVersion {
		return m, damaged("its %s is not valid", manifestName)
	}
	return m, nil
}

// next moves to the next entry, and returns its name.
func (r *reader) next() (string, error) {
	switch header, err := r.entries.Next(); {
	case errors.Is(err, io.EOF):
		return "", err
	case err != nil:
		return "", damaged("it is cut short or damaged: %v", err)
	case !filepath.IsLocal(header.Name):
		return "", damaged("its path %q leads out of the archive", header.Name)
	case header.Typeflag != tar.TypeReg:
		return "", damaged("its entry %q is not a plain file", header.Name)
	case r.unread[header.Name] == "":
		return "", damaged("its entry %q is repeated, or has no checksum", header.Name)
	default:
		return header.Name, nil
	}
}

// copy writes the current entry to out and verifies its checksum.
func (r *reader) copy(name string, out io.Writer) error {
	sum, digest := sha256.New(), r.unread[name]
	delete(r.unread, name)
	switch _, err := io.Copy(io.MultiWriter(out, sum), r.entries); {
	case errors.Is(err, io.ErrUnexpectedEOF):
		return damaged("it is cut short, in %s", name)
	case err != nil:
		return err
	case hex.EncodeToString(sum.Sum(nil)) != digest:
		return damaged("%s does not match its checksum", name)
	}
	return nil
}
