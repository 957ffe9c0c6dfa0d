// Package systemdunit holds what the phases that write unit files share.
package systemdunit

import (
	"context"
	"errors"

	"github.com/kubeinit/kubeinit/app/util/host"
)

// Dir is where an administrator's units go.
const Dir = "/etc/systemd/system/"

// Remove stops a unit and deletes its file, if it has one there.
func Remove(ctx context.Context, h *host.Host, unit string) error {
	if !h.Exists(Dir + unit) {
		return nil
	}
	if err := h.Services.Disable(ctx, unit); err != nil && !errors.Is(err, host.ErrNoServiceManager) {
		return err
	}
	return h.Remove(ctx, Dir+unit)
}
