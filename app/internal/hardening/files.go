// Package hardening applies the "cis" profile to a host, and reports how a node has drifted from it.
package hardening

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/cis"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/release"
)

// etcdUser is the owner that the benchmark requires for etcd's directory. etcd still runs as root, since root must own its keys.
const etcdUser = "etcd"

// fileRule asks that some files have at most a mode, and belong to root. Either check may be empty.
type fileRule struct {
	modeCheck, ownerCheck, what string
	mode                        fs.FileMode
	paths                       []string
}

func fileRules(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) []fileRule {
	var units []string
	for _, dir := range []string{"/etc/systemd/system", "/usr/lib/systemd/system", "/lib/systemd/system"} {
		// A unit that is masked is a link to /dev/null.
		units = append(units, slices.DeleteFunc(slices.Concat(below(h, dir+"/kubelet.service", ""), below(h, dir+"/kubelet.service.d", ".conf")), func(file string) bool {
			mode, _ := h.Files.Mode(file)
			return !mode.IsRegular()
		})...)
	}
	rules := []fileRule{
		{"4.1.1", "4.1.2", "the kubelet's unit", 0o600, units},
		{"4.1.5", "4.1.6", "the kubelet's kubeconfig", 0o600, []string{kubeinit.KubeletKubeconfig}},
		{"4.1.7", "4.1.8", "the CA that the kubelet trusts", 0o644, []string{cfg.CertPath("ca.crt")}},
		{"4.1.9", "4.1.10", "the kubelet's configuration", 0o600, []string{kubeinit.KubeletConfigFile}},
	}
	if !cfg.IsControlPlane() {
		return rules
	}
	pki := cfg.Cluster.CertificatesDir
	return append(rules,
		fileRule{"1.1.1", "1.1.2", "the API server's manifest", 0o600, []string{kubeinit.ManifestPath(kubeinit.APIServer)}},
		fileRule{"1.1.3", "1.1.4", "the controller manager's manifest", 0o600, []string{kubeinit.ManifestPath(kubeinit.ControllerManager)}},
		fileRule{"1.1.5", "1.1.6", "the scheduler's manifest", 0o600, []string{kubeinit.ManifestPath(kubeinit.Scheduler)}},
		fileRule{"1.1.7", "1.1.8", "etcd's manifest", 0o600, []string{kubeinit.ManifestPath(kubeinit.Etcd)}},
		fileRule{"1.1.11", "", "etcd's directory", 0o700, []string{etcdDir(h)}},
		fileRule{"1.1.13", "1.1.14", "the administrators' kubeconfigs", 0o600, []string{kubeinit.AdminKubeconfig, kubeinit.SuperAdminKubeconfig}},
		fileRule{"1.1.15", "1.1.16", "the scheduler's kubeconfig", 0o600, []string{kubeinit.SchedulerKubeconfig}},
		fileRule{"1.1.17", "1.1.18", "the controller manager's kubeconfig", 0o600, []string{kubeinit.ControllerManagerKubeconfig}},
		fileRule{"", "1.1.19", "the directory of certificates and keys", 0, below(h, pki, "")},
		fileRule{"1.1.20", "", "the certificates", 0o644, below(h, pki, ".crt")},
		fileRule{"1.1.21", "", "the keys", 0o600, below(h, pki, ".key")})
}

// below returns the paths at and below a root that have a suffix.
func below(h *host.Host, root, suffix string) (paths []string) {
	if strings.HasSuffix(root, suffix) && h.Exists(root) {
		paths = append(paths, root)
	}
	names, _ := h.List(root) // A file has none.
	for _, name := range names {
		paths = append(paths, below(h, path.Join(root, name), suffix)...)
	}
	return paths
}

// etcdDir returns the data directory of this node's member, or "".
func etcdDir(h *host.Host) string {
	pod, _ := podmanifest.Read(h, kubeinit.Etcd)
	return podmanifest.EtcdDataDir(pod)
}

// each visits the rule's files that exist.
func (r fileRule) each(h *host.Host, visit func(path string, access host.Access) error) error {
	var problems []error
	for _, file := range r.paths {
		access, err := h.Files.Access(file)
		if err == nil && file != "" {
			err = visit(file, access)
		}
		if !errors.Is(err, fs.ErrNotExist) {
			problems = append(problems, err)
		}
	}
	return errors.Join(problems...)
}

// Restrict sets the profile's modes on a node's files, and the owner of etcd's directory. Without the profile it does nothing.
// A file whose owner or group is not root is left unchanged, since a component may depend on its permissions.
func Restrict(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) error {
	if !cis.IsOn(cfg) {
		return nil
	}
	dataDir := etcdDir(h)
	for _, rule := range fileRules(h, cfg) {
		err := rule.each(h, func(file string, access host.Access) error {
			switch shared := access.UID != 0 || access.GID != 0; {
			case rule.modeCheck == "" || access.Mode&^rule.mode == 0 || shared && file != dataDir:
				return nil
			case h.IsReadOnly(file):
				event.Warn(ctx, "%s is read-only, so the check %s of the profile cis fails", file, rule.modeCheck)
				return nil
			}
			access.Mode &= rule.mode
			return h.EnsureAccess(ctx, file, access)
		})
		if err != nil {
			return err
		}
	}
	if dataDir == "" || cfg.GateEnabled(release.RootlessControlPlane) {
		return nil
	}
	access, err := h.Files.Access(dataDir)
	if err != nil || access.UID != 0 {
		return err
	}
	if access.UID, access.GID, err = podmanifest.EnsureAccount(ctx, h, etcdUser); err != nil {
		return fmt.Errorf("make the account %s: %w", etcdUser, err)
	}
	return h.EnsureAccess(ctx, dataDir, access)
}

// WriteFiles writes the files that the profile's flags name.
func WriteFiles(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) error {
	for _, file := range cis.Files(cfg) {
		if err := h.EnsureDir(kubeinit.FilesDir, 0o700); err != nil {
			return err
		}
		if err := h.EnsureFile(ctx, file); err != nil {
			return err
		}
	}
	return nil
}

// PruneFiles deletes the profile's files that no flag names any more.
func PruneFiles(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) error {
	names, err := h.List(cis.Dir)
	for _, name := range names {
		if file := path.Join(cis.Dir, name); err == nil && !slices.Contains(cis.Paths(cfg), file) {
			err = h.Remove(ctx, file)
		}
	}
	return err
}
