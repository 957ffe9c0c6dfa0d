package host_test

import (
	"errors"
	"maps"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
)

func TestEnsureFile(t *testing.T) {
	for name, c := range map[string]struct {
		old        *string
		file       host.File
		kind       event.Kind
		data, diff string
	}{
		"absent":       {nil, host.File{Data: []byte("new\n")}, event.Created, "new\n", "+new"},
		"empty":        {new(""), host.File{Data: []byte("new\n")}, event.Updated, "new\n", "+new"},
		"equal":        {new("old\n"), host.File{Data: []byte("old\n")}, event.Kept, "old\n", ""},
		"different":    {new("old\n"), host.File{Data: []byte("new\n")}, event.Updated, "new\n", "-old\n+new"},
		"secret":       {new("old\n"), host.File{Data: []byte("new\n"), Secret: true}, event.Updated, "new\n", ""},
		"same meaning": {new("OLD\n"), host.File{Data: []byte("old\n"), Meaning: func(b []byte) string { return strings.ToLower(string(b)) }}, event.Kept, "OLD\n", ""},
	} {
		t.Run(name, func(t *testing.T) {
			h := fake.NewHost()
			if c.file.Path = "/etc/file"; c.old != nil {
				h.Disk.Put(c.file.Path, *c.old)
			}
			ctx, events := fake.Record(t.Context())
			expect.NoError(t, h.EnsureFile(ctx, c.file))
			expect.Equal(t, h.Disk.Text(c.file.Path), c.data)
			e := events.Of()[0]
			expect.Equal(t, e.Kind, c.kind)
			expect.Equal(t, e.Diff == "", c.diff == "")
			expect.Contains(t, e.Diff, c.diff)
		})
	}
}

func TestEnsureFileLeavesWhatItCannotReadOrWrite(t *testing.T) {
	for _, op := range []fake.Op{fake.Read, fake.Write} {
		h := fake.NewHost()
		h.Disk.Put("/ca.key", "old")
		h.Disk.Fail = fake.FailOn(op, "/ca.key", errors.New("input/output error"))
		ctx, events := fake.Record(t.Context())
		expect.Error(t, h.EnsureFile(ctx, host.File{Path: "/ca.key", Data: []byte("new")}), "input/output error")
		expect.Equal(t, h.Disk.Text("/ca.key"), "old")
		expect.Equal(t, events.Of(), nil)
	}
}

func TestEmptyDirStepsAroundWhatStaysMounted(t *testing.T) {
	h := fake.NewHost()
	for _, mount := range []string{"/k", "/k/pods/a", "/k/pods/a/nested", "/k/pods/busy", "/k-other"} {
		h.Disk.Mount(mount)
		h.Disk.Put(mount+"/data", "precious")
	}
	h.Disk.Put("/k/pods/busy-not/file", "junk")
	h.Disk.Fail = fake.FailOn(fake.Unmount, "/k/pods/busy", syscall.EBUSY)
	ctx, events := fake.Record(t.Context())

	expect.NoError(t, h.UnmountBelow(ctx, "/k", nil))
	mounted, _ := errors.AsType[*host.MountedError](h.EmptyDir(ctx, "/k"))

	expect.Equal(t, mounted, &host.MountedError{Mounts: []string{"/k/pods/busy"}})
	expect.Contains(t, events.Text(event.Warned), "/k/pods/busy")
	left := slices.DeleteFunc(slices.Sorted(maps.Keys(h.Disk.Snapshot())), func(path string) bool { return !strings.HasPrefix(path, "/k") })
	expect.Equal(t, left, []string{"/k", "/k-other", "/k-other/data", "/k/pods", "/k/pods/busy", "/k/pods/busy/data"})
}

type unknownMounts struct{ host.Files }

func (unknownMounts) Mounts(string) ([]string, error) { return nil, errors.New("no /proc") }

func TestEmptyDirRefuses(t *testing.T) {
	h := fake.NewHost()
	h.Disk.Put("/k/data", "precious")
	expect.Error(t, h.EmptyDir(t.Context(), "/k/.."), "root directory")
	h.Files = unknownMounts{h.Disk}
	expect.Error(t, h.EmptyDir(t.Context(), "/k"), "no /proc")
	expect.Equal(t, h.Disk.Text("/k/data"), "precious")
}

func TestVerbsPassOverWhatIsAbsent(t *testing.T) {
	h := fake.NewHost()
	ctx, events := fake.Record(t.Context())
	expect.NoError(t, errors.Join(h.Remove(ctx, "/absent"), h.EmptyDir(ctx, "/absent"), h.UnmountBelow(ctx, "/absent", nil)))
	expect.Equal(t, events.Of(), nil)
}

func TestRemoveRefusesADirectory(t *testing.T) {
	h := fake.NewHost()
	h.Disk.Put("/admin.conf/data", "precious")
	expect.Error(t, h.Remove(t.Context(), "/admin.conf"), "is a directory")
	expect.Equal(t, h.Disk.Text("/admin.conf/data"), "precious")
}
