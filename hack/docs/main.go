// Command docs writes the command and configuration references from the code. Run it in the repository's root.
package main

import (
	"log"
	"os"
	"strings"
)

const notice = "<!-- Written by `go run ./hack/docs`. Change the code, not this page. -->\n\n"

// pages returns the references by their paths.
func pages() map[string]string {
	return map[string]string{
		"docs/reference/commands.md":      notice + commandReference(),
		"docs/reference/configuration.md": notice + configReference(),
	}
}

func main() {
	for path, text := range pages() {
		if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
			log.Fatal(err)
		}
	}
}

// cell returns plain text as the cell of a Markdown table.
func cell(text string) string {
	return strings.NewReplacer("|", `\|`, "<", `\<`, "*", `\*`, "\n", " ").Replace(text)
}
