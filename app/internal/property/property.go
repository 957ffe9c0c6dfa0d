// Package property runs property tests that draw the same cases every time.
package property

import (
	"flag"
	"testing"

	"pgregory.net/rapid"
)

// Check is rapid.Check with a fixed seed, unless -rapid.seed gives another. It writes no file.
func Check(t *testing.T, property func(*rapid.T)) {
	t.Helper()
	settings := map[string]string{"rapid.seed": "1", "rapid.nofailfile": "true"}
	flag.Visit(func(given *flag.Flag) { delete(settings, given.Name) })
	for name, value := range settings {
		if err := flag.Set(name, value); err != nil {
			t.Fatal(err)
		}
	}
	rapid.Check(t, property)
}
