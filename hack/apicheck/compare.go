package main

import (
	"errors"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/exp/apidiff"
)

var (
	// changingConstant matches a new value of a constant that is meant to change between releases.
	changingConstant = regexp.MustCompile(`^(Util_release_(Default|NewestMinor)|Cmd_InterruptedMessage): value changed `)
	// growingInterface matches the types that may gain methods, as docs/reference/library.md says.
	growingInterface = regexp.MustCompile(`^Util_(host|kube|etcd)_[A-Z]`)
	flatName         = regexp.MustCompile(`\b([A-Za-z][a-z0-9_]*)_([A-Za-z][A-Za-z0-9]*)\b`)
)

// compare returns the incompatible changes between two outlines.
func (m *module) compare(releasedText, currentText string) (broken []string, err error) {
	released, err := m.check(releasedText)
	if err != nil {
		return nil, fmt.Errorf("the released API does not compile with today's dependencies: %w", err)
	}
	if released.Scope().Len() == 0 {
		return nil, errors.New("the released API is empty")
	}
	current, err := m.check(currentText)
	if err != nil {
		return nil, fmt.Errorf("the outline of today's API does not compile: %w", err)
	}
	allowed := allowedMethods(current)
	for _, change := range apidiff.Changes(released, current).Changes {
		if !change.Compatible && !changingConstant.MatchString(change.Message) && !slices.Contains(allowed, change.Message) {
			broken = append(broken, flatName.ReplaceAllStringFunc(change.Message, readable))
		}
	}
	return broken, nil
}

// allowedMethods returns the messages that apidiff prints when a growingInterface gains a method, wherever that interface is now defined.
func allowedMethods(current *types.Package) (messages []string) {
	for _, name := range current.Scope().Names() {
		if methods, ok := current.Scope().Lookup(name).Type().Underlying().(*types.Interface); ok && growingInterface.MatchString(name) {
			for method := range methods.Methods() {
				receiver := types.TypeString(method.Signature().Recv().Type(), types.RelativeTo(current))
				messages = append(messages, receiver+"."+method.Name()+": added")
			}
		}
	}
	return messages
}

// readable turns Util_host_File into util/host.File.
func readable(flat string) string {
	parts := flatName.FindStringSubmatch(flat)
	return strings.ToLower(strings.ReplaceAll(parts[1], "_", "/")) + "." + parts[2]
}

// check compiles an outline.
func (m *module) check(outline string) (*types.Package, error) {
	files := token.NewFileSet()
	file, err := parser.ParseFile(files, "api.go", outline, parser.SkipObjectResolution)
	if err != nil {
		return nil, err
	}
	pkg, err := (&types.Config{Importer: m.importer, IgnoreFuncBodies: true}).Check("api", files, []*ast.File{file}, nil)
	if err != nil {
		return nil, err
	}
	for _, name := range pkg.Scope().Names() {
		if named, ok := pkg.Scope().Lookup(name).Type().(*types.Named); ok && named.Obj().Pkg() == pkg {
			embed(named)
		}
	}
	return pkg, nil
}

// embed turns the fields that have embeddedTag into embedded ones.
func embed(named *types.Named) {
	written, ok := named.Underlying().(*types.Struct)
	if !ok {
		return
	}
	fields := slices.Collect(written.Fields())
	for i, field := range fields {
		if written.Tag(i) == embeddedTag {
			fields[i] = types.NewField(field.Pos(), field.Pkg(), field.Name(), field.Type(), true)
		}
	}
	named.SetUnderlying(types.NewStruct(fields, nil))
}
