package host

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"
)

// disk is the real file system.
type disk struct{}

func (disk) ReadFile(path string) ([]byte, error)         { return os.ReadFile(path) }
func (disk) MkdirAll(path string, mode fs.FileMode) error { return os.MkdirAll(path, mode) }
func (disk) RemoveAll(path string) error                  { return os.RemoveAll(path) }
func (disk) Rename(from, to string) error                 { return os.Rename(from, to) }

func (disk) Open(path string) (io.ReadCloser, error) { return os.Open(path) }

func (disk) ModTime(path string) (time.Time, error) {
	info, err := os.Stat(path)
	if err != nil {
		return time.Time{}, err
	}
	return info.ModTime(), nil
}

func (disk) ReadDir(path string) ([]string, error) {
	entries, err := os.ReadDir(path)
	names := make([]string, len(entries))
	for i, entry := range entries {
		names[i] = entry.Name()
	}
	return names, err
}

func (disk) Mode(path string) (fs.FileMode, error) {
	info, err := os.Stat(path)
	if err != nil {
		return 0, err
	}
	return info.Mode(), nil
}

func (disk) Access(path string) (Access, error) {
	info, err := os.Stat(path)
	if err != nil {
		return Access{}, err
	}
	uid, gid := owner(info)
	return Access{UID: uid, GID: gid, Mode: info.Mode().Perm()}, nil
}

func (disk) SetAccess(path string, access Access) error {
	if err := os.Chown(path, access.UID, access.GID); err != nil {
		return err
	}
	return os.Chmod(path, access.Mode)
}

func (disk) Resolve(path string) (string, error) {
	absolute, err := filepath.Abs(path)
	if err != nil {
		return "", err
	}
	return filepath.EvalSymlinks(absolute)
}

// TemporaryPath is where a file is written before it is renamed into place. The kubelet skips only
// dot files, and a fixed name lets the next run replace what a crash left.
func TemporaryPath(path string) string {
	return filepath.Join(filepath.Dir(path), "."+filepath.Base(path)+".kubeinit")
}

func (d disk) WriteFile(path string, data []byte, mode fs.FileMode) error {
	return d.WriteStream(path, mode, func(w io.Writer) error {
		_, err := w.Write(data)
		return err
	})
}

func (d disk) WriteStream(path string, mode fs.FileMode, fill func(io.Writer) error) error {
	// Write through a symbolic link, so that it stays one.
	if target, err := d.Resolve(path); err == nil {
		path = target
	}
	dir := filepath.Dir(path)
	temporary := TemporaryPath(path)
	err := os.MkdirAll(dir, 0o755)
	if err == nil {
		// A component that does not run as root must still be able to read its renewed key.
		var access Access
		if access, err = d.Access(path); err == nil || errors.Is(err, fs.ErrNotExist) {
			access.Mode = mode
			err = writeNew(temporary, fill, access)
		}
	}
	if err == nil {
		err = os.Rename(temporary, path)
	}
	if err == nil {
		err = syncDir(dir)
	}
	if err != nil {
		_ = os.Remove(temporary)
		if pathError, ok := errors.AsType[*fs.PathError](err); ok {
			err = pathError.Err
		}
		return fmt.Errorf("write %s: %w", path, err)
	}
	return nil
}

func writeNew(path string, fill func(io.Writer) error, access Access) error {
	_ = os.Remove(path)
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	err = fill(file)
	if err == nil && os.Geteuid() == 0 && (access.UID != 0 || access.GID != 0) {
		err = file.Chown(access.UID, access.GID)
	}
	return errors.Join(err, file.Chmod(access.Mode), file.Sync(), file.Close())
}

// Copy writes a file of any size to another path, as WriteStream does.
func Copy(files Files, from, to string, mode fs.FileMode) error {
	return files.WriteStream(to, mode, func(out io.Writer) error {
		content, err := files.Open(from)
		if err != nil {
			return err
		}
		defer func() { _ = content.Close() }()
		_, err = io.Copy(out, content)
		return err
	})
}
