package podmanifest

import (
	"cmp"
	"errors"
	"io/fs"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// SavedDir is where a restore puts a backup's other static pods. They are not started, since they
// may name another host's interface, or take an address that is in use.
const SavedDir = kubeinit.KubernetesDir + "/kubeinit-saved-manifests"

// OtherFile is a file that the kubelet reads from the manifests directory, and that is not a component's own manifest.
type OtherFile struct {
	Path string
	// Pod is NAMESPACE/NAME, or "" if the file holds no pod.
	Pod string
	// MountedPaths are those of its hostPath volumes.
	MountedPaths []string
}

// Defines reports whether the file holds a component's static pod.
func (f OtherFile) Defines(component string) bool {
	return f.Pod == metav1.NamespaceSystem+"/"+component
}

// OtherFiles lists the other files in the manifests directory.
// The kubelet reads every regular file whose name does not start with a dot, whatever its extension.
func OtherFiles(h *host.Host) ([]OtherFile, error) {
	names, err := h.List(kubeinit.ManifestsDir)
	if err != nil {
		return nil, err
	}
	var files []OtherFile
	for _, name := range names {
		file := OtherFile{Path: path.Join(kubeinit.ManifestsDir, name)}
		isOwn := slices.ContainsFunc(kubeinit.StaticPods(), func(component string) bool { return file.Path == kubeinit.ManifestPath(component) })
		mode, err := h.Files.Mode(file.Path)
		if isOwn || strings.HasPrefix(name, ".") || errors.Is(err, fs.ErrNotExist) || err == nil && !mode.IsRegular() {
			continue
		}
		data, err := h.Read(file.Path)
		if err != nil {
			return nil, err
		}
		if pod := (corev1.Pod{}); yaml.Unmarshal(data, &pod) == nil && pod.Kind == "Pod" {
			file.Pod = cmp.Or(pod.Namespace, metav1.NamespaceDefault) + "/" + pod.Name
			for _, volume := range pod.Spec.Volumes {
				if volume.HostPath != nil {
					file.MountedPaths = append(file.MountedPaths, path.Clean(volume.HostPath.Path))
				}
			}
		}
		files = append(files, file)
	}
	return files, nil
}

// OtherPods is OtherFiles for the operator's own static pods, such as kube-vip. It leaves out what it cannot read.
func OtherPods(h *host.Host) []OtherFile {
	files, _ := OtherFiles(h)
	return slices.DeleteFunc(files, func(f OtherFile) bool { return f.Pod == "" || slices.ContainsFunc(kubeinit.StaticPods(), f.Defines) })
}

// OthersMount reports whether one of OtherPods mounts one of the files directly, rather than through its directory.
func OthersMount(h *host.Host, files ...string) bool {
	return slices.ContainsFunc(OtherPods(h), func(pod OtherFile) bool {
		return slices.ContainsFunc(pod.MountedPaths, func(mounted string) bool { return slices.Contains(files, mounted) })
	})
}
