package event

import (
	"regexp"

	udiff "github.com/aymanbagabas/go-udiff"
)

const (
	mask       = "<redacted>"
	secretWord = `(?:secret|password|passwd|token|credentials?|(?:access|api|certificate)[-_]?key)`
)

var redactions = []struct {
	pattern *regexp.Regexp
	with    string
}{
	// A bootstrap token, unless it is part of a longer dotted name.
	{regexp.MustCompile(`(^|[^\w./-])([a-z0-9]{6})\.[a-z0-9]{16}($|[^\w.-]|\.(?:\s|$))`), "$1$2." + mask + "$3"},
	// A certificate key. Digests and pins follow a colon, and IDs in paths a slash.
	{regexp.MustCompile(`(^|[\s"'=])[0-9a-fA-F]{64}\b`), "$1" + mask},
	{regexp.MustCompile(`(://)[^/\s@]+@`), "$1" + mask + "@"},
	{regexp.MustCompile(`(?i)(--[\w-]*` + secretWord + `=)[^\s"']+`), "$1" + mask},
}

// secretEnv matches the name and value of an environment variable in a YAML manifest.
var secretEnv = regexp.MustCompile(`(?im)^( *)(- name: \w*(?:` + secretWord + `|_key)\w*\n *value: ).*(?:\n {8,}\S.*)*`)

// Redact masks what looks like a secret: tokens, certificate keys, credentials in URLs and
// password flags. It is the last line of defence for text that users or other programs wrote.
func Redact(text string) string {
	for _, r := range redactions {
		text = r.pattern.ReplaceAllString(text, r.with)
	}
	return text
}

// Diff returns a unified diff of two texts, without the values of secret environment variables.
func Diff(name, before, after string) string {
	hide := func(text string) string { return secretEnv.ReplaceAllString(text, "$1$2"+mask) }
	return udiff.Unified(name, name, hide(before), hide(after))
}
