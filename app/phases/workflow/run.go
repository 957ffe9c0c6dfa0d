package workflow

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/journal"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// Timing is how long at least one part of a top-level phase was running.
type Timing struct {
	Phase   string
	Elapsed time.Duration
}

// Run runs the selected phases, and returns the timings in the order of the tree. The first
// failure cancels the phases that are running, and no other starts. Unless the selection is
// strict, an error that matches event.ErrUnknown becomes an event, and the plan continues.
func Run[T any](ctx context.Context, phases []Phase[T], data T, selection Selection) ([]Timing, error) {
	steps, err := order(phases, selection)
	if err != nil {
		return nil, err
	}
	choose(steps, data, selection)
	progress := newProgress(ctx, steps, selection.Immediate)
	running, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	done := map[*step[T]]chan struct{}{}
	for _, s := range steps {
		done[s] = make(chan struct{})
	}
	var group sync.WaitGroup
	for i, s := range steps {
		// The journal has the order of a serial run.
		own := journal.ForPhase(ctx, s.path)
		group.Go(func() {
			defer close(done[s])
			for _, need := range s.after {
				<-done[need]
			}
			if selection.Serial && i > 0 {
				<-done[steps[i-1]]
			}
			if s.selected && running.Err() == nil {
				runStep(own.Attach(running), s, data, selection.Strict, progress, fail)
			}
			progress.release(s)
		})
	}
	group.Wait()
	return progress.timings(phases), context.Cause(running)
}

func runStep[T any](ctx context.Context, s *step[T], data T, strict bool, progress *progress[T], fail func(error)) {
	ctx = event.WithSink(ctx, func(e event.Event) { progress.emit(s, e) })
	progress.start(s)
	err := s.run(ctx, data)
	if errors.Is(err, event.ErrUnknown) && !strict {
		journal.Record(ctx, journal.Entry{Action: journal.Unknown, What: "cannot tell what would change", Reason: err.Error()})
		err = nil
	}
	if err != nil && ctx.Err() == nil {
		fail(failure.InPhase(s.path, err))
		event.Emit(ctx, event.Event{Kind: event.Failed})
	}
	progress.stop(s, err == nil)
}

// progress times the top-level phases, and holds back the events of a step until all before it have ended.
type progress[T any] struct {
	forward   func(event.Event)
	immediate bool

	mu sync.Mutex
	// pending are the steps whose events have not all been delivered, in order.
	pending []*step[T]
	ended   map[*step[T]]bool
	held    map[*step[T]][]event.Event
	clocks  map[*Phase[T]]*clock
}

type clock struct {
	started, left, active int
	since                 time.Time
	elapsed               time.Duration
}

func newProgress[T any](ctx context.Context, steps []*step[T], immediate bool) *progress[T] {
	p := &progress[T]{
		forward: func(e event.Event) { event.Emit(ctx, e) }, immediate: immediate,
		pending: steps, ended: map[*step[T]]bool{}, held: map[*step[T]][]event.Event{}, clocks: map[*Phase[T]]*clock{},
	}
	for _, s := range steps {
		if p.clocks[s.top] == nil {
			p.clocks[s.top] = &clock{}
		}
		if s.selected {
			p.clocks[s.top].left++
		}
	}
	return p
}

func (p *progress[T]) emit(s *step[T], e event.Event) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.deliver(s, e)
}

func (p *progress[T]) deliver(s *step[T], e event.Event) {
	e.Phase = s.path
	if p.immediate || e.Kind == event.Warned || e.Kind == event.Waiting || len(p.pending) == 0 || p.pending[0] == s {
		p.forward(e)
		return
	}
	p.held[s] = append(p.held[s], e)
}

func (p *progress[T]) start(s *step[T]) {
	p.mu.Lock()
	defer p.mu.Unlock()
	c := p.clocks[s.top]
	if c.active++; c.active == 1 {
		c.since = time.Now()
		if s.top.Short != "" {
			p.forward(event.Event{Kind: event.Started, Phase: s.top.Name})
		}
	}
	c.started++
}

func (p *progress[T]) stop(s *step[T], succeeded bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	c := p.clocks[s.top]
	if succeeded {
		c.left--
	}
	if c.active--; c.active > 0 {
		return
	}
	c.elapsed += time.Since(c.since)
	if s.top.Short != "" {
		kind := event.Paused
		if c.left == 0 {
			kind = event.Finished
		}
		p.forward(event.Event{Kind: kind, Phase: s.top.Name})
	}
}

// release delivers the events that were waiting for s to end.
func (p *progress[T]) release(s *step[T]) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.ended[s] = true
	for len(p.pending) > 0 && p.ended[p.pending[0]] {
		if p.pending = p.pending[1:]; len(p.pending) > 0 {
			for _, e := range p.held[p.pending[0]] {
				p.forward(e)
			}
		}
	}
}

func (p *progress[T]) timings(phases []Phase[T]) []Timing {
	var timings []Timing
	for i, phase := range phases {
		if c := p.clocks[&phases[i]]; c != nil && c.started > 0 && phase.Short != "" {
			timings = append(timings, Timing{Phase: phase.Name, Elapsed: c.elapsed})
		}
	}
	return timings
}
