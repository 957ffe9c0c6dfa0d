// Package flagfiles manages the files that the Settings list.
// It stores them in a Secret, writes them on each control plane, and adds the components' flags and mounts for them.
package flagfiles

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

const (
	secretName = "kubeinit-files"
	// formatAnnotation holds the version of the Secret's layout, which is one key COMPONENT.NAME for each file.
	formatAnnotation, formatVersion = "kubeinit/format", "1"
	// maxTotal leaves room in a Secret, which holds 1 MiB.
	maxTotal = 900 << 10
	// volumePrefix is followed by a number that grows with each change of content. The manifest then changes too, so the change can be rolled back.
	volumePrefix = "kubeinit-files-"
)

// Content holds the text of each file.
type Content map[string][]byte

func keyOf(file configv1.File) string { return file.Component + "." + file.Name }

// Of returns the text of one file.
func (c Content) Of(file configv1.File) []byte { return c[keyOf(file)] }

// Read returns the content that a checked configuration file gives or names.
func Read(h *host.Host, from *config.File) (Content, error) {
	content, total := Content{}, 0
	for i, file := range from.Settings.Files {
		data, err := []byte(file.Content), error(nil)
		if file.Source != "" {
			data, err = readSource(h, from.Resolve(file.Source))
		}
		if total += len(data); err == nil && total > maxTotal {
			err = fmt.Errorf("the files are larger than the limit of %d KiB for all", maxTotal>>10)
		}
		if err != nil {
			from.Refuse(configv1.KindSettings, fmt.Sprintf("files[%d]", i), err)
		}
		content[keyOf(file)] = data
	}
	_, err := from.Check(false)
	return content, err
}

func readSource(h *host.Host, path string) ([]byte, error) {
	file, err := h.Files.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	return io.ReadAll(io.LimitReader(file, maxTotal+1))
}

// Fetch returns the content that the cluster holds.
func Fetch(ctx context.Context, cluster *kube.Cluster) (Content, error) {
	secret := &corev1.Secret{ObjectMeta: kube.System(secretName)}
	found, err := cluster.Get(ctx, secret)
	if found && secret.Annotations[formatAnnotation] != formatVersion {
		return nil, fmt.Errorf("the Secret kube-system/%s is damaged, or a later release wrote it", secretName)
	}
	return secret.Data, err
}

// Store saves the content in the cluster's Secret, or deletes the Secret if the content is empty.
func (c Content) Store(ctx context.Context, cluster *kube.Cluster) error {
	secret := &corev1.Secret{ObjectMeta: kube.System(secretName)}
	if len(c) == 0 {
		_, err := cluster.Delete(ctx, secret)
		return err
	}
	fill := func() error {
		metav1.SetMetaDataAnnotation(&secret.ObjectMeta, formatAnnotation, formatVersion)
		secret.Data = c
		return nil
	}
	err := cluster.Edit(ctx, secret, fill)
	if apierrors.IsNotFound(err) || errors.Is(err, event.ErrUnknown) {
		_ = fill()
		return cluster.Ensure(ctx, secret)
	}
	return err
}

// Differs reports whether a component's files are not the same in two contents.
func (c Content) Differs(other Content, component string) bool {
	for _, key := range slices.Concat(slices.Collect(maps.Keys(c)), slices.Collect(maps.Keys(other))) {
		if strings.HasPrefix(key, component+".") && !bytes.Equal(c[key], other[key]) {
			return true
		}
	}
	return false
}

// Write writes a component's files to the host. An existing file that c has no content for is left unchanged.
func (c Content) Write(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, component string) error {
	for _, file := range cfg.Settings.Files {
		target := kubeinit.SettingsFilePath(file)
		data, known := c[keyOf(file)]
		switch {
		case file.Component != component || !known && h.Exists(target):
			continue
		case !known:
			return fmt.Errorf("the Secret kube-system/%s lacks %s; store it again with `kubeinit apply --config FILE` on a control plane", secretName, keyOf(file))
		}
		if err := h.EnsureDir(kubeinit.FilesDir, 0o700); err != nil {
			return err
		}
		if err := h.EnsureFile(ctx, host.File{Path: target, Data: data, Mode: 0o600, Secret: true, Reason: "its content differs, and is not shown"}); err != nil {
			return err
		}
	}
	return nil
}

// OnHost returns the paths of the files that a host has for a component.
func OnHost(h *host.Host, component string) (paths []string) {
	dir := path.Join(kubeinit.FilesDir, component)
	names, _ := h.List(dir) // Reading the files reports a failing disk.
	for _, name := range names {
		paths = append(paths, path.Join(dir, name))
	}
	return paths
}

// Prune deletes the files that the Settings no longer list.
func Prune(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) error {
	for _, component := range kubeinit.StaticPods() {
		listed := cfg.SettingsFiles(component)
		// A volume without files means that the stored Settings have been lost.
		if component == kubeinit.Etcd || len(listed) == 0 && Revision(&cfg.Cluster, component) > 0 {
			continue
		}
		for _, file := range OnHost(h, component) {
			if slices.Contains(listed, file) {
				continue
			}
			if err := h.Remove(ctx, file); err != nil {
				return err
			}
		}
	}
	return nil
}

// Revision returns the number in the name of a component's volume, or 0.
func Revision(cluster *v1beta4.ClusterConfiguration, component string) int {
	for _, volume := range kubeinit.ComponentOf(cluster, component).ExtraVolumes {
		if number, ours := strings.CutPrefix(volume.Name, volumePrefix); ours {
			revision, _ := strconv.Atoi(number)
			return revision
		}
	}
	return 0
}

// RevisionOnHost is like Revision, but reads the host's manifest. It adds one if there is no such volume, or if the host's files differ from c.
func (c Content) RevisionOnHost(h *host.Host, component string) (revision int) {
	if pod, _ := podmanifest.Read(h, component); pod != nil {
		for _, volume := range pod.Spec.Volumes {
			if number, ours := strings.CutPrefix(volume.Name, volumePrefix); ours {
				revision, _ = strconv.Atoi(number)
			}
		}
	}
	present := Content{}
	for _, file := range OnHost(h, component) {
		present[component+"."+path.Base(file)], _ = h.Read(file)
	}
	if revision == 0 || c.Differs(present, component) {
		revision++
	}
	return revision
}

// Mount puts the flags and volumes of the Settings' files in the ClusterConfiguration, replacing those of any former files.
// They go there, and not directly into each manifest, so that kubeadm keeps them too.
func Mount(cfg *kubeinit.ClusterRuntimeConfig, revision func(component string) int) {
	for _, name := range []string{kubeinit.APIServer, kubeinit.ControllerManager, kubeinit.Scheduler} {
		component, dir := kubeinit.ComponentOf(&cfg.Cluster, name), path.Join(kubeinit.FilesDir, name)
		var flags []v1beta4.Arg
		var unflagged []string
		for _, file := range cfg.Settings.Files {
			if file.Component == name && file.Flag != "" {
				flags = append(flags, v1beta4.Arg{Name: file.Flag, Value: kubeinit.SettingsFilePath(file)})
			} else {
				unflagged = append(unflagged, kubeinit.SettingsFilePath(file))
			}
		}
		args := slices.DeleteFunc(slices.Clone(component.ExtraArgs), func(arg v1beta4.Arg) bool {
			return path.Dir(arg.Value) == dir && !slices.Contains(unflagged, arg.Value) && !slices.Contains(flags, arg)
		})
		component.ExtraArgs = append(args, slices.DeleteFunc(flags, func(arg v1beta4.Arg) bool { return slices.Contains(args, arg) })...)
		component.ExtraVolumes = slices.DeleteFunc(slices.Clone(component.ExtraVolumes), func(v v1beta4.HostPathMount) bool { return strings.HasPrefix(v.Name, volumePrefix) })
		if len(cfg.SettingsFiles(name)) > 0 {
			component.ExtraVolumes = append(component.ExtraVolumes, podmanifest.Mount(volumePrefix+strconv.Itoa(revision(name)), dir, corev1.HostPathDirectoryOrCreate, true))
		}
	}
}
