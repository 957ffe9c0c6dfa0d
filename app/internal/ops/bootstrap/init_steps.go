package bootstrap

import (
	"cmp"
	"context"
	"slices"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/flagfiles"
	"github.com/kubeinit/kubeinit/app/internal/node"
	tokenops "github.com/kubeinit/kubeinit/app/internal/ops/token"
	"github.com/kubeinit/kubeinit/app/phases/addons"
	"github.com/kubeinit/kubeinit/app/phases/agent"
	"github.com/kubeinit/kubeinit/app/phases/bootstraptoken/master"
	jointoken "github.com/kubeinit/kubeinit/app/phases/bootstraptoken/node"
	"github.com/kubeinit/kubeinit/app/phases/marknode"
	"github.com/kubeinit/kubeinit/app/phases/nodeconfig"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/phases/uploadconfig"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/token"
)

// initRun is one run of init. Tokens and the certificate key stay here, and reach only the phases that need them.
type initRun struct {
	ControlPlane
	options InitOptions
	bundle  addons.Bundle

	// What the run has found or made.
	tokens    []jointoken.Ensured
	joinToken token.Token
	key       master.CertificateKey
}

func (r initRun) in(env node.Environment) *initRun {
	r.ControlPlane = *r.In(env)
	return &r
}

func (r *initRun) checkHost(ctx context.Context) error {
	if _, err := addons.CoreDNSObjects(r.Config, r.Patches); err != nil {
		return err
	}
	if _, err := addons.KubeProxyObjects(r.Config, nil, r.Patches); err != nil {
		return err
	}
	checks := append(r.BasicChecks(r.Config.Node.CRISocket), preflight.VirtualIP(r.Host, r.Config, true), r.podSecurityCheck())
	return r.Preflight(ctx, r.firstImages(), append(checks, preflight.ExternalEtcd(r.Host, r.Config.Cluster.Etcd.External, r.DialEtcd)...)...)
}

// warnOfUnmade warns of each requested option or token that init does not apply on an established node.
func (r *initRun) warnOfUnmade(ctx context.Context) {
	if r.options.UploadCerts {
		event.Warn(ctx, "--upload-certs has no effect on a finished node; `kubeinit token create --control-plane` uploads the CA material")
	}
	if len(r.options.AddonPaths) > 0 {
		event.Warn(ctx, "--addon has no effect on a finished node; `kubeinit addon apply` installs manifests")
	}
	for i, t := range r.tokens {
		if r.options.File.Init.BootstrapTokens[i].Token != "" && !t.Existed {
			event.Warn(ctx, "the cluster has no token %s, and init makes none on a finished node; `kubeinit token create` does", t.Token.ID())
		}
	}
}

// configToUpload returns the configuration for upload-config to store.
// If the phase runs alone and with no file, that is the cluster's existing configuration, so that the defaults do not replace it.
func (r *initRun) configToUpload(ctx context.Context) (*kubeinit.ClusterRuntimeConfig, error) {
	if r.whole() || r.options.FromFile {
		return r.withStoredSettings(ctx)
	}
	if stored, err := uploadconfig.EverStored(ctx, r.Admin); !stored {
		return r.Config, err
	}
	local, err := nodeconfig.FromHost(ctx, r.Host)
	if err != nil {
		return nil, err
	}
	loaded, err := node.LoadConfig(ctx, r.Host, r.Admin, local)
	if err != nil {
		return nil, err
	}
	if loaded.Damage != nil {
		event.Warn(ctx, "%s\n  It is rebuilt from this node, which does not show the settings under dns and proxy, or how long certificates last.", failure.FirstLine(loaded.Damage))
	}
	loaded.Config.UseAgent(loaded.Config.Agent.Or(r.Config.Agent))
	return loaded.Config, nil
}

// withStoredSettings returns Config with a running cluster's stored Settings if the file has none, so that uploading it does not erase them.
func (r *initRun) withStoredSettings(ctx context.Context) (*kubeinit.ClusterRuntimeConfig, error) {
	if r.State.Stage != nodestate.Established || r.options.File.Has(configv1.KindSettings) {
		return r.Config, nil
	}
	revision, err := uploadconfig.Read(ctx, r.Admin)
	if err != nil {
		return nil, err
	}
	cfg, stored := new(*r.Config), new(*r.Config)
	if damage := revision.Into(stored); damage != nil && !uploadconfig.Repairable(damage) {
		return nil, damage
	}
	settings := stored.CurrentSettings()
	settings.VirtualIP, settings.EncryptSecrets = cmp.Or(settings.VirtualIP, cfg.Settings.VirtualIP), settings.EncryptSecrets || cfg.Settings.EncryptSecrets
	cfg.SetSettings(settings, stored.Rollout)
	cfg.UseAgent(cfg.Agent.Or(r.Config.Agent))
	if len(settings.Files) > 0 {
		flagfiles.Mount(cfg, func(component string) int { return max(flagfiles.Revision(&stored.Cluster, component), 1) })
	}
	return cfg, nil
}

func (r *initRun) uploadClusterConfig(ctx context.Context) error {
	cfg, err := r.configToUpload(ctx)
	if err != nil {
		return err
	}
	if err := agent.GrantAccess(ctx, r.Admin, cfg); err != nil {
		return err
	}
	if err := agent.EndFounding(ctx, r.Host); err != nil {
		return err
	}
	if len(r.files) > 0 {
		if err := r.files.Store(ctx, r.Admin); err != nil {
			return err
		}
	}
	return uploadconfig.Cluster(ctx, r.Admin, cfg)
}

func (r *initRun) uploadKubeletConfig(ctx context.Context) error {
	cfg, err := r.configToUpload(ctx)
	if err != nil {
		return err
	}
	if err := uploadconfig.Kubelet(ctx, r.Admin, cfg); err != nil || !marknode.KeepsCRISocket(cfg) {
		return err
	}
	if err := r.Watch.Node(ctx, r.Admin, r.Timeouts.KubeletHealthCheck.Duration); err != nil {
		return err
	}
	return marknode.CRISocket(ctx, r.Admin, r.Config)
}

func (r *initRun) uploadCertificates(ctx context.Context) (err error) {
	if !r.options.UploadCerts && !r.whole() {
		event.Note(ctx, "nothing is uploaded without --upload-certs")
	}
	if !r.options.UploadCerts || r.inspecting {
		return nil
	}
	if r.key, err = tokenops.CertificateKey(r.options.File.Init.CertificateKey); err != nil {
		return err
	}
	return master.UploadCerts(ctx, r.Host, r.Admin, r.Config, r.key)
}

func (r *initRun) bootstrapTokens(ctx context.Context) error {
	info, err := node.ClusterInfo(r.Kubeconfig(node.Access{Path: r.KubeconfigPath}))
	if err != nil {
		return err
	}
	if err := jointoken.AllowJoin(ctx, r.Admin); err != nil {
		return err
	}
	if r.tokens, err = jointoken.Ensure(ctx, r.Admin, r.options.File.Init.BootstrapTokens, r.Host.Machine.Now()); err != nil {
		return err
	}
	if err := master.PublishClusterInfo(ctx, r.Admin, info); err != nil {
		return err
	}
	for _, t := range r.tokens {
		if err := master.Sign(ctx, r.Admin, t.Grant); err != nil {
			return err
		}
	}
	return nil
}

// offerJoin passes the join command to Joinable, so that the user sees it some seconds before the addons are up.
func (r *initRun) offerJoin(ctx context.Context) error {
	if err := r.findJoinToken(ctx); err != nil || r.joinToken.IsZero() {
		return err
	}
	info, err := node.ClusterInfo(r.Kubeconfig(node.Access{Path: r.KubeconfigPath}))
	if err != nil {
		return err
	}
	target, err := tokenops.NewJoinTarget(info)
	if err == nil {
		r.options.Joinable(target.Command(r.options.Binary, r.joinToken.Reveal()))
	}
	return err
}

// findJoinToken picks a token that really exists in the cluster. One that a dry run created only in memory would not work.
func (r *initRun) findJoinToken(ctx context.Context) error {
	tokens := r.tokens
	if tokens == nil && !r.whole() {
		dryRun := &kube.Cluster{Store: (&kube.Plan{}).Over(r.Admin.Store)}
		var err error
		if tokens, err = jointoken.Ensure(event.Quiet(ctx), dryRun, r.options.File.Init.BootstrapTokens, r.Host.Machine.Now()); err != nil {
			return err
		}
	}
	for _, t := range tokens {
		made := r.tokens != nil && !r.DryRun
		if (made || t.Existed) && slices.Contains(t.Usages, token.UsageSigning) && slices.Contains(t.Usages, token.UsageAuthentication) {
			r.joinToken = t.Token
			break
		}
	}
	return nil
}
