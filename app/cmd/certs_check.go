package cmd

import (
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/util/duration"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	certsops "github.com/kubeinit/kubeinit/app/internal/ops/certs"
)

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
	load := p.addCertsSourceFlags(command)
	var within certsops.Period
	command.Flags().Var(&within, "fail-within", "Exit 1 if a certificate or CA expires within this time, such as 30d")
	command.RunE = func(command *cobra.Command, _ []string) error {
		source, err := load()
		if err != nil {
			return err
		}
		result, err := certsops.CheckExpiration(command.Context(), p.sys, source, within)
		if result == nil {
			return err
		}
		return errors.Join(p.print(&result.CertificateExpirationInfo, p.expirationText(result, source.FromFile)), err)
	}
	return p.asKubeadmListing(command)
}

func (p *program) expirationText(result *certsops.Expiration, fromFile bool) string {
	// kubeadm prints three lines first when it reads the cluster's configuration. Scripts skip those lines, so print as many.
	var preamble string
	if !fromFile {
		preamble = "[check-expiration] The certificates are those in " + result.CertificatesDir + " and in the kubeconfigs.\n" +
			"[check-expiration] `" + p.name + " certs renew all` renews them.\n\n"
	}
	tables := []string{
		expiryTable("CERTIFICATE\tEXPIRES\tRESIDUAL TIME\tCERTIFICATE AUTHORITY\tEXTERNALLY MANAGED", result.Certificates),
		expiryTable("CERTIFICATE AUTHORITY\tEXPIRES\tRESIDUAL TIME\tEXTERNALLY MANAGED", result.Authorities),
	}
	if result.Worker {
		preamble, tables = "", tables[1:]
	}
	if len(result.Kubelet) > 0 {
		tables = append(tables, expiryTable("KUBELET CERTIFICATE\tEXPIRES\tRESIDUAL TIME\tRENEWS ITSELF", result.Kubelet))
	}
	return preamble + strings.Join(tables, "\n")
}

func expiryTable(header string, rows []output.Certificate) string {
	return table(func(out io.Writer) {
		fmt.Fprintln(out, header)
		for _, row := range rows {
			if row.Missing {
				fmt.Fprintln(out, "!MISSING! "+row.Name+strings.Repeat("\t", strings.Count(header, "\t")))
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
			fmt.Fprintf(out, "%s\t%-8s\n", strings.Join(cells, "\t"), managed)
		}
	})
}
