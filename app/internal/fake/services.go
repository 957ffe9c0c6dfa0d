package fake

import (
	"context"
	"strconv"
	"sync"

	"github.com/kubeinit/kubeinit/app/util/host"
)

// Services is a host.Services. A unit that was never set is missing.
type Services struct {
	// Fail is called with a unit's name: with Read for Status, Write for Restart and Remove for Stop.
	Fail Fault
	// OnRestart, if set, is called after each Restart, to simulate the service that has started.
	OnRestart func(unit string)

	mu       sync.Mutex
	units    map[string]host.Unit
	logs     map[string][]string
	restarts int
}

// Set replaces a unit's state, and the log of the invocation that it names.
func (s *Services) Set(name string, unit host.Unit, log ...string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.units == nil {
		s.units, s.logs = map[string]host.Unit{}, map[string][]string{}
	}
	s.units[name], s.logs[unit.Invocation] = unit, log
}

// Restarts counts the successful calls of Restart.
func (s *Services) Restarts() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.restarts
}

func (s *Services) unit(name string) host.Unit {
	s.mu.Lock()
	defer s.mu.Unlock()
	unit, known := s.units[name]
	unit.Missing = unit.Missing || !known
	return unit
}

// Status implements host.Services.
func (s *Services) Status(_ context.Context, name string) (host.Unit, error) {
	if err := s.Fail.check(Read, name); err != nil {
		return host.Unit{}, err
	}
	return s.unit(name), nil
}

// Restart implements host.Services.
func (s *Services) Restart(_ context.Context, name string) error {
	if err := s.Fail.check(Write, name); err != nil {
		return err
	}
	s.mu.Lock()
	s.restarts++
	s.mu.Unlock()
	s.Set(name, host.Unit{Enabled: s.unit(name).Enabled, Running: true, Invocation: strconv.Itoa(s.Restarts())})
	if s.OnRestart != nil {
		s.OnRestart(name)
	}
	return nil
}

// Stop implements host.Services.
func (s *Services) Stop(_ context.Context, name string) error {
	if err := s.Fail.check(Remove, name); err != nil {
		return err
	}
	s.Set(name, host.Unit{Enabled: s.unit(name).Enabled})
	return nil
}

// Enable implements host.Services.
func (s *Services) Enable(_ context.Context, name string) error {
	if err := s.Fail.check(Write, name); err != nil {
		return err
	}
	s.Set(name, host.Unit{Enabled: true, Running: true})
	return nil
}

// Disable implements host.Services.
func (s *Services) Disable(_ context.Context, name string) error {
	if err := s.Fail.check(Remove, name); err != nil {
		return err
	}
	s.Set(name, host.Unit{})
	return nil
}

// Log implements host.Services.
func (s *Services) Log(_ context.Context, invocation string) ([]string, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.logs[invocation], nil
}
