package cmd

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/spf13/cobra"
)

var (
	// damagedFlag is a flag with something in front of its dashes, or with other dashes.
	damagedFlag = regexp.MustCompile(`^(?:[\s.,;\\]+--?|[\s.\\-]*[\x{2010}-\x{2015}\x{2212}\x{FE63}\x{FF0D}][\p{Pd}\x{2212}]*)(?:[a-zA-Z]|$)`)
	// joinedFlag is a flag that has become the end of the word before it.
	joinedFlag = regexp.MustCompile(`\S[\s\\]+[\p{Pd}]{2}[a-z]`)
	// longRun matches text as long as a token's secret with one character lost. mixedRun matches text that may be part of a secret.
	longRun  = regexp.MustCompile(`[a-z0-9]{15,}|[a-zA-Z0-9]{32,}`)
	mixedRun = regexp.MustCompile(`[a-zA-Z0-9]{7,}`)
)

const hidden = "<redacted>"

// checkPasted refuses a command line that a web page, a chat or a word processor has damaged, and names the damaged word.
// It runs before parsing, whose errors would quote secrets in forms that event.Redact cannot recognize.
func checkPasted(command *cobra.Command, words []string) error {
	if len(words) > 0 && strings.HasPrefix(words[0], cobra.ShellCompRequestCmd) {
		return nil
	}
	isFlag := func(word string) bool { return strings.HasPrefix(word, "--") && command.Flag(word[2:]) != nil }
	for i := 0; i < len(words); i++ {
		word := words[i]
		if next := words[min(i+1, len(words)-1)]; (word == "--" || word == "-") && isFlag("--"+strings.TrimPrefix(next, "-")) && !exists(next) {
			return fmt.Errorf("there is a stray space in %q; type it as --%s", word+" "+next, strings.TrimPrefix(next, "-"))
		}
		if word == "--" {
			return nil
		}
		name, value, assigned := strings.Cut(word, "=")
		flag := command.Flag(strings.TrimPrefix(name, "--"))
		if len(name) == 2 && name[0] == '-' {
			flag = command.Flags().ShorthandLookup(name[1:])
		}
		if !strings.HasPrefix(name, "-") || flag == nil {
			if problem := damage(word, true); problem != "" {
				return fmt.Errorf("the argument %s %s", showWord(word), problem)
			}
			continue
		}
		if !assigned && flag.NoOptDefVal == "" && i+1 < len(words) {
			i++
			value = words[i]
		}
		if isFreeText(flag.Name) {
			continue
		}
		if !assigned && isFlag(value) {
			return fmt.Errorf("%s has no value: the next word is the flag %s", name, value)
		}
		if problem := damage(value, false); problem != "" {
			return fmt.Errorf("the value %s of %s %s", showWord(value), name, problem)
		}
	}
	return nil
}

func isFreeText(flag string) bool {
	return slices.Contains(names{"description", "output", "template", "client-name", "org"}, flag) || strings.HasSuffix(flag, "-extra-args")
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// damage says how pasting has damaged a word, as the end of a sentence about it, or returns "". An existing file's name never counts as damaged.
func damage(word string, isArgument bool) string {
	invisible := func(r rune) bool { return r > unicode.MaxASCII && (unicode.IsSpace(r) || unicode.Is(unicode.Cf, r)) }
	switch {
	case word == "" || exists(word):
	case strings.ContainsFunc(word, invisible):
		return "has a non-breaking space or another invisible character, as pasted text may; type that part again"
	case strings.Trim(word, "“”‘’„«»") != word || strings.Contains(word, "=“") || strings.Contains(word, "=‘"):
		return "has typographic quotes, which the shell does not remove; use plain quotes or none"
	case damagedFlag.MatchString(word) && strings.ContainsFunc(word, func(r rune) bool { return r > unicode.MaxASCII }):
		return "has a typographic dash; type a flag with two plain hyphens (--)"
	case damagedFlag.MatchString(word):
		return "is a flag with a stray character in front; remove it. A backslash belongs only at the very end of a line"
	case joinedFlag.MatchString(word):
		return "runs into the next flag; remove the backslash or the quotes that join them"
	case isArgument && strings.Trim(word, " \t\r\n\\") == "":
		return "is only a backslash or a space; remove it. A backslash belongs only at the very end of a line"
	}
	return ""
}

// showWord quotes a word of the command line, without anything that may be part of a token or a key.
func showWord(word string) string {
	if name, _, assigned := strings.Cut(word, "="); assigned {
		word = name + "=..."
	}
	return strconv.Quote(mixedRun.ReplaceAllStringFunc(hideLongRuns(word), func(run string) string {
		if strings.ContainsAny(run, "0123456789") {
			return hidden
		}
		return run
	}))
}

func hideLongRuns(text string) string { return longRun.ReplaceAllString(text, hidden) }

// nameSurplusArguments makes each command of a tree say which argument it does not take, and not only how many it got.
func nameSurplusArguments(command *cobra.Command) {
	for _, sub := range command.Commands() {
		nameSurplusArguments(sub)
	}
	accepts := command.Args
	if accepts == nil {
		return
	}
	command.Args = func(command *cobra.Command, args []string) error {
		err := accepts(command, args)
		for taken := len(args) - 1; err != nil && taken >= 0; taken-- {
			if accepts(command, args[:taken]) != nil {
				continue
			}
			// Of several words, one that is only punctuation is the stray one.
			if i := slices.IndexFunc(args, func(word string) bool { return strings.TrimFunc(word, unicode.IsPunct) == "" }); i >= 0 {
				taken = i
			}
			return fmt.Errorf("unexpected argument %s; the usage is `%s`", showWord(args[taken]), command.UseLine())
		}
		return err
	}
}
