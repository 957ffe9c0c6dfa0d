package addons

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// patchedAnnotation lists the fields of a workload that patches have set, so that they are reset when their patch is removed.
const patchedAnnotation = "kubeinit/patched-fields"

// baseline returns the defaults with which the workload in the cluster was installed, as far as its pod template shows them.
type baseline func(live *corev1.PodSpec) kube.Object

// ensureWorkload creates an addon's Deployment or DaemonSet, or updates it and keeps what operators have edited.
// plain is the workload without patches, and want with them.
func ensureWorkload(ctx context.Context, cluster *kube.Cluster, plain, want kube.Object, installed baseline) error {
	plainFields, plainErr := fieldsOf(plain)
	wantFields, wantErr := fieldsOf(want)
	if err := errors.Join(plainErr, wantErr); err != nil {
		return err
	}
	patched := changedFields("", plainFields, wantFields)
	live, template := workload(plain.GetName())
	found, err := cluster.Get(ctx, live)
	if err != nil && !errors.Is(err, event.ErrUnknown) {
		return err
	}
	if !found {
		recordPatched(want, patched)
		return cluster.Ensure(ctx, want)
	}
	var m merger
	var formerImage, image string
	err = cluster.Edit(ctx, live, func() error {
		baseFields, baseErr := fieldsOf(installed(&template.Spec))
		liveFields, liveErr := fieldsOf(live)
		if err := errors.Join(baseErr, liveErr); err != nil {
			return err
		}
		m = merger{patched: patched}
		_ = json.Unmarshal([]byte(live.GetAnnotations()[patchedAnnotation]), &m.formerlyPatched) // Most workloads have none.
		formerImage = mainContainer(&template.Spec, plain.GetName()).Image
		if merged, _ := m.merge("", baseFields, wantFields, liveFields).(map[string]any); !reflect.DeepEqual(merged, liveFields) {
			reflect.ValueOf(live).Elem().SetZero()
			if err := runtime.DefaultUnstructuredConverter.FromUnstructured(merged, live); err != nil {
				return err
			}
		}
		image = mainContainer(&templateOf(want).Spec, plain.GetName()).Image
		mainContainer(&template.Spec, plain.GetName()).Image = image
		recordPatched(live, patched)
		return nil
	})
	if err != nil {
		return err
	}
	if len(m.replaced) > 0 {
		event.Warn(ctx, "the patches replace values that %s had in the cluster: %s", plain.GetName(), strings.Join(m.replaced, ", "))
	}
	if repository(formerImage) != repository(image) {
		event.Note(ctx, "%s moves from the image %s to %s, as the ClusterConfiguration's imageRepository settings say", plain.GetName(), formerImage, image)
	}
	return nil
}

func fieldsOf(object kube.Object) (map[string]any, error) {
	return runtime.DefaultUnstructuredConverter.ToUnstructured(object)
}

func recordPatched(object kube.Object, fields []string) {
	annotations := object.GetAnnotations()
	if len(fields) == 0 {
		delete(annotations, patchedAnnotation)
		return
	}
	list, _ := json.Marshal(fields)
	recorded := map[string]string{}
	maps.Copy(recorded, annotations)
	recorded[patchedAnnotation] = string(list)
	object.SetAnnotations(recorded)
}

// mainContainer returns the container with the addon's name, or else the first.
func mainContainer(pod *corev1.PodSpec, addon string) *corev1.Container {
	if len(pod.Containers) == 0 {
		return &corev1.Container{}
	}
	return &pod.Containers[max(slices.IndexFunc(pod.Containers, func(c corev1.Container) bool { return c.Name == addon }), 0)]
}

func repository(image string) string { return image[:max(strings.LastIndex(image, "/"), 0)] }

// merger is a three-way merge of a workload's fields.
type merger struct {
	patched, formerlyPatched []string
	// replaced lists the fields where a patch has overridden a value other than the default.
	replaced []string
}

// merge takes want's value where a patch decides the field or the cluster still has base's, and otherwise keeps the cluster's.
func (m *merger) merge(path string, base, want, live any) any {
	baseParts, wantParts, liveParts := split(base), split(want), split(live)
	isList := wantParts.isList || liveParts.isList
	if wantParts.values != nil && liveParts.values != nil || isList && (want == nil || live == nil) {
		merged := parts{isList: isList, values: map[string]any{}}
		for _, key := range union(liveParts.keys, wantParts.keys) {
			if value := m.merge(path+key, baseParts.values[key], wantParts.values[key], liveParts.values[key]); value != nil {
				merged.keys, merged.values[key] = append(merged.keys, key), value
			}
		}
		return merged.join()
	}
	within := func(field string) bool {
		return field == path || strings.HasPrefix(field, path+".") || strings.HasPrefix(field, path+"[")
	}
	switch {
	case reflect.DeepEqual(live, base):
		return want
	case slices.ContainsFunc(m.patched, within):
		if !reflect.DeepEqual(live, want) && live != nil {
			m.replaced = append(m.replaced, path[1:])
		}
		return want
	case slices.Contains(m.formerlyPatched, path):
		return want
	}
	return live
}

// changedFields returns the paths at which two values differ. A mapping that is added is listed along with its fields.
func changedFields(path string, from, to any) (paths []string) {
	fromParts, toParts := split(from), split(to)
	switch {
	case reflect.DeepEqual(from, to):
		return nil
	case toParts.values == nil && (to != nil || !fromParts.isList):
		return []string{path}
	case from == nil && !toParts.isList:
		paths = []string{path}
	}
	for _, key := range union(fromParts.keys, toParts.keys) {
		paths = append(paths, changedFields(path+key, fromParts.values[key], toParts.values[key])...)
	}
	return paths
}

// parts splits a mapping into its ".field" entries, or a list of named items into its "[name]" entries. Any other value has no parts, and is merged whole.
type parts struct {
	isList bool
	keys   []string
	values map[string]any
}

func split(value any) parts {
	p := parts{values: map[string]any{}}
	switch value := value.(type) {
	case map[string]any:
		for _, name := range slices.Sorted(maps.Keys(value)) {
			p.keys, p.values["."+name] = append(p.keys, "."+name), value[name]
		}
		return p
	case []any:
		for _, item := range value {
			key := itemKey(item)
			if key == "" || p.values[key] != nil {
				return parts{}
			}
			p.keys, p.values[key] = append(p.keys, key), item
		}
		p.isList = true
		return p
	}
	return parts{}
}

func itemKey(item any) string {
	fields, _ := item.(map[string]any)
	for _, name := range []string{"mountPath", "name", "containerPort"} {
		if fields[name] != nil {
			return fmt.Sprintf("[%v]", fields[name])
		}
	}
	return ""
}

func (p parts) join() any {
	if !p.isList {
		fields := map[string]any{}
		for key, value := range p.values {
			fields[key[1:]] = value
		}
		return fields
	}
	if len(p.keys) == 0 {
		return nil
	}
	items := make([]any, len(p.keys))
	for i, key := range p.keys {
		items[i] = p.values[key]
	}
	return items
}

func union(first, second []string) []string {
	return slices.Concat(first, slices.DeleteFunc(slices.Clone(second), func(key string) bool { return slices.Contains(first, key) }))
}
