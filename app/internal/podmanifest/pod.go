// Package podmanifest builds, reads and writes the manifests of the control plane's static pods.
package podmanifest

import (
	"maps"
	"slices"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/release"
)

const (
	probePortName        = "probe-port"
	nodeCriticalPriority = 2000001000
)

// Spec is what differs between the static pods.
type Spec struct {
	Name, Image string
	Flags       []string
	Env         []corev1.EnvVar
	// A later mount replaces an earlier one of the same name.
	Mounts      []v1beta4.HostPathMount
	CPU, Memory string
	Annotations map[string]string
	Health      Health
}

// Health says where the kubelet probes a component. An empty Ready path means no readiness probe.
type Health struct {
	Scheme               corev1.URIScheme
	Host                 string
	Port                 int32
	Startup, Live, Ready string
}

// Pod returns the static pod. The kubelet allows it startup to come up.
func (s Spec) Pod(k release.Kubernetes, startup time.Duration) *corev1.Pod {
	container := corev1.Container{
		Name: s.Name, Image: s.Image, ImagePullPolicy: corev1.PullIfNotPresent,
		Command:   append([]string{s.Name}, s.Flags...),
		Env:       s.Env,
		Resources: corev1.ResourceRequirements{Requests: corev1.ResourceList{corev1.ResourceCPU: resource.MustParse(s.CPU)}},
	}
	if s.Memory != "" {
		container.Resources.Requests[corev1.ResourceMemory] = resource.MustParse(s.Memory)
	}
	s.Health.addProbes(&container, k, startup)
	pod := &corev1.Pod{
		ObjectMeta: kube.System(s.Name),
		Spec: corev1.PodSpec{
			HostNetwork:       true,
			Priority:          new(int32(nodeCriticalPriority)),
			PriorityClassName: "system-node-critical",
			SecurityContext:   &corev1.PodSecurityContext{SeccompProfile: &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault}},
		},
	}
	pod.Labels, pod.Annotations = map[string]string{"component": s.Name, "tier": "control-plane"}, s.Annotations
	mounts := map[string]v1beta4.HostPathMount{}
	for _, mount := range s.Mounts {
		mounts[mount.Name] = mount
	}
	for _, name := range slices.Sorted(maps.Keys(mounts)) {
		mount := mounts[name]
		source := corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: mount.HostPath, Type: &mount.PathType}}
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: name, VolumeSource: source})
		container.VolumeMounts = append(container.VolumeMounts, corev1.VolumeMount{Name: name, MountPath: mount.MountPath, ReadOnly: mount.ReadOnly})
	}
	// JSON patches find mounts by their place, and kubeadm has etcd's in the other order.
	if s.Name == kubeinit.Etcd {
		slices.Reverse(container.VolumeMounts)
	}
	pod.Spec.Containers = []corev1.Container{container}
	return pod
}

func (h Health) addProbes(container *corev1.Container, k release.Kubernetes, startup time.Duration) {
	port := intstr.FromInt32(h.Port)
	if k.NamesProbePorts() {
		port = intstr.FromString(probePortName)
		container.Ports = []corev1.ContainerPort{{Name: probePortName, ContainerPort: h.Port, Protocol: corev1.ProtocolTCP}}
	}
	probe := func(path string, delay, period, failures int32) *corev1.Probe {
		return &corev1.Probe{
			ProbeHandler:        corev1.ProbeHandler{HTTPGet: &corev1.HTTPGetAction{Scheme: h.Scheme, Host: h.Host, Port: port, Path: path}},
			InitialDelaySeconds: delay, PeriodSeconds: period, FailureThreshold: failures, TimeoutSeconds: 15,
		}
	}
	container.StartupProbe = probe(h.Startup, 10, 10, max(int32((startup+10*time.Second-1)/(10*time.Second)), 1))
	container.LivenessProbe = probe(h.Live, 10, 10, 8)
	if h.Ready != "" {
		container.ReadinessProbe = probe(h.Ready, 0, 1, 3)
	}
}

// Mount returns a mount that has the same path on the host and in the pod.
func Mount(name, path string, pathType corev1.HostPathType, readOnly bool) v1beta4.HostPathMount {
	return v1beta4.HostPathMount{Name: name, HostPath: path, MountPath: path, PathType: pathType, ReadOnly: readOnly}
}

// Flag returns the value of a flag of a pod's first container, or "". pod may be nil.
func Flag(pod *corev1.Pod, name string) string {
	value, _ := kubeinit.ArgValue(Args(pod), name)
	return value
}

// Args returns the flags of a pod's first container. pod may be nil.
func Args(pod *corev1.Pod) []v1beta4.Arg {
	if pod == nil || len(pod.Spec.Containers) == 0 {
		return nil
	}
	return kubeinit.ParseFlags(slices.Concat(pod.Spec.Containers[0].Command, pod.Spec.Containers[0].Args))
}

// Port returns the number in a flag, or fallback.
func Port(args []v1beta4.Arg, name string, fallback int32) int32 {
	value, _ := kubeinit.ArgValue(args, name)
	if port, err := strconv.ParseUint(value, 10, 16); err == nil {
		return int32(port)
	}
	return fallback
}
