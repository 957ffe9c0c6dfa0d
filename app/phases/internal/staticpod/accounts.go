package staticpod

import (
	"context"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"sync"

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

// editingAccounts is held over the account files, which the phases of all four components share.
var editingAccounts sync.Mutex

// accountFile is /etc/passwd or /etc/group.
type accountFile struct {
	host.File
	ids  map[string]int
	used map[int]bool
	// first and last bound the IDs of system accounts.
	first, last int
}

// readAccounts takes UID or GID for kind.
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

// add gives a name that has no entry the lowest free ID. rest is the entry's fields after the ID.
func (f *accountFile) add(name, rest string) error {
	if _, exists := f.ids[name]; exists {
		return nil
	}
	for id := f.first; id <= f.last; id++ {
		if !f.used[id] {
			f.ids[name], f.used[id] = id, true
			f.Data = fmt.Appendf(nil, "%s\n%s:x:%d:%s\n", strings.TrimSuffix(string(f.Data), "\n"), name, id, rest)
			return nil
		}
	}
	return fmt.Errorf("%s has no free system ID for %s", f.Path, name)
}

// ensureAccounts adds the components' users and groups that the host lacks, and returns all IDs by name.
func ensureAccounts(ctx context.Context, h *host.Host) (uids, gids map[string]int, err error) {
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
	for _, name := range []string{etcdUser, apiServerUser, controllerManagerUser, schedulerUser} {
		if err := groups.add(name, name); err != nil {
			return nil, nil, err
		}
		if err := users.add(name, fmt.Sprintf("%d:::/bin/false", groups.ids[name])); err != nil {
			return nil, nil, err
		}
	}
	if err := groups.add(keyReadersGroup, apiServerUser+","+controllerManagerUser); err != nil {
		return nil, nil, err
	}
	if err := h.EnsureFile(ctx, groups.File); err != nil {
		return nil, nil, err
	}
	return users.ids, groups.ids, h.EnsureFile(ctx, users.File)
}
