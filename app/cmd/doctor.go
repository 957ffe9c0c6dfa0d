package cmd

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	doctorops "github.com/kubeinit/kubeinit/app/internal/ops/doctor"
)

const doctorProfileUsage = "With cis, report drift from that profile by check number, in place of the usual checks"

func (p *program) doctorCommand() *cobra.Command {
	var options doctorops.Options
	command := &cobra.Command{
		Use:   "doctor",
		Short: "Check this node, and name what is wrong with it",
		Long: p.help(`
			Check this node's host, runtime, kubelet, components, etcd members, certificates, tokens
			and version skew. It works at any time, on a node that kubeadm made too, and changes nothing.

			The exit code is 1 if a check has failed, and otherwise 0: warnings do not count.`),
		Example: p.example(`
			kubeinit doctor
			kubeinit doctor --profile cis
			kubeinit doctor -o json --bundle report.tar.gz`),
		Args: cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			report, err := doctorops.Run(command.Context(), p.sys, options)
			if report == nil {
				return err
			}
			return errors.Join(p.print(report, doctorTable(report)), err)
		},
	}
	command.Flags().StringVar(&options.CRISocket, "cri-socket", "", criSocketUsage)
	command.Flags().StringVar(&options.Profile, "profile", "", doctorProfileUsage)
	command.Flags().StringVar(&options.Bundle, "bundle", "", "Also write a new .tar.gz file for a bug report: settings and logs, with no key or token")
	return p.withTemplateFlags(command)
}

func doctorTable(r *output.DoctorReport) string {
	width := 0
	for _, check := range r.Checks {
		width = max(width, len(check.Name))
	}
	var text strings.Builder
	row := func(status, area, name, detail string) {
		start := fmt.Sprintf("%-8s %-13s %-*s  ", status, area, width, name)
		text.WriteString(strings.TrimRight(start+strings.ReplaceAll(detail, "\n", "\n        "), " ") + "\n")
	}
	fmt.Fprintf(&text, "Node %s, role %s\n\n", r.Node, r.Role)
	row("STATUS", "AREA", "CHECK", "DETAIL")
	for _, check := range r.Checks {
		status := string(check.Status)
		if check.Status == output.CheckFailed || check.Status == output.CheckWarning {
			status = strings.ToUpper(status)
		}
		row(status, check.Area, check.Name, check.Detail)
	}
	return text.String()
}
