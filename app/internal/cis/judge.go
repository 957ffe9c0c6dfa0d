package cis

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
)

// Test judges a setting's value, as text. The items of a list have commas between them.
type Test struct {
	// want completes "it must ...".
	want   string
	passes func(value string) bool
	// mayBeUnset means that the component's own default passes. isList means that a repeated flag adds to the value.
	mayBeUnset, isList bool
}

func (t Test) optional() Test {
	t.mayBeUnset = true
	return t
}

func (t Test) required() Test {
	t.mayBeUnset = false
	return t
}

func items(list string) []string { return strings.Split(list, ",") }

var (
	isSet       = Test{want: "be set", passes: func(string) bool { return true }}
	isUnset     = Test{want: "not be set", passes: func(string) bool { return false }}.optional()
	onLocalhost = Test{want: "be on 127.0.0.1", passes: func(value string) bool { return strings.HasPrefix(value+":", "127.0.0.1:") }}.optional()
)

func is(want string) Test {
	return Test{want: "be " + want, passes: func(value string) bool { return value == want }}
}

func atLeast(least int) Test {
	return Test{want: fmt.Sprint("be at least ", least), passes: func(value string) bool {
		number, err := strconv.Atoi(value)
		return err == nil && number >= least
	}}
}

func lists(item string) Test {
	return Test{want: "include " + item, isList: true, passes: func(value string) bool { return slices.Contains(items(value), item) }}
}

func lacks(item string) Test {
	return Test{want: "not have " + item, isList: true, passes: func(value string) bool { return !slices.Contains(items(value), item) }}.optional()
}

// among returns a Test that allows only the given cipher suites. It also accepts the longer names of the ChaCha20 suites.
func among(suites string) Test {
	return Test{want: "list only ECDHE suites with AES-GCM or ChaCha20", isList: true, passes: func(value string) bool {
		return !slices.ContainsFunc(items(strings.ReplaceAll(value, "POLY1305_SHA256", "POLY1305")), func(suite string) bool { return !slices.Contains(items(suites), suite) })
	}}
}

// Inputs are a component's flags and its configuration file, which may be nil.
type Inputs struct {
	Args     []v1beta4.Arg
	Document kubeinit.Document
}

// Value returns the rule's setting, or "" if it is not set, and its name as a person would write it.
func (r Rule) Value(in Inputs) (value, name string) {
	var values []string
	for _, arg := range in.Args {
		if arg.Name == r.Flag {
			values = append(values, arg.Value)
		}
	}
	if !r.Test.isList {
		values = values[max(len(values)-1, 0):]
	}
	if len(values) > 0 || r.Field == "" {
		return strings.Join(values, ","), "--" + r.Flag
	}
	field, _, _ := unstructured.NestedFieldNoCopy(in.Document, strings.Split(r.Field, ".")...)
	return fieldText(field), r.Field
}

func fieldText(field any) string {
	switch field := field.(type) {
	case nil:
		return ""
	case float64:
		return strconv.FormatFloat(field, 'f', -1, 64)
	case []any:
		var texts []string
		for _, item := range field {
			texts = append(texts, fieldText(item))
		}
		return strings.Join(texts, ",")
	}
	return fmt.Sprint(field)
}

// Judge returns an error that says how the inputs break the rule, or nil if they pass.
func (r Rule) Judge(in Inputs) error {
	switch value, name := r.Value(in); {
	case value == "" && !r.Test.mayBeUnset && r.Test.want == isSet.want:
		return fmt.Errorf("%s is not set", name)
	case value == "" && !r.Test.mayBeUnset:
		return fmt.Errorf("%s is not set, and must %s", name, r.Test.want)
	case value != "" && !r.Test.passes(value):
		return fmt.Errorf("%s is %s, and must %s", name, value, r.Test.want)
	}
	return nil
}
