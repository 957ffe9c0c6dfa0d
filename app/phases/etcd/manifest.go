// Package etcd runs a control plane's etcd member: its static pod, and how it joins and leaves.
package etcd

import (
	"cmp"
	"context"
	"net/netip"
	"net/url"
	"path"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/patches"
)

// clientURLsAnnotation is how joining control planes find etcd.
const clientURLsAnnotation = "kubeadm.kubernetes.io/etcd.advertise-client-urls"

// Options is what a run adds to the configuration.
type Options struct {
	Patches patches.Set
	// Startup is how long etcd is allowed to come up.
	Startup time.Duration
	// KeepTag makes the present manifest's image tag the default. kubeadm takes that tag from its
	// own version, and not from the cluster's.
	KeepTag bool
}

// EnsureLocal writes the manifest of this node's member, unless etcd is external. A member that
// joined a cluster keeps the flags with which it did.
func EnsureLocal(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, options Options) error {
	if cfg.Cluster.Etcd.Local == nil {
		return nil
	}
	var peers string
	existing, _ := podmanifest.Read(h, kubeinit.Etcd)
	if podmanifest.Flag(existing, "initial-cluster-state") == "existing" {
		peers = podmanifest.Flag(existing, "initial-cluster")
	}
	if options.KeepTag && cfg.Cluster.Etcd.Local.ImageTag == "" && existing != nil && len(existing.Spec.Containers) > 0 {
		cfg = new(*cfg)
		cfg.Cluster.Etcd.Local = new(*cfg.Cluster.Etcd.Local)
		_, cfg.Cluster.Etcd.Local.ImageTag, _ = strings.Cut(path.Base(existing.Spec.Containers[0].Image), ":")
	}
	return write(ctx, h, cfg, options, peers)
}

func write(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, options Options, peers string) error {
	pod, err := pod(cfg, options, peers)
	if err != nil {
		return err
	}
	if err := h.EnsureDir(cfg.Cluster.Etcd.Local.DataDir, 0o700); err != nil {
		return err
	}
	if err := podmanifest.DropRoot(ctx, h, cfg, kubeinit.Etcd, pod); err != nil {
		return err
	}
	return podmanifest.Write(ctx, h, kubeinit.Etcd, pod)
}

// Pod returns the static pod of a new cluster's first member, patched.
func Pod(cfg *kubeinit.ClusterRuntimeConfig, options Options) (*corev1.Pod, error) {
	return pod(cfg, options, "")
}

// HasData reports whether an etcd member has ever run in a data directory.
func HasData(h *host.Host, dataDir string) bool {
	return dataDir != "" && h.Exists(path.Join(dataDir, "member"))
}

func endpointURL(scheme string, address netip.Addr, port uint16) string {
	return scheme + "://" + netip.AddrPortFrom(address, port).String()
}

// PeerURL returns the URL at which the other members reach this node's.
func PeerURL(cfg *kubeinit.ClusterRuntimeConfig) string {
	given, _ := kubeinit.ArgValue(cfg.Cluster.Etcd.Local.ExtraArgs, "initial-advertise-peer-urls")
	first, _, _ := strings.Cut(given, ",")
	return cmp.Or(first, endpointURL("https", cfg.AdvertiseAddress(), kubeinit.EtcdPeerPort))
}

// pod returns the static pod of a member. peers is in the form of --initial-cluster. Without peers, the member forms a new cluster.
func pod(cfg *kubeinit.ClusterRuntimeConfig, options Options, peers string) (*corev1.Pod, error) {
	local := cfg.Cluster.Etcd.Local
	clientURL := endpointURL("https", cfg.AdvertiseAddress(), kubeinit.EtcdClientPort)
	peerURL := endpointURL("https", cfg.AdvertiseAddress(), kubeinit.EtcdPeerPort)
	flags := map[string]string{
		"advertise-client-urls":       clientURL,
		"cert-file":                   cfg.CertPath("etcd/server.crt"),
		"client-cert-auth":            "true",
		"data-dir":                    local.DataDir,
		"initial-advertise-peer-urls": peerURL,
		"initial-cluster":             cmp.Or(peers, cfg.Node.Name+"="+peerURL),
		"key-file":                    cfg.CertPath("etcd/server.key"),
		"listen-client-urls":          endpointURL("https", cfg.Loopback(), kubeinit.EtcdClientPort) + "," + clientURL,
		"listen-metrics-urls":         endpointURL("http", cfg.Loopback(), kubeinit.EtcdMetricsPort),
		"listen-peer-urls":            peerURL,
		"name":                        cfg.Node.Name,
		"peer-cert-file":              cfg.CertPath("etcd/peer.crt"),
		"peer-client-cert-auth":       "true",
		"peer-key-file":               cfg.CertPath("etcd/peer.key"),
		"peer-trusted-ca-file":        cfg.CertPath("etcd/ca.crt"),
		"snapshot-count":              "10000",
		"trusted-ca-file":             cfg.CertPath("etcd/ca.crt"),
	}
	if peers != "" {
		flags["initial-cluster-state"] = "existing"
	}
	if cfg.Release().EtcdHasFeatureGates(cfg.EtcdTag()) {
		flags["feature-gates"], flags["watch-progress-notify-interval"] = "InitialCorruptCheck=true", "5s"
	} else {
		flags["experimental-initial-corrupt-check"], flags["experimental-watch-progress-notify-interval"] = "true", "5s"
	}
	spec := podmanifest.Spec{
		Name: kubeinit.Etcd, Image: cfg.EtcdImage(), CPU: "100m", Memory: "100Mi",
		Flags: kubeinit.Flags(flags, local.ExtraArgs),
		Env:   local.ExtraEnvs,
		Mounts: []v1beta4.HostPathMount{
			podmanifest.Mount("etcd-data", local.DataDir, corev1.HostPathDirectoryOrCreate, false),
			podmanifest.Mount("etcd-certs", cfg.CertPath("etcd"), corev1.HostPathDirectoryOrCreate, false),
		},
		Annotations: map[string]string{clientURLsAnnotation: clientURL},
		Health:      probes(cfg),
	}
	return patches.Apply(options.Patches, kubeinit.Etcd, spec.Pod(cfg.Release(), options.Startup), corev1.Pod{})
}

// probes returns probes for the first metrics URL, which needs no client certificate.
func probes(cfg *kubeinit.ClusterRuntimeConfig) podmanifest.Health {
	health := podmanifest.Health{
		Scheme: corev1.URISchemeHTTP, Host: cfg.Loopback().String(), Port: kubeinit.EtcdMetricsPort,
		Startup: "/readyz", Live: "/livez", Ready: "/readyz",
	}
	given, _ := kubeinit.ArgValue(cfg.Cluster.Etcd.Local.ExtraArgs, "listen-metrics-urls")
	first, _, _ := strings.Cut(given, ",")
	if metrics, err := url.Parse(first); err == nil && metrics.Hostname() != "" {
		health.Scheme, health.Host = corev1.URIScheme(strings.ToUpper(metrics.Scheme)), metrics.Hostname()
		if port, err := strconv.ParseUint(metrics.Port(), 10, 16); err == nil {
			health.Port = int32(port)
		}
	}
	return health
}
