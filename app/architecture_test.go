package app

import (
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/kubeinit/kubeinit/app/internal/expect"
)

const module = "github.com/kubeinit/kubeinit/app/"

// source is what the code of each package, tests aside, imports and names. Paths are relative to app.
type source struct{ imports, names map[string][]string }

func parse(t *testing.T, files fs.FS) source {
	s := source{map[string][]string{}, map[string][]string{}}
	expect.NoError(t, fs.WalkDir(files, ".", func(name string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(name, ".go") || strings.HasSuffix(name, "_test.go") {
			return err
		}
		text, err := fs.ReadFile(files, name)
		expect.NoError(t, err)
		file, err := parser.ParseFile(token.NewFileSet(), name, text, parser.SkipObjectResolution)
		expect.NoError(t, err)
		pkg := path.Dir(name)
		for node := range ast.Preorder(file) {
			switch node := node.(type) {
			case *ast.ImportSpec:
				s.imports[pkg] = append(s.imports[pkg], strings.TrimPrefix(strings.Trim(node.Path.Value, `"`), module))
			case *ast.Ident:
				s.names[pkg] = append(s.names[pkg], node.Name)
			}
		}
		return nil
	}))
	return s
}

// reach returns all that a package imports, itself or through packages of this module.
func (s source) reach(pkg string) []string {
	reached := []string{pkg}
	for i := 0; i < len(reached); i++ {
		for _, imported := range s.imports[reached[i]] {
			if !slices.Contains(reached, imported) {
				reached = append(reached, imported)
			}
		}
	}
	return reached[1:]
}

func under(pkg string, roots ...string) bool {
	return slices.ContainsFunc(roots, func(root string) bool { return pkg == root || strings.HasPrefix(pkg, root+"/") })
}

func (s source) violations() []string {
	forbidden := map[string][]string{
		"cmd":             {"internal/fake", "internal/expect", "internal/property"}, // These are for tests alone.
		"phases":          {"internal/ops", "internal/plan", "internal/node", "cmd"},
		"apis":            {"internal", "cmd", "phases"},
		"util":            {"internal", "cmd", "phases", "apis"},
		"util/token":      {"github.com/spf13/cobra", "k8s.io/cli-runtime", "k8s.io/kubectl"},
		"phases/workflow": {"github.com/spf13/cobra", "phases"},
	}
	var found []string
	for pkg, names := range s.names {
		for root, banned := range forbidden {
			for _, imported := range s.reach(pkg) {
				if under(pkg, root) && under(imported, banned...) {
					found = append(found, pkg+" imports "+imported)
				}
			}
		}
		for _, name := range []string{"InitConfiguration", "JoinConfiguration"} {
			if under(pkg, "phases") && slices.Contains(names, name) {
				found = append(found, pkg+" names "+name)
			}
		}
	}
	slices.Sort(found)
	return slices.Compact(found)
}

func TestArchitecture(t *testing.T) {
	s := parse(t, os.DirFS("."))
	expect.Equal(t, s.violations(), nil)
	expect.Contains(t, strings.Join(s.reach("cmd"), " "), "phases/workflow", "util/token", "github.com/spf13/cobra")
}

func TestEachRuleCanFail(t *testing.T) {
	files := fstest.MapFS{}
	for pkg, code := range map[string]string{
		"cmd":             `import "@internal/fake"`,
		"phases/a":        `import "@cmd/flags"; var _ v1beta4.InitConfiguration`,
		"phases/b":        `func f(*JoinConfiguration)`,
		"phases/workflow": `import "@phases/b"`,
		"apis/a":          `import "@phases/b"`,
		"util/a":          `import "@apis/b"`,
		"util/kube":       `import "github.com/spf13/cobra"`,
		"util/token/a":    `import ("@util/kube"; "@util/b")`,
		"util/b":          `import "@phases/b"`,
	} {
		files[pkg+"/code.go"] = &fstest.MapFile{Data: []byte("package p; " + strings.ReplaceAll(code, "@", module))}
	}
	expect.Equal(t, parse(t, files).violations(), []string{
		"apis/a imports phases/b",
		"cmd imports internal/fake",
		"phases/a imports cmd/flags",
		"phases/a names InitConfiguration",
		"phases/b names JoinConfiguration",
		"phases/workflow imports phases/b",
		"util/a imports apis/b",
		"util/b imports phases/b",
		"util/token/a imports github.com/spf13/cobra",
		"util/token/a imports phases/b",
	})
}
