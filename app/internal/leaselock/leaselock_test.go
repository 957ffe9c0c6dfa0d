package leaselock

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

const leaseDuration = time.Minute

var errInjected = errors.New("injected failure")

// contest is a cluster whose nodes compete for one Lease.
type contest struct {
	t       *testing.T
	cluster *kube.Cluster
	store   *fake.Store
	// down fails every request while it is set.
	down atomic.Bool
}

func inContest(t *testing.T, test func(*testing.T, *contest)) {
	synctest.Test(t, func(t *testing.T) {
		c := &contest{t: t}
		c.cluster, c.store = fake.NewCluster()
		c.store.Fail = func(fake.Op, string) error {
			if c.down.Load() {
				return errInjected
			}
			return nil
		}
		test(t, c)
	})
}

func claim(node string) Lock {
	return Lock{Lease: "work", Node: node, Purpose: "work", Activity: "working", Duration: leaseDuration}
}

func (c *contest) run(lock Lock, work func(context.Context) error) error {
	return lock.Run(c.t.Context(), fake.NewHost().Host, c.cluster, work)
}

// waited returns how long a node waits for the Lease.
func (c *contest) waited(lock Lock) (waited time.Duration) {
	c.t.Helper()
	start := time.Now()
	expect.NoError(c.t, c.run(lock, func(context.Context) error {
		waited = time.Since(start)
		return nil
	}))
	return waited
}

// abandon acquires the Lease and fails, which leaves the Lease to expire.
func (c *contest) abandon(lock Lock) {
	c.t.Helper()
	expect.Error(c.t, c.run(lock, func(context.Context) error { return errInjected }), errInjected.Error())
}

func (c *contest) holder() string {
	c.t.Helper()
	lease := claim("").lease()
	_, err := c.cluster.Get(c.t.Context(), lease)
	expect.NoError(c.t, err)
	return holder(lease)
}

func (c *contest) edit(change func(*coordinationv1.LeaseSpec)) {
	c.t.Helper()
	lease := claim("").lease()
	expect.NoError(c.t, c.cluster.Edit(c.t.Context(), lease, func() error {
		change(&lease.Spec)
		return nil
	}))
}

func expectAbout(t *testing.T, got, want time.Duration) {
	t.Helper()
	if got < want || got > want+3*time.Second {
		t.Errorf("it took %s, want %s or a little more", got, want)
	}
}

func TestNodesWorkOneAtATimeForLongerThanTheLeaseLasts(t *testing.T) {
	inContest(t, func(t *testing.T, c *contest) {
		var working, finished atomic.Int32
		var nodes sync.WaitGroup
		for _, node := range []string{"a", "b", "c"} {
			nodes.Go(func() {
				err := c.run(claim(node), func(context.Context) error {
					expect.Equal(t, working.Add(1), 1)
					time.Sleep(2 * leaseDuration)
					working.Add(-1)
					return nil
				})
				if err == nil {
					finished.Add(1)
				}
			})
		}
		nodes.Wait()
		expect.Equal(t, finished.Load(), 3)
		expect.Equal(t, c.holder(), "")
	})
}

func TestAnAbandonedLeaseExpiresByTheWaitersClock(t *testing.T) {
	for _, skew := range []time.Duration{0, -time.Hour, time.Hour} {
		inContest(t, func(t *testing.T, c *contest) {
			c.abandon(claim("a"))
			c.edit(func(spec *coordinationv1.LeaseSpec) { spec.RenewTime = new(metav1.NewMicroTime(time.Now().Add(skew))) })
			expect.Equal(t, c.holder(), "a")
			expectAbout(t, c.waited(claim("b")), leaseDuration)
		})
	}
}

func TestANodeTakesItsOwnLeaseBackAtOnce(t *testing.T) {
	inContest(t, func(t *testing.T, c *contest) {
		c.abandon(claim("a"))
		expect.Equal(t, c.waited(claim("a")), 0)
	})
}

func TestAnOutageDoesNotCountAgainstTheHolder(t *testing.T) {
	inContest(t, func(t *testing.T, c *contest) {
		c.abandon(claim("a"))
		time.AfterFunc(10*time.Second, func() { c.down.Store(true) })
		time.AfterFunc(2*leaseDuration, func() { c.down.Store(false) })
		// The count restarts at the last failed request, which is up to a second before the outage ends.
		expectAbout(t, c.waited(claim("b")), 3*leaseDuration-time.Second)
	})
}

func TestNoWorkIsDoneIfTheLeaseCannotBeRead(t *testing.T) {
	inContest(t, func(t *testing.T, c *contest) {
		c.down.Store(true)
		start := time.Now()
		expect.Error(t, c.run(claim("a"), func(context.Context) error { return errors.New("the work has run") }), errInjected.Error())
		expect.Equal(t, time.Since(start), 0)
	})
}

func TestTheNextHolderInheritsTheAnnotations(t *testing.T) {
	inContest(t, func(t *testing.T, c *contest) {
		first, second := claim("a"), claim("b")
		first.Annotations = map[string]string{"peer": "https://a"}
		c.abandon(first)

		second.Inherit = func(context.Context, map[string]string) error { return errors.New("cannot clean up") }
		expect.Error(t, c.run(second, func(context.Context) error { return nil }), "cannot clean up")
		expect.Equal(t, c.holder(), "a")

		var inherited string
		second.Inherit = func(_ context.Context, annotations map[string]string) error {
			inherited = annotations["peer"]
			return nil
		}
		c.waited(second)
		expect.Equal(t, inherited, "https://a")
	})
}

func TestOnlyOneWaiterTakesAnExpiredLease(t *testing.T) {
	inContest(t, func(t *testing.T, c *contest) {
		c.abandon(claim("a"))
		slow := claim("b")
		overtake := sync.OnceFunc(func() {
			c.edit(func(spec *coordinationv1.LeaseSpec) {
				spec.HolderIdentity, spec.RenewTime = new("c"), new(metav1.NowMicro())
			})
		})
		slow.Inherit = func(context.Context, map[string]string) error {
			overtake()
			return nil
		}
		expectAbout(t, c.waited(slow), 2*leaseDuration)
	})
}

func TestWorkIsCanceledWhenTheLeaseIsLost(t *testing.T) {
	for holder, lose := range map[string]func(*contest){
		"b": func(c *contest) { c.edit(func(spec *coordinationv1.LeaseSpec) { spec.HolderIdentity = new("b") }) },
		"":  func(c *contest) { expect.NoError(c.t, claim("a").End(c.t.Context(), c.cluster)) },
	} {
		inContest(t, func(t *testing.T, c *contest) {
			start := time.Now()
			err := c.run(claim("a"), func(ctx context.Context) error {
				lose(c)
				<-ctx.Done()
				return ctx.Err()
			})
			expect.Equal(t, errors.Is(err, ErrLost), true)
			expect.Equal(t, time.Since(start), renewInterval)
			expect.Equal(t, c.holder(), holder)
		})
	}
}

func TestAFailedRenewalDoesNotCancelTheWork(t *testing.T) {
	inContest(t, func(t *testing.T, c *contest) {
		expect.NoError(t, c.run(claim("a"), func(ctx context.Context) error {
			c.down.Store(true)
			time.Sleep(leaseDuration / 2)
			c.down.Store(false)
			return ctx.Err()
		}))
	})
}

func TestEndLeavesTheLeaseOfAnother(t *testing.T) {
	inContest(t, func(t *testing.T, c *contest) {
		expect.NoError(t, claim("a").End(t.Context(), c.cluster))
		c.abandon(claim("b"))
		expect.NoError(t, claim("a").End(t.Context(), c.cluster))
		expect.Equal(t, c.holder(), "b")
	})
}
