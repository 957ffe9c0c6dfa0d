package cmd

import (
	"errors"

	"github.com/spf13/cobra"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	certsops "github.com/kubeinit/kubeinit/app/internal/ops/certs"
	"github.com/kubeinit/kubeinit/app/phases/certs/renewal"
)

func (p *program) certsRenewCommand() *cobra.Command {
	commands := []*cobra.Command{p.renewCommand("all", "Renew all of this node's certificates")}
	for _, leaf := range renewal.Leaves() {
		commands = append(commands, p.renewCommand(leaf.Name, "Renew the certificate that "+leaf.Purpose))
	}
	return group(&cobra.Command{
		Use:   "renew",
		Short: "Renew this node's certificates",
		Long: p.help(`
			Give certificates a new key and a new lifetime. Each keeps its subject and names, and gains
			the names that the configuration lists. It works with the cluster down, and on one whose
			certificates have expired, the kubelet's too.

			Some files are read only as a component starts. --restart restarts those components, and no others.`),
		Example: p.example(`kubeinit certs renew all --if-expiring 30d --restart`),
	}, commands...)
}

func (p *program) renewCommand(name, short string) *cobra.Command {
	command := &cobra.Command{Use: name, Short: short, Example: p.example("kubeinit certs renew " + name + " --if-expiring 30d --restart"), Args: cobra.NoArgs}
	command.Annotations = map[string]string{runsOnTimer: ""}
	load := p.addCertsSourceFlags(command)
	var options certsops.RenewOptions
	if name != "all" {
		options.Name = name
	}
	command.Flags().Var(&options.IfExpiring, "if-expiring", "Renew only what expires within this time, such as 30d")
	command.Flags().BoolVar(&options.Restart, "restart", false, "Restart the components that hold a changed file, and wait for them")
	command.Flags().BoolVar(&options.DryRun, "dry-run", false, "Show what would be renewed and restarted, and change nothing")
	command.RunE = func(command *cobra.Command, _ []string) (err error) {
		if options.Source, err = load(); err != nil {
			return err
		}
		result, err := certsops.Renew(command.Context(), p.sys, options)
		switch {
		case err == nil:
			return p.print(&result.RenewResult, renewalLines(result)+unlessDryRun(result.Operation, renewalSummary(result, options)))
		case result == nil || p.results.structured:
			return err
		}
		return errors.Join(err, p.printf("%s", renewalLines(result)))
	}
	return command
}

// renewalLines returns a line for each certificate, worded as scripts expect from kubeadm.
func renewalLines(result *certsops.RenewResult) (text string) {
	for _, cert := range result.Certificates {
		switch {
		case cert.Status == output.RenewalMissing:
			text += "MISSING! certificate " + cert.Name + "\n"
		case cert.Status == output.RenewalExternal:
			text += "Detected external " + cert.CAName + ", certificate " + cert.Name + " can't be renewed\n"
		case result.DryRun:
			text += "certificate " + cert.Name + " would be renewed\n"
		default:
			text += "certificate " + cert.Name + " renewed\n"
		}
	}
	return text
}

func renewalSummary(result *certsops.RenewResult, options certsops.RenewOptions) string {
	switch {
	case options.Name != "":
	case result.RestartNeeded:
		return "\nDone renewing certificates. Restart kube-apiserver, kube-controller-manager and kube-scheduler, so that they use the new ones; --restart does that.\n"
	case result.Renewed:
		return "\nDone renewing certificates.\n"
	case options.IfExpiring.Given():
		return "Nothing is due within " + options.IfExpiring.Text + ".\n"
	case result.Worker:
		return "Nothing to renew: a worker's kubelet renews its own identity. --if-expiring with --restart renews the certificate that it serves.\n"
	}
	return ""
}
