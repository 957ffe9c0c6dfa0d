//go:build linux

package lab

import (
	"errors"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
)

func TestStepBuildsOncePerInput(t *testing.T) {
	c := &Cache{dir: t.TempDir(), logf: t.Logf}
	var builds atomic.Int32
	run := func(input string) func() error {
		return func() error {
			_, err := c.step(t.Context(), "step", []string{input}, func(string) error {
				builds.Add(1)
				return nil
			})
			return err
		}
	}
	must(t, parallel(run("a"), run("a"), run("a"), run("b")))
	if n := builds.Load(); n != 2 {
		t.Errorf("%d builds for two inputs", n)
	}
}

func TestStepIsRedoneFromScratch(t *testing.T) {
	c := &Cache{dir: t.TempDir(), logf: t.Logf}
	failure := errors.New("failure")
	var partial string
	if _, err := c.step(t.Context(), "step", nil, func(dir string) error {
		partial = dir
		return failure
	}); !errors.Is(err, failure) {
		t.Fatalf("got %v", err)
	}
	// What a build that was killed would leave.
	must(t, os.MkdirAll(filepath.Join(partial, "stale"), 0o755))
	dir, err := c.step(t.Context(), "step", nil, func(dir string) error { return os.Mkdir(filepath.Join(dir, "fresh"), 0o755) })
	must(t, err)
	entries, err := os.ReadDir(dir)
	must(t, err)
	if len(entries) != 1 || entries[0].Name() != "fresh" {
		t.Errorf("the step holds %v", entries)
	}
}
