package config

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode"

	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/validation"
)

type severity int

const (
	severityWarning severity = iota
	// severityUnknown marks something unknown, such as a field. It is a warning, or an error in a strict check.
	severityUnknown
	severityError
)

// maxErrorsShown keeps a hostile file from flooding the terminal.
const maxErrorsShown = 50

// Fault is something wrong with a configuration, and where it was written.
type Fault struct {
	// Source is file:line or a flag. It is empty for a value that was given nowhere.
	Source  string
	Field   string
	Message string

	kind     string
	line     int
	severity severity
}

// String returns a form such as "init.yaml:7: networking.podSubnet: ...".
func (f Fault) String() string {
	field := f.Field
	if strings.ContainsFunc(field, func(r rune) bool { return !unicode.IsPrint(r) }) {
		field = strconv.Quote(field)
	}
	return strings.Join(slices.DeleteFunc([]string{f.Source, field, f.Message}, func(part string) bool { return part == "" }), ": ")
}

// Faults is the error of a configuration that cannot be used.
type Faults []Fault

func (faults Faults) Error() string {
	if len(faults) == 1 {
		return faults[0].String()
	}
	lines := []string{fmt.Sprintf("the configuration has %d errors:", len(faults))}
	for _, fault := range faults[:min(len(faults), maxErrorsShown)] {
		lines = append(lines, "  "+fault.String())
	}
	return strings.Join(lines, "\n")
}

func (l *loader) report(severity severity, line int, field, format string, args ...any) {
	l.file.faults = append(l.file.faults, Fault{
		Source: fmt.Sprintf("%s:%d", l.file.name, line), Field: field, Message: fmt.Sprintf(format, args...),
		kind: l.kind, line: line, severity: severity,
	})
}

// SetByFlag records that a flag replaced a field, so that an error in it is reported against the flag.
func (f *File) SetByFlag(kind, field, flag string) {
	if f.flags == nil {
		f.flags = map[location]string{}
	}
	f.flags[location{kind, field}] = flag
}

// HasFlag reports whether a flag has replaced a field.
func (f *File) HasFlag(kind, field string) bool { return f.flags[location{kind, field}] != "" }

// Refuse adds an error that only the caller can find. Check reports it with the others.
func (f *File) Refuse(kind, field string, problem error) {
	f.faults = append(f.faults, f.locate(validation.Fault{Kind: kind, Field: field, Message: problem.Error()}))
}

// Check sets the defaults of the documents of the given kinds and validates them. The error is
// Faults, with every error at once. Unknown fields are warnings, unless strict is set.
func (f *File) Check(strict bool, kinds ...string) (warnings []Fault, err error) {
	all := slices.Clone(f.faults)
	// A value of the wrong type was dropped during loading. Do not report it a second time as missing.
	dropped := map[location]bool{}
	for _, fault := range f.faults {
		if fault.severity == severityError && fault.Field != "" {
			dropped[location{fault.kind, fault.Field}] = true
		}
	}
	for _, kind := range kinds {
		for _, found := range f.validate(kind) {
			if !slices.ContainsFunc(lineage(found.Field), func(field string) bool { return dropped[location{kind, field}] }) {
				all = append(all, f.locate(found))
			}
		}
	}
	slices.SortStableFunc(all, func(a, b Fault) int { return cmp.Compare(a.line, b.line) })
	var faults Faults
	for _, fault := range all {
		if fault.severity == severityError || strict && fault.severity == severityUnknown {
			faults = append(faults, fault)
		} else if len(warnings) < maxErrorsShown {
			warnings = append(warnings, fault)
		}
	}
	if len(faults) > 0 {
		return warnings, faults
	}
	return warnings, nil
}

func (f *File) validate(kind string) []validation.Fault {
	switch kind {
	case v1beta4.KindInit:
		if f.Init.SetDefaults(); f.AsTemplates {
			return validation.InitTemplate(&f.Init)
		}
		return validation.Init(&f.Init)
	case v1beta4.KindCluster:
		f.Cluster.SetDefaults()
		return validation.Cluster(&f.Cluster)
	case v1beta4.KindJoin:
		if f.Join.SetDefaults(); f.AsTemplates {
			return validation.JoinTemplate(&f.Join)
		}
		return validation.Join(&f.Join)
	case v1beta4.KindReset:
		f.Reset.SetDefaults()
		return validation.Reset(&f.Reset)
	case v1beta4.KindUpgrade:
		f.Upgrade.SetDefaults()
		return validation.Upgrade(&f.Upgrade)
	case v1beta4.KindKubeProxy:
		return validation.KubeProxy(f.KubeProxy, &f.Cluster)
	case configv1.KindSettings:
		f.Settings.SetDefaults()
		ofProfile := f.applyProfile()
		return append(validation.Settings(&f.Settings, &f.Cluster), ofProfile...)
	case configv1.KindHosts:
		f.Hosts.SetDefaults()
		return validation.Hosts(&f.Hosts)
	case v1beta4.KindKubelet:
		return validation.Kubelet(f.Kubelet, &f.Cluster)
	}
	return nil
}

// locate attributes a fault to the flag or line that set its field, or else the field's nearest parent.
func (f *File) locate(found validation.Fault) Fault {
	fault := Fault{Field: found.Field, Message: found.Message, kind: found.Kind, severity: severityError}
	if found.Warning {
		fault.severity = severityWarning
	}
	var line int
	for _, field := range lineage(found.Field) {
		if flag := f.flags[location{found.Kind, field}]; flag != "" {
			fault.Source = flag
			return fault
		}
		line = cmp.Or(line, f.lines[location{found.Kind, field}])
	}
	if line != 0 {
		fault.Source, fault.line = fmt.Sprintf("%s:%d", f.name, line), line
	}
	return fault
}

// lineage returns a field and then its parents, up to the empty path of the document.
func lineage(field string) []string {
	fields := []string{field}
	for field != "" {
		field = field[:max(strings.LastIndexAny(field, ".["), 0)]
		fields = append(fields, field)
	}
	return fields
}
