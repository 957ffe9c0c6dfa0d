package cmd

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/kubeinit/kubeinit/app/internal/expect"
)

// releasedDir holds what the release wrote. Its files never change; see the README there.
const releasedDir = "testdata/released"

func readReleased(t *testing.T, name string) []byte {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(releasedDir, name))
	expect.NoError(t, err)
	return data
}

// flagContract describes the properties of a flag that a command line can depend on. bare is its value when it is given without one.
func flagContract(flag *pflag.Flag) string {
	text := fmt.Sprintf("%s default=%q", flag.Value.Type(), flag.DefValue)
	if flag.NoOptDefVal != "" {
		text += fmt.Sprintf(" bare=%q", flag.NoOptDefVal)
	}
	return text
}

// commandAt follows names and aliases, and returns nil if one is unknown.
func commandAt(command *cobra.Command, path []string) *cobra.Command {
	for _, name := range path {
		i := slices.IndexFunc(command.Commands(), func(sub *cobra.Command) bool { return sub.Name() == name || sub.HasAlias(name) })
		if i < 0 {
			return nil
		}
		command = command.Commands()[i]
	}
	return command
}

// lostFromCommands returns the entries of a listing, in the format of commands.txt, that the command tree no longer has.
func lostFromCommands(root *cobra.Command, listing string) (lost []string) {
	var command *cobra.Command
	var path string
	// passedDown holds the lines of the persistent flags by the path of their command.
	passedDown := map[string][]string{}
	checkFlag := func(line string) {
		spellings, want, _ := strings.Cut(strings.TrimSuffix(line, " persistent"), " ")
		// This also merges the inherited flags into Flags.
		command.InheritedFlags()
		for spelling := range strings.SplitSeq(spellings, ",") {
			flag := command.Flags().Lookup(strings.TrimPrefix(spelling, "--"))
			if !strings.HasPrefix(spelling, "--") {
				flag = command.Flags().ShorthandLookup(spelling[1:])
			}
			switch name, _, _ := strings.Cut(spellings[2:], ","); {
			case flag == nil || flag != command.Flags().Lookup(name):
				lost = append(lost, fmt.Sprintf("%s has lost %s", path, spelling))
			case flagContract(flag) != want:
				lost = append(lost, fmt.Sprintf("%s %s was %s, and is %s", path, spelling, want, flagContract(flag)))
			}
		}
	}
	for line := range strings.Lines(listing) {
		line, indented := strings.CutPrefix(strings.TrimRight(line, "\r\n"), "\t")
		alias, isAlias := strings.CutPrefix(line, "alias ")
		switch {
		case !indented:
			if path, command = line, commandAt(root, strings.Fields(line)[1:]); command == nil {
				lost = append(lost, path+" is gone")
				continue
			}
			for _, parent := range slices.Sorted(maps.Keys(passedDown)) {
				if strings.HasPrefix(path, parent+" ") {
					for _, flag := range passedDown[parent] {
						checkFlag(flag)
					}
				}
			}
		case command == nil:
		case isAlias:
			if commandAt(command.Parent(), []string{alias}) != command {
				lost = append(lost, path+" has lost the alias "+alias)
			}
		default:
			if checkFlag(line); strings.HasSuffix(line, " persistent") {
				passedDown[path] = append(passedDown[path], line)
			}
		}
	}
	return lost
}

func TestReleasedCommandsAndFlags(t *testing.T) {
	listing := string(readReleased(t, "commands.txt"))
	expect.Contains(t, listing, "\nkubeinit init phase certs ca\n")
	expect.Equal(t, lostFromCommands(Tree(), listing), nil)
}

func TestEachLossFromTheCommandsIsNoticed(t *testing.T) {
	root, child := &cobra.Command{Use: "tool"}, &cobra.Command{Use: "run", Aliases: []string{"go"}}
	root.AddCommand(child, &cobra.Command{Use: "added"})
	root.PersistentFlags().StringP("shared", "s", "", "")
	root.Flags().String("local", "", "")
	child.Flags().IntP("count", "c", 1, "")
	child.Flags().Bool("added", false, "")
	expect.Equal(t, lostFromCommands(root, `tool
	--shared,-s string default="" persistent
	--local string default="" persistent
tool run
	alias go
	alias start
	--count,-c int default="1"
	--count,-s int default="1"
	--count uint default="1"
	--count int default="2"
	--former int default="1"
tool former
	--count int default="1"
`), []string{
		"tool run has lost --local",
		"tool run has lost the alias start",
		"tool run has lost -s",
		`tool run --count was uint default="1", and is int default="1"`,
		`tool run --count was int default="2", and is int default="1"`,
		"tool run has lost --former",
		"tool former is gone",
	})
}
