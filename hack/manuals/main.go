// Command manuals writes kubeinit's man pages and shell completions into a directory.
package main

import (
	"errors"
	"log"
	"os"
	"path/filepath"

	"github.com/spf13/cobra/doc"

	"github.com/kubeinit/kubeinit/app/cmd"
)

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: manuals DIRECTORY")
	}
	root := cmd.Tree()
	root.DisableAutoGenTag = true
	man, completion := filepath.Join(os.Args[1], "man"), filepath.Join(os.Args[1], "completion")
	if err := errors.Join(
		os.MkdirAll(man, 0o755), os.MkdirAll(completion, 0o755),
		doc.GenManTree(root, &doc.GenManHeader{Source: "kubeinit"}, man),
		root.GenBashCompletionFileV2(filepath.Join(completion, "kubeinit.bash"), true),
		root.GenZshCompletionFile(filepath.Join(completion, "kubeinit.zsh")),
		root.GenFishCompletionFile(filepath.Join(completion, "kubeinit.fish"), true),
	); err != nil {
		log.Fatal(err)
	}
}
