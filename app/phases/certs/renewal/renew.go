package renewal

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/pki"
)

const reason = "to renew it"

// Renew gives a leaf a new key and a new certificate, whatever its expiry. It keeps the subject,
// usages and names, and adds the names that the cluster's configuration lists. An empty algorithm
// keeps the kind of key.
func (c Cert) Renew(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, algorithm pki.Algorithm) error {
	ca, err := certs.LoadCA(h, cfg, c.Issuer)
	if err != nil {
		return err
	}
	now := h.Machine.Now()
	if err := ca.CheckTime(now); err != nil {
		return fmt.Errorf("%s cannot sign: %w", c.Issuer, err)
	}
	old, err := c.read(h, cfg)
	if err != nil {
		return err
	}
	if old == nil {
		return fmt.Errorf("%s holds no certificate to renew", c.path(cfg))
	}
	id := pki.IdentityOf(old)
	if id.Subject.CommonName == c.formerMember {
		id.Subject.Organization = slices.DeleteFunc(id.Subject.Organization, func(group string) bool { return group == c.formerGroup })
	}
	id.Names = append(id.Names, c.pair.ConfiguredNames(cfg)...)
	key, keyPEM, err := pki.NewKeyPEM(cmp.Or(algorithm, pki.AlgorithmOf(old.PublicKey), pki.RSA2048))
	if err != nil {
		return err
	}
	cert, err := ca.Issue(id, key, now, cfg.Cluster.CertificateValidityPeriod.Duration)
	if err != nil {
		return err
	}
	if cert.NotAfter.After(ca.Cert.NotAfter) {
		event.Warn(ctx, "%s stops working with its CA, on %s", c.Name, ca.Cert.NotAfter.Format("2 January 2006"))
	}
	if c.inKubeconfig() {
		return embed(ctx, h, c.path(cfg), ca, pki.EncodeCert(cert), keyPEM)
	}
	earlier, _ := h.Read(c.path(cfg))
	return replacePair(ctx, h, c.path(cfg), ca.Chain(cert, earlier), keyPEM)
}

// Mend finishes the renewals that were interrupted between writing a key and writing its certificate.
func Mend(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) error {
	for _, leaf := range Leaves() {
		if status, _ := leaf.Status(h, cfg); status.Torn && !status.External {
			if err := leaf.Renew(ctx, h, cfg, ""); err != nil {
				return err
			}
		}
	}
	return nil
}

// replacePair puts the old key back if the certificate cannot be written. After a crash between
// the two, the old certificate still says all that another renewal needs.
func replacePair(ctx context.Context, h *host.Host, certPath string, certPEM, keyPEM []byte) error {
	keyPath := strings.TrimSuffix(certPath, ".crt") + ".key"
	oldKey, err := h.Read(keyPath)
	if err != nil {
		return err
	}
	key := host.File{Path: keyPath, Data: keyPEM, Mode: 0o600, Secret: true, Reason: reason}
	if err := h.EnsureFile(ctx, key); err != nil {
		return err
	}
	err = h.EnsureFile(ctx, certs.File(certPath, certPEM, reason))
	if err != nil && oldKey != nil {
		key.Data, key.Reason = oldKey, "to put the old key back"
		return errors.Join(err, h.EnsureFile(ctx, key))
	}
	return err
}

// embed puts a new key and certificate in a kubeconfig, and changes nothing else. A bundle of trusted CAs is kept if it includes the signer.
func embed(ctx context.Context, h *host.Host, path string, ca *pki.CA, certPEM, keyPEM []byte) error {
	data, err := h.Files.ReadFile(path)
	if err != nil {
		return err
	}
	written, err := kube.ParseKubeconfig(data)
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	cluster, user := kube.Current(written)
	if file := cmp.Or(user.ClientCertificate, user.ClientKey); file != "" {
		return fmt.Errorf("%s is left as it is: it refers to %s, which something else keeps", path, file)
	}
	user.ClientCertificateData, user.ClientKeyData = certPEM, keyPEM
	if trusted := cluster.CertificateAuthorityData; len(trusted) > 0 && !pki.SharesCert(trusted, pki.EncodeCert(ca.Cert)) {
		cluster.CertificateAuthorityData = ca.PEM
	}
	return kubeconfig.Write(ctx, h, path, written, reason)
}
