package bootstrap

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/journal"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// inspect compares an established node with the configuration for a full init or join. dryRun performs the run in memory, so nothing changes.
// settled is false if the real run must go ahead, because the node differs and the user has chosen to ignore that check.
func (r *Setup) inspect(ctx context.Context, dryRun func(context.Context) error) (settled bool, err error) {
	found, err := survey(ctx, dryRun)
	if err == nil && len(found.differences) == 0 && !r.DryRun {
		// A node that has just booted may not have answered.
		if err = r.awaitHealthy(ctx); err == nil && len(found.unknown) > 0 {
			if found, err = survey(ctx, dryRun); err == nil && len(found.unknown) > 0 && len(found.differences) == 0 {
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
	if check.IgnoredBy(r.Ignored) {
		event.Emit(ctx, event.Event{Kind: event.Warned, Check: check.Name, Text: "this node is set up differently, and is being changed to match"})
		return false, nil
	}
	return true, preflight.Run(ctx, nil, check)
}

// findings sorts what a dry run would do to an established node.
type findings struct {
	differences []output.Change
	// missing and unknown are reported as they are.
	missing, unknown []event.Event
}

// survey runs a dry run and classifies its changes. Only a setting with another value counts as a difference: anything absent was
// removed on purpose or has expired, and operators own what they change later, such as taints and addons.
func survey(ctx context.Context, dryRun func(context.Context) error) (findings, error) {
	var found findings
	planned, err := plan.Of(ctx, dryRun)
	changes := planned.Changes()
	for i, e := range planned.Entries {
		switch {
		case e.Action == journal.Update && e.Setting:
			found.differences = append(found.differences, changes[i])
		case e.Unread:
			found.unknown = append(found.unknown, event.Event{Kind: event.Unknown, Phase: e.Phase, Text: "cannot read " + e.What, Reason: "cannot read " + e.What})
		case e.Action == journal.Unknown:
			found.unknown = append(found.unknown, event.Event{Kind: event.Unknown, Phase: e.Phase, Text: e.What, Reason: e.Reason})
		case e.Action == journal.Create && !strings.HasPrefix(e.Phase, "bootstrap-token"):
			found.missing = append(found.missing, event.Event{Kind: event.Noted, Phase: e.Phase, Text: e.What + " is absent, and is not recreated"})
		}
	}
	return found, err
}

func (f findings) describe() error {
	lines := []string{"this host is already a node, and the configuration differs from it:"}
	for _, e := range f.differences {
		lines = append(lines, strings.TrimSuffix("- "+e.What+": "+e.Reason, ": "))
		if e.Diff != "" {
			// The first two lines of a diff only repeat the name.
			for _, line := range strings.Split(strings.TrimRight(e.Diff, "\n"), "\n")[2:] {
				lines = append(lines, "    "+line)
			}
		}
	}
	return errors.New(strings.Join(append(lines, "Nothing was changed. `kubeinit apply --config FILE` changes a running node."), "\n"))
}
