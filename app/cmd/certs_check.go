package cmd

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/phases/certs/renewal"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// expiryOutput is the listing of certificates in kubeadm's shape.
type expiryOutput struct {
	metav1.TypeMeta `json:",inline"`
	Certificates    []certificateOutput `json:"certificates"`
	Authorities     []certificateOutput `json:"certificateAuthorities"`
}

type certificateOutput struct {
	Name           string      `json:"name"`
	ExpirationDate metav1.Time `json:"expirationDate"`
	// ResidualTime is in seconds, and negative once the certificate has expired.
	ResidualTime      int64  `json:"residualTime"`
	ExternallyManaged bool   `json:"externallyManaged"`
	CAName            string `json:"caName,omitempty"`
	Missing           bool   `json:"missing"`
}

func (p *program) certsCheckCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "check-expiration",
		Short: "List when this control plane's certificates expire",
		Long: p.help(`
			List when this control plane's certificates expire. It works with the cluster down.
			A certificate that has expired or is missing is only listed; a damaged one is an error.`),
		Example: p.example(`
			# The names of those with less than 30 days left
			kubeinit certs check-expiration -o jsonpath='{.certificates[?(@.residualTime<2592000.0)].name}'`),
		Args: cobra.NoArgs,
	}
	source, printer := newCertsSource(command), kube.NewPrinter(command)
	command.RunE = func(command *cobra.Command, _ []string) error {
		structured, err := printer.Structured()
		if err != nil {
			return err
		}
		cfg, _, err := p.certsConfig(command.Context(), source)
		if err != nil {
			return err
		}
		output, damaged := p.readExpiry(cfg)
		switch {
		case damaged == nil && !slices.ContainsFunc(output.Certificates, func(c certificateOutput) bool { return !c.Missing }):
			return errNoCertificates(cfg)
		case structured:
			return errors.Join(printer.Print(p.Out, output), damaged)
		}
		// Scripts skip the three lines that kubeadm prints first when it asks the cluster.
		var preamble string
		if source.flags.path == "" {
			preamble = "[check-expiration] The certificates are those in " + cfg.Cluster.CertificatesDir + " and in the kubeconfigs.\n" +
				"[check-expiration] `" + p.name + " certs renew all` renews them.\n\n"
		}
		return errors.Join(p.printf("%s%s\n%s", preamble,
			expiryTable("CERTIFICATE\tEXPIRES\tRESIDUAL TIME\tCERTIFICATE AUTHORITY\tEXTERNALLY MANAGED", output.Certificates),
			expiryTable("CERTIFICATE AUTHORITY\tEXPIRES\tRESIDUAL TIME\tEXTERNALLY MANAGED", output.Authorities)), damaged)
	}
	return command
}

// readExpiry lists the certificates that can be read, and returns the faults of the others.
func (p *program) readExpiry(cfg *kubeinit.ClusterRuntimeConfig) (*expiryOutput, error) {
	output := &expiryOutput{TypeMeta: metav1.TypeMeta{APIVersion: kubeadmOutput, Kind: "CertificateExpirationInfo"}}
	var faults []error
	for _, cert := range renewal.Table() {
		if !cert.Needed(cfg) {
			continue
		}
		status, err := cert.Status(p.host, cfg)
		if err != nil {
			faults = append(faults, err)
			continue
		}
		row := certificateOutput{Name: cert.Name, Missing: status.Missing, ExternallyManaged: status.External}
		if !status.Missing {
			row.CAName, row.ExpirationDate = cert.Issuer, metav1.NewTime(status.Expires)
			row.ResidualTime = int64(status.Expires.Sub(p.host.Machine.Now()) / time.Second)
		}
		if cert.Issuer == "" {
			output.Authorities = append(output.Authorities, row)
		} else {
			output.Certificates = append(output.Certificates, row)
		}
	}
	return output, errors.Join(faults...)
}

func expiryTable(header string, rows []certificateOutput) string {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 10, 4, 3, ' ', 0)
	fmt.Fprintln(table, header)
	for _, row := range rows {
		if row.Missing {
			fmt.Fprintln(table, "!MISSING! "+row.Name+strings.Repeat("\t", strings.Count(header, "\t")))
			continue
		}
		cells := []string{row.Name, row.ExpirationDate.UTC().Format("Jan 02, 2006 15:04 MST"), duration.ShortHumanDuration(time.Duration(row.ResidualTime) * time.Second)}
		if row.CAName != "" {
			cells = append(cells, row.CAName)
		}
		fmt.Fprintf(table, "%s\t%-8s\n", strings.Join(cells, "\t"), map[bool]string{true: "yes", false: "no"}[row.ExternallyManaged])
	}
	_ = table.Flush() // A strings.Builder takes everything.
	return text.String()
}
