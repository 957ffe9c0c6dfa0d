package pki

import (
	"crypto"
	"crypto/x509"
	"encoding/pem"
	"fmt"

	certutil "k8s.io/client-go/util/cert"
)

// NewRequest returns a PEM request for a certificate with this subject and these names. The usages are for the CA to add.
func NewRequest(id Identity, key crypto.Signer) ([]byte, error) {
	dnsNames, addresses := id.splitNames()
	request, err := certutil.MakeCSR(key, &id.Subject, dnsNames, addresses)
	if err != nil {
		return nil, fmt.Errorf("make a certificate request for %s: %w", id.Subject.CommonName, err)
	}
	return request, nil
}

// RequestMeaning returns text that is the same for two PEM requests for the same subject, names and key.
func RequestMeaning(data []byte) string {
	if block, _ := pem.Decode(data); block != nil {
		if request, err := x509.ParseCertificateRequest(block.Bytes); err == nil {
			return fmt.Sprintf("%s %s %s %x", request.Subject, request.DNSNames, request.IPAddresses, request.RawSubjectPublicKeyInfo)
		}
	}
	return string(data)
}
