package cmd

import (
	"time"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	certsops "github.com/kubeinit/kubeinit/app/internal/ops/certs"
)

type userOptions struct {
	flags *configFlags
	certsops.UserOptions
	token      string
	viaCSR     bool
	kubeconfig string
}

func (p *program) kubeconfigCommand() *cobra.Command {
	f := newConfigFlags()
	o := &userOptions{flags: f}
	f.StringVar(&o.Name, "client-name", "", "The user's name, which is the certificate's CN (required)")
	f.StringSliceVar(&o.Groups, "org", nil, "The user's groups, which are the certificate's O")
	f.StringVar(&o.token, "token", "", "A bearer token to use in place of a certificate")
	validity := f.Duration("validity-period", 0, "How long the certificate lasts (default: certificateValidityPeriod, or a year; with --via-csr, an hour)")
	bind(f, "validity-period", validity, v1beta4.KindCluster, "certificateValidityPeriod", func(c *config.File, v time.Duration) {
		c.Cluster.CertificateValidityPeriod = &metav1.Duration{Duration: v}
	})
	f.BoolVar(&o.viaCSR, "via-csr", false, "Have the cluster sign the certificate, from any machine with an administrator's kubeconfig")
	f.StringVar(&o.kubeconfig, "kubeconfig", "", "With --via-csr, the administrator's kubeconfig (default: $KUBECONFIG, ~/.kube/config or "+kubeinit.AdminKubeconfig+")")
	addFileFlags(f.FlagSet, "token")
	user := &cobra.Command{
		Use:   "user",
		Short: "Print a kubeconfig for an additional user",
		Long: p.help(`
			Print a kubeconfig with a new key and a certificate from the cluster's CA. The user has only
			the access that RBAC gives the name and the groups. A certificate cannot be revoked.

			It is signed with the CA's key on this host, or with --via-csr by the cluster itself.`),
		Example: p.example(`
			kubeinit kubeconfig user --client-name alice --org developers --validity-period 720h > alice.conf
			kubeinit kubeconfig user --client-name alice --via-csr --validity-period 1h > alice.conf`),
		Args: cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			kubeconfig, err := p.userKubeconfig(command, o)
			if err != nil {
				return err
			}
			data, err := clientcmd.Write(*kubeconfig)
			if err != nil {
				return err
			}
			return p.printDocument(string(data))
		},
	}
	f.offer(user.Flags(), f.names()...)
	return group(&cobra.Command{Use: "kubeconfig", Short: "Make kubeconfigs"}, user)
}

func (p *program) userKubeconfig(command *cobra.Command, o *userOptions) (_ *clientcmdapi.Config, err error) {
	switch {
	case o.Name == "":
		return nil, failure.Usage("name the user with --client-name")
	case o.viaCSR && o.token != "":
		return nil, failure.Usage("--via-csr gets a certificate, so it does not go with --token")
	}
	if o.File, err = p.load(o.flags, v1beta4.KindInit, v1beta4.KindCluster); err != nil {
		return nil, err
	}
	if o.viaCSR {
		lifetime := time.Hour
		if o.flags.Changed("validity-period") {
			lifetime = o.File.Cluster.CertificateValidityPeriod.Duration
		}
		return certsops.SignedKubeconfig(command.Context(), p.sys, o.UserOptions, o.kubeconfig, lifetime)
	}
	warnUnused(command, "without --via-csr", "kubeconfig")
	if o.token != "" {
		warnUnused(command, "with --token", "org", "validity-period")
	}
	return certsops.UserKubeconfig(command.Context(), p.sys, o.UserOptions, o.token)
}
