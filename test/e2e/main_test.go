//go:build linux

// Package e2e tests kubeinit on real hosts. docs/reference/testing.md is the manual.
package e2e

import (
	"os"
	"testing"

	"github.com/kubeinit/kubeinit/test/lab"
)

func TestMain(m *testing.M) {
	if os.Getenv(holdHostVariable) != "" {
		holdHost()
	}
	os.Exit(lab.Main(m))
}
