//go:build linux

package lab

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/kubeinit/kubeinit/test/lab/internal/wire"
)

// Result is how a command ended.
type Result struct {
	Stdout, Stderr string
	ExitCode       int           // 128 plus the signal's number, if one ended it.
	Elapsed        time.Duration // Without the time taken to enter the host.
	PeakRSS        int64         // Bytes, of the command or its largest child.
}

// Process is a command that runs in a host.
type Process struct {
	real   *os.Process
	done   chan struct{}
	result Result

	mu                       sync.Mutex
	stdout, stderr, combined strings.Builder
}

// Spawn starts a command, and returns once it runs. Ending ctx kills it.
func (m *Machine) Spawn(ctx context.Context, args ...string) (*Process, error) {
	reports, theirs, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	p := &Process{done: make(chan struct{})}
	cmd := m.command(ctx, true, args)
	cmd.Stdout, cmd.Stderr, cmd.ExtraFiles = stream{p, &p.stdout}, stream{p, &p.stderr}, []*os.File{theirs}
	err = cmd.Start()
	_ = theirs.Close()
	if err != nil {
		_ = reports.Close()
		return nil, err
	}
	decoder := json.NewDecoder(reports)
	var started wire.Started
	if err = decoder.Decode(&started); err == nil {
		p.real, err = os.FindProcess(started.PID)
	}
	go func() {
		defer close(p.done)
		var ended wire.Ended
		_ = decoder.Decode(&ended) // A shim that was killed reports nothing.
		_ = reports.Close()
		_ = cmd.Wait() // The exit code says it all.
		p.result = Result{p.stdout.String(), p.stderr.String(), cmd.ProcessState.ExitCode(), ended.Elapsed, ended.PeakRSS}
	}()
	if err != nil {
		p.Wait()
		return nil, fmt.Errorf("%s: starting %s: %w\n%s", m.Name, args[0], err, p.Output())
	}
	return p, nil
}

// Signal signals the command itself. It does nothing once that has ended.
func (p *Process) Signal(sig os.Signal) { _ = p.real.Signal(sig) }

// Done is closed when the command has ended.
func (p *Process) Done() <-chan struct{} { return p.done }

// Wait waits for the command to end. It may be called more than once.
func (p *Process) Wait() Result {
	<-p.done
	return p.result
}

// Output returns what the command has printed so far, on both streams.
func (p *Process) Output() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.combined.String()
}

// stream records one of a process's two outputs.
type stream struct {
	p   *Process
	own *strings.Builder
}

func (s stream) Write(data []byte) (int, error) {
	s.p.mu.Lock()
	defer s.p.mu.Unlock()
	s.p.combined.Write(data)
	return s.own.Write(data)
}
