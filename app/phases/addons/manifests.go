package addons

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/kubernetes/scheme"
	strictjson "sigs.k8s.io/json"

	"github.com/kubeinit/kubeinit/app/util/await"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/release"
)

const (
	namespaceKind  = "Namespace"
	definitionKind = "CustomResourceDefinition.apiextensions.k8s.io"
	apiServiceKind = "APIService.apiregistration.k8s.io"
	// accountTimeout is how long a new namespace may take to get its default service account.
	accountTimeout = 30 * time.Second
)

// Bundle is the user's own manifests, in the order in which they are applied. The zero value is empty.
type Bundle struct {
	manifests []kube.Manifest
	// defined says, for each kind that the bundle's CRDs define, whether it is namespaced.
	defined    map[schema.GroupVersionKind]bool
	namespaces []string
}

func kindOf(m kube.Manifest) string { return m.GroupVersionKind().GroupKind().String() }

// NewBundle sorts the manifests, and reports every error that can be found without a cluster.
func NewBundle(manifests []kube.Manifest) (Bundle, error) {
	b := Bundle{manifests: slices.Clone(manifests), defined: map[schema.GroupVersionKind]bool{}}
	for _, m := range manifests {
		switch kindOf(m) {
		case namespaceKind:
			b.namespaces = append(b.namespaces, m.GetName())
		case definitionKind:
			b.define(m.Object)
		}
	}
	slices.SortStableFunc(b.manifests, func(x, y kube.Manifest) int { return b.rank(x) - b.rank(y) })
	return b, b.checkEach(checkFields)
}

// Manifests returns the bundle's manifests. The caller must not change them.
func (b Bundle) Manifests() []kube.Manifest { return b.manifests }

// IsEmpty reports whether the bundle holds nothing.
func (b Bundle) IsEmpty() bool { return len(b.manifests) == 0 }

func (b Bundle) define(definition map[string]any) {
	text := func(object map[string]any, fields ...string) string {
		value, _, _ := unstructured.NestedString(object, fields...)
		return value
	}
	versions, _, _ := unstructured.NestedFieldNoCopy(definition, "spec", "versions")
	list, _ := versions.([]any)
	for _, item := range list {
		if version, _ := item.(map[string]any); version["served"] == true {
			kind := schema.GroupVersionKind{Group: text(definition, "spec", "group"), Version: text(version, "name"), Kind: text(definition, "spec", "names", "kind")}
			b.defined[kind] = text(definition, "spec", "scope") == "Namespaced"
		}
	}
}

// rank orders objects: those that others depend on come first, and those that would call pods which may not run yet come last.
func (b Bundle) rank(m kube.Manifest) int {
	_, custom := b.defined[m.GroupVersionKind()]
	switch kind := kindOf(m); {
	case kind == namespaceKind:
		return 0
	case kind == definitionKind:
		return 1
	case slices.Contains([]string{"ServiceAccount", "ConfigMap", "Secret", "PriorityClass.scheduling.k8s.io"}, kind), strings.HasSuffix(kind, "Role.rbac.authorization.k8s.io"):
		return 2
	case custom:
		return 4
	case kind == apiServiceKind, strings.HasSuffix(kind, "WebhookConfiguration.admissionregistration.k8s.io"):
		return 5
	}
	return 3
}

func (b Bundle) checkEach(check func(kube.Manifest) error) error {
	var errs []error
	for _, m := range b.manifests {
		if err := check(m); err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", m, err))
		}
	}
	return errors.Join(errs...)
}

// checkFields checks an object of a built-in kind against its Go type.
func checkFields(m kube.Manifest) error {
	switch {
	case m.GetKind() == "Kustomization" && m.GetName() == "":
		return errors.New("a kustomization is built only when its own directory is named")
	case m.GetAPIVersion() == "" || m.GetName() == "":
		return errors.New("an object needs an apiVersion and a metadata.name")
	}
	typed, err := scheme.Scheme.New(m.GroupVersionKind())
	if err != nil {
		return nil //nolint:nilerr // Only a cluster knows other kinds.
	}
	data, err := m.MarshalJSON()
	if err != nil {
		return err
	}
	unknown, err := strictjson.UnmarshalStrict(data, typed)
	return cmp.Or(err, errors.Join(unknown...))
}

// CheckForNewCluster reports the kinds and namespaces that neither a new cluster of this release nor the bundle has.
func (b Bundle) CheckForNewCluster(k release.Kubernetes) error {
	namespaces := append([]string{"", metav1.NamespaceDefault, metav1.NamespaceSystem, metav1.NamespacePublic, corev1.NamespaceNodeLease}, b.namespaces...)
	return b.checkEach(func(m kube.Manifest) error {
		_, defined := b.defined[m.GroupVersionKind()]
		typed, unknown := scheme.Scheme.New(m.GroupVersionKind())
		extension := (kindOf(m) == definitionKind || kindOf(m) == apiServiceKind) && m.GroupVersionKind().Version == "v1"
		if unknown != nil && !defined && !extension {
			return errUnknownKind(m)
		}
		if old, ends := typed.(interface{ APILifecycleRemoved() (int, int) }); ends {
			if _, minor := old.APILifecycleRemoved(); minor <= k.Minor() {
				return fmt.Errorf("%s was removed in Kubernetes 1.%d", m.GetAPIVersion(), minor)
			}
		}
		if young, starts := typed.(interface{ APILifecycleIntroduced() (int, int) }); starts {
			if _, minor := young.APILifecycleIntroduced(); minor > k.Minor() {
				return fmt.Errorf("%s needs Kubernetes 1.%d", m.GetAPIVersion(), minor)
			}
		}
		// Tools set a namespace on cluster-scoped objects too, where it is ignored.
		clusterWide := extension || strings.HasPrefix(m.GetKind(), "Cluster")
		if !clusterWide && !slices.Contains(namespaces, m.GetNamespace()) {
			return errNoNamespace
		}
		return nil
	})
}

var errNoNamespace = errors.New("its namespace does not exist, and none of the manifests creates it")

func errUnknownKind(m kube.Manifest) error {
	return fmt.Errorf("the cluster has no kind %s in %s, and none of the manifests defines it; add the file with its CustomResourceDefinition, "+
		"such as Calico's operator-crds.yaml, or if an operator creates that, apply this object later with `kubeinit addon apply`", m.GetKind(), m.GetAPIVersion())
}

// Apply has the API server check the whole bundle, and only then applies it.
func (b Bundle) Apply(ctx context.Context, cluster *kube.Cluster) error {
	// A server that is down is waited for here, once, and not for each manifest.
	_, err := cluster.Get(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: metav1.NamespaceDefault}})
	if err != nil && !errors.Is(err, event.ErrUnknown) && !apierrors.IsForbidden(err) {
		return err
	}
	var objects []*unstructured.Unstructured
	err = b.checkEach(func(m kube.Manifest) error {
		// A dry run and a real run may apply the same bundle.
		m.Unstructured = m.DeepCopy()
		objects = append(objects, m.Unstructured)
		if err := b.rehearse(ctx, cluster, m); !errors.Is(err, event.ErrUnknown) {
			return err
		}
		return nil
	})
	if err != nil {
		return fmt.Errorf("none of the manifests was applied:\n%w", err)
	}
	for _, object := range objects {
		err := cluster.Apply(ctx, object)
		if lacksAccount(err) {
			err = await.Until(ctx, "a service account", accountTimeout, func(ctx context.Context) error {
				if err := cluster.Apply(ctx, object); !lacksAccount(err) {
					return await.Stop(err)
				}
				return err
			})
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func lacksAccount(err error) bool {
	return apierrors.IsForbidden(err) && strings.Contains(err.Error(), "error looking up service account")
}

// rehearse sets an object's namespace, and checks the object with a server-side dry run.
func (b Bundle) rehearse(ctx context.Context, cluster *kube.Cluster, m kube.Manifest) error {
	namespaced, defined := b.defined[m.GroupVersionKind()]
	if !defined {
		var err error
		if namespaced, err = cluster.Store.Namespaced(ctx, m.GroupVersionKind()); meta.IsNoMatchError(err) {
			return errUnknownKind(m)
		} else if err != nil {
			return err
		}
	}
	trial, exists := m.Unstructured, true
	if namespace := cmp.Or(m.GetNamespace(), metav1.NamespaceDefault); namespaced {
		m.SetNamespace(namespace)
		var err error
		if exists, err = cluster.Get(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: namespace}}); err != nil {
			return err
		}
		if !exists && !slices.Contains(b.namespaces, namespace) {
			return errNoNamespace
		}
	} else {
		m.SetNamespace("")
	}
	// The bundle's own CRD will replace whatever schema the server has now.
	if defined {
		return nil
	}
	if !exists {
		trial = m.DeepCopy()
		trial.SetNamespace(metav1.NamespaceDefault)
	}
	err := cluster.Store.Try(ctx, trial, !exists)
	// These may only mean that an earlier object of the bundle is not there yet.
	if apierrors.IsAlreadyExists(err) || apierrors.IsNotFound(err) || apierrors.IsForbidden(err) && (!exists || strings.Contains(err.Error(), "not found") || strings.Contains(err.Error(), "was found")) {
		return nil
	}
	return err
}
