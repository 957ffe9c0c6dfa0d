package cmd

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// inspect is what a whole init or join does on an established node: plan makes the run in memory,
// and nothing changes. It reports whether that settles it, or the real run is to go on, because
// the configuration differs and the user has passed over the check.
func (r *nodeRun) inspect(ctx context.Context, plan func(context.Context) error) (settled bool, err error) {
	found, err := survey(ctx, plan)
	if err == nil && len(found.differences) == 0 && !r.planning {
		// A node that has just booted may not have answered.
		if err = r.awaitHealthy(ctx); err == nil && len(found.unknown) > 0 {
			if found, err = survey(ctx, plan); err == nil && len(found.unknown) > 0 && len(found.differences) == 0 {
				err = fmt.Errorf("this node cannot be compared with the configuration: %s", found.unknown[0].Reason)
			}
		}
	}
	if err != nil {
		return true, err
	}
	if len(found.differences) == 0 {
		for _, e := range slices.Concat(found.unknown, found.missing) {
			event.Emit(ctx, e)
		}
		return true, nil
	}
	check := preflight.ExistingNode(found.describe())
	if check.IgnoredBy(r.ignored) {
		event.Emit(ctx, event.Event{Kind: event.Warned, Check: check.Name, Text: "this node is set up otherwise, and is being changed to match"})
		return false, nil
	}
	return true, preflight.Run(ctx, nil, check)
}

// findings sorts what a plan would do to an established node.
type findings struct{ differences, missing, unknown []event.Event }

// survey counts as a difference only a setting with another value. What is absent was removed on
// purpose or has expired, and what operators go on to change, such as taints and addons, is theirs.
func survey(ctx context.Context, plan func(context.Context) error) (findings, error) {
	var found findings
	events, err := event.Collect(ctx, plan)
	for _, e := range events {
		switch {
		case e.Kind == event.Updated && e.Setting:
			found.differences = append(found.differences, e)
		case e.Kind == event.Created && e.Reason != "":
			found.unknown = append(found.unknown, event.Event{Kind: event.Unknown, Phase: e.Phase, Text: "cannot read " + e.Text, Reason: "cannot read " + e.Text})
		case e.Kind == event.Unknown && e.Reason != "":
			found.unknown = append(found.unknown, e)
		case e.Kind == event.Created && !strings.HasPrefix(e.Phase, "bootstrap-token"):
			found.missing = append(found.missing, event.Event{Kind: event.Noted, Phase: e.Phase, Text: e.Text + " is absent, and is left so"})
		}
	}
	return found, err
}

func (f findings) describe() error {
	lines := []string{"this host is already a node, and the configuration differs from it:"}
	for _, e := range f.differences {
		lines = append(lines, strings.TrimSuffix("- "+e.Text+": "+e.Reason, ": "))
		if e.Diff != "" {
			// The first two lines of a diff only repeat the name.
			for _, line := range strings.Split(strings.TrimRight(e.Diff, "\n"), "\n")[2:] {
				lines = append(lines, "    "+line)
			}
		}
	}
	return errors.New(strings.Join(append(lines, "Nothing was changed. `kubeinit apply --config FILE` changes a running node."), "\n"))
}
