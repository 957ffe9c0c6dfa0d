package cmd

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/cmd/internal/ui"
	"github.com/kubeinit/kubeinit/app/phases/nodeconfig"
	"github.com/kubeinit/kubeinit/app/phases/workflow"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/patches"
)

// changePlan is what a command would do to a running node.
type changePlan struct {
	APIVersion string          `json:"apiVersion"`
	Kind       string          `json:"kind"`
	DryRun     bool            `json:"dryRun"`
	Node       string          `json:"node"`
	Changes    []plannedChange `json:"changes"`
	LostEdits  []lostEdit      `json:"lostEdits"`
	// PendingNodes are those that would still have to apply the stored configuration.
	PendingNodes []string `json:"pendingNodes"`
}

type plannedChange struct {
	change
	Diff string `json:"diff,omitempty"`
}

// lostEdit holds the lines of a file's diff that undo what someone did by hand.
type lostEdit struct {
	What  string   `json:"what"`
	Lines []string `json:"lines"`
}

func (plan changePlan) result(kind string) changePlan {
	plan.APIVersion, plan.Kind = resultVersion, kind
	return plan
}

// planOf collects the changes that work makes in a plan. What it cannot tell is an error.
func planOf(ctx context.Context, node string, work func(context.Context) error) (changePlan, error) {
	plan := changePlan{Node: node, Changes: []plannedChange{}, LostEdits: []lostEdit{}, PendingNodes: []string{}}
	events, err := event.Collect(ctx, work)
	for _, e := range events {
		switch {
		case err == nil && e.Reason != "" && (e.Kind == event.Unknown || e.Kind == event.Created):
			err = fmt.Errorf("%s: %s", e.Text, e.Reason)
		case e.Kind.IsChange():
			plan.Changes = append(plan.Changes, plannedChange{changeOf(e), e.Diff})
		}
	}
	return plan, err
}

func (p *program) planApply(ctx context.Context, r *applyRun) (changePlan, error) {
	planned := r.in(p.planWorld(false))
	plan, err := planOf(ctx, r.cfg.Node.Name, func(ctx context.Context) error {
		_, err := workflow.Run(ctx, applyPhases(), planned, workflow.Selection{Serial: true})
		return err
	})
	if err != nil {
		return plan, err
	}
	if plan.PendingNodes, err = planned.pendingNodes(ctx); err != nil {
		return plan, err
	}
	plan.LostEdits, err = p.lostEdits(ctx, &r.changeRun, plan)
	return plan, err
}

// lostEdits finds the lines of a plan that are also the node's drift from the stored configuration.
func (p *program) lostEdits(ctx context.Context, r *changeRun, plan changePlan) ([]lostEdit, error) {
	stored := r.in(p.planWorld(false))
	stored.cfg = r.written
	// New patches are no drift, and the earlier ones may be gone.
	if r.patchesDir != r.record.Inputs.PatchesDir {
		stored.patches, _ = patches.Load(event.Silent(ctx), r.host.Files, r.record.Inputs.PatchesDir)
	}
	drift, err := planOf(ctx, plan.Node, func(ctx context.Context) error {
		for _, component := range kubeinit.StaticPods() {
			if err := stored.manifestChange(component, true)(ctx, stored.host); err != nil {
				return err
			}
		}
		return stored.configureKubelet(ctx, stored.host)
	})
	lost := []lostEdit{}
	for _, drifted := range drift.Changes {
		// A node that is behind the stored configuration differs from it with no edit, and only a manifest's hash can tell.
		unedited, known := nodeconfig.Unedited(r.host, drifted.What)
		i := slices.IndexFunc(plan.Changes, func(c plannedChange) bool { return c.What == drifted.What })
		if i < 0 || drifted.Action != "update" || known && unedited || !known && len(r.pending) > 0 {
			continue
		}
		undone := changedLines(plan.Changes[i].Diff)
		if lines := slices.DeleteFunc(changedLines(drifted.Diff), func(line string) bool { return !slices.Contains(undone, line) }); len(lines) > 0 {
			lost = append(lost, lostEdit{drifted.What, lines})
		}
	}
	return lost, err
}

func changedLines(diff string) []string {
	lines := strings.Split(diff, "\n")
	// The first two only name the file.
	return slices.DeleteFunc(lines[min(len(lines), 2):], func(line string) bool { return !strings.HasPrefix(line, "-") && !strings.HasPrefix(line, "+") })
}

func (p *program) printPlan(out io.Writer, plan changePlan) error {
	p.reporter.Close()
	var text strings.Builder
	for _, edit := range plan.LostEdits {
		fmt.Fprintf(&text, "Edited by hand, and would be lost: %s\n%s\n\n", edit.What, strings.Join(edit.Lines, "\n"))
	}
	if len(plan.LostEdits) > 0 {
		text.WriteString("To keep an edit, put it in the configuration or in a patch.\n\n")
	}
	for _, c := range plan.Changes {
		line := strings.TrimPrefix(c.Action+" "+c.What, "do ")
		fmt.Fprintf(&text, "%s\n%s", strings.TrimSuffix(line+": "+c.Reason, ": "), c.Diff)
	}
	_, err := io.WriteString(out, ui.PaintDiff(out, text.String()))
	return err
}
