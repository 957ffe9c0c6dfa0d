package certs

import (
	"time"

	"github.com/kubeinit/kubeinit/app/internal/period"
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
	p.Text = text
	p.Duration, err = period.Parse(text)
	return err
}

// Given reports whether a period was set.
func (p *Period) Given() bool { return p.Text != "" }
