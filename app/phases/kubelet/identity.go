package kubelet

import (
	"context"
	"crypto/x509"
	"fmt"
	"slices"
	"strings"

	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	certutil "k8s.io/client-go/util/cert"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/pki"
	"github.com/kubeinit/kubeinit/app/util/release"
)

// Credentials returns the kubelet's own kubeconfig. It fails until the kubelet has its certificate.
func Credentials(h *host.Host) (*clientcmdapi.Config, error) {
	return kube.ReadKubeconfig(h.Files.ReadFile, kubeinit.KubeletKubeconfig)
}

// Certificate returns the certificate with which the kubelet authenticates, or nil.
func Certificate(h *host.Host) *x509.Certificate {
	own, err := Credentials(h)
	if err != nil {
		return nil
	}
	_, user := kube.Current(own)
	if chain, err := certutil.ParseCertsPEM(user.ClientCertificateData); err == nil {
		return chain[0]
	}
	return nil
}

// HasExpired reports whether the kubelet's certificate has run out, so that it cannot ask for another.
func HasExpired(h *host.Host) bool {
	cert := Certificate(h)
	return cert != nil && h.Machine.Now().After(cert.NotAfter)
}

// SetCertificate gives the kubelet another certificate and key, which it reads when it next starts.
func SetCertificate(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, certPEM, keyPEM []byte, reason string) error {
	pair := host.File{Path: cfg.KubeletClientCertPath(), Data: slices.Concat(certPEM, keyPEM), Mode: 0o600, Secret: true, Summary: pki.Describe, Reason: reason}
	if !h.Exists(pair.Path) {
		return kubeconfig.Edit(ctx, h, kubeinit.KubeletKubeconfig, reason, func(_ *clientcmdapi.Cluster, user *clientcmdapi.AuthInfo) {
			*user = clientcmdapi.AuthInfo{ClientCertificateData: certPEM, ClientKeyData: keyPEM}
		})
	}
	if err := h.EnsureFile(ctx, pair); err != nil {
		return err
	}
	return EnableRotation(ctx, h, cfg)
}

// PrepareBootstrap writes the cluster's CA to caPath and, unless the kubelet has its certificate
// already, the kubeconfig with which it asks for one.
func PrepareBootstrap(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, bootstrap *clientcmdapi.Config, caPath string) error {
	bootstrap = bootstrap.DeepCopy()
	cluster, _ := kube.Current(bootstrap)
	present, err := h.Read(caPath)
	if err != nil {
		return err
	}
	if !pki.SharesCert(present, cluster.CertificateAuthorityData) {
		if key := strings.TrimSuffix(caPath, ".crt") + ".key"; present != nil && h.Exists(key) {
			return fmt.Errorf("%s is another cluster's CA, with its key, and is never replaced; run `kubeinit reset` first", caPath)
		}
		ca := host.File{Path: caPath, Data: cluster.CertificateAuthorityData, Mode: 0o644, Secret: true, Reason: "it is another cluster's"}
		if err := h.EnsureFile(ctx, ca); err != nil {
			return err
		}
	}
	if own, err := Credentials(h); err == nil && !HasExpired(h) {
		if ownCluster, _ := kube.Current(own); pki.SharesCert(ownCluster.CertificateAuthorityData, cluster.CertificateAuthorityData) {
			return nil
		}
	}
	// What an earlier attempt left would take precedence over the bootstrap kubeconfig.
	for _, stale := range []string{kubeinit.KubeletKubeconfig, cfg.KubeletClientCertPath()} {
		if err := h.Remove(ctx, stale); err != nil {
			return err
		}
	}
	if cfg.IsControlPlane() && cfg.GateEnabled(release.ControlPlaneKubeletLocalMode) {
		cluster.Server = "https://" + cfg.LocalEndpoint()
	} else if cfg.Agent.LocalLoadBalancer {
		cluster.Server = "https://" + cfg.NodeEndpoint()
	}
	return kubeconfig.Write(ctx, h, kubeinit.BootstrapKubeconfig, bootstrap, "the token or the server differs")
}

// EnableRotation points the first control plane's kubelet.conf at the certificate that the kubelet
// renews, in place of the embedded one that would expire. The running kubelet already uses that
// certificate, so it needs no restart.
func EnableRotation(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) error {
	data, err := h.Files.ReadFile(kubeinit.KubeletKubeconfig)
	if err != nil {
		return err
	}
	config, err := kube.ParseKubeconfig(data)
	if err != nil {
		return fmt.Errorf("%s: %w", kubeinit.KubeletKubeconfig, err)
	}
	_, user := kube.Current(config)
	if user.ClientCertificateData == nil {
		event.Emit(ctx, event.Event{Kind: event.Kept, Text: kubeinit.KubeletKubeconfig})
		return nil
	}
	*user = clientcmdapi.AuthInfo{ClientCertificate: cfg.KubeletClientCertPath(), ClientKey: cfg.KubeletClientCertPath()}
	return kubeconfig.Write(ctx, h, kubeinit.KubeletKubeconfig, config, "to use the certificate that the kubelet renews")
}

// Rotates reports whether the kubelet keeps and renews a certificate of its own. Only a flag or a patch can turn that off.
func Rotates(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) bool {
	if value, given := kubeinit.ArgValue(cfg.Node.KubeletExtraArgs, "rotate-certificates"); given {
		return value != "false"
	}
	data, _ := h.Read(kubeinit.KubeletConfigFile)
	document, err := kubeinit.ParseDocument(data)
	return err != nil || document.Flag("rotateCertificates", true)
}
