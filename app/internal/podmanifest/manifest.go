package podmanifest

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"regexp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// HashAnnotation tells the pod of the present manifest from those of earlier ones: the kubelet
// copies annotations to the sandbox.
const HashAnnotation = "kubeinit/manifest-hash"

// RewrittenAnnotation is the time of the last Rewrite. Meaning ignores it.
const RewrittenAnnotation = "kubeinit/rewritten-at"

// Read returns a component's manifest, or nil if there is none.
func Read(h *host.Host, component string) (*corev1.Pod, error) {
	path := kubeinit.ManifestPath(component)
	data, err := h.Read(path)
	if err != nil || data == nil {
		return nil, err
	}
	pod := &corev1.Pod{}
	if err := yaml.Unmarshal(data, pod); err != nil {
		return nil, fmt.Errorf("%s is not a pod: %w", path, err)
	}
	return pod, nil
}

// IsDiskFailure reports whether an error from [Read] came from the disk, in which case the manifest itself may be intact.
func IsDiskFailure(err error) bool {
	return errors.As(err, new(*fs.PathError)) && !errors.Is(err, fs.ErrPermission)
}

// Write makes pod the manifest of a component, unless the present one means the same.
func Write(ctx context.Context, h *host.Host, component string, pod *corev1.Pod) error {
	pod = pod.DeepCopy()
	metav1.SetMetaDataAnnotation(&pod.ObjectMeta, HashAnnotation, Hash(pod))
	data, err := kube.YAML(pod)
	if err != nil {
		return err
	}
	if err := h.EnsureDir(kubeinit.ManifestsDir, 0o700); err != nil {
		return err
	}
	return h.EnsureFile(ctx, host.File{Path: kubeinit.ManifestPath(component), Data: data, Mode: 0o600, Meaning: func(data []byte) string {
		var pod corev1.Pod
		if yaml.Unmarshal(data, &pod) != nil {
			return string(data)
		}
		return Meaning(&pod)
	}})
}

// Edit changes the text of a manifest, if there is one. Manual edits are kept, and IsUnedited still reports them.
func Edit(ctx context.Context, h *host.Host, component string, change func(text string) string) error {
	path := kubeinit.ManifestPath(component)
	before, err := Read(h, component)
	if before == nil {
		return err
	}
	data, err := h.Files.ReadFile(path)
	if err != nil {
		return err
	}
	text, after := change(string(data)), &corev1.Pod{}
	if err := yaml.Unmarshal([]byte(text), after); err != nil {
		return fmt.Errorf("%s would no longer be a pod: %w", path, err)
	}
	if IsUnedited(before) {
		return Write(ctx, h, component, after)
	}
	return h.EnsureFile(ctx, host.File{Path: path, Data: []byte(text), Mode: 0o600})
}

// IsUnedited reports whether a manifest is as Write made it. pod may be nil.
func IsUnedited(pod *corev1.Pod) bool {
	return pod != nil && pod.Annotations[HashAnnotation] == Hash(pod)
}

// Rewrite writes a manifest again with only a new RewrittenAnnotation, so that the kubelet treats it as a new pod.
func Rewrite(h *host.Host, component string, pod *corev1.Pod) error {
	pod = pod.DeepCopy()
	metav1.SetMetaDataAnnotation(&pod.ObjectMeta, RewrittenAnnotation, h.Machine.Now().UTC().Format(time.RFC3339Nano))
	data, err := kube.YAML(pod)
	if err != nil {
		return err
	}
	mode, err := h.Files.Mode(kubeinit.ManifestPath(component))
	if err != nil {
		return err
	}
	return h.Files.WriteFile(kubeinit.ManifestPath(component), data, mode.Perm())
}

var rewrittenLine = regexp.MustCompile(`(?m)^ +` + RewrittenAnnotation + `: .*\n`)

// SameButForRewrite reports whether two texts differ at most by a Rewrite.
func SameButForRewrite(a, b string) bool {
	return rewrittenLine.ReplaceAllString(a, "") == rewrittenLine.ReplaceAllString(b, "")
}

// Hash is the value of HashAnnotation in a manifest that has not been edited since Write.
func Hash(pod *corev1.Pod) string {
	sum := sha256.Sum256([]byte(Meaning(pod)))
	return hex.EncodeToString(sum[:8])
}

// Image returns the image of a pod's first container, or "". pod may be nil.
func Image(pod *corev1.Pod) string {
	if pod == nil || len(pod.Spec.Containers) == 0 {
		return ""
	}
	return pod.Spec.Containers[0].Image
}

// Meaning returns a pod as normalized YAML.
// It is the same for pods that differ only in the order of their mounts, or of variables and flags with different names.
func Meaning(pod *corev1.Pod) string {
	pod = pod.DeepCopy()
	delete(pod.Annotations, HashAnnotation)
	delete(pod.Annotations, RewrittenAnnotation)
	slices.SortFunc(pod.Spec.Volumes, func(a, b corev1.Volume) int { return strings.Compare(a.Name, b.Name) })
	for _, container := range pod.Spec.Containers {
		slices.SortStableFunc(container.VolumeMounts, func(a, b corev1.VolumeMount) int { return strings.Compare(a.Name, b.Name) })
		slices.SortStableFunc(container.Env, func(a, b corev1.EnvVar) int { return strings.Compare(a.Name, b.Name) })
		if len(container.Command) > 0 && len(kubeinit.ParseFlags(container.Command)) == len(container.Command)-1 {
			slices.SortStableFunc(container.Command[1:], func(a, b string) int {
				a, _, _ = strings.Cut(a, "=")
				b, _, _ = strings.Cut(b, "=")
				return strings.Compare(a, b)
			})
		}
	}
	data, _ := kube.YAML(pod)
	return string(data)
}

// EtcdDataDir returns the host directory in which an etcd manifest keeps its data, or "". pod may be nil.
func EtcdDataDir(pod *corev1.Pod) string {
	if pod == nil {
		return ""
	}
	for _, volume := range pod.Spec.Volumes {
		if volume.Name == "etcd-data" && volume.HostPath != nil {
			return volume.HostPath.Path
		}
	}
	return ""
}

// Sandboxes returns those of pods that belong to a component's static pod.
func Sandboxes(pods []host.Pod, component string) []host.Pod {
	return slices.DeleteFunc(slices.Clone(pods), func(pod host.Pod) bool {
		return pod.Namespace != metav1.NamespaceSystem || !strings.HasPrefix(pod.Name, component+"-") ||
			pod.Annotations["kubernetes.io/config.source"] != "file" || pod.Labels["component"] != component
	})
}
