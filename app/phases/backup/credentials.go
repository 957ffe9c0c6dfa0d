package backup

import (
	"context"
	"crypto/x509"
	"slices"

	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	certutil "k8s.io/client-go/util/cert"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/certs/renewal"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// AlignCredentials makes the certificates and kubeconfigs that a host has kept match the restored signing CAs. A backup from
// during a rotation holds two CAs, so what the other CA has signed is still valid, and would otherwise not be replaced.
func AlignCredentials(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) error {
	for _, leaf := range renewal.Leaves() {
		if !leaf.Needed(cfg) {
			continue
		}
		ca, err := certs.LoadCA(h, cfg, leaf.Issuer)
		if err != nil {
			return err
		}
		// A file that is damaged, or that none of these CAs has signed, is reissued from the configuration later.
		trusted, _ := certutil.ParseCertsPEM(ca.PEM)
		bySigner, _ := leaf.SignedBy(h, cfg, ca.Cert)
		byAny := slices.ContainsFunc(trusted, func(other *x509.Certificate) bool {
			signed, _ := leaf.SignedBy(h, cfg, other)
			return signed
		})
		// The API server's may also be valid through a cross-signed CA in its chain.
		if ca.Key != nil && !bySigner && (byAny || leaf.Name == "apiserver") {
			if err := leaf.Renew(ctx, h, cfg, cfg.KeyAlgorithm()); err != nil {
				return err
			}
		}
	}
	ca, err := certs.LoadCA(h, cfg, "ca")
	if err != nil || ca.Key == nil {
		return err
	}
	for _, path := range kubeconfig.Paths() {
		if kubeconfig.Endpoint(h, path) == "" {
			continue
		}
		err := kubeconfig.Edit(ctx, h, path, "to trust the restored CAs", func(cluster *clientcmdapi.Cluster, _ *clientcmdapi.AuthInfo) {
			if len(cluster.CertificateAuthorityData) > 0 {
				cluster.CertificateAuthorityData = ca.PEM
			}
		})
		if err != nil {
			return err
		}
	}
	return nil
}
