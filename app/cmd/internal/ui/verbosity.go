package ui

import (
	"fmt"
	"path"
	"strconv"
	"strings"
)

// Verbosity holds the level of -v, and implements pflag.Value for --vmodule.
type Verbosity struct {
	Level   int
	modules []module
}

type module struct {
	pattern string
	level   int
}

// Type names the form of the flag's value.
func (*Verbosity) Type() string { return "pattern=N,..." }

// String returns the flag's default.
func (*Verbosity) String() string { return "" }

// Set reads a list of pattern=N, where a pattern is a glob of a phase's path.
func (v *Verbosity) Set(text string) error {
	for pair := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == ',' }) {
		pattern, number, _ := strings.Cut(pair, "=")
		level, err := strconv.Atoi(number)
		if _, badPattern := path.Match(pattern, ""); err != nil || badPattern != nil {
			return fmt.Errorf("%q is not of the form pattern=N", pair)
		}
		v.modules = append(v.modules, module{pattern, level})
	}
	return nil
}

func (v *Verbosity) of(phase string) int {
	for _, m := range v.modules {
		whole, _ := path.Match(m.pattern, phase)
		if top, _ := path.Match(m.pattern, topLevel(phase)); whole || top {
			return max(m.level, v.Level)
		}
	}
	return v.Level
}
