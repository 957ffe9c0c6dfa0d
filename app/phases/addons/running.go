package addons

import (
	"context"
	"fmt"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/util/kube"
)

// workload returns the object that runs an addon, and the template of its pods.
func workload(addon string) (kube.Object, *corev1.PodTemplateSpec) {
	var object kube.Object = &appsv1.Deployment{ObjectMeta: kube.System(addon)}
	if addon == KubeProxy {
		object = &appsv1.DaemonSet{ObjectMeta: kube.System(addon)}
	}
	return object, templateOf(object)
}

// templateOf returns the pod template of a DaemonSet or a Deployment.
func templateOf(object kube.Object) *corev1.PodTemplateSpec {
	if daemonSet, is := object.(*appsv1.DaemonSet); is {
		return &daemonSet.Spec.Template
	}
	return &object.(*appsv1.Deployment).Spec.Template
}

// Image returns the image that KubeProxy or CoreDNS runs, or "" if the cluster lacks that addon.
func Image(ctx context.Context, cluster *kube.Cluster, addon string) (string, error) {
	object, template := workload(addon)
	if found, err := cluster.Get(ctx, object); !found || len(template.Spec.Containers) == 0 {
		return "", err
	}
	return template.Spec.Containers[0].Image, nil
}

// Restart begins a rolling restart of KubeProxy or CoreDNS, if the cluster has it, as kubectl would.
func Restart(ctx context.Context, cluster *kube.Cluster, addon string, at time.Time) error {
	object, template := workload(addon)
	err := cluster.Edit(ctx, object, func() error {
		metav1.SetMetaDataAnnotation(&template.ObjectMeta, "kubectl.kubernetes.io/restartedAt", at.UTC().Format(time.RFC3339))
		return nil
	})
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

// CheckRolledOut fails while a pod of kube-proxy runs with former settings.
func CheckRolledOut(ctx context.Context, cluster *kube.Cluster) error {
	proxy := &appsv1.DaemonSet{ObjectMeta: kube.System(KubeProxy)}
	found, err := cluster.Get(ctx, proxy)
	if status := proxy.Status; found && (status.ObservedGeneration < proxy.Generation || status.UpdatedNumberScheduled < status.DesiredNumberScheduled) {
		return fmt.Errorf("%d of %d pods have the new settings; a node that is gone holds that up until `kubeinit node remove`", status.UpdatedNumberScheduled, status.DesiredNumberScheduled)
	}
	return err
}
