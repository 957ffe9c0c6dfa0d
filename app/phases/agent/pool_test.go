package agent

import (
	"context"
	"errors"
	"io"
	"log"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kubeinit/kubeinit/app/internal/expect"
)

// frozenServers accept connections whether or not they answer probes. Each says its name and no more.
type frozenServers struct{ sync.Map }

func (f *frozenServers) pool() *pool {
	return &pool{log: log.New(io.Discard, "", 0), servers: map[string]*server{},
		probe: func(ctx context.Context, address string) error {
			if _, frozen := f.Load(address); frozen {
				<-ctx.Done()
			}
			return ctx.Err()
		},
		dial: func(_ context.Context, _, address string) (net.Conn, error) {
			near, far := net.Pipe()
			go func() { _, _ = io.WriteString(far, address) }()
			return near, nil
		},
	}
}

func connectTo(t *testing.T, p *pool, want string) net.Conn {
	t.Helper()
	conn, err := p.connect(t.Context())
	expect.NoError(t, err)
	name := make([]byte, 16)
	n, _ := conn.Read(name)
	expect.Equal(t, string(name[:n]), want)
	return conn
}

// closesWithin includes the last instant of d, at which the pool's timers and the deadline fire in no set order.
// It returns once the pool has done all that is due, so that the caller's next step does not race with a probe.
func closesWithin(conn net.Conn, d time.Duration) bool {
	_ = conn.SetDeadline(time.Now().Add(d))
	_, _ = conn.Read(make([]byte, 1))
	synctest.Wait()
	_, err := conn.Read(make([]byte, 1))
	return errors.Is(err, io.ErrClosedPipe)
}

func TestConnectionsLeaveAFailedServerForAReadyOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var frozen frozenServers
		p := frozen.pool()
		frozen.Store("b", true)
		p.set(t.Context(), []string{"a", "b"}, "")
		time.Sleep(time.Minute)
		conn := connectTo(t, p, "a")
		expect.Equal(t, closesWithin(conn, time.Minute), false)

		frozen.Store("a", true)
		expect.Equal(t, closesWithin(conn, time.Minute), false) // There is nowhere better.
		frozen.Delete("b")
		expect.Equal(t, closesWithin(conn, 5*time.Second), true)
		conn = connectTo(t, p, "b")

		frozen.Delete("a")
		expect.Equal(t, closesWithin(conn, time.Minute), false)
		frozen.Store("b", true) // Just after a probe, which is the worst case.
		expect.Equal(t, closesWithin(conn, 5*time.Second), true)
		connectTo(t, p, "a")
	})
}

func TestAServerThatWasIdleIsGivenUpAsSoon(t *testing.T) {
	for idle := time.Duration(0); idle < idleInterval; idle += busyInterval / 4 {
		synctest.Test(t, func(t *testing.T) {
			var frozen frozenServers
			p := frozen.pool()
			p.set(t.Context(), []string{"a"}, "endpoint")
			time.Sleep(idle)
			synctest.Wait()
			conn := connectTo(t, p, "a")
			frozen.Store("a", true)
			if !closesWithin(conn, 5*time.Second) {
				t.Errorf("a connection made %s after a probe is still open", idle)
			}
		})
	}
}

func TestAnIdleServerIsProbedLessOften(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var probes atomic.Int32
		p := new(frozenServers).pool()
		p.probe = func(context.Context, string) error {
			probes.Add(1)
			return nil
		}
		p.set(t.Context(), []string{"a"}, "")
		time.Sleep(10 * idleInterval)
		synctest.Wait()
		expect.Equal(t, probes.Swap(0), 11)
		closesWithin(connectTo(t, p, "a"), 10*busyInterval)
		expect.Equal(t, probes.Load(), 10)
	})
}

func TestTheEndpointIsALastResort(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var frozen frozenServers
		p := frozen.pool()
		p.set(t.Context(), []string{"a"}, "endpoint")
		synctest.Wait()
		for range 20 {
			connectTo(t, p, "a")
		}
		frozen.Store("a", true)
		time.Sleep(time.Minute)
		conn := connectTo(t, p, "endpoint")
		p.set(t.Context(), nil, "")
		expect.Equal(t, closesWithin(conn, time.Second), true)
		_, err := p.connect(t.Context())
		expect.Error(t, err, "no API server is known")
	})
}
