//go:build !linux

package host

import (
	"errors"
	"io/fs"
	"runtime/debug"
)

var errLinuxOnly = errors.New("this works on Linux only")

func (disk) Mounts(string) ([]string, error) { return nil, errLinuxOnly }
func (disk) Unmount(string, []string) error  { return errLinuxOnly }

// Not every system can sync a directory, and none but Linux runs a node.
func syncDir(string) error { return nil }

// Chroot makes dir the root of the whole process.
func Chroot(string) error { return errLinuxOnly }

func owner(fs.FileInfo) (uid, gid int) { return 0, 0 }

// ShedMemory gives back what a long-lived process is not using.
func ShedMemory() { debug.FreeOSMemory() }
