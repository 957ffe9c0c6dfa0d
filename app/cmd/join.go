package cmd

import (
	"cmp"

	"github.com/spf13/cobra"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/configfile"
	"github.com/kubeinit/kubeinit/app/internal/ops/bootstrap"
	"github.com/kubeinit/kubeinit/app/util/event"
)

func (p *program) joinCommand() *cobra.Command {
	flags := joinFlags()
	command := &cobra.Command{
		Use:   "join [api-server-endpoint]",
		Short: "Make this host a node of an existing cluster",
		Long: p.help(`
			Make this host a worker, or with --control-plane an additional control plane.

			The host comes to trust the cluster through a token and a pin of its CA, or through a
			kubeconfig file. The token is sent only to a server that has proved itself. join succeeds
			once the Node exists, and is safe to run again at any point.`),
		Example: p.example(`
			kubeinit join 192.0.2.10:6443 --token TOKEN --discovery-token-ca-cert-hash sha256:PIN
			kubeinit join --discovery-file https://example.com/cluster.conf --tls-bootstrap-token TOKEN
			kubeinit join --config join.yaml`),
	}
	flags.offer(command.Flags(), flags.names()...)
	return phaseTree{
		phases: bootstrap.JoinPhases(), flags: flags, common: []string{"config", "dry-run"}, args: cobra.MaximumNArgs(1),
		run: func(command *cobra.Command, args []string, only string) error {
			return p.runJoin(command, args, flags, only)
		},
	}.attach(command)
}

func tokenDiscovery(c *config.File) *v1beta4.BootstrapTokenDiscovery {
	c.Join.Discovery.BootstrapToken = cmp.Or(c.Join.Discovery.BootstrapToken, &v1beta4.BootstrapTokenDiscovery{})
	return c.Join.Discovery.BootstrapToken
}

// joinFlags returns join's flags. They are applied in the order of their definition, so the more specific flags override the others.
func joinFlags() *configFlags {
	const kind, byToken = v1beta4.KindJoin, "discovery.bootstrapToken."
	f := newConfigFlags()
	f.addNodeFlags(kind, configfile.JoinFields)
	f.text("discovery-file", "", kind, "discovery.file", "A kubeconfig, as a file or an https URL, that says where the cluster is and what its CA is",
		func(c *config.File, v string) {
			c.Join.Discovery.File, c.Join.Discovery.BootstrapToken = &v1beta4.FileDiscovery{KubeConfigPath: v}, nil
		})
	f.text("token", "", kind, byToken+"token", "The token for both discovery and the kubelet's certificate",
		func(c *config.File, v string) {
			if c.Join.Discovery.TLSBootstrapToken = v1beta4.Secret(v); c.Join.Discovery.File == nil {
				tokenDiscovery(c).Token = v1beta4.Secret(v)
			}
		})
	f.text("discovery-token", "", kind, byToken+"token", "The token that checks the signature on cluster-info",
		func(c *config.File, v string) { tokenDiscovery(c).Token = v1beta4.Secret(v) })
	f.text("tls-bootstrap-token", "", kind, "discovery.tlsBootstrapToken", "The token with which the kubelet asks for its certificate",
		func(c *config.File, v string) { c.Join.Discovery.TLSBootstrapToken = v1beta4.Secret(v) })
	f.list("discovery-token-ca-cert-hash", kind, byToken+"caCertHashes", "A pin, sha256:<hex>, that the cluster's CA must match; may repeat",
		func(c *config.File, v []string) { tokenDiscovery(c).CACertHashes = v })
	f.toggle("discovery-token-unsafe-skip-ca-verification", kind, byToken+"unsafeSkipCAVerification", "Join with no pin; any holder of the token can then pose as the cluster",
		func(c *config.File, v bool) {
			if c.Join.Discovery.File == nil {
				tokenDiscovery(c).UnsafeSkipCAVerification = v
			}
		})
	f.toggle("control-plane", kind, "controlPlane", "Run a control plane on this node", func(c *config.File, v bool) {
		if c.Join.ControlPlane = cmp.Or(c.Join.ControlPlane, &v1beta4.JoinControlPlane{}); !v {
			c.Join.ControlPlane = nil
		}
	})
	// On a worker the control plane flags have no effect, and runJoin says so.
	onControlPlane := func(c *config.File) *v1beta4.JoinControlPlane {
		return cmp.Or(c.Join.ControlPlane, &v1beta4.JoinControlPlane{})
	}
	f.text("apiserver-advertise-address", "", kind, "controlPlane.localAPIEndpoint.advertiseAddress", addressUsage,
		func(c *config.File, v string) { onControlPlane(c).LocalAPIEndpoint.AdvertiseAddress = v })
	bind(f, "apiserver-bind-port", f.Int32("apiserver-bind-port", v1beta4.DefaultBindPort, portUsage), kind, "controlPlane.localAPIEndpoint.bindPort",
		func(c *config.File, v int32) { onControlPlane(c).LocalAPIEndpoint.BindPort = v })
	f.text("certificate-key", "", kind, "controlPlane.certificateKey", "The key that decrypts the uploaded CA material",
		func(c *config.File, v string) { onControlPlane(c).CertificateKey = v1beta4.Secret(v) })
	addFileFlags(f.FlagSet, "token", "discovery-token", "tls-bootstrap-token", "certificate-key")
	return f
}

func (p *program) runJoin(command *cobra.Command, args []string, flags *configFlags, only string) error {
	ctx := command.Context()
	file, err := p.load(flags, v1beta4.KindJoin)
	if err != nil {
		return err
	}
	if len(args) == 1 && file.Join.Discovery.File != nil {
		event.Warn(ctx, "the endpoint %s is not used: the discovery file names the server", args[0])
	} else if len(args) == 1 {
		tokenDiscovery(file).APIServerEndpoint = args[0]
		file.SetByFlag(v1beta4.KindJoin, "discovery.bootstrapToken.apiServerEndpoint", "the endpoint argument")
	}
	if file.Join.ControlPlane == nil {
		warnUnused(command, "without --control-plane", "apiserver-advertise-address", "apiserver-bind-port", "certificate-key")
	}
	if file.Join.Discovery.File != nil {
		warnUnused(command, "with a discovery file", "discovery-token-unsafe-skip-ca-verification")
	}
	if only == "control-plane-prepare/kubeconfig" {
		warnUnused(command, "here: the phase download-certs uses it", "certificate-key")
	}
	p.showAsDryRun(file.Join.DryRun)
	result, err := bootstrap.Join(ctx, p.sys, bootstrapOptions(command, flags, file, only))
	if err != nil {
		return err
	}
	var text string
	switch {
	case result.AlreadyJoined:
		text = "\nThis node has joined the cluster already, as " + result.Name + ". Nothing was changed.\n"
	case result.DryRun:
		text = dryRunDone
	case only != "":
	case result.ControlPlane:
		text = "\nThis node has joined the cluster as the control plane " + result.Name + ".\nTo use the cluster as root: export KUBECONFIG=" + kubeinit.AdminKubeconfig + "\n"
	default:
		text = "\nThis node has joined the cluster as the worker " + result.Name + ".\n`kubectl get nodes` shows it, wherever you have a kubeconfig.\n"
	}
	return p.print(&result.JoinResult, text)
}
