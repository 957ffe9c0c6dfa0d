//go:build linux

package main

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/kubeinit/kubeinit/test/lab/internal/cgroup"
	"github.com/kubeinit/kubeinit/test/lab/internal/wire"
)

// privateProcFiles stand in for machine-wide files. The kubelet insists on
// these values, and would otherwise set them on the machine or refuse to run.
var privateProcFiles = map[string]string{
	"sys/vm/overcommit_memory":      "1",
	"sys/vm/panic_on_oom":           "0",
	"sys/kernel/panic":              "10",
	"sys/kernel/panic_on_oops":      "1",
	"sys/kernel/keys/root_maxkeys":  "1000000",
	"sys/kernel/keys/root_maxbytes": "25000000",
	"swaps":                         "Filename\tType\tSize\tUsed\tPriority",
}

// boot assembles the host's root and becomes systemd. The lab sends the
// description only once this process has its cgroups and its network.
func boot() error {
	var spec wire.Boot
	if err := json.NewDecoder(os.Stdin).Decode(&spec); err != nil {
		return fmt.Errorf("reading the host's description: %w", err)
	}
	hierarchies, err := cgroup.Of("thread-self")
	if err != nil {
		return err
	}
	unix.Umask(0)
	b := &builder{root: filepath.Join(spec.Disk, "root")}
	b.do("cgroup namespace", func() error { return unix.Unshare(unix.CLONE_NEWCGROUP) })
	b.do("host name", func() error { return unix.Sethostname([]byte(spec.Hostname)) })
	b.do("private mounts", func() error { return unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, "") })
	b.disk(spec)
	b.proc()
	b.dev()
	b.sys(hierarchies)
	b.do("chdir", func() error { return os.Chdir(b.root) })
	b.do("pivot_root", func() error { return unix.PivotRoot(".", "mnt") })
	b.do("detaching the machine's root", func() error { return unix.Unmount("/mnt", unix.MNT_DETACH) })
	b.do("shared mounts", func() error { return unix.Mount("", "/", "", unix.MS_REC|unix.MS_SHARED, "") })
	b.do("capabilities", dropMachineCapabilities)
	if b.err != nil {
		return b.err
	}
	unix.Umask(0o022)
	const systemd = "/lib/systemd/systemd"
	return unix.Exec(systemd, []string{systemd, "--unit=multi-user.target"}, []string{"container=kubeinit-lab"})
}

// builder runs steps until one fails. Targets are paths as the host sees them.
type builder struct {
	root string
	err  error
}

func (b *builder) do(what string, step func() error) {
	if b.err != nil {
		return
	}
	if err := step(); err != nil {
		b.err = fmt.Errorf("%s: %w", what, err)
	}
}

func (b *builder) mount(source, target, fstype string, flags uintptr, data string) {
	b.do("mounting "+fstype+" at "+target, func() error {
		if _, err := os.Stat(b.root + target); err != nil {
			if err := os.MkdirAll(b.root+target, 0o755); err != nil {
				return err
			}
		}
		return unix.Mount(source, b.root+target, fstype, flags, data)
	})
}

func (b *builder) bind(source, target string) { b.mount(source, target, "bind", unix.MS_BIND, "") }

func (b *builder) readOnly(target string) {
	b.mount("", target, "read-only", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY, "")
}

func (b *builder) exists(target string) bool {
	_, err := os.Stat(b.root + target)
	return err == nil
}

func (b *builder) symlink(to, target string) {
	b.do(target, func() error { return os.Symlink(to, b.root+target) })
}

func (b *builder) disk(spec wire.Boot) {
	escape := strings.NewReplacer(`\`, `\\`, ":", `\:`, ",", `\,`).Replace
	var layers []string
	for _, layer := range spec.Layers {
		layers = append(layers, escape(layer))
	}
	b.mount("overlay", "/", "overlay", 0,
		fmt.Sprintf("lowerdir=%s,upperdir=%[2]s/upper,workdir=%[2]s/work", strings.Join(layers, ":"), escape(spec.Disk)))
	// containerd's own overlays cannot be on an overlay.
	b.bind(spec.Disk+"/var/lib", "/var/lib")
	b.bind(spec.Disk+"/var/log", "/var/log")
	b.bind(spec.Bin, wire.BinDir)
	b.readOnly(wire.BinDir)
	b.mount("tmpfs", "/run", "tmpfs", 0, "mode=755")
}

// proc leaves only the network namespace's own settings writable.
func (b *builder) proc() {
	b.mount("proc", "/proc", "proc", 0, "")
	for _, path := range []string{"/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus"} {
		if b.exists(path) {
			b.bind(b.root+path, path)
			b.readOnly(path)
		}
	}
	b.bind(b.root+"/proc/sys/net", "/proc/sys/net")
	b.mount("", "/proc/sys/net", "writable", unix.MS_BIND|unix.MS_REMOUNT, "")
	for name, value := range privateProcFiles {
		if b.exists("/proc/" + name) {
			file := b.root + "/run/proc-" + strings.ReplaceAll(name, "/", "-")
			b.do(file, func() error { return os.WriteFile(file, []byte(value+"\n"), 0o644) })
			b.bind(file, "/proc/"+name)
		}
	}
}

func (b *builder) dev() {
	b.mount("tmpfs", "/dev", "tmpfs", 0, "mode=755")
	for name, number := range map[string][2]uint32{
		"null": {1, 3}, "zero": {1, 5}, "full": {1, 7}, "random": {1, 8}, "urandom": {1, 9}, "kmsg": {1, 11}, "tty": {5, 0},
	} {
		b.do("/dev/"+name, func() error {
			return unix.Mknod(b.root+"/dev/"+name, unix.S_IFCHR|0o666, int(unix.Mkdev(number[0], number[1])))
		})
	}
	b.mount("devpts", "/dev/pts", "devpts", 0, "newinstance,ptmxmode=666")
	b.mount("tmpfs", "/dev/shm", "tmpfs", 0, "mode=1777")
	b.symlink("pts/ptmx", "/dev/ptmx")
}

// sys mirrors the machine's cgroup layout, rooted at the host's own cgroups.
func (b *builder) sys(hierarchies []cgroup.Membership) {
	b.mount("sysfs", "/sys", "sysfs", unix.MS_RDONLY, "")
	if cgroup.Version() == 1 {
		b.mount("tmpfs", cgroup.Root, "tmpfs", 0, "mode=755")
	}
	for _, h := range hierarchies {
		switch {
		case h.Controllers == "":
			b.mount("cgroup2", h.Mount, "cgroup2", 0, "")
		case strings.HasPrefix(h.Controllers, "name="):
			b.mount("cgroup", h.Mount, "cgroup", 0, "none,"+h.Controllers)
		default:
			b.mount("cgroup", h.Mount, "cgroup", 0, h.Controllers)
			if names := strings.Split(h.Controllers, ","); len(names) > 1 {
				for _, name := range names {
					b.symlink(h.Controllers, cgroup.Root+"/"+name)
				}
			}
		}
	}
}
