package cmd

import (
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"
	certificatesv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

type userOptions struct {
	flags       *configFlags
	name, token string
	groups      []string
	viaCSR      bool
	kubeconfig  string
}

func (p *program) kubeconfigCommand() *cobra.Command {
	f := newConfigFlags()
	o := &userOptions{flags: f}
	f.StringVar(&o.name, "client-name", "", "The user's name, which is the certificate's CN (required)")
	f.StringSliceVar(&o.groups, "org", nil, "The user's groups, which are the certificate's O")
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
		Short: "Print a kubeconfig for a further user",
		Long: p.help(`
			Print a kubeconfig with a new key and a certificate from the cluster's CA. The user has only
			the access that RBAC gives the name and the groups. A certificate cannot be revoked.

			It is signed with the CA's key on this host, or with --via-csr by the cluster itself.`),
		Example: p.example(`
			kubeinit kubeconfig user --client-name alice --org developers --validity-period 720h > alice.conf
			kubeinit kubeconfig user --client-name alice --via-csr --validity-period 1h > alice.conf`),
		Args: cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error { return p.printUserKubeconfig(command, o) },
	}
	f.offer(user.Flags(), f.names()...)
	return group(&cobra.Command{Use: "kubeconfig", Short: "Make kubeconfigs"}, user)
}

func (p *program) printUserKubeconfig(command *cobra.Command, o *userOptions) error {
	if o.name == "" {
		return errors.New("name the user with --client-name")
	}
	if o.viaCSR {
		return p.printSignedKubeconfig(command, o)
	}
	warnUnused(command, "without --via-csr", "kubeconfig")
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
	return p.printKubeconfig(kube.NewKubeconfig(cfg.Cluster.ClusterName, cluster, o.name, &user))
}

// printSignedKubeconfig is --via-csr. The new kubeconfig reaches the cluster the way that the administrator's does.
func (p *program) printSignedKubeconfig(command *cobra.Command, o *userOptions) error {
	ctx := command.Context()
	if o.token != "" {
		return errors.New("--via-csr gets a certificate, so it does not go with --token")
	}
	file, err := p.load(o.flags, v1beta4.KindInit, v1beta4.KindCluster)
	if err != nil {
		return err
	}
	lifetime := time.Hour
	if o.flags.Changed("validity-period") {
		lifetime = file.Cluster.CertificateValidityPeriod.Duration
	}
	if lifetime < certs.MinSignedLifetime {
		return fmt.Errorf("--validity-period: a cluster signs for no less than %.0f minutes", certs.MinSignedLifetime.Minutes())
	}
	file.Cluster.CertificateValidityPeriod = nil
	if err := check(ctx, file, v1beta4.KindCluster); err != nil {
		return err
	}
	w := p.realWorld(adminPatience)
	admin, err := findKubeconfig(w, o.kubeconfig)()
	if err != nil {
		return err
	}
	signed, err := certs.Order{
		Signer: certificatesv1.KubeAPIServerClientSignerName, Identity: certs.ClientIdentity(o.name, o.groups...),
		Algorithm: (&kubeinit.ClusterRuntimeConfig{Cluster: file.Cluster}).KeyAlgorithm(), Lifetime: lifetime,
	}.Sign(event.Quiet(ctx), w.host, w.connect(fixed(admin)))
	if err != nil {
		return err
	}
	cluster, _ := kube.Current(admin)
	name := file.Cluster.ClusterName
	if current := admin.Contexts[admin.CurrentContext]; current != nil {
		name = current.Cluster
	}
	return p.printKubeconfig(kube.NewKubeconfig(name, cluster, o.name, &clientcmdapi.AuthInfo{ClientCertificateData: signed.Cert, ClientKeyData: signed.Key}))
}

func (p *program) printKubeconfig(kubeconfig *clientcmdapi.Config) error {
	data, err := clientcmd.Write(*kubeconfig)
	if err != nil {
		return err
	}
	return p.printf("%s", data)
}
