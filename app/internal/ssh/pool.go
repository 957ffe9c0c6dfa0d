package ssh

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
)

// sshd's defaults refuse more than 10 logins under way, and more than 10 sessions on a connection.
const (
	maxLogins   = 8
	maxSessions = 8
	// loginTimeout also covers a bastion, which ConnectTimeout does not reach.
	loginTimeout = time.Minute
)

// Pool keeps connections open for further commands, up to a limit. It is safe for concurrent use.
type Pool struct {
	dir    string
	limit  int
	logins *semaphore.Weighted

	mu sync.Mutex
	// open lists the connections, least recently used first.
	open []*connection
	made int
	// freed is closed and replaced when a connection falls idle.
	freed chan struct{}
}

// connection is an ssh master process. It exits when its stdin closes, so it never outlives this process, however this process ends.
type connection struct {
	target   Target
	socket   string
	sessions *semaphore.Weighted
	// users is guarded by the pool's lock.
	users int

	login sync.Once
	err   error
	stop  func()
	ended chan struct{}
}

// NewPool returns a pool of at most limit connections.
func NewPool(limit int) (*Pool, error) {
	if _, err := exec.LookPath("ssh"); err != nil {
		return nil, fmt.Errorf("install OpenSSH's client: %w", err)
	}
	dir, err := os.MkdirTemp("", "kubeinit")
	return &Pool{dir: dir, limit: limit, logins: semaphore.NewWeighted(maxLogins), freed: make(chan struct{})}, err
}

// Close ends all connections. No command may be running.
func (p *Pool) Close() {
	for _, c := range p.open {
		c.stop()
	}
	_ = os.RemoveAll(p.dir)
}

// Run runs a command on a host. It waits while the pool is full of connections that are in use.
func (p *Pool) Run(ctx context.Context, target Target, command Command) error {
	c, err := p.acquire(ctx, target)
	if err != nil {
		return err
	}
	defer p.release(c)
	if c.login.Do(func() { c.err = p.logIn(ctx, c) }); c.err != nil {
		return c.err
	}
	if err := c.sessions.Acquire(ctx, 1); err != nil {
		return context.Cause(ctx)
	}
	defer c.sessions.Release(1)
	return c.run(ctx, command)
}

func (p *Pool) acquire(ctx context.Context, target Target) (*connection, error) {
	for {
		c, freed := p.tryAcquire(target)
		if c != nil {
			return c, nil
		}
		select {
		case <-freed:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

func (p *Pool) tryAcquire(target Target) (*connection, <-chan struct{}) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.open = slices.DeleteFunc(p.open, (*connection).hasEnded)
	var c *connection
	if i := slices.IndexFunc(p.open, func(c *connection) bool { return c.target == target }); i >= 0 {
		c, p.open = p.open[i], slices.Concat(p.open[:i], p.open[i+1:])
	} else {
		if len(p.open) >= p.limit {
			idle := slices.IndexFunc(p.open, func(c *connection) bool { return c.users == 0 })
			if idle < 0 {
				return nil, p.freed
			}
			p.open[idle].stop()
			p.open = slices.Delete(p.open, idle, idle+1)
		}
		p.made++
		c = &connection{
			target: target, socket: filepath.Join(p.dir, strconv.Itoa(p.made)), sessions: semaphore.NewWeighted(maxSessions), stop: func() {}, ended: make(chan struct{}),
		}
	}
	c.users++
	p.open = append(p.open, c)
	return c, nil
}

func (p *Pool) release(c *connection) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if c.users--; c.users == 0 {
		close(p.freed)
		p.freed = make(chan struct{})
	}
}

func (c *connection) hasEnded() bool {
	select {
	case <-c.ended:
		return true
	default:
		return false
	}
}

// logIn starts the master. If it fails, the connection has ended.
func (p *Pool) logIn(ctx context.Context, c *connection) error {
	if err := p.logins.Acquire(ctx, 1); err != nil {
		close(c.ended)
		return context.Cause(ctx)
	}
	defer p.logins.Release(1)
	master := exec.Command("ssh", slices.Concat([]string{"-M", "-S", c.socket}, c.target.options(), []string{"--", c.target.Address, Command{Script: "exec cat"}.line()})...)
	stdout, stderr := newAfterMarker(io.Discard), &tail{}
	// A bastion's ssh outlives a master that is killed, for as long as it takes to see its stdin close.
	master.Stdout, master.Stderr, master.WaitDelay = stdout, stderr, 100*time.Millisecond
	_, err := master.StdinPipe()
	if err == nil {
		err = master.Start()
	}
	if err != nil {
		close(c.ended)
		return err
	}
	go func() {
		_ = master.Wait() // Its stderr says why.
		close(c.ended)
	}()
	c.stop = func() {
		_ = master.Process.Kill()
		<-c.ended
	}
	select {
	case <-stdout.begun:
		return nil
	case <-c.ended:
		return &ConnectionError{cmp.Or(stderr.String(), "the login shell runs no command")}
	case <-time.After(loginTimeout):
		c.stop()
		return &ConnectionError{fmt.Sprintf("the login has not finished after %s. %s", loginTimeout, stderr)}
	case <-ctx.Done():
		c.stop()
		return context.Cause(ctx)
	}
}
