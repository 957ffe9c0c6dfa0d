// Package ui shows a run's events on stderr: as a live table on a terminal, and otherwise as plain lines.
package ui

import (
	"fmt"
	"io"
	"os"
	"strings"
	"sync"

	"golang.org/x/term"

	"github.com/kubeinit/kubeinit/app/util/event"
)

const (
	red    = "31"
	green  = "32"
	yellow = "33"
	faint  = "2"
)

// Reporter is an event sink.
type Reporter struct {
	mu        sync.Mutex
	out       io.Writer
	rename    *strings.Replacer
	verbosity *Verbosity
	// size is nil unless out is a terminal.
	size     func() (width, height int)
	colour   bool
	planning bool
	table    *table
}

// NewReporter returns a Reporter that writes to out. In suggested commands, it replaces kubeinit with program.
func NewReporter(out io.Writer, program string, verbosity *Verbosity) *Reporter {
	r := &Reporter{out: out, rename: strings.NewReplacer("`kubeinit ", "`"+program+" "), verbosity: verbosity}
	if file, ok := out.(*os.File); ok && term.IsTerminal(int(file.Fd())) && os.Getenv("TERM") != "dumb" {
		r.colour = os.Getenv("NO_COLOR") == ""
		r.size = func() (int, int) {
			width, height, err := term.GetSize(int(file.Fd()))
			if err != nil || width == 0 {
				return 80, 24
			}
			return width, height
		}
	}
	return r
}

// Plan switches to the wording of a dry run: later events are shown as what would happen.
func (r *Reporter) Plan() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.planning = true
}

// Live reports whether phases are shown as a live table. Dry runs and verbose output use plain lines, which stay readable.
func (r *Reporter) Live() bool {
	return r.size != nil && !r.planning && r.verbosity.Level == 0 && len(r.verbosity.modules) == 0
}

// Report shows an event.
func (r *Reporter) Report(e event.Event) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.Live() && e.Kind == event.Started && r.table == nil {
		r.table = r.startTable()
	}
	if r.table != nil && r.table.absorb(e) {
		return
	}
	if line := r.line(e); line != "" {
		r.print(line)
	}
}

// Error shows why the command fails.
func (r *Reporter) Error(message string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.print(r.paint(red, "error:") + " " + message)
}

// Reveal shows text that holds a secret, which an event must never carry.
func (r *Reporter) Reveal(text string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.print(text)
}

// Close leaves the table as it stands, so that a result can follow it.
func (r *Reporter) Close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.table != nil {
		r.table.close()
		r.table = nil
	}
}

// Rename replaces kubeinit, in the commands that text suggests, with the name under which this binary was invoked.
func (r *Reporter) Rename(text string) string { return r.rename.Replace(text) }

func (r *Reporter) print(text string) {
	text = r.Rename(text) + "\n"
	if r.table != nil {
		r.table.draw(text)
		return
	}
	_, _ = io.WriteString(r.out, text)
}

func (r *Reporter) paint(colour, text string) string {
	if !r.colour {
		return text
	}
	return "\x1b[" + colour + "m" + text + "\x1b[0m"
}

func topLevel(phase string) string {
	top, _, _ := strings.Cut(phase, "/")
	return top
}

// line returns an event as plain text, or "" if the verbosity is too low to show it.
func (r *Reporter) line(e event.Event) string {
	level := r.verbosity.of(e.Phase)
	text := e.Text
	switch e.Kind {
	case event.Created, event.Updated, event.Deleted, event.Acted:
		text = map[event.Kind]string{event.Created: "create ", event.Updated: "update ", event.Deleted: "delete "}[e.Kind] + text
		if r.planning {
			text = "would " + text
		}
	case event.Warned:
		return r.paint(yellow, strings.TrimSpace("[WARNING "+e.Check)+"]:") + " " + text
	case event.Waiting:
		text = "waiting for " + text
	case event.Kept:
		if text = "keep " + text; level < 1 {
			return ""
		}
	case event.Traced:
		if level < 5 {
			return ""
		}
	case event.Noted, event.Unknown, event.Relayed:
	default:
		return ""
	}
	if e.Reason != "" {
		text += ": " + e.Reason
	}
	if e.Phase != "" {
		text = fmt.Sprintf("[%s] %s", topLevel(e.Phase), text)
	}
	if e.Diff != "" && (level >= 1 || r.planning && e.Kind == event.Updated) {
		text += r.diff(e.Diff)
	}
	return text
}

func (r *Reporter) diff(diff string) string {
	return "\n    " + strings.ReplaceAll(r.paintDiff(strings.TrimRight(diff, "\n")), "\n", "\n    ")
}

func (r *Reporter) paintDiff(diff string) string {
	lines := strings.Split(diff, "\n")
	for i, line := range lines {
		switch {
		case strings.HasPrefix(line, "+"):
			lines[i] = r.paint(green, line)
		case strings.HasPrefix(line, "-"):
			lines[i] = r.paint(red, line)
		}
	}
	return strings.Join(lines, "\n")
}

// PaintDiff returns a unified diff in the colours that out can show.
func PaintDiff(out io.Writer, diff string) string { return NewReporter(out, "", nil).paintDiff(diff) }
