package plan

import (
	"context"
	"slices"
	"strings"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/phases/nodeconfig"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/patches"
)

// FindLostEdits returns the manual edits that a plan would undo: its changed lines that are also the node's drift from the stored configuration.
func FindLostEdits(ctx context.Context, sys *node.System, n *node.Node, p Plan) ([]output.LostEdit, error) {
	stored := n.In(sys.DryRun())
	stored.Config = n.Written
	// New patches are not drift, and the earlier ones may be gone.
	if n.PatchesDir != n.Record.Inputs.PatchesDir {
		stored.Patches, _ = patches.Load(event.Silent(ctx), n.Host.Files, n.Record.Inputs.PatchesDir)
	}
	drift, err := Exact(ctx, func(ctx context.Context) error {
		for _, component := range kubeinit.StaticPods() {
			if err := stored.ManifestChange(component, true)(ctx, stored.Host); err != nil {
				return err
			}
		}
		return stored.ConfigureKubelet(ctx, stored.Host)
	})
	lost, changes := []output.LostEdit{}, p.Changes()
	for _, drifted := range drift.Changes() {
		// A node that has yet to apply the stored configuration differs from it without any edit. Only a manifest's hash can tell the two apart.
		unedited, known := nodeconfig.Unedited(n.Host, drifted.What)
		i := slices.IndexFunc(changes, func(c output.Change) bool { return c.What == drifted.What })
		if i < 0 || drifted.Action != output.ActionUpdate || known && unedited || !known && len(n.Pending) > 0 {
			continue
		}
		undone := changedLines(changes[i].Diff)
		if lines := slices.DeleteFunc(changedLines(drifted.Diff), func(line string) bool { return !slices.Contains(undone, line) }); len(lines) > 0 {
			lost = append(lost, output.LostEdit{What: drifted.What, Lines: lines})
		}
	}
	return lost, err
}

func changedLines(diff string) []string {
	lines := strings.Split(diff, "\n")
	// The first two lines only name the file.
	return slices.DeleteFunc(lines[min(len(lines), 2):], func(line string) bool { return !strings.HasPrefix(line, "-") && !strings.HasPrefix(line, "+") })
}
