package cmd

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/phases/doctor"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/release"
)

// doctorReport is the result of doctor with -o.
type doctorReport struct {
	metav1.TypeMeta `json:",inline"`
	Version         string           `json:"kubeinitVersion"`
	Node            string           `json:"node"`
	Role            string           `json:"role"`
	Healthy         bool             `json:"healthy"`
	Checks          []doctor.Finding `json:"checks"`
}

type doctorOptions struct {
	criSocket, bundle string
	printer           *kube.Printer
}

func (p *program) doctorCommand() *cobra.Command {
	var options doctorOptions
	command := &cobra.Command{
		Use:   "doctor",
		Short: "Check this node, and name what is wrong with it",
		Long: p.help(`
			Check this node's host, runtime, kubelet, components, etcd members, certificates, tokens
			and version skew. It works at any time, on a node that kubeadm made too, and changes nothing.

			The exit code is 1 if a check has failed, and otherwise 0: warnings do not count.`),
		Example: p.example(`
			kubeinit doctor
			kubeinit doctor -o json --bundle report.tar.gz`),
		Args: cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error { return p.runDoctor(command.Context(), options) },
	}
	command.Flags().StringVar(&options.criSocket, "cri-socket", "", criSocketUsage)
	command.Flags().StringVar(&options.bundle, "bundle", "", "Also write a new .tar.gz file for a bug report: settings and logs, with no key or token")
	options.printer = kube.NewPrinter(command)
	return command
}

func (p *program) runDoctor(ctx context.Context, options doctorOptions) error {
	structured, err := options.printer.Structured()
	if err != nil {
		return err
	}
	if !p.host.Machine.Privileged() {
		return errors.New("doctor needs root, to read this node's credentials and ask its container runtime")
	}
	if options.bundle != "" && p.host.Exists(options.bundle) {
		return fmt.Errorf("%s exists, and --bundle replaces no file", options.bundle)
	}
	w := p.realWorld(0)
	node, err := doctor.Find(ctx, w.host, w.connect, w.dialEtcd, options.criSocket)
	if err != nil {
		return err
	}
	report := doctorReport{
		TypeMeta: metav1.TypeMeta{APIVersion: resultVersion, Kind: "DoctorReport"}, Version: release.Build().GitVersion,
		Node: node.Name(), Role: node.Role(), Checks: node.Examine(ctx),
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	var failed []string
	for _, check := range report.Checks {
		if check.Status == doctor.Failed {
			failed = append(failed, check.Name)
		}
	}
	if report.Healthy = len(failed) == 0; structured {
		err = options.printer.Print(p.Out, &report)
	} else {
		err = p.printf("%s", report.table())
	}
	if err == nil && options.bundle != "" {
		err = p.writeBundle(ctx, node, report, options.bundle)
	}
	if err == nil && !report.Healthy {
		return fmt.Errorf("these checks failed: %s", strings.Join(failed, ", "))
	}
	return err
}

func (r doctorReport) table() string {
	width := 0
	for _, check := range r.Checks {
		width = max(width, len(check.Name))
	}
	var table strings.Builder
	row := func(status, area, name, detail string) {
		start := fmt.Sprintf("%-8s %-13s %-*s  ", status, area, width, name)
		table.WriteString(strings.TrimRight(start+strings.ReplaceAll(detail, "\n", "\n        "), " ") + "\n")
	}
	fmt.Fprintf(&table, "Node %s, role %s\n\n", r.Node, r.Role)
	row("STATUS", "AREA", "CHECK", "DETAIL")
	for _, check := range r.Checks {
		status := string(check.Status)
		if check.Status == doctor.Failed || check.Status == doctor.Warning {
			status = strings.ToUpper(status)
		}
		row(status, check.Area, check.Name, check.Detail)
	}
	return table.String()
}

func (p *program) writeBundle(ctx context.Context, node *doctor.Node, report doctorReport, path string) error {
	data, err := json.MarshalIndent(report, "", "  ")
	if err == nil {
		data, err = node.Bundle(ctx, data)
	}
	if err == nil {
		err = p.host.Files.WriteFile(path, data, 0o600)
	}
	if err == nil {
		event.Note(ctx, "wrote %s; it holds no key or token, but does name this cluster's hosts and addresses", path)
	}
	return err
}
