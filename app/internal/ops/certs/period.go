package certs

import (
	"errors"
	"strconv"
	"strings"
	"time"
)

// Period is a duration that may be given in days. It can be the value of a flag.
type Period struct {
	time.Duration
	// Text is the period as it was given, or empty if none was.
	Text string
}

// Type names the form of the flag's value.
func (*Period) Type() string { return "duration" }

func (p *Period) String() string { return p.Text }

// Set reads a period such as 30d or 12h.
func (p *Period) Set(text string) (err error) {
	if days, inDays := strings.CutSuffix(text, "d"); inDays {
		var count uint64
		count, err = strconv.ParseUint(days, 10, 16)
		p.Duration = time.Duration(count) * 24 * time.Hour
	} else {
		p.Duration, err = time.ParseDuration(text)
	}
	if p.Text = text; err != nil || p.Duration < 0 {
		return errors.New("give a number of days or a duration, such as 30d or 12h")
	}
	return nil
}

// Given reports whether a period was set.
func (p *Period) Given() bool { return p.Text != "" }
