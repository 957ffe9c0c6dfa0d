//go:build linux

package lab

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"testing"
)

// machineLock lets one cluster test process run at a time. Two would starve
// each other of processor time, and fail on timeouts.
const machineLock = "/run/lock/kubeinit-lab.lock"

// session is what Main shares with the tests.
var session struct {
	cache *Cache

	mu   sync.Mutex
	sets []*Set
}

// Main runs the cluster tests, for TestMain, and returns the exit code. Without
// root it skips them, which is a failure if CI is set.
func Main(m *testing.M) int {
	if os.Geteuid() != 0 {
		logToStderr("CLUSTER TESTS SKIPPED: they need root")
		if os.Getenv("CI") != "" {
			logToStderr("CI is set, so that is a failure")
			return 1
		}
		return 0
	}
	code, err := runTests(m)
	if err != nil {
		logToStderr("%v", err)
		return max(code, 1)
	}
	return code
}

func runTests(m *testing.M) (int, error) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	// On Ctrl-C, `go test` may exit first. A write to its closed pipe must not end the teardown.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	unlock, err := lock(ctx, machineLock, func() { logToStderr("waiting for another run of the cluster tests to end") })
	if err != nil {
		return 1, err
	}
	defer unlock()
	if session.cache, err = Prepare(ctx, KubernetesVersion, logToStderr); err != nil {
		return 1, err
	}
	if err := session.cache.BuildKubeinit(ctx); err != nil {
		return 1, err
	}
	logToStderr("%s", session.cache)

	done := make(chan int, 1)
	go func() { done <- m.Run() }()
	var code int
	select {
	case code = <-done:
	case <-ctx.Done():
		code, err = 130, errors.New("interrupted")
	}
	// Never unlocked: a test that is still running must not make another lab.
	session.mu.Lock()
	for _, s := range session.sets {
		err = errors.Join(err, s.Close())
	}
	return code, err
}

func logToStderr(format string, args ...any) { fmt.Fprintf(os.Stderr, "lab: "+format+"\n", args...) }

func prepared() *Cache {
	if session.cache == nil {
		panic("lab: TestMain must call lab.Main")
	}
	return session.cache
}

// Full skips a long test unless KUBEINIT_TEST_FULL is 1.
func Full(t testing.TB) {
	t.Helper()
	if os.Getenv("KUBEINIT_TEST_FULL") != "1" {
		t.Skip("a long test: `make test-full` runs it")
	}
}

// ImageArchive returns the path of one of the hosts' images as a tar file in OCI
// layout. It panics if there is no such image.
func ImageArchive(ref string) string {
	path, err := prepared().ImageArchive(ref)
	if err != nil {
		panic(err)
	}
	return path
}

// Registry is [Cache.Registry] for tests. Serve it on a [Host.Listen] listener.
func Registry() http.Handler { return prepared().Registry() }

// RegistryAt is Registry for the images of another of the [Versions].
func RegistryAt(t testing.TB, version string) http.Handler {
	t.Helper()
	return preparedAt(t, version).Registry()
}

func preparedAt(t testing.TB, version string) *Cache {
	t.Helper()
	cache, err := Prepare(t.Context(), version, t.Logf)
	must(t, err)
	cache.kubeinit = prepared().kubeinit
	return cache
}

// Programs is [Cache.Programs] for tests.
func Programs(t testing.TB, version string) string {
	t.Helper()
	dir, err := prepared().Programs(context.Background(), version)
	must(t, err)
	return dir
}
