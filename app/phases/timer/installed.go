package timer

import (
	"context"
	"errors"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/kubeinit/kubeinit/app/phases/internal/systemdunit"
	"github.com/kubeinit/kubeinit/app/util/host"
)

var unitWord = regexp.MustCompile(`"(?:\\.|[^"\\])*"|\S+`)

// Installed reads back the job that Ensure has written. It returns nil if the timer is not enabled.
func Installed(ctx context.Context, h *host.Host, name string) (*Job, error) {
	status, err := Read(ctx, h, name)
	if err != nil || !status.Enabled {
		return nil, err
	}
	data, err := h.Files.ReadFile(systemdunit.Dir + name + ".timer")
	if err != nil {
		return nil, err
	}
	settings := map[string]string{}
	for line := range strings.Lines(string(data)) {
		key, value, _ := strings.Cut(strings.TrimSpace(line), "=")
		settings[key] = value
	}
	job := &Job{Name: name, Description: settings["Description"], Calendar: settings["OnCalendar"]}
	var quoted []string
	for i, word := range unitWord.FindAllString(status.Command, -1) {
		if text, err := strconv.Unquote(strings.ReplaceAll(word, "%%", "%")); err == nil {
			if word = text; i > 0 {
				word = strings.ReplaceAll(word, "$$", "$")
			}
		}
		job.Command, quoted = append(job.Command, word), append(quoted, quote(word, i == 0))
	}
	seconds, err := strconv.Atoi(settings["RandomizedDelaySec"])
	if err != nil || strings.Join(quoted, " ") != status.Command || len(job.Command) < 2 || !calendar.MatchString(job.Calendar) {
		return nil, errors.New("its units have been edited by hand")
	}
	job.Spread = time.Duration(seconds) * time.Second
	return job, nil
}

var descriptionLine = regexp.MustCompile(`(?m)^Description=(.*)$`)

// Description returns that of a job whose service is installed, even in part, or "".
func Description(h *host.Host, name string) (string, error) {
	data, err := h.Read(systemdunit.Dir + name + ".service")
	if match := descriptionLine.FindSubmatch(data); match != nil {
		return string(match[1]), nil
	}
	return "", err
}
