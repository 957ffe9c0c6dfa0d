package host

import (
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
)

// FindBinary returns the path of a binary in one of the system's own directories, or "". Unlike PATH, those are the same for every user.
func (h *Host) FindBinary(name string) string {
	for _, dir := range []string{"/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin", "/opt/bin"} {
		if h.Exists(dir + "/" + name) {
			return dir + "/" + name
		}
	}
	return ""
}

// CheckUnitBinary refuses a binary that a systemd unit must not run as root: one that may be gone
// after a reboot, or that another user could replace. Its path must have no symbolic links.
func (h *Host) CheckUnitBinary(binary string) error {
	// OSTree systems link /usr/local and /opt into /var.
	installed := slices.ContainsFunc([]string{"/usr", "/usr/local", "/opt"}, func(dir string) bool {
		resolved, err := h.Files.Resolve(dir)
		return isBelow(binary, dir) || err == nil && isBelow(binary, resolved)
	})
	if !installed {
		return fmt.Errorf("systemd would run %s as root; `install` it in /usr/local/bin, or elsewhere under /usr or /opt, and run that", binary)
	}
	for name := binary; name != "/"; name = path.Dir(name) {
		switch access, err := h.Files.Access(name); {
		case errors.Is(err, fs.ErrNotExist):
		case err != nil:
			return err
		case access.UID != 0 || access.Mode&0o002 != 0 || access.Mode&0o020 != 0 && access.GID != 0:
			return fmt.Errorf("systemd would run %s as root, and other users can replace it; run `chown root:root %s` and `chmod go-w %[2]s`", binary, name)
		}
	}
	return nil
}
