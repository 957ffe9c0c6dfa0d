package rotation

import (
	"bytes"
	"context"
	"crypto/x509"
	"slices"

	certutil "k8s.io/client-go/util/cert"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/pki"
)

// EnsureChain gives a control plane that has joined or been restored since a rotation the chain that the others serve,
// so that clients that trust only one of the two CAs accept it too. It asks the cluster only if the CA has been rotated.
func EnsureChain(ctx context.Context, h *host.Host, cluster *kube.Cluster, cfg *kubeinit.ClusterRuntimeConfig) error {
	bundle, err := h.Read(cfg.CertPath("ca.crt"))
	trusted, _ := certutil.ParseCertsPEM(bundle)
	if !slices.ContainsFunc(trusted, func(ca *x509.Certificate) bool { _, rotated := family(ca); return rotated }) {
		return err
	}
	latest, err := Load(ctx, cluster)
	if err != nil || latest == nil || !latest.has(clusterCA) {
		return err
	}
	replacement := latest.Replacements[clusterCA]
	if key, err := h.Read(cfg.CertPath("ca.key")); err != nil || !replacement.isKey(key) {
		return err
	}
	return extendChain(ctx, h, cfg, replacement.Cross, "for clients that trust only the old CA")
}

// VouchWithNextCA cross-signs the old CA with the next one. It is for a control plane restored from a backup made before the switch,
// because nodes that have since dropped the old CA trust only the next one. It does nothing if there is no next CA.
func VouchWithNextCA(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) error {
	key, err := h.Read(NextKeyPath(cfg, clusterCA))
	if key == nil {
		return err
	}
	signer, err := certs.LoadCA(h, cfg, clusterCA)
	if err != nil {
		return err
	}
	next, notTrustedYet := pki.ParseCA(signer.PEM, key)
	if notTrustedYet != nil || next.Cert.Equal(signer.Cert) {
		return nil //nolint:nilerr // No node can have gone on to a CA that this one did not trust yet.
	}
	cross, err := next.CrossSign(signer.Cert)
	if err != nil {
		return err
	}
	return extendChain(ctx, h, cfg, string(pki.EncodeCert(cross)), "for nodes that trust only the new CA")
}

// extendChain appends a cross-signed CA to what the API server serves, unless that has one for the same key.
func extendChain(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, cross, reason string) error {
	served := cfg.CertPath("apiserver.crt")
	chain, err := h.Files.ReadFile(served)
	if err != nil || cross == "" || pki.SharesCert(chain, []byte(cross)) {
		return err
	}
	return h.EnsureFile(ctx, certs.File(served, append(append(bytes.TrimSpace(chain), '\n'), cross...), reason))
}
