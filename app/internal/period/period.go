// Package period reads a length of time that may be given in days.
package period

import (
	"errors"
	"strconv"
	"strings"
	"time"
)

// Parse reads a period such as 30d or 12h.
func Parse(text string) (length time.Duration, err error) {
	if days, inDays := strings.CutSuffix(text, "d"); inDays {
		var count uint64
		count, err = strconv.ParseUint(days, 10, 16)
		length = time.Duration(count) * 24 * time.Hour
	} else {
		length, err = time.ParseDuration(text)
	}
	if err != nil || length < 0 {
		return 0, errors.New("give a number of days or a duration, such as 30d or 12h")
	}
	return length, nil
}

// CheckRenewal refuses a period within which a daily timer might not renew a certificate.
func CheckRenewal(length time.Duration) error {
	if length < 48*time.Hour {
		return errors.New("must be at least 2d, or a certificate could expire between two daily runs")
	}
	return nil
}
