package podmanifest

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"sync"

	"github.com/kubeinit/kubeinit/app/internal/journal"
	"github.com/kubeinit/kubeinit/app/util/host"
)

const (
	usersFile  = "/etc/passwd"
	groupsFile = "/etc/group"
	// The accounts of a rootless control plane, by kubeadm's names, so that either tool finds the other's.
	etcdUser              = "kubeadm-etcd"
	apiServerUser         = "kubeadm-kas"
	controllerManagerUser = "kubeadm-kcm"
	schedulerUser         = "kubeadm-ks"
	keyReadersGroup       = "kubeadm-sa-key-readers"
)

// editingAccounts guards the account files, which the phases of all four components share.
var editingAccounts sync.Mutex

// accountFile is /etc/passwd or /etc/group.
type accountFile struct {
	host.File
	ids  map[string]int
	used map[int]bool
	// first and last bound the IDs of system accounts.
	first, last int
	// commands are the useradd or groupadd commands that add the same entries as were added to File.
	commands [][]string
}

// readAccounts parses an account file. kind is "UID" or "GID", and selects the range of system IDs in /etc/login.defs.
func readAccounts(h *host.Host, path, kind string) (*accountFile, error) {
	data, err := h.Files.ReadFile(path)
	if err != nil {
		return nil, err
	}
	mode, err := h.Files.Mode(path)
	if err != nil {
		return nil, err
	}
	f := &accountFile{
		File: host.File{Path: path, Data: data, Mode: mode.Perm(), Secret: true, Reason: "to add the control plane's accounts"},
		ids:  map[string]int{}, used: map[int]bool{},
	}
	for line := range strings.Lines(string(data)) {
		if fields := strings.Split(line, ":"); len(fields) > 2 {
			if id, err := strconv.Atoi(fields[2]); err == nil {
				f.ids[fields[0]], f.used[id] = id, true
			}
		}
	}
	definitions, err := h.Read("/etc/login.defs")
	setting := func(name string, fallback int) int {
		if match := regexp.MustCompile(`(?m)^\s*SYS_` + kind + `_` + name + `\s+(\d+)`).FindSubmatch(definitions); match != nil {
			fallback, _ = strconv.Atoi(string(match[1]))
		}
		return fallback
	}
	f.first, f.last = max(setting("MIN", 100), 1), setting("MAX", 999)
	return f, err
}

// add gives a name that has no entry the lowest free ID, as kubeadm does. rest is the entry's fields
// after the ID, and command makes that entry when it is followed by the ID and the name.
func (f *accountFile) add(name, rest string, command ...string) error {
	if _, exists := f.ids[name]; exists {
		return nil
	}
	for id := f.first; id <= f.last; id++ {
		if !f.used[id] {
			f.ids[name], f.used[id] = id, true
			f.Data = fmt.Appendf(nil, "%s\n%s:x:%d:%s\n", strings.TrimSuffix(string(f.Data), "\n"), name, id, rest)
			f.commands = append(f.commands, append(command, strconv.Itoa(id), name))
			return nil
		}
	}
	return fmt.Errorf("%s has no free system ID for %s", f.Path, name)
}

// save adds the new entries with the system's own tools, which lock these files and keep the shadow files consistent.
// A dry run cannot run tools, so it writes the file.
func (f *accountFile) save(ctx context.Context, h *host.Host) error {
	if len(f.commands) == 0 {
		return nil
	}
	if h.Run == nil {
		return h.EnsureFile(ctx, f.File)
	}
	for _, command := range f.commands {
		if err := h.Run(ctx, command[0], command[1:]...); err != nil {
			return err
		}
	}
	journal.Record(ctx, journal.Entry{Action: journal.Update, What: f.Path, Reason: f.Reason, Setting: true})
	return nil
}

// changeAccounts calls add to extend the host's users and groups, saves them, and returns all IDs by name.
func changeAccounts(ctx context.Context, h *host.Host, add func(users, groups *accountFile) error) (uids, gids map[string]int, err error) {
	editingAccounts.Lock()
	defer editingAccounts.Unlock()
	users, err := readAccounts(h, usersFile, "UID")
	if err != nil {
		return nil, nil, err
	}
	groups, err := readAccounts(h, groupsFile, "GID")
	if err != nil {
		return nil, nil, err
	}
	if err := add(users, groups); err != nil {
		return nil, nil, err
	}
	if err := groups.save(ctx, h); err != nil {
		return nil, nil, err
	}
	return users.ids, groups.ids, users.save(ctx, h)
}

func (f *accountFile) addGroup(name, members string) error {
	return f.add(name, members, "groupadd", "--system", "--gid")
}

// addUser adds a user who cannot log in, and whose primary group has the same name.
func (f *accountFile) addUser(name string, gid int, memberOf string) error {
	return f.add(name, fmt.Sprintf("%d:::/bin/false", gid),
		"useradd", "--system", "--no-create-home", "--home-dir", "/", "--shell", "/bin/false", "--gid", name, "--groups", memberOf, "--uid")
}

// ensureAccounts adds the components' users and groups that the host lacks, and returns all IDs by name.
func ensureAccounts(ctx context.Context, h *host.Host) (uids, gids map[string]int, err error) {
	return changeAccounts(ctx, h, func(users, groups *accountFile) error {
		var problems []error
		for _, name := range []string{etcdUser, apiServerUser, controllerManagerUser, schedulerUser} {
			memberOf := name
			if name == apiServerUser || name == controllerManagerUser {
				memberOf += "," + keyReadersGroup
			}
			problems = append(problems, groups.addGroup(name, name))
			problems = append(problems, users.addUser(name, groups.ids[name], memberOf))
		}
		return errors.Join(append(problems, groups.addGroup(keyReadersGroup, apiServerUser+","+controllerManagerUser))...)
	})
}

// EnsureAccount adds a system user and a group of one name, where the host lacks them.
func EnsureAccount(ctx context.Context, h *host.Host, name string) (uid, gid int, err error) {
	uids, gids, err := changeAccounts(ctx, h, func(users, groups *accountFile) error {
		if err := groups.addGroup(name, name); err != nil {
			return err
		}
		return users.addUser(name, groups.ids[name], name)
	})
	return uids[name], gids[name], err
}

// FindAccount returns the IDs of the user and the group of a name. One that is absent is -1.
func FindAccount(h *host.Host, name string) (uid, gid int) {
	find := func(path, kind string) int {
		if accounts, err := readAccounts(h, path, kind); err == nil {
			if id, exists := accounts.ids[name]; exists {
				return id
			}
		}
		return -1
	}
	return find(usersFile, "UID"), find(groupsFile, "GID")
}
