// Package cmd is kubeinit's command line. Its Go API serves cmd/kubeinit alone, and carries no promise.
package cmd

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/go-logr/logr"
	"github.com/lithammer/dedent"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/cli-runtime/pkg/genericiooptions"
	"k8s.io/klog/v2"

	"github.com/kubeinit/kubeinit/app/cmd/internal/ui"
	"github.com/kubeinit/kubeinit/app/util/etcd"
	"github.com/kubeinit/kubeinit/app/util/etcd/etcdrestore"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// How a run that a signal stopped ends.
const (
	ExitInterrupted    = 130
	InterruptedMessage = "Interrupted. Nothing is half written: run the same command again to go on from here."
)

// program is one run of the binary, with the world that it acts on. Tests replace the world to inject faults.
type program struct {
	// name is kubeinit, or kubeadm when the binary is called that.
	name string
	genericiooptions.IOStreams
	host        *host.Host
	store       func(factory *kube.Factory, patience time.Duration) kube.Store
	dialEtcd    etcd.Dialer
	restoreEtcd etcd.Restorer
	lockPath    string
	serial      bool
	// dryRun is set once the command has chosen to change nothing.
	dryRun bool
	// stop ends the run, which then fails with the given error.
	stop context.CancelCauseFunc

	verbosity ui.Verbosity
	reporter  *ui.Reporter
}

// Execute runs a command line, whose first word is the program, and returns the exit code.
func Execute(ctx context.Context, commandLine []string, streams genericiooptions.IOStreams) int {
	// client-go's own log can hold the bodies of requests, and so secrets.
	klog.SetLogger(logr.Discard())
	p := &program{IOStreams: streams, host: host.Real(), store: (*kube.Factory).Store, dialEtcd: etcd.Dial, restoreEtcd: etcdrestore.Restore, lockPath: "/run/kubeinit.lock"}
	return p.execute(ctx, commandLine)
}

// Tree returns the commands, to be described and not run.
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
	command, _, _ := root.Find(commandLine[1:]) // Executing reports an unknown command.
	err := checkPasted(command, commandLine[1:])
	if err == nil {
		command, err = root.ExecuteContextC(event.WithSink(running, p.reporter.Report))
	}
	if ctx.Err() == nil && running.Err() != nil {
		err = context.Cause(running)
	}
	p.reporter.Close()
	switch code, silent := errors.AsType[exitCode](err); {
	case err == nil || silent:
		return int(code)
	case ctx.Err() != nil:
		_, _ = fmt.Fprintln(p.ErrOut, InterruptedMessage)
		return ExitInterrupted
	}
	p.reporter.Error(event.Redact(err.Error()))
	if _, like := command.Annotations[troubleIsTwo]; like {
		return 2
	}
	return 1
}

// troubleIsTwo annotates a command that exits as diff does, where 1 is an answer.
const troubleIsTwo = "troubleIsTwo"

// exitCode ends a run that has already said all there is to say.
type exitCode int

func (c exitCode) Error() string { return "exit code " + strconv.Itoa(int(c)) }

func (p *program) rootCommand() *cobra.Command {
	var rootfs string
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
		SilenceErrors: true,
		SilenceUsage:  true,
		PersistentPreRunE: func(command *cobra.Command, _ []string) error {
			warnUnused(command, "here: log lines have no headers", headerFlags()...)
			p.guardReads(command)
			if rootfs == "" {
				return nil
			}
			return host.Chroot(rootfs)
		},
	}
	root.SetIn(p.In)
	root.SetOut(p.Out)
	root.SetErr(p.ErrOut)
	root.SetFlagErrorFunc(func(command *cobra.Command, err error) error {
		return fmt.Errorf("%s; `%s --help` lists the flags", hideLongRuns(err.Error()), command.CommandPath())
	})
	flags := root.PersistentFlags()
	flags.StringVar(&rootfs, "rootfs", "", "Chroot into this folder first, as when running from a container with the host mounted")
	flags.IntVarP(&p.verbosity.Level, "v", "v", 0, "Detail of the progress: 1 adds what was already right and the content of new files, 5 each request to the API server")
	flags.Var(&p.verbosity, "vmodule", "Levels of -v for some phases, such as certs=1,addon/*=5")
	for _, name := range headerFlags() {
		flags.Bool(name, false, "")
		flags.Lookup(name).Hidden = true
	}
	root.AddCommand(p.initCommand(), p.joinCommand(), p.resetCommand(), p.tokenCommand(), p.nodeCommand(), p.doctorCommand(), p.configCommand(), p.versionCommand())
	root.AddCommand(p.certsCommand(), p.kubeconfigCommand(), p.addonCommand(), p.diffCommand(), p.applyCommand(), p.upgradeCommand(), p.backupCommand(), p.agentCommand())
	root.AddCommand(absentCommand("alpha", "there are no alpha commands"))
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

// absentCommand stands for one of kubeadm's, and fails with the reason.
func absentCommand(name, reason string) *cobra.Command {
	return &cobra.Command{
		Use: name, Short: reason, Hidden: true, FParseErrWhitelist: cobra.FParseErrWhitelist{UnknownFlags: true},
		RunE: func(*cobra.Command, []string) error { return errors.New(reason) },
	}
}

// headerFlags shaped kubeadm's log up to 1.33.
func headerFlags() []string { return []string{"add-dir-header", "skip-headers"} }

// group makes a command one that only holds others, and fails when it is given none of them.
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
		return errors.New(problem + "; " + command.CommandPath() + " has " + strings.Join(names, ", "))
	}
	return command
}

// help returns an indented block of text flush left, under the name by which the program was called.
func (p *program) help(text string) string {
	return strings.ReplaceAll(strings.TrimSpace(dedent.Dedent(text)), "kubeinit ", p.name+" ")
}

func (p *program) example(text string) string {
	return strings.ReplaceAll("  "+strings.ReplaceAll(p.help(text), "\n", "\n  "), "\n  \n", "\n\n")
}

// printf writes a result to stdout.
func (p *program) printf(format string, args ...any) error {
	p.reporter.Close()
	_, err := io.WriteString(p.Out, fmt.Sprintf(format, args...))
	return err
}
