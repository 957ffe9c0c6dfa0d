package config

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"sigs.k8s.io/yaml"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/cis"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/release"
)

// DefaultCRISocket is containerd's socket, which is assumed if no runtime is found.
const DefaultCRISocket = "unix:///var/run/containerd/containerd.sock"

const crioSocket = "unix:///var/run/crio/crio.sock"

// Runtime validates the file as init's configuration, and fills in the rest from the host. Warnings are reported
// as events. The CRI socket stays as it was written: see CRISocket.
func (f *File) Runtime(ctx context.Context, h *host.Host) (*kubeinit.ClusterRuntimeConfig, error) {
	cfg, err := f.ClusterRuntime(ctx, h)
	if err != nil {
		return nil, err
	}
	if cfg.LocalAPIEndpoint = f.Init.LocalAPIEndpoint; f.AdvertiseNodeIP {
		cfg.AdvertiseNodeIP()
	}
	if err := Complete(ctx, h, cfg); err != nil {
		return nil, err
	}
	return cfg, nil
}

// ClusterRuntime is like Runtime, for commands that need neither the node's name nor its address. It reads only the version from the host.
func (f *File) ClusterRuntime(ctx context.Context, h *host.Host) (*kubeinit.ClusterRuntimeConfig, error) {
	versionErr := f.resolveVersion(ctx, h)
	warnings, err := f.Check(false, v1beta4.KindInit, v1beta4.KindCluster, v1beta4.KindKubelet, v1beta4.KindKubeProxy, configv1.KindSettings)
	for _, warning := range warnings {
		event.Warn(ctx, "%s", warning)
	}
	if err := errors.Join(err, versionErr); err != nil {
		return nil, err
	}
	Normalise(&f.Cluster)
	cfg := &kubeinit.ClusterRuntimeConfig{Cluster: f.Cluster, Kubelet: f.Kubelet, KubeProxy: f.KubeProxy, Node: f.Init.NodeRegistration}
	if cfg.SetSettings(f.Settings, kubeinit.Rollout{}); cis.IsOn(cfg) {
		cis.Lay(cfg)
	}
	// StartWithSettings needs the bind port to derive the endpoint from a virtual IP.
	cfg.LocalAPIEndpoint = f.Init.LocalAPIEndpoint
	cfg.StartWithSettings()
	cfg.LocalAPIEndpoint = v1beta4.APIEndpoint{}
	return cfg, nil
}

// resolveVersion sets the Kubernetes version, and uses the network only if the user gave a label such as stable. The default is the version of
// the node's control plane, even if its kubelet has been upgraded, and otherwise that of the kubelet.
func (f *File) resolveVersion(ctx context.Context, h *host.Host) error {
	version := &f.Cluster.KubernetesVersion
	if *version = strings.TrimPrefix(*version, "release/"); release.IsLabel(*version) {
		server := release.LabelServer
		if prepare := f.Settings.Prepare; prepare != nil && prepare.KubernetesMirror != "" {
			server = strings.TrimSuffix(prepare.KubernetesMirror, "/") + "/release"
		}
		k, err := release.ResolveLabel(ctx, server, *version)
		if err != nil {
			return fmt.Errorf("look up the Kubernetes version %s: %w; without a network, give a full version or none", *version, err)
		}
		*version = k.String()
	}
	if *version == "" {
		*version = manifestVersion(h)
	}
	if *version == "" {
		*version = InstalledVersion(ctx, h)
	}
	return nil
}

// InstalledVersion returns the version of the host's kubelet, or release.Default if it has none.
func InstalledVersion(ctx context.Context, h *host.Host) string {
	installed, err := h.Machine.KubeletVersion(ctx)
	if err != nil {
		return release.Default
	}
	return WithoutDistribution(installed)
}

// WithoutDistribution drops a distribution's suffix, as in v1.34.3-eks-1, which names no image in the default registry.
func WithoutDistribution(version string) string {
	return distributionSuffix.ReplaceAllString(version, "$1")
}

var distributionSuffix = regexp.MustCompile(`^(v\d+\.\d+\.\d+(?:-(?:alpha|beta|rc)\.\d+)?).*`)

func manifestVersion(h *host.Host) string {
	var pod corev1.Pod
	data, _ := h.Read(kubeinit.ManifestPath(kubeinit.APIServer))
	if yaml.Unmarshal(data, &pod) != nil || len(pod.Spec.Containers) == 0 {
		return ""
	}
	k, _ := release.OfImage(pod.Spec.Containers[0].Image)
	return k.String()
}

// Complete fills in the node's name, a control plane's address and the component defaults, and puts names
// and versions in canonical form. cfg must have passed validation.
func Complete(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) (err error) {
	if cfg.Node.Name, err = NodeName(h, cfg.Node); err != nil {
		return err
	}
	Normalise(&cfg.Cluster)
	if cfg.IsControlPlane() {
		completeAddress(ctx, h, cfg)
	}
	cfg.SetComponentDefaults()
	return nil
}

// Normalise puts a valid ClusterConfiguration in the canonical form in which it is stored.
func Normalise(cluster *v1beta4.ClusterConfiguration) {
	if k, err := release.Parse(cluster.KubernetesVersion); err == nil {
		cluster.KubernetesVersion = k.String()
		for name, enabled := range cluster.FeatureGates {
			if gate, _ := k.Gate(name); gate.Absent || gate.Locked && enabled != gate.Default {
				delete(cluster.FeatureGates, name)
			}
		}
	}
	for i, name := range cluster.APIServer.CertSANs {
		cluster.APIServer.CertSANs[i] = strings.ToLower(name)
	}
	cluster.ControlPlaneEndpoint = strings.ToLower(cluster.ControlPlaneEndpoint)
	cluster.Networking.ServiceSubnet = strings.ReplaceAll(cluster.Networking.ServiceSubnet, " ", "")
	cluster.Networking.PodSubnet = strings.ReplaceAll(cluster.Networking.PodSubnet, " ", "")
}

// NodeName returns the name under which the kubelet will register.
func NodeName(h *host.Host, node v1beta4.NodeRegistrationOptions) (name string, err error) {
	name, overridden := kubeinit.ArgValue(node.KubeletExtraArgs, "hostname-override")
	if !overridden || name == "" {
		name = node.Name
	}
	if name == "" {
		if name, err = h.Machine.Hostname(); err != nil {
			return "", fmt.Errorf("read the host name: %w", err)
		}
	}
	name = strings.ToLower(strings.TrimSpace(name))
	if len(validation.IsDNS1123Subdomain(name)) > 0 {
		return "", fmt.Errorf("%q cannot name a Node (letters, digits, - and . only); give another with --node-name or nodeRegistration.name", name)
	}
	return name, nil
}

// completeAddress detects the advertise address if none is given. On a host with no default route it leaves the unspecified
// address, so that phases which need no address can still run. Preflight refuses that address.
func completeAddress(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) {
	address := cfg.AdvertiseAddress().Unmap()
	if !address.IsValid() {
		// The API server needs an address of the same family as its Service.
		address = netip.IPv4Unspecified()
		if cfg.APIServiceAddress().Is6() {
			address = netip.IPv6Unspecified()
		}
	}
	if address.IsUnspecified() || address.IsLoopback() {
		found, err := h.Machine.DefaultAddress(address)
		if err != nil {
			event.Warn(ctx, "this host's address cannot be detected (%v); give it with --apiserver-advertise-address", err)
		} else {
			address = found
		}
	}
	cfg.LocalAPIEndpoint.AdvertiseAddress = address.String()
}

var runtimeEndpoint = regexp.MustCompile(`(?:containerRuntimeEndpoint: "?|--container-runtime-endpoint=)([^\s"]+)`)

// CRISocket returns the given socket as a URL. The default is the socket that this node's kubelet
// already uses, or else the socket of the only runtime on the host.
func CRISocket(ctx context.Context, h *host.Host, given string) (string, error) {
	for _, path := range []string{kubeinit.KubeletInstanceFile, kubeinit.KubeletFlagsFile} {
		data, _ := h.Read(path)
		if match := runtimeEndpoint.FindSubmatch(data); given == "" && match != nil {
			given = string(match[1])
		}
	}
	if given != "" {
		return "unix://" + strings.TrimPrefix(given, "unix://"), nil
	}
	found := slices.DeleteFunc([]string{DefaultCRISocket, crioSocket, "unix:///var/run/cri-dockerd.sock"},
		func(socket string) bool { return !h.Exists(strings.TrimPrefix(socket, "unix://")) })
	// A CRI-O that has only just been started has no socket yet.
	if len(found) == 0 {
		if unit, _ := h.Services.Status(ctx, "crio"); unit.Running {
			return crioSocket, nil
		}
	}
	if len(found) > 1 {
		// Docker brings a containerd that does not serve the CRI.
		serving := slices.DeleteFunc(slices.Clone(found), func(socket string) bool {
			_, err := h.Runtime(socket).Info(ctx)
			return err != nil
		})
		if len(serving) != 1 {
			return "", fmt.Errorf("this host has several container runtimes (%s); choose one with --cri-socket", strings.Join(found, ", "))
		}
		found = serving
	}
	return append(found, DefaultCRISocket)[0], nil
}
