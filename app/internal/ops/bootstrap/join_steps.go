package bootstrap

import (
	"context"
	"errors"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/configfile"
	"github.com/kubeinit/kubeinit/app/internal/encryption"
	"github.com/kubeinit/kubeinit/app/internal/flagfiles"
	"github.com/kubeinit/kubeinit/app/internal/node"
	tokenops "github.com/kubeinit/kubeinit/app/internal/ops/token"
	"github.com/kubeinit/kubeinit/app/phases/agent"
	"github.com/kubeinit/kubeinit/app/phases/bootstraptoken/master"
	jointoken "github.com/kubeinit/kubeinit/app/phases/bootstraptoken/node"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/etcd"
	"github.com/kubeinit/kubeinit/app/phases/health"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/phases/marknode"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/pki"
	"github.com/kubeinit/kubeinit/app/util/release"
	"github.com/kubeinit/kubeinit/app/util/token/clusterinfo"
)

// joinRun is one run of join. Its Config is nil until discovery.
type joinRun struct {
	Setup
	settings        v1beta4.JoinConfiguration
	advertiseNodeIP bool
	// read returns a client that is used only for reads. It reaches the real cluster even in a dry run.
	read func(kube.Loader) *kube.Cluster

	// What discovery has found.
	credentials *clientcmdapi.Config
	info        clusterinfo.Info
	reader      *kube.Cluster
	// identified means that the credentials are the node's own, and no token is needed.
	identified bool
}

// in returns a copy of the run that acts on an environment.
func (r joinRun) in(env node.Environment) *joinRun {
	r.Environment = env
	r.Admin = env.Cluster(node.Access{Path: kubeinit.AdminKubeconfig, Balanced: true})
	if r.Config != nil {
		r.Watch = health.NewWatch(env.Host, r.Config)
	}
	return &r
}

func (r *joinRun) roleCheck() preflight.Check {
	return preflight.ExistingNode(preflight.RoleConflict(r.State, r.command, r.settings.ControlPlane != nil))
}

func (r *joinRun) checkRole(ctx context.Context) error {
	if check := r.roleCheck(); !check.IgnoredBy(r.Ignored) {
		return preflight.Run(ctx, nil, check)
	}
	return nil
}

func (r *joinRun) checkHost(ctx context.Context) error {
	if r.inspecting {
		return nil
	}
	if err := r.checkRole(ctx); err != nil {
		return err
	}
	return preflight.Run(ctx, r.Ignored, r.BasicChecks(r.settings.NodeRegistration.CRISocket)...)
}

func (r *joinRun) isRegistered(ctx context.Context) (bool, error) {
	found, err := r.reader.Get(ctx, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: r.Config.Node.Name}})
	if apierrors.IsForbidden(err) {
		return false, fmt.Errorf("this host has joined under another name than %s; give the same name as before, or run `kubeinit reset` to rename it", r.Config.Node.Name)
	}
	return found, err
}

// hasSharedFiles reports whether an earlier attempt has fetched the CA material, which may since have expired.
func (r *joinRun) hasSharedFiles() bool {
	return r.whole() && r.State.Stage != nodestate.Fresh && preflight.MissingSharedFiles(r.Host, r.Config) == nil
}

func (r *joinRun) checkNode(ctx context.Context) error {
	checks := []preflight.Check{preflight.ExistingNode(r.foreignCA(r.settings.CACertPath))}
	if !r.identified {
		checks = append(checks, preflight.NodeName(r.Host, r.reader, r.Config.Node.Name))
	}
	made := append(r.madeFiles(), r.settings.CACertPath)
	if !r.Config.IsControlPlane() {
		return r.preflightMaking(ctx, made, nil, append(checks, preflight.NodeAddress(r.Host, r.Config, r.info.Server))...)
	}
	checks = append(checks, preflight.StableEndpoint(r.Config), preflight.VirtualIP(r.Host, r.Config, false), preflight.Check{Name: "SharedCertificates", Run: func(ctx context.Context) error {
		if r.settings.ControlPlane.CertificateKey == "" || r.hasSharedFiles() {
			return preflight.MissingSharedFiles(r.Host, r.Config)
		}
		key, err := tokenops.CertificateKey(r.settings.ControlPlane.CertificateKey)
		if err == nil {
			_, err = master.FetchCerts(ctx, r.reader, r.Config, key)
		}
		return err
	}})
	return r.preflightMaking(ctx, made, r.Config.StaticPodImages(), checks...)
}

func (r *joinRun) foreignCA(path string) error {
	if present, _ := r.Host.Read(path); present != nil && !pki.SharesCert(present, r.info.CA) {
		return fmt.Errorf("%s is the CA of another cluster; run `kubeinit reset` first", path)
	}
	return nil
}

func (r *joinRun) downloadCertificates(ctx context.Context) error {
	if r.settings.ControlPlane.CertificateKey == "" || r.hasSharedFiles() {
		return nil
	}
	key, err := tokenops.CertificateKey(r.settings.ControlPlane.CertificateKey)
	if err != nil {
		return err
	}
	return master.DownloadCerts(ctx, r.Host, r.reader, r.Config, key)
}

func (r *joinRun) checkSharedFiles(ctx context.Context) error {
	if err := errors.Join(preflight.MissingSharedFiles(r.Host, r.Config), r.foreignCA(r.Config.CertPath("ca.crt"))); err != nil {
		return err
	}
	return certs.EnsureServiceAccountKey(ctx, r.Host, r.Config)
}

// fetchSettings checks the encryption keys and fetches the Settings' files, which only an administrator may read.
// A phase that runs alone may run before the cluster is reachable.
func (r *joinRun) fetchSettings(ctx context.Context) (err error) {
	if err := r.checkKeys(ctx); err != nil {
		return err
	}
	if len(r.Config.Settings.Files) > 0 {
		r.files, err = flagfiles.Fetch(ctx, r.Admin)
	}
	return err
}

// checkKeys fails if this node's encryption key file is out of date, and deletes it so that the next attempt fetches it again.
// It does nothing once this node has an API server: a key change then waits for this node, and so must not block its join.
func (r *joinRun) checkKeys(ctx context.Context) error {
	if !r.whole() && !r.Config.EncryptsSecrets() || r.Host.Exists(kubeinit.ManifestPath(kubeinit.APIServer)) {
		return nil
	}
	err := encryption.CheckJoin(ctx, r.Host, r.Admin, r.Config)
	if errors.Is(err, encryption.ErrFormerKey) {
		return errors.Join(fmt.Errorf("%w; get a new join command from `kubeinit token create --control-plane`", err), r.Host.Remove(ctx, r.Config.EncryptionKeyPath()))
	}
	return err
}

// writeAPIServer checks the keys again, since joining etcd may have taken long.
func (r *joinRun) writeAPIServer(ctx context.Context) error {
	if err := r.checkKeys(ctx); err != nil {
		return err
	}
	return r.writeManifest(ctx, kubeinit.APIServer)
}

func (r *joinRun) installAgent(ctx context.Context) error {
	if !r.Config.UsesAgent() {
		return nil
	}
	if err := r.EnsureAgent(ctx, r.Config, r.info.CA, strings.TrimPrefix(r.info.Server, "https://"), agent.FetchServers(ctx, r.reader)...); err != nil {
		return err
	}
	return agent.Await(ctx, r.Host, r.Timeouts.KubernetesAPICall.Duration)
}

func (r *joinRun) bootstrapKubelet(ctx context.Context) error {
	if !r.identified && !configfile.HasDiscovery(r.settings.Discovery) {
		return errors.New("the kubelet needs a token for its certificate, so give the endpoint and token, a discovery file, or --config")
	}
	if err := kubelet.PrepareBootstrap(ctx, r.Host, r.Config, r.credentials, r.settings.CACertPath); err != nil {
		return err
	}
	// A kubelet reads its bootstrap kubeconfig only as it starts.
	restart := !r.identified || r.whole() && r.State.Stage != nodestate.Established
	if err := kubelet.Start(ctx, r.Host, r.Config, kubelet.Options{Patches: r.Patches, Restart: restart}); err != nil || r.Config.IsControlPlane() {
		return err
	}
	return r.awaitBootstrap(ctx)
}

// finishBootstrap is awaitBootstrap for a control plane.
// It first restarts a kubelet that began calling this node's API server before that was up, and that would otherwise back off for up to 20 s more.
func (r *joinRun) finishBootstrap(ctx context.Context) error {
	startedEarly := r.Selection.Includes("kubelet-start") && r.Selection.Includes("wait-control-plane")
	if startedEarly && !r.identified && r.Config.GateEnabled(release.ControlPlaneKubeletLocalMode) {
		if err := kubelet.Start(ctx, r.Host, r.Config, kubelet.Options{Patches: r.Patches, Restart: true}); err != nil {
			return err
		}
	}
	return r.awaitBootstrap(ctx)
}

// awaitBootstrap waits until the Node exists, and then removes the bootstrap token from the host.
func (r *joinRun) awaitBootstrap(ctx context.Context) error {
	timeout := r.Timeouts.TLSBootstrap.Duration
	if err := r.Watch.Kubelet(ctx, r.Timeouts.KubeletHealthCheck.Duration); err != nil {
		return err
	}
	if err := r.Watch.Certificate(ctx, timeout); err != nil {
		return err
	}
	if err := r.Watch.Node(ctx, r.reader, timeout); err != nil {
		return err
	}
	if marknode.KeepsCRISocket(r.Config) {
		if err := marknode.CRISocket(ctx, r.Cluster(node.Access{Path: kubeinit.KubeletKubeconfig}), r.Config); err != nil {
			return err
		}
	}
	if err := r.spendBoundToken(ctx); err != nil {
		return err
	}
	return r.Host.Remove(ctx, kubeinit.BootstrapKubeconfig)
}

// becomeControlPlane marks the Node as a control plane. It also grants the API server access to kubelets, which an older kubeadm has not done.
func (r *joinRun) becomeControlPlane(ctx context.Context) error {
	if !r.Config.Release().KubeletClientIsAdmin() {
		if err := jointoken.AllowKubeletAccess(ctx, r.Admin); err != nil {
			return err
		}
	}
	if err := r.markControlPlane(ctx); err != nil || r.DryRun || r.State.Stage == nodestate.Established {
		return err
	}
	if changed := encryption.CheckJoin(ctx, r.Host, r.Admin, r.Config); changed != nil {
		event.Warn(ctx, "the keys for Secrets may have changed during this join (%v); copy %s from another control plane, and run `kubeinit apply` here",
			changed, r.Config.EncryptionKeyPath())
	}
	return nil
}

// joinEtcdEarly and joinEtcdLate are kubeadm's two etcd phases.
// In a full run the feature gate picks the one that acts, so that skipping either has the same effect as in kubeadm.
func (r *joinRun) joinEtcdEarly(ctx context.Context) error {
	return r.joinEtcd(ctx, r.Config.GateEnabled(release.ControlPlaneKubeletLocalMode))
}

func (r *joinRun) joinEtcdLate(ctx context.Context) error {
	return r.joinEtcd(ctx, !r.Config.GateEnabled(release.ControlPlaneKubeletLocalMode))
}

func (r *joinRun) joinEtcd(ctx context.Context, selected bool) error {
	if r.whole() && !selected {
		return nil
	}
	return r.etcdJoiner().Join(ctx)
}

func (r *joinRun) etcdJoiner() etcd.Joiner {
	return etcd.Joiner{
		Host: r.Host, Config: r.Config, Cluster: r.Admin, Dial: r.DialEtcd, Watch: r.Watch, Options: r.etcdOptions(),
		Patience: r.Timeouts.EtcdAPICall.Duration, Resuming: r.whole() && r.State.Stage != nodestate.Established,
	}
}
