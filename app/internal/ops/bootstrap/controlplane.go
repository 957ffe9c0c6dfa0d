package bootstrap

import (
	"context"

	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/internal/readyz"
	"github.com/kubeinit/kubeinit/app/phases/agent"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/health"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// ControlPlane is the setup of a cluster's first control plane, by init or by restore.
type ControlPlane struct {
	Setup
	KubeconfigPath, KubeconfigDir string
}

// Base lets the shared phases act on any run that embeds a ControlPlane.
func (r *ControlPlane) Base() *ControlPlane { return r }

// In returns a copy of the run that acts on an environment.
func (r ControlPlane) In(env node.Environment) *ControlPlane {
	r.Environment = env
	r.Watch = health.NewWatch(env.Host, r.Config)
	r.Admin, r.superAdmin = env.Connect(r.direct(r.KubeconfigPath)), env.Connect(r.direct(kubeinit.SuperAdminKubeconfig))
	return &r
}

// direct returns a kubeconfig loader that, when all phases run, uses this node's own API server, so the run need not wait for a load balancer.
func (r *ControlPlane) direct(path string) kube.Loader {
	return func() (*clientcmdapi.Config, error) {
		if r.whole() && r.Host.Exists(kubeinit.ManifestPath(kubeinit.APIServer)) && r.Host.Machine.HasAddress(r.Config.AdvertiseAddress()) {
			return r.Kubeconfig(node.Access{Path: path, Server: r.Config.LocalEndpoint()})()
		}
		return r.Kubeconfig(node.Access{Path: path})()
	}
}

func (r *ControlPlane) awaitEndpoint(ctx context.Context) error {
	return r.Watch.Endpoint(ctx, r.Timeouts.ControlPlaneComponentHealthCheck.Duration)
}

func (r *ControlPlane) ensureAdminAccess(ctx context.Context) error {
	// Another kubeconfig may be for another cluster, and has its own access.
	if r.KubeconfigPath != kubeinit.AdminKubeconfig {
		return nil
	}
	return kubeconfig.EnsureAdminAccess(ctx, r.Host, r.Admin, r.superAdmin, r.Timeouts.KubernetesAPICall.Duration)
}

func (r *ControlPlane) installAgent(ctx context.Context) error {
	if !r.Config.UsesAgent() {
		return nil
	}
	ca, err := certs.LoadCA(r.Host, r.Config, "ca")
	if err != nil {
		return err
	}
	if r.foundsVirtualIP(ctx) {
		if err := agent.Found(ctx, r.Host); err != nil {
			return err
		}
	}
	return r.EnsureAgent(ctx, r.Config, ca.PEM, r.Config.LocalEndpoint())
}

// foundsVirtualIP reports whether this run starts a new cluster with a virtual IP, so that no other control plane can be holding the address.
func (r *ControlPlane) foundsVirtualIP(ctx context.Context) bool {
	if installed, _ := agent.ReadConfig(r.Host); r.command != nodestate.Init || r.Config.Settings.VirtualIP == "" || installed.VirtualIP != "" {
		return false
	}
	if r.whole() {
		return r.State.Stage != nodestate.Established
	}
	return !r.State.Joined && readyz.Probe(ctx, r.Host, r.Config.LocalEndpoint()).Unreachable() && readyz.Probe(ctx, r.Host, r.Config.Endpoint()).Unreachable()
}

func (r *ControlPlane) finalizeKubelet(ctx context.Context) error {
	if r.inspecting || !kubelet.Rotates(r.Host, r.Config) {
		return nil
	}
	if unit, _ := r.Host.Services.Status(ctx, kubelet.Unit); !r.Host.Exists(r.Config.KubeletClientCertPath()) && !unit.Running {
		event.Note(ctx, "the kubelet has not run yet, so kubelet.conf keeps its embedded certificate")
		return nil
	}
	if err := r.Watch.Certificate(ctx, r.Timeouts.KubeletHealthCheck.Duration); err != nil {
		return err
	}
	return kubelet.EnableRotation(ctx, r.Host, r.Config)
}
