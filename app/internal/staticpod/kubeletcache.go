package staticpod

import (
	"context"
	"crypto/rand"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/phases/addons"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// A kubelet mounts a ConfigMap from a cache that a watch keeps up to date. When its API server restarts, the watch ends
// and backs off twice, for up to a minute each time. A kube-proxy that started meanwhile would keep the old settings.
// So each node is given a pod that mounts a new key of the same ConfigMap, and that cannot start until the cache has it.

const (
	// cacheLag covers both back-offs.
	cacheLag = 2 * time.Minute
	// cacheCheck is the label of those pods, and the start of their names and of the key.
	cacheCheck = "kubeinit-cache-check"
)

// awaitKubeletCaches returns once the kubelets would mount kube-proxy's present settings, which is at the latest cacheLag after the API server's start.
func (r Replacer) awaitKubeletCaches(ctx context.Context) error {
	server, err := r.watch().Running(ctx, kubeinit.APIServer)
	if err != nil {
		return err
	}
	quiet := event.Quiet(ctx)
	// An interrupted run may have left check pods behind.
	if err := r.removeCacheChecks(quiet); err != nil || server == nil || time.Since(server.Created).Abs() > cacheLag {
		return err
	}
	proxies, err := r.systemPods(ctx, "k8s-app="+addons.KubeProxy)
	if proxies = slices.DeleteFunc(proxies, func(pod corev1.Pod) bool { return pod.Spec.NodeName == "" }); len(proxies) == 0 {
		return err
	}
	nodes, err := kube.List[corev1.Node](ctx, r.Cluster, "", metav1.ListOptions{})
	if err != nil || !slices.ContainsFunc(nodes, func(n corev1.Node) bool { return n.CreationTimestamp.Time.Before(server.Created) }) {
		return err
	}
	// If a policy refuses the check pods, the only option is to wait out cacheLag.
	refused := r.createCacheChecks(quiet, proxies)
	err = r.Host.Wait(ctx, "the kubelets to see kube-proxy's settings", 2*cacheLag, func(ctx context.Context) error {
		if time.Since(server.Created).Abs() > cacheLag {
			return nil
		}
		if refused != nil {
			return fmt.Errorf("that takes up to two minutes from the API server's restart, and cannot be checked: %w", refused)
		}
		checks, err := r.systemPods(ctx, cacheCheck)
		if i := slices.IndexFunc(checks, func(pod corev1.Pod) bool { return !hasStarted(pod) }); i >= 0 {
			return fmt.Errorf("the kubelet on %s has not read them since the API server's restart", checks[i].Spec.NodeName)
		}
		return err
	})
	// This failure says nothing about the settings, and so must not roll them back.
	if err := r.removeCacheChecks(context.WithoutCancel(quiet)); err != nil {
		event.Warn(ctx, "%v; `kubectl -n kube-system delete pods -l %s` removes what is left", err, cacheCheck)
	}
	return err
}

func (r Replacer) systemPods(ctx context.Context, selector string) ([]corev1.Pod, error) {
	return kube.List[corev1.Pod](ctx, r.Cluster, metav1.NamespaceSystem, metav1.ListOptions{LabelSelector: selector})
}

// hasStarted reports whether a container of the pod has started. It is false for a pod that its kubelet rejected, which fails without a container.
func hasStarted(pod corev1.Pod) bool {
	return slices.ContainsFunc(pod.Status.ContainerStatuses, func(c corev1.ContainerStatus) bool { return c.State.Running != nil || c.State.Terminated != nil })
}

// createCacheChecks puts a pod beside each kube-proxy, with the same image. The key is binary data, which is no part of the settings.
func (r Replacer) createCacheChecks(ctx context.Context, proxies []corev1.Pod) error {
	key, settings := cacheCheck+"-"+rand.Text(), &corev1.ConfigMap{ObjectMeta: kube.System(addons.KubeProxy)}
	err := r.Cluster.Edit(ctx, settings, func() error {
		if settings.BinaryData == nil {
			settings.BinaryData = map[string][]byte{}
		}
		settings.BinaryData[key] = []byte("\n")
		return nil
	})
	if err != nil {
		return err
	}
	for _, proxy := range proxies {
		check := &corev1.Pod{ObjectMeta: kube.System(cacheCheck + "-" + string(proxy.UID)), Spec: corev1.PodSpec{
			NodeName: proxy.Spec.NodeName, HostNetwork: true, RestartPolicy: corev1.RestartPolicyNever, AutomountServiceAccountToken: new(false),
			Tolerations: proxy.Spec.Tolerations, ImagePullSecrets: proxy.Spec.ImagePullSecrets,
			Containers: []corev1.Container{{
				Name: "check", Image: proxy.Spec.Containers[0].Image, ImagePullPolicy: corev1.PullIfNotPresent, Command: []string{"/usr/local/bin/kube-proxy", "--version"},
				VolumeMounts: []corev1.VolumeMount{{Name: "key", MountPath: "/check"}},
			}},
			Volumes: []corev1.Volume{{Name: "key", VolumeSource: corev1.VolumeSource{ConfigMap: &corev1.ConfigMapVolumeSource{
				LocalObjectReference: corev1.LocalObjectReference{Name: addons.KubeProxy}, Items: []corev1.KeyToPath{{Key: key, Path: "key"}},
			}}}},
		}}
		check.Labels = map[string]string{cacheCheck: ""}
		if err := r.Cluster.Create(ctx, check); err != nil {
			return err
		}
	}
	return nil
}

func (r Replacer) removeCacheChecks(ctx context.Context) error {
	checks, err := r.systemPods(ctx, cacheCheck)
	if err != nil {
		return err
	}
	for i := range checks {
		if _, err := r.Cluster.DeleteNow(ctx, &checks[i]); err != nil {
			return err
		}
	}
	settings := &corev1.ConfigMap{ObjectMeta: kube.System(addons.KubeProxy)}
	return r.Cluster.Edit(ctx, settings, func() error {
		maps.DeleteFunc(settings.BinaryData, func(key string, _ []byte) bool { return strings.HasPrefix(key, cacheCheck) })
		return nil
	})
}
