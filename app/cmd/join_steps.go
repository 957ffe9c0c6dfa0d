package cmd

import (
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/phases/bootstraptoken/master"
	"github.com/kubeinit/kubeinit/app/phases/bootstraptoken/node"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/discovery"
	"github.com/kubeinit/kubeinit/app/phases/etcd"
	"github.com/kubeinit/kubeinit/app/phases/health"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/phases/marknode"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/phases/uploadconfig"
	"github.com/kubeinit/kubeinit/app/util/await"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/pki"
	"github.com/kubeinit/kubeinit/app/util/release"
	"github.com/kubeinit/kubeinit/app/util/token/clusterinfo"
)

// authenticatorLag is how long an API server may take to learn of a token that was just made.
const authenticatorLag = 3 * time.Second

// joinRun is one run of join. Its cfg is nil until discovery.
type joinRun struct {
	nodeRun
	settings        v1beta4.JoinConfiguration
	advertiseNodeIP bool
	// read connects for reads alone, which are real in a plan too.
	read func(kube.Loader) *kube.Cluster

	// What discovery has found.
	credentials *clientcmdapi.Config
	info        clusterinfo.Info
	reader      *kube.Cluster
	// identified means that the credentials are the node's own, and no token is needed.
	identified bool
}

// in returns a copy of the run that acts on a world.
func (r joinRun) in(w world) *joinRun {
	r.world = w
	r.admin = w.connect(w.balanced(kubeinit.AdminKubeconfig))
	if r.cfg != nil {
		r.watch = health.NewWatch(w.host, r.cfg)
	}
	return &r
}

func (r *joinRun) roleCheck() preflight.Check {
	return preflight.ExistingNode(preflight.RoleConflict(r.state, r.command, r.settings.ControlPlane != nil))
}

func (r *joinRun) checkRole(ctx context.Context) error {
	if check := r.roleCheck(); !check.IgnoredBy(r.ignored) {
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
	return preflight.Run(ctx, r.ignored, r.basicChecks(r.settings.NodeRegistration.CRISocket)...)
}

// discover builds the runtime configuration. Nothing can go on without it, not even a plan.
func (r *joinRun) discover(ctx context.Context) error {
	if r.cfg != nil {
		return nil
	}
	err := r.findCredentials(ctx)
	if err == nil {
		err = r.fetchConfig(ctx)
	}
	if errors.Is(err, event.ErrUnknown) {
		return errors.New(err.Error())
	}
	return err
}

// findCredentials prefers the node's own, so that a join can be repeated after its token has expired.
func (r *joinRun) findCredentials(ctx context.Context) error {
	settings, timeout := r.settings.Discovery, r.timeouts.Discovery.Duration
	own, err := kubelet.Credentials(r.host)
	r.identified = err == nil && r.state.Stage != nodestate.Fresh
	if r.identified && hasDiscovery(settings) && kubelet.HasExpired(r.host) {
		event.Note(ctx, "the kubelet's certificate has expired, so it asks for a new one")
		r.identified, r.state.Stage = false, nodestate.Unfinished
	}
	// A control plane's kubelet may talk to an API server that is not up yet.
	if admin, err := r.balanced(kubeinit.AdminKubeconfig)(); err == nil && r.settings.ControlPlane != nil && (r.identified || !hasDiscovery(settings)) {
		own = admin
	}
	switch {
	case !hasDiscovery(settings) && own == nil:
		return errors.New("this node has no credentials yet, so give the endpoint and token, a discovery file, or --config")
	case !hasDiscovery(settings):
		r.credentials = own
		return nil
	case r.identified:
		cluster, _ := kube.Current(own)
		err := discovery.CheckSameCluster(ctx, r.host, settings, cluster.CertificateAuthorityData, timeout)
		if err == nil {
			r.credentials = own
			return nil
		}
		if !errors.Is(err, discovery.ErrOtherCluster) {
			return err
		}
		if err := preflight.Run(ctx, r.ignored, preflight.ExistingNode(fmt.Errorf("%w; run reset first", err))); err != nil {
			return err
		}
		r.identified, r.state.Stage = false, nodestate.Unfinished
	}
	r.credentials, err = discovery.Discover(ctx, r.host, settings, timeout)
	return err
}

func (r *joinRun) fetchConfig(ctx context.Context) (err error) {
	load := fixed(r.credentials)
	if r.info, err = clusterInfo(load); err != nil {
		return err
	}
	r.reader = r.read(load)
	var cfg *kubeinit.ClusterRuntimeConfig
	start := time.Now()
	err = await.Until(ctx, "the cluster's configuration", r.timeouts.KubernetesAPICall.Duration, func(ctx context.Context) (err error) {
		if err = inOrder(ctx, r.preferDiscoveryEndpoint, r.tradeBoundToken); err == nil {
			cfg, err = uploadconfig.Fetch(ctx, r.reader)
		}
		switch {
		case apierrors.IsUnauthorized(err) && time.Since(start) > authenticatorLag && r.identified:
			return await.Stop(errors.New("the cluster no longer accepts this node's certificate; run reset, then join again"))
		case apierrors.IsUnauthorized(err) && time.Since(start) > authenticatorLag:
			return await.Stop(errors.New("the cluster does not accept the token for the kubelet's certificate: it is unknown, expired, or lacks the authentication usage"))
		case apierrors.IsForbidden(err):
			return fmt.Errorf("%w; init has not granted that yet, or the token lacks the group of joining nodes", err)
		case apierrors.IsUnauthorized(err), errors.Is(err, uploadconfig.ErrNotStored):
			return err
		}
		return await.Stop(err)
	})
	if err != nil {
		return err
	}
	cfg.Node = r.settings.NodeRegistration
	if r.settings.ControlPlane != nil {
		cfg.LocalAPIEndpoint = r.settings.ControlPlane.LocalAPIEndpoint
	}
	if r.advertiseNodeIP {
		cfg.AdvertiseNodeIP()
	}
	if err := config.Complete(ctx, r.host, cfg); err != nil {
		return err
	}
	r.cfg, r.watch = cfg, health.NewWatch(r.host, cfg)
	return nil
}

func (r *joinRun) isRegistered(ctx context.Context) (bool, error) {
	found, err := r.reader.Get(ctx, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: r.cfg.Node.Name}})
	if apierrors.IsForbidden(err) {
		return false, fmt.Errorf("this host has joined under another name than %s; give the same name as before, or run reset to rename it", r.cfg.Node.Name)
	}
	return found, err
}

// hasSharedFiles reports whether an earlier attempt has fetched the CA material, which may since have expired.
func (r *joinRun) hasSharedFiles() bool {
	return r.whole() && r.state.Stage != nodestate.Fresh && preflight.MissingSharedFiles(r.host, r.cfg) == nil
}

func (r *joinRun) checkNode(ctx context.Context) error {
	checks := []preflight.Check{preflight.ExistingNode(r.foreignCA(r.settings.CACertPath))}
	if !r.identified {
		checks = append(checks, preflight.NodeName(r.host, r.reader, r.cfg.Node.Name))
	}
	made := append(r.madeFiles(), r.settings.CACertPath)
	if !r.cfg.IsControlPlane() {
		return r.preflightMaking(ctx, made, nil, append(checks, preflight.NodeAddress(r.host, r.cfg, r.info.Server))...)
	}
	checks = append(checks, preflight.StableEndpoint(r.cfg), preflight.Check{Name: "SharedCertificates", Run: func(ctx context.Context) error {
		if r.settings.ControlPlane.CertificateKey == "" || r.hasSharedFiles() {
			return preflight.MissingSharedFiles(r.host, r.cfg)
		}
		key, err := certificateKey(r.settings.ControlPlane.CertificateKey)
		if err == nil {
			_, err = master.FetchCerts(ctx, r.reader, r.cfg, key)
		}
		return err
	}})
	return r.preflightMaking(ctx, made, r.cfg.StaticPodImages(), checks...)
}

func (r *joinRun) foreignCA(path string) error {
	if present, _ := r.host.Read(path); present != nil && !pki.SharesCert(present, r.info.CA) {
		return fmt.Errorf("%s is the CA of another cluster; run reset first", path)
	}
	return nil
}

func (r *joinRun) downloadCertificates(ctx context.Context) error {
	if r.settings.ControlPlane.CertificateKey == "" || r.hasSharedFiles() {
		return nil
	}
	key, err := certificateKey(r.settings.ControlPlane.CertificateKey)
	if err != nil {
		return err
	}
	return master.DownloadCerts(ctx, r.host, r.reader, r.cfg, key)
}

func (r *joinRun) checkSharedFiles(ctx context.Context) error {
	if err := errors.Join(preflight.MissingSharedFiles(r.host, r.cfg), r.foreignCA(r.cfg.CertPath("ca.crt"))); err != nil {
		return err
	}
	return certs.EnsureServiceAccountKey(ctx, r.host, r.cfg)
}

func (r *joinRun) bootstrapKubelet(ctx context.Context) error {
	if !r.identified && !hasDiscovery(r.settings.Discovery) {
		return errors.New("the kubelet needs a token for its certificate, so give the endpoint and token, a discovery file, or --config")
	}
	if err := kubelet.PrepareBootstrap(ctx, r.host, r.cfg, r.credentials, r.settings.CACertPath); err != nil {
		return err
	}
	// A kubelet reads its bootstrap kubeconfig only as it starts.
	restart := !r.identified || r.whole() && r.state.Stage != nodestate.Established
	if err := kubelet.Start(ctx, r.host, r.cfg, kubelet.Options{Patches: r.patches, Restart: restart}); err != nil || r.cfg.IsControlPlane() {
		return err
	}
	return r.awaitBootstrap(ctx)
}

// finishBootstrap is awaitBootstrap for a control plane. Its kubelet has been asking this node's
// API server since before that was up, and would stay in its back-offs for up to 20 s more.
func (r *joinRun) finishBootstrap(ctx context.Context) error {
	startedEarly := r.selection.Includes("kubelet-start") && r.selection.Includes("wait-control-plane")
	if startedEarly && !r.identified && r.cfg.GateEnabled(release.ControlPlaneKubeletLocalMode) {
		if err := kubelet.Start(ctx, r.host, r.cfg, kubelet.Options{Patches: r.patches, Restart: true}); err != nil {
			return err
		}
	}
	return r.awaitBootstrap(ctx)
}

// awaitBootstrap returns once the Node exists, and takes the token off the host.
func (r *joinRun) awaitBootstrap(ctx context.Context) error {
	timeout := r.timeouts.TLSBootstrap.Duration
	if err := r.watch.Kubelet(ctx, r.timeouts.KubeletHealthCheck.Duration); err != nil {
		return err
	}
	if err := r.watch.Certificate(ctx, timeout); err != nil {
		return err
	}
	if err := r.watch.Node(ctx, r.reader, timeout); err != nil {
		return err
	}
	if marknode.KeepsCRISocket(r.cfg) {
		if err := marknode.CRISocket(ctx, r.connect(r.kubeconfigAt(kubeinit.KubeletKubeconfig)), r.cfg); err != nil {
			return err
		}
	}
	if err := r.spendBoundToken(ctx); err != nil {
		return err
	}
	return r.host.Remove(ctx, kubeinit.BootstrapKubeconfig)
}

// becomeControlPlane also grants what this node's API server needs to reach kubelets, which an older kubeadm has not.
func (r *joinRun) becomeControlPlane(ctx context.Context) error {
	if !r.cfg.Release().KubeletClientIsAdmin() {
		if err := node.AllowKubeletAccess(ctx, r.admin); err != nil {
			return err
		}
	}
	return r.markControlPlane(ctx)
}

// In a whole run the feature gate picks which of kubeadm's two etcd phases acts, so that skipping either means what it does there.
func (r *joinRun) joinEtcdEarly(ctx context.Context) error {
	return r.joinEtcd(ctx, r.cfg.GateEnabled(release.ControlPlaneKubeletLocalMode))
}

func (r *joinRun) joinEtcdLate(ctx context.Context) error {
	return r.joinEtcd(ctx, !r.cfg.GateEnabled(release.ControlPlaneKubeletLocalMode))
}

func (r *joinRun) joinEtcd(ctx context.Context, itsTurn bool) error {
	if r.whole() && !itsTurn {
		return nil
	}
	return r.etcdJoiner().Join(ctx)
}

func (r *joinRun) etcdJoiner() etcd.Joiner {
	return etcd.Joiner{
		Host: r.host, Config: r.cfg, Cluster: r.admin, Dial: r.dialEtcd, Watch: r.watch, Options: r.etcdOptions(),
		Patience: r.timeouts.EtcdAPICall.Duration, Resuming: r.whole() && r.state.Stage != nodestate.Established,
	}
}
