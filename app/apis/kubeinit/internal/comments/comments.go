// Package comments reads the comments of the configuration's types.
package comments

import (
	"embed"
	"go/ast"
	"go/parser"
	"go/token"
	"strings"
)

// Of returns the comments of the types in some Go files and of their fields, under names such as Networking and Networking.PodSubnet.
func Of(sources embed.FS) map[string]string {
	descriptions := map[string]string{}
	note := func(name string, comment *ast.CommentGroup) {
		descriptions[name] = strings.Join(strings.Fields(comment.Text()), " ")
	}
	// The sources are part of the binary and have been compiled, so nothing here can fail.
	files, _ := sources.ReadDir(".")
	for _, file := range files {
		source, _ := sources.ReadFile(file.Name())
		parsed, _ := parser.ParseFile(token.NewFileSet(), file.Name(), source, parser.ParseComments)
		for _, declaration := range parsed.Decls {
			general, ok := declaration.(*ast.GenDecl)
			if !ok || general.Tok != token.TYPE {
				continue
			}
			spec := general.Specs[0].(*ast.TypeSpec)
			note(spec.Name.Name, general.Doc)
			if fields, ok := spec.Type.(*ast.StructType); ok {
				for _, field := range fields.Fields.List {
					for _, name := range field.Names {
						note(spec.Name.Name+"."+name.Name, field.Doc)
					}
				}
			}
		}
	}
	return descriptions
}
