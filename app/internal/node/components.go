package node

import (
	"context"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/cis"
	"github.com/kubeinit/kubeinit/app/internal/staticpod"
	"github.com/kubeinit/kubeinit/app/phases/addons"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/controlplane"
	"github.com/kubeinit/kubeinit/app/phases/etcd"
	"github.com/kubeinit/kubeinit/app/phases/health"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/phases/nodeconfig"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/phases/workflow"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// Replacer returns the staticpod.Replacer through which every change to this node's running components must go.
func (n *Node) Replacer() staticpod.Replacer {
	return staticpod.Replacer{Host: n.Host, Config: n.Config, Cluster: n.Admin, Dial: n.DialEtcd, Timeout: n.Timeouts.UpgradeManifests.Duration}
}

// Runs reports whether this node has a component's static pod, or should have it.
// A lost etcd manifest is not recreated, because only the manifest says which cluster the member belongs to.
func (n *Node) Runs(component string) bool {
	if component == kubeinit.Etcd {
		return n.Config.Cluster.Etcd.Local != nil && n.Host.Exists(kubeinit.ManifestPath(component))
	}
	made := workflow.Selection{Skip: n.Record.Inputs.SkipPhases}.Includes("control-plane/" + strings.TrimPrefix(component, "kube-"))
	return n.IsControlPlane() && (made || n.Host.Exists(kubeinit.ManifestPath(component)))
}

// ManifestChange returns a Change that writes a component's manifest from Config.
func (n *Node) ManifestChange(component string, keepEtcdTag bool) staticpod.Change {
	return func(ctx context.Context, h *host.Host) error {
		switch {
		case !n.Runs(component):
			return nil
		case component == kubeinit.Etcd:
			return etcd.EnsureLocal(ctx, h, n.Config, etcd.Options{Patches: n.Patches, Startup: n.Startup, KeepTag: keepEtcdTag})
		}
		return controlplane.Ensure(ctx, h, n.Config, component, controlplane.Options{Patches: n.Patches, Startup: n.Startup})
	}
}

// ConfigureKubelet writes the kubelet's files as Config has them.
func (n *Node) ConfigureKubelet(ctx context.Context, h *host.Host) error {
	return kubelet.Configure(ctx, h, n.Config, n.Patches)
}

// AwaitHealthy waits for a healthy control plane. Call it after restarts: with one API server, the other components lose their Leases and restart too.
func (n *Node) AwaitHealthy(ctx context.Context) error {
	return health.NewWatch(n.Host, n.Config).ControlPlane(ctx, n.Timeouts.ControlPlaneComponentHealthCheck.Duration)
}

// UpdateKubeProxy updates the kube-proxy addon from Config. It does not reinstall an addon that has been removed.
func (n *Node) UpdateKubeProxy(ctx context.Context) error {
	if image, err := addons.Image(ctx, n.Admin, addons.KubeProxy); image == "" || n.Config.KubeProxy == nil || n.Config.Cluster.Proxy.Disabled {
		return err
	}
	return addons.UpdateKubeProxy(ctx, n.Admin, n.Config, n.Host.Machine.Environ(), n.Patches)
}

// UpdateCoreDNS updates the CoreDNS addon from Config. It does not reinstall an addon that has been removed.
func (n *Node) UpdateCoreDNS(ctx context.Context) error {
	if image, err := addons.Image(ctx, n.Admin, addons.CoreDNS); image == "" || n.Config.Cluster.DNS.Disabled {
		return err
	}
	return addons.EnsureCoreDNS(ctx, n.Admin, n.Config, n.Patches, func(context.Context) error { return nil })
}

// ManifestChecks returns the preflight checks for the static pods and kubelet settings that Config would produce.
func (n *Node) ManifestChecks(ctx context.Context, withEtcd bool) ([]preflight.Check, error) {
	pods, err := nodeconfig.StaticPods(n.Host, n.Config, n.Patches, n.Startup)
	if err != nil {
		return nil, err
	}
	settings, err := kubelet.Configuration(ctx, n.Host, n.Config, n.Patches)
	if err != nil {
		return nil, err
	}
	checks := append(preflight.Kubelet(n.Host, n.Config, settings, IssuedFiles(n.Config)), preflight.StrayManifests(n.Host, n.Config))
	if len(pods) == 0 {
		return checks, nil
	}
	running := slices.DeleteFunc(slices.Clone(pods), func(pod *corev1.Pod) bool { return !n.Runs(pod.Name) })
	checks = append(checks, preflight.Mounts(pods), preflight.HostFiles(n.Host, running, IssuedFiles(n.Config)))
	checks = append(checks, preflight.Webhooks(n.Host, n.Config, pods[0]), preflight.Encryption(n.Host, pods[0]))
	if withEtcd && n.Runs(kubeinit.Etcd) {
		checks = append(checks, preflight.EtcdPlace(n.Host, pods[len(pods)-1]))
	}
	return checks, nil
}

// IssuedFiles lists the files that any command can recreate from the CAs or the profile.
func IssuedFiles(cfg *kubeinit.ClusterRuntimeConfig) []string {
	files := append(cis.Paths(cfg), controlplane.SignerPath(cfg))
	for _, cert := range certs.Table() {
		if cert.Issuer != "" {
			files = append(files, cfg.CertPath(cert.File+".crt"), cfg.CertPath(cert.File+".key"))
		}
	}
	return files
}
