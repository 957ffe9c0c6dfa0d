package cmd

import (
	"fmt"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// explanation is the result of config explain.
type explanation struct {
	metav1.TypeMeta `json:",inline"`
	Settings        []config.Setting     `json:"settings"`
	Addresses       kubeinit.AddressPlan `json:"addresses"`
	Warnings        []string             `json:"warnings"`
}

func (p *program) configExplainCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "explain",
		Short: "Show the configuration that init would use on this host, and the address plan",
		Long: p.help(`
			Show each value that init would use on this host, with where it came from: a line of the
			file, a flag, the host or a default. Then show how the address ranges are used. Secrets
			are masked. It takes init's configuration flags, needs no root and changes nothing.`),
		Example: p.example(`
			kubeinit config explain --config cluster.yaml
			kubeinit config explain --service-cidr 10.96.0.0/22 -o jsonpath='{.addresses.dns}'`),
		Args: cobra.NoArgs,
	}
	flags := initFlags(&initOptions{})
	flags.offer(command.Flags(), flags.settings...)
	printer := kube.NewPrinter(command)
	command.RunE = func(command *cobra.Command, _ []string) error {
		ctx := command.Context()
		structured, err := printer.Structured()
		if err != nil {
			return err
		}
		file, err := p.load(flags, v1beta4.KindInit, v1beta4.KindCluster)
		if err != nil {
			return err
		}
		cfg, err := file.Runtime(ctx, p.host)
		if err != nil {
			return err
		}
		if cfg.Node.CRISocket, err = config.CRISocket(ctx, p.host, cfg.Node.CRISocket); err != nil {
			return err
		}
		result := &explanation{
			TypeMeta:  metav1.TypeMeta{APIVersion: resultVersion, Kind: "Explanation"},
			Addresses: cfg.AddressPlan(), Warnings: append([]string{}, preflight.AddressWarnings(p.host, cfg)...),
		}
		if result.Settings, err = file.Explain(cfg); err != nil {
			return err
		}
		for _, warning := range result.Warnings {
			event.Warn(ctx, "%s", warning)
		}
		if structured {
			return printer.Print(p.Out, result)
		}
		return p.printf("%s", result.text())
	}
	return command
}

func (e *explanation) text() string {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 4, 2, ' ', 0)
	var kind string
	for _, setting := range e.Settings {
		if setting.Kind != kind {
			kind = setting.Kind
			fmt.Fprintf(table, "\n%s\n", kind)
		}
		if strings.ContainsFunc(setting.Value, unicode.IsControl) {
			setting.Value = strconv.Quote(setting.Value)
		}
		fmt.Fprintf(table, "  %s\t%s\t%s\n", setting.Field, setting.Source, setting.Value)
	}
	fmt.Fprintf(table, "\nAddresses\n  API Service\t%s\n  DNS Service\t%s\n", e.Addresses.APIService, e.Addresses.DNS)
	for _, services := range e.Addresses.Services {
		low := "none"
		if services.Low != nil {
			low = fmt.Sprintf("%s (%d), for addresses chosen by hand", services.Low, services.Low.Size)
		}
		fmt.Fprintf(table, "  Services\t%s\n    low band\t%s\n    dynamic band\t%s (%d)\n", services.Range, low, services.Dynamic, services.Dynamic.Size)
	}
	for _, pods := range e.Addresses.Pods {
		use := "which the pod network divides by itself"
		if pods.Nodes > 0 {
			use = fmt.Sprintf("room for %d nodes, with a /%d each", pods.Nodes, pods.NodeMask)
		}
		fmt.Fprintf(table, "  Pods\t%s, %s\n", pods.Range, use)
	}
	_ = table.Flush() // A strings.Builder takes everything.
	return text.String()[1:]
}
