package cmd

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// configFlags are the flags of a command and its phases. Most correspond to a field of the
// configuration, and override the file's value when they are given.
type configFlags struct {
	*pflag.FlagSet
	path      string
	overrides []func(*config.File)
	// settings holds the names of --config and of the flags that correspond to configuration fields.
	settings []string
	// archives is --image-archive.
	archives []string
}

func newConfigFlags() *configFlags {
	f := &configFlags{FlagSet: pflag.NewFlagSet("", pflag.ContinueOnError), settings: names{"config"}}
	f.StringVar(&f.path, "config", "", "A kubeadm configuration file, or - for stdin; flags win over it")
	return f
}

// bind makes a flag, whose parsed value is in value, override a field of a document when the flag is given.
func bind[T any](f *configFlags, flag string, value *T, kind, field string, set func(*config.File, T)) {
	f.settings = append(f.settings, flag)
	f.overrides = append(f.overrides, func(file *config.File) {
		if f.Changed(flag) {
			set(file, *value)
			file.SetByFlag(kind, field, "--"+flag)
		}
	})
}

func (f *configFlags) text(flag, fallback, kind, field, usage string, set func(*config.File, string)) {
	bind(f, flag, f.String(flag, fallback, usage), kind, field, set)
}

func (f *configFlags) list(flag, kind, field, usage string, set func(*config.File, []string)) {
	bind(f, flag, f.StringSlice(flag, nil, usage), kind, field, func(file *config.File, values []string) {
		set(file, slices.DeleteFunc(values, func(value string) bool { return value == "" }))
	})
}

func (f *configFlags) toggle(flag, kind, field, usage string, set func(*config.File, bool)) {
	bind(f, flag, f.Bool(flag, false, usage), kind, field, set)
}

// offer adds the named flags to a command's flag set, each together with any flag that can replace it, such as --NAME-file.
func (f *configFlags) offer(to *pflag.FlagSet, names ...string) {
	for _, name := range names {
		if to.Lookup(name) != nil {
			continue
		}
		to.AddFlag(f.Lookup(name))
		if f.Lookup(name+fileSuffix) != nil {
			f.offer(to, name+fileSuffix)
		}
		if name == "apiserver-advertise-address" {
			f.offer(to, kubeinit.NodeIPFlag)
		}
	}
}

// names returns the names of all the flags that are not in except.
func (f *configFlags) names(except ...string) []string {
	var names []string
	f.VisitAll(func(flag *pflag.Flag) {
		if !slices.Contains(except, flag.Name) {
			names = append(names, flag.Name)
		}
	})
	return names
}

// warnUnused tells the user of flags that were given and do nothing. when completes "--flag has no effect ...".
func warnUnused(command *cobra.Command, when string, flags ...string) {
	for _, flag := range flags {
		if command.Flags().Changed(flag) {
			event.Warn(command.Context(), "--%s has no effect %s", flag, when)
		}
	}
}

// load reads --config, if it is given, and applies the flags on top. The file must hold one of the wanted kinds.
func (p *program) load(f *configFlags, wanted ...string) (*config.File, error) {
	file := &config.File{}
	if f.path != "" {
		var err error
		if file, err = p.readConfig(f.path); err != nil {
			return nil, err
		}
		if len(wanted) > 0 && !slices.ContainsFunc(wanted, file.Has) {
			// If an error in the file hid the document, report that error and not the missing document.
			if _, err := file.Check(false); err != nil {
				return nil, err
			}
			return nil, failure.Because(output.ReasonInvalidConfiguration, fmt.Errorf("%s holds no %s", f.path, strings.Join(wanted, " or ")))
		}
	}
	for _, override := range f.overrides {
		override(file)
	}
	return file, nil
}

func (p *program) readConfig(path string) (_ *config.File, err error) {
	defer func() { err = failure.Because(output.ReasonInvalidConfiguration, err) }()
	if path == "-" {
		return config.Load("stdin", p.In)
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("read the configuration: %w", err)
	}
	defer func() { _ = file.Close() }()
	return config.Load(path, file)
}
