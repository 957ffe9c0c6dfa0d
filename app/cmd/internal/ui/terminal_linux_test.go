package ui

import (
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/kubeinit/kubeinit/app/internal/expect"
)

func pseudoTerminal(t *testing.T) *os.File {
	terminal, err := os.OpenFile("/dev/ptmx", os.O_RDWR|syscall.O_NOCTTY, 0)
	expect.NoError(t, err)
	t.Cleanup(func() { _ = terminal.Close() })
	return terminal
}

func TestTerminalSettings(t *testing.T) {
	for _, c := range []struct {
		term, noColor string
		level         int
		live, colour  bool
	}{
		{"xterm", "", 0, true, true},
		{"xterm", "1", 0, true, false},
		{"xterm", "", 1, false, true},
		{"dumb", "", 0, false, false},
	} {
		t.Setenv("TERM", c.term)
		t.Setenv("NO_COLOR", c.noColor)
		r := NewReporter(pseudoTerminal(t), "kubeinit", &Verbosity{Level: c.level})
		var out strings.Builder
		r.out = &out
		r.Error("broken")
		expect.Equal(t, []bool{r.Live(), out.String() != "error: broken\n"}, []bool{c.live, c.colour})
		r.Plan()
		expect.Equal(t, r.Live(), false)
	}
}
