// Package cmd is kubeinit's command line: it parses flags, calls one operation and prints its result. Its Go
// API is only for cmd/kubeinit, and has no compatibility guarantee.
package cmd

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/go-logr/logr"
	"github.com/lithammer/dedent"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/cli-runtime/pkg/genericiooptions"
	"k8s.io/klog/v2"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/cmd/internal/readguard"
	"github.com/kubeinit/kubeinit/app/cmd/internal/ui"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/journal"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// The exit code and the message of a run that a signal has interrupted.
const (
	ExitInterrupted    = 130
	InterruptedMessage = "Interrupted. Nothing is half written: re-run the same command to resume."
)

var errInterrupted = failure.New(output.ReasonInterrupted, "a signal has stopped the command", "re-run the same command to resume")

// documentGrace is how long an interrupted run may take to stop before its Error is printed anyway. The process exits soon after.
const documentGrace = 500 * time.Millisecond

// program is one run of the binary.
type program struct {
	// name is kubeinit, or kubeadm when the binary is called that.
	name string
	genericiooptions.IOStreams
	sys *node.System
	// stop ends the run, which then fails with the given error.
	stop context.CancelCauseFunc
	// parsed is set once the command line has been accepted.
	parsed bool

	verbosity ui.Verbosity
	reporter  *ui.Reporter
	results   resultPrinter
}

// Execute runs a command line, whose first word is the binary, and returns the exit code.
func Execute(ctx context.Context, commandLine []string, streams genericiooptions.IOStreams) int {
	// client-go's own log can hold the bodies of requests, and so secrets.
	klog.SetLogger(logr.Discard())
	p := &program{IOStreams: streams, sys: node.Local()}
	return p.execute(ctx, commandLine)
}

// Tree returns the command tree for generating documentation. The commands must not be run.
func Tree() *cobra.Command { return (&program{name: "kubeinit"}).rootCommand() }

func (p *program) execute(ctx context.Context, commandLine []string) int {
	p.name = "kubeinit"
	if strings.TrimSuffix(filepath.Base(commandLine[0]), ".exe") == "kubeadm" {
		p.name = "kubeadm"
	}
	p.reporter = ui.NewReporter(p.ErrOut, p.name, &p.verbosity)
	root := p.rootCommand()
	root.SetArgs(commandLine[1:])
	running, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	p.stop = stop
	running, changes := journal.Start(event.WithSink(running, func(e event.Event) {
		p.results.keep(e)
		p.reporter.Report(e)
	}))

	command, _, _ := root.Find(commandLine[1:]) // Executing reports an unknown command.
	printError := func(err error) { p.printError(command, commandLine[1:], plan.Describe(err, changes)) }
	ended := make(chan struct{})
	defer close(ended)
	defer context.AfterFunc(ctx, func() {
		select {
		case <-ended:
		case <-time.After(documentGrace):
			printError(errInterrupted)
		}
	})()
	err := checkPasted(command, commandLine[1:])
	if err == nil {
		err = root.ExecuteContext(running)
	}
	if ctx.Err() == nil && running.Err() != nil {
		err = context.Cause(running)
	}
	p.reporter.Close()
	switch code, silent := errors.AsType[exitCode](err); {
	case (err == nil || silent) && !p.results.hasFailed():
		return int(code)
	case ctx.Err() != nil:
		_, _ = fmt.Fprintln(p.ErrOut, InterruptedMessage)
		printError(errInterrupted)
		return ExitInterrupted
	case !p.parsed:
		err = failure.Because(output.ReasonInvalidArgument, err)
	}
	if onHosts, ok := errors.AsType[*failure.OnHosts](err); ok && !p.results.structured {
		_ = p.printf("%s\n", hostTable(onHosts.Hosts)) // The error comes next, wherever stdout has gone.
	}
	p.reporter.Error(event.Redact(err.Error()))
	printError(err)
	if _, like := command.Annotations[troubleIsTwo]; like {
		return 2
	}
	return 1
}

// prepare runs once the command line has been parsed.
func (p *program) prepare(command *cobra.Command, rootfs string) (err error) {
	if p.results.structured, err = p.results.printer.Structured(); err != nil {
		return err
	}
	p.parsed = true
	warnUnused(command, "here: log lines have no headers", headerFlags()...)
	dryRun, _ := command.Flags().GetBool("dry-run")
	p.showAsDryRun(dryRun)
	_, p.sys.Scheduled = command.Annotations[runsOnTimer]
	p.sys.Command, p.sys.LiveProgress = command.CommandPath(), p.reporter.Live()
	p.guardReads(command)
	if rootfs == "" {
		return nil
	}
	return host.Chroot(rootfs)
}

// showAsDryRun words the progress as what would happen. A configuration file can ask for a dry run too.
func (p *program) showAsDryRun(dryRun bool) {
	if dryRun {
		p.reporter.Plan()
	}
}

// guardReads makes a failed disk read stop the run, except in the commands that must work on a broken host.
func (p *program) guardReads(command *cobra.Command) {
	for ; command != nil; command = command.Parent() {
		if slices.Contains(names{"reset", "doctor", "agent", "certs check-expiration", "node status", "cluster remote facts"}, strings.TrimPrefix(command.CommandPath(), p.name+" ")) {
			return
		}
	}
	guarded := *p.sys.Host
	guarded.Files = readguard.Watch(guarded.Files, p.stop)
	p.sys.Host = &guarded
}

// runsOnTimer annotates the commands that the timers run.
const runsOnTimer = "runsOnTimer"

// troubleIsTwo annotates a command that exits like diff(1): with 1 if there are differences, and with 2 on an error.
const troubleIsTwo = "troubleIsTwo"

// exitCode is an error that only sets the exit code, for a run that has already printed its output.
type exitCode int

func (c exitCode) Error() string { return "exit code " + strconv.Itoa(int(c)) }

func (p *program) rootCommand() *cobra.Command {
	var rootfs string
	p.results.init()
	root := &cobra.Command{
		Use:   p.name,
		Short: "Turn Linux hosts into a Kubernetes cluster",
		Long: p.help(`
			kubeinit turns Linux hosts into a Kubernetes cluster. It takes kubeadm's commands,
			configuration files and clusters, and every command is safe to run again.`),
		Example: p.example(`
			# On the first control plane
			kubeinit init --pod-network-cidr 10.244.0.0/16

			# On each other host, the command that init printed
			kubeinit join 192.0.2.10:6443 --token TOKEN --discovery-token-ca-cert-hash sha256:PIN`),
		SilenceErrors:     true,
		SilenceUsage:      true,
		PersistentPreRunE: func(command *cobra.Command, _ []string) error { return p.prepare(command, rootfs) },
	}
	root.SetIn(p.In)
	root.SetOut(p.Out)
	root.SetErr(p.ErrOut)
	root.SetFlagErrorFunc(func(command *cobra.Command, err error) error {
		return fmt.Errorf("%s; `%s --help` lists the flags", hideLongRuns(err.Error()), command.CommandPath())
	})
	flags := root.PersistentFlags()
	flags.StringVar(&rootfs, "rootfs", "", "Chroot into this directory first, as when running from a container with the host mounted")
	flags.IntVarP(&p.verbosity.Level, "v", "v", 0, "Detail of the progress: 1 adds what was already right and the content of new files, 5 each request to the API server")
	flags.Var(&p.verbosity, "vmodule", "Levels of -v for some phases, such as certs=1,addon/*=5")
	for _, name := range headerFlags() {
		flags.Bool(name, false, "")
		flags.Lookup(name).Hidden = true
	}
	root.AddCommand(p.initCommand(), p.joinCommand(), p.resetCommand(), p.tokenCommand(), p.nodeCommand(), p.doctorCommand(), p.configCommand(), p.versionCommand())
	root.AddCommand(p.certsCommand(), p.kubeconfigCommand(), p.addonCommand(), p.diffCommand(), p.applyCommand(), p.upgradeCommand(), p.backupCommand(), p.secretsCommand())
	root.AddCommand(p.clusterCommand(), p.bundleCommand())
	p.results.addFlag(root)
	root.AddCommand(p.agentCommand(), absentCommand("alpha", "there are no alpha commands"))
	// As with kubeadm, --cert_dir means --cert-dir. Up to 1.31, --output had another name.
	root.SetGlobalNormalizationFunc(func(_ *pflag.FlagSet, name string) pflag.NormalizedName {
		if name == "experimental-output" {
			return "output"
		}
		return pflag.NormalizedName(strings.ReplaceAll(name, "_", "-"))
	})
	// cobra's own group would exit 0 on an unknown shell.
	root.InitDefaultCompletionCmd()
	if completion, _, err := root.Find([]string{"completion"}); err == nil {
		group(completion).Annotations = map[string]string{exampleArguments: " > " + p.name + ".completion"}
	}
	completeExamples(root, "")
	nameSurplusArguments(root)
	return root
}

// absentCommand returns a hidden stub for a kubeadm command that kubeinit lacks. The stub fails with the reason.
func absentCommand(name, reason string) *cobra.Command {
	return &cobra.Command{
		Use: name, Short: reason, Hidden: true, FParseErrWhitelist: cobra.FParseErrWhitelist{UnknownFlags: true},
		RunE: func(*cobra.Command, []string) error { return failure.Usage("%s", reason) },
	}
}

// headerFlags returns the flags that controlled kubeadm's log headers up to 1.33.
func headerFlags() []string { return []string{"add-dir-header", "skip-headers"} }

// group makes command a parent of the subcommands that fails unless one of them is named.
func group(command *cobra.Command, subcommands ...*cobra.Command) *cobra.Command {
	command.AddCommand(subcommands...)
	command.Args = cobra.ArbitraryArgs
	command.RunE = func(command *cobra.Command, args []string) error {
		var names []string
		for _, sub := range command.Commands() {
			if sub.IsAvailableCommand() {
				names = append(names, sub.Name())
			}
		}
		problem := "a subcommand is missing"
		if len(args) > 0 {
			problem = "unknown subcommand " + showWord(args[0])
		}
		return failure.Usage("%s; %s has %s", problem, command.CommandPath(), strings.Join(names, ", "))
	}
	return command
}

// help dedents a block of text, and replaces kubeinit with the name under which the binary was invoked.
func (p *program) help(text string) string {
	return strings.ReplaceAll(strings.TrimSpace(dedent.Dedent(text)), "kubeinit ", p.name+" ")
}

func (p *program) example(text string) string {
	return strings.ReplaceAll("  "+strings.ReplaceAll(p.help(text), "\n", "\n  "), "\n  \n", "\n\n")
}

type names = []string
