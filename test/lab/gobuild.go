//go:build linux

package lab

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
)

// sourceDir returns the root of the checkout that this package was built from.
func sourceDir() (string, error) {
	_, file, _, _ := runtime.Caller(0)
	dir := filepath.Join(filepath.Dir(file), "..", "..")
	if !exists(filepath.Join(dir, "go.mod")) {
		return "", errors.New("the lab needs its source tree: build it in place, without -trimpath")
	}
	return dir, nil
}

func goBuild(ctx context.Context, dir, pkg, output string) error {
	cmd := tool(ctx, "go", "build", "-o", output, pkg)
	cmd.Dir, cmd.Env = dir, append(os.Environ(), "CGO_ENABLED=0", "GOWORK=off")
	_, err := runTool(cmd)
	return err
}

// BuildProgram builds one of the checkout's packages, such as ./hack/docs, for a host to run.
func BuildProgram(ctx context.Context, pkg, output string) error {
	root, err := sourceDir()
	if err != nil {
		return err
	}
	return goBuild(ctx, root, pkg, output)
}

// buildGo builds pkg, whose sources are all in the checkout's directory tree, as
// usr/bin/NAME of a step.
func (c *Cache) buildGo(ctx context.Context, name, tree, pkg string) (string, error) {
	root, err := sourceDir()
	if err != nil {
		return "", err
	}
	tree = filepath.Join(root, tree)
	sources, err := readTree(os.DirFS(tree))
	if err != nil {
		return "", err
	}
	return c.step(ctx, name, []string{runtime.Version(), fmt.Sprint(sources)}, func(dir string) error {
		return goBuild(ctx, tree, pkg, binaryPath(dir, name))
	})
}

// binaryPath returns the path of a binary in a step's directory.
func binaryPath(step, name string) string { return filepath.Join(step, "usr/bin", name) }

// BuildKubeinit builds kubeinit from the checkout, for the sets made or opened
// afterwards. KUBEINIT_LAB_BINARY names a ready-made one to use instead.
func (c *Cache) BuildKubeinit(ctx context.Context) error {
	if given := os.Getenv("KUBEINIT_LAB_BINARY"); given != "" {
		c.kubeinit = given
		_, err := os.Stat(given)
		return err
	}
	root, err := sourceDir()
	if err != nil {
		return err
	}
	c.kubeinit = filepath.Join(c.dir, "builds", digest(root), "kubeinit")
	unlock, err := lock(ctx, c.kubeinit+".lock", nil)
	if err != nil {
		return err
	}
	defer unlock()
	return goBuild(ctx, root, "./cmd/kubeinit", c.kubeinit)
}
