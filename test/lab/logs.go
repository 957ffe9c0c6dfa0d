//go:build linux

package lab

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"time"
)

// saveJournal renders a running host's journal, which only the host can read,
// into a file. It does what it can: the host may be badly broken.
func (m *Machine) saveJournal() {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	if journal, _ := m.Output(ctx, "journalctl", "--no-pager", "--output", "short-precise"); journal != "" {
		_ = os.WriteFile(filepath.Join(m.dir, "journal.log"), []byte(journal), 0o644)
	}
}

var unsafeInName = regexp.MustCompile(`[^\w.-]+`)

// SaveLogs copies every host's journal and pod logs to a new directory, below
// KUBEINIT_LAB_LOGS or else the cache. It returns their last lines and the directory.
func (s *Set) SaveLogs(name string) (tails, dir string, err error) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	if s.closed {
		return "", "", errClosed
	}
	parent := os.Getenv("KUBEINIT_LAB_LOGS")
	if parent == "" {
		parent = filepath.Join(s.cache.dir, "logs")
	}
	if err := os.MkdirAll(parent, 0o755); err != nil {
		return "", "", err
	}
	if dir, err = os.MkdirTemp(parent, unsafeInName.ReplaceAllString(name, "_")+time.Now().Format("-0102-150405-")); err != nil {
		return "", "", err
	}
	var summary strings.Builder
	var errs []error
	for _, m := range s.machines {
		m.saveJournal()
		save := func(file, as string, lines int) {
			content, err := os.ReadFile(file)
			if err != nil || len(content) == 0 {
				return
			}
			fmt.Fprintf(&summary, "==> %s/%s\n%s\n", m.Name, as, tail(string(content), lines))
			errs = append(errs, copyFile(file, filepath.Join(dir, m.Name, as), 0o644))
		}
		save(filepath.Join(m.dir, "console.log"), "console.log", 10)
		save(filepath.Join(m.dir, "journal.log"), "journal.log", 25)
		logs := filepath.Join(m.disk(), "var/log")
		pods, err := filepath.Glob(logs + "/pods/*/*/*")
		errs = append(errs, err)
		for _, file := range pods {
			save(file, strings.TrimPrefix(file, logs+"/"), 5)
		}
	}
	return summary.String(), dir, errors.Join(errs...)
}

// tail returns the last n lines of text, each cut to a readable length.
func tail(text string, n int) string {
	const width = 400
	lines := strings.Split(strings.TrimRight(text, "\n"), "\n")
	lines = lines[max(0, len(lines)-n):]
	for i, line := range lines {
		if len(line) > width {
			lines[i] = strings.ToValidUTF8(line[:width], "") + "..."
		}
	}
	return strings.Join(lines, "\n")
}
