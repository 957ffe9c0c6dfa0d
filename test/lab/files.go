//go:build linux

package lab

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
)

// createFile writes a file, and makes its parents.
func createFile(path string, content io.Reader, mode fs.FileMode) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, mode)
	if err != nil {
		return err
	}
	_, err = io.Copy(f, content)
	return errors.Join(err, f.Close())
}

func copyFile(from, to string, mode fs.FileMode) error {
	f, err := os.Open(from)
	if err != nil {
		return err
	}
	return errors.Join(createFile(to, f, mode), f.Close())
}

// install puts a binary in place in one step, so that a running copy is not
// disturbed. It does nothing if the one in place is a copy of this very file.
func install(from, to string) error {
	want, err := os.Stat(from)
	if err != nil {
		return err
	}
	if have, err := os.Stat(to); err == nil && have.Size() == want.Size() && have.ModTime().Equal(want.ModTime()) {
		return nil
	}
	if err := copyFile(from, to+".new", 0o755); err != nil {
		return err
	}
	if err := os.Chtimes(to+".new", want.ModTime(), want.ModTime()); err != nil {
		return err
	}
	return os.Rename(to+".new", to)
}
