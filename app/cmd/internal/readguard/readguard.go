// Package readguard keeps a run from acting on a read of the disk that has failed. Much code asks only whether a file
// exists, and would take an I/O error for its absence.
package readguard

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/kubeinit/kubeinit/app/util/host"
)

// Watch wraps base. Once a read fails for a reason that is not about the path itself, such as an I/O error,
// the wrapper calls stop with that error and refuses every change.
func Watch(base host.Files, stop func(error)) host.Files { return &files{Files: base, stop: stop} }

type files struct {
	host.Files
	stop    func(error)
	failure atomic.Pointer[error]
}

// answers are the errors that say something about the path itself.
var answers = []error{fs.ErrNotExist, fs.ErrPermission, syscall.ENOTDIR, syscall.EISDIR, syscall.ELOOP, syscall.ENAMETOOLONG, syscall.EINVAL}

func read[T any](f *files, request func(string) (T, error), path string) (T, error) {
	value, err := request(path)
	if err != nil && !slices.ContainsFunc(answers, func(answer error) bool { return errors.Is(err, answer) }) {
		failure := fmt.Errorf("%w\nThe run has stopped, since it cannot tell what this host holds. Check the disk, and re-run the same command", err)
		if f.failure.CompareAndSwap(nil, &failure) {
			f.stop(failure)
		}
	}
	return value, err
}

func (f *files) change(request func() error) error {
	if failure := f.failure.Load(); failure != nil {
		return *failure
	}
	return request()
}

func (f *files) ReadFile(path string) ([]byte, error)    { return read(f, f.Files.ReadFile, path) }
func (f *files) ReadDir(path string) ([]string, error)   { return read(f, f.Files.ReadDir, path) }
func (f *files) Mode(path string) (fs.FileMode, error)   { return read(f, f.Files.Mode, path) }
func (f *files) ModTime(path string) (time.Time, error)  { return read(f, f.Files.ModTime, path) }
func (f *files) Access(path string) (host.Access, error) { return read(f, f.Files.Access, path) }

func (f *files) WriteFile(path string, data []byte, mode fs.FileMode) error {
	return f.change(func() error { return f.Files.WriteFile(path, data, mode) })
}

func (f *files) WriteStream(path string, mode fs.FileMode, fill func(io.Writer) error) error {
	return f.change(func() error { return f.Files.WriteStream(path, mode, fill) })
}

func (f *files) SetAccess(path string, access host.Access) error {
	return f.change(func() error { return f.Files.SetAccess(path, access) })
}

func (f *files) RemoveAll(path string) error {
	return f.change(func() error { return f.Files.RemoveAll(path) })
}

func (f *files) Rename(from, to string) error {
	return f.change(func() error { return f.Files.Rename(from, to) })
}
