package cmd

import (
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"sync"
	"text/tabwriter"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/runtime/schema"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

const dryRunDone = "This was a dry run: nothing was changed.\n"

// kubeadmListing annotates a command whose -o kubeadm defines. It prints nothing on stdout when it fails,
// since scripts would take an Error for an entry.
const kubeadmListing = "kubeadmListing"

// resultPrinter is the -o flag, which all commands share.
type resultPrinter struct {
	printer *kube.Printer
	flags   *pflag.FlagSet
	// structured means that stdout is reserved for one document.
	structured bool

	mu     sync.Mutex
	events []output.Event
	// printed means that a document has been written to stdout, and failed that it was an Error. stdout never gets both a result and an Error.
	printed, failed bool
}

func (r *resultPrinter) init() {
	holder := &cobra.Command{}
	r.printer, r.flags = kube.NewPrinter(holder), holder.Flags()
}

// addFlag gives -o to each command of a tree that has none yet.
func (r *resultPrinter) addFlag(command *cobra.Command) {
	for _, sub := range command.Commands() {
		r.addFlag(sub)
	}
	if _, holdsPhases := command.Annotations[runsPhases]; (holdsPhases || !command.HasSubCommands()) && command.Flags().Lookup("output") == nil {
		command.Flags().AddFlag(r.flags.Lookup("output"))
	}
}

// withTemplateFlags gives a command -o and kubectl's related flags, such as --template.
func (p *program) withTemplateFlags(command *cobra.Command) *cobra.Command {
	command.Flags().AddFlagSet(p.results.flags)
	return command
}

// asKubeadmListing is withTemplateFlags for a command whose -o kubeadm defines.
func (p *program) asKubeadmListing(command *cobra.Command) *cobra.Command {
	command.Annotations = map[string]string{kubeadmListing: ""}
	return p.withTemplateFlags(command)
}

// keep records the events that are repeated in a result's Events.
func (r *resultPrinter) keep(e event.Event) {
	kind := map[event.Kind]output.EventType{event.Warned: output.EventWarning, event.Noted: output.EventNote, event.Unknown: output.EventUnknown}[e.Kind]
	if kind == "" || e.Kind == event.Unknown && e.Reason == "" {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.events = append(r.events, output.Event{Type: kind, Phase: e.Phase, Check: e.Check, Message: strings.TrimSuffix(e.Text+": "+e.Reason, ": ")})
}

// hasFailed reports whether an Error has been printed to stdout, as happens when an interrupted run outlasts documentGrace.
func (r *resultPrinter) hasFailed() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.failed
}

type document interface{ GetObjectKind() schema.ObjectKind }

// print writes a command's result to stdout: the document with -o, and otherwise the text.
func (p *program) print(result document, text string) error {
	if !p.results.structured {
		return p.printf("%s", text)
	}
	p.reporter.Close()
	r := &p.results
	r.mu.Lock()
	defer r.mu.Unlock()
	_, isError := result.(*output.Error)
	if r.failed || isError && r.printed {
		return nil
	}
	r.printed, r.failed = true, isError
	if own, ok := result.(output.Result); ok {
		own.GetHeader().Events = r.events
	}
	return r.printer.Print(p.Out, result)
}

// printDocument prints text that is meant for other tools. With -o, the text is wrapped in a Document.
func (p *program) printDocument(content string) error {
	return p.print(&output.Document{Header: output.NewHeader("Document"), Content: content}, content)
}

// unlessDryRun returns text, or the closing message of a dry run if op was one.
func unlessDryRun(op output.Operation, text string) string {
	if op.DryRun {
		return dryRunDone
	}
	return text
}

// printError prints an Error document to stdout after a failure, if JSON or YAML was asked for.
func (p *program) printError(command *cobra.Command, args []string, described *output.Error) {
	if _, listing := command.Annotations[kubeadmListing]; listing {
		return
	}
	format := p.results.flags.Lookup("output")
	if !p.parsed {
		// Parsing may have stopped before it reached -o.
		lenient := pflag.NewFlagSet("", pflag.ContinueOnError)
		lenient.ParseErrorsAllowlist.UnknownFlags, lenient.Usage = true, func() {}
		lenient.SetOutput(io.Discard)
		lenient.AddFlag(format)
		_ = lenient.Parse(args)
		p.results.structured, _ = p.results.printer.Structured()
	}
	if name := format.Value.String(); name == "json" || name == "yaml" {
		described.Cause, described.Fix = p.reporter.Rename(described.Cause), p.reporter.Rename(described.Fix)
		_ = p.print(described, "") // The error is on stderr too.
	}
}

// printf writes a result to stdout.
func (p *program) printf(format string, args ...any) error {
	p.reporter.Close()
	_, err := io.WriteString(p.Out, fmt.Sprintf(format, args...))
	return err
}

// indentedJSON encodes a value as indented JSON, for the documents that have no kind.
func indentedJSON(value any) (string, error) {
	var text strings.Builder
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", "  ")
	err := encoder.Encode(value)
	return text.String(), err
}

// table returns what fill writes, with its tab-separated cells lined up as in kubeadm's listings.
func table(fill func(io.Writer)) string {
	var text strings.Builder
	cells := tabwriter.NewWriter(&text, 10, 4, 3, ' ', 0)
	fill(cells)
	_ = cells.Flush() // A strings.Builder takes everything.
	return text.String()
}
