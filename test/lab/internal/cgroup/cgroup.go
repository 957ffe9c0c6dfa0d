//go:build linux

// Package cgroup makes and removes the hosts' control groups, v1 or v2.
package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Root is where the hierarchies are mounted, on the machine and in a host.
const Root = "/sys/fs/cgroup"

// Version returns 2 on a machine with the unified hierarchy alone, else 1.
func Version() int {
	var st unix.Statfs_t
	if unix.Statfs(Root, &st) == nil && st.Type == unix.CGROUP2_SUPER_MAGIC {
		return 2
	}
	return 1
}

// Membership is a process's place in one hierarchy.
type Membership struct {
	Controllers string // As mount options; empty for the unified hierarchy.
	Mount       string
	Path        string // Below Mount.
}

// Dir returns the cgroup's directory.
func (m Membership) Dir() string { return filepath.Join(m.Mount, m.Path) }

// Of lists a process's cgroups in the hierarchies that are mounted.
// The process is a PID, or "thread-self".
func Of(process string) ([]Membership, error) {
	data, err := os.ReadFile("/proc/" + process + "/cgroup")
	if err != nil {
		return nil, err
	}
	return slices.DeleteFunc(parse(string(data), Version()), func(m Membership) bool {
		_, err := os.Stat(filepath.Join(m.Mount, "cgroup.procs"))
		return err != nil
	}), nil
}

func parse(table string, version int) []Membership {
	var all []Membership
	for line := range strings.Lines(table) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) != 3 {
			continue
		}
		m := Membership{Controllers: fields[1], Path: fields[2]}
		switch {
		case version == 2 && m.Controllers != "":
			continue
		case version == 2:
			m.Mount = Root
		case m.Controllers == "":
			m.Mount = Root + "/unified"
		default:
			m.Mount = Root + "/" + strings.TrimPrefix(m.Controllers, "name=")
		}
		all = append(all, m)
	}
	return all
}

// Plan returns the directories of a new cgroup, one per hierarchy. They are placed as
// close to the caller's own as they can, so that its limits still apply.
func Plan(name string) ([]string, error) {
	own, err := Of("thread-self")
	if err != nil {
		return nil, err
	}
	var dirs []string
	for _, m := range own {
		parent := m.Dir()
		if m.Mount == Root {
			if parent, err = delegatingAncestor(parent); err != nil {
				return nil, err
			}
		}
		dirs = append(dirs, filepath.Join(parent, name))
	}
	return dirs, nil
}

// delegatingAncestor finds the nearest v2 cgroup that delegates the controllers a kubelet needs to its
// children. A cgroup that holds processes cannot do so, except for the root.
func delegatingAncestor(dir string) (string, error) {
	for ; ; dir = filepath.Dir(dir) {
		control := filepath.Join(dir, "cgroup.subtree_control")
		enabled, err := os.ReadFile(control)
		if err != nil {
			return "", err
		}
		missing := slices.DeleteFunc([]string{"cpu", "cpuset", "memory", "pids"}, func(c string) bool {
			return slices.Contains(strings.Fields(string(enabled)), c)
		})
		if len(missing) == 0 {
			return dir, nil
		}
		if dir == Root {
			if err := os.WriteFile(control, []byte("+"+strings.Join(missing, " +")), 0); err != nil {
				return "", fmt.Errorf("enabling the cgroup controllers %v: %w", missing, err)
			}
			return dir, nil
		}
	}
}

// Create makes a cgroup that Plan named.
func Create(dir string) error {
	if err := os.Mkdir(dir, 0o755); err != nil {
		return err
	}
	if Version() == 2 {
		return nil
	}
	// A new v1 cpuset is empty, and admits no process until it is filled.
	for _, file := range []string{"cpuset.cpus", "cpuset.mems"} {
		value, err := os.ReadFile(filepath.Join(filepath.Dir(dir), file))
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return err
		}
		if err := os.WriteFile(filepath.Join(dir, file), value, 0); err != nil {
			return err
		}
	}
	return nil
}

// Add moves a process into a cgroup.
func Add(dir string, pid int) error {
	return os.WriteFile(filepath.Join(dir, "cgroup.procs"), []byte(strconv.Itoa(pid)), 0)
}

// Remove deletes a cgroup and all below it. It fails while processes remain,
// but thaws them on the way, since under v1 a frozen process cannot die.
func Remove(dir string) error {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	var errs []error
	for _, e := range entries {
		path := filepath.Join(dir, e.Name())
		if e.IsDir() {
			errs = append(errs, Remove(path))
		} else if e.Name() == "freezer.state" {
			errs = append(errs, os.WriteFile(path, []byte("THAWED"), 0))
		}
	}
	return errors.Join(append(errs, os.Remove(dir))...)
}
