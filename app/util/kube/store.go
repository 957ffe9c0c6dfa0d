package kube

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"net/http"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"

	"github.com/kubeinit/kubeinit/app/util/await"
)

const fieldManager = "kubeinit"

// Ref names an object, or with no name all objects of a kind in a namespace.
type Ref struct {
	Kind            schema.GroupVersionKind
	Namespace, Name string
	// Subresource, such as approval, is for a patch alone.
	Subresource string
}

// String returns a form such as "ConfigMap kube-system/coredns".
func (r Ref) String() string {
	if r.Namespace == "" {
		return r.Kind.Kind + " " + r.Name
	}
	return r.Kind.Kind + " " + r.Namespace + "/" + r.Name
}

func refOf(u *unstructured.Unstructured) Ref {
	return Ref{Kind: u.GroupVersionKind(), Namespace: u.GetNamespace(), Name: u.GetName()}
}

// Store holds a cluster's objects. Its errors are those of the Kubernetes API.
type Store interface {
	Get(ctx context.Context, ref Ref) (*unstructured.Unstructured, error)
	List(ctx context.Context, ref Ref, options metav1.ListOptions) (*unstructured.UnstructuredList, error)
	Create(ctx context.Context, object *unstructured.Unstructured) (*unstructured.Unstructured, error)
	// Apply is a server-side apply that takes over conflicting fields.
	Apply(ctx context.Context, object *unstructured.Unstructured) (*unstructured.Unstructured, error)
	// Patch takes a JSON merge patch.
	Patch(ctx context.Context, ref Ref, patch []byte) (*unstructured.Unstructured, error)
	Delete(ctx context.Context, ref Ref, options metav1.DeleteOptions) error
	// Namespaced reports whether a kind's objects have a namespace. meta.IsNoMatchError tells an unknown kind.
	Namespaced(ctx context.Context, kind schema.GroupVersionKind) (bool, error)
	// Try has the server check an Apply, or with create a Create, and store nothing.
	Try(ctx context.Context, object *unstructured.Unstructured, create bool) error
}

// Store returns the API server as a store. A request that may succeed later is repeated for as
// long as the timeout allows; with a zero timeout it is tried once.
func (f *Factory) Store(timeout time.Duration) Store { return server{f, timeout} }

type server struct {
	factory *Factory
	timeout time.Duration
}

func call[T any](ctx context.Context, s server, ref Ref, request func(context.Context, dynamic.ResourceInterface) (T, error)) (T, error) {
	var result T
	c, err := s.factory.clients()
	if err != nil {
		return result, err
	}
	attempt := func(ctx context.Context) error {
		mapping, err := c.mapper.RESTMappingWithContext(ctx, ref.Kind.GroupKind(), ref.Kind.Version)
		if meta.IsNoMatchError(err) {
			// A server that is still starting lists only some of its groups.
			c.mapper.ResetWithContext(ctx)
		}
		if err != nil {
			return err
		}
		result, err = request(ctx, c.dynamic.Resource(mapping.Resource).Namespace(ref.Namespace))
		return err
	}
	if s.timeout == 0 {
		err = attempt(ctx)
		return result, err
	}
	what := "the API server at " + c.config.Host
	answered := await.Announce(ctx, what)
	err = await.Until(ctx, what, s.timeout, func(ctx context.Context) error {
		err := attempt(ctx)
		answered()
		// Until it has loaded its roles, a server refuses everyone.
		if apierrors.IsForbidden(err) && c.isStarting(ctx) {
			return errStarting
		}
		if isTransient(err) {
			return err
		}
		return await.Stop(err)
	})
	return result, err
}

// isTransient reports whether the same request may succeed later: the server did not answer, or said that it is busy.
func isTransient(err error) bool {
	if _, untrusted := errors.AsType[*tls.CertificateVerificationError](err); err == nil || untrusted {
		return false
	}
	if status, ok := errors.AsType[*apierrors.StatusError](err); ok {
		return status.ErrStatus.Code >= http.StatusInternalServerError || status.ErrStatus.Code == http.StatusTooManyRequests
	}
	return true
}

func (s server) Get(ctx context.Context, ref Ref) (*unstructured.Unstructured, error) {
	return call(ctx, s, ref, func(ctx context.Context, r dynamic.ResourceInterface) (*unstructured.Unstructured, error) {
		return r.Get(ctx, ref.Name, metav1.GetOptions{})
	})
}

func (s server) List(ctx context.Context, ref Ref, options metav1.ListOptions) (*unstructured.UnstructuredList, error) {
	return call(ctx, s, ref, func(ctx context.Context, r dynamic.ResourceInterface) (*unstructured.UnstructuredList, error) {
		return r.List(ctx, options)
	})
}

func (s server) Create(ctx context.Context, object *unstructured.Unstructured) (*unstructured.Unstructured, error) {
	return call(ctx, s, refOf(object), func(ctx context.Context, r dynamic.ResourceInterface) (*unstructured.Unstructured, error) {
		created, err := r.Create(ctx, object, metav1.CreateOptions{FieldManager: fieldManager})
		return created, retryMissingNamespace(err)
	})
}

func (s server) Apply(ctx context.Context, object *unstructured.Unstructured) (*unstructured.Unstructured, error) {
	return call(ctx, s, refOf(object), func(ctx context.Context, r dynamic.ResourceInterface) (*unstructured.Unstructured, error) {
		applied, err := r.Apply(ctx, object.GetName(), object, metav1.ApplyOptions{FieldManager: fieldManager, Force: true})
		return applied, retryMissingNamespace(err)
	})
}

// retryMissingNamespace makes a missing namespace a transient error: a new API server creates the system namespaces as it starts.
func retryMissingNamespace(err error) error {
	if apierrors.IsNotFound(err) {
		return errors.New(err.Error())
	}
	return err
}

func (s server) Patch(ctx context.Context, ref Ref, patch []byte) (*unstructured.Unstructured, error) {
	return call(ctx, s, ref, func(ctx context.Context, r dynamic.ResourceInterface) (*unstructured.Unstructured, error) {
		return r.Patch(ctx, ref.Name, types.MergePatchType, patch, metav1.PatchOptions{FieldManager: fieldManager}, strings.Fields(ref.Subresource)...)
	})
}

func (s server) Delete(ctx context.Context, ref Ref, options metav1.DeleteOptions) error {
	_, err := call(ctx, s, ref, func(ctx context.Context, r dynamic.ResourceInterface) (struct{}, error) {
		return struct{}{}, r.Delete(ctx, ref.Name, options)
	})
	return err
}

func (s server) Namespaced(ctx context.Context, kind schema.GroupVersionKind) (bool, error) {
	c, err := s.factory.clients()
	if err != nil {
		return false, err
	}
	mapping, err := c.mapper.RESTMappingWithContext(ctx, kind.GroupKind(), kind.Version)
	if meta.IsNoMatchError(err) {
		// The list of kinds may date from the server's start.
		c.mapper.ResetWithContext(ctx)
		mapping, err = c.mapper.RESTMappingWithContext(ctx, kind.GroupKind(), kind.Version)
	}
	return err == nil && mapping.Scope.Name() == meta.RESTScopeNameNamespace, err
}

// Try asks once: the server answers 500 to some errors in an object.
func (s server) Try(ctx context.Context, object *unstructured.Unstructured, create bool) error {
	if !create {
		_, err := s.preview(ctx, object)
		return err
	}
	_, err := call(ctx, server{factory: s.factory}, refOf(object), func(ctx context.Context, r dynamic.ResourceInterface) (*unstructured.Unstructured, error) {
		return r.Create(ctx, object, metav1.CreateOptions{FieldManager: fieldManager, FieldValidation: metav1.FieldValidationStrict, DryRun: []string{metav1.DryRunAll}})
	})
	return err
}

// preview returns what Apply would make of an object.
func (s server) preview(ctx context.Context, object *unstructured.Unstructured) (*unstructured.Unstructured, error) {
	return call(ctx, server{factory: s.factory}, refOf(object), func(ctx context.Context, r dynamic.ResourceInterface) (*unstructured.Unstructured, error) {
		return r.Apply(ctx, object.GetName(), object, metav1.ApplyOptions{FieldManager: fieldManager, Force: true, DryRun: []string{metav1.DryRunAll}})
	})
}

var errStarting = errors.New("it is still starting")

// isStarting asks /readyz, which the built-in roles let every client read. A server that has not loaded them refuses that too.
func (c *clients) isStarting(ctx context.Context) bool {
	body, err := c.discovery.RESTClient().Get().AbsPath("/readyz").DoRaw(ctx)
	return apierrors.IsForbidden(err) || bytes.Contains(body, []byte("[-]poststarthook/")) || bytes.Contains(body, []byte("[-]informer-sync"))
}
