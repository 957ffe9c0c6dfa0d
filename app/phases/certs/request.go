package certs

import (
	"context"
	"crypto"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/pki"
)

// EnsureRequest writes a leaf's key and, for an external CA to sign, its .csr. An existing key is kept.
func (c Cert) EnsureRequest(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) error {
	if c.Issuer == "" || !c.Needed(cfg) {
		return nil
	}
	base := cfg.CertPath(c.File)
	keyPEM, err := h.Read(base + ".key")
	if err != nil {
		return err
	}
	key, err := ensureIrreplaceableKey(ctx, h, cfg, base+".key", keyPEM)
	if err != nil {
		return err
	}
	return WriteRequest(ctx, h, base+".csr", c.identity(cfg), key)
}

// WriteRequest saves a certificate request, unless the file already asks for the same.
func WriteRequest(ctx context.Context, h *host.Host, path string, id pki.Identity, key crypto.Signer) error {
	request, err := pki.NewRequest(id, key)
	if err != nil {
		return err
	}
	return h.EnsureFile(ctx, host.File{Path: path, Data: request, Mode: 0o600, Secret: true, Meaning: pki.RequestMeaning, Reason: "the names or the key differ"})
}
