package host_test

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/internal/property"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// unsynced is the real disk without its slow syncs.
type unsynced struct{ host.Files }

func (unsynced) WriteFile(path string, data []byte, mode fs.FileMode) error {
	return errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, data, mode))
}

func TestPlanEndsLikeARealRunAndChangesNothing(t *testing.T) {
	disk, scratch := onDisk(t)
	disk.Files = unsynced{disk.Files}
	ctx := t.Context()
	// l is a symlink to the directory t, which is emptied but never removed.
	paths := rapid.StringMatching(`([ab]|[lt]/[ab])(/[ab]){0,2}`)
	change := rapid.Custom(func(t *rapid.T) func(*host.Host, string) error {
		verb, name, data := rapid.IntRange(0, 5).Draw(t, "verb"), paths.Draw(t, "path"), rapid.StringMatching(`[xy]?`).Draw(t, "data")
		return func(h *host.Host, root string) error {
			path := filepath.Join(root, name)
			switch {
			case verb <= 1:
				return h.EnsureFile(ctx, host.File{Path: path, Data: []byte(data), Mode: 0o600})
			case verb == 2:
				return h.EnsureDir(path, 0o700)
			case verb == 3 && filepath.Dir(path) != root:
				return h.EmptyDir(ctx, filepath.Dir(path))
			}
			// Below a file, a plan says that a path is absent where the disk says that it cannot be.
			if h.Exists(path) {
				return h.Files.RemoveAll(path)
			}
			return nil
		}
	})
	property.Check(t, func(t *rapid.T) {
		root, err := os.MkdirTemp(scratch, "")
		expect.NoError(t, errors.Join(err, os.Mkdir(filepath.Join(root, "t"), 0o700), os.Symlink("t", filepath.Join(root, "l"))))
		for _, name := range rapid.SliceOfN(paths, 0, 6).Draw(t, "present") {
			if path := filepath.Join(root, name); os.MkdirAll(filepath.Dir(path), 0o700) == nil {
				_ = os.WriteFile(path, []byte("old"), 0o600) // A directory may have the name.
			}
		}
		changes := rapid.SliceOfN(change, 1, 8).Draw(t, "changes")
		before, plan := tree(t, disk, root), disk.Plan()
		for _, change := range changes {
			_ = change(plan, root) // What fails must fail in both, or the trees differ.
		}
		planned := tree(t, plan, root)
		expect.Equal(t, tree(t, disk, root), before)
		for _, change := range changes {
			_ = change(disk, root)
		}
		expect.Equal(t, planned, tree(t, disk, root))
	})
}

func TestPlanWithoutRootSaysWhatItCannotKnow(t *testing.T) {
	h := fake.NewHost()
	h.Facts.Root = false
	h.Disk.Fail = func(fake.Op, string) error { return fs.ErrPermission }
	h.CRI.Fail = h.Disk.Fail
	plan := h.Plan()
	ctx, events := fake.Record(t.Context())

	_, readErr := plan.Read("/pki/ca.key")
	_, listErr := plan.List("/pki")
	_, podsErr := plan.Runtime("").Pods(ctx)
	for _, err := range []error{readErr, listErr, podsErr} {
		expect.Equal(t, errors.Is(err, event.ErrUnknown), true)
	}
	expect.NoError(t, plan.EnsureFile(ctx, host.File{Path: "/pki/ca.key", Data: []byte("key")}))
	expect.Contains(t, events.Text(event.Created), "cannot be read")
	data, err := plan.Read("/pki/ca.key")
	expect.NoError(t, err)
	expect.Equal(t, string(data), "key")
}

func TestPlanActsOnNothing(t *testing.T) {
	h := fake.NewHost()
	h.Disk.Mount("/k/volume")
	readOnly := func(op fake.Op, subject string) error {
		if op != fake.Read {
			t.Errorf("the plan asked to %s %s", op, subject)
		}
		return nil
	}
	h.Disk.Fail, h.CRI.Fail, h.Systemd.Fail = readOnly, readOnly, readOnly
	plan := h.Plan()
	ctx, events := fake.Record(t.Context())

	expect.NoError(t, errors.Join(
		plan.UnmountBelow(ctx, "/k", nil), plan.EmptyDir(ctx, "/k"), plan.Files.Rename("/k", "/aside"),
		plan.Services.Stop(ctx, "kubelet"), plan.Services.Restart(ctx, "kubelet"),
		plan.Runtime("").PullImage(ctx, "etcd"), plan.Runtime("").RemovePod(ctx, "etcd"),
		plan.Wait(ctx, "etcd", time.Minute, func(context.Context) error { return errors.New("probed") })))

	unit, _ := plan.Services.Status(ctx, "kubelet")
	expect.Equal(t, unit.Running, true)
	expect.Equal(t, events.Text(event.Unknown), "would wait for etcd\n")
}
