package bundle

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"io/fs"
	"time"
)

// Program is the name of the entry that holds the kubeinit binary.
const Program = "kubeinit"

// Write writes a bundle of a manifest and all the files in a tree. The same input gives the same bytes.
func Write(ctx context.Context, out io.Writer, manifest Manifest, tree fs.FS) error {
	manifest.Version = formatVersion
	described, err := json.MarshalIndent(manifest, "", "  ")
	if err != nil {
		return err
	}
	checksums := fmt.Appendf(nil, "%x  %s\n", sha256.Sum256(described), manifestName)
	err = eachFile(ctx, tree, func(name string, _ int64, content io.Reader) error {
		sum := sha256.New()
		_, err := io.Copy(sum, content)
		checksums = fmt.Appendf(checksums, "%x  %s\n", sum.Sum(nil), name)
		return err
	})
	if err != nil {
		return err
	}
	archive := tar.NewWriter(out)
	add := func(name string, size int64, content io.Reader) error {
		header := &tar.Header{Name: name, Size: size, Mode: 0o644, ModTime: time.Unix(1, 0)}
		if name == Program {
			header.Mode = 0o755
		}
		if err := archive.WriteHeader(header); err != nil {
			return err
		}
		_, err := io.Copy(archive, content)
		return err
	}
	if err := add(checksumsName, int64(len(checksums)), bytes.NewReader(checksums)); err != nil {
		return err
	}
	if err := add(manifestName, int64(len(described)), bytes.NewReader(described)); err != nil {
		return err
	}
	if err := eachFile(ctx, tree, add); err != nil {
		return err
	}
	return archive.Close()
}

func eachFile(ctx context.Context, tree fs.FS, visit func(name string, size int64, content io.Reader) error) error {
	return fs.WalkDir(tree, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		file, err := tree.Open(name)
		if err != nil {
			return err
		}
		defer func() { _ = file.Close() }()
		defer context.AfterFunc(ctx, func() { _ = file.Close() })()
		info, err := file.Stat()
		if err != nil {
			return err
		}
		return visit(name, info.Size(), file)
	})
}
