package app

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/kubeinit/kubeinit/app/internal/expect"
)

// changesSomething matches the names of the verbs that write.
var changesSomething = regexp.MustCompile(`^(?i:ensure|write|remove|repoint|rename|add$|edit|trustIn|clear|record|restore)`)

// eagerWrites finds calls of cmp.Or that have a write after their first argument. All arguments run, even once one has failed.
func eagerWrites(t *testing.T, name string, text []byte) (found []string) {
	files := token.NewFileSet()
	file, err := parser.ParseFile(files, name, text, parser.SkipObjectResolution)
	expect.NoError(t, err)
	for node := range ast.Preorder(file) {
		call, isCall := node.(*ast.CallExpr)
		if !isCall || types.ExprString(call.Fun) != "cmp.Or" {
			continue
		}
		for _, argument := range call.Args[1:] {
			if inner, isCall := argument.(*ast.CallExpr); isCall {
				if called := types.ExprString(inner.Fun); changesSomething.MatchString(called[strings.LastIndex(called, ".")+1:]) {
					found = append(found, files.Position(inner.Pos()).String())
				}
			}
		}
	}
	return found
}

func TestNoWriteRunsAfterAnotherHasFailed(t *testing.T) {
	expect.Equal(t, eagerWrites(t, "a.go", []byte("package a; var _ = cmp.Or(h.EnsureDir(), h.Files.WriteFile())")), []string{"a.go:1:42"})
	expect.NoError(t, filepath.WalkDir(".", func(name string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(name, ".go") {
			return err
		}
		text, err := os.ReadFile(name)
		expect.Equal(t, eagerWrites(t, name, text), nil)
		return err
	}))
}
