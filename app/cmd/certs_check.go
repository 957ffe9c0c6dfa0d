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
	// Kubelet is a list of its own, because scripts renew whatever is due in Certificates.
	Kubelet []certificateOutput `json:"kubeletCertificates,omitempty"`
}

type certificateOutput struct {
	Name           string      `json:"name"`
	ExpirationDate metav1.Time `json:"expirationDate"`
	// ResidualTime is in seconds, and negative once the certificate has expired.
	ResidualTime      int64  `json:"residualTime"`
	ExternallyManaged bool   `json:"externallyManaged"`
	CAName            string `json:"caName,omitempty"`
	Missing           bool   `json:"missing"`
	// Rotates marks a certificate that the kubelet renews by itself.
	Rotates bool `json:"rotates,omitempty"`
}

func (p *program) certsCheckCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "check-expiration",
		Short: "List when this node's certificates expire",
		Long: p.help(`
			List when this node's certificates expire, the kubelet's too. It works with the cluster down.
			Without --fail-within, one that has expired is only listed; a damaged one is an error.`),
		Example: p.example(`
			kubeinit certs check-expiration --fail-within 30d

			# The names of those with less than 30 days left
			kubeinit certs check-expiration -o jsonpath='{.certificates[?(@.residualTime<2592000.0)].name}'`),
		Args: cobra.NoArgs,
	}
	source, printer := newCertsSource(command), kube.NewPrinter(command)
	var within period
	command.Flags().Var(&within, "fail-within", "Exit 1 if a certificate or CA expires within this time, such as 30d")
	command.RunE = func(command *cobra.Command, _ []string) error {
		structured, err := printer.Structured()
		if err != nil {
			return err
		}
		cfg, _, err := p.certsConfig(command.Context(), source)
		if err != nil {
			return err
		}
		worker := p.isWorker(source)
		output, faults := p.readExpiry(cfg, worker, within)
		switch {
		case faults == nil && !worker && !slices.ContainsFunc(output.Certificates, func(c certificateOutput) bool { return !c.Missing }):
			return errNoCertificates(cfg)
		case structured:
			return errors.Join(printer.Print(p.Out, output), faults)
		}
		// Scripts skip the three lines that kubeadm prints first when it asks the cluster.
		var preamble string
		if source.flags.path == "" {
			preamble = "[check-expiration] The certificates are those in " + cfg.Cluster.CertificatesDir + " and in the kubeconfigs.\n" +
				"[check-expiration] `" + p.name + " certs renew all` renews them.\n\n"
		}
		tables := []string{
			expiryTable("CERTIFICATE\tEXPIRES\tRESIDUAL TIME\tCERTIFICATE AUTHORITY\tEXTERNALLY MANAGED", output.Certificates),
			expiryTable("CERTIFICATE AUTHORITY\tEXPIRES\tRESIDUAL TIME\tEXTERNALLY MANAGED", output.Authorities),
		}
		if worker {
			preamble, tables = "", tables[1:]
		}
		if len(output.Kubelet) > 0 {
			tables = append(tables, expiryTable("KUBELET CERTIFICATE\tEXPIRES\tRESIDUAL TIME\tRENEWS ITSELF", output.Kubelet))
		}
		return errors.Join(p.printf("%s%s", preamble, strings.Join(tables, "\n")), faults)
	}
	return command
}

// readExpiry lists the certificates that can be read. It returns the faults of the others, and names those that are due.
func (p *program) readExpiry(cfg *kubeinit.ClusterRuntimeConfig, worker bool, within period) (*expiryOutput, error) {
	output := &expiryOutput{TypeMeta: metav1.TypeMeta{APIVersion: kubeadmOutput, Kind: "CertificateExpirationInfo"}, Certificates: []certificateOutput{}}
	var faults []error
	var due []string
	now := p.host.Machine.Now()
	expiring := func(name string, at time.Time) certificateOutput {
		return certificateOutput{Name: name, ExpirationDate: metav1.NewTime(at), ResidualTime: int64(at.Sub(now) / time.Second)}
	}
	for _, cert := range renewal.Table() {
		if !cert.Needed(cfg) || worker && cert.Name != "ca" {
			continue
		}
		status, err := cert.Status(p.host, cfg)
		if err != nil {
			faults = append(faults, err)
			continue
		}
		row := certificateOutput{Name: cert.Name, Missing: true}
		if !status.Missing {
			row = expiring(cert.Name, status.Expires)
			if row.CAName, row.ExternallyManaged = cert.Issuer, status.External; status.Expires.Before(now.Add(within.Duration)) {
				due = append(due, cert.Name)
			}
		}
		if cert.Issuer == "" {
			output.Authorities = append(output.Authorities, row)
		} else {
			output.Certificates = append(output.Certificates, row)
		}
	}
	for _, cert := range renewal.KubeletCerts(p.host, cfg) {
		row := expiring(cert.Name, cert.Expires)
		if row.Rotates = cert.Rotates; cert.DueBy(now, now.Add(within.Duration)) {
			due = append(due, cert.Name)
		}
		output.Kubelet = append(output.Kubelet, row)
	}
	if within.given() && len(due) > 0 {
		faults = append(faults, fmt.Errorf("these expire within %s: %s", within.text, strings.Join(due, ", ")))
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
		managed := "no"
		if row.ExternallyManaged || row.Rotates {
			managed = "yes"
		}
		fmt.Fprintf(table, "%s\t%-8s\n", strings.Join(cells, "\t"), managed)
	}
	_ = table.Flush() // A strings.Builder takes everything.
	return text.String()
}
