package clusterinfo

import (
	"crypto/sha256"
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
		pins[n] = sha256.Sum256(cert.RawSubjectPublicKeyInfo)
	}
	return pins, nil
}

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
