package main

import (
	"bytes"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/lithammer/dedent"
	"k8s.io/cli-runtime/pkg/genericiooptions"
	"sigs.k8s.io/yaml"

	"github.com/kubeinit/kubeinit/app/cmd"
)

var (
	repository = os.DirFS("../..")
	codeBlock  = regexp.MustCompile("(?ms)^ *```(\\w*)\n(.*?)^ *```$")
	link       = regexp.MustCompile(`\]\(([^)\s]+)\)`)
	heading    = regexp.MustCompile(`(?m)^#+ (.*)$`)
	// GitHub makes an anchor from a heading by dropping these characters.
	notInAnchor = regexp.MustCompile(`[^\w\- ]`)
)

// files returns the content of the files that match the patterns, by their paths. Each pattern must match one.
func files(t *testing.T, patterns ...string) map[string]string {
	t.Helper()
	found := map[string]string{}
	for _, pattern := range patterns {
		names, err := fs.Glob(repository, pattern)
		if err != nil || len(names) == 0 {
			t.Fatalf("nothing matches %s (%v)", pattern, err)
		}
		for _, name := range names {
			text, err := fs.ReadFile(repository, name)
			if err != nil {
				t.Fatal(err)
			}
			found[name] = string(text)
		}
	}
	return found
}

func manual(t *testing.T) map[string]string { return files(t, "*.md", "docs/*.md", "docs/*/*.md") }

func hasAnchor(page, anchor string) bool {
	for _, match := range heading.FindAllStringSubmatch(codeBlock.ReplaceAllString(page, ""), -1) {
		if strings.ReplaceAll(notInAnchor.ReplaceAllString(strings.ToLower(match[1]), ""), " ", "-") == anchor {
			return true
		}
	}
	return false
}

func TestLinksReachTheirTargets(t *testing.T) {
	pages := manual(t)
	unlisted := files(t, "docs/*/*.md")
	for name, text := range pages {
		for _, match := range link.FindAllStringSubmatch(codeBlock.ReplaceAllString(text, ""), -1) {
			if strings.HasPrefix(match[1], "https://") {
				continue
			}
			file, anchor, _ := strings.Cut(match[1], "#")
			target := name
			if file != "" {
				target = path.Join(path.Dir(name), file)
			}
			if _, err := fs.Stat(repository, target); err != nil || anchor != "" && !hasAnchor(pages[target], anchor) {
				t.Errorf("%s: the link to %s is broken", name, match[1])
			}
			if name == "docs/README.md" {
				delete(unlisted, target)
			}
		}
	}
	for name := range unlisted {
		t.Errorf("docs/README.md does not list %s", name)
	}
}

func TestCodeNamesOnlyPagesThatExist(t *testing.T) {
	pageName := regexp.MustCompile(`\bdocs/[\w/-]+\.md`)
	for name, text := range files(t, "Makefile", "*/*/*.go", "*/*/*/*.go", "*/*/*/*/*.go", "*/*/*/*/*/*.go") {
		for _, page := range pageName.FindAllString(text, -1) {
			if _, err := fs.Stat(repository, page); err != nil {
				t.Errorf("%s names %s, which does not exist", name, page)
			}
		}
	}
}

func validate(t *testing.T, where, file string) {
	t.Helper()
	var printed bytes.Buffer
	streams := genericiooptions.IOStreams{In: strings.NewReader(file), Out: &printed, ErrOut: &printed}
	if code := cmd.Execute(t.Context(), []string{"kubeinit", "config", "validate", "--config", "-"}, streams); code != 0 || printed.String() != "ok\n" {
		t.Errorf("%s: config validate exits %d:\n%s", where, code, printed.String())
	}
}

func TestExampleFilesAreValid(t *testing.T) {
	for name, text := range files(t, "docs/examples/*.yaml") {
		validate(t, name, text)
		checkCommands(t, name, strings.ReplaceAll(text, "#   ", ""))
	}
	token := filepath.Join(t.TempDir(), "token")
	if err := os.WriteFile(token, []byte("abcdef.0123456789abcdef"), 0o600); err != nil {
		t.Fatal(err)
	}
	for name, text := range files(t, "docs/examples/ansible/*.yml") {
		var plays []struct{ Hosts string }
		if err := yaml.Unmarshal([]byte(text), &plays); err != nil || len(plays) == 0 {
			t.Errorf("%s holds no plays (%v)", name, err)
		}
		// The command of the join continues on a second line, and reads its token from stdin.
		text = strings.ReplaceAll(text, "/dev/stdin\n", token)
		checkCommands(t, name, regexp.MustCompile(`{{.*?}}`).ReplaceAllString(text, "VALUE"))
	}
}

func TestCodeBlocksAreValid(t *testing.T) {
	ownDocument := regexp.MustCompile(`(?m)^apiVersion: (kubeadm\.k8s\.io|config\.kubeinit)/`)
	for name, text := range manual(t) {
		for _, block := range codeBlock.FindAllStringSubmatch(text, -1) {
			switch language, code := block[1], dedent.Dedent(block[2]); {
			case language == "sh" || language == "console":
				checkCommands(t, name, code)
			case language == "yaml" && ownDocument.MatchString(code):
				validate(t, name, code)
			case language == "yaml":
				if _, err := yaml.YAMLToJSONStrict([]byte(code)); err != nil {
					t.Errorf("%s: %v in:\n%s", name, err, code)
				}
			}
		}
	}
}

func TestTaskPagesHaveTheirParts(t *testing.T) {
	pages := files(t, "docs/tasks/*.md", "docs/runbooks/*.md", "docs/getting-started/*.md")
	maps.DeleteFunc(pages, func(name, _ string) bool { return path.Base(name) == "requirements.md" })
	for name, text := range pages {
		for _, part := range []string{"\n## Before you begin\n", "\n1. ", "\n## If a step fails\n"} {
			if !strings.Contains(text, part) {
				t.Errorf("%s lacks %q", name, strings.TrimSpace(part))
			}
		}
	}
}

func TestEveryErrorReasonHasAnEntry(t *testing.T) {
	const source, page = "app/apis/kubeinit/output/v1/error.go", "docs/reference/errors.md"
	text := files(t, source, page)
	reasons := regexp.MustCompile(`Reason = "(\w+)"`).FindAllStringSubmatch(text[source], -1)
	if len(reasons) == 0 {
		t.Fatalf("%s defines no reason", source)
	}
	for _, reason := range reasons {
		if !strings.Contains(text[page], "\n| `"+reason[1]+"` |") {
			t.Errorf("%s has no entry for %s", page, reason[1])
		}
	}
}
