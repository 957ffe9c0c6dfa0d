//go:build linux

package lab

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// buildStore imports the images on one host, and keeps containerd's state for
// every later host to start from.
func (c *Cache) buildStore(ctx context.Context) (string, error) {
	archives := slices.Sorted(maps.Values(c.images))
	inputs := []string{filepath.Base(c.debian), containerd2Sandbox}
	for _, archive := range archives {
		inputs = append(inputs, filepath.Base(filepath.Dir(archive)))
	}
	return c.step(ctx, "image-store", inputs, func(dir string) (err error) {
		set, err := c.NewSet(ctx, NoPodNetwork())
		if err != nil {
			return err
		}
		defer func() { err = errors.Join(err, set.Close()) }()
		machines, err := set.Boot(ctx, 1)
		if err != nil {
			return err
		}
		m := machines[0]
		version, err := m.Output(ctx, "kubelet", "--version")
		if err != nil {
			return err
		}
		if !strings.Contains(version, c.version) {
			return fmt.Errorf("the kubelet is %s, not %s", strings.TrimSpace(version), c.version)
		}
		for _, archive := range archives {
			if err := m.importImage(ctx, archive); err != nil {
				return err
			}
		}
		if c.pause != containerd2Sandbox {
			if _, err := m.Output(ctx, "ctr", "--namespace", "k8s.io", "images", "tag", c.pause, containerd2Sandbox); err != nil {
				return err
			}
		}
		if _, err := m.Output(ctx, "systemctl", "stop", "containerd"); err != nil {
			return err
		}
		return os.Rename(filepath.Join(m.disk(), "var/lib/containerd"), filepath.Join(dir, "containerd"))
	})
}

func (m *Machine) importImage(ctx context.Context, archive string) error {
	f, err := os.Open(archive)
	if err != nil {
		return err
	}
	defer func() { _ = f.Close() }()
	return m.feed(ctx, f, "ctr", "--namespace", "k8s.io", "images", "import", "-")
}

// cloneStore copies containerd's state by hard links. Only its databases are
// ever changed in place, so only they are really copied.
func cloneStore(from, to string) error {
	return filepath.WalkDir(from, func(path string, d fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		info, err := d.Info()
		if err != nil {
			return err
		}
		target := to + strings.TrimPrefix(path, from)
		switch {
		case d.IsDir():
			if err := os.MkdirAll(target, 0o755); err != nil {
				return err
			}
			return os.Chmod(target, info.Mode())
		case filepath.Ext(path) == ".db":
			return copyFile(path, target, info.Mode())
		default:
			return os.Link(path, target)
		}
	})
}
