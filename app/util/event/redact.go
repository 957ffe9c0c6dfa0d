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
	urlQuery    = regexp.MustCompile(`(?i)([?&][\w-]*(?:` + secretWord + `|sig|signature)=)[^\s&"']+`)
	// headerFlag and inlineHeaders are the kubelet's HTTP headers for staticPodURL, whose values may hold spaces.
	headerFlag    = regexp.MustCompile(`(?m)(--manifest-url-header[= ]).*?( --|$)`)
	inlineHeaders = regexp.MustCompile(`(?i)(staticPodURLHeaders?\\?"?: ?)(?:\{[^}]|\[|map\[|\\n).*`)
	secretFlag    = regexp.MustCompile(`(?i)--[\w-]*` + secretWord + `=(?:\\?"[^"\n]*"|'[^'\n]*'|["']?[^\s"']+)`)
)

// Redact masks what looks like a secret: tokens, certificate keys, private keys, credentials in URLs
// and password flags. It is the last line of defence for text that users or other programs wrote.
func Redact(text string) string {
	text = privateKey.ReplaceAllString(text, "$1"+mask+"$2")
	text = embeddedKey.ReplaceAllString(text, "$1"+mask)
	text = urlUser.ReplaceAllString(text, "$1"+mask+"@")
	text = urlQuery.ReplaceAllString(text, "$1"+mask)
	text = headerFlag.ReplaceAllString(text, "$1"+mask+"$2")
	text = inlineHeaders.ReplaceAllString(text, "$1"+mask)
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
	secretName = regexp.MustCompile(`(?i)^ *- name: (?:\w*(?:` + secretWord + `|_key)\w*|[\w-]*` + secretWord + `|manifest-url-header)$`)
	// headersKey is the same setting in a KubeletConfiguration, with what comes before it on its line.
	headersKey = regexp.MustCompile(`(?i)^(.*?)staticPodURLHeaders?\\?["']?:`)
	headerName = regexp.MustCompile(`^[\w-]+:$`)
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

// hideHeaders masks all that is nested under staticPodURLHeader, but for the headers' names.
func hideHeaders(yaml string) string {
	var shown []string
	// depth is the least indentation of the lines that belong to the setting, and names that of the headers' names.
	depth, names := -1, -1
	for line := range strings.Lines(yaml) {
		text := strings.TrimSpace(line)
		indent := len(line) - len(strings.TrimLeft(line, " "))
		if depth >= 0 && (text == "" || indent >= depth) {
			if names < 0 {
				names = indent
			}
			if indent == names && headerName.MatchString(text) {
				shown = append(shown, line, line[:indent]+"- "+mask+"\n")
			}
			continue
		}
		depth, names = -1, -1
		if match := headersKey.FindStringSubmatch(line); match != nil {
			depth = indent + 1
			if strings.Trim(match[1], ` "'`) != "" {
				// The document is inside a quoted string, which may be folded over further lines.
				depth = max(indent, 1)
			}
			if strings.TrimSpace(line[len(match[0]):]) != "" {
				line = match[0] + " " + mask + "\n"
			}
		}
		shown = append(shown, line)
	}
	return strings.Join(shown, "")
}

func hideValues(yaml string) string {
	var shown []string
	var previous string
	// hiding is the indentation of a masked value's key, while the lines that follow continue that value.
	hiding := -1
	for line := range strings.Lines(hideHeaders(yaml)) {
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
