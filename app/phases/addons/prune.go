package addons

import (
	"cmp"
	"context"
	"slices"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// Names lists the bundle's objects, in the order in which they are applied.
func (b Bundle) Names() (names []kubeinit.ObjectName) {
	for _, m := range b.manifests {
		names = append(names, kubeinit.ObjectName{APIVersion: m.GetAPIVersion(), Kind: m.GetKind(), Namespace: m.GetNamespace(), Name: m.GetName()})
	}
	return names
}

// Prune deletes the objects that were applied earlier and are no longer in the bundle. It keeps the kinds whose deletion would destroy
// data or other objects, and the cluster's own CoreDNS and kube-proxy, which a bundle may only have changed.
func (b Bundle) Prune(ctx context.Context, cluster *kube.Cluster, former []kubeinit.ObjectName) error {
	current := b.Names()
	for _, name := range slices.Backward(former) {
		if slices.Contains(current, name) {
			continue
		}
		kind := schema.FromAPIVersionAndKind(name.APIVersion, name.Kind)
		namespaced, err := cluster.Store.Namespaced(ctx, kind)
		if meta.IsNoMatchError(err) {
			continue
		}
		if err != nil {
			return err
		}
		refOf := func(name kubeinit.ObjectName) kube.Ref {
			ref := kube.Ref{Kind: schema.FromAPIVersionAndKind(name.APIVersion, name.Kind).GroupKind().WithVersion(kind.Version), Name: name.Name}
			if namespaced {
				ref.Namespace = cmp.Or(name.Namespace, metav1.NamespaceDefault)
			}
			return ref
		}
		ref := refOf(name)
		builtIn := slices.Contains([]string{CoreDNS, "kube-dns", KubeProxy, "system:" + CoreDNS}, ref.Name) && cmp.Or(ref.Namespace, metav1.NamespaceSystem) == metav1.NamespaceSystem
		switch {
		case slices.ContainsFunc(current, func(other kubeinit.ObjectName) bool { return refOf(other) == ref }):
		case builtIn || slices.Contains([]string{namespaceKind, definitionKind, "PersistentVolume", "PersistentVolumeClaim"}, kind.GroupKind().String()):
			event.Warn(ctx, "%s is no longer in the addons, and is left in the cluster; `kubectl delete` removes it", ref)
		default:
			object := &metav1.PartialObjectMetadata{TypeMeta: metav1.TypeMeta{APIVersion: name.APIVersion, Kind: name.Kind}}
			object.Name, object.Namespace = ref.Name, ref.Namespace
			if _, err := cluster.DeleteWithDependents(ctx, object); err != nil {
				return err
			}
		}
	}
	return nil
}
