package main

import (
	"bytes"
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
)

// module is the compiled packages of one Go module and of its dependencies.
type module struct {
	root string
	// prefix starts the import path of each package under app.
	prefix string
	public []string
	// exports holds the compiler's export data files by import path.
	exports  map[string]string
	importer types.Importer
}

func loadModule(root string) (*module, error) {
	m := &module{root: root, exports: map[string]string{}}
	m.importer = importer.ForCompiler(token.NewFileSet(), "gc", m.open)
	path, err := m.list("-m")
	if err != nil {
		return nil, err
	}
	m.prefix = path + "/app/"
	listing, err := m.list("-export", "-deps", "-f", "{{if .Export}}{{.ImportPath}} {{.Name}} {{.Export}}{{end}}", "./app/...")
	if err != nil {
		return nil, err
	}
	for line := range strings.SplitSeq(listing, "\n") {
		if fields := strings.SplitN(line, " ", 3); len(fields) == 3 {
			if m.exports[fields[0]] = fields[2]; fields[1] != "main" && m.isPublic(fields[0]) {
				m.public = append(m.public, fields[0])
			}
		}
	}
	slices.Sort(m.public)
	return m, nil
}

func (m *module) isPublic(path string) bool {
	return strings.HasPrefix(path, m.prefix) && !slices.Contains(strings.Split(path, "/"), "internal")
}

// list runs `go list` with the settings of a release build, whose cache it shares.
func (m *module) list(args ...string) (string, error) {
	var stderr bytes.Buffer
	command := exec.Command("go", append([]string{"list"}, args...)...)
	command.Dir, command.Stderr, command.Env = m.root, &stderr, append(os.Environ(), "GOOS=linux", "CGO_ENABLED=0")
	out, err := command.Output()
	if err != nil {
		return "", fmt.Errorf("go list in %s: %w\n%s", m.root, err, &stderr)
	}
	return strings.TrimSpace(string(out)), nil
}

// open opens a package's export data. It also finds a package that the released API names and that the module no longer imports.
func (m *module) open(path string) (io.ReadCloser, error) {
	file, known := m.exports[path]
	if !known {
		var err error
		if file, err = m.list("-export", "-f", "{{.Export}}", path); err != nil {
			return nil, err
		}
	}
	return os.Open(file)
}
