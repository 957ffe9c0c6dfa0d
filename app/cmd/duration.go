package cmd

import (
	"errors"
	"strconv"
	"strings"
	"time"
)

// period is the value of a flag that takes a duration, which may be in days.
type period struct {
	time.Duration
	text string
}

func (*period) Type() string     { return "duration" }
func (p *period) String() string { return p.text }

func (p *period) Set(text string) (err error) {
	if days, inDays := strings.CutSuffix(text, "d"); inDays {
		var count uint64
		count, err = strconv.ParseUint(days, 10, 16)
		p.Duration = time.Duration(count) * 24 * time.Hour
	} else {
		p.Duration, err = time.ParseDuration(text)
	}
	if p.text = text; err != nil || p.Duration < 0 {
		return errors.New("give a number of days or a duration, such as 30d or 12h")
	}
	return nil
}

func (p *period) given() bool { return p.text != "" }
