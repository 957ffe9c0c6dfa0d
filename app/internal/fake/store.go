package fake

import (
	"context"
	"errors"
	"strconv"
	"sync"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/json"

	"github.com/kubeinit/kubeinit/app/util/kube"
)

// Store is a kube.Store that, unlike kube.Plan, gives objects UIDs and resource versions, and refuses a patch of an old version.
type Store struct {
	// Fail is given subjects such as "ConfigMap kube-system/coredns", and may itself use the store.
	Fail Fault

	mu      sync.Mutex
	objects kube.Store
	known   map[kube.Ref]bool
	writes  int
}

// NewCluster returns an empty cluster and its store.
func NewCluster() (*kube.Cluster, *Store) {
	store := &Store{objects: new(kube.Plan).Over(nil), known: map[kube.Ref]bool{}}
	return &kube.Cluster{Store: store}, store
}

// Writes counts the successful requests other than reads.
func (s *Store) Writes() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.writes
}

// Snapshot returns every object by its name, such as "Node node-a", without UID and version.
func (s *Store) Snapshot() map[string]*unstructured.Unstructured {
	s.mu.Lock()
	defer s.mu.Unlock()
	objects := map[string]*unstructured.Unstructured{}
	for ref := range s.known {
		if object, err := s.objects.Get(context.Background(), ref); err == nil {
			object.SetUID("")
			object.SetResourceVersion("")
			objects[ref.String()] = object
		}
	}
	return objects
}

func refOf(u *unstructured.Unstructured) kube.Ref {
	return kube.Ref{Kind: u.GroupVersionKind(), Namespace: u.GetNamespace(), Name: u.GetName()}
}

func (s *Store) write(ctx context.Context, ref kube.Ref, request func() (*unstructured.Unstructured, error)) (*unstructured.Unstructured, error) {
	if err := s.Fail.check(Write, ref.String()); err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	object, err := request()
	if err != nil {
		return nil, err
	}
	s.writes++
	s.known[ref] = true
	object.SetResourceVersion(strconv.Itoa(s.writes))
	object.SetUID(types.UID("uid-" + ref.Name))
	return s.objects.Apply(ctx, object)
}

// Get implements kube.Store.
func (s *Store) Get(ctx context.Context, ref kube.Ref) (*unstructured.Unstructured, error) {
	if err := s.Fail.check(Read, ref.String()); err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.objects.Get(ctx, ref)
}

// List implements kube.Store.
func (s *Store) List(ctx context.Context, ref kube.Ref, options metav1.ListOptions) (*unstructured.UnstructuredList, error) {
	if err := s.Fail.check(Read, ref.String()); err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.objects.List(ctx, ref, options)
}

// Create implements kube.Store.
func (s *Store) Create(ctx context.Context, object *unstructured.Unstructured) (*unstructured.Unstructured, error) {
	return s.write(ctx, refOf(object), func() (*unstructured.Unstructured, error) { return s.objects.Create(ctx, object) })
}

// Apply implements kube.Store.
func (s *Store) Apply(ctx context.Context, object *unstructured.Unstructured) (*unstructured.Unstructured, error) {
	return s.write(ctx, refOf(object), func() (*unstructured.Unstructured, error) { return s.objects.Apply(ctx, object) })
}

// Patch implements kube.Store.
func (s *Store) Patch(ctx context.Context, ref kube.Ref, patch []byte) (*unstructured.Unstructured, error) {
	return s.write(ctx, ref, func() (*unstructured.Unstructured, error) {
		var wanted metav1.PartialObjectMetadata
		live, err := s.objects.Get(ctx, ref)
		if err == nil {
			err = json.Unmarshal(patch, &wanted)
		}
		if err != nil {
			return nil, err
		}
		if wanted.ResourceVersion != "" && wanted.ResourceVersion != live.GetResourceVersion() {
			return nil, apierrors.NewConflict(schema.GroupResource{Resource: ref.Kind.Kind}, ref.Name, errors.New("the object has been modified"))
		}
		return s.objects.Patch(ctx, ref, patch)
	})
}

// Delete implements kube.Store.
func (s *Store) Delete(ctx context.Context, ref kube.Ref, options metav1.DeleteOptions) error {
	if err := s.Fail.check(Remove, ref.String()); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if live, err := s.objects.Get(ctx, ref); err == nil && options.Preconditions != nil && *options.Preconditions.ResourceVersion != live.GetResourceVersion() {
		return apierrors.NewConflict(schema.GroupResource{Resource: ref.Kind.Kind}, ref.Name, errors.New("the object has been modified"))
	}
	err := s.objects.Delete(ctx, ref, options)
	if err == nil {
		s.writes++
	}
	return err
}

// Namespaced implements kube.Store. Like a dry run on a new cluster, it cannot tell whether a kind is namespaced.
func (s *Store) Namespaced(ctx context.Context, kind schema.GroupVersionKind) (bool, error) {
	return s.objects.Namespaced(ctx, kind)
}

// Try implements kube.Store. Like a dry run on a new cluster, it cannot tell whether an object would be accepted.
func (s *Store) Try(ctx context.Context, object *unstructured.Unstructured, create bool) error {
	return s.objects.Try(ctx, object, create)
}
