// Package pki makes and checks keys and certificates. It touches no file.
package pki

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"

	certutil "k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"
)

// Algorithm names a kind of key, as encryptionAlgorithm does.
type Algorithm string

// The supported algorithms.
const (
	RSA2048   Algorithm = "RSA-2048"
	RSA3072   Algorithm = "RSA-3072"
	RSA4096   Algorithm = "RSA-4096"
	ECDSAP256 Algorithm = "ECDSA-P256"
	ECDSAP384 Algorithm = "ECDSA-P384"
)

// Algorithms lists the supported algorithms.
func Algorithms() []Algorithm { return []Algorithm{RSA2048, RSA3072, RSA4096, ECDSAP256, ECDSAP384} }

// NewKey makes a private key.
func NewKey(algorithm Algorithm) (crypto.Signer, error) {
	switch algorithm {
	case RSA2048:
		return rsa.GenerateKey(rand.Reader, 2048)
	case RSA3072:
		return rsa.GenerateKey(rand.Reader, 3072)
	case RSA4096:
		return rsa.GenerateKey(rand.Reader, 4096)
	case ECDSAP256:
		return ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	case ECDSAP384:
		return ecdsa.GenerateKey(elliptic.P384(), rand.Reader)
	}
	return nil, fmt.Errorf("unknown key algorithm %q", algorithm)
}

// NewKeyPEM is NewKey with the key's encoding.
func NewKeyPEM(algorithm Algorithm) (crypto.Signer, []byte, error) {
	key, err := NewKey(algorithm)
	if err != nil {
		return nil, nil, err
	}
	data, err := EncodeKey(key)
	return key, data, err
}

// AlgorithmOf returns the algorithm of a public key, or "" if NewKey makes no such key.
func AlgorithmOf(public crypto.PublicKey) Algorithm {
	switch key := public.(type) {
	case *rsa.PublicKey:
		return map[int]Algorithm{2048: RSA2048, 3072: RSA3072, 4096: RSA4096}[key.N.BitLen()]
	case *ecdsa.PublicKey:
		return map[int]Algorithm{256: ECDSAP256, 384: ECDSAP384}[key.Params().BitSize]
	}
	return ""
}

// ParseKey reads the first private key in PEM data.
func ParseKey(data []byte) (crypto.Signer, error) {
	key, err := keyutil.ParsePrivateKeyPEM(data)
	if err != nil {
		return nil, err
	}
	signer, ok := key.(crypto.Signer)
	if !ok {
		return nil, errors.New("the key cannot sign")
	}
	return signer, nil
}

// EncodeKey returns a private key as PEM.
func EncodeKey(key crypto.Signer) ([]byte, error) { return keyutil.MarshalPrivateKeyToPEM(key) }

// EncodePublicKey returns a key's public half as PEM.
func EncodePublicKey(key crypto.Signer) ([]byte, error) {
	der, err := x509.MarshalPKIXPublicKey(key.Public())
	if err != nil {
		return nil, err
	}
	return pem.EncodeToMemory(&pem.Block{Type: keyutil.PublicKeyBlockType, Bytes: der}), nil
}

// EncodeCert returns a certificate as PEM.
func EncodeCert(cert *x509.Certificate) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: certutil.CertificateBlockType, Bytes: cert.Raw})
}

// IsKeyOf reports whether key is the private half of public.
func IsKeyOf(key crypto.Signer, public crypto.PublicKey) bool {
	own, ok := key.Public().(interface{ Equal(crypto.PublicKey) bool })
	return ok && own.Equal(public)
}
