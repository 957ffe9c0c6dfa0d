package cmd

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/kubeinit/kubeinit/app/util/event"
)

// askFlags are those of a command that shows its plan and asks.
type askFlags struct{ yes, dryRun bool }

func (f *askFlags) add(command *cobra.Command) {
	command.Flags().BoolVarP(&f.yes, "yes", "y", false, "Do not ask first")
	command.Flags().BoolVar(&f.dryRun, "dry-run", false, "Show the plan, and change nothing")
}

// propose shows what work would do, and reports whether to go on and do it. What the plan cannot see, it says so.
func (p *program) propose(ctx context.Context, flags askFlags, work func(context.Context) error) (bool, error) {
	events, err := event.Collect(ctx, work)
	if err != nil {
		return false, err
	}
	var plan changePlan
	var changes bool
	for _, e := range events {
		switch {
		case e.Kind.IsChange():
			if changes = true; e.Kind == event.Created {
				e.Diff = ""
			}
			plan.Changes = append(plan.Changes, plannedChange{changeOf(e), e.Diff})
		case e.Kind == event.Unknown && e.Reason != "":
			changes = true
			plan.Changes = append(plan.Changes, plannedChange{change: change{Action: "do", What: "then " + e.Phase + ", once the cluster answers"}})
		case e.Kind == event.Warned && flags.dryRun:
			event.Emit(ctx, e)
		}
	}
	switch err := p.printPlan(p.Out, plan); {
	case err != nil:
		return false, err
	case flags.dryRun:
		return false, p.printf(dryRunDone)
	case flags.yes || !changes:
		return true, nil
	}
	err = p.confirm("--yes")
	return err == nil, err
}

// confirm asks on stderr, and fails unless the answer is yes. flag is the one that does not ask.
func (p *program) confirm(flag string) error {
	p.reporter.Close()
	_, _ = fmt.Fprint(p.ErrOut, "Are you sure you want to proceed? [y/N]: ")
	answer, err := bufio.NewReader(p.In).ReadString('\n')
	if err != nil {
		_, _ = fmt.Fprintln(p.ErrOut)
	}
	if !slices.Contains([]string{"y", "yes"}, strings.ToLower(strings.TrimSpace(answer))) {
		return errors.New("nothing was changed: the answer was not y; add " + flag + " to go on without being asked")
	}
	return nil
}

// isInteractive reports whether a person can see a question and answer it.
func (p *program) isInteractive() bool {
	in, _ := p.In.(*os.File)
	out, _ := p.ErrOut.(*os.File)
	return in != nil && out != nil && term.IsTerminal(int(in.Fd())) && term.IsTerminal(int(out.Fd()))
}
