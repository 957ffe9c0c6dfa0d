package host_test

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// onDisk returns a host with the real file system and nothing else, and a directory for it to work in.
func onDisk(t *testing.T) (*host.Host, string) {
	dir, err := filepath.EvalSymlinks(t.TempDir())
	expect.NoError(t, err)
	return &host.Host{Files: host.Real().Files}, dir
}

// tree describes all that is below a directory, with links followed.
func tree(t expect.T, h *host.Host, dir string) map[string]string {
	t.Helper()
	found := map[string]string{}
	names, err := h.List(dir)
	expect.NoError(t, err)
	for _, name := range names {
		path := filepath.Join(dir, name)
		switch mode, err := h.Files.Mode(path); {
		case err != nil:
			found[name] = "dangling"
		case mode.IsDir():
			found[name] = "directory"
			for below, what := range tree(t, h, path) {
				found[name+"/"+below] = what
			}
		default:
			data, err := h.Read(path)
			expect.NoError(t, err)
			found[name] = fmt.Sprintf("%o %s", mode, data)
		}
	}
	return found
}

func TestWriteFileReplacesAtomically(t *testing.T) {
	h, dir := onDisk(t)
	path := filepath.Join(dir, "pki", "ca.key")
	expect.NoError(t, h.Files.WriteFile(path, []byte("old"), 0o644))
	expect.NoError(t, os.WriteFile(host.TemporaryPath(path), []byte("left by a crash"), 0o400))
	expect.NoError(t, os.Link(path, filepath.Join(dir, "reader")))

	expect.NoError(t, h.Files.WriteFile(path, []byte("new"), 0o600))

	expect.Equal(t, tree(t, h, dir), map[string]string{"pki": "directory", "pki/ca.key": "600 new", "reader": "644 old"})
	expect.Equal(t, filepath.Base(host.TemporaryPath(path))[0], '.')
}

func TestFailedWriteLeavesTheOldFile(t *testing.T) {
	h, dir := onDisk(t)
	path := filepath.Join(dir, "ca.key")
	expect.NoError(t, h.Files.WriteFile(path, []byte("old"), 0o600))
	expect.NoError(t, os.MkdirAll(filepath.Join(host.TemporaryPath(path), "obstacle"), 0o700))
	expect.Error(t, h.Files.WriteFile(path, []byte("new"), 0o600), "write "+path)
	expect.Equal(t, tree(t, h, dir)["ca.key"], "600 old")
}

func TestFailedRenameLeavesNoCopyOfTheData(t *testing.T) {
	h, dir := onDisk(t)
	path := filepath.Join(dir, "ca.key")
	expect.NoError(t, os.Mkdir(path, 0o700))
	expect.Error(t, h.Files.WriteFile(path, []byte("secret"), 0o600), "write "+path)
	expect.Equal(t, tree(t, h, dir), map[string]string{"ca.key": "directory"})
}

func TestSymbolicLinks(t *testing.T) {
	h, dir := onDisk(t)
	at := func(name string) string { return filepath.Join(dir, name) }
	expect.NoError(t, errors.Join(
		h.Files.WriteFile(at("kept/file"), []byte("old"), 0o600), os.Mkdir(at("emptied"), 0o700),
		os.Symlink("kept/file", at("link")), os.Symlink("../kept", at("emptied/way-out")), os.Symlink("gone", at("dangling"))))

	expect.NoError(t, errors.Join(
		h.Files.WriteFile(at("link"), []byte("new"), 0o600),
		h.Remove(t.Context(), at("link")), h.Remove(t.Context(), at("dangling")), h.EmptyDir(t.Context(), at("emptied"))))

	expect.Equal(t, tree(t, h, dir), map[string]string{"emptied": "directory", "kept": "directory", "kept/file": "600 new"})
}

func TestARewrittenFileKeepsItsOwner(t *testing.T) {
	h, dir := onDisk(t)
	file := host.File{Path: filepath.Join(dir, "server.key"), Data: []byte("old"), Mode: 0o600}
	// Only root can give a file away.
	want := host.Access{UID: cmp.Or(os.Geteuid(), 1000), GID: os.Getegid(), Mode: 0o640}
	expect.NoError(t, errors.Join(h.EnsureFile(t.Context(), file), h.EnsureAccess(t.Context(), file.Path, want)))
	file.Data, file.Mode = []byte("new"), want.Mode
	for _, h := range []*host.Host{h.Plan(), h} {
		ctx, events := fake.Record(t.Context())
		expect.NoError(t, errors.Join(h.EnsureFile(ctx, file), h.EnsureAccess(ctx, file.Path, want)))
		expect.Equal(t, len(events.Changes()), 1)
	}
}
