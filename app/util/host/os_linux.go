package host

import (
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"strings"
	"syscall"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

func (disk) Mounts(under string) ([]string, error) {
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(under))
	points := make([]string, len(mounts))
	for i, mount := range mounts {
		points[i] = mount.Mountpoint
	}
	return points, err
}

func (disk) Unmount(path string, flags []string) error {
	values := map[string]int{"MNT_FORCE": unix.MNT_FORCE, "MNT_DETACH": unix.MNT_DETACH, "MNT_EXPIRE": unix.MNT_EXPIRE, "UMOUNT_NOFOLLOW": unix.UMOUNT_NOFOLLOW}
	bits := 0
	for _, flag := range flags {
		bits |= values[flag]
	}
	// With shared propagation, an earlier unmount may have taken this one along.
	if err := unix.Unmount(path, bits); err != nil && !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("unmount %s: %w", path, err)
	}
	return nil
}

func owner(info os.FileInfo) (uid, gid int) {
	stat := info.Sys().(*syscall.Stat_t)
	return int(stat.Uid), int(stat.Gid)
}

func syncDir(dir string) error {
	opened, err := os.Open(dir)
	if err != nil {
		return err
	}
	return errors.Join(opened.Sync(), opened.Close())
}

// Chroot makes dir the root of the whole process.
func Chroot(dir string) error {
	if err := unix.Chroot(dir); err != nil {
		return fmt.Errorf("chroot to %s: %w", dir, err)
	}
	return os.Chdir("/")
}

// ShedMemory gives back what a long-lived process is not using: its free heap, and the read-only
// pages of a large binary, most of which it has needed only once. The kernel maps them again on use.
func ShedMemory() {
	debug.FreeOSMemory()
	self, _ := os.Executable()
	mappings, _ := os.ReadFile("/proc/self/maps")
	for line := range strings.Lines(string(mappings)) {
		var start, end uintptr
		var access string
		if _, err := fmt.Sscanf(line, "%x-%x %s", &start, &end, &access); err == nil && strings.HasSuffix(line, " "+self+"\n") && !strings.Contains(access, "w") {
			_, _, _ = unix.Syscall(unix.SYS_MADVISE, start, end-start, unix.MADV_DONTNEED)
		}
	}
}

// FreePercent returns how much of a path's file system is available, as the kubelet counts that.
func (machine) FreePercent(path string) (int, error) {
	var stat unix.Statfs_t
	if err := unix.Statfs(path, &stat); err != nil {
		return 0, err
	}
	if stat.Blocks == 0 {
		return 0, fmt.Errorf("the file system of %s has no size", path)
	}
	return int(100 * stat.Bavail / stat.Blocks), nil
}
