package cmd

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	clusterops "github.com/kubeinit/kubeinit/app/internal/ops/cluster"
)

func (p *program) clusterCommand() *cobra.Command {
	return group(&cobra.Command{
		Use:   "cluster",
		Short: "Make and run a whole cluster from one file, over SSH",
		Long: p.help(`
			Act on every host in a file's Hosts document, from a Linux or macOS workstation. These
			commands log in with the system's ssh, become root with sudo, and upload kubeinit.

			The hosts and the cluster are the only state. After any interruption, the same command
			finishes the job, from any workstation.`),
		Annotations: map[string]string{exampleArguments: " --config cluster.yaml"},
	}, p.clusterDiffCommand(), p.clusterApplyCommand(), p.clusterStatusCommand(), p.clusterDoctorCommand(), p.clusterKubeconfigCommand(),
		p.clusterBackupCommand(), p.clusterRestoreCommand(), p.clusterRenewCommand(), p.clusterRotateCommand(), p.clusterResetCommand(), p.remoteCommand())
}

// onCluster adds the flags for reaching the hosts to a command, and makes the command fill in options and then call run.
func (p *program) onCluster(command *cobra.Command, options *clusterops.Options, run func(ctx context.Context, args []string) error) *cobra.Command {
	f, flags := newConfigFlags(), command.Flags()
	f.Lookup("config").Usage = "The cluster's file, with a Hosts document, or - for stdin (required)"
	f.offer(flags, "config")
	flags.BoolVar(&options.AcceptNewHostKeys, "accept-new-host-keys", false, "Trust and record the key of a host that ssh does not know yet; a changed key is still refused")
	flags.StringArrayVar(&options.Binaries, "binary", nil, "A Linux build of this release, for the hosts of its architecture; may repeat (default: this program)")
	flags.IntVar(&options.MaxConnections, "max-connections", 32, "How many SSH connections may be open at once")
	passwordFile := flags.String("sudo-password-file", "", "A file whose first line is the hosts' sudo password (default: ask, if sudo does)")
	options.Password = func() (string, error) { return p.sudoPassword(*passwordFile) }
	if command.Args == nil {
		command.Args = cobra.NoArgs
	}
	command.RunE = func(command *cobra.Command, args []string) (err error) {
		if f.path == "" {
			return failure.Usage("name the cluster's file with --config")
		}
		if options.File, err = p.load(f, configv1.KindHosts); err != nil {
			return err
		}
		return run(command.Context(), args)
	}
	return p.withTemplateFlags(command)
}

func (p *program) sudoPassword(path string) (string, error) {
	if path != "" {
		text, err := os.ReadFile(path)
		line, _, _ := strings.Cut(strings.TrimPrefix(string(text), "\ufeff"), "\n")
		return strings.TrimSuffix(line, "\r"), failure.Because(output.ReasonInvalidArgument, err)
	}
	in, isFile := p.In.(*os.File)
	if !isFile || !p.isInteractive() {
		return "", failure.New(output.ReasonPermissionDenied, "sudo asks for a password", "give it with --sudo-password-file, or run this on a terminal")
	}
	_, _ = fmt.Fprint(p.ErrOut, "sudo password on the hosts: ")
	password, err := term.ReadPassword(int(in.Fd()))
	_, _ = fmt.Fprintln(p.ErrOut)
	return string(password), err
}

// changingCluster is like onCluster, for a command that shows a plan, asks for confirmation, and ends with a table of the hosts.
func (p *program) changingCluster(command *cobra.Command, options *clusterops.Options, run func(context.Context, []string) (*output.ClusterResult, error)) *cobra.Command {
	options.Reviewer = p.addReviewFlags(command, &options.DryRun)
	return p.onCluster(command, options, func(ctx context.Context, args []string) error {
		result, err := run(ctx, args)
		if err != nil {
			return err
		}
		text := hostTable(result.Hosts)
		if !result.Changed {
			text += "\nThere was nothing to do.\n"
		}
		return p.print(result, unlessDryRun(result.Operation, text))
	})
}

func addIgnoredChecksFlag(command *cobra.Command, options *clusterops.Options) {
	command.Flags().StringSliceVar(&options.IgnoredChecks, "ignore-preflight-errors", nil, "Checks whose errors become warnings, here and on every host, or all")
}

func addBatchFlag(command *cobra.Command, options *clusterops.Options) {
	command.Flags().StringVar(&options.MaxUnavailable, "max-unavailable", "10%", "How many workers may be disturbed at once, as a number or a percentage; at least one")
}

// addPlanFlags adds the flags that shape the plan of apply.
func addPlanFlags(command *cobra.Command, options *clusterops.Options) {
	addIgnoredChecksFlag(command, options)
	addBatchFlag(command, options)
	options.MayPrepare = true
	command.Flags().StringArrayVar(&options.Bundles, "bundle", nil, bundleUsage)
	command.Flags().BoolVar(&options.Prune, "prune", false, "Drain, reset and remove the nodes that the file does not list")
}

func addDrainFlag(command *cobra.Command, options *clusterops.Options) {
	command.Flags().DurationVar(&options.DrainTimeout, "drain-timeout", 5*time.Minute, "How long a node's pods may take to leave it")
}

func hostTable(hosts []output.ClusterMember) string {
	withVersions := slices.ContainsFunc(hosts, func(h output.ClusterMember) bool { return h.KubeletVersion+h.APIServerVersion != "" })
	lines := strings.Split(table(func(out io.Writer) {
		heading := output.ClusterMember{Node: "NODE", Address: "ADDRESS", Role: "ROLE", State: "STATE", APIServerVersion: "API SERVER", KubeletVersion: "KUBELET"}
		for _, h := range append([]output.ClusterMember{heading}, hosts...) {
			fmt.Fprintf(out, "%s\t%s\t%s\t%s\t", h.Node, h.Address, h.Role, h.State)
			if withVersions {
				fmt.Fprintf(out, "%s\t%s\t", cmp.Or(h.APIServerVersion, "-"), cmp.Or(h.KubeletVersion, "-"))
			}
			fmt.Fprintln(out, h.Detail)
		}
	}), "\n")
	for i, line := range lines {
		lines[i] = strings.TrimRight(line, " ")
	}
	return "\n" + strings.Join(lines, "\n")
}

func (p *program) clusterDiffCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "diff",
		Short: "Show what cluster apply would do",
		Long: p.help(`
			Show the plan that takes the hosts to the file. It changes nothing but for the upload of
			kubeinit, which it leaves beside the installed one.

			The exit code is 0 if there is nothing to do, 1 if there is, and 2 for trouble, such as a
			host that cannot be reached.`),
		Annotations: map[string]string{troubleIsTwo: ""},
	}
	options := clusterops.Options{DryRun: true, Reviewer: &reviewer{program: p}}
	addPlanFlags(command, &options)
	return p.onCluster(command, &options, func(ctx context.Context, _ []string) error {
		result, err := clusterops.Apply(ctx, p.sys, options)
		if err != nil {
			return err
		}
		var code exitCode
		if result.Changed {
			code, result.Changed = 1, false
		}
		noteworthy := slices.DeleteFunc(slices.Clone(result.Hosts), func(h output.ClusterMember) bool { return h.Detail == "" })
		if slices.ContainsFunc(noteworthy, func(h output.ClusterMember) bool { return h.State == output.HostUnreachable }) {
			code = 2
		}
		var text string
		if len(noteworthy) > 0 {
			text = hostTable(noteworthy)
		}
		return cmp.Or(p.print(result, text), error(code))
	})
}

func (p *program) clusterApplyCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "apply",
		Short: "Make, adopt, grow, change or upgrade the cluster, to match the file",
		Long: p.help(`
			Gather facts from all hosts, show one plan, ask, and carry it out. Control planes change one
			at a time, and workers in batches. It stops at the first failure.

			A node that the file does not list is left alone, unless --prune is given.`),
		Example: p.example(`
			kubeinit cluster apply --config cluster.yaml
			kubeinit cluster apply --config cluster.yaml --prune --max-unavailable 3 --yes`),
	}
	var options clusterops.Options
	addPlanFlags(command, &options)
	addDrainFlag(command, &options)
	return p.changingCluster(command, &options, func(ctx context.Context, _ []string) (*output.ClusterResult, error) {
		return clusterops.Apply(ctx, p.sys, options)
	})
}

func (p *program) clusterResetCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "reset",
		Short: "Destroy the cluster, by resetting every host",
		Long:  p.help(`Run "kubeinit reset" on every host of the file, workers first. The cluster's keys and data are lost.`),
	}
	var options clusterops.Options
	return p.changingCluster(command, &options, func(ctx context.Context, _ []string) (*output.ClusterResult, error) {
		return clusterops.Reset(ctx, p.sys, options)
	})
}
