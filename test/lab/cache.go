//go:build linux

package lab

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"github.com/gofrs/flock"

	"github.com/kubeinit/kubeinit/test/lab/internal/cgroup"
)

// Logf receives progress lines. It may be called from several goroutines.
type Logf func(format string, args ...any)

// Cache is everything that hosts of one Kubernetes version are made from.
type Cache struct {
	dir     string
	logf    Logf
	version string
	pause   string // The sandbox image.

	// Directories of finished steps.
	debian, kubernetes, etcd, shim, store string
	images                                map[string]string // Archives by reference.

	kubeinit string // Set by BuildKubeinit.

	steps sync.Map // Its keys are the directories of all steps that have been asked for.
}

// CacheDir returns the directory that holds all that the lab builds and runs.
func CacheDir() (string, error) {
	if dir := os.Getenv("KUBEINIT_LAB_CACHE"); dir != "" {
		return filepath.Abs(dir)
	}
	dir, err := os.UserCacheDir()
	return filepath.Join(dir, "kubeinit"), err
}

// Prepare builds whatever the cache lacks for a Kubernetes version, and removes
// what killed runs left. It sets the process's umask to 022. Hosts get kubeinit
// only after [Cache.BuildKubeinit].
func Prepare(ctx context.Context, version string, logf Logf) (*Cache, error) {
	if os.Geteuid() != 0 {
		return nil, errors.New("the lab needs root")
	}
	tags, err := releaseOf(version)
	if err != nil {
		return nil, err
	}
	dir, err := CacheDir()
	if err != nil {
		return nil, err
	}
	syscall.Umask(0o022)
	// Other users must not reach the hosts' keys and set-uid binaries.
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	c := &Cache{dir: dir, logf: logf, version: version, pause: "registry.k8s.io/pause:" + tags.pause}
	if err := c.Sweep(); err != nil {
		return nil, err
	}
	if err := checkFreeDisk(dir); err != nil {
		return nil, err
	}
	var coredns, pause string
	err = parallel(
		func() (err error) { c.debian, err = c.buildDebian(ctx); return },
		func() (err error) { c.kubernetes, err = c.fetchKubernetes(ctx, version); return },
		func() (err error) {
			// One after another: each build uses every core.
			if c.shim, err = c.buildGo(ctx, "shim", "test/lab/internal", "./shim"); err != nil {
				return err
			}
			if pause, err = c.buildGo(ctx, "pause", "hack/pause", "."); err != nil {
				return err
			}
			if c.etcd, err = c.buildEtcd(ctx, tags.etcdMinor()); err != nil {
				return err
			}
			coredns, err = c.buildGo(ctx, "coredns", "hack/coredns", ".")
			return err
		})
	if err != nil {
		return nil, err
	}
	if err := c.buildImages(ctx, tags, coredns, pause); err != nil {
		return nil, err
	}
	if c.store, err = c.buildStore(ctx); err != nil {
		return nil, err
	}
	return c, nil
}

// checkFreeDisk fails at the kubelet's default eviction threshold, since the hosts' kubelets see the machine's disk.
func checkFreeDisk(dir string) error {
	var disk syscall.Statfs_t
	if err := syscall.Statfs(dir, &disk); err != nil {
		return err
	}
	if free := 100 * disk.Bavail / disk.Blocks; free < 15 {
		return fmt.Errorf("the disk of %s has %d%% free, and below 15%% the hosts' kubelets evict pods and delete images: free some space, or set KUBEINIT_LAB_CACHE", dir, free)
	}
	return nil
}

// String names the Kubernetes and cgroup versions that hosts will have.
func (c *Cache) String() string {
	return fmt.Sprintf("Kubernetes %s on cgroup v%d", c.version, cgroup.Version())
}

// step returns the cached directory that build created from these inputs, and calls build first if it is missing. The directory gets its final name
// only once it is complete. That name holds the inputs' hash, so it can serve as another step's input.
func (c *Cache) step(ctx context.Context, name string, inputs []string, build func(dir string) error) (string, error) {
	dir := filepath.Join(c.dir, "steps", name+"-"+digest(inputs...))
	c.steps.Store(dir, nil)
	if exists(dir) {
		return dir, nil
	}
	unlock, err := lock(ctx, dir+".lock", func() { c.logf("waiting for another process to build %s", name) })
	if err != nil {
		return "", err
	}
	defer unlock()
	if exists(dir) {
		return dir, nil
	}
	c.logf("building %s", name)
	start, partial := time.Now(), dir+".partial"
	if err := os.RemoveAll(partial); err != nil {
		return "", err
	}
	if err := os.Mkdir(partial, 0o755); err != nil {
		return "", err
	}
	if err := build(partial); err != nil {
		return "", errors.Join(fmt.Errorf("building %s: %w", name, err), os.RemoveAll(partial))
	}
	c.logf("built %s in %s", name, time.Since(start).Round(100*time.Millisecond))
	return dir, os.Rename(partial, dir)
}

// lock takes a file lock, and calls onWait, if not nil, when it has to wait.
func lock(ctx context.Context, path string, onWait func()) (unlock func(), err error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return nil, err
	}
	l := flock.New(path)
	held, err := l.TryLock()
	if err == nil && !held {
		if onWait != nil {
			onWait()
		}
		_, err = l.TryLockContext(ctx, 50*time.Millisecond)
	}
	if err != nil {
		return nil, fmt.Errorf("locking %s: %w", path, err)
	}
	return func() { _ = l.Close() }, nil
}

func digest(inputs ...string) string {
	return fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%q", inputs)))[:12]
}

// readTree returns the content of every file in a tree, by path.
func readTree(tree fs.FS) (map[string]string, error) {
	files := map[string]string{}
	return files, fs.WalkDir(tree, ".", func(path string, d fs.DirEntry, err error) error {
		if err != nil || d.IsDir() {
			return err
		}
		content, err := fs.ReadFile(tree, path)
		files[path] = string(content)
		return err
	})
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// parallel runs every job to its end and returns all their errors.
func parallel(jobs ...func() error) error {
	errs := make([]error, len(jobs))
	var wg sync.WaitGroup
	for i, job := range jobs {
		wg.Go(func() { errs[i] = job() })
	}
	wg.Wait()
	return errors.Join(errs...)
}
