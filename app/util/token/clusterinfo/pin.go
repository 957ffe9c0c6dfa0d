package clusterinfo

import (
	"crypto/sha256"
	"crypto/x509"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"strings"

	certutil "k8s.io/client-go/util/cert"
)

// Pin identifies a CA by the SHA-256 of its public key.
type Pin [sha256.Size]byte

// ParsePin reads a pin of the form sha256:<64 hexadecimal digits>, in either case.
func ParsePin(text string) (Pin, error) {
	digits, ok := strings.CutPrefix(strings.ToLower(text), "sha256:")
	sum, err := hex.DecodeString(digits)
	if !ok || err != nil || len(sum) != sha256.Size {
		return Pin{}, errors.New("a CA pin is sha256: followed by 64 hexadecimal digits")
	}
	return Pin(sum), nil
}

// String returns the form that ParsePin reads.
func (p Pin) String() string { return "sha256:" + hex.EncodeToString(p[:]) }

// Pins returns the pin of each certificate in the CA bundle.
func (i Info) Pins() ([]Pin, error) {
	certs, err := certutil.ParseCertsPEM(i.CA)
	if err != nil {
		return nil, fmt.Errorf("read the cluster's CA: %w", err)
	}
	pins := make([]Pin, len(certs))
	for n, cert := range certs {
		pins[n] = pinOf(cert)
	}
	return pins, nil
}

func pinOf(cert *x509.Certificate) Pin { return sha256.Sum256(cert.RawSubjectPublicKeyInfo) }

// PinMismatchError is the error of CheckPins.
type PinMismatchError struct {
	// Seen are the pins of the bundle that was checked.
	Seen []Pin
}

func (e *PinMismatchError) Error() string {
	seen := make([]string, len(e.Seen))
	for n, pin := range e.Seen {
		seen[n] = pin.String()
	}
	return "the cluster's CA matches none of the given pins: its own is " + strings.Join(seen, ", ")
}

// CheckPins succeeds if any of the pins matches any certificate in the CA bundle.
func (i Info) CheckPins(pins []Pin) error {
	seen, err := i.Pins()
	if err != nil {
		return err
	}
	if !slices.ContainsFunc(seen, func(pin Pin) bool { return slices.Contains(pins, pin) }) {
		return &PinMismatchError{Seen: seen}
	}
	return nil
}

// Pinned returns, as PEM, the part of the CA bundle that the pins vouch for: the certificates that
// match one, and those that such a certificate has signed. Its errors are those of CheckPins.
func (i Info) Pinned(pins []Pin) ([]byte, error) {
	if err := i.CheckPins(pins); err != nil {
		return nil, err
	}
	certs, err := certutil.ParseCertsPEM(i.CA)
	if err != nil {
		return nil, err
	}
	var trusted []*x509.Certificate
	trust := func(vouched func(*x509.Certificate) bool) {
		certs = slices.DeleteFunc(certs, func(cert *x509.Certificate) bool {
			if !vouched(cert) {
				return false
			}
			trusted = append(trusted, cert)
			return true
		})
	}
	trust(func(cert *x509.Certificate) bool { return slices.Contains(pins, pinOf(cert)) })
	for n := 0; n < len(trusted); n++ {
		trust(func(cert *x509.Certificate) bool { return cert.IsCA && cert.CheckSignatureFrom(trusted[n]) == nil })
	}
	return certutil.EncodeCertificates(trusted...)
}
