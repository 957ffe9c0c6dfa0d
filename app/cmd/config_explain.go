package cmd

import (
	"fmt"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode"

	"github.com/spf13/cobra"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/ops/bootstrap"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/util/event"
)

func (p *program) configExplainCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "explain",
		Short: "Show the configuration that init would use on this host, and the address plan",
		Long: p.help(`
			Show each value that init would use on this host, with where it came from: a line of the
			file, a flag, the host, the profile or a default. Then show how the address ranges are used. Secrets
			are masked. It takes init's configuration flags, needs no root and changes nothing.`),
		Example: p.example(`
			kubeinit config explain --config cluster.yaml
			kubeinit config explain --service-cidr 10.96.0.0/22 -o jsonpath='{.addresses.dns}'`),
		Args: cobra.NoArgs,
	}
	flags := initFlags(&bootstrap.InitOptions{})
	flags.offer(command.Flags(), flags.settings...)
	command.RunE = func(command *cobra.Command, _ []string) error {
		ctx := command.Context()
		file, err := p.load(flags, v1beta4.KindInit, v1beta4.KindCluster, configv1.KindSettings)
		if err != nil {
			return err
		}
		cfg, err := file.Runtime(ctx, p.sys.Host)
		if err != nil {
			return err
		}
		if cfg.Node.CRISocket, err = config.CRISocket(ctx, p.sys.Host, cfg.Node.CRISocket); err != nil {
			return err
		}
		result := &output.Explanation{
			Header:    output.NewHeader("Explanation"),
			Addresses: cfg.AddressPlan(), Warnings: append([]string{}, preflight.AddressWarnings(p.sys.Host, cfg)...),
		}
		if result.Settings, err = file.Explain(cfg); err != nil {
			return err
		}
		for _, warning := range result.Warnings {
			event.Warn(ctx, "%s", warning)
		}
		return p.print(result, explanationText(result))
	}
	return p.withTemplateFlags(command)
}

func explanationText(e *output.Explanation) string {
	var text strings.Builder
	cells := tabwriter.NewWriter(&text, 0, 4, 2, ' ', 0)
	var kind string
	for i, setting := range e.Settings {
		if setting.Kind != kind {
			kind = setting.Kind
			fmt.Fprintf(cells, "\n%s\n", kind)
		}
		if strings.ContainsFunc(setting.Value, unicode.IsControl) {
			setting.Value = strconv.Quote(setting.Value)
		}
		fmt.Fprintf(cells, "  %s\t%s\t%s\n", setting.Field, setting.Source, setting.Value)
		// The values of one list or volume share a reason, which is printed once, after the last of them.
		if next := i + 1; setting.Reason != "" && (next == len(e.Settings) || e.Settings[next].Reason != setting.Reason) {
			fmt.Fprintf(cells, "\t\t  # %s\n", setting.Reason)
		}
	}
	fmt.Fprintf(cells, "\nAddresses\n  API Service\t%s\n  DNS Service\t%s\n", e.Addresses.APIService, e.Addresses.DNS)
	for _, services := range e.Addresses.Services {
		low := "none"
		if services.Low != nil {
			low = fmt.Sprintf("%s (%d), for addresses chosen by hand", services.Low, services.Low.Size)
		}
		fmt.Fprintf(cells, "  Services\t%s\n    low band\t%s\n    dynamic band\t%s (%d)\n", services.Range, low, services.Dynamic, services.Dynamic.Size)
	}
	for _, pods := range e.Addresses.Pods {
		use := "which the pod network divides by itself"
		if pods.Nodes > 0 {
			use = fmt.Sprintf("room for %d nodes, with a /%d each", pods.Nodes, pods.NodeMask)
		}
		fmt.Fprintf(cells, "  Pods\t%s, %s\n", pods.Range, use)
	}
	_ = cells.Flush() // A strings.Builder takes everything.
	return text.String()[1:]
}
