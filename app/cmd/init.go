package cmd

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/phases/agent"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/workflow"
)

// initOptions are init's flags that stand for no field of the configuration.
type initOptions struct {
	kubeconfig, kubeconfigDir    string
	uploadCerts, printManifest   bool
	encryptSecrets               bool
	skipTokenPrint, skipKeyPrint bool
	output                       resultFormat
	addonPaths                   []string
	agent                        kubeinit.AgentOptions
}

func (p *program) initCommand() *cobra.Command {
	options := &initOptions{}
	flags := initFlags(options)
	command := &cobra.Command{
		Use:   "init",
		Short: "Make this host the first control plane of a new cluster",
		Long: p.help(`
			Make this host the first control plane of a new cluster, and print the command with
			which other hosts join it.

			After a failure or an interruption, the same command goes on from where it stopped. On a
			finished node it changes nothing, and shows how the configuration differs, if it does.`),
		Example: p.example(`
			kubeinit init --pod-network-cidr 10.244.0.0/16
			kubeinit init --pod-network-cidr 10.244.0.0/16 --addon pod-network.yaml
			kubeinit init --config cluster.yaml --dry-run
			kubeinit init --control-plane-endpoint api.example.com --upload-certs -o json`),
	}
	flags.offer(command.Flags(), flags.names("kubeconfig", "kubeconfig-dir", "print-manifest")...)
	return phaseTree[*initRun]{
		phases: initPhases(manifestsFirst), flags: flags, common: []string{"config", "dry-run"}, args: cobra.NoArgs,
		run: func(command *cobra.Command, _ []string, only string) error {
			return p.runInit(command, flags, *options, only)
		},
	}.attach(command)
}

func initFields(c *config.File) nodeFields {
	return nodeFields{&c.Init.NodeRegistration, &c.Init.DryRun, &c.Init.SkipPhases, &c.Init.Patches}
}

// firstToken is the token that flags describe.
func firstToken(c *config.File) *v1beta4.BootstrapToken {
	if len(c.Init.BootstrapTokens) == 0 {
		c.Init.BootstrapTokens = []v1beta4.BootstrapToken{{}}
	}
	return &c.Init.BootstrapTokens[0]
}

func (f *configFlags) addTTLFlag(name string) {
	ttl := f.Duration(name, v1beta4.DefaultTokenTTL, "How long the token lasts; 0 means for ever")
	bind(f, name, ttl, v1beta4.KindInit, "bootstrapTokens[0].ttl", func(c *config.File, v time.Duration) {
		firstToken(c).TTL, firstToken(c).Expires = &metav1.Duration{Duration: v}, nil
	})
}

func initFlags(options *initOptions) *configFlags {
	const kind = v1beta4.KindInit
	f := newConfigFlags()
	f.addClusterFlags()
	f.addNodeFlags(kind, initFields)
	f.text("apiserver-advertise-address", "", kind, "localAPIEndpoint.advertiseAddress", addressUsage,
		func(c *config.File, v string) { c.Init.LocalAPIEndpoint.AdvertiseAddress = v })
	bind(f, "apiserver-bind-port", f.Int32("apiserver-bind-port", v1beta4.DefaultBindPort, portUsage), kind, "localAPIEndpoint.bindPort",
		func(c *config.File, v int32) { c.Init.LocalAPIEndpoint.BindPort = v })
	f.text("certificate-key", "", kind, "certificateKey", "The key for --upload-certs, as 64 hexadecimal digits (default: a random one)",
		func(c *config.File, v string) { c.Init.CertificateKey = v1beta4.Secret(v) })
	f.text("token", "", kind, "bootstrapTokens[0].token", "The token for joining, such as abcdef.0123456789abcdef (default: a random one)",
		func(c *config.File, v string) { firstToken(c).Token = v1beta4.Secret(v) })
	f.addTTLFlag("token-ttl")
	f.BoolVar(&options.uploadCerts, "upload-certs", false, "Store the CA material in the cluster for two hours, encrypted, for further control planes")
	f.BoolVar(&options.encryptSecrets, "encrypt-secrets", false, "Encrypt Secrets in etcd, with a key that is kept beside the CAs")
	f.BoolVar(&options.skipTokenPrint, "skip-token-print", false, "Do not print the token")
	f.BoolVar(&options.skipKeyPrint, "skip-certificate-key-print", false, "Do not print the certificate key")
	f.BoolVar(&options.printManifest, "print-manifest", false, "Print the addon's objects in place of installing them")
	f.StringVar(&options.kubeconfig, "kubeconfig", kubeinit.AdminKubeconfig, "The kubeconfig with which to reach the cluster")
	f.StringVar(&options.kubeconfigDir, "kubeconfig-dir", kubeinit.KubernetesDir, "The folder to write kubeconfigs to")
	f.StringArrayVar(&options.addonPaths, "addon", nil, "A file, folder or kustomization of manifests to install, such as a pod network; may repeat")
	addAgentFlags(f.FlagSet, &options.agent)
	addFileFlags(f.FlagSet, "token", "certificate-key")
	options.output.addFlag(f.FlagSet)
	return f
}

func (p *program) runInit(command *cobra.Command, flags *configFlags, options initOptions, only string) error {
	ctx := command.Context()
	file, err := p.load(flags, v1beta4.KindInit, v1beta4.KindCluster)
	if err != nil {
		return err
	}
	checkSkipPhases(ctx, file, v1beta4.KindInit, "skipPhases", initPhases(staged), file.Init.SkipPhases)
	cfg, err := file.Runtime(ctx, p.host)
	if err != nil {
		return err
	}
	// A host with several runtimes stops only the phases that use one.
	if cfg.Node.CRISocket, err = config.CRISocket(ctx, p.host, cfg.Node.CRISocket); err != nil && command.Flags().Lookup("cri-socket") != nil {
		return err
	}
	// Once the key is there, the flag need not be repeated.
	if options.encryptSecrets || p.host.Exists(cfg.EncryptionKeyPath()) {
		if cfg.EncryptSecrets(); options.encryptSecrets && !cfg.EncryptsSecrets() {
			return errors.New("--encrypt-secrets cannot go with the configuration's own " + kubeinit.EncryptionFlag)
		}
	}
	installed, _ := agent.ReadConfig(p.host) // The agent reports a damaged one, and this run replaces it.
	if cfg.UseAgent(options.agent.Or(installed.AgentOptions)); cfg.Agent.KubeletServingCerts {
		cfg.VerifyKubelets()
	}
	if only == "" && !options.uploadCerts {
		warnUnused(command, "without --upload-certs", "certificate-key", "skip-certificate-key-print")
	}
	if strings.HasPrefix(only, "addon") {
		warnUnused(command, "on the addons", "feature-gates")
	}
	dryRun := file.Init.DryRun
	unlock, err := p.lockUnless(dryRun || options.printManifest, command)
	if err != nil {
		return err
	}
	defer unlock()
	base := initRun{initOptions: options, tokenSpecs: file.Init.BootstrapTokens, givenKey: file.Init.CertificateKey, hasFile: flags.path != ""}
	if base.nodeRun, err = p.prepare(ctx, nodestate.Init, only, initFields(file), file.Init.Timeouts); err != nil {
		return err
	}
	base.cfg = cfg
	if err := base.useArchives(ctx, p.host, flags.archives); err != nil {
		return err
	}
	if err := base.readAddons(p.realWorld(0).kubeconfigAt(options.kubeconfig)); err != nil {
		return err
	}
	phases := initPhases(base.order)
	if options.printManifest {
		return p.printAddon(base.in(p.planWorld(true)))
	}
	w := p.world(dryRun, file.Init.Timeouts.KubernetesAPICall.Duration)
	if dryRun && base.whole() && base.state.Stage == nodestate.Fresh {
		w = p.planWorld(true)
	}
	r := base.in(w)
	if r.whole() && r.state.Stage == nodestate.Established && r.isSameNode(ctx) {
		var planned *initRun
		settled, err := r.inspect(ctx, func(ctx context.Context) error {
			planned = base.in(p.planWorld(false))
			planned.inspecting = true
			_, err := workflow.Run(ctx, phases, planned, r.selection)
			return err
		})
		if err != nil {
			return err
		}
		if settled {
			planned.warnOfUnmade(ctx)
			return p.printInitResult(ctx, planned, emptyReport(), dryRun)
		}
	}
	report, err := runWorkflow(ctx, p, phases, r, r.selection)
	if err := r.finish(ctx, err); err != nil {
		return err
	}
	return p.printInitResult(ctx, r, report, dryRun)
}
