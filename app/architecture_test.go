package app

import (
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path"
	"regexp"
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

// layers lists the parts of app from the top. A package may import only its own layer and those below.
var layers = [][]string{
	{"cmd"},
	{"internal/ops"},
	{"internal/plan", "internal/cluster", "internal/remote"},
	{"internal/node", "internal/configfile"},
	{"phases", "internal/staticpod", "internal/podmanifest", "internal/leaselock", "internal/readyz", "internal/encryption", "internal/flagfiles", "internal/schedule",
		"internal/artifact", "internal/bundle", "internal/hardening"},
	{"internal/failure"},
	{"apis", "internal/cis"},
	{"util"},
	{"internal/journal", "internal/period", "internal/vip", "internal/ssh"},
}

// forTests are above every layer, so the product cannot import them.
var forTests = []string{"internal/fake", "internal/expect", "internal/property"}

// layerOf returns -1 for a package that is in no layer.
func layerOf(pkg string) int {
	return slices.IndexFunc(layers, func(roots []string) bool { return under(pkg, roots...) })
}

func (s source) violations() []string {
	commandLine := []string{"github.com/spf13/cobra", "github.com/spf13/pflag"}
	// These hold through other packages too.
	forbidden := map[string][]string{
		"util/token":           {"github.com/spf13/cobra", "k8s.io/cli-runtime", "k8s.io/kubectl"},
		"phases/workflow":      {"github.com/spf13/cobra", "phases"},
		"apis/kubeinit/output": {"apis", "util", "k8s.io/client-go"},
	}
	var found []string
	for pkg, names := range s.names {
		if under(pkg, forTests...) {
			continue
		}
		if layerOf(pkg) < 0 {
			found = append(found, pkg+" is in no layer")
		}
		for _, imported := range s.imports[pkg] {
			upward := layerOf(imported) >= 0 && layerOf(imported) < layerOf(pkg) || under(imported, forTests...)
			// util/kube has the released -o flag.
			if upward || under(imported, commandLine...) && !under(pkg, "cmd", "util/kube") {
				found = append(found, pkg+" imports "+imported)
			}
		}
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
		"cmd":                     `import "@internal/fake"`,
		"internal/ops/a":          `import ("github.com/spf13/pflag"; "@internal/plan")`,
		"internal/plan":           `import "@internal/ops/b"`,
		"internal/node":           `import "@internal/plan"`,
		"internal/new":            `import "fmt"`,
		"phases/c":                `import "@internal/node"`,
		"apis/kubeinit/output/v1": `import "@util/c"`,
		"phases/a":                `import "@cmd/flags"; var _ v1beta4.InitConfiguration`,
		"phases/b":                `func f(*JoinConfiguration)`,
		"phases/workflow":         `import "@phases/b"`,
		"apis/a":                  `import "@phases/b"`,
		"util/a":                  `import "@apis/b"`,
		"util/kube":               `import "github.com/spf13/cobra"`,
		"util/token/a":            `import ("@util/kube"; "@util/b")`,
		"util/b":                  `import "@phases/b"`,
	} {
		files[pkg+"/code.go"] = &fstest.MapFile{Data: []byte("package p; " + strings.ReplaceAll(code, "@", module))}
	}
	expect.Equal(t, parse(t, files).violations(), []string{
		"apis/a imports phases/b",
		"apis/kubeinit/output/v1 imports util/c",
		"cmd imports internal/fake",
		"internal/new is in no layer",
		"internal/node imports internal/plan",
		"internal/ops/a imports github.com/spf13/pflag",
		"internal/plan imports internal/ops/b",
		"phases/a imports cmd/flags",
		"phases/a names InitConfiguration",
		"phases/b names JoinConfiguration",
		"phases/c imports internal/node",
		"phases/workflow imports phases/b",
		"util/a imports apis/b",
		"util/b imports phases/b",
		"util/token/a imports github.com/spf13/cobra",
	})
}

// A package outside an internal directory is public, and so must have been listed on purpose.
func TestPublicPackagesAreListed(t *testing.T) {
	page, err := os.ReadFile("../docs/reference/library.md")
	expect.NoError(t, err)
	var listed, public []string
	for _, row := range regexp.MustCompile("(?m)^\\| `(\\w+/)` \\| `(.*)` \\|$").FindAllStringSubmatch(string(page), -1) {
		for name := range strings.SplitSeq(row[2], "`, `") {
			listed = append(listed, row[1]+name)
		}
	}
	for pkg := range parse(t, os.DirFS(".")).names {
		if pkg != "cmd" && !slices.Contains(strings.Split(pkg, "/"), "internal") {
			public = append(public, pkg)
		}
	}
	expect.Equal(t, slices.Sorted(slices.Values(listed)), slices.Sorted(slices.Values(public)))
}
