package host

import (
	"path"
	"strings"
)

// IsReadOnly reports whether a path, which need not exist, is known to be on a read-only mount.
func (h *Host) IsReadOnly(name string) (readOnly bool) {
	resolved, err := h.Files.Resolve(name)
	if err != nil {
		return name != path.Dir(name) && h.IsReadOnly(path.Dir(name))
	}
	mounts, _ := h.Read("/proc/self/mounts")
	var innermost string
	for line := range strings.Lines(string(mounts)) {
		// The fields are those of fstab(5), and the options begin with ro or rw.
		if fields := strings.Fields(line); len(fields) > 3 && isBelow(resolved+"/", fields[1]) && len(fields[1]) >= len(innermost) {
			innermost, readOnly = fields[1], strings.HasPrefix(fields[3]+",", "ro,")
		}
	}
	return readOnly
}
