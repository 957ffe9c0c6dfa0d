package fake

import (
	"bytes"
	"io"
	"io/fs"
	"maps"
	"path"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/kubeinit/kubeinit/app/util/host"
)

// Op is the kind of a request to a fake. A Fail hook uses it to choose which requests fail.
type Op string

// Read is any request that changes nothing.
const (
	Read    Op = "read"
	Write   Op = "write"
	Mkdir   Op = "mkdir"
	Remove  Op = "remove"
	Rename  Op = "rename"
	Unmount Op = "unmount"
)

// Fault is called before each request. If it returns an error, the request fails with that error and has no effect.
type Fault func(op Op, subject string) error

// FailOn returns a Fault that fails one kind of request for one subject.
func FailOn(op Op, subject string, err error) Fault {
	return func(o Op, s string) error {
		if o == op && s == subject {
			return err
		}
		return nil
	}
}

func (f Fault) check(op Op, subject string) error {
	if f == nil {
		return nil
	}
	return f(op, subject)
}

// File is a file or a directory of a Disk.
type File struct {
	Data     string
	Mode     fs.FileMode
	UID, GID int
}

// Disk is a host.Files with mounts and without symbolic links. The zero value is an empty disk.
type Disk struct {
	// Fail is given paths, and may itself use the disk.
	Fail Fault

	mu     sync.Mutex
	files  map[string]File
	times  map[string]time.Time
	mounts []string
}

// Put writes a file, whatever Fail says.
func (d *Disk) Put(name, data string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.put(path.Clean(name), File{Data: data, Mode: 0o644})
}

// PutPrivate is Put for a file that only its owner can read.
func (d *Disk) PutPrivate(name, data string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.put(path.Clean(name), File{Data: data, Mode: 0o600})
}

// Text returns a file's content, or "" if it is absent.
func (d *Disk) Text(name string) string {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.files[name].Data
}

// Snapshot returns every file and directory by its path.
func (d *Disk) Snapshot() map[string]File {
	d.mu.Lock()
	defer d.mu.Unlock()
	return maps.Clone(d.files)
}

// Mount makes a directory a mount point. Its contents disappear when it is unmounted.
func (d *Disk) Mount(dir string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.put(dir, File{Mode: fs.ModeDir | 0o755})
	d.mounts = append(d.mounts, dir)
}

func (d *Disk) put(name string, file File) {
	if d.files == nil {
		d.files, d.times = map[string]File{"/": {Mode: fs.ModeDir | 0o755}}, map[string]time.Time{}
	}
	if _, ok := d.files[path.Dir(name)]; !ok && name != path.Dir(name) {
		d.put(path.Dir(name), File{Mode: fs.ModeDir | 0o755})
	}
	d.files[name], d.times[name] = file, time.Now()
}

func below(name, dir string) bool {
	return name != dir && strings.HasPrefix(name, strings.TrimSuffix(dir, "/")+"/")
}

// do runs a request under the lock, on the clean path and what is there.
func (d *Disk) do(op Op, name string, request func(name string, file File, exists bool) error) error {
	name = path.Clean(name)
	err := d.Fail.check(op, name)
	if err == nil {
		d.mu.Lock()
		defer d.mu.Unlock()
		file, exists := d.files[name]
		err = request(name, file, exists)
	}
	if err != nil {
		return &fs.PathError{Op: string(op), Path: name, Err: err}
	}
	return nil
}

// ReadFile implements host.Files.
func (d *Disk) ReadFile(name string) (data []byte, err error) {
	err = d.do(Read, name, func(_ string, file File, exists bool) error {
		switch {
		case !exists:
			return syscall.ENOENT
		case file.Mode.IsDir():
			return syscall.EISDIR
		}
		data = []byte(file.Data)
		return nil
	})
	return data, err
}

// Open implements host.Files.
func (d *Disk) Open(name string) (io.ReadCloser, error) {
	data, err := d.ReadFile(name)
	return io.NopCloser(bytes.NewReader(data)), err
}

// ModTime implements host.Files.
func (d *Disk) ModTime(name string) (modified time.Time, err error) {
	err = d.do(Read, name, func(name string, _ File, exists bool) error {
		if modified = d.times[name]; !exists {
			return syscall.ENOENT
		}
		return nil
	})
	return modified, err
}

// WriteStream implements host.Files.
func (d *Disk) WriteStream(name string, mode fs.FileMode, fill func(io.Writer) error) error {
	var content bytes.Buffer
	if err := fill(&content); err != nil {
		return err
	}
	return d.WriteFile(name, content.Bytes(), mode)
}

// ReadDir implements host.Files.
func (d *Disk) ReadDir(dir string) (names []string, err error) {
	err = d.do(Read, dir, func(dir string, file File, exists bool) error {
		switch {
		case !exists:
			return syscall.ENOENT
		case !file.Mode.IsDir():
			return syscall.ENOTDIR
		}
		for name := range d.files {
			if name != dir && path.Dir(name) == dir {
				names = append(names, path.Base(name))
			}
		}
		return nil
	})
	slices.Sort(names)
	return names, err
}

// Mode implements host.Files.
func (d *Disk) Mode(name string) (mode fs.FileMode, err error) {
	err = d.do(Read, name, func(_ string, file File, exists bool) error {
		if mode = file.Mode; !exists {
			return syscall.ENOENT
		}
		return nil
	})
	return mode, err
}

// Access implements host.Files.
func (d *Disk) Access(name string) (access host.Access, err error) {
	err = d.do(Read, name, func(_ string, file File, exists bool) error {
		if access = (host.Access{UID: file.UID, GID: file.GID, Mode: file.Mode.Perm()}); !exists {
			return syscall.ENOENT
		}
		return nil
	})
	return access, err
}

// SetAccess implements host.Files. Fail sees it as a Write.
func (d *Disk) SetAccess(name string, access host.Access) error {
	return d.do(Write, name, func(name string, file File, exists bool) error {
		if !exists {
			return syscall.ENOENT
		}
		d.files[name] = File{Data: file.Data, Mode: file.Mode.Type() | access.Mode, UID: access.UID, GID: access.GID}
		return nil
	})
}

// Resolve implements host.Files.
func (d *Disk) Resolve(name string) (string, error) {
	_, err := d.Mode(name)
	return path.Clean(name), err
}

// WriteFile implements host.Files.
func (d *Disk) WriteFile(name string, data []byte, mode fs.FileMode) error {
	return d.do(Write, name, func(name string, file File, _ bool) error {
		if file.Mode.IsDir() {
			return syscall.EISDIR
		}
		d.put(name, File{Data: string(data), Mode: mode, UID: file.UID, GID: file.GID})
		return nil
	})
}

// MkdirAll implements host.Files.
func (d *Disk) MkdirAll(dir string, mode fs.FileMode) error {
	return d.do(Mkdir, dir, func(dir string, file File, exists bool) error {
		if !exists {
			d.put(dir, File{Mode: fs.ModeDir | mode})
		} else if !file.Mode.IsDir() {
			return syscall.ENOTDIR
		}
		return nil
	})
}

// RemoveAll deletes through mounts, as the real one does, and then fails on the mount points.
func (d *Disk) RemoveAll(name string) error {
	return d.do(Remove, name, func(name string, _ File, _ bool) (err error) {
		for known := range d.files {
			switch {
			case known != name && !below(known, name):
			case slices.ContainsFunc(d.mounts, func(mount string) bool { return mount == known || below(mount, known) }):
				err = syscall.EBUSY
			default:
				delete(d.files, known)
			}
		}
		return err
	})
}

// Rename implements host.Files.
func (d *Disk) Rename(from, to string) error {
	return d.do(Rename, from, func(from string, _ File, exists bool) error {
		if !exists {
			return syscall.ENOENT
		}
		for _, known := range slices.Sorted(maps.Keys(d.files)) {
			if known == from || below(known, from) {
				d.put(path.Clean(to)+strings.TrimPrefix(known, from), d.files[known])
				delete(d.files, known)
			}
		}
		return nil
	})
}

// Mounts implements host.Files.
func (d *Disk) Mounts(under string) ([]string, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(d.mounts), func(mount string) bool { return mount != under && !below(mount, under) }), nil
}

// Unmount fails while something else is mounted below the directory.
func (d *Disk) Unmount(dir string, _ []string) error {
	return d.do(Unmount, dir, func(dir string, _ File, _ bool) error {
		if slices.ContainsFunc(d.mounts, func(mount string) bool { return below(mount, dir) }) {
			return syscall.EBUSY
		}
		if i := slices.Index(d.mounts, dir); i >= 0 {
			d.mounts = slices.Delete(d.mounts, i, i+1)
			maps.DeleteFunc(d.files, func(name string, _ File) bool { return below(name, dir) })
		}
		return nil
	})
}
