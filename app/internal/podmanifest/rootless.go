package podmanifest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path"

	corev1 "k8s.io/api/core/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/cis"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/release"
)

// DropRoot makes a component run as its own user, if the RootlessControlPlane gate is on.
// It creates the account, gives it the component's private files, and sets the pod's security context. Values that a patch has set are kept.
func DropRoot(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, component string, pod *corev1.Pod) error {
	if !cfg.GateEnabled(release.RootlessControlPlane) {
		return nil
	}
	uids, gids, err := ensureAccounts(ctx, h)
	if err != nil {
		return fmt.Errorf("make the account of %s: %w", component, err)
	}
	user, files := privateFiles(cfg, component)
	owner := host.Access{UID: uids[user], GID: gids[user], Mode: 0o600}
	for _, file := range append(files, cfg.SettingsFiles(component)...) {
		if err := handOver(ctx, h, file, owner); err != nil {
			return err
		}
	}
	if component == kubeinit.APIServer {
		if err := handOverProfile(ctx, h, cfg, pod, owner); err != nil {
			return err
		}
	}
	security := cmp.Or(pod.Spec.SecurityContext, &corev1.PodSecurityContext{})
	security.RunAsUser, security.RunAsGroup = cmp.Or(security.RunAsUser, new(int64(owner.UID))), cmp.Or(security.RunAsGroup, new(int64(owner.GID)))
	pod.Spec.SecurityContext = security
	for i := range pod.Spec.Containers {
		if container := &pod.Spec.Containers[i]; container.Name == component {
			dropCapabilities(container)
		}
	}
	switch component {
	case kubeinit.Etcd:
		return HandOverTree(event.Quiet(ctx), h, cfg.Cluster.Etcd.Local.DataDir, owner)
	case kubeinit.APIServer, kubeinit.ControllerManager:
		security.SupplementalGroups = append(security.SupplementalGroups, int64(gids[keyReadersGroup]))
		return handOver(ctx, h, cfg.CertPath("sa.key"), host.Access{GID: gids[keyReadersGroup], Mode: 0o640})
	}
	return nil
}

// handOverProfile lets the API server read the files of the profile cis, and write its audit log.
func handOverProfile(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, pod *corev1.Pod, owner host.Access) error {
	for _, file := range cis.Paths(cfg) {
		if err := handOver(ctx, h, file, owner); err != nil {
			return err
		}
	}
	if HostPath(pod, cis.AuditDir) != cis.AuditDir || !cis.IsOn(cfg) {
		return nil
	}
	if err := h.EnsureDir(cis.AuditDir, 0o700); err != nil {
		return err
	}
	return HandOverTree(event.Quiet(ctx), h, cis.AuditDir, owner)
}

// privateFiles returns a component's user, and the files that it alone may read.
func privateFiles(cfg *kubeinit.ClusterRuntimeConfig, component string) (user string, files []string) {
	switch component {
	case kubeinit.Etcd:
		return etcdUser, []string{cfg.CertPath("etcd/server.key"), cfg.CertPath("etcd/peer.key")}
	case kubeinit.ControllerManager:
		return controllerManagerUser, []string{kubeinit.ControllerManagerKubeconfig, cfg.CertPath("ca.key")}
	case kubeinit.Scheduler:
		return schedulerUser, []string{kubeinit.SchedulerKubeconfig}
	}
	for _, name := range []string{"sa.pub", "apiserver.key", "apiserver-kubelet-client.key", "front-proxy-client.key", "apiserver-etcd-client.key"} {
		files = append(files, cfg.CertPath(name))
	}
	return apiServerUser, append(files, cfg.EncryptionKeyPath())
}

func dropCapabilities(container *corev1.Container) {
	security := cmp.Or(container.SecurityContext, &corev1.SecurityContext{})
	capabilities := &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}}
	if container.Name == kubeinit.APIServer {
		// The binary has this as a file capability, for a port such as 443, and cannot start without it.
		capabilities.Add = []corev1.Capability{"NET_BIND_SERVICE"}
	} else {
		security.AllowPrivilegeEscalation = cmp.Or(security.AllowPrivilegeEscalation, new(false))
	}
	security.Capabilities = cmp.Or(security.Capabilities, capabilities)
	container.SecurityContext = security
}

// handOver sets a file's owner and mode. It skips an absent file, such as the key of an external CA. A read-only file stays read-only.
func handOver(ctx context.Context, h *host.Host, path string, access host.Access) error {
	present, err := h.Files.Access(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	access.Mode &= present.Mode | 0o440
	return h.EnsureAccess(ctx, path, access)
}

// HandOverTree gives a directory tree to a user. It does not enter a directory that the user already owns, since the user could plant symlinks there.
// Each directory changes owner after its contents, so that an interrupted run can resume.
func HandOverTree(ctx context.Context, h *host.Host, root string, owner host.Access) error {
	present, err := h.Files.Access(root)
	if err != nil || present.UID == owner.UID {
		return err
	}
	if mode, err := h.Files.Mode(root); err == nil && mode.IsDir() {
		names, err := h.List(root)
		if err != nil {
			return err
		}
		for _, name := range names {
			if err := HandOverTree(ctx, h, path.Join(root, name), owner); err != nil {
				return err
			}
		}
	}
	owner.Mode = present.Mode
	return h.EnsureAccess(ctx, root, owner)
}
