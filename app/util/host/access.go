package host

import (
	"context"
	"fmt"
	"io/fs"

	"github.com/kubeinit/kubeinit/app/internal/journal"
)

// Access is who owns a path, and its permission bits.
type Access struct {
	UID, GID int
	Mode     fs.FileMode
}

// Within removes the group's and others' permissions that a mode does not grant, and adds none.
// A group other than root's keeps read access, since that is how a file is shared on purpose.
func (a Access) Within(mode fs.FileMode) Access {
	if mode |= 0o700; a.GID != 0 {
		mode |= 0o040
	}
	a.Mode &= mode
	return a
}

// EnsureAccess gives an existing path an owner and a mode.
func (h *Host) EnsureAccess(ctx context.Context, path string, want Access) error {
	have, err := h.Files.Access(path)
	if err != nil || have == want {
		return err
	}
	if err := h.Files.SetAccess(path, want); err != nil {
		return err
	}
	journal.Record(ctx, journal.Entry{Action: journal.Update, What: path, Reason: fmt.Sprintf("to owner %d:%d and mode %04o", want.UID, want.GID, want.Mode)})
	return nil
}
