package cmd

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/cmd/internal/ui"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/plan"
)

// addReviewFlags adds the flags of a command that shows its plan and asks for confirmation.
func (p *program) addReviewFlags(command *cobra.Command, dryRun *bool) plan.Reviewer {
	r := &reviewer{program: p, flag: "--yes"}
	command.Flags().BoolVarP(&r.agreed, "yes", "y", false, "Do not ask first")
	command.Flags().BoolVar(dryRun, "dry-run", false, "Show the plan, and change nothing")
	return r
}

// reviewer shows a plan to the user, and asks for confirmation on stderr.
type reviewer struct {
	*program
	// agreed skips the confirmation. flag is the name of the flag that sets it.
	agreed bool
	flag   string
}

// Show prints a plan: on stdout if the plan is complete and -o has not reserved stdout for a document, and otherwise on stderr.
func (r *reviewer) Show(p plan.Plan) error {
	r.reporter.Close()
	out := r.ErrOut
	if p.Complete && !r.results.structured {
		out = r.Out
	}
	_, err := io.WriteString(out, ui.PaintDiff(out, planText(p.Changes(), p.LostEdits)))
	return err
}

func (r *reviewer) Confirm(p plan.Plan) error {
	if r.agreed {
		return nil
	}
	_, _ = fmt.Fprint(r.ErrOut, strings.TrimPrefix(p.Summary+"\nAre you sure you want to proceed? [y/N]: ", "\n"))
	answer, err := bufio.NewReader(r.In).ReadString('\n')
	if err != nil {
		_, _ = fmt.Fprintln(r.ErrOut)
	}
	if !slices.Contains(names{"y", "yes"}, strings.ToLower(strings.TrimSpace(answer))) {
		return failure.New(output.ReasonNotConfirmed, "nothing was changed: the answer was not y", "add "+r.flag+" to continue without being asked")
	}
	return nil
}

func planText(changes []output.Change, lost []output.LostEdit) string {
	var text strings.Builder
	for _, edit := range lost {
		fmt.Fprintf(&text, "Edited by hand, and would be lost: %s\n%s\n\n", edit.What, strings.Join(edit.Lines, "\n"))
	}
	if len(lost) > 0 {
		text.WriteString("To keep an edit, put it in the configuration or in a patch.\n\n")
	}
	for _, c := range changes {
		line := strings.TrimPrefix(string(c.Action)+" "+c.What, "do ")
		fmt.Fprintf(&text, "%s\n%s", strings.TrimSuffix(line+": "+c.Reason, ": "), c.Diff)
	}
	return text.String()
}

// isInteractive reports whether a person can see a question and answer it.
func (p *program) isInteractive() bool {
	in, _ := p.In.(*os.File)
	out, _ := p.ErrOut.(*os.File)
	return in != nil && out != nil && term.IsTerminal(int(in.Fd())) && term.IsTerminal(int(out.Fd()))
}
