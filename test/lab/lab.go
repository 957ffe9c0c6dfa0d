//go:build linux

package lab

import (
	"context"
	"testing"
	"time"
)

// Lab is a [Set] that belongs to a test. Its subtests may share it.
type Lab struct {
	set   *Set
	hosts map[*Machine]*Host
}

// New makes a lab with no host yet. When the test ends it is torn down, after
// its logs have been saved if the test failed.
func New(t testing.TB, opts ...Option) *Lab {
	t.Helper()
	return newLab(t, prepared(), opts)
}

// NewAt is New for hosts that have another of the [Versions], with its images and its kubeadm.
func NewAt(t testing.TB, version string, opts ...Option) *Lab {
	t.Helper()
	return newLab(t, preparedAt(t, version), opts)
}

func newLab(t testing.TB, cache *Cache, opts []Option) *Lab {
	t.Helper()
	session.mu.Lock()
	defer session.mu.Unlock()
	set, err := cache.NewSet(context.Background(), opts...)
	must(t, err)
	session.sets = append(session.sets, set)
	t.Cleanup(func() {
		if t.Failed() {
			reportLogs(set, t.Name(), t.Logf)
		}
		if err := set.Close(); err != nil {
			t.Error(err)
		}
	})
	// When `go test -timeout` strikes, no cleanup runs.
	if timed, ok := t.(interface{ Deadline() (time.Time, bool) }); ok {
		if deadline, ok := timed.Deadline(); ok {
			timer := time.AfterFunc(time.Until(deadline)-10*time.Second, func() { reportLogs(set, t.Name(), logToStderr) })
			t.Cleanup(func() { timer.Stop() })
		}
	}
	l := &Lab{set: set, hosts: map[*Machine]*Host{}}
	for _, m := range set.machines {
		l.hosts[m] = &Host{Machine: m}
	}
	return l
}

func reportLogs(set *Set, name string, logf Logf) {
	tails, dir, err := set.SaveLogs(name)
	if err != nil {
		logf("saving the hosts' logs: %v", err)
	}
	if dir != "" {
		logf("the hosts' logs end:\n%sThe whole logs are in %s", tails, dir)
	}
}

// Host returns host n, 1 to 9, and boots it on first use.
func (l *Lab) Host(t testing.TB, n int) *Host {
	t.Helper()
	return l.Hosts(t, n)[0]
}

// Hosts is like Host for several hosts, which boot in parallel.
func (l *Lab) Hosts(t testing.TB, numbers ...int) []*Host {
	t.Helper()
	var hosts []*Host
	var jobs []func() error
	for _, n := range numbers {
		m, err := l.set.Machine(n)
		must(t, err)
		h := l.hosts[m]
		hosts, jobs = append(hosts, h), append(jobs, func() error {
			h.firstBoot.Do(func() { h.bootErr = h.Boot(context.Background()) })
			return h.bootErr
		})
	}
	must(t, parallel(jobs...))
	return hosts
}

// Eventually fails the test, with check's last error, unless check returns nil in time.
func Eventually(t testing.TB, timeout time.Duration, what string, check func() error) {
	t.Helper()
	must(t, Await(context.Background(), timeout, what, check))
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
