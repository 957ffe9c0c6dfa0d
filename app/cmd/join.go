package cmd

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/workflow"
	"github.com/kubeinit/kubeinit/app/util/event"
)

func (p *program) joinCommand() *cobra.Command {
	var output resultFormat
	flags := joinFlags()
	output.addFlag(flags.FlagSet)
	command := &cobra.Command{
		Use:   "join [api-server-endpoint]",
		Short: "Make this host a node of an existing cluster",
		Long: p.help(`
			Make this host a worker, or with --control-plane a further control plane.

			The host comes to trust the cluster through a token and a pin of its CA, or through a
			kubeconfig file. The token is sent only to a server that has proved itself. join succeeds
			once the Node exists, and is safe to run again at any point.`),
		Example: p.example(`
			kubeinit join 192.0.2.10:6443 --token TOKEN --discovery-token-ca-cert-hash sha256:PIN
			kubeinit join --discovery-file https://example.com/cluster.conf --tls-bootstrap-token TOKEN
			kubeinit join --config join.yaml`),
	}
	flags.offer(command.Flags(), flags.names()...)
	return phaseTree[*joinRun]{
		phases: joinPhases(manifestsFirst), flags: flags, common: []string{"config", "dry-run"}, args: cobra.MaximumNArgs(1),
		run: func(command *cobra.Command, args []string, only string) error {
			return p.runJoin(command, args, flags, output, only)
		},
	}.attach(command)
}

func joinFields(c *config.File) nodeFields {
	return nodeFields{&c.Join.NodeRegistration, &c.Join.DryRun, &c.Join.SkipPhases, &c.Join.Patches}
}

func tokenDiscovery(c *config.File) *v1beta4.BootstrapTokenDiscovery {
	c.Join.Discovery.BootstrapToken = cmp.Or(c.Join.Discovery.BootstrapToken, &v1beta4.BootstrapTokenDiscovery{})
	return c.Join.Discovery.BootstrapToken
}

// joinFlags are applied in the order they are defined here, so the more specific win.
func joinFlags() *configFlags {
	const kind, byToken = v1beta4.KindJoin, "discovery.bootstrapToken."
	f := newConfigFlags()
	f.addNodeFlags(kind, joinFields)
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
	// On a worker these have nothing to set; runJoin says so.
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

// loadJoin checks the configuration. A phase that runs alone may go without discovery, on the node's own credentials.
func (p *program) loadJoin(ctx context.Context, args []string, flags *configFlags, only string) (*config.File, error) {
	file, err := p.load(flags, v1beta4.KindJoin)
	if err != nil {
		return nil, err
	}
	if len(args) == 1 && file.Join.Discovery.File != nil {
		event.Warn(ctx, "the endpoint %s is not used: the discovery file names the server", args[0])
	} else if len(args) == 1 {
		tokenDiscovery(file).APIServerEndpoint = args[0]
		file.SetByFlag(v1beta4.KindJoin, "discovery.bootstrapToken.apiServerEndpoint", "the endpoint argument")
	}
	for _, flag := range []string{"apiserver-advertise-address", "apiserver-bind-port", "certificate-key"} {
		if flags.Changed(flag) && file.Join.ControlPlane == nil {
			event.Warn(ctx, "--%s has no effect without --control-plane", flag)
		}
	}
	if file.Has(v1beta4.KindKubelet) {
		event.Warn(ctx, "the file's %s is not used: a joining node takes the cluster's, which --patches can change", v1beta4.KindKubelet)
	}
	// This phase has no flags; the host says what it is.
	if only == "wait-control-plane" && p.host.Exists(kubeinit.ManifestPath(kubeinit.APIServer)) {
		file.Join.ControlPlane = cmp.Or(file.Join.ControlPlane, &v1beta4.JoinControlPlane{})
	}
	top, _, _ := strings.Cut(only, "/")
	if file.Join.ControlPlane == nil && slices.ContainsFunc(joinPhases(staged), func(phase joinPhase) bool { return phase.Name == top && phase.When != nil }) {
		event.Warn(ctx, "%s does nothing on a worker; a control plane needs --control-plane", only)
	}
	checkSkipPhases(ctx, file, v1beta4.KindJoin, "skipPhases", joinPhases(staged), file.Join.SkipPhases)
	return file, keepFaults(check(ctx, file, v1beta4.KindJoin), func(f config.Fault) bool {
		// A phase alone may use the credentials that the host has.
		return f.Field != "discovery" || only == "" || hasDiscovery(file.Join.Discovery)
	})
}

func hasDiscovery(d v1beta4.Discovery) bool { return d.BootstrapToken != nil || d.File != nil }

func (p *program) runJoin(command *cobra.Command, args []string, flags *configFlags, output resultFormat, only string) error {
	ctx := command.Context()
	file, err := p.loadJoin(ctx, args, flags, only)
	if err != nil {
		return err
	}
	if file.Join.Discovery.File != nil {
		warnUnused(command, "with a discovery file", "discovery-token-unsafe-skip-ca-verification")
	}
	if only == "control-plane-prepare/kubeconfig" {
		warnUnused(command, "here: the phase download-certs uses it", "certificate-key")
	}
	base := joinRun{settings: file.Join, advertiseNodeIP: file.AdvertiseNodeIP}
	registration := &base.settings.NodeRegistration
	if registration.Name, err = config.NodeName(p.host, *registration); err != nil {
		return err
	}
	if registration.CRISocket, err = config.CRISocket(ctx, p.host, registration.CRISocket); err != nil && command.Flags().Lookup("cri-socket") != nil {
		return err
	}
	dryRun := file.Join.DryRun
	unlock, err := p.lockUnless(dryRun, command)
	if err != nil {
		return err
	}
	defer unlock()
	if base.nodeRun, err = p.prepare(ctx, nodestate.Join, only, joinFields(file), file.Join.Timeouts); err != nil {
		return err
	}
	if err := base.useArchives(ctx, p.host, flags.archives); err != nil {
		return err
	}
	patience := file.Join.Timeouts.KubernetesAPICall.Duration
	base.read = p.realWorld(patience).connect
	r := base.in(p.world(dryRun, patience))
	if r.whole() && r.state.Stage == nodestate.Established {
		if settled, err := p.inspectJoined(ctx, r); err != nil {
			return err
		} else if settled {
			return p.printJoinResult(r, emptyReport(), output, true)
		}
	}
	report, err := runWorkflow(ctx, p, joinPhases(base.order), r, r.selection)
	if err := r.finish(ctx, err); err != nil {
		return err
	}
	return p.printJoinResult(r, report, output, false)
}

// inspectJoined reports whether a node that has joined needs nothing more. One whose Node has been deleted does.
func (p *program) inspectJoined(ctx context.Context, r *joinRun) (settled bool, err error) {
	if err := r.checkRole(ctx); err != nil {
		return true, err
	}
	if err := r.discover(ctx); err != nil || !r.identified || !r.isSameNode(ctx) {
		return false, err
	}
	if registered, err := r.isRegistered(ctx); err != nil || !registered {
		// A control plane that has lost its etcd member too needs a reset: its API server would hold up the kubelet.
		if err == nil && r.cfg.IsControlPlane() {
			err = r.etcdJoiner().Check(ctx)
		}
		r.state.Stage = nodestate.Unfinished
		return false, err
	}
	return r.inspect(ctx, func(ctx context.Context) error {
		planned := r.in(p.planWorld(false))
		planned.inspecting = true
		_, err := workflow.Run(ctx, joinPhases(r.order), planned, r.selection)
		return err
	})
}

func (p *program) printJoinResult(r *joinRun, report runReport, output resultFormat, already bool) error {
	switch {
	case output.json:
		result := newNodeResult("JoinResult", r.cfg, r.planning, report)
		target, err := newJoinTarget(r.info)
		if err != nil {
			return err
		}
		result.Endpoint, result.CACertHashes = target.endpoint, target.pins
		return p.printJSON(result)
	case already:
		return p.printf("\nThis node has joined the cluster already, as %s. Nothing was changed.\n", r.cfg.Node.Name)
	case r.planning:
		return p.printf(dryRunDone)
	case !r.whole():
		return nil
	case r.cfg.IsControlPlane():
		return p.printf("\nThis node has joined the cluster as the control plane %s.\nTo use the cluster as root: export KUBECONFIG=/etc/kubernetes/admin.conf\n", r.cfg.Node.Name)
	}
	return p.printf("\nThis node has joined the cluster as the worker %s.\n`kubectl get nodes` on a control plane shows it.\n", r.cfg.Node.Name)
}
