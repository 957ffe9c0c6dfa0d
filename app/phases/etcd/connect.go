package etcd

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	etcdutil "github.com/kubeinit/kubeinit/app/util/etcd"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/release"
)

// ClientTLS loads a CA and a client certificate. Any of the paths may be empty.
func ClientTLS(h *host.Host, caFile, certFile, keyFile string) (*tls.Config, error) {
	config := &tls.Config{}
	if caFile != "" {
		ca, err := h.Files.ReadFile(caFile)
		if err != nil {
			return nil, err
		}
		if config.RootCAs = x509.NewCertPool(); !config.RootCAs.AppendCertsFromPEM(ca) {
			return nil, fmt.Errorf("%s holds no certificate", caFile)
		}
	}
	if certFile == "" {
		return config, nil
	}
	cert, certErr := h.Files.ReadFile(certFile)
	key, keyErr := h.Files.ReadFile(keyFile)
	if err := errors.Join(certErr, keyErr); err != nil {
		return nil, err
	}
	pair, err := tls.X509KeyPair(cert, key)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", certFile, err)
	}
	config.Certificates = []tls.Certificate{pair}
	return config, nil
}

// Local is this node's member, as its manifest describes it.
type Local struct {
	Name, DataDir, PeerURL string
	// Endpoints are its own client URLs, and those of the members that it joined.
	Endpoints []string
	manifest  *corev1.Pod
}

// ReadLocal returns nil if this node runs no etcd.
func ReadLocal(h *host.Host) (*Local, error) {
	pod, err := podmanifest.Read(h, kubeinit.Etcd)
	if err != nil || pod == nil {
		return nil, err
	}
	local := &Local{DataDir: podmanifest.EtcdDataDir(pod), Endpoints: strings.Split(podmanifest.Flag(pod, "advertise-client-urls"), ","), manifest: pod}
	local.Name = podmanifest.Flag(pod, "name")
	local.PeerURL, _, _ = strings.Cut(podmanifest.Flag(pod, "initial-advertise-peer-urls"), ",")
	for peer := range strings.SplitSeq(podmanifest.Flag(pod, "initial-cluster"), ",") {
		_, peerURL, _ := strings.Cut(peer, "=")
		if parsed, err := url.Parse(peerURL); err == nil && peerURL != local.PeerURL {
			local.Endpoints = appendClientURL(local.Endpoints, parsed.Hostname())
		}
	}
	return local, nil
}

// TLS returns the credentials of the member itself, which are good for a client too.
func (l *Local) TLS(h *host.Host) (*tls.Config, error) {
	return ClientTLS(h, podmanifest.Flag(l.manifest, "trusted-ca-file"), podmanifest.Flag(l.manifest, "peer-cert-file"), podmanifest.Flag(l.manifest, "peer-key-file"))
}

func appendClientURL(endpoints []string, host string) []string {
	address, err := netip.ParseAddr(host)
	if url := endpointURL("https", address, kubeinit.EtcdClientPort); err == nil && !slices.Contains(endpoints, url) {
		return append(endpoints, url)
	}
	return endpoints
}

// Endpoints asks the API server where etcd is. The kubelet may take a while to publish a new etcd
// pod, so the API servers' own addresses count too.
func Endpoints(ctx context.Context, cluster *kube.Cluster) ([]string, error) {
	pods, err := kube.List[corev1.Pod](ctx, cluster, metav1.NamespaceSystem, metav1.ListOptions{LabelSelector: "component=etcd,tier=control-plane"})
	if err != nil {
		return nil, err
	}
	var endpoints []string
	for _, pod := range pods {
		if urls := pod.Annotations[clientURLsAnnotation]; urls != "" {
			endpoints = append(endpoints, strings.Split(urls, ",")...)
		}
	}
	servers := &discoveryv1.EndpointSlice{ObjectMeta: metav1.ObjectMeta{Namespace: metav1.NamespaceDefault, Name: "kubernetes"}}
	if _, err := cluster.Get(ctx, servers); err != nil {
		return nil, err
	}
	for _, server := range servers.Endpoints {
		for _, address := range server.Addresses {
			endpoints = appendClientURL(endpoints, address)
		}
	}
	if len(endpoints) == 0 {
		return nil, errors.New("the cluster shows no etcd pod and no API server address")
	}
	return endpoints, nil
}

// Dial returns the cluster of this member, which is its first endpoint.
func (l *Local) Dial(h *host.Host, dial etcdutil.Dialer, timeout time.Duration) (etcdutil.Membership, error) {
	credentials, err := l.TLS(h)
	if err != nil {
		return nil, err
	}
	return dial(l.Endpoints, credentials, timeout), nil
}

// Tag returns the tag of the member's image.
func (l *Local) Tag() string { return release.TagOf(podmanifest.Image(l.manifest)) }
