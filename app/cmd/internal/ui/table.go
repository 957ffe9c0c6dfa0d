package ui

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/kubeinit/kubeinit/app/util/event"
)

const frameInterval = 100 * time.Millisecond

// table is one row for each phase that has begun, redrawn in place. The reporter's lock guards it.
type table struct {
	reporter *Reporter
	rows     []*row
	// drawn is the number of lines that the next drawing must erase.
	drawn, frame int
	done         chan struct{}
}

type row struct {
	phase   string
	state   event.Kind
	since   time.Time
	elapsed time.Duration
	changes int
	waiting string
	// latest is the last line that the row's host has printed.
	latest string
}

func (r *Reporter) startTable() *table {
	t := &table{reporter: r, done: make(chan struct{})}
	go func() {
		ticker := time.NewTicker(frameInterval)
		defer ticker.Stop()
		for {
			select {
			case <-t.done:
				return
			case <-ticker.C:
			}
			r.mu.Lock()
			if r.table == t {
				t.frame++
				t.draw("")
			}
			r.mu.Unlock()
		}
	}()
	return t
}

func (t *table) close() {
	close(t.done)
	t.frame = -1
	t.draw("")
}

// absorb updates the table with an event. It reports whether the table shows the event, which then needs no line of its own.
func (t *table) absorb(e event.Event) bool {
	phase := topLevel(e.Phase)
	index := slices.IndexFunc(t.rows, func(r *row) bool { return r.phase == phase })
	if index < 0 && e.Kind != event.Started {
		return e.Kind.IsChange()
	}
	if index < 0 {
		index, t.rows = len(t.rows), append(t.rows, &row{phase: phase})
	}
	switch r := t.rows[index]; {
	case e.Kind == event.Started:
		r.state, r.since = e.Kind, time.Now()
	case e.Kind == event.Paused || e.Kind == event.Finished || e.Kind == event.Failed:
		if r.state == event.Started {
			r.elapsed += time.Since(r.since)
		}
		if r.state != event.Failed {
			r.state, r.waiting, r.latest = e.Kind, "", ""
		}
	case e.Kind == event.Relayed:
		r.latest = e.Text
	case e.Kind == event.Waiting:
		// The reason may not fit in the row, so it is also printed once as a line.
		repeated := r.waiting == e.Text+e.Reason
		r.waiting = e.Text + e.Reason
		return repeated
	case e.Kind.IsChange():
		r.changes++
	default:
		return false
	}
	return true
}

// draw erases the table, prints the text in above in its place, and draws the table again below that text.
func (t *table) draw(above string) {
	var screen strings.Builder
	if t.drawn > 0 {
		fmt.Fprintf(&screen, "\r\x1b[%dA\x1b[J", t.drawn)
	}
	screen.WriteString(above)
	width, height := t.reporter.size()
	rows := t.rows
	// If the rows do not all fit, put the running phases last so that they stay visible.
	if t.frame >= 0 && len(rows) >= height {
		atWork := func(r *row) bool { return r.state == event.Started }
		rows = slices.Concat(slices.DeleteFunc(slices.Clone(rows), atWork), slices.DeleteFunc(slices.Clone(rows), func(r *row) bool { return !atWork(r) }))
	}
	// The cursor cannot return to a line that has scrolled off, so only the final drawing may be taller than the terminal.
	if t.frame >= 0 {
		rows = rows[max(len(rows)-max(height-1, 1), 0):]
	}
	for _, r := range rows {
		screen.WriteString(t.render(r, width) + "\n")
	}
	t.drawn = len(rows)
	_, _ = io.WriteString(t.reporter.out, screen.String())
}

func (t *table) render(r *row, width int) string {
	mark, elapsed := t.reporter.paint(faint, "·"), r.elapsed
	switch r.state {
	case event.Started:
		if elapsed += time.Since(r.since); t.frame >= 0 {
			spinner := []rune("⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏")
			mark = string(spinner[t.frame%len(spinner)])
		}
	case event.Finished:
		mark = t.reporter.paint(green, "✓")
	case event.Failed:
		mark = t.reporter.paint(red, "✗")
	}
	text := fmt.Sprintf("%-23s %5.1fs", r.phase, elapsed.Seconds())
	switch {
	case r.changes == 1:
		text += "  1 change"
	case r.changes > 1:
		text += fmt.Sprintf("  %d changes", r.changes)
	}
	letters := []rune(strings.TrimRight(text+"  "+r.latest, " "))
	return mark + " " + string(letters[:min(len(letters), max(width-3, 0))])
}
