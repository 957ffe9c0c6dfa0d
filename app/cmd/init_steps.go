package cmd

import (
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/phases/addons"
	"github.com/kubeinit/kubeinit/app/phases/agent"
	"github.com/kubeinit/kubeinit/app/phases/bootstraptoken/master"
	"github.com/kubeinit/kubeinit/app/phases/bootstraptoken/node"
	"github.com/kubeinit/kubeinit/app/phases/health"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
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
	nodeRun
	initOptions
	tokenSpecs []v1beta4.BootstrapToken
	givenKey   v1beta4.Secret
	bundle     addons.Bundle
	// hasFile means that --config was given.
	hasFile bool

	// What the run has found or made.
	tokens    []node.Ensured
	joinToken token.Token
	key       master.CertificateKey
}

// in returns a copy of the run that acts on a world.
func (r initRun) in(w world) *initRun {
	r.world = w
	r.watch = health.NewWatch(w.host, r.cfg)
	r.admin, r.superAdmin = w.connect(r.direct(r.kubeconfig)), w.connect(r.direct(kubeinit.SuperAdminKubeconfig))
	return &r
}

// direct sends a whole run to this node's own API server, so that it need not wait for a load balancer.
func (r *initRun) direct(path string) kube.Loader {
	return func() (*clientcmdapi.Config, error) {
		if r.whole() && r.host.Exists(kubeinit.ManifestPath(kubeinit.APIServer)) && r.host.Machine.HasAddress(r.cfg.AdvertiseAddress()) {
			return r.kubeconfigFor(path, r.cfg.LocalEndpoint())()
		}
		return r.kubeconfigAt(path)()
	}
}

func (r *initRun) installsKubeProxy() bool {
	return !r.cfg.Cluster.Proxy.Disabled && (!r.whole() || r.selection.Includes("addon/kube-proxy"))
}

func (r *initRun) installsCoreDNS() bool {
	return !r.cfg.Cluster.DNS.Disabled && (!r.whole() || r.selection.Includes("addon/coredns"))
}

func (r *initRun) checkHost(ctx context.Context) error {
	if _, err := addons.CoreDNSObjects(r.cfg, r.patches); err != nil {
		return err
	}
	if _, err := addons.KubeProxyObjects(r.cfg, nil, r.patches); err != nil {
		return err
	}
	images := slices.DeleteFunc(r.cfg.Images(), func(image string) bool {
		return image == r.cfg.CoreDNSImage() && !r.installsCoreDNS() || image == r.cfg.KubernetesImage(addons.KubeProxy) && !r.installsKubeProxy()
	})
	return r.preflight(ctx, images, append(r.basicChecks(r.cfg.Node.CRISocket), preflight.ExternalEtcd(r.host, r.cfg.Cluster.Etcd.External, r.dialEtcd)...)...)
}

// warnOfUnmade names what was asked of an established node, and is not made there.
func (r *initRun) warnOfUnmade(ctx context.Context) {
	if r.uploadCerts {
		event.Warn(ctx, "--upload-certs has no effect on a finished node; `kubeinit token create --control-plane` uploads the CA material")
	}
	if !r.bundle.IsEmpty() {
		event.Warn(ctx, "--addon has no effect on a finished node; `kubeinit addon apply` installs manifests")
	}
	for i, t := range r.tokens {
		if r.tokenSpecs[i].Token != "" && !t.Existed {
			event.Warn(ctx, "the cluster has no token %s, and init makes none on a finished node; `kubeinit token create` does", t.Token.ID())
		}
	}
}

func (r *initRun) awaitEndpoint(ctx context.Context) error {
	return r.watch.Endpoint(ctx, r.timeouts.ControlPlaneComponentHealthCheck.Duration)
}

func (r *initRun) ensureAdminAccess(ctx context.Context) error {
	// Another kubeconfig may be for another cluster, and has its own access.
	if r.kubeconfig != kubeinit.AdminKubeconfig || r.selection.Only == "upload-certs" && !r.uploadCerts {
		return nil
	}
	return kubeconfig.EnsureAdminAccess(ctx, r.host, r.admin, r.superAdmin, r.timeouts.KubernetesAPICall.Duration)
}

// configToUpload keeps the phase, run alone and with no file, from replacing a running cluster's configuration with the defaults.
func (r *initRun) configToUpload(ctx context.Context) (*kubeinit.ClusterRuntimeConfig, error) {
	if r.whole() || r.hasFile {
		return r.cfg, nil
	}
	if stored, err := uploadconfig.EverStored(ctx, r.admin); !stored {
		return r.cfg, err
	}
	revision, err := uploadconfig.Read(ctx, r.admin)
	if err != nil {
		return nil, err
	}
	local, err := nodeconfig.FromHost(ctx, r.host)
	if err != nil {
		return nil, err
	}
	cfg, damage, err := nodeconfig.Recover(ctx, r.host, r.admin, revision, local)
	if err != nil {
		return nil, err
	}
	if damage != nil {
		event.Warn(ctx, "%s\n  It is rebuilt from this node, which does not show the settings under dns and proxy, or how long certificates last.", firstLine(damage))
	}
	cfg.UseAgent(cfg.Agent.Or(r.cfg.Agent))
	return cfg, nil
}

func (r *initRun) uploadClusterConfig(ctx context.Context) error {
	cfg, err := r.configToUpload(ctx)
	if err != nil {
		return err
	}
	if err := agent.EnsureAccess(ctx, r.admin, cfg.Agent); err != nil {
		return err
	}
	return uploadconfig.Cluster(ctx, r.admin, cfg)
}

func (r *initRun) uploadKubeletConfig(ctx context.Context) error {
	cfg, err := r.configToUpload(ctx)
	if err != nil {
		return err
	}
	if err := uploadconfig.Kubelet(ctx, r.admin, cfg); err != nil || !marknode.KeepsCRISocket(cfg) {
		return err
	}
	if err := r.watch.Node(ctx, r.admin, r.timeouts.KubeletHealthCheck.Duration); err != nil {
		return err
	}
	return marknode.CRISocket(ctx, r.admin, r.cfg)
}

// certificateKey returns the given key, or a new one.
func certificateKey(given v1beta4.Secret) (master.CertificateKey, error) {
	if given == "" {
		return master.NewCertificateKey(), nil
	}
	return master.ParseCertificateKey(string(given))
}

func (r *initRun) uploadCertificates(ctx context.Context) (err error) {
	if !r.uploadCerts && !r.whole() {
		event.Note(ctx, "nothing is uploaded without --upload-certs")
	}
	if !r.uploadCerts || r.inspecting {
		return nil
	}
	if r.key, err = certificateKey(r.givenKey); err != nil {
		return err
	}
	return master.UploadCerts(ctx, r.host, r.admin, r.cfg, r.key)
}

func (r *initRun) bootstrapTokens(ctx context.Context) error {
	info, err := clusterInfo(r.kubeconfigAt(r.kubeconfig))
	if err != nil {
		return err
	}
	if err := node.AllowJoin(ctx, r.admin); err != nil {
		return err
	}
	if r.tokens, err = node.Ensure(ctx, r.admin, r.tokenSpecs, r.host.Machine.Now()); err != nil {
		return err
	}
	if err := master.PublishClusterInfo(ctx, r.admin, info); err != nil {
		return err
	}
	for _, t := range r.tokens {
		if err := master.Sign(ctx, r.admin, t.Grant); err != nil {
			return err
		}
	}
	return nil
}

// findJoinToken picks a token that is really in the cluster: one that a plan has only imagined would not work.
func (r *initRun) findJoinToken(ctx context.Context) error {
	tokens := r.tokens
	if tokens == nil && !r.whole() {
		plan := &kube.Cluster{Store: (&kube.Plan{}).Over(r.admin.Store)}
		var err error
		if tokens, err = node.Ensure(event.Quiet(ctx), plan, r.tokenSpecs, r.host.Machine.Now()); err != nil {
			return err
		}
	}
	for _, t := range tokens {
		made := r.tokens != nil && !r.planning
		if (made || t.Existed) && slices.Contains(t.Usages, token.UsageSigning) && slices.Contains(t.Usages, token.UsageAuthentication) {
			r.joinToken = t.Token
			break
		}
	}
	return nil
}

func (r *initRun) finalizeKubelet(ctx context.Context) error {
	if r.inspecting || !kubelet.Rotates(r.host, r.cfg) {
		return nil
	}
	if unit, _ := r.host.Services.Status(ctx, kubelet.Unit); !r.host.Exists(r.cfg.KubeletClientCertPath()) && !unit.Running {
		event.Note(ctx, "the kubelet has not run yet, so kubelet.conf keeps its embedded certificate")
		return nil
	}
	if err := r.watch.Certificate(ctx, r.timeouts.KubeletHealthCheck.Duration); err != nil {
		return err
	}
	return kubelet.EnableRotation(ctx, r.host, r.cfg)
}

func (r *initRun) installCoreDNS(ctx context.Context) error {
	if !r.installsCoreDNS() {
		return nil
	}
	return addons.EnsureCoreDNS(ctx, r.admin, r.cfg, r.patches, r.watchCoreDNS)
}

func (r *initRun) installKubeProxy(ctx context.Context) error {
	if !r.installsKubeProxy() {
		return nil
	}
	r.warnOfProxy(ctx)
	return addons.EnsureKubeProxy(ctx, r.admin, r.cfg, r.host.Machine.Environ(), r.patches)
}

// readAddons refuses bad manifests before the host is touched.
func (r *initRun) readAddons(load kube.Loader) (err error) {
	if len(r.addonPaths) > 0 && !r.selection.Includes("addon/manifests") {
		return errors.New("--addon needs the phase addon/manifests, which is skipped")
	}
	if r.bundle, err = readBundle(load, r.addonPaths); err == nil && r.whole() && r.state.Stage == nodestate.Fresh {
		err = r.bundle.CheckForNewCluster(r.cfg.Release())
	}
	if err != nil {
		return fmt.Errorf("--addon: %w", err)
	}
	return nil
}

func (r *initRun) installBundle(ctx context.Context) error {
	if r.inspecting || r.bundle.IsEmpty() {
		return nil
	}
	return r.bundle.Apply(ctx, r.admin)
}

func (r *initRun) watchKubeProxy(ctx context.Context) error {
	if !r.installsKubeProxy() || !r.selection.Includes("wait-control-plane") {
		return nil
	}
	return r.watch.Addon(ctx, addons.KubeProxy)
}

func (r *initRun) watchCoreDNS(ctx context.Context) error {
	if !r.installsKubeProxy() || !r.selection.Includes("wait-control-plane") || !r.selection.Includes("addon-health") {
		return nil
	}
	// CoreDNS tolerates neither a cloud's taint nor the user's own, so it will start elsewhere or later.
	if r.cfg.UsesExternalCloud() || slices.ContainsFunc(r.cfg.Node.Taints, func(t corev1.Taint) bool { return t.Key != marknode.ControlPlaneRole }) {
		return nil
	}
	// Without a pod network CoreDNS cannot start at all, which is the user's next step and no fault.
	if info, err := r.host.Runtime(r.cfg.Node.CRISocket).Info(ctx); err != nil || !info.NetworkReady {
		return ctx.Err()
	}
	return r.watch.Addon(ctx, addons.CoreDNS)
}

// printAddon is --print-manifest.
func (p *program) printAddon(r *initRun) error {
	objects, err := addons.CoreDNSObjects(r.cfg, r.patches)
	if r.selection.Includes("addon/kube-proxy") {
		objects, err = addons.KubeProxyObjects(r.cfg, r.host.Machine.Environ(), r.patches)
	}
	for _, object := range objects {
		var data []byte
		if err == nil {
			data, err = kube.YAML(object)
		}
		if err == nil {
			err = p.printf("---\n%s", data)
		}
	}
	return err
}
