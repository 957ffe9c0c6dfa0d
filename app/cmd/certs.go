package cmd

import (
	"cmp"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	certsops "github.com/kubeinit/kubeinit/app/internal/ops/certs"
	"github.com/kubeinit/kubeinit/app/phases/bootstraptoken/master"
)

func (p *program) certsCommand() *cobra.Command {
	return group(&cobra.Command{Use: "certs", Aliases: names{"certificates"}, Short: "Check, renew and request a node's certificates"},
		p.certsCheckCommand(), p.certsRenewCommand(), p.certsAutoRenewCommand(), p.certsRotateCommand(), p.certsRequestCommand(), &cobra.Command{
			Use:     "certificate-key",
			Short:   "Print a random key for init's --certificate-key",
			Example: p.example(`kubeinit init --upload-certs --certificate-key "$(kubeinit certs certificate-key)"`),
			Args:    cobra.NoArgs,
			RunE: func(*cobra.Command, []string) error {
				return p.printDocument(master.NewCertificateKey().Reveal() + "\n")
			},
		})
}

// certDirFlags returns --config and a --cert-dir that may be relative.
func certDirFlags() *configFlags {
	f := newConfigFlags()
	f.text("cert-dir", v1beta4.DefaultCertificatesDir, v1beta4.KindCluster, "certificatesDir", "The directory of the certificates and keys",
		func(c *config.File, v string) {
			// If the working directory is gone, validation refuses the relative path.
			if c.Cluster.CertificatesDir = v; v != "" {
				absolute, _ := filepath.Abs(v)
				c.Cluster.CertificatesDir = cmp.Or(absolute, v)
			}
		})
	return f
}

// addCertsSourceFlags adds the flags that say where the configuration is, and returns a function that reads them.
func (p *program) addCertsSourceFlags(command *cobra.Command) (load func() (certsops.Source, error)) {
	f := certDirFlags()
	kubeconfig := f.String("kubeconfig", kubeinit.AdminKubeconfig, "The kubeconfig with which to read the cluster's configuration, where --config is not given")
	f.offer(command.Flags(), f.names()...)
	return func() (certsops.Source, error) {
		file, err := p.load(f, v1beta4.KindInit, v1beta4.KindCluster)
		return certsops.Source{File: file, FromFile: f.path != "", CertDirGiven: f.Changed("cert-dir"), Kubeconfig: cmp.Or(*kubeconfig, kubeinit.AdminKubeconfig)}, err
	}
}

func (p *program) certsRequestCommand() *cobra.Command {
	f := certDirFlags()
	dir := f.String("kubeconfig-dir", kubeinit.KubernetesDir, "The directory to write kubeconfigs to")
	dryRun := f.Bool("dry-run", false, changeNothingUsage)
	command := &cobra.Command{
		Use:   "generate-csr",
		Short: "Make the keys and certificate requests for an external CA to sign",
		Long: p.help(`
			Make a key and a .csr for each of a control plane's certificates, and for each kubeconfig
			a file that holds only its key. Keys that exist are kept.

			Save each signed certificate as a .crt beside its key, or as the client-certificate-data
			of its kubeconfig. Add the CAs' certificates without their keys, and run init.`),
		Example: p.example(`kubeinit certs generate-csr --config cluster.yaml --cert-dir out/pki --kubeconfig-dir out`),
		Args:    cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			file, err := p.load(f, v1beta4.KindInit, v1beta4.KindCluster)
			if err != nil {
				return err
			}
			result, err := certsops.GenerateCSRs(command.Context(), p.sys, file, *dir, *dryRun)
			if err != nil {
				return err
			}
			return p.print(result, unlessDryRun(result.Operation, ""))
		},
	}
	f.offer(command.Flags(), f.names()...)
	return command
}
