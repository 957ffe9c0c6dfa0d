package bootstrap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/cis"
	"github.com/kubeinit/kubeinit/app/internal/configfile"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/flagfiles"
	"github.com/kubeinit/kubeinit/app/internal/node"
	tokenops "github.com/kubeinit/kubeinit/app/internal/ops/token"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	"github.com/kubeinit/kubeinit/app/phases/addons"
	"github.com/kubeinit/kubeinit/app/phases/agent"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// withheld stands for a secret that the user asked not to see.
const withheld = "<value withheld>"

// InitOptions are the options of Init.
type InitOptions struct {
	Options
	// FromFile means that File was read from a file, and not only made from flags.
	FromFile bool
	// Binary is the name with which the join commands start.
	Binary                    string
	Kubeconfig, KubeconfigDir string
	UploadCerts               bool
	// WithholdToken and WithholdKey keep those secrets out of the result.
	WithholdToken, WithholdKey bool
	// AddonPaths override the addons in the file's Settings.
	AddonPaths []string
	// Joinable, if set, is called with the workers' join command as soon as that command works.
	Joinable func(command string)
}

// InitResult adds to the result what a person needs for the next steps.
type InitResult struct {
	output.InitResult
	// AlreadySetUp means that init had already finished on this node, and that the node matches the configuration.
	AlreadySetUp bool
	// OffersJoin means that the phase show-join-command has run, and Uploaded that the CA material is in the cluster.
	OffersJoin, Uploaded bool
	NeedsPodNetwork      bool
	// EncryptionKeyPath is set if Secrets are encrypted.
	EncryptionKeyPath string
	// Tokens are all the bootstrap tokens that the run created or found. It is empty with WithholdToken.
	Tokens []string
}

// Init makes this host the first control plane of a new cluster.
func Init(ctx context.Context, sys *node.System, options InitOptions) (*InitResult, error) {
	cfg, err := initConfig(ctx, sys, options)
	if err != nil {
		return nil, err
	}
	settings := options.File.Init
	ctx, op, err := plan.BeginOnHost(ctx, sys, settings.DryRun)
	if err != nil {
		return nil, err
	}
	defer op.End()
	base, err := newInitRun(ctx, sys, options, cfg)
	if err != nil {
		return nil, err
	}
	env := op.Environment(settings.Timeouts.KubernetesAPICall.Duration)
	if env.DryRun && base.whole() && base.State.Stage == nodestate.Fresh {
		env = sys.DryRunOnNewCluster()
	}
	r, phases := base.in(env), initPhases(base.Order)
	if r.whole() && r.State.Stage == nodestate.Established && r.isSameNode(ctx) {
		var planned *initRun
		settled, err := r.inspect(ctx, func(ctx context.Context) error {
			planned = base.in(sys.DryRun())
			planned.inspecting = true
			return plan.Phases(phases, planned, r.Selection)(ctx)
		})
		if err != nil {
			return nil, err
		}
		if settled {
			planned.warnOfUnmade(ctx)
			return planned.result(ctx, sys, op)
		}
	}
	if err := r.finish(ctx, plan.Run(ctx, op, phases, r, r.Selection)); err != nil {
		return nil, err
	}
	return r.result(ctx, sys, op)
}

// AddonManifest returns the objects that the phase addon/coredns or addon/kube-proxy would install, as YAML.
func AddonManifest(ctx context.Context, sys *node.System, options InitOptions) (string, error) {
	cfg, err := initConfig(ctx, sys, options)
	if err != nil {
		return "", err
	}
	r, err := newInitRun(ctx, sys, options, cfg)
	if err != nil {
		return "", err
	}
	objects, err := addons.CoreDNSObjects(cfg, r.Patches)
	if r.Selection.Includes("addon/kube-proxy") {
		objects, err = addons.KubeProxyObjects(cfg, sys.Host.Machine.Environ(), r.Patches)
	}
	if err != nil {
		return "", err
	}
	var text strings.Builder
	for _, object := range objects {
		data, err := kube.YAML(object)
		if err != nil {
			return "", err
		}
		fmt.Fprintf(&text, "---\n%s", data)
	}
	return text.String(), nil
}

func initConfig(ctx context.Context, sys *node.System, options InitOptions) (*kubeinit.ClusterRuntimeConfig, error) {
	file := options.File
	configfile.CheckSkipPhases(ctx, file, v1beta4.KindInit, "skipPhases", InitPhases(), file.Init.SkipPhases)
	if err := resumeSettings(sys.Host, file); err != nil {
		return nil, err
	}
	pullSideBySide(&file.Init.NodeRegistration)
	cfg, err := file.Runtime(ctx, sys.Host)
	if err != nil {
		return nil, err
	}
	if cfg.Node.CRISocket, err = config.CRISocket(ctx, sys.Host, cfg.Node.CRISocket); err != nil && !options.RuntimeOptional {
		return nil, err
	}
	return cfg, nil
}

// resumeSettings keeps the features that an earlier run enabled, so that their flags need not be repeated.
// If the file has a Settings document, that alone decides.
func resumeSettings(h *host.Host, file *config.File) error {
	cfg := &kubeinit.ClusterRuntimeConfig{Cluster: file.Cluster}
	cfg.Cluster.CertificatesDir = cmp.Or(cfg.Cluster.CertificatesDir, v1beta4.DefaultCertificatesDir)
	cfg.EncryptSecrets()
	if file.Has(configv1.KindSettings) {
		_, _ = file.Check(false, configv1.KindSettings) // This sets what the profile implies. Errors are reported when the whole file is checked.
	}
	settings, hasKey := &file.Settings, h.Exists(cfg.EncryptionKeyPath()) && cfg.EncryptsSecrets()
	switch {
	case settings.EncryptSecrets && file.HasFlag(configv1.KindSettings, "encryptSecrets") && !cfg.EncryptsSecrets():
		return failure.Usage("--encrypt-secrets cannot be combined with the configuration's own %s", kubeinit.EncryptionFlag)
	case !file.Has(configv1.KindSettings):
		installed, _ := agent.ReadConfig(h) // The agent reports a damaged file, and this run replaces it.
		settings.LocalLoadBalancer = settings.LocalLoadBalancer || installed.LocalLoadBalancer
		settings.KubeletServingCerts = settings.KubeletServingCerts || installed.KubeletServingCerts
		settings.VirtualIP, settings.EncryptSecrets = installed.VirtualIP, settings.EncryptSecrets || hasKey
		if written, _ := h.List(cis.Dir); len(written) > 0 && !file.HasFlag(configv1.KindSettings, "profile") {
			settings.Profile = configv1.ProfileCIS
		}
	case hasKey && !settings.EncryptSecrets:
		file.Refuse(configv1.KindSettings, "encryptSecrets", errors.New("this node already encrypts Secrets; set it to true here, or turn it off with `kubeinit apply`"))
	}
	return nil
}

func newInitRun(ctx context.Context, sys *node.System, options InitOptions, cfg *kubeinit.ClusterRuntimeConfig) (*initRun, error) {
	setup, err := prepare(ctx, sys, nodestate.Init, options.Options, configfile.InitFields(options.File), options.File.Init.Timeouts)
	if err != nil {
		return nil, err
	}
	setup.Config = cfg
	r := &initRun{options: options, ControlPlane: ControlPlane{
		Setup: setup, KubeconfigPath: cmp.Or(options.Kubeconfig, kubeinit.AdminKubeconfig), KubeconfigDir: cmp.Or(options.KubeconfigDir, kubeinit.KubernetesDir),
	}}
	if r.files, err = flagfiles.Read(sys.Host, options.File); err != nil {
		return nil, err
	}
	if len(r.files) > 0 {
		flagfiles.Mount(cfg, func(component string) int { return r.files.RevisionOnHost(sys.Host, component) })
	}
	return r, r.readAddons(sys.Real(0).Kubeconfig(node.Access{Path: r.KubeconfigPath}))
}

func (r *initRun) result(ctx context.Context, sys *node.System, op *plan.Operation) (*InitResult, error) {
	result := &InitResult{AlreadySetUp: r.inspecting, OffersJoin: r.Selection.Includes("show-join-command")}
	result.Operation = op.Result("InitResult")
	// A dry run's CA, token and key exist only in memory.
	imagined := r.DryRun && !r.inspecting
	var token, key string
	if !r.joinToken.IsZero() {
		if token = withheld; !r.options.WithholdToken {
			token, result.Token = r.joinToken.Reveal(), r.joinToken.Reveal()
		}
	}
	if result.Uploaded = !r.key.IsZero() && !imagined; result.Uploaded {
		if key = withheld; !r.options.WithholdKey {
			key, result.CertificateKey = r.key.Reveal(), r.key.Reveal()
		}
	}
	var target tokenops.JoinTarget
	if info, err := node.ClusterInfo(r.Kubeconfig(node.Access{Path: r.KubeconfigPath})); err == nil && !imagined {
		if target, err = tokenops.NewJoinTarget(info); err != nil {
			return nil, err
		}
	}
	if result.Node = r.describe(target); imagined {
		return result, nil
	}
	if token != "" && target.Endpoint != "" {
		if result.JoinCommand = target.Command(r.options.Binary, token); r.Config.TakesControlPlanes() {
			result.ControlPlaneJoinCommand = target.ControlPlaneCommand(r.options.Binary, token, key)
		}
	} else if r.Selection.Only == "show-join-command" {
		return nil, failure.New(output.ReasonNotFound, "the cluster has no token from init", "`kubeinit token create --print-join-command` makes a new one")
	}
	for _, t := range r.tokens {
		if !r.options.WithholdToken {
			result.Tokens = append(result.Tokens, t.Token.Reveal())
		}
	}
	if r.Config.EncryptsSecrets() {
		result.EncryptionKeyPath = r.Config.EncryptionKeyPath()
	}
	if r.whole() {
		info, err := sys.Host.Runtime(r.Config.Node.CRISocket).Info(ctx)
		result.NeedsPodNetwork = err == nil && !info.NetworkReady && r.bundle.IsEmpty()
	}
	return result, nil
}
