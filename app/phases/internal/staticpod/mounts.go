package staticpod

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
		return !readsFile.MatchString(arg.Name) || arg.Name == "log-file" || !path.IsAbs(arg.Value) ||
			slices.ContainsFunc(pod.Spec.Containers[0].VolumeMounts, func(mount corev1.VolumeMount) bool {
				return strings.HasPrefix(path.Clean(arg.Value)+"/", strings.TrimSuffix(path.Clean(mount.MountPath), "/")+"/")
			})
	})
}

// MountAdvice says how to mount the file that a flag names.
func MountAdvice(component string, file v1beta4.Arg) string {
	problem := fmt.Sprintf("--%s names %s, which is not mounted in the %s pod.", file.Name, file.Value, component)
	section, hasVolumes := map[string]string{
		kubeinit.APIServer: "apiServer", kubeinit.ControllerManager: "controllerManager", kubeinit.Scheduler: "scheduler",
	}[component]
	if !hasVolumes {
		return problem + " Move it into the etcd folder of the certificates, or mount it with a patch."
	}
	return fmt.Sprintf(`%s Add to the ClusterConfiguration:
  %s:
    extraVolumes:
    - name: %s
      hostPath: %[4]q
      mountPath: %[4]q
      readOnly: true
      pathType: File`, problem, section, file.Name, file.Value)
}
