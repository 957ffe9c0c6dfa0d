package cmd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/phases/bootstraptoken/master"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
	"github.com/kubeinit/kubeinit/app/phases/nodeconfig"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/reset"
	"github.com/kubeinit/kubeinit/app/phases/uploadconfig"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// storedConfigPatience is short, because certificates are often looked at when their expiry has taken the cluster down.
const storedConfigPatience = 3 * time.Second

func (p *program) certsCommand() *cobra.Command {
	return group(&cobra.Command{Use: "certs", Aliases: names{"certificates"}, Short: "Check, renew and request a node's certificates"},
		p.certsCheckCommand(), p.certsRenewCommand(), p.certsAutoRenewCommand(), p.certsRotateCommand(), p.certsRequestCommand(), &cobra.Command{
			Use:     "certificate-key",
			Short:   "Print a random key for init's --certificate-key",
			Example: p.example(`kubeinit init --upload-certs --certificate-key "$(kubeinit certs certificate-key)"`),
			Args:    cobra.NoArgs,
			RunE: func(*cobra.Command, []string) error {
				return p.printf("%s\n", master.NewCertificateKey().Reveal())
			},
		})
}

// certDirFlags are --config and a --cert-dir that may be relative.
func certDirFlags() *configFlags {
	f := newConfigFlags()
	f.text("cert-dir", v1beta4.DefaultCertificatesDir, v1beta4.KindCluster, "certificatesDir", "The folder of the certificates and keys",
		func(c *config.File, v string) {
			// If the working folder is gone, validation refuses the relative path.
			if c.Cluster.CertificatesDir = v; v != "" {
				absolute, _ := filepath.Abs(v)
				c.Cluster.CertificatesDir = cmp.Or(absolute, v)
			}
		})
	return f
}

// certsSource says where the commands that act on existing certificates find the configuration.
type certsSource struct {
	flags      *configFlags
	kubeconfig *string
}

func newCertsSource(command *cobra.Command) certsSource {
	f := certDirFlags()
	path := f.String("kubeconfig", kubeinit.AdminKubeconfig, "The kubeconfig with which to read the cluster's configuration, where --config is not given")
	f.offer(command.Flags(), f.names()...)
	return certsSource{f, path}
}

// certsConfig returns the file's configuration, or else the cluster's. With neither, known is false
// and it returns the defaults, with what this node's own files say.
func (p *program) certsConfig(ctx context.Context, source certsSource) (cfg *kubeinit.ClusterRuntimeConfig, known bool, err error) {
	file, err := p.load(source.flags, v1beta4.KindInit, v1beta4.KindCluster)
	if err != nil {
		return nil, false, err
	}
	if cfg, err = nodeconfig.FromHost(ctx, p.host); err != nil || p.isWorker(source) {
		return cfg, false, err
	}
	if known = source.flags.path != ""; !known {
		asked, cancel := context.WithTimeout(ctx, storedConfigPatience)
		defer cancel()
		w := p.realWorld(0)
		stored, err := uploadconfig.FetchCluster(asked, w.connect(w.balanced(*source.kubeconfig)))
		if known = err == nil; !known {
			event.Warn(ctx, "the cluster's configuration cannot be read, so the defaults apply: %v", err)
			stored = v1beta4.ClusterConfiguration{CertificatesDir: reset.CertificatesDirInUse(p.host), Etcd: cfg.Cluster.Etcd}
		}
		stored.CertificatesDir = cmp.Or(file.Cluster.CertificatesDir, stored.CertificatesDir)
		file.Cluster = stored
	}
	if err := check(ctx, file, v1beta4.KindCluster); err != nil {
		return nil, false, err
	}
	config.Normalise(&file.Cluster)
	cfg.Cluster = file.Cluster
	// Otherwise a mistyped folder would pass for that of an external CA.
	if !slices.ContainsFunc(certs.Table(), func(c certs.Cert) bool { return p.host.Exists(cfg.CertPath(c.File + ".crt")) }) {
		return nil, false, errNoCertificates(cfg)
	}
	return cfg, known, nil
}

// isWorker reports whether the certificates in question are only a kubelet's.
func (p *program) isWorker(source certsSource) bool {
	state, _ := nodestate.Classify(p.host)
	return state.Stage != nodestate.Fresh && state.Joined && !state.ControlPlane && !source.flags.Changed("cert-dir") && !p.host.Exists(kubeinit.AdminKubeconfig)
}

func errNoCertificates(cfg *kubeinit.ClusterRuntimeConfig) error {
	return fmt.Errorf("%s holds none of a control plane's certificates; run this on a control plane, or name the folder with --cert-dir", cfg.Cluster.CertificatesDir)
}

func (p *program) certsRequestCommand() *cobra.Command {
	f := certDirFlags()
	dir := f.String("kubeconfig-dir", kubeinit.KubernetesDir, "The folder to write kubeconfigs to")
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
			ctx := command.Context()
			file, err := p.load(f, v1beta4.KindInit, v1beta4.KindCluster)
			if err != nil {
				return err
			}
			cfg, err := file.Runtime(ctx, p.host)
			if err != nil {
				return err
			}
			unlock, err := p.lock(command)
			if err != nil {
				return err
			}
			defer unlock()
			var faults []error
			for _, cert := range certs.Table() {
				faults = append(faults, cert.EnsureRequest(ctx, p.host, cfg))
			}
			for _, file := range kubeconfig.Table() {
				faults = append(faults, file.EnsureRequest(ctx, p.host, cfg, *dir))
			}
			return errors.Join(faults...)
		},
	}
	f.offer(command.Flags(), f.names()...)
	return command
}
