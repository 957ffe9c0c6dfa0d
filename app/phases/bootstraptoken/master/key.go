package master

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
)

var errWrongKey = errors.New("the certificate key is not the one that the CA material was last uploaded with")

// CertificateKey is the AES-256 key of the uploaded CA material. It prints as a mask; only Reveal returns its value.
type CertificateKey struct {
	// Where fmt reaches the key through an unexported field, it follows a pointer to an array, but never one to a string.
	raw *string
}

const keySize = 32

// NewCertificateKey makes a random key.
func NewCertificateKey() CertificateKey {
	raw := make([]byte, keySize)
	_, _ = rand.Read(raw) // It never fails.
	return CertificateKey{new(string(raw))}
}

// ParseCertificateKey reads 64 hexadecimal digits.
func ParseCertificateKey(text string) (CertificateKey, error) {
	raw, err := hex.DecodeString(text)
	if err != nil || len(raw) != keySize {
		return CertificateKey{}, errors.New("a certificate key is 64 hexadecimal digits")
	}
	return CertificateKey{new(string(raw))}, nil
}

// IsZero reports whether k is empty.
func (k CertificateKey) IsZero() bool { return k.raw == nil }

func (k CertificateKey) bytes() []byte {
	if k.IsZero() {
		return nil
	}
	return []byte(*k.raw)
}

// Reveal returns the form that ParseCertificateKey reads.
func (k CertificateKey) Reveal() string { return hex.EncodeToString(k.bytes()) }

// Format masks the key under every verb.
func (CertificateKey) Format(f fmt.State, _ rune) { _, _ = io.WriteString(f, "<redacted>") }

// gcm puts a random 12-byte nonce before each ciphertext, which is kubeadm's format.
func (k CertificateKey) gcm() (cipher.AEAD, error) {
	block, err := aes.NewCipher(k.bytes())
	if err != nil {
		return nil, err
	}
	return cipher.NewGCMWithRandomNonce(block)
}

// Encrypt seals one file.
func (k CertificateKey) Encrypt(plain []byte) ([]byte, error) {
	gcm, err := k.gcm()
	if err != nil {
		return nil, err
	}
	return gcm.Seal(nil, nil, plain, nil), nil
}

// Decrypt opens what Encrypt has sealed.
func (k CertificateKey) Decrypt(sealed []byte) ([]byte, error) {
	gcm, err := k.gcm()
	if err != nil {
		return nil, err
	}
	plain, err := gcm.Open(nil, nil, sealed, nil)
	if err != nil {
		return nil, errWrongKey
	}
	return plain, nil
}
