package bootstrap

import (
	"context"
	"errors"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/configfile"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	"github.com/kubeinit/kubeinit/app/phases/discovery"
	"github.com/kubeinit/kubeinit/app/phases/health"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/phases/uploadconfig"
	"github.com/kubeinit/kubeinit/app/util/await"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// authenticatorLag is how long an API server may take to learn of a token that was just made.
const authenticatorLag = 3 * time.Second

// discover finds the cluster and builds the runtime configuration. Every later phase needs it, even in a dry run.
func (r *joinRun) discover(ctx context.Context) error {
	if r.Config != nil {
		return nil
	}
	err := r.findCredentials(ctx)
	if err == nil {
		err = r.fetchConfig(ctx)
	}
	if errors.Is(err, event.ErrUnknown) {
		return failure.Because(output.ReasonClusterUnreachable, errors.New(err.Error()))
	}
	return err
}

// findCredentials chooses the credentials for reading the cluster.
// It prefers the node's own, so that a join can be repeated after its token has expired.
func (r *joinRun) findCredentials(ctx context.Context) error {
	settings, timeout := r.settings.Discovery, r.Timeouts.Discovery.Duration
	own, err := kubelet.Credentials(r.Host)
	r.identified = err == nil && r.State.Stage != nodestate.Fresh
	if r.identified && configfile.HasDiscovery(settings) && kubelet.HasExpired(r.Host) {
		event.Note(ctx, "the kubelet's certificate has expired, so it asks for a new one")
		r.identified, r.State.Stage = false, nodestate.Unfinished
	}
	// A control plane's kubelet may talk to an API server that is not up yet.
	if admin, err := r.Kubeconfig(node.Access{Path: kubeinit.AdminKubeconfig, Balanced: true})(); err == nil && r.settings.ControlPlane != nil && (r.identified || !configfile.HasDiscovery(settings)) {
		own = admin
	}
	switch {
	case !configfile.HasDiscovery(settings) && own == nil:
		return errors.New("this node has no credentials yet, so give the endpoint and token, a discovery file, or --config")
	case !configfile.HasDiscovery(settings):
		r.credentials = own
		return nil
	case r.identified:
		cluster, _ := kube.Current(own)
		err := discovery.CheckSameCluster(ctx, r.Host, settings, cluster.CertificateAuthorityData, timeout)
		if err == nil {
			r.credentials = own
			return nil
		}
		if !errors.Is(err, discovery.ErrOtherCluster) {
			return err
		}
		if err := preflight.Run(ctx, r.Ignored, preflight.ExistingNode(fmt.Errorf("%w; run `kubeinit reset` first", err))); err != nil {
			return err
		}
		r.identified, r.State.Stage = false, nodestate.Unfinished
	}
	r.credentials, err = discovery.Discover(ctx, r.Host, settings, timeout)
	return err
}

func (r *joinRun) fetchConfig(ctx context.Context) (err error) {
	load := node.Loaded(r.credentials)
	if r.info, err = node.ClusterInfo(load); err != nil {
		return err
	}
	r.reader = r.read(load)
	var cfg *kubeinit.ClusterRuntimeConfig
	start := time.Now()
	err = await.Until(ctx, "the cluster's configuration", r.Timeouts.KubernetesAPICall.Duration, func(ctx context.Context) (err error) {
		if err = plan.InOrder(ctx, r.preferDiscoveryEndpoint, r.tradeBoundToken); err == nil {
			cfg, err = uploadconfig.Fetch(ctx, r.reader)
		}
		switch {
		case apierrors.IsUnauthorized(err) && time.Since(start) > authenticatorLag && r.identified:
			return await.Stop(failure.New(output.ReasonPermissionDenied, "the cluster no longer accepts this node's certificate", "run `kubeinit reset`, then join again"))
		case apierrors.IsUnauthorized(err) && time.Since(start) > authenticatorLag:
			return await.Stop(failure.Because(output.ReasonPermissionDenied,
				errors.New("the cluster does not accept the token for the kubelet's certificate: it is unknown, expired, or lacks the authentication usage")))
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
	if err := config.Complete(ctx, r.Host, cfg); err != nil {
		return err
	}
	r.Config, r.Watch = cfg, health.NewWatch(r.Host, cfg)
	return nil
}

// preferDiscoveryEndpoint switches to the endpoint given for discovery, if the cluster uses local load balancers and so any control plane will do.
// Discovery has verified that endpoint, while the one in cluster-info may be gone.
func (r *joinRun) preferDiscoveryEndpoint(ctx context.Context) error {
	byToken := r.settings.Discovery.BootstrapToken
	if byToken == nil || r.identified || r.info.Server == "https://"+byToken.APIServerEndpoint {
		return nil
	}
	credentials := r.credentials.DeepCopy()
	cluster, _ := kube.Current(credentials)
	cluster.Server = "https://" + byToken.APIServerEndpoint
	reader := r.read(node.Loaded(credentials))
	options, err := uploadconfig.FetchAgent(ctx, reader)
	if options.LocalLoadBalancer {
		r.credentials, r.reader, r.info.Server = credentials, reader, cluster.Server
	}
	return err
}
