package kube

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"time"

	jsonpatch "github.com/evanphx/json-patch/v5"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/csaupgrade"
	"k8s.io/client-go/util/retry"

	"github.com/kubeinit/kubeinit/app/internal/journal"
	"github.com/kubeinit/kubeinit/app/util/event"
)

const pageSize = 500

// Cluster reads and writes the objects in a Store. Its methods take typed objects of Kubernetes' built-in kinds.
type Cluster struct{ Store Store }

// Get fills in the object that has this name and namespace, and reports whether it exists.
func (c *Cluster) Get(ctx context.Context, object Object) (bool, error) {
	ref := refTo(object)
	live, err := c.Store.Get(ctx, ref)
	if apierrors.IsNotFound(err) {
		return false, nil
	}
	if err != nil {
		return false, fmt.Errorf("read %s: %w", ref, err)
	}
	return true, decode(live, object)
}

// List returns the objects of kind T in a namespace, fetched page by page.
func List[T any, P interface {
	*T
	Object
}](ctx context.Context, c *Cluster, namespace string, options metav1.ListOptions) ([]T, error) {
	ref := Ref{Kind: refTo(P(new(T))).Kind, Namespace: namespace}
	options.Limit = pageSize
	var objects []T
	for {
		page, err := c.Store.List(ctx, ref, options)
		if err != nil {
			return nil, fmt.Errorf("list %ss: %w", ref.Kind.Kind, err)
		}
		for i := range page.Items {
			var object T
			if err := decode(&page.Items[i], P(&object)); err != nil {
				return nil, err
			}
			objects = append(objects, object)
		}
		if options.Continue = page.GetContinue(); options.Continue == "" {
			return objects, nil
		}
	}
}

// Ensure applies each object, unless the cluster's copy already has all of its fields. Fields that others own are kept.
func (c *Cluster) Ensure(ctx context.Context, objects ...Object) error {
	for _, object := range objects {
		if err := c.ensure(ctx, object, covers); err != nil {
			return fmt.Errorf("write %s: %w", refTo(object), err)
		}
	}
	return nil
}

// Apply is like Ensure, for an object that the user wrote. Fields that the user has left out are removed, which only the server can work out.
func (c *Cluster) Apply(ctx context.Context, object Object) error {
	err := c.takeOverFromKubectl(ctx, refTo(object))
	if err == nil {
		store := c.Store
		if plan, planning := store.(*planned); planning {
			store = previewing{plan}
		}
		err = (&Cluster{Store: store}).ensure(ctx, object, func(_, _ any) bool { return false })
	}
	if err != nil {
		return fmt.Errorf("write %s: %w", refTo(object), err)
	}
	return nil
}

// takeOverFromKubectl makes kubeinit the manager of the fields that a client-side `kubectl apply` has set, as
// `kubectl apply --server-side` does. They would otherwise stay after they have left the manifest.
func (c *Cluster) takeOverFromKubectl(ctx context.Context, ref Ref) error {
	return retry.RetryOnConflict(retry.DefaultBackoff, func() error {
		live, err := c.Store.Get(ctx, ref)
		if err != nil {
			return nil //nolint:nilerr // Applying it reads it again, and knows what each error means.
		}
		upgraded := live.DeepCopy()
		if err := csaupgrade.UpgradeManagedFields(upgraded, sets.New("kubectl-client-side-apply"), fieldManager); err != nil || reflect.DeepEqual(live, upgraded) {
			return err
		}
		patch, err := json.Marshal(metav1.PartialObjectMetadata{ObjectMeta: metav1.ObjectMeta{ResourceVersion: live.GetResourceVersion(), ManagedFields: upgraded.GetManagedFields()}})
		if err == nil {
			_, err = c.Store.Patch(ctx, ref, patch)
		}
		if err == nil {
			event.Act(ctx, "take over %s from kubectl apply", ref)
		}
		return err
	})
}

func (c *Cluster) ensure(ctx context.Context, object Object, settled func(live, want any) bool) error {
	want, err := encode(object)
	if err != nil {
		return err
	}
	ref := refOf(want)
	change := journal.Entry{Action: journal.Create, What: ref.String()}
	live, err := c.Store.Get(ctx, ref)
	switch {
	case errors.Is(err, event.ErrUnknown):
		change.Unread, change.Reason = true, "unless it is already right; the cluster cannot be read"
	case apierrors.IsNotFound(err):
	case err != nil:
		return err
	case settled(live.Object, want.Object):
		event.Emit(ctx, event.Event{Kind: event.Kept, Text: change.What})
		return nil
	default:
		change.Action = journal.Update
	}
	applied, err := c.Store.Apply(ctx, want)
	if err != nil {
		return err
	}
	if change.Action == journal.Update && reflect.DeepEqual(content(live), content(applied)) {
		event.Emit(ctx, event.Event{Kind: event.Kept, Text: change.What})
		return nil
	}
	change.Diff = diff(live, applied)
	journal.Record(ctx, change)
	return nil
}

// EnsureSettings is Ensure for a ConfigMap that the configuration alone decides. meaning turns
// the value under a key into the text that is compared and shown in a diff.
func (c *Cluster) EnsureSettings(ctx context.Context, want *corev1.ConfigMap, meaning func(key, value string) string) error {
	live := want.DeepCopy()
	found, err := c.Get(ctx, live)
	if err != nil && !errors.Is(err, event.ErrUnknown) {
		return err
	}
	if !found {
		return c.Ensure(ctx, want)
	}
	change := journal.Entry{What: refTo(want).String(), Setting: true}
	want = want.DeepCopy()
	for _, key := range slices.Sorted(maps.Keys(want.Data)) {
		before, after := meaning(key, live.Data[key]), meaning(key, want.Data[key])
		if _, present := live.Data[key]; present && before == after {
			want.Data[key] = live.Data[key]
			continue
		}
		change.Action = journal.Update
		change.Diff += event.Diff(key, before, after)
	}
	if change.Action != journal.Update {
		event.Emit(ctx, event.Event{Kind: event.Kept, Text: change.What, Setting: true})
		return nil
	}
	if err := c.Ensure(event.Quiet(ctx), want); err != nil {
		return err
	}
	journal.Record(ctx, change)
	return nil
}

// Create makes an object that must not exist yet, and fills in what the server added.
func (c *Cluster) Create(ctx context.Context, object Object) error {
	want, err := encode(object)
	if err != nil {
		return err
	}
	created, err := c.Store.Create(ctx, want)
	if err != nil {
		return fmt.Errorf("create %s: %w", refOf(want), err)
	}
	journal.Record(ctx, journal.Entry{Action: journal.Create, What: refOf(want).String(), Diff: diff(nil, want)})
	return decode(created, object)
}

// Edit reads an object, lets change alter it, and writes back only what differs. If another
// writer comes between, it starts over. A missing object gives the API's not-found error.
func (c *Cluster) Edit(ctx context.Context, object Object, change func() error) error {
	return c.EditSubresource(ctx, object, "", change)
}

// EditSubresource is Edit for the fields that only a subresource can change.
func (c *Cluster) EditSubresource(ctx context.Context, object Object, subresource string, change func() error) error {
	ref := refTo(object)
	target := ref
	target.Subresource = subresource
	backoff := wait.Backoff{Steps: 30, Duration: 10 * time.Millisecond, Factor: 1.15, Jitter: 1}
	err := retry.RetryOnConflict(backoff, func() error {
		live, err := c.Store.Get(ctx, ref)
		if err != nil {
			return err
		}
		if err := decode(live, object); err != nil {
			return err
		}
		patch, err := patchOf(object, change)
		if err != nil || patch == nil {
			return err
		}
		edited, err := c.Store.Patch(ctx, target, patch)
		if err != nil {
			return err
		}
		journal.Record(ctx, journal.Entry{Action: journal.Update, What: ref.String(), Diff: diff(live, edited)})
		return decode(edited, object)
	})
	if err != nil {
		return fmt.Errorf("edit %s: %w", ref, err)
	}
	return nil
}

// EditOnceMade is Edit for an object that another component creates, and that the caller has waited
// for. A dry run has not waited, so it treats an absent object as an empty one.
func (c *Cluster) EditOnceMade(ctx context.Context, object Object, change func() error) error {
	if plan, planning := c.Store.(*planned); planning {
		blank, err := encode(object)
		if err != nil {
			return err
		}
		if _, err := plan.Create(ctx, blank); err != nil && !apierrors.IsAlreadyExists(err) {
			return err
		}
	}
	return c.Edit(ctx, object, change)
}

// patchOf returns the merge patch for what change does to object, or nil if it does nothing.
// The patch holds only while the object is at the version that was read.
func patchOf(object Object, change func() error) ([]byte, error) {
	version := object.GetResourceVersion()
	object.SetResourceVersion("")
	before, err := json.Marshal(object)
	if err != nil {
		return nil, err
	}
	original := object.DeepCopyObject()
	if err := change(); err != nil {
		return nil, err
	}
	unchanged := reflect.DeepEqual(original, object)
	object.SetResourceVersion(version)
	if unchanged {
		return nil, nil
	}
	after, err := json.Marshal(object)
	if err != nil {
		return nil, err
	}
	return jsonpatch.CreateMergePatch(before, after)
}

// Delete removes an object, and reports whether it existed.
func (c *Cluster) Delete(ctx context.Context, object Object) (bool, error) {
	return c.delete(ctx, object, metav1.DeleteOptions{})
}

// DeleteNow is Delete for a pod that has no kubelet left to end it.
func (c *Cluster) DeleteNow(ctx context.Context, object Object) (bool, error) {
	return c.delete(ctx, object, *metav1.NewDeleteOptions(0))
}

// DeleteWithDependents is Delete for an object of any kind. Some, such as a Job, would otherwise leave their pods.
func (c *Cluster) DeleteWithDependents(ctx context.Context, object Object) (bool, error) {
	return c.delete(ctx, object, metav1.DeleteOptions{PropagationPolicy: new(metav1.DeletePropagationBackground)})
}

// DeleteUnchanged is Delete for an object that has been read. It gives the API's conflict error if that has changed since.
func (c *Cluster) DeleteUnchanged(ctx context.Context, object Object) (bool, error) {
	return c.delete(ctx, object, *metav1.NewRVDeletionPrecondition(object.GetResourceVersion()))
}

func (c *Cluster) delete(ctx context.Context, object Object, options metav1.DeleteOptions) (bool, error) {
	ref := refTo(object)
	err := c.Store.Delete(ctx, ref, options)
	if apierrors.IsNotFound(err) {
		return false, nil
	}
	if err != nil {
		return false, fmt.Errorf("delete %s: %w", ref, err)
	}
	journal.Record(ctx, journal.Entry{Action: journal.Delete, What: ref.String()})
	return true, nil
}

// content returns an object without the fields that the server manages.
func content(u *unstructured.Unstructured) map[string]any {
	object := u.DeepCopy().Object
	delete(object, "status")
	for _, field := range []string{"managedFields", "resourceVersion", "uid", "generation", "creationTimestamp"} {
		unstructured.RemoveNestedField(object, "metadata", field)
	}
	return object
}
