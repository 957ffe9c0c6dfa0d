package main

import (
	"os"
	"path/filepath"
	"testing"

	udiff "github.com/aymanbagabas/go-udiff"
)

func TestReferencesAreCurrent(t *testing.T) {
	for path, want := range pages() {
		have, err := os.ReadFile(filepath.Join("..", "..", path))
		if err != nil {
			t.Fatal(err)
		}
		if diff := udiff.Unified(path, "the code", string(have), want); diff != "" {
			t.Errorf("%s is stale; run `go run ./hack/docs`:\n%s", path, diff)
		}
	}
}
