package podmanifest

import (
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
)

// readsFile matches the flags whose value is a file that the component reads as it starts.
var readsFile = regexp.MustCompile(`(^|-)((ca|cert|key)?file|config|kubeconfig|certificate|certificate-authority|client-key)$`)

// UnmountedFiles returns the flags of a pod that name a file outside all of its mounts.
func UnmountedFiles(pod *corev1.Pod) []v1beta4.Arg {
	return slices.DeleteFunc(Args(pod), func(arg v1beta4.Arg) bool {
		return !readsFile.MatchString(arg.Name) || arg.Name == "log-file" || !path.IsAbs(arg.Value) || IsMounted(pod, arg.Value)
	})
}

// sniFlag has the form CERT,KEY[:NAMES].
const sniFlag = "tls-sni-cert-key"

// reread holds the flags whose files a component reads again by itself: the API server watches
// these, and etcd loads its own certificates for each connection.
var reread = map[string][]string{
	kubeinit.APIServer: {sniFlag, "tls-cert-file", "tls-private-key-file", "client-ca-file", "requestheader-client-ca-file", "authentication-config", "authorization-config"},
	kubeinit.Etcd:      {"cert-file", "key-file", "peer-cert-file", "peer-key-file"},
}

// NamedFiles returns the flags of a pod that name a file of the host to read, each with that file's path on the host.
func NamedFiles(pod *corev1.Pod) (files []v1beta4.Arg) {
	for _, arg := range Args(pod) {
		named := []string{arg.Value}
		if pair, _, _ := strings.Cut(arg.Value, ":"); arg.Name == sniFlag {
			named = strings.Split(pair, ",")
		} else if !readsFile.MatchString(arg.Name) || arg.Name == "log-file" {
			continue
		}
		for _, file := range named {
			if onHost := HostPath(pod, file); path.IsAbs(file) && onHost != "" {
				files = append(files, v1beta4.Arg{Name: arg.Name, Value: onHost})
			}
		}
	}
	return files
}

// HeldFiles returns the files of the host that a pod reads only as it starts.
func HeldFiles(pod *corev1.Pod) (paths []string) {
	for _, file := range NamedFiles(pod) {
		// kubeinit's own key file always counts, since only a restart shows when an API server has loaded a change to it.
		ours := path.Base(file.Value) == path.Base(new(kubeinit.ClusterRuntimeConfig).EncryptionKeyPath())
		reloaded := file.Name == kubeinit.EncryptionFlag && Flag(pod, file.Name+"-automatic-reload") == "true" && !ours
		if !reloaded && !slices.Contains(reread[pod.Name], file.Name) {
			paths = append(paths, file.Value)
		}
	}
	return paths
}

// mountOf returns the innermost mount that holds a file, and the file's path below it.
func mountOf(pod *corev1.Pod, file string) (found *corev1.VolumeMount, below string) {
	for _, mount := range pod.Spec.Containers[0].VolumeMounts {
		rest, holds := strings.CutPrefix(path.Clean(file)+"/", strings.TrimSuffix(path.Clean(mount.MountPath), "/")+"/")
		if holds && (found == nil || len(rest) < len(below)) {
			found, below = &mount, rest
		}
	}
	return found, below
}

// IsMounted reports whether a path in a pod is in one of its mounts.
func IsMounted(pod *corev1.Pod, file string) bool {
	mount, _ := mountOf(pod, file)
	return mount != nil
}

// HostPath returns where a path in a pod is on the host, or "" if it comes from no hostPath volume.
func HostPath(pod *corev1.Pod, file string) string {
	mount, below := mountOf(pod, file)
	for _, volume := range pod.Spec.Volumes {
		if mount != nil && volume.Name == mount.Name && volume.HostPath != nil {
			return path.Join(volume.HostPath.Path, mount.SubPath, below)
		}
	}
	return ""
}

// MountAdvice says how to mount the file that a flag names.
func MountAdvice(component string, file v1beta4.Arg) string {
	return fmt.Sprintf("--%s names %s, which is not mounted in the %s pod. %s", file.Name, file.Value, component, VolumeAdvice(component, file.Name, file.Value))
}

// VolumeAdvice says how to mount a file, in a volume of this name.
func VolumeAdvice(component, name, file string) string {
	section, hasVolumes := map[string]string{
		kubeinit.APIServer: "apiServer", kubeinit.ControllerManager: "controllerManager", kubeinit.Scheduler: "scheduler",
	}[component]
	if !hasVolumes {
		return "Move it into the etcd subdirectory of the certificates directory, or mount it with a patch."
	}
	return fmt.Sprintf(`Add to the ClusterConfiguration:
  %s:
    extraVolumes:
    - name: %s
      hostPath: %[3]q
      mountPath: %[3]q
      readOnly: true
      pathType: File`, section, name, file)
}
