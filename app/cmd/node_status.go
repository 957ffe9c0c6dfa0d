package cmd

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/ops/status"
)

func (p *program) nodeStatusCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "status",
		Short: "Describe this host, and the node that it is",
		Long: p.help(`
			Describe this host: its operating system, addresses, clock, container runtime and kubelet.
			On a node, add its role, cluster, components, unfinished work, certificates and timers.

			It works on any host, with the cluster down too, and changes nothing. What it cannot read
			draws a warning, and the exit code is still 0. To check a node's health, use doctor.`),
		Example: p.example(`
			kubeinit node status
			kubeinit node status -o jsonpath='{.role}'`),
		Args: cobra.NoArgs,
	}
	criSocket := command.Flags().String("cri-socket", "", criSocketUsage)
	command.RunE = func(command *cobra.Command, _ []string) error {
		result, err := status.Read(command.Context(), p.sys, *criSocket)
		if err != nil {
			return err
		}
		return p.print(result, table(func(out io.Writer) { writeStatus(out, result) }))
	}
	return command
}

func writeStatus(out io.Writer, s *output.NodeStatus) {
	// row prints the values that are not empty.
	row := func(name string, values ...string) {
		values = slices.DeleteFunc(slices.Clone(values), func(value string) bool { return value == "" })
		fmt.Fprintf(out, "%s:\t%s\n", name, cmp.Or(strings.Join(values, ", "), "none"))
	}
	either := func(condition bool, yes, no string) string { return map[bool]string{true: yes, false: no}[condition] }
	row("Host", s.Host.Hostname)
	row("OS", s.Host.OS.Name, s.Host.OS.Kernel, s.Host.Architecture)
	row("Addresses", s.Host.Addresses...)
	row("Machine ID", s.Host.MachineID)
	row("Product UUID", s.Host.ProductUUID)
	row("Clock", s.Host.Clock.Time.Format(time.RFC3339), either(s.Host.Clock.Synchronized, "synchronized", "not synchronized"))
	if r := s.Runtime; r != nil {
		row("Runtime", r.Name+" "+r.Version, r.Socket, either(r.NetworkReady, "", "no pod network"))
	} else {
		row("Runtime")
	}
	row("Kubelet", cmp.Or(s.KubeletVersion, "not installed"), either(s.KubeletRunning, "running", "not running"))
	if row("Role", string(s.Role)); s.Role == output.RoleNone {
		return
	}
	row("Node", s.Node)
	if c := s.Cluster; c != nil {
		row("Cluster", c.Endpoint, c.KubernetesVersion, either(c.Reachable, "", "not reachable"))
		row("CA pin", c.CACertHashes...)
	}
	for _, component := range s.Components {
		row(component.Name, component.Version, either(component.Running, "running", "not running"))
	}
	row("Unfinished operation", s.UnfinishedOperation)
	if len(s.InterruptedChanges) > 0 {
		row("Interrupted changes", s.InterruptedChanges...)
	}
	row("Pending changes", append(names{either(s.PendingChanges == nil, "unknown", "")}, s.PendingChanges...)...)
	if present := slices.DeleteFunc(slices.Clone(s.Certificates), func(c output.Certificate) bool { return c.Missing }); len(present) > 0 {
		first := slices.MinFunc(present, func(a, b output.Certificate) int { return cmp.Compare(a.ResidualTime, b.ResidualTime) })
		row("First certificate expiry", first.ExpirationDate.UTC().Format(time.RFC3339), first.Name, either(first.ResidualTime < 0, "expired", ""))
	}
	for _, name := range slices.Sorted(maps.Keys(s.Timers)) {
		timer := s.Timers[name]
		row(name, either(timer.Enabled, "enabled", "disabled"), timer.NextRun, either(timer.Failure != nil, "its last run failed", ""))
	}
}
