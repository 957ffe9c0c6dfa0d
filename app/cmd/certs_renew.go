package cmd

import (
	"errors"
	"slices"

	"github.com/spf13/cobra"

	"github.com/kubeinit/kubeinit/app/phases/certs/renewal"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/pki"
)

func (p *program) certsRenewCommand() *cobra.Command {
	leaves := slices.DeleteFunc(renewal.Table(), func(cert renewal.Cert) bool { return cert.Issuer == "" })
	commands := []*cobra.Command{p.renewCommand("all", "Renew all of this control plane's certificates", leaves...)}
	for _, leaf := range leaves {
		commands = append(commands, p.renewCommand(leaf.Name, "Renew the certificate that "+leaf.Purpose, leaf))
	}
	return group(&cobra.Command{
		Use:   "renew",
		Short: "Renew this control plane's certificates",
		Long: p.help(`
			Give certificates a new key and a new lifetime, whenever they expire. Each keeps its subject
			and names, and gains the names that the configuration lists. It works with the cluster down.

			Nothing is restarted, so restart the four static pods afterwards: some files are read only at the start.`),
		Example: p.example(`kubeinit certs renew all`),
	}, commands...)
}

func (p *program) renewCommand(name, short string, leaves ...renewal.Cert) *cobra.Command {
	command := &cobra.Command{Use: name, Short: short, Args: cobra.NoArgs}
	source := newCertsSource(command)
	command.RunE = func(command *cobra.Command, _ []string) error { return p.renew(command, source, leaves) }
	return command
}

// renew goes on past a certificate that it cannot renew, so that one damaged file does not leave the others to expire.
func (p *program) renew(command *cobra.Command, source certsSource, leaves []renewal.Cert) error {
	ctx, all := command.Context(), len(leaves) > 1
	cfg, known, err := p.certsConfig(ctx, source)
	if err != nil {
		return err
	}
	// The default algorithm could be weaker than the one that the cluster chose.
	var algorithm pki.Algorithm
	if known {
		algorithm = cfg.KeyAlgorithm()
	}
	unlock, err := p.lock(command.CommandPath())
	if err != nil {
		return err
	}
	defer unlock()
	var faults []error
	var found, renewed bool
	for _, leaf := range leaves {
		if all && !leaf.Needed(cfg) {
			continue
		}
		status, err := leaf.Status(p.host, cfg)
		found = found || !status.Missing
		switch {
		case err != nil:
		case status.Missing:
			err = p.printf("MISSING! certificate %s\n", leaf.Name)
		case status.External:
			err = p.printf("Detected external %s, certificate %s can't be renewed\n", leaf.Issuer, leaf.Name)
		default:
			if err = leaf.Renew(event.Quiet(ctx), p.host, cfg, algorithm); err == nil {
				renewed, err = true, p.printf("certificate %s renewed\n", leaf.Name)
			}
		}
		faults = append(faults, err)
	}
	switch err := errors.Join(faults...); {
	case err != nil || !all:
		return err
	case !found:
		return errNoCertificates(cfg)
	case !renewed:
		return nil
	}
	return p.printf("\nDone renewing certificates. Restart kube-apiserver, kube-controller-manager, kube-scheduler and etcd, so that they use the new ones.\n")
}
