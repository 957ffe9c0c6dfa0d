// Package nodeconfig reads back the configuration of a running node, whichever tool made it.
package nodeconfig

import (
	"cmp"
	"context"
	"net/netip"
	"path"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/phases/addons"
	"github.com/kubeinit/kubeinit/app/phases/controlplane"
	"github.com/kubeinit/kubeinit/app/phases/etcd"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/phases/uploadconfig"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/patches"
)

// FromHost starts from the defaults, and reads what it can from the kubelet's files and the manifests:
// all of the node's own settings, and of the cluster's settings the version and the locations.
func FromHost(ctx context.Context, h *host.Host) (*kubeinit.ClusterRuntimeConfig, error) {
	cfg, err := (&config.File{}).Runtime(event.Silent(ctx), h)
	if err != nil {
		return nil, err
	}
	if cfg.Node.KubeletExtraArgs, err = kubelet.Args(h); err != nil {
		return nil, err
	}
	if cert := kubelet.Certificate(h); cert != nil {
		if name, isNode := strings.CutPrefix(cert.Subject.CommonName, "system:node:"); isNode {
			cfg.Node.Name = name
		}
	}
	if cfg.Node.Name, err = config.NodeName(h, cfg.Node); err != nil {
		return nil, err
	}
	settings, _ := h.Read(kubeinit.KubeletConfigFile)
	if document, err := kubeinit.ParseDocument(settings); err == nil && settings != nil {
		cfg.Kubelet = document
	}
	if !h.Exists(kubeinit.ManifestPath(kubeinit.APIServer)) && !h.Exists(kubeinit.ManifestPath(kubeinit.Etcd)) {
		cfg.LocalAPIEndpoint = v1beta4.APIEndpoint{}
		return cfg, nil
	}
	readControlPlane(h, cfg)
	return cfg, nil
}

func readControlPlane(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) {
	apiServer, _ := podmanifest.Read(h, kubeinit.APIServer)
	if apiServer == nil || len(apiServer.Spec.Containers) == 0 {
		readWithoutAPIServer(h, cfg)
		return
	}
	flag := func(name string) string { return podmanifest.Flag(apiServer, name) }
	local := &cfg.LocalAPIEndpoint
	local.AdvertiseAddress, local.BindPort = cmp.Or(flag("advertise-address"), local.AdvertiseAddress), podmanifest.Port(podmanifest.Args(apiServer), "secure-port", local.BindPort)
	// Unlike the flags, this is not changed by extraArgs.
	if endpoint, err := netip.ParseAddrPort(apiServer.Annotations[controlplane.EndpointAnnotation]); err == nil {
		local.AdvertiseAddress, local.BindPort = endpoint.Addr().String(), int32(endpoint.Port())
	}
	cfg.Cluster.Networking.ServiceSubnet = cmp.Or(flag("service-cluster-ip-range"), cfg.Cluster.Networking.ServiceSubnet)
	if key := flag("service-account-signing-key-file"); key != "" {
		cfg.Cluster.CertificatesDir = path.Dir(key)
	}
	if !h.Exists(kubeinit.ManifestPath(kubeinit.Etcd)) && !h.Exists(cfg.CertPath("etcd/server.crt")) {
		cfg.Cluster.Etcd = v1beta4.Etcd{External: &v1beta4.ExternalEtcd{
			Endpoints: strings.Split(flag("etcd-servers"), ","), CAFile: flag("etcd-cafile"), CertFile: flag("etcd-certfile"), KeyFile: flag("etcd-keyfile"),
		}}
	}
}

// readWithoutAPIServer goes by the controller manager's files when the API server's manifest is missing or damaged.
// That is no error, because doctor, a rollback and a restore must work on such a node.
func readWithoutAPIServer(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) {
	// A kubeconfig that points to another host names the cluster's endpoint, not this node's.
	endpoint, err := netip.ParseAddrPort(kubeconfig.Endpoint(h, kubeinit.ControllerManagerKubeconfig))
	if err == nil && !endpoint.Addr().IsLoopback() && h.Machine.OwnsAddress(endpoint.Addr()) {
		cfg.LocalAPIEndpoint = v1beta4.APIEndpoint{AdvertiseAddress: endpoint.Addr().String(), BindPort: int32(endpoint.Port())}
	}
	manager, _ := podmanifest.Read(h, kubeinit.ControllerManager)
	cfg.Cluster.Networking.ServiceSubnet = cmp.Or(podmanifest.Flag(manager, "service-cluster-ip-range"), cfg.Cluster.Networking.ServiceSubnet)
	if key := podmanifest.Flag(manager, "service-account-private-key-file"); key != "" {
		cfg.Cluster.CertificatesDir = path.Dir(key)
	}
}

// Stored returns the cluster's stored configuration with the node's own part of local. KubeProxy
// is nil on a worker, and where the cluster has none.
func Stored(ctx context.Context, cluster *kube.Cluster, local *kubeinit.ClusterRuntimeConfig) (*kubeinit.ClusterRuntimeConfig, error) {
	cfg, err := uploadconfig.Fetch(ctx, cluster)
	if err != nil {
		return nil, err
	}
	cfg.Node, cfg.LocalAPIEndpoint = local.Node, local.LocalAPIEndpoint
	cfg.SetComponentDefaults()
	if cfg.KubeProxy = nil; cfg.IsControlPlane() {
		cfg.KubeProxy, err = addons.FetchKubeProxy(ctx, cluster)
	}
	return cfg, err
}

// Startup returns how long this node's static pods are allowed to come up, or fallback.
func Startup(h *host.Host, fallback time.Duration) time.Duration {
	if pod, _ := podmanifest.Read(h, kubeinit.Scheduler); podmanifest.Image(pod) != "" && pod.Spec.Containers[0].StartupProbe != nil {
		return time.Duration(pod.Spec.Containers[0].StartupProbe.FailureThreshold) * 10 * time.Second
	}
	return fallback
}

// Environ returns the proxy settings that this node's components were given by the shell that made them.
func Environ(h *host.Host, stored *kubeinit.ClusterRuntimeConfig) (environ []string) {
	pod, _ := podmanifest.Read(h, kubeinit.Scheduler)
	if podmanifest.Image(pod) == "" {
		return nil
	}
	for _, env := range pod.Spec.Containers[0].Env {
		configured := slices.ContainsFunc(stored.Cluster.Scheduler.ExtraEnvs, func(e corev1.EnvVar) bool { return e.Name == env.Name })
		if !configured && strings.HasSuffix(strings.ToLower(env.Name), "_proxy") {
			environ = append(environ, env.Name+"="+env.Value)
		}
	}
	return environ
}

// Unedited reports whether a file is a manifest that kubeinit wrote, and if so whether it is still as it was written.
func Unedited(h *host.Host, file string) (unedited, known bool) {
	for _, component := range kubeinit.StaticPods() {
		if pod, _ := podmanifest.Read(h, component); file == kubeinit.ManifestPath(component) && pod != nil {
			written := pod.Annotations[podmanifest.HashAnnotation]
			return written == podmanifest.Hash(pod), written != ""
		}
	}
	return false, false
}

// Manifest returns a static pod as text that differs only where the meaning does, or "".
func Manifest(h *host.Host, component string) (string, error) {
	pod, err := podmanifest.Read(h, component)
	if pod == nil {
		return "", err
	}
	return podmanifest.Meaning(pod), nil
}

// Image returns the image that a static pod's manifest names, or "".
func Image(h *host.Host, component string) string {
	pod, _ := podmanifest.Read(h, component)
	return podmanifest.Image(pod)
}

// StaticPods renders a node's manifests, the API server's first, which also shows that the patches apply.
func StaticPods(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, set patches.Set, startup time.Duration) ([]*corev1.Pod, error) {
	if !cfg.IsControlPlane() {
		return nil, nil
	}
	var pods []*corev1.Pod
	for _, component := range []string{kubeinit.APIServer, kubeinit.ControllerManager, kubeinit.Scheduler} {
		pod, err := controlplane.Pod(h, cfg, component, controlplane.Options{Patches: set, Startup: startup})
		if err != nil {
			return nil, err
		}
		pods = append(pods, pod)
	}
	if cfg.Cluster.Etcd.Local == nil {
		return pods, nil
	}
	pod, err := etcd.Pod(cfg, etcd.Options{Patches: set, Startup: startup})
	return append(pods, pod), err
}
