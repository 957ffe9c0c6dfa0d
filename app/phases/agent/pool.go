package agent

import (
	"cmp"
	"context"
	"errors"
	"io"
	"log"
	"maps"
	"math/rand/v2"
	"net"
	"slices"
	"sync"
	"time"
)

const (
	// A server that carries connections is given up at most 2*(busyInterval+probeTimeout) after it has failed.
	busyInterval  = time.Second
	idleInterval  = 3 * time.Second
	probeTimeout  = 1500 * time.Millisecond
	failuresToEnd = 2
	dialTimeout   = time.Second
)

// pool is the API servers, with what is known of their health and the connections to each.
type pool struct {
	// probe fails unless the server at an address is ready.
	probe func(ctx context.Context, address string) error
	dial  func(ctx context.Context, network, address string) (net.Conn, error)
	log   *log.Logger

	mu      sync.Mutex
	servers map[string]*server
}

type server struct {
	address string
	// lastResort marks the cluster's endpoint, which is tried last because it may itself forward to a failed server.
	lastResort bool
	stop       context.CancelFunc

	ready    bool
	failures int
	open     map[*connection]bool
}

// rank is lower for a server that is to be tried sooner.
func (s *server) rank() int {
	switch {
	case s.ready && !s.lastResort:
		return 0
	case s.ready:
		return 1
	}
	return 2 + min(s.failures, failuresToEnd)
}

// set replaces the pool's servers, and probes each until it is dropped or ctx ends. Connections to a dropped server are closed.
func (p *pool) set(ctx context.Context, addresses []string, endpoint string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	wanted := slices.DeleteFunc(append(slices.Clone(addresses), endpoint), func(address string) bool { return address == "" })
	for address, s := range p.servers {
		if !slices.Contains(wanted, address) {
			s.stop()
			s.closeAll()
			delete(p.servers, address)
		}
	}
	for _, address := range wanted {
		if p.servers[address] == nil {
			watching, stop := context.WithCancel(ctx)
			s := &server{address: address, stop: stop, open: map[*connection]bool{}}
			p.servers[address] = s
			go p.watch(watching, s)
		}
		p.servers[address].lastResort = !slices.Contains(addresses, address)
	}
}

func (p *pool) watch(ctx context.Context, s *server) {
	for {
		probing, cancel := context.WithTimeout(ctx, probeTimeout)
		err := p.probe(probing, s.address)
		if cancel(); ctx.Err() != nil {
			return
		}
		// A server that gets a connection meanwhile is probed sooner, without waiting for the rest of idleInterval.
		for left := p.note(s, err); left > 0; left -= busyInterval {
			select {
			case <-time.After(busyInterval):
			case <-ctx.Done():
				return
			}
			if p.inUse(s) {
				break
			}
		}
	}
}

func (p *pool) inUse(s *server) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(s.open) > 0
}

// note records the result of a probe, and returns the time until the next.
func (p *pool) note(s *server, err error) time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	if s.failures++; err == nil {
		if s.failures = 0; !s.ready {
			p.log.Printf("%s is ready", s.address)
		}
		s.ready = true
	} else if s.failures == failuresToEnd {
		s.ready = false
		p.log.Printf("%s has failed: %v", s.address, err)
	}
	// With nowhere better to go, a slow server is better than none.
	alternative := slices.ContainsFunc(slices.Collect(maps.Values(p.servers)), func(other *server) bool { return other.ready && other.failures == 0 })
	for _, other := range p.servers {
		if other.failures >= failuresToEnd && alternative {
			other.closeAll()
		}
	}
	if s.failures == 1 || len(s.open) > 0 || !alternative {
		return busyInterval
	}
	return idleInterval
}

func (s *server) closeAll() {
	for c := range s.open {
		_ = c.Conn.Close()
	}
	clear(s.open)
}

// connection is a connection to a server, which the pool may close.
type connection struct {
	net.Conn
	forget func()
}

func (c *connection) Close() error {
	c.forget()
	return c.Conn.Close()
}

// connect tries the servers that are ready in a random order, which spreads the nodes over them, and then the others.
func (p *pool) connect(ctx context.Context) (net.Conn, error) {
	p.mu.Lock()
	servers := slices.Collect(maps.Values(p.servers))
	rand.Shuffle(len(servers), func(i, j int) { servers[i], servers[j] = servers[j], servers[i] })
	slices.SortStableFunc(servers, func(a, b *server) int { return cmp.Or(a.rank()-b.rank(), a.failures-b.failures) })
	p.mu.Unlock()
	err := errors.New("no API server is known")
	for _, s := range servers {
		dialing, cancel := context.WithTimeout(ctx, dialTimeout)
		var conn net.Conn
		conn, err = p.dial(dialing, "tcp", s.address)
		if cancel(); err == nil {
			return p.track(s, conn), nil
		}
	}
	return nil, err
}

func (p *pool) track(s *server, conn net.Conn) net.Conn {
	p.mu.Lock()
	defer p.mu.Unlock()
	c := &connection{Conn: conn}
	c.forget = func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(s.open, c)
	}
	s.open[c] = true
	return c
}

// serve passes each connection on to a server, until the listener is closed. It sees only TLS.
func (p *pool) serve(ctx context.Context, listener net.Listener) {
	for {
		client, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			p.log.Print(err)
			time.Sleep(busyInterval)
			continue
		}
		go func() {
			defer func() { _ = client.Close() }()
			upstream, err := p.connect(ctx)
			if err != nil {
				return
			}
			// Either end closes both: HTTP has no use for a half-open connection.
			go func() {
				_, _ = io.Copy(upstream, client)
				_ = upstream.Close()
			}()
			_, _ = io.Copy(client, upstream)
		}()
	}
}
