package backup

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/certs/rotation"
	"github.com/kubeinit/kubeinit/app/phases/controlplane"
	"github.com/kubeinit/kubeinit/app/phases/etcd"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
	"github.com/kubeinit/kubeinit/app/phases/marknode"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/phases/timer"
	etcdutil "github.com/kubeinit/kubeinit/app/util/etcd"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/patches"
)

// RestoredPatchesDir is where a backup's patches go, wherever they came from.
const RestoredPatchesDir = kubeinit.KubernetesDir + "/kubeinit-patches"

func (a *Archive) restoreOtherManifests(ctx context.Context, h *host.Host) error {
	for _, name := range slices.Sorted(maps.Keys(a.OtherManifests)) {
		if h.Exists(path.Join(kubeinit.ManifestsDir, name)) {
			continue
		}
		file := host.File{Path: path.Join(podmanifest.SavedDir, name), Data: a.OtherManifests[name], Mode: 0o600, Secret: true}
		event.Warn(ctx, "the saved node also ran the static pod in %s. If it serves the endpoint or decrypts Secrets, the restore waits for it: "+
			"check that it suits this host, provide the files that it mounts, and copy it to %s", file.Path, kubeinit.ManifestsDir)
		if err := h.EnsureFile(ctx, file); err != nil {
			return err
		}
	}
	return nil
}

// RestoreFiles writes the keys, the files that flags name, and the patches, which it returns.
func (a *Archive) RestoreFiles(ctx context.Context, h *host.Host) (patches.Set, error) {
	if err := a.restoreOtherManifests(ctx, h); err != nil {
		return patches.Set{}, err
	}
	for _, file := range a.Files {
		if err := h.EnsureFile(ctx, file); err != nil {
			return patches.Set{}, err
		}
	}
	if len(a.Patches) == 0 {
		return patches.Set{}, nil
	}
	if err := h.EmptyDir(event.Quiet(ctx), RestoredPatchesDir); err != nil {
		return patches.Set{}, err
	}
	for _, patch := range a.Patches {
		patch.Path = path.Join(RestoredPatchesDir, patch.Path)
		if err := h.EnsureFile(ctx, patch); err != nil {
			return patches.Set{}, err
		}
	}
	return patches.Load(ctx, h.Files, RestoredPatchesDir)
}

// CheckDataDir refuses patches that would have etcd look for its data anywhere but where RestoreData puts it.
func CheckDataDir(cfg *kubeinit.ClusterRuntimeConfig, set patches.Set) preflight.Check {
	return preflight.Check{Name: "EtcdData", Run: func(context.Context) error {
		if cfg.Cluster.Etcd.Local == nil {
			return nil
		}
		pod, err := etcd.Pod(cfg, etcd.Options{Patches: set})
		if dir := path.Clean(cfg.Cluster.Etcd.Local.DataDir); err == nil && (podmanifest.HostPath(pod, podmanifest.Flag(pod, "data-dir")) != dir || podmanifest.Flag(pod, "wal-dir") != "") {
			return fmt.Errorf("a patch has etcd look for its data elsewhere than in %s, where it is restored; make that path a symlink to this directory", dir)
		}
		return err
	}}
}

// holds reports whether the archive has a file for this path.
func (a *Archive) holds(path string) bool {
	return slices.ContainsFunc(a.Files, func(f host.File) bool { return f.Path == path })
}

// SetAside copies everything that a restore may replace to dir, and removes the files that would obstruct
// the restore. The kubelet and the static pods must have been stopped.
func (a *Archive) SetAside(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, dir string) error {
	var removed []string
	for _, component := range kubeinit.StaticPods() {
		removed = append(removed, kubeinit.ManifestPath(component))
	}
	if a.holds(cfg.CertPath("ca.key")) {
		// The kubelet would prefer its own certificate, which may be of another CA or for another name.
		removed = append(removed, kubeinit.KubeletKubeconfig, cfg.KubeletClientCertPath(), cfg.KubeletServerCertPath())
	}
	// The files of a later rotation do not belong with the archive's CAs.
	others := []string{controlplane.SignerPath(cfg), cfg.EncryptionKeyPath()}
	for _, authority := range rotation.Authorities() {
		others = append(others, rotation.NextKeyPath(cfg, authority))
	}
	for _, shared := range certs.Shared(cfg) {
		others = append(others, shared.Path)
	}
	removed = append(removed, slices.DeleteFunc(others, a.holds)...)
	kept := append(kubeconfig.Paths(), cfg.Cluster.CertificatesDir, RestoredPatchesDir, kubeinit.KubeletConfigFile, kubeinit.KubeletFlagsFile)
	for _, file := range a.Files {
		kept = append(kept, file.Path)
	}
	if err := h.KeepCopies(dir, append(kept, removed...)...); err != nil {
		return err
	}
	if h.Exists(dir) {
		event.Act(ctx, "save this node's current files in %s", dir)
	}
	for _, file := range removed {
		if err := h.Remove(event.Quiet(ctx), file); err != nil {
			return err
		}
	}
	return nil
}

// RestoreData restores the snapshot as the data of an etcd cluster whose only member is this node. Existing data
// is moved to another directory once the new data is complete. restore is nil in a dry run.
func (a *Archive) RestoreData(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, source Source, restore etcdutil.Restorer) error {
	if cfg.Cluster.Etcd.Local == nil {
		return nil
	}
	dataDir := cfg.Cluster.Etcd.Local.DataDir
	staging, member := path.Join(dataDir, "kubeinit-restore"), path.Join(dataDir, "member")
	if err := h.Files.RemoveAll(staging); err != nil {
		return err
	}
	for _, dir := range []string{dataDir, staging} {
		if err := h.EnsureDir(dir, 0o700); err != nil {
			return err
		}
	}
	// The owner of etcd's directory must own the restored data too.
	owner, err := h.Files.Access(dataDir)
	if err != nil {
		return err
	}
	// It would otherwise fill the disk that a failure may have been about.
	defer func() { _ = h.Files.RemoveAll(staging) }()
	name, _ := kubeinit.ArgValue(cfg.Cluster.Etcd.Local.ExtraArgs, "name")
	restoration := etcdutil.Restoration{
		Snapshot: path.Join(staging, snapshotEntry), Dir: path.Join(staging, "data"), Name: cmp.Or(name, cfg.Node.Name), PeerURL: etcd.PeerURL(cfg),
		Token: "kubeinit-restore-" + h.Timestamp(), Bump: revisionBump(h.Machine.Now().Sub(a.Created)),
	}
	err = h.Files.WriteStream(restoration.Snapshot, 0o600, func(w io.Writer) error {
		again, err := source.read(ctx, h, w)
		if err == nil && again.Digest != a.Digest {
			return fmt.Errorf("%s has changed since it was checked", source.Path)
		}
		return err
	})
	if err == nil && restore != nil {
		if err = restore(restoration); err == nil {
			err = podmanifest.HandOverTree(event.Quiet(ctx), h, restoration.Dir, owner)
		}
	}
	if err != nil {
		return fmt.Errorf("restore etcd's data: %w", err)
	}
	if h.Exists(member) {
		movedTo := path.Join(dataDir, "replaced-member-"+h.Timestamp())
		if err := h.Files.Rename(member, movedTo); err != nil {
			return err
		}
		event.Act(ctx, "move etcd's current data to %s", movedTo)
	}
	if err := h.Files.Rename(path.Join(restoration.Dir, "member"), member); err != nil {
		return err
	}
	event.Act(ctx, "restore etcd's data of %s into %s", a.Created.Format(time.RFC3339), dataDir)
	// The snapshot in it holds every Secret, so a run that leaves it has not succeeded.
	return h.Files.RemoveAll(staging)
}

// revisionBump returns how far to raise etcd's revision: the billion that etcd advises, and more as the backup ages,
// so that a second restore of the same backup gets a higher revision than the first.
func revisionBump(age time.Duration) uint64 {
	const perSecond = 10_000
	return 1_000_000_000 + uint64(max(age, 0)/time.Second)*perSecond
}

// TakeOver makes this node the cluster's only control plane, with the taints of the one that was backed up.
// The Nodes of the other control planes are deleted with their pods, which are then started elsewhere.
func (a *Archive) TakeOver(ctx context.Context, cluster *kube.Cluster, cfg *kubeinit.ClusterRuntimeConfig) error {
	nodes, err := kube.List[corev1.Node](ctx, cluster, "", metav1.ListOptions{LabelSelector: marknode.ControlPlaneRole})
	if err != nil {
		return err
	}
	if !slices.ContainsFunc(nodes, func(node corev1.Node) bool { return node.Name == cfg.Node.Name }) {
		cfg = new(*cfg)
		if saved := slices.IndexFunc(nodes, func(node corev1.Node) bool { return node.Name == a.Node }); saved >= 0 {
			cfg.Node.Taints = slices.DeleteFunc(append([]corev1.Taint{}, nodes[saved].Spec.Taints...), func(t corev1.Taint) bool { return strings.HasPrefix(t.Key, "node.") })
		}
		if err := marknode.ControlPlane(ctx, cluster, cfg); err != nil {
			return err
		}
	}
	// With an external etcd the others may be alive, and are not a danger.
	if cfg.Cluster.Etcd.Local == nil {
		return nil
	}
	for _, node := range nodes {
		if node.Name == cfg.Node.Name {
			continue
		}
		if _, err := cluster.Delete(ctx, &node); err != nil {
			return err
		}
		// The cluster would do this a minute later, and hold up kube-proxy's rollout until then.
		pods, err := kube.List[corev1.Pod](ctx, cluster, "", metav1.ListOptions{FieldSelector: "spec.nodeName=" + node.Name})
		for i := 0; err == nil && i < len(pods); i++ {
			_, err = cluster.DeleteNow(event.Quiet(ctx), &pods[i])
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// RestoreTimers enables the saved node's timers, with this binary. One that this host has already stays as it is.
func (a *Archive) RestoreTimers(ctx context.Context, h *host.Host) error {
	for _, job := range a.Timers {
		present, err := timer.Read(ctx, h, job.Name)
		if err != nil {
			return err
		}
		if present.Enabled {
			continue
		}
		self, err := h.Machine.Executable()
		if err != nil {
			return err
		}
		if err := h.CheckUnitBinary(self); err != nil {
			event.Warn(ctx, "%s.timer is not restored, so enable it yourself: %v", job.Name, err)
			continue
		}
		job.Command = append([]string{self}, job.Command[1:]...)
		if err := job.Ensure(ctx, h); err != nil {
			return err
		}
	}
	return nil
}
