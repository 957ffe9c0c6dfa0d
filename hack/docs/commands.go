package main

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/lithammer/dedent"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/kubeinit/kubeinit/app/cmd"
)

func commandReference() string {
	root := cmd.Tree()
	page := &strings.Builder{}
	fmt.Fprintf(page, "# Commands\n\n%s\n\n| Command | What it does |\n|---|---|\n", root.Long)
	for _, command := range subcommands(root) {
		fmt.Fprintf(page, "| [`%s`](#%[1]s) | %s |\n", command.Name(), cell(command.Short))
	}
	page.WriteString("\nEvery command takes these flags:\n")
	writeFlags(page, flagsOf(root))
	for _, command := range subcommands(root) {
		writeCommand(page, command, "##")
	}
	return page.String()
}

func subcommands(command *cobra.Command) []*cobra.Command {
	return slices.DeleteFunc(slices.Clone(command.Commands()), func(sub *cobra.Command) bool { return !sub.IsAvailableCommand() })
}

func leaves(command *cobra.Command) []*cobra.Command {
	var found []*cobra.Command
	for _, sub := range subcommands(command) {
		if sub.HasSubCommands() {
			found = append(found, leaves(sub)...)
		} else {
			found = append(found, sub)
		}
	}
	return found
}

func flagsOf(command *cobra.Command) []*pflag.Flag {
	var flags []*pflag.Flag
	command.LocalFlags().VisitAll(func(flag *pflag.Flag) {
		if !flag.Hidden {
			flags = append(flags, flag)
		}
	})
	return flags
}

func writeCommand(page *strings.Builder, command *cobra.Command, heading string) {
	// Phases get a table below, in place of the list in the help.
	description, _, _ := strings.Cut(cmp.Or(command.Long, command.Short+"."), "\n\nIts phases")
	fmt.Fprintf(page, "\n%s %s\n\n%s\n", heading, strings.TrimPrefix(command.CommandPath(), "kubeinit "), strings.TrimSpace(description))
	if command.Use != command.Name() {
		fmt.Fprintf(page, "\nUsage: `%s %s`\n", command.Parent().CommandPath(), command.Use)
	}
	if command.Example != "" && (!command.HasSubCommands() || command.Long != "") {
		fmt.Fprintf(page, "\n```sh\n%s\n```\n", dedent.Dedent(command.Example))
	}
	writeFlags(page, flagsOf(command))
	if slices.Contains([]string{"phase", "renew", "completion"}, command.Name()) {
		writeFamily(page, command)
		return
	}
	for _, sub := range subcommands(command) {
		writeCommand(page, sub, "###")
	}
}

// writeFamily gives a row to each of many commands that are much alike, and describes the flags that their parent lacks.
func writeFamily(page *strings.Builder, family *cobra.Command) {
	var own []*pflag.Flag
	page.WriteString("\n| Name | What it does | Flags |\n|---|---|---|\n")
	for _, leaf := range leaves(family) {
		var names []string
		for _, flag := range flagsOf(leaf) {
			names = append(names, "`--"+flag.Name+"`")
			if family.Parent().Flags().Lookup(flag.Name) == nil && !slices.ContainsFunc(own, func(f *pflag.Flag) bool { return f.Name == flag.Name }) {
				own = append(own, flag)
			}
		}
		fmt.Fprintf(page, "| `%s` | %s | %s |\n", strings.TrimPrefix(leaf.CommandPath(), family.CommandPath()+" "), cell(leaf.Short), strings.Join(names, " "))
	}
	writeFlags(page, own)
}

func writeFlags(page *strings.Builder, flags []*pflag.Flag) {
	if len(flags) == 0 {
		return
	}
	page.WriteString("\n| Flag | Meaning |\n|---|---|\n")
	for _, flag := range flags {
		value, usage := pflag.UnquoteUsage(flag)
		name := strings.TrimSpace("--" + flag.Name + " " + value)
		if flag.Shorthand != "" {
			name = "-" + flag.Shorthand + ", " + name
		}
		if usage = cell(usage); !slices.Contains([]string{"", "0", "0s", "false", "[]"}, flag.DefValue) {
			usage += " (default `" + flag.DefValue + "`)"
		}
		fmt.Fprintf(page, "| `%s` | %s |\n", name, usage)
	}
}
