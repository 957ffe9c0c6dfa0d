package host

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/kubeinit/kubeinit/app/util/await"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// Plan returns a host that reads through to h, keeps its writes in memory, starts and stops
// nothing, and reports each wait as unknown.
func (h *Host) Plan() *Host {
	return &Host{
		Files:    &overlay{base: h.Files, entries: map[string]entry{}},
		Services: &plannedServices{Services: h.Services},
		Runtime:  func(socket string) Runtime { return plannedRuntime{h.Runtime(socket), h.Machine} },
		Machine:  h.Machine,
		Wait: func(ctx context.Context, what string, _ time.Duration, _ await.Probe) error {
			event.Emit(ctx, event.Event{Kind: event.Unknown, Text: "would wait for " + what})
			return nil
		},
	}
}

type plannedServices struct {
	Services
	// running holds, by unit, what the plan has made of it.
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

func (plannedRuntime) PullImage(context.Context, string) error { return nil }
func (plannedRuntime) RemovePod(context.Context, string) error { return nil }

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

// overlay is a file system whose changes exist only in memory.
type overlay struct {
	base      Files
	mu        sync.Mutex
	entries   map[string]entry
	unmounted []string
}

type entry struct {
	data    []byte
	mode    fs.FileMode
	removed bool
}

// lookup returns what the overlay knows of a path, which includes the removal of a parent.
func (o *overlay) lookup(path string) (entry, bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	path = filepath.Clean(path)
	if e, ok := o.entries[path]; ok {
		return e, true
	}
	for known, e := range o.entries {
		if e.removed && isBelow(path, known) {
			return e, true
		}
	}
	return entry{}, false
}

func notExist(path string) error { return &fs.PathError{Op: "open", Path: path, Err: fs.ErrNotExist} }

func (o *overlay) ReadFile(path string) ([]byte, error) {
	e, known := o.lookup(path)
	switch {
	case !known:
		data, err := o.base.ReadFile(path)
		return data, unknownIfDenied(err)
	case e.removed:
		return nil, notExist(path)
	case e.mode.IsDir():
		return nil, fmt.Errorf("read %s: is a directory", path)
	}
	return slices.Clone(e.data), nil
}

func (o *overlay) Mode(path string) (fs.FileMode, error) {
	e, known := o.lookup(path)
	switch {
	case !known:
		mode, err := o.base.Mode(path)
		return mode, unknownIfDenied(err)
	case e.removed:
		return 0, notExist(path)
	}
	return e.mode, nil
}

func (o *overlay) ReadDir(dir string) ([]string, error) {
	e, known := o.lookup(dir)
	if e.removed {
		return nil, notExist(dir)
	}
	names, err := o.base.ReadDir(dir)
	if err != nil && (!known || !errors.Is(err, fs.ErrNotExist)) {
		return nil, unknownIfDenied(err)
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	for path, e := range o.entries {
		if filepath.Dir(path) == filepath.Clean(dir) {
			names = slices.DeleteFunc(names, func(name string) bool { return name == filepath.Base(path) })
			if !e.removed {
				names = append(names, filepath.Base(path))
			}
		}
	}
	slices.Sort(names)
	return names, nil
}

func (o *overlay) Resolve(path string) (string, error) {
	resolved, err := o.base.Resolve(path)
	if e, known := o.lookup(path); err != nil && known && !e.removed {
		return filepath.Abs(path)
	}
	return resolved, unknownIfDenied(err)
}

func (o *overlay) set(path string, e entry) {
	o.mu.Lock()
	defer o.mu.Unlock()
	path = filepath.Clean(path)
	for known := range o.entries {
		if e.removed && isBelow(known, path) {
			delete(o.entries, known)
		}
	}
	o.entries[path] = e
}

func (o *overlay) WriteFile(path string, data []byte, mode fs.FileMode) error {
	o.set(path, entry{data: slices.Clone(data), mode: mode})
	return o.MkdirAll(filepath.Dir(path), 0o755)
}

func (o *overlay) MkdirAll(path string, mode fs.FileMode) error {
	for ; path != filepath.Dir(path); path = filepath.Dir(path) {
		if _, err := o.Mode(path); !errors.Is(err, fs.ErrNotExist) {
			break
		}
		o.set(path, entry{mode: mode | fs.ModeDir})
	}
	return nil
}

func (o *overlay) RemoveAll(path string) error {
	o.set(path, entry{removed: true})
	return nil
}

// Rename forgets the source. Only what is moved aside is renamed, and no plan reads that again.
func (o *overlay) Rename(from, _ string) error { return o.RemoveAll(from) }

func (o *overlay) Mounts(under string) ([]string, error) {
	mounts, err := o.base.Mounts(under)
	o.mu.Lock()
	defer o.mu.Unlock()
	return slices.DeleteFunc(mounts, func(mount string) bool { return slices.Contains(o.unmounted, mount) }), err
}

func (o *overlay) Unmount(path string, _ []string) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.unmounted = append(o.unmounted, path)
	return nil
}
