package certs

import (
	"context"
	"crypto"
	"fmt"
	"path"
	"slices"

	certutil "k8s.io/client-go/util/cert"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/pki"
)

// Ensure makes the certificate valid for this node. It never replaces a CA.
func (c Cert) Ensure(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) error {
	switch {
	case !c.Needed(cfg):
		return nil
	case c.Issuer == "":
		return c.ensureCA(ctx, h, cfg)
	}
	return c.ensureLeaf(ctx, h, cfg)
}

// LoadCA reads the CA with this Name. Its Key is nil if it is an external CA.
func LoadCA(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, name string) (*pki.CA, error) {
	table := Table()
	index := slices.IndexFunc(table, func(c Cert) bool { return c.Name == name && c.Issuer == "" })
	if index < 0 {
		return nil, fmt.Errorf("there is no CA called %q", name)
	}
	base := cfg.CertPath(table[index].File)
	certPEM, keyPEM, err := readPair(h, base)
	if err != nil {
		return nil, err
	}
	if certPEM == nil {
		return nil, fmt.Errorf("the CA %s.crt is missing; on a new cluster, `init phase certs %s` makes it", base, name)
	}
	ca, err := pki.ParseCA(certPEM, keyPEM)
	if err != nil {
		return nil, fmt.Errorf("the CA %s.crt cannot be used, and a CA is never replaced: %w", base, err)
	}
	return ca, nil
}

func readPair(h *host.Host, base string) (certPEM, keyPEM []byte, err error) {
	if certPEM, err = h.Read(base + ".crt"); err != nil {
		return nil, nil, err
	}
	keyPEM, err = h.Read(base + ".key")
	return certPEM, keyPEM, err
}

func (c Cert) ensureCA(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) error {
	base := cfg.CertPath(c.File)
	certPEM, keyPEM, err := readPair(h, base)
	if err != nil {
		return err
	}
	if certPEM != nil {
		return c.keepCA(ctx, h, cfg)
	}
	for _, leaf := range Table() {
		if signed := cfg.CertPath(leaf.File + ".crt"); leaf.Issuer == c.Name && h.Exists(signed) {
			return fmt.Errorf("the CA %s.crt is missing, but %s, which it signed, is here; restore the CA, or run `kubeinit reset` to start over", base, signed)
		}
	}
	if err := refuseBesideEtcdData(h, cfg, base+".crt"); err != nil {
		return err
	}
	key, err := ensureIrreplaceableKey(ctx, h, cfg, base+".key", keyPEM)
	if err != nil {
		return err
	}
	ca, err := pki.NewCA(c.identity(cfg).Subject.CommonName, key, h.Machine.Now(), cfg.Cluster.CACertificateValidityPeriod.Duration)
	if err != nil {
		return err
	}
	return h.EnsureFile(ctx, host.File{Path: base + ".crt", Data: ca.PEM, Mode: 0o644, Secret: true})
}

func (c Cert) keepCA(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) error {
	ca, err := LoadCA(h, cfg, c.Name)
	if err != nil {
		return err
	}
	path := cfg.CertPath(c.File + ".crt")
	if err := ca.CheckTime(h.Machine.Now()); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	if ca.Key == nil {
		event.Note(ctx, "%s has no key here, so it is an external CA: its certificates are checked, not issued", path)
	}
	event.Emit(ctx, event.Event{Kind: event.Kept, Text: path})
	return nil
}

// refuseBesideEtcdData keeps a lost CA or signing key from being replaced under a cluster that still depends on it.
func refuseBesideEtcdData(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, missing string) error {
	if local := cfg.Cluster.Etcd.Local; local != nil && h.Exists(path.Join(local.DataDir, "member")) {
		return fmt.Errorf("%s is missing, but %s holds a cluster's data, which a new one would lock out; "+
			"restore it from a backup or another control plane, or remove that data to start over", missing, local.DataDir)
	}
	return nil
}

// ensureIrreplaceableKey returns the key in keyPEM, and writes a new one only if there is no file at all.
func ensureIrreplaceableKey(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, path string, keyPEM []byte) (crypto.Signer, error) {
	if keyPEM == nil {
		return writeNewKey(ctx, h, cfg, path)
	}
	key, err := pki.ParseKey(keyPEM)
	if err != nil {
		return nil, fmt.Errorf("%s is damaged, and this key is never replaced; restore it, or remove it if no cluster has used it", path)
	}
	return key, nil
}

func writeNewKey(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, path string) (crypto.Signer, error) {
	key, keyPEM, err := pki.NewKeyPEM(cfg.KeyAlgorithm())
	if err != nil {
		return nil, err
	}
	return key, h.EnsureFile(ctx, host.File{Path: path, Data: keyPEM, Mode: 0o600, Secret: true, Reason: "it is damaged"})
}

func (c Cert) ensureLeaf(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) error {
	ca, err := LoadCA(h, cfg, c.Issuer)
	if err != nil {
		return err
	}
	base, want, now := cfg.CertPath(c.File), c.identity(cfg), h.Machine.Now()
	certPEM, keyPEM, err := readPair(h, base)
	if err != nil {
		return err
	}
	problem := ca.Check(certPEM, keyPEM, want, now)
	if problem == nil {
		event.Emit(ctx, event.Event{Kind: event.Kept, Text: base + ".crt"})
		return nil
	}
	if ca.Key == nil {
		return fmt.Errorf("%s.crt: %w; the CA is external, so have it issue a new one", base, problem)
	}
	if old, err := certutil.ParseCertsPEM(certPEM); err == nil && old[0].CheckSignatureFrom(ca.Cert) == nil {
		kept := pki.IdentityOf(old[0])
		want.Subject, want.Names = kept.Subject, append(kept.Names, want.Names...)
	}
	// The key is written first and reused, so that a crash never leaves a certificate without it.
	key, err := pki.ParseKey(keyPEM)
	if err != nil {
		if key, err = writeNewKey(ctx, h, cfg, base+".key"); err != nil {
			return err
		}
	}
	cert, err := ca.Issue(want, key, now, cfg.Cluster.CertificateValidityPeriod.Duration)
	if err != nil {
		return err
	}
	return h.EnsureFile(ctx, File(base+".crt", ca.Chain(cert, certPEM), problem.Error()))
}

// File returns a file of certificates, which a diff shows by their meaning.
func File(path string, data []byte, reason string) host.File {
	return host.File{Path: path, Data: data, Mode: 0o644, Secret: true, Summary: pki.Describe, Reason: reason}
}
