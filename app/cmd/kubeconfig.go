package cmd

import (
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

type userOptions struct {
	flags       *configFlags
	name, token string
	groups      []string
}

func (p *program) kubeconfigCommand() *cobra.Command {
	f := newConfigFlags()
	o := &userOptions{flags: f}
	f.StringVar(&o.name, "client-name", "", "The user's name, which is the certificate's CN (required)")
	f.StringSliceVar(&o.groups, "org", nil, "The user's groups, which are the certificate's O")
	f.StringVar(&o.token, "token", "", "A bearer token to use in place of a certificate")
	validity := f.Duration("validity-period", 0, "How long the certificate lasts (default: certificateValidityPeriod, or a year)")
	bind(f, "validity-period", validity, v1beta4.KindCluster, "certificateValidityPeriod", func(c *config.File, v time.Duration) {
		c.Cluster.CertificateValidityPeriod = &metav1.Duration{Duration: v}
	})
	user := &cobra.Command{
		Use:   "user",
		Short: "Print a kubeconfig for a further user",
		Long: p.help(`
			Print a kubeconfig with a new key and a certificate from the cluster's CA. The user has only
			the access that RBAC gives the name and the groups. A certificate cannot be revoked.`),
		Example: p.example(`kubeinit kubeconfig user --client-name alice --org developers --validity-period 720h > alice.conf`),
		Args:    cobra.NoArgs,
		RunE:    func(command *cobra.Command, _ []string) error { return p.printUserKubeconfig(command, o) },
	}
	f.offer(user.Flags(), f.names()...)
	return group(&cobra.Command{Use: "kubeconfig", Short: "Make kubeconfigs"}, user)
}

func (p *program) printUserKubeconfig(command *cobra.Command, o *userOptions) error {
	if o.name == "" {
		return errors.New("name the user with --client-name")
	}
	file, err := p.load(o.flags, v1beta4.KindInit, v1beta4.KindCluster)
	if err != nil {
		return err
	}
	cfg, err := file.Runtime(command.Context(), p.host)
	if err != nil {
		return err
	}
	ca, err := certs.LoadCA(p.host, cfg, "ca")
	if err != nil {
		return err
	}
	user := clientcmdapi.AuthInfo{Token: o.token}
	if o.token != "" {
		warnUnused(command, "with --token", "org", "validity-period")
	} else if user, err = kubeconfig.NewUser(p.host, cfg, ca, certs.ClientIdentity(o.name, o.groups...)); err != nil {
		return fmt.Errorf("issue a certificate for %s: %w", o.name, err)
	}
	cluster := &clientcmdapi.Cluster{Server: "https://" + cfg.Endpoint(), CertificateAuthorityData: ca.PEM}
	data, err := clientcmd.Write(*kube.NewKubeconfig(cfg.Cluster.ClusterName, cluster, o.name, &user))
	if err != nil {
		return err
	}
	return p.printf("%s", data)
}
