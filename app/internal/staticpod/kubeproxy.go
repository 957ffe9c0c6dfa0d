package staticpod

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/internal/journal"
	"github.com/kubeinit/kubeinit/app/phases/addons"
	"github.com/kubeinit/kubeinit/app/phases/health"
	"github.com/kubeinit/kubeinit/app/util/await"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// KubeProxy stores kube-proxy's settings if they differ, and tries them on this node's pod. Only
// then are the others restarted: a rollout would not stop for a pod that crashes, since it has no readiness probe.
func (r Replacer) KubeProxy(ctx context.Context, repoint func(endpoint string) string) error {
	changes, err := journal.Collect(event.Silent(ctx), func(ctx context.Context) error {
		return addons.EnsureKubeProxySettings(ctx, &kube.Cluster{Store: (&kube.Plan{}).Over(r.Cluster.Store)}, r.Config, repoint)
	})
	if i := slices.IndexFunc(changes, journal.IsUncertain); i >= 0 {
		return fmt.Errorf("%s cannot be read", changes[i].What)
	}
	if err != nil || len(changes) == 0 {
		return err
	}
	return r.attempt(ctx, r.kubeProxy(), func(ctx context.Context) error {
		return addons.EnsureKubeProxySettings(ctx, r.Cluster, r.Config, repoint)
	})
}

func (r Replacer) kubeProxy() subject {
	settings := &corev1.ConfigMap{ObjectMeta: kube.System(addons.KubeProxy)}
	// After a rollback the other pods need no restart, since they still run with the restored settings.
	var restored bool
	return subject{
		name: addons.KubeProxy,
		read: func(ctx context.Context) (map[string]string, error) {
			_, err := r.Cluster.Get(ctx, settings)
			return maps.Clone(settings.Data), err
		},
		write: func(ctx context.Context, data map[string]string) error {
			restored = true
			return r.Cluster.Edit(ctx, settings, func() error {
				settings.Data = data
				return nil
			})
		},
		start: func(ctx context.Context) error {
			if !restored {
				if err := r.awaitKubeletCaches(ctx); err != nil {
					return err
				}
			}
			if err := r.tryKubeProxy(ctx); err != nil || restored {
				return err
			}
			return addons.Restart(event.Quiet(ctx), r.Cluster, addons.KubeProxy, r.Host.Machine.Now())
		},
	}
}

// tryKubeProxy deletes this node's kube-proxy pod, if there is one, and waits for its replacement to be healthy.
func (r Replacer) tryKubeProxy(ctx context.Context) error {
	cfg := *r.Config
	var err error
	if cfg.KubeProxy, err = addons.FetchKubeProxy(ctx, r.Cluster); err != nil {
		return err
	}
	here := metav1.ListOptions{LabelSelector: "k8s-app=" + addons.KubeProxy, FieldSelector: "spec.nodeName=" + cfg.Node.Name}
	old, err := kube.List[corev1.Pod](ctx, r.Cluster, metav1.NamespaceSystem, here)
	if err != nil || len(old) == 0 {
		return err
	}
	for i := range old {
		if _, err := r.Cluster.Delete(event.Quiet(ctx), &old[i]); err != nil {
			return err
		}
	}
	watch := health.NewWatch(r.Host, &cfg)
	return r.Host.Wait(ctx, addons.KubeProxy, r.Timeout, func(ctx context.Context) error {
		sandboxes, err := r.Host.Runtime(cfg.Node.CRISocket).Pods(ctx)
		if err != nil {
			return err
		}
		for _, pod := range old {
			if slices.ContainsFunc(sandboxes, func(s host.Pod) bool { return s.Running && s.Name == pod.Name }) {
				return errors.New("its old pod is still there")
			}
		}
		if err = watch.DiagnoseAddon(ctx, addons.KubeProxy); errors.As(err, new(*health.Failure)) {
			return await.Stop(err)
		}
		return err
	})
}
