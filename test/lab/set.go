//go:build linux

package lab

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/gofrs/flock"

	"github.com/kubeinit/kubeinit/test/lab/internal/wire"
)

// config is fixed when a set is made.
type config struct {
	IPv4, IPv6   bool
	NoPodNetwork bool
	Containerd2  bool
	Keep         bool // The set outlives the process that made it.
}

// families returns the IP versions in use, the primary one first.
func (c config) families() []family {
	switch {
	case c.IPv4 && c.IPv6:
		return []family{ipv4, ipv6}
	case c.IPv6:
		return []family{ipv6}
	default:
		return []family{ipv4}
	}
}

// Option changes a lab from the default: IPv4 only, with a pod network.
type Option func(*config)

// IPv6Only gives hosts and pods IPv6 addresses alone.
func IPv6Only() Option { return func(c *config) { c.IPv4, c.IPv6 = false, true } }

// DualStack gives hosts and pods addresses of both families, IPv4 first.
func DualStack() Option { return func(c *config) { c.IPv4, c.IPv6 = true, true } }

// NoPodNetwork leaves out the CNI configuration, so nodes stay NotReady.
func NoPodNetwork() Option { return func(c *config) { c.NoPodNetwork = true } }

// Containerd2 gives hosts containerd 2 with its default configuration, in place of Debian's 1.6.
func Containerd2() Option { return func(c *config) { c.Containerd2 = true } }

var errClosed = errors.New("the lab has been torn down")

// Set is a hub (a network bridge) with up to nine hosts on it. Sets cannot reach each other.
type Set struct {
	cache    *Cache
	dir      string
	config   config
	owner    *flock.Flock // Held while a set that is not kept is in use.
	layers   []string     // Of the hosts' root, the top one first.
	machines []*Machine

	mu     sync.RWMutex // Close holds it for writing; booting and saving logs, for reading.
	closed bool
}

// NewSet makes a set whose hosts die with this process at the latest.
func (c *Cache) NewSet(ctx context.Context, opts ...Option) (*Set, error) {
	return c.openSet(ctx, "tmp."+strings.ToLower(rand.Text()[:8]), false, opts)
}

// OpenSet opens a set that lasts until it is closed or removed. It creates the set if needed, and the options
// apply only then. The hosts get the most recently built kubeinit.
func (c *Cache) OpenSet(ctx context.Context, name string, opts ...Option) (*Set, error) {
	if err := checkSetName(name); err != nil {
		return nil, err
	}
	return c.openSet(ctx, name, true, opts)
}

var setName = regexp.MustCompile(`^[a-zA-Z0-9][a-zA-Z0-9_-]{0,31}$`)

func checkSetName(name string) error {
	if !setName.MatchString(name) {
		return fmt.Errorf("the set name %q does not match %s", name, setName)
	}
	return nil
}

func setsDir(cacheDir string) string { return filepath.Join(cacheDir, "sets") }

// lockSets keeps a sweep from seeing a set that is half made or half removed.
func lockSets(cacheDir string) (unlock func(), err error) {
	return lock(context.Background(), setsDir(cacheDir)+".lock", nil)
}

func (c *Cache) openSet(ctx context.Context, name string, keep bool, opts []Option) (*Set, error) {
	unlock, err := lockSets(c.dir)
	if err != nil {
		return nil, err
	}
	defer unlock()
	s := &Set{cache: c, dir: filepath.Join(setsDir(c.dir), name), config: config{IPv4: true, Keep: keep}}
	if exists(s.dir) {
		err = readJSON(filepath.Join(s.dir, "config.json"), &s.config)
	} else {
		err = s.create(opts)
	}
	if err != nil {
		return nil, err
	}
	s.layers = []string{c.kubernetes, c.etcd, c.debian}
	if s.config.Containerd2 {
		runtime, err := c.buildTool(ctx, "containerd", containerd2)
		if err != nil {
			return nil, err
		}
		s.layers = slices.Insert(s.layers, 0, runtime)
	}
	for n := 1; n <= maxHosts; n++ {
		s.machines = append(s.machines, newMachine(s, n))
	}
	if err := install(binaryPath(c.shim, "shim"), filepath.Join(s.binDir(), wire.Shim)); err != nil {
		return nil, err
	}
	if c.kubeinit != "" {
		if err := install(c.kubeinit, filepath.Join(s.binDir(), "kubeinit")); err != nil {
			return nil, err
		}
	}
	if _, alive := findDaemon(s.hubFile()); !alive {
		if err := s.startHub(ctx); err != nil {
			return nil, errors.Join(fmt.Errorf("starting the hub: %w", err), destroySet(s.dir))
		}
	}
	return s, nil
}

func (s *Set) create(opts []Option) error {
	for _, opt := range opts {
		opt(&s.config)
	}
	if err := os.MkdirAll(s.dir, 0o755); err != nil {
		return err
	}
	if !s.config.Keep {
		s.owner = flock.New(filepath.Join(s.dir, "owner"))
		if err := s.owner.Lock(); err != nil {
			return err
		}
	}
	return writeJSON(filepath.Join(s.dir, "config.json"), s.config)
}

func (s *Set) binDir() string { return filepath.Join(s.dir, "bin") }

// Machine returns host n, 1 to 9, whether or not it is running.
func (s *Set) Machine(n int) (*Machine, error) {
	if n < 1 || n > maxHosts {
		return nil, fmt.Errorf("there is no host %d: hosts are numbered 1 to %d", n, maxHosts)
	}
	return s.machines[n-1], nil
}

// Boot boots, in parallel, those of the numbered hosts that are not running.
func (s *Set) Boot(ctx context.Context, numbers ...int) ([]*Machine, error) {
	var machines []*Machine
	var jobs []func() error
	for _, n := range numbers {
		m, err := s.Machine(n)
		if err != nil {
			return nil, err
		}
		machines, jobs = append(machines, m), append(jobs, func() error { return m.Boot(ctx) })
	}
	return machines, parallel(jobs...)
}

// Close ends the hosts and the hub, and removes their cgroups and disks.
func (s *Set) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return nil
	}
	s.closed = true
	unlock, err := lockSets(s.cache.dir)
	if err != nil {
		return err
	}
	defer unlock()
	err = destroySet(s.dir)
	if s.owner != nil {
		err = errors.Join(err, s.owner.Close())
	}
	return err
}

// SetExists reports whether [Cache.OpenSet] has made a set of this name.
func SetExists(name string) bool {
	dir, err := CacheDir()
	return err == nil && checkSetName(name) == nil && exists(filepath.Join(setsDir(dir), name))
}

// RemoveSet removes a set that [Cache.OpenSet] made, if there is one.
func RemoveSet(name string) error {
	if err := checkSetName(name); err != nil {
		return err
	}
	dir, err := CacheDir()
	if err != nil {
		return err
	}
	unlock, err := lockSets(dir)
	if err != nil {
		return err
	}
	defer unlock()
	return destroySet(filepath.Join(setsDir(dir), name))
}

// Sweep removes the disks and cgroups of sets whose process was killed.
func (c *Cache) Sweep() error {
	unlock, err := lockSets(c.dir)
	if err != nil {
		return err
	}
	defer unlock()
	entries, err := os.ReadDir(setsDir(c.dir))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for _, e := range entries {
		dir := filepath.Join(setsDir(c.dir), e.Name())
		var cfg config
		if readJSON(filepath.Join(dir, "config.json"), &cfg) == nil && cfg.Keep {
			continue
		}
		owner := flock.New(filepath.Join(dir, "owner"))
		abandoned, err := owner.TryLock()
		if abandoned {
			c.logf("removing %s, which an earlier run left", e.Name())
			err = errors.Join(destroySet(dir), owner.Close())
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// destroySet removes a set, given only its directory. It removes the directory only after everything else is gone, so that a later
// run can try again. Mounts need no cleanup: they exist only in the hosts' namespaces.
func destroySet(dir string) error {
	jobs := []func() error{func() error {
		return poll(context.Background(), stopTimeout, 5*time.Millisecond, func() error {
			return killDaemon(filepath.Join(dir, "hub.json"))
		})
	}}
	for n := 1; n <= maxHosts; n++ {
		jobs = append(jobs, func() error { return stopHost(filepath.Join(dir, hostName(n))) })
	}
	if err := parallel(jobs...); err != nil {
		return fmt.Errorf("removing the set %s: %w", filepath.Base(dir), err)
	}
	return os.RemoveAll(dir)
}
