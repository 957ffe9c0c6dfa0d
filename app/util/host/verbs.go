package host

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"

	"github.com/kubeinit/kubeinit/app/internal/journal"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// File is a file as it should be.
type File struct {
	Path string
	Data []byte
	// Mode is that of a new file, and the loosest that a replaced one may have. See Access.Within.
	Mode fs.FileMode
	// Secret keeps the content out of diffs.
	Secret bool
	// Reason is reported if an existing file is replaced.
	Reason string
	// Meaning, if set, turns content into the text that is compared and shown in a diff.
	Meaning func(data []byte) string
	// Summary, if set, turns a Secret file's content into text that a diff may show.
	Summary func(data []byte) string
}

// Read returns a file's content, or nil if it is absent. An empty file gives an empty slice.
func (h *Host) Read(path string) ([]byte, error) {
	data, err := h.Files.ReadFile(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, nil
	case err == nil && data == nil:
		return []byte{}, nil
	}
	return data, err
}

// Exists reports whether a path is known to exist.
func (h *Host) Exists(path string) bool {
	_, err := h.Files.Mode(path)
	return err == nil
}

// List returns the names in a directory, or none if it is absent.
func (h *Host) List(dir string) ([]string, error) {
	names, err := h.Files.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return names, err
}

// EnsureFile writes f, unless the existing file has the same meaning. That file is then left unchanged.
func (h *Host) EnsureFile(ctx context.Context, f File) error {
	meaning := f.Meaning
	if meaning == nil {
		meaning = func(data []byte) string { return string(data) }
	}
	change := journal.Entry{Action: journal.Create, What: f.Path, Setting: true}
	var before string
	old, err := h.Read(f.Path)
	switch {
	case errors.Is(err, event.ErrUnknown):
		change.Unread, change.Reason = true, "unless it is already right; it cannot be read"
	case err != nil:
		return err
	case old != nil:
		if before = meaning(old); bytes.Equal(old, f.Data) || before == meaning(f.Data) {
			event.Emit(ctx, event.Event{Kind: event.Kept, Text: f.Path})
			return nil
		}
		change.Action, change.Reason = journal.Update, f.Reason
		access, err := h.Files.Access(f.Path)
		if err != nil {
			return err
		}
		f.Mode = access.Within(f.Mode).Mode
	}
	if !f.Secret {
		change.Diff = event.Diff(f.Path, before, meaning(f.Data))
	} else if f.Summary != nil {
		change.Diff = event.Diff(f.Path, f.Summary(old), f.Summary(f.Data))
	}
	if err := h.Files.WriteFile(f.Path, f.Data, f.Mode); err != nil {
		return err
	}
	journal.Record(ctx, change)
	return nil
}

// EnsureDir makes a directory if it is absent. Missing parents are readable by all.
func (h *Host) EnsureDir(path string, mode fs.FileMode) error {
	if h.Exists(path) {
		return nil
	}
	if err := h.Files.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return h.Files.MkdirAll(path, mode)
}

// Timestamp returns the time in a form for file names, which then sort by age.
func (h *Host) Timestamp() string { return h.Machine.Now().UTC().Format("20060102T150405Z") }

// KeepCopies copies files, and the files below directories, to the same paths below dir. It skips
// what is absent, and never replaces a copy, so a run that resumes keeps the earliest.
func (h *Host) KeepCopies(dir string, paths ...string) error {
	for _, path := range paths {
		mode, err := h.Files.Mode(path)
		switch target := filepath.Join(dir, path); {
		case errors.Is(err, fs.ErrNotExist) || err == nil && isBelow(dir, path):
			continue
		case err == nil && mode.IsDir():
			var names []string
			names, err = h.List(path)
			for i := 0; err == nil && i < len(names); i++ {
				err = h.KeepCopies(dir, filepath.Join(path, names[i]))
			}
		case err == nil && mode.IsRegular() && !h.Exists(target):
			var data []byte
			if data, err = h.Files.ReadFile(path); err == nil {
				err = h.EnsureDir(dir, 0o700)
			}
			if err == nil {
				err = h.Files.WriteFile(target, data, mode.Perm())
			}
		}
		if err != nil {
			return fmt.Errorf("keep a copy of %s: %w", path, err)
		}
	}
	return nil
}

// MountedError lists the mounts that a removal has skipped.
type MountedError struct{ Mounts []string }

func (e *MountedError) Error() string {
	return "still mounted, so left with all that it holds: " + strings.Join(e.Mounts, ", ")
}

// Remove deletes a file, if it exists. Of a symbolic link it deletes the link alone.
func (h *Host) Remove(ctx context.Context, path string) error {
	mode, err := h.Files.Mode(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		// A symbolic link whose target has gone shows only in its directory.
		if names, _ := h.List(filepath.Dir(path)); !slices.Contains(names, filepath.Base(path)) {
			return nil
		}
	case err != nil:
		return err
	case mode.IsDir():
		return fmt.Errorf("%s is a directory where a file was expected", path)
	}
	if err := h.Files.RemoveAll(path); err != nil {
		return err
	}
	journal.Record(ctx, journal.Entry{Action: journal.Delete, What: path})
	return nil
}

// RemoveStrayDir deletes an empty directory where a file belongs. A runtime makes one for a pod that mounts the file before it exists.
func (h *Host) RemoveStrayDir(ctx context.Context, path string) error {
	if mode, _ := h.Files.Mode(path); !mode.IsDir() {
		return nil
	}
	if names, err := h.List(path); err != nil || len(names) > 0 {
		return err
	}
	if err := h.Files.RemoveAll(path); err != nil {
		return err
	}
	journal.Record(ctx, journal.Entry{Action: journal.Delete, What: path, Reason: "it is an empty directory where a file belongs"})
	return nil
}

// EmptyDir deletes what a directory holds. It never deletes through a mount below the directory:
// it clears everything else and returns a *MountedError.
func (h *Host) EmptyDir(ctx context.Context, dir string) error {
	names, err := h.List(dir)
	if err != nil || len(names) == 0 {
		return err
	}
	resolved, mounts, err := h.mountsBelow(dir)
	if err != nil {
		return err
	}
	if resolved == filepath.Dir(resolved) {
		return fmt.Errorf("%s is the root directory, and is never emptied", dir)
	}
	if err := h.emptyAround(resolved, mounts); err != nil {
		return err
	}
	if len(mounts) > 0 {
		return &MountedError{Mounts: mounts}
	}
	journal.Record(ctx, journal.Entry{Action: journal.Delete, What: "the contents of " + dir})
	return nil
}

func (h *Host) emptyAround(dir string, mounts []string) error {
	names, err := h.List(dir)
	if err != nil {
		return err
	}
	for _, name := range names {
		path := filepath.Join(dir, name)
		switch {
		case slices.Contains(mounts, path):
		case slices.ContainsFunc(mounts, func(mount string) bool { return isBelow(mount, path) }):
			err = h.emptyAround(path, mounts)
		default:
			err = h.Files.RemoveAll(path)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// UnmountBelow unmounts everything below a directory, but not the directory itself. It warns of whatever
// stays mounted, which EmptyDir then skips.
func (h *Host) UnmountBelow(ctx context.Context, dir string, flags []string) error {
	_, mounts, err := h.mountsBelow(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	unmounted := 0
	for _, mount := range slices.Backward(mounts) {
		if err := h.Files.Unmount(mount, flags); err != nil {
			event.Warn(ctx, "%v", err)
			continue
		}
		unmounted++
	}
	if unmounted > 0 {
		event.Act(ctx, "unmount the volumes in %s", dir)
	}
	return nil
}

func (h *Host) mountsBelow(dir string) (resolved string, mounts []string, err error) {
	if resolved, err = h.Files.Resolve(dir); err != nil {
		return "", nil, err
	}
	if mounts, err = h.Files.Mounts(resolved); err != nil {
		return "", nil, fmt.Errorf("list the mounts in %s: %w", dir, err)
	}
	return resolved, slices.DeleteFunc(mounts, func(mount string) bool { return mount == resolved }), nil
}

func isBelow(path, dir string) bool {
	return strings.HasPrefix(path, strings.TrimSuffix(dir, "/")+"/")
}
