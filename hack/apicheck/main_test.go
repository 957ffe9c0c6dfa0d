package main

import (
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

const (
	hostPackage = `
type Base struct{ Name string }
func (Base) Describe() string { return "" }
type File struct { Base; Path string; size int }
func (*File) Read() error { return nil }
type Files interface{ Open(string) *File }
type List[T any] struct{ Items []T }
func (List[T]) First() (first T) { return first }
const Limit = 3
`
	userPackage = `
import "example.com/m/app/util/host"
type Sink interface{ Put(host.File) }
func Write(*host.File, host.List[int]) {}
`
	aliases = `
import moved "example.com/m/app/internal/disk"
type ( Base = moved.Base; File = moved.File; Files = moved.Files; List[T any] = moved.List[T] )
const Limit = moved.Limit
`
)

// packages holds source code by its directory under app.
type packages map[string]string

func (p packages) write(t *testing.T) string {
	t.Helper()
	files := map[string]string{"go.mod": "module example.com/m\n\ngo 1.26\n"}
	for dir, code := range p {
		if code != "" {
			files["app/"+dir+"/code.go"] = "package " + filepath.Base(dir) + "\n" + code
		}
	}
	root := t.TempDir()
	for name, text := range files {
		path := filepath.Join(root, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	return root
}

func TestChanges(t *testing.T) {
	released := packages{"util/host": hostPackage, "phases/user": userPackage, "internal/helper": "func Help() {}"}
	baseline := filepath.Join(t.TempDir(), "released.txt")
	if err := run(released.write(t), baseline, true); err != nil {
		t.Fatal(err)
	}
	edited := func(from, to string) packages {
		return packages{"util/host": strings.Replace(hostPackage, from, to, 1)}
	}
	moved := func(from, to string) packages {
		return packages{"util/host": aliases, "internal/disk": strings.Replace(hostPackage, from, to, 1)}
	}
	for name, test := range map[string]struct {
		change packages
		want   string
	}{
		"a new field":                 {edited("size int", "size int; Mode int"), ""},
		"a removed internal package":  {packages{"internal/helper": ""}, ""},
		"a move behind aliases":       {moved("", ""), ""},
		"a new method of host.Files":  {edited("Open(string) *File", "Open(string) *File; Close()"), ""},
		"the same after a move":       {moved("Open(string) *File", "Open(string) *File; Close()"), ""},
		"a new method of another":     {packages{"phases/user": strings.Replace(userPackage, "Put(", "Close(); Put(", 1)}, "phases/user.Sink.Close: added"},
		"a removed package":           {packages{"phases/user": ""}, "phases/user.Write: removed"},
		"a changed constant":          {edited("Limit = 3", "Limit = 4"), "util/host.Limit: value changed"},
		"a lost promotion":            {edited("{ Base;", "{ Base Base;"), "util/host.File.Name: removed"},
		"lost comparability":          {edited("size int", "size []int"), "old is comparable, new is not"},
		"a move that loses a field":   {moved("Path string;", ""), "util/host.File.Path: removed"},
		"a move that edits a method":  {moved("Read() error", "Read(int) error"), "Read: changed"},
		"a move that edits a generic": {moved("First()", "Head()"), "First: removed"},
		"a changed parameter":         {packages{"phases/user": strings.Replace(userPackage, "*host.File", "*host.Base", 1)}, "phases/user.Write: changed"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			current := maps.Clone(released)
			maps.Copy(current, test.change)
			err := run(current.write(t), baseline, false)
			if (err == nil) != (test.want == "") || err != nil && !strings.Contains(err.Error(), test.want) {
				t.Errorf("the error is %v, want %q", err, test.want)
			}
		})
	}
}

func TestAMissingBaselineIsAnError(t *testing.T) {
	if err := run(packages{"util/host": hostPackage}.write(t), filepath.Join(t.TempDir(), "absent"), false); err == nil {
		t.Error("the check passes with nothing to compare")
	}
}
