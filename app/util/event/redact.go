package event

import (
	"regexp"
	"strings"

	udiff "github.com/aymanbagabas/go-udiff"
)

const (
	mask        = "<redacted>"
	tokenLength = 23
	secretWord  = `(?:secret|password|passwd|token|credentials?|(?:access|api|certificate|secret)[-_]?key)`
)

var (
	// word is a whole dotted name, with the character or escape before it where that matters.
	word           = regexp.MustCompile(`(?:\\[nrt]|[:/])?[\w.-]+`)
	bootstrapToken = regexp.MustCompile(`^((?:\\[nrt]|:)?[.-]*[a-z0-9]{6}\.)[a-z0-9]{16}(\.*)$`)
	// Digests and pins follow a colon, and IDs in paths a slash.
	certificateKey = regexp.MustCompile(`^((?:\\[nrt])?[.-]*)[0-9a-fA-F]{64}(\.*)$`)

	privateKey  = regexp.MustCompile(`(?s)(-----BEGIN [A-Z ]*PRIVATE KEY-----).*?(-----END [A-Z ]*PRIVATE KEY-----|$)`)
	embeddedKey = regexp.MustCompile(`(client-key-data"?: *"?)[^\s"]+`)
	urlUser     = regexp.MustCompile(`(://)[^/\s"]+@`)
	secretFlag  = regexp.MustCompile(`(?i)--[\w-]*` + secretWord + `=(?:\\?"[^"\n]*"|'[^'\n]*'|["']?[^\s"']+)`)
)

// Redact masks what looks like a secret: tokens, certificate keys, private keys, credentials in URLs
// and password flags. It is the last line of defence for text that users or other programs wrote.
func Redact(text string) string {
	text = privateKey.ReplaceAllString(text, "$1"+mask+"$2")
	text = embeddedKey.ReplaceAllString(text, "$1"+mask)
	text = urlUser.ReplaceAllString(text, "$1"+mask+"@")
	text = secretFlag.ReplaceAllStringFunc(text, func(flag string) string {
		name, value, _ := strings.Cut(flag, "=")
		if isSwitch(value) {
			return flag
		}
		return name + "=" + mask
	})
	return word.ReplaceAllStringFunc(text, func(word string) string {
		if len(word) < tokenLength {
			return word
		}
		return certificateKey.ReplaceAllString(bootstrapToken.ReplaceAllString(word, "$1"+mask+"$2"), "$1"+mask+"$2")
	})
}

// isSwitch tells a flag such as --use-service-account-credentials from one that holds a credential.
func isSwitch(value string) bool {
	value = strings.Trim(value, `"'`)
	return value == "true" || value == "false"
}

var (
	// secretName is the first line, in YAML, of an environment variable or an entry of extraArgs that holds a secret.
	secretName = regexp.MustCompile(`(?i)^ *- name: (?:\w*(?:` + secretWord + `|_key)\w*|[\w-]*` + secretWord + `)$`)
	proxyName  = regexp.MustCompile(`(?i)^ *- name: \w+_proxy$`)
	// proxyUser needs no scheme, because a proxy's address needs none.
	proxyUser = regexp.MustCompile(`^(["']?(?:\w+://)?).*@`)
)

// Diff returns a unified diff of two texts, without the values of secret environment variables and arguments.
func Diff(name, before, after string) string {
	return DiffWithContext(name, before, after, udiff.DefaultContextLines)
}

// DiffWithContext is Diff with this many unchanged lines around each change.
func DiffWithContext(name, before, after string, lines int) string {
	before, after = hideValues(before), hideValues(after)
	// This fails only on edits that were not made from before.
	diff, _ := udiff.ToUnified(name, name, before, udiff.Lines(before, after), lines)
	return diff
}

// RedactYAML is Redact for a document that may hold secret environment variables and arguments.
func RedactYAML(text string) string { return Redact(hideValues(text)) }

func hideValues(yaml string) string {
	var shown []string
	var previous string
	// hiding is the indentation of a masked value's key, while the lines that follow go on with that value.
	hiding := -1
	for line := range strings.Lines(yaml) {
		text := strings.TrimSpace(line)
		indent := len(line) - len(strings.TrimLeft(line, " "))
		if hiding >= 0 && (text == "" || indent > hiding) {
			continue
		}
		hiding = -1
		if value, isValue := strings.CutPrefix(text, "value: "); isValue {
			switch {
			case secretName.MatchString(previous) && !isSwitch(value):
				line, hiding = line[:indent]+"value: "+mask+"\n", indent
			case proxyName.MatchString(previous):
				line = line[:indent] + "value: " + proxyUser.ReplaceAllString(value, "$1"+mask+"@") + "\n"
			}
		}
		shown, previous = append(shown, line), text
	}
	return strings.Join(shown, "")
}
