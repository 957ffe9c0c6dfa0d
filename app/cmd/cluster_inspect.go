package cmd

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/spf13/cobra"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	clusterops "github.com/kubeinit/kubeinit/app/internal/ops/cluster"
)

func (p *program) clusterStatusCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "status",
		Short: "Say how each host stands",
		Long:  p.help(`List the hosts of the file and any other Nodes, with their state and versions. It works with hosts or the cluster down.`),
	}
	var options clusterops.Options
	return p.onCluster(command, &options, func(ctx context.Context, _ []string) error {
		status, err := clusterops.Status(ctx, p.sys, options)
		if err != nil {
			return err
		}
		text := "No cluster answers.\n"
		if status.Endpoint != "" {
			text = fmt.Sprintf("Kubernetes %s, at %s\n", status.KubernetesVersion, status.Endpoint)
		}
		return p.print(status, text+hostTable(status.Hosts))
	})
}

func (p *program) clusterDoctorCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "doctor",
		Short: "Check every node, and compare the hosts",
		Long: p.help(`
			Run "kubeinit doctor" on every node, and show what has failed or draws a warning. If the file
			has a profile, that includes drift from it, which "cluster apply" undoes.

			The exit code is 1 if a check has failed, and otherwise 0.`),
	}
	var options clusterops.Options
	profile := command.Flags().String("profile", "", doctorProfileUsage)
	return p.onCluster(command, &options, func(ctx context.Context, _ []string) error {
		report, err := clusterops.Doctor(ctx, p.sys, options, *profile)
		if err != nil {
			return err
		}
		if err := p.print(report, strings.TrimPrefix(hostTable(report.Hosts), "\n")+"\n"+findingsText(report)); err != nil || report.Healthy {
			return err
		}
		return exitCode(1)
	})
}

func findingsText(report *output.ClusterDoctorReport) string {
	return cmp.Or(table(func(out io.Writer) {
		for _, node := range append([]output.DoctorReport{{Node: "(cluster)", Checks: report.Checks}}, report.Nodes...) {
			for _, check := range node.Checks {
				if check.Status == output.CheckFailed || check.Status == output.CheckWarning {
					fmt.Fprintf(out, "%s\t%s\t%s\t%s\n", strings.ToUpper(string(check.Status)), node.Node, check.Name, strings.Join(strings.Fields(check.Detail), " "))
				}
			}
		}
	}), "Every check has passed.\n")
}

func (p *program) clusterKubeconfigCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "kubeconfig",
		Short: "Print a short-lived kubeconfig",
		Long: p.help(`
			Print a kubeconfig with a new certificate, by default an administrator's. A certificate cannot
			be revoked, so it is short-lived, and admin.conf stays on the control planes.`),
		Example: p.example(`(umask 077; kubeinit cluster kubeconfig --config cluster.yaml > ~/.kube/config)`),
	}
	var options clusterops.Options
	var user clusterops.User
	command.Flags().StringVar(&user.Name, "client-name", "", "The user's name (default: yours on this workstation)")
	command.Flags().StringSliceVar(&user.Groups, "org", names{"kubeadm:cluster-admins"}, "The user's groups")
	command.Flags().DurationVar(&user.Lifetime, "validity-period", 8*time.Hour, "How long the certificate lasts")
	return p.onCluster(command, &options, func(ctx context.Context, _ []string) error {
		user.Name = cmp.Or(user.Name, clusterops.UserName())
		kubeconfig, err := clusterops.Kubeconfig(ctx, p.sys, options, user)
		if err != nil {
			return err
		}
		return p.printDocument(kubeconfig)
	})
}
