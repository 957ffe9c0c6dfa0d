package host

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"time"
)

// overlay is a file system whose changes exist only in memory.
type overlay struct {
	base Files
	mu   sync.Mutex
	// entries are keyed by resolved paths. An entry hides everything that base has at and below its path.
	// So a directory gets an entry only if base has none there, or the dry run has removed it.
	entries   map[string]entry
	unmounted []string
}

type entry struct {
	data     []byte
	mode     fs.FileMode
	uid, gid int
	modified time.Time
	removed  bool
}

// place returns the key of a path itself, with the links among its parents followed.
func (o *overlay) place(path string) string {
	if absolute, err := filepath.Abs(path); err == nil {
		path = absolute
	}
	if path == filepath.Dir(path) {
		return path
	}
	return filepath.Join(o.target(filepath.Dir(path)), filepath.Base(path))
}

// target returns the key of what a path resolves to.
func (o *overlay) target(path string) string {
	key := o.place(path)
	if _, known := o.lookup(key); !known {
		if resolved, err := o.base.Resolve(key); err == nil {
			return resolved
		}
	}
	return key
}

// lookup returns what the overlay knows under a key, which includes that a parent hides it.
func (o *overlay) lookup(key string) (entry, bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if e, known := o.entries[key]; known {
		return e, true
	}
	for known := range o.entries {
		if isBelow(key, known) {
			return entry{removed: true}, true
		}
	}
	return entry{}, false
}

func (o *overlay) set(key string, e entry) {
	o.mu.Lock()
	defer o.mu.Unlock()
	maps.DeleteFunc(o.entries, func(known string, _ entry) bool { return e.removed && isBelow(known, key) })
	o.entries[key] = e
}

func pathError(op, path string, err error) error { return &fs.PathError{Op: op, Path: path, Err: err} }

func (o *overlay) ReadFile(path string) ([]byte, error) {
	e, known := o.lookup(o.target(path))
	switch {
	case !known:
		data, err := o.base.ReadFile(path)
		return data, unknownIfDenied(err)
	case e.removed:
		return nil, pathError("open", path, fs.ErrNotExist)
	case e.mode.IsDir():
		return nil, pathError("read", path, syscall.EISDIR)
	}
	return slices.Clone(e.data), nil
}

func (o *overlay) Open(path string) (io.ReadCloser, error) {
	if _, known := o.lookup(o.target(path)); !known {
		file, err := o.base.Open(path)
		return file, unknownIfDenied(err)
	}
	data, err := o.ReadFile(path)
	return io.NopCloser(bytes.NewReader(data)), err
}

func (o *overlay) ModTime(path string) (time.Time, error) {
	e, known := o.lookup(o.target(path))
	switch {
	case !known:
		modified, err := o.base.ModTime(path)
		return modified, unknownIfDenied(err)
	case e.removed:
		return time.Time{}, pathError("stat", path, fs.ErrNotExist)
	}
	return e.modified, nil
}

// WriteStream does not call fill: the content may be too large to keep, and no dry run reads it.
func (o *overlay) WriteStream(path string, mode fs.FileMode, _ func(io.Writer) error) error {
	return o.WriteFile(path, nil, mode)
}

func (o *overlay) Mode(path string) (fs.FileMode, error) {
	e, known := o.lookup(o.target(path))
	switch {
	case !known:
		mode, err := o.base.Mode(path)
		return mode, unknownIfDenied(err)
	case e.removed:
		return 0, pathError("stat", path, fs.ErrNotExist)
	}
	return e.mode, nil
}

func (o *overlay) Access(path string) (Access, error) {
	e, known := o.lookup(o.target(path))
	switch {
	case !known:
		access, err := o.base.Access(path)
		return access, unknownIfDenied(err)
	case e.removed:
		return Access{}, pathError("stat", path, fs.ErrNotExist)
	}
	return Access{UID: e.uid, GID: e.gid, Mode: e.mode.Perm()}, nil
}

// SetAccess stores nothing, since no dry run asks twice who owns a file.
func (o *overlay) SetAccess(string, Access) error { return nil }

func (o *overlay) ReadDir(dir string) (names []string, err error) {
	key := o.target(dir)
	switch e, known := o.lookup(key); {
	case !known:
		if names, err = o.base.ReadDir(dir); err != nil {
			return nil, unknownIfDenied(err)
		}
	case e.removed:
		return nil, pathError("open", dir, fs.ErrNotExist)
	case !e.mode.IsDir():
		return nil, pathError("open", dir, syscall.ENOTDIR)
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	for path, e := range o.entries {
		if path != key && filepath.Dir(path) == key {
			names = slices.DeleteFunc(names, func(name string) bool { return name == filepath.Base(path) })
			if !e.removed {
				names = append(names, filepath.Base(path))
			}
		}
	}
	slices.Sort(names)
	return names, nil
}

func (o *overlay) Resolve(path string) (string, error) {
	if _, err := o.Mode(path); err != nil {
		return "", err
	}
	return o.target(path), nil
}

func (o *overlay) WriteFile(path string, data []byte, mode fs.FileMode) error {
	if present, err := o.Mode(path); err == nil && present.IsDir() {
		return pathError("write", path, syscall.EISDIR)
	}
	if err := o.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	old, _ := o.Access(path)
	o.set(o.target(path), entry{data: slices.Clone(data), mode: mode, uid: old.UID, gid: old.GID, modified: time.Now()})
	return nil
}

// MkdirAll assumes that a directory exists if it has no permission to check.
func (o *overlay) MkdirAll(path string, mode fs.FileMode) error {
	switch present, err := o.Mode(path); {
	case err == nil && !present.IsDir(), errors.Is(err, syscall.ENOTDIR):
		return pathError("mkdir", path, syscall.ENOTDIR)
	case !errors.Is(err, fs.ErrNotExist) || path == filepath.Dir(path):
		return nil
	}
	if err := o.MkdirAll(filepath.Dir(path), mode); err != nil {
		return err
	}
	o.set(o.place(path), entry{mode: mode | fs.ModeDir})
	return nil
}

func (o *overlay) RemoveAll(path string) error {
	o.set(o.place(path), entry{removed: true})
	return nil
}

// Rename only removes the source, since no dry run reads what it has renamed.
func (o *overlay) Rename(from, _ string) error { return o.RemoveAll(from) }

func (o *overlay) Mounts(under string) ([]string, error) {
	mounts, err := o.base.Mounts(under)
	o.mu.Lock()
	defer o.mu.Unlock()
	return slices.DeleteFunc(mounts, func(mount string) bool { return slices.Contains(o.unmounted, mount) }), err
}

func (o *overlay) Unmount(path string, _ []string) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.unmounted = append(o.unmounted, path)
	return nil
}
