package host

import (
	"context"
	"errors"
	"io/fs"
	"net/netip"
	"sync"
	"time"

	"github.com/kubeinit/kubeinit/app/util/await"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// Plan returns a host for a dry run. It reads through to h, keeps its writes in memory, starts and stops
// nothing, and reports each wait as unknown.
func (h *Host) Plan() *Host {
	return &Host{
		Files:    &overlay{base: h.Files, entries: map[string]entry{}},
		Services: &plannedServices{Services: h.Services},
		Runtime:  func(socket string) Runtime { return plannedRuntime{h.Runtime(socket), h.Machine} },
		Machine:  h.Machine,
		Neighbor: func(ctx context.Context, address netip.Addr) (string, error) {
			holder, err := h.Neighbor(ctx, address)
			return holder, unknownIfDenied(err)
		},
		CheckCalendar: h.CheckCalendar,
		Ask:           h.Ask,
		Wait: func(ctx context.Context, what string, _ time.Duration, _ await.Probe) error {
			event.Emit(ctx, event.Event{Kind: event.Unknown, Text: "would wait for " + what})
			return nil
		},
	}
}

type plannedServices struct {
	Services
	// running holds, by unit, whether the dry run has started or stopped it.
	running sync.Map
}

func (s *plannedServices) Restart(_ context.Context, unit string) error {
	s.running.Store(unit, true)
	return nil
}

func (s *plannedServices) Stop(_ context.Context, unit string) error {
	s.running.Store(unit, false)
	return nil
}

func (s *plannedServices) Enable(ctx context.Context, unit string) error  { return s.Restart(ctx, unit) }
func (s *plannedServices) Disable(ctx context.Context, unit string) error { return s.Stop(ctx, unit) }

func (s *plannedServices) Status(ctx context.Context, name string) (Unit, error) {
	unit, err := s.Services.Status(ctx, name)
	if running, planned := s.running.Load(name); planned {
		unit.Running, unit.Crashed = running == true, false
	}
	return unit, err
}

type plannedRuntime struct {
	Runtime
	machine Machine
}

func (plannedRuntime) PullImage(context.Context, string) error    { return nil }
func (plannedRuntime) ImportImages(context.Context, string) error { return nil }
func (plannedRuntime) RemovePod(context.Context, string) error    { return nil }

func (plannedRuntime) StopContainer(context.Context, string, time.Duration) error { return nil }

func (r plannedRuntime) Info(ctx context.Context) (RuntimeInfo, error) {
	info, err := r.Runtime.Info(ctx)
	return info, r.unknownWithoutRoot(err)
}

func (r plannedRuntime) HasImage(ctx context.Context, image string) (bool, error) {
	present, err := r.Runtime.HasImage(ctx, image)
	return present, r.unknownWithoutRoot(err)
}

func (r plannedRuntime) Pods(ctx context.Context) ([]Pod, error) {
	pods, err := r.Runtime.Pods(ctx)
	return pods, r.unknownWithoutRoot(err)
}

func (r plannedRuntime) unknownWithoutRoot(err error) error {
	if err != nil && !r.machine.Privileged() {
		return unknownError{errors.New("only root can ask the container runtime")}
	}
	return err
}

type unknownError struct{ error }

func (e unknownError) Unwrap() []error { return []error{e.error, event.ErrUnknown} }

func unknownIfDenied(err error) error {
	if errors.Is(err, fs.ErrPermission) {
		return unknownError{err}
	}
	return err
}
