package encryption

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/sha256"
	"crypto/x509"
	"fmt"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/encryption/keyfile"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/pki"
)

// sealer returns the cipher that protects a new key in transit.
// It is derived from the service account key, which every control plane has and etcd does not.
func sealer(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) (cipher.AEAD, error) {
	data, err := h.Files.ReadFile(cfg.CertPath("sa.key"))
	if err != nil {
		return nil, err
	}
	shared, err := pki.ParseKey(data)
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", cfg.CertPath("sa.key"), err)
	}
	// Use a canonical encoding, since the key's file may be encoded differently on each control plane.
	secret, err := x509.MarshalPKCS8PrivateKey(shared)
	if err != nil {
		return nil, err
	}
	key, err := hkdf.Key(sha256.New, secret, nil, secretName, 32)
	if err != nil {
		return nil, err
	}
	block, err := aes.NewCipher(key)
	if err != nil {
		return nil, err
	}
	return cipher.NewGCMWithRandomNonce(block)
}

func seal(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, key keyfile.Key) ([]byte, error) {
	box, err := sealer(h, cfg)
	if err != nil {
		return nil, err
	}
	return box.Seal(nil, nil, []byte(key.Secret), []byte(key.Name)), nil
}

func unseal(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, name string, sealed []byte) (keyfile.Key, error) {
	box, err := sealer(h, cfg)
	if err != nil {
		return keyfile.Key{}, err
	}
	secret, err := box.Open(nil, nil, sealed, []byte(name))
	if err != nil {
		return keyfile.Key{}, fmt.Errorf("the new key for Secrets was sealed with another service account key than this node's; "+
			"copy %s from the control plane on which this change began", cfg.EncryptionKeyPath())
	}
	return keyfile.Key{Name: name, Secret: string(secret)}, nil
}
