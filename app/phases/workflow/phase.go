// Package workflow runs a tree of phases, as many at once as their declared needs allow.
// It knows no command line and no particular phase.
package workflow

import (
	"context"
	"fmt"
	"slices"
	"strings"
)

// Phase is a step of a workflow over data of type T, or a group of steps.
type Phase[T any] struct {
	Name string
	// Short says in a line what the phase does. A top-level phase without it is bookkeeping, and is not timed.
	Short string
	// Needs are the paths of phases that must finish first, such as certs or certs/ca. A group's needs apply to
	// all phases in it. Needs only order a run: they add no phase to it, unless that phase is Implied.
	Needs []string
	// Flags names the command's flags that the phase reads when it runs alone.
	Flags []string
	// Hidden phases are not offered by name. They run with their group, or in a whole run.
	Hidden bool
	// Implied phases run whenever a phase that names them in Needs does. They are hidden, unless they have Flags.
	Implied bool
	// When, if set, says at the start of a run whether a top-level phase applies to it at all.
	When func(data T) bool
	// A phase has either Run or Phases.
	Run    func(ctx context.Context, data T) error
	Phases []Phase[T]
}

// Offered returns those of phases that can be run by name.
func Offered[T any](phases []Phase[T]) []Phase[T] {
	return slices.DeleteFunc(slices.Clone(phases), func(p Phase[T]) bool { return p.Hidden || p.Implied && len(p.Flags) == 0 })
}

// Selection says which phases to run, and how. The zero value is a whole, concurrent run.
type Selection struct {
	// Only is the path of the one phase or group to run.
	Only string
	// Skip holds the paths of phases or groups to leave out.
	Skip []string
	// Serial runs one phase at a time.
	Serial bool
	// Immediate delivers events as they happen. Otherwise they come in the order of a serial run,
	// but for warnings and waits.
	Immediate bool
	// Strict is for a real run, in which event.ErrUnknown is a failure.
	Strict bool
}

// Includes reports whether the selection includes the phase at path.
func (s Selection) Includes(path string) bool {
	return (s.Only == "" || within(path, s.Only)) && !slices.ContainsFunc(s.Skip, func(skip string) bool { return within(path, skip) })
}

func within(path, group string) bool {
	group = strings.TrimSuffix(group, "/all")
	return path == group || strings.HasPrefix(path, group+"/")
}

// step is a phase that has Run, in its place in the tree.
type step[T any] struct {
	path     string
	top      *Phase[T]
	needs    []string
	implied  bool
	run      func(context.Context, T) error
	selected bool
	after    []*step[T]
}

func flatten[T any](phases []Phase[T], parent step[T]) []*step[T] {
	var steps []*step[T]
	for i, phase := range phases {
		s := step[T]{
			path: strings.TrimPrefix(parent.path+"/"+phase.Name, "/"), top: parent.top,
			needs: slices.Concat(parent.needs, phase.Needs), implied: parent.implied || phase.Implied, run: phase.Run,
		}
		if s.top == nil {
			s.top = &phases[i]
		}
		if phase.Run != nil {
			steps = append(steps, &s)
		}
		steps = append(steps, flatten(phase.Phases, s)...)
	}
	return steps
}

// Check reports a selection that names no phase, or a tree whose needs cannot be met.
func Check[T any](phases []Phase[T], selection Selection) error {
	_, err := order(phases, selection)
	return err
}

// order returns every step, each after all that it needs and otherwise in the order of the tree.
// Steps that are not selected are included, so that indirect needs through them still apply.
func order[T any](phases []Phase[T], selection Selection) ([]*step[T], error) {
	steps := flatten(phases, step[T]{})
	matching := func(path string) []*step[T] {
		return slices.DeleteFunc(slices.Clone(steps), func(s *step[T]) bool { return !within(s.path, path) })
	}
	for _, path := range append([]string{selection.Only}, selection.Skip...) {
		if path != "" && len(matching(path)) == 0 {
			var names []string
			for _, phase := range Offered(phases) {
				names = append(names, phase.Name)
			}
			return nil, fmt.Errorf("there is no phase %q; the phases are %s, and their parts as --help lists them", path, strings.Join(names, ", "))
		}
	}
	for _, s := range steps {
		for _, need := range s.needs {
			if len(matching(need)) == 0 {
				return nil, fmt.Errorf("phase %s needs %s, which does not exist", s.path, need)
			}
			s.after = append(s.after, matching(need)...)
		}
	}
	var ordered []*step[T]
	for len(steps) > 0 {
		next := slices.IndexFunc(steps, func(s *step[T]) bool {
			return !slices.ContainsFunc(s.after, func(need *step[T]) bool { return !slices.Contains(ordered, need) })
		})
		if next < 0 {
			return nil, fmt.Errorf("phase %s needs itself, through other phases", steps[0].path)
		}
		ordered = append(ordered, steps[next])
		steps = slices.Delete(steps, next, next+1)
	}
	return ordered, nil
}

// choose marks the ordered steps that are to run. A step that does not apply implies nothing.
func choose[T any](ordered []*step[T], data T, selection Selection) {
	for _, s := range slices.Backward(ordered) {
		s.selected = (s.selected || (!s.implied || selection.Only == s.path) && selection.Includes(s.path)) && (s.top.When == nil || s.top.When(data))
		for _, need := range s.after {
			need.selected = need.selected || s.selected && need.implied
		}
	}
}
