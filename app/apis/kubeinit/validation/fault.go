// Package validation finds every error in a defaulted configuration. No message quotes a secret.
package validation

import (
	"fmt"
	"path"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Fault is something wrong with one field.
type Fault struct {
	// Kind is the kind of the document that holds the field.
	Kind string
	// Field is a path such as apiServer.extraArgs[2].name.
	Field   string
	Message string
	// Warning marks an error that does not stop a run.
	Warning bool
}

// checker gathers the errors of one document.
type checker struct {
	kind   string
	faults []Fault
}

func (c *checker) fail(field, format string, args ...any) {
	c.faults = append(c.faults, Fault{Kind: c.kind, Field: field, Message: fmt.Sprintf(format, args...)})
}

func (c *checker) warn(field, format string, args ...any) {
	c.fail(field, format, args...)
	c.faults[len(c.faults)-1].Warning = true
}

// check records err, if any, and reports whether the field is valid.
func (c *checker) check(field string, err error) bool {
	if err != nil {
		c.fail(field, "%s", strings.ReplaceAll(err.Error(), "\n", "; "))
	}
	return err == nil
}

func (c *checker) absolutePath(field, value string) {
	if !path.IsAbs(value) {
		c.fail(field, "%q must be an absolute path", value)
	}
}

func (c *checker) positive(field string, d *metav1.Duration) {
	if d != nil && d.Duration <= 0 {
		c.fail(field, "must be longer than 0s")
	}
}

func oneOf[T ~string](c *checker, field string, value T, allowed ...T) {
	if !slices.Contains(allowed, value) {
		names := make([]string, len(allowed))
		for i, name := range allowed {
			names[i] = string(name)
		}
		c.fail(field, "%q is not one of %s", value, strings.Join(slices.DeleteFunc(names, func(n string) bool { return n == "" }), ", "))
	}
}

func at(field string, index int) string { return fmt.Sprintf("%s[%d]", field, index) }
