package config

import (
	"cmp"
	"encoding/json"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
)

// walk turns a YAML node into the JSON value for a Go type, noting the line of each field. It
// reports and drops what the type cannot hold, so that one pass finds every error. A nil type takes anything.
func (l *loader) walk(node *yaml.Node, t reflect.Type, field string, line, depth int) any {
	node = resolveAlias(node)
	// Count the path against the text limit, because a long key is repeated in the path of everything below it.
	if l.text += len(field); !l.spend(node, depth) {
		return nil
	}
	l.file.lines[location{l.kind, field}] = line
	for t != nil && t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	isLeaf := t != nil && reflect.PointerTo(t).Implements(reflect.TypeFor[json.Unmarshaler]())
	takes := func(kinds ...reflect.Kind) bool { return t == nil || !isLeaf && slices.Contains(kinds, t.Kind()) }
	switch {
	case node.ShortTag() == "!!null":
		return nil
	case node.Kind == yaml.MappingNode && takes(reflect.Struct, reflect.Map):
		return l.mapping(node, t, field, depth)
	case node.Kind == yaml.SequenceNode && takes(reflect.Slice):
		items := make([]any, len(node.Content))
		for i, item := range node.Content {
			if items[i] = l.walk(item, element(t), fmt.Sprintf("%s[%d]", field, i), item.Line, depth+1); l.overLimit != nil {
				return nil
			}
		}
		return items
	case node.Kind == yaml.ScalarNode:
		value := scalar(node, t)
		if data, err := json.Marshal(value); err == nil && (t == nil || json.Unmarshal(data, reflect.New(t).Interface()) == nil) {
			return value
		}
	}
	l.report(severityError, line, field, "must be %s", describe(t, node))
	return nil
}

func (l *loader) mapping(node *yaml.Node, t reflect.Type, field string, depth int) map[string]any {
	var known map[string]reflect.Type
	if t != nil && t.Kind() == reflect.Struct {
		if l.fieldsOf[t] == nil {
			l.fieldsOf[t] = jsonFields(t)
		}
		known = l.fieldsOf[t]
	}
	fields, seen := map[string]any{}, map[string]int{}
	for _, pair := range l.pairs(node, depth) {
		name, line := pair.key.Value, pair.key.Line
		path := strings.TrimPrefix(field+"."+name, ".")
		if first := seen[name]; first != 0 && !pair.merged {
			l.report(severityUnknown, line, path, "is also given on line %d; merge the two, since only the later one would count", first)
		}
		if !pair.merged {
			seen[name] = line
		}
		fieldType, isKnown := known[name]
		if known == nil {
			fieldType, isKnown = element(t), true
		}
		if !isKnown {
			l.unknownField(line, path, name, known)
		}
		if l.overLimit != nil {
			return nil
		}
		delete(fields, name)
		// Unknown fields are walked too: the limits apply to them.
		if value := l.walk(pair.value, fieldType, path, line, depth+1); value != nil && (isKnown || l.keepUnknown) {
			fields[name] = value
		}
	}
	return fields
}

// unknownField reports an unknown field. The search for a hint is slow, so it is skipped after maxErrorsShown faults.
func (l *loader) unknownField(line int, path, name string, known map[string]reflect.Type) {
	var hint string
	if len(l.file.faults) < maxErrorsShown {
		hint = cmp.Or(belongsElsewhere(name, known), didYouMean(name, known))
	}
	// A misspelt setting would turn its feature off, and a misspelt label or taint would be taken off its Node.
	severity := severityUnknown
	if l.kind == configv1.KindSettings || l.kind == configv1.KindHosts {
		severity = severityError
	}
	l.report(severity, line, path, "unknown field%s", hint)
}

type pair struct {
	key, value *yaml.Node
	// merged is set for a pair from a << key, which the mapping's own pairs override.
	merged bool
}

// pairs returns a mapping's keys and values, those of least precedence first.
func (l *loader) pairs(node *yaml.Node, depth int) []pair {
	node = resolveAlias(node)
	if node.Kind != yaml.MappingNode || !l.spend(node, depth) {
		return nil
	}
	var merged, own []pair
	for i := 0; i+1 < len(node.Content); i += 2 {
		key, value := resolveAlias(node.Content[i]), node.Content[i+1]
		if !l.spend(key, depth) {
			return nil
		}
		if key.ShortTag() != "!!merge" {
			own = append(own, pair{key: key, value: value})
			continue
		}
		sources := []*yaml.Node{value}
		if list := resolveAlias(value); list.Kind == yaml.SequenceNode {
			sources = list.Content
		}
		for _, source := range slices.Backward(sources) {
			for _, p := range l.pairs(source, depth+1) {
				merged = append(merged, pair{key: p.key, value: p.value, merged: true})
			}
		}
	}
	return append(merged, own...)
}

// spend counts a node against the limits, and reports whether the walk may continue.
func (l *loader) spend(node *yaml.Node, depth int) bool {
	l.values++
	l.text += len(node.Value)
	switch {
	case l.overLimit != nil:
	case depth > maxDepth:
		l.overLimit = fmt.Errorf("line %d is nested deeper than the limit of %d levels", node.Line, maxDepth)
	case l.values > maxValues:
		l.overLimit = fmt.Errorf("with its aliases expanded, it has more than the limit of %d values", maxValues)
	case l.text > maxText:
		l.overLimit = fmt.Errorf("with its aliases expanded, it is larger than the limit of %d MiB", maxText>>20)
	}
	return l.overLimit == nil
}

func resolveAlias(node *yaml.Node) *yaml.Node {
	if node.Kind == yaml.AliasNode {
		return node.Alias
	}
	return node
}

// scalar returns a scalar's JSON value. Kubernetes reads YAML 1.1, where a plain yes or off is a boolean.
func scalar(node *yaml.Node, t reflect.Type) any {
	var (
		flag    bool
		integer int64
		number  float64
	)
	tag := node.ShortTag()
	wantsText := t != nil && t.Kind() == reflect.String
	switch {
	case (tag == "!!bool" || tag == "!!str" && node.Style == 0 && !wantsText) && node.Decode(&flag) == nil:
		return flag
	case tag == "!!int" && node.Decode(&integer) == nil:
		return integer
	case tag == "!!float" && node.Decode(&number) == nil && !math.IsInf(number, 0) && !math.IsNaN(number):
		return number
	}
	return node.Value
}

func element(t reflect.Type) reflect.Type {
	if t == nil {
		return nil
	}
	return t.Elem()
}

// jsonFields returns a struct's fields by their JSON names, with those of inlined structs.
func jsonFields(t reflect.Type) map[string]reflect.Type {
	fields := map[string]reflect.Type{}
	for _, field := range reflect.VisibleFields(t) {
		if name := jsonName(field); name != "" {
			fields[name] = field.Type
		}
	}
	return fields
}

// jsonName returns a field's JSON name, or "" if the field is inlined or not encoded.
func jsonName(field reflect.StructField) string {
	name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
	if !field.IsExported() || name == "-" {
		return ""
	}
	return name
}

// describe says what kind of value a field takes. It does not quote the given value, which may be a secret.
func describe(t reflect.Type, given *yaml.Node) string {
	switch {
	case t == nil:
		return "a plain value"
	case t == reflect.TypeFor[metav1.Duration]():
		return "a duration such as 90s, 10m or 24h"
	case t == reflect.TypeFor[metav1.Time]():
		return "a time such as 2030-01-31T12:00:00Z"
	}
	switch t.Kind() {
	case reflect.String:
		if given.Kind == yaml.ScalarNode {
			return "text; put it in quotes"
		}
		return "text, not a list or a mapping"
	case reflect.Bool:
		return "true or false, without quotes"
	case reflect.Slice:
		if t.Elem().Name() == "Arg" {
			return "a list of name and value pairs; the mapping form belongs to v1beta3"
		}
		return "a list"
	case reflect.Struct, reflect.Map:
		return "a mapping of fields"
	}
	return "a number in range, without quotes"
}
