package backup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"filippo.io/age"
	corev1 "k8s.io/api/core/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/journal"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/phases/agent"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/certs/rotation"
	"github.com/kubeinit/kubeinit/app/phases/controlplane"
	"github.com/kubeinit/kubeinit/app/phases/etcd"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
	"github.com/kubeinit/kubeinit/app/phases/nodeconfig"
	"github.com/kubeinit/kubeinit/app/phases/timer"
	etcdutil "github.com/kubeinit/kubeinit/app/util/etcd"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/patches"
)

// Options say where a backup goes.
type Options struct {
	Path string
	// Recipients, if there are any, are the only ones who can read it.
	Recipients []age.Recipient
	// PatchesDir is this node's directory of patches, or "".
	PatchesDir string
	// Environ holds the proxy settings of its components.
	Environ []string
}

// Create saves this control plane, whose stored configuration is cfg. It needs no quorum and no API server.
func Create(ctx context.Context, h *host.Host, dial etcdutil.Dialer, cfg *kubeinit.ClusterRuntimeConfig, options Options) (*Archive, error) {
	a := &Archive{Config: cfg, Index: Index{
		Version: formatVersion, Created: h.Machine.Now().UTC().Truncate(time.Second), KubernetesVersion: cfg.Cluster.KubernetesVersion, Environ: options.Environ, Agent: cfg.Agent,
		Node: cfg.Node.Name, Address: cfg.LocalAPIEndpoint.AdvertiseAddress, Port: cfg.LocalAPIEndpoint.BindPort, KubeletArgs: cfg.Node.KubeletExtraArgs,
		Settings: cfg.CurrentSettings(), Rollout: cfg.Rollout,
	}}
	a.Servers, _ = agent.Servers(h) // A backup is worth more than this list.
	for _, name := range timer.Names() {
		if job, err := timer.Installed(ctx, h, name); err != nil {
			event.Warn(ctx, "%s.timer is not saved: %v", name, err)
		} else if job != nil {
			a.Timers = append(a.Timers, *job)
		}
	}
	if err := a.gather(ctx, h, options.PatchesDir); err != nil {
		return nil, err
	}
	var snapshot func(begin func(int64) (io.Writer, error)) error
	if cfg.Cluster.Etcd.Local == nil {
		event.Warn(ctx, "etcd is external, so the backup holds no data: take etcd's snapshots where it runs")
	} else {
		local, err := etcd.ReadLocal(h)
		if local == nil {
			return nil, cmp.Or(err, errors.New("this host runs no etcd member to take a snapshot of"))
		}
		membership, err := local.Dial(h, dial, 0)
		if err != nil {
			return nil, err
		}
		a.EtcdTag = local.Tag()
		snapshot = func(begin func(int64) (io.Writer, error)) error { return membership.Snapshot(ctx, begin) }
	}
	if err := h.Files.WriteStream(options.Path, 0o600, func(w io.Writer) error { return a.write(w, options.Recipients, snapshot) }); err != nil {
		return nil, err
	}
	journal.Record(ctx, journal.Entry{Action: journal.Create, What: options.Path})
	return a, nil
}

// gather collects the files that the stored configuration names, since a restore starts from that configuration.
func (a *Archive) gather(ctx context.Context, h *host.Host, patchesDir string) error {
	set, err := patches.Load(event.Silent(ctx), h.Files, patchesDir)
	if errors.Is(err, fs.ErrNotExist) {
		event.Warn(ctx, "this node's patches are no longer in %s, so the backup holds none", patchesDir)
	} else if err != nil {
		return err
	}
	pods, err := nodeconfig.StaticPods(h, a.Config, set, 0)
	if err != nil {
		return err
	}
	if err := checkLeftOut(ctx, h, a.Config, pods); err != nil {
		return err
	}
	for _, shared := range certs.Shared(a.Config) {
		if !shared.Optional && !h.Exists(shared.Path) {
			return fmt.Errorf("%s is missing, and a backup without it could not be restored", shared.Path)
		}
	}
	for _, file := range a.Config.SettingsFiles(kubeinit.StaticPods()...) {
		if !h.Exists(file) {
			return fmt.Errorf("%s is missing, and a backup without it could not be restored; run `kubeinit apply` first", file)
		}
	}
	var total int
	read := func(from, name string, list *[]host.File) error {
		data, err := h.Files.ReadFile(from)
		mode, _ := h.Files.Mode(from)
		*list = append(*list, host.File{Path: name, Data: data, Mode: mode})
		// A tenth is left for the index and the checksums.
		if total += len(data); len(data) > maxFileSize || total > maxTotal*9/10 || len(a.Files)+len(a.Patches) > maxEntries*9/10 {
			return fmt.Errorf("%s exceeds the limits of a backup: %d MiB for a file, and %d MiB for all", from, maxFileSize>>20, maxTotal>>20)
		}
		return err
	}
	var problems []error
	for _, file := range pathsToSave(h, a.Config, pods) {
		problems = append(problems, read(file, file, &a.Files))
	}
	for _, file := range set.Paths() {
		problems = append(problems, read(file, filepath.Base(file), &a.Patches))
	}
	if err := cmp.Or(problems...); err != nil {
		return err
	}
	return a.gatherOtherPods(ctx, h)
}

// gatherOtherPods collects the manifests of the operator's own static pods, and warns of files that they mount and the archive lacks.
func (a *Archive) gatherOtherPods(ctx context.Context, h *host.Host) error {
	a.OtherManifests = map[string][]byte{}
	var total int
	for _, pod := range podmanifest.OtherPods(h) {
		data, err := h.Files.ReadFile(pod.Path)
		if err != nil {
			return err
		}
		if total += len(data); total > maxOtherManifests {
			return fmt.Errorf("%s exceeds the limits of a backup: %d MiB for the manifests of all other static pods", pod.Path, maxOtherManifests>>20)
		}
		a.OtherManifests[path.Base(pod.Path)] = data
		for _, mounted := range pod.MountedPaths {
			// A restore makes the node's certificates and kubeconfigs again. Sockets and the kernel's files are the host's own.
			remade := strings.HasPrefix(mounted+"/", a.Config.Cluster.CertificatesDir+"/") || slices.Contains(kubeconfig.Paths(), mounted) || runtimePath.MatchString(mounted)
			if !remade && h.Exists(mounted) && !slices.ContainsFunc(a.Files, func(file host.File) bool { return file.Path == mounted }) {
				event.Warn(ctx, "%s is not saved, and the static pod %s will need it on a fresh host", mounted, pod.Pod)
			}
		}
	}
	return nil
}

var runtimePath = regexp.MustCompile(`^/(dev|proc|sys|run|var/run|var/log|lib/modules)(/|$)`)

// checkLeftOut reports what a restore would lack. A backup without its encryption keys is useless.
func checkLeftOut(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, pods []*corev1.Pod) error {
	const fix = "put that in the configuration or a patch, with `kubeinit apply`"
	for _, pod := range pods {
		running, _ := podmanifest.Read(h, pod.Name)
		if file := podmanifest.Flag(running, kubeinit.EncryptionFlag); file != "" && !slices.Contains(podmanifest.NamedFiles(pod), v1beta4.Arg{Name: kubeinit.EncryptionFlag, Value: podmanifest.HostPath(running, file)}) {
			return fmt.Errorf("the API server's --%s is not in the stored configuration, so a restore could read no Secret; %s", kubeinit.EncryptionFlag, fix)
		}
		for _, arg := range podmanifest.Args(running) {
			// Another release has other defaults, and a restore starts a new etcd cluster anyway.
			if podmanifest.Image(running) == podmanifest.Image(pod) && !strings.HasPrefix(arg.Name, "initial-cluster") && !slices.Contains(podmanifest.Args(pod), arg) {
				event.Warn(ctx, "%s's --%s is not as the stored configuration has it, and a restore would lose it; %s", pod.Name, arg.Name, fix)
			}
		}
		for _, file := range podmanifest.NamedFiles(pod) {
			switch {
			case h.Exists(file.Value) || file.Value == controlplane.SignerPath(cfg):
			case file.Name == kubeinit.EncryptionFlag:
				return fmt.Errorf("%s is missing, so a restore could read no Secret; get it back before the API server restarts", file.Value)
			default:
				event.Warn(ctx, "%s, which %s's --%s names, is missing", file.Value, pod.Name, file.Name)
			}
		}
	}
	for _, arg := range cfg.Node.KubeletExtraArgs {
		if mode, err := h.Files.Mode(arg.Value); path.IsAbs(arg.Value) && err == nil && mode.IsRegular() {
			event.Warn(ctx, "%s is not saved, and the kubelet's --%s will need it on a fresh host", arg.Value, arg.Name)
		}
	}
	return nil
}

var absolutePath = regexp.MustCompile(`(?m)[\s"'](/[^\s"',}\]]+)`)

// pathsToSave returns the files that a new host could not generate: the shared keys, the files
// that flags name, and the files that those name in turn, such as a webhook's certificates.
func pathsToSave(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, pods []*corev1.Pod) (paths []string) {
	own := []string{kubeinit.ControllerManagerKubeconfig, kubeinit.SchedulerKubeconfig, controlplane.SignerPath(cfg)}
	for _, cert := range certs.Table() {
		if cert.Issuer != "" && cert.Needed(cfg) {
			own = append(own, cfg.CertPath(cert.File+".crt"), cfg.CertPath(cert.File+".key"))
		}
	}
	add := func(file string) bool {
		mode, err := h.Files.Mode(file)
		if err != nil || !mode.IsRegular() || slices.Contains(own, file) || slices.Contains(paths, file) {
			return false
		}
		paths = append(paths, file)
		return true
	}
	for _, shared := range certs.Shared(cfg) {
		add(shared.Path)
	}
	for _, authority := range rotation.Authorities() {
		add(rotation.NextKeyPath(cfg, authority))
	}
	var follow func(pod *corev1.Pod, file string)
	follow = func(pod *corev1.Pod, file string) {
		if file == "" || !add(file) {
			return
		}
		data, _ := h.Read(file)
		for _, match := range absolutePath.FindAllSubmatch(data, -1) {
			follow(pod, podmanifest.HostPath(pod, string(match[1])))
		}
	}
	for _, pod := range pods {
		for _, file := range podmanifest.NamedFiles(pod) {
			follow(pod, file.Value)
		}
		for _, file := range cfg.SettingsFiles(pod.Name) {
			follow(pod, file)
		}
	}
	return paths
}

const namePrefix = "kubeinit-backup-"

// NameIn returns a path in a directory for a backup made now.
func NameIn(h *host.Host, dir, node string, encrypted bool) string {
	name := namePrefix + node + "-" + h.Timestamp() + ".tar.gz"
	if encrypted {
		name += ".age"
	}
	return filepath.Join(dir, name)
}

// Prune deletes the older backups of one node in a directory, and the files that killed runs left. It recognizes them by
// the names that NameIn gives. A backup that is dated in the future is neither counted nor deleted, since its age is unknown.
func Prune(ctx context.Context, h *host.Host, dir, node string, keep int) error {
	names, err := h.List(dir)
	if err != nil {
		return err
	}
	ours := regexp.MustCompile(`^(\.?)` + regexp.QuoteMeta(namePrefix+node) + `-(\d{8}T\d{6}Z)\.tar\.gz(?:\.age)?(\.kubeinit)?$`)
	now, newest := h.Timestamp(), ""
	for _, name := range slices.Backward(names) {
		match := ours.FindStringSubmatch(name)
		if match == nil {
			continue
		}
		switch made, whole := match[2], match[1] == "" && match[3] == ""; {
		case whole && made > now:
			event.Warn(ctx, "%s is dated in the future, so it is kept and not counted; check the clock, or remove it", filepath.Join(dir, name))
		case whole && (keep > 0 || made == newest):
			// Of two backups from the same second, either may be the one that was just made.
			keep, newest = keep-1, cmp.Or(newest, made)
		default:
			if err := h.Remove(ctx, filepath.Join(dir, name)); err != nil {
				return err
			}
		}
	}
	return nil
}
