package kube

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	jsonpatch "github.com/evanphx/json-patch/v5"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/kubeinit/kubeinit/app/util/event"
)

// Plan keeps the writes of a dry run in memory. The zero value is ready for use.
type Plan struct {
	mu sync.Mutex
	// A nil object has been deleted.
	objects map[Ref]*unstructured.Unstructured
}

// Over returns a store that reads through to base and writes to the plan. With a nil base the
// cluster starts empty. Once base fails to answer, reads give event.ErrUnknown.
func (p *Plan) Over(base Store) Store { return &planned{Plan: p, base: base} }

type planned struct {
	*Plan
	base    Store
	unknown error
}

type unknownError struct{ error }

func (e unknownError) Unwrap() []error { return []error{e.error, event.ErrUnknown} }

func resourceOf(ref Ref) schema.GroupResource {
	resource, _ := meta.UnsafeGuessKindToResource(ref.Kind)
	return resource.GroupResource()
}

// readThrough remembers a server that does not answer, so that a plan waits for it only once.
// A read that its own caller gave up on says nothing of the server.
func (p *planned) readThrough(ctx context.Context, read func() error) error {
	if p.unknown != nil {
		return p.unknown
	}
	err := read()
	// A kind that the server lacks has no objects yet, though the plan may define it.
	if meta.IsNoMatchError(err) {
		return apierrors.NewNotFound(schema.GroupResource{}, "")
	}
	if !isTransient(err) {
		return err
	}
	if ctx.Err() == nil {
		p.unknown = unknownError{err}
	}
	return unknownError{err}
}

func (p *planned) get(ctx context.Context, ref Ref) (object *unstructured.Unstructured, err error) {
	object, known := p.objects[ref]
	switch {
	case object != nil:
		return object.DeepCopy(), nil
	case known || p.base == nil:
		return nil, apierrors.NewNotFound(resourceOf(ref), ref.Name)
	}
	err = p.readThrough(ctx, func() error {
		object, err = p.base.Get(ctx, ref)
		return err
	})
	return object, err
}

func (p *planned) put(ref Ref, object *unstructured.Unstructured) *unstructured.Unstructured {
	if p.objects == nil {
		p.objects = map[Ref]*unstructured.Unstructured{}
	}
	p.objects[ref] = object
	return object.DeepCopy()
}

func (p *planned) Get(ctx context.Context, ref Ref) (*unstructured.Unstructured, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.get(ctx, ref)
}

func (p *planned) List(ctx context.Context, ref Ref, options metav1.ListOptions) (*unstructured.UnstructuredList, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	list := &unstructured.UnstructuredList{}
	if p.base != nil {
		err := p.readThrough(ctx, func() (err error) {
			list, err = p.base.List(ctx, ref, options)
			return err
		})
		if err != nil {
			return nil, err
		}
	}
	list.Items = slices.DeleteFunc(list.Items, func(item unstructured.Unstructured) bool {
		_, known := p.objects[refOf(&item)]
		return known
	})
	if list.GetContinue() != "" {
		return list, nil
	}
	for key, object := range p.objects {
		if object == nil || key.Kind != ref.Kind || ref.Namespace != metav1.NamespaceAll && key.Namespace != ref.Namespace {
			continue
		}
		selected, err := selects(options, object)
		if err != nil {
			return nil, err
		}
		if selected {
			list.Items = append(list.Items, *object.DeepCopy())
		}
	}
	slices.SortFunc(list.Items, func(a, b unstructured.Unstructured) int { return strings.Compare(a.GetName(), b.GetName()) })
	return list, nil
}

func selects(options metav1.ListOptions, object *unstructured.Unstructured) (bool, error) {
	byLabel, err := labels.Parse(options.LabelSelector)
	if err != nil {
		return false, err
	}
	byField, err := fields.ParseSelector(options.FieldSelector)
	if err != nil {
		return false, err
	}
	values := fields.Set{}
	for _, requirement := range byField.Requirements() {
		values[requirement.Field], _, _ = unstructured.NestedString(object.Object, strings.Split(requirement.Field, ".")...)
	}
	return byLabel.Matches(labels.Set(object.GetLabels())) && byField.Matches(values), nil
}

func (p *planned) Create(ctx context.Context, object *unstructured.Unstructured) (*unstructured.Unstructured, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	ref := refOf(object)
	if _, err := p.get(ctx, ref); err == nil {
		return nil, apierrors.NewAlreadyExists(resourceOf(ref), ref.Name)
	}
	return p.put(ref, object.DeepCopy()), nil
}

// Apply merges, which is what a server-side apply does to the fields that phases read back.
func (p *planned) Apply(ctx context.Context, object *unstructured.Unstructured) (*unstructured.Unstructured, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	live, err := p.get(ctx, refOf(object))
	if err != nil {
		return p.put(refOf(object), object.DeepCopy()), nil //nolint:nilerr // What is absent or unknown becomes the object.
	}
	patch, err := object.MarshalJSON()
	if err != nil {
		return nil, err
	}
	return p.merge(live, patch)
}

func (p *planned) Patch(ctx context.Context, ref Ref, patch []byte) (*unstructured.Unstructured, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	ref.Subresource = ""
	live, err := p.get(ctx, ref)
	if err != nil {
		return nil, err
	}
	return p.merge(live, patch)
}

func (p *planned) merge(live *unstructured.Unstructured, patch []byte) (*unstructured.Unstructured, error) {
	before, err := json.Marshal(live)
	if err != nil {
		return nil, err
	}
	after, err := jsonpatch.MergePatch(before, patch)
	if err != nil {
		return nil, fmt.Errorf("patch %s: %w", refOf(live), err)
	}
	merged := &unstructured.Unstructured{}
	if err := merged.UnmarshalJSON(after); err != nil {
		return nil, err
	}
	return p.put(refOf(live), merged), nil
}

func (p *planned) Delete(ctx context.Context, ref Ref, _ metav1.DeleteOptions) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if _, err := p.get(ctx, ref); err != nil {
		return err
	}
	p.put(ref, nil)
	return nil
}

// unreachable returns an error that matches event.ErrUnknown if there is no server to ask.
func (p *planned) unreachable() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.base == nil {
		return unknownError{errors.New("there is no API server yet")}
	}
	return p.unknown
}

func (p *planned) Namespaced(ctx context.Context, kind schema.GroupVersionKind) (bool, error) {
	if err := p.unreachable(); err != nil {
		return false, err
	}
	return p.base.Namespaced(ctx, kind)
}

func (p *planned) Try(ctx context.Context, object *unstructured.Unstructured, create bool) error {
	if err := p.unreachable(); err != nil {
		return err
	}
	return p.base.Try(ctx, object, create)
}

// previewing is a dry run that asks the server for the result of an Apply. A local merge would drop the defaults in lists, and so show a change where there is none.
type previewing struct{ *planned }

func (p previewing) Apply(ctx context.Context, object *unstructured.Unstructured) (*unstructured.Unstructured, error) {
	if live, asks := p.base.(server); asks && p.unreachable() == nil {
		// The server refuses an object that needs an earlier one of the plan.
		if applied, err := live.preview(ctx, object); err == nil {
			p.mu.Lock()
			defer p.mu.Unlock()
			return p.put(refOf(object), applied), nil
		}
	}
	return p.planned.Apply(ctx, object)
}
