package pki

import (
	"bytes"
	"crypto"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"time"

	certutil "k8s.io/client-go/util/cert"
)

// backdate lets hosts whose clocks are a little behind accept a new certificate.
const backdate = 5 * time.Minute

// Identity is what a leaf certificate says about its holder.
type Identity struct {
	Subject pkix.Name
	// Names are DNS names and IP addresses.
	Names  []string
	Usages []x509.ExtKeyUsage
}

// IdentityOf returns what an existing certificate says.
func IdentityOf(cert *x509.Certificate) Identity {
	id := Identity{Subject: cert.Subject, Names: slices.Clone(cert.DNSNames), Usages: cert.ExtKeyUsage}
	for _, ip := range cert.IPAddresses {
		id.Names = append(id.Names, ip.String())
	}
	return id
}

// splitNames returns the identity's DNS names, sorted, and its addresses, each without repeats.
func (id Identity) splitNames() (dnsNames []string, addresses []net.IP) {
	for _, name := range id.Names {
		ip := net.ParseIP(name)
		switch {
		case ip == nil:
			dnsNames = append(dnsNames, name)
		case !slices.ContainsFunc(addresses, ip.Equal):
			addresses = append(addresses, ip)
		}
	}
	slices.Sort(dnsNames)
	return slices.Compact(dnsNames), addresses
}

// CA is a certificate authority.
type CA struct {
	// Cert is the certificate that signs: the one in PEM that has Key, or else the first.
	Cert *x509.Certificate
	// PEM is the whole bundle that clients trust.
	PEM []byte
	// Key is nil for an external CA.
	Key crypto.Signer
}

// NewCA makes a self-signed CA.
func NewCA(name string, key crypto.Signer, now time.Time, validity time.Duration) (*CA, error) {
	template := &x509.Certificate{
		Subject:               pkix.Name{CommonName: name},
		DNSNames:              []string{name},
		NotBefore:             now.Add(-backdate),
		NotAfter:              now.Add(validity),
		KeyUsage:              x509.KeyUsageDigitalSignature | x509.KeyUsageKeyEncipherment | x509.KeyUsageCertSign,
		BasicConstraintsValid: true,
		IsCA:                  true,
	}
	cert, err := sign(template, template, key.Public(), key)
	if err != nil {
		return nil, err
	}
	return &CA{Cert: cert, PEM: EncodeCert(cert), Key: key}, nil
}

// ParseCA reads a CA bundle and its key. A nil key gives an external CA.
func ParseCA(certPEM, keyPEM []byte) (*CA, error) {
	certs, err := certutil.ParseCertsPEM(certPEM)
	if err != nil {
		return nil, fmt.Errorf("the certificate is damaged: %w", err)
	}
	ca := &CA{Cert: certs[0], PEM: certPEM}
	if !ca.Cert.IsCA {
		return nil, errors.New("the certificate is not a CA's")
	}
	if keyPEM == nil {
		return ca, nil
	}
	if ca.Key, err = ParseKey(keyPEM); err != nil {
		return nil, fmt.Errorf("the key is damaged: %w", err)
	}
	signer := slices.IndexFunc(certs, func(cert *x509.Certificate) bool { return cert.IsCA && IsKeyOf(ca.Key, cert.PublicKey) })
	if signer < 0 {
		return nil, errors.New("the key does not belong to the certificate")
	}
	ca.Cert = certs[signer]
	return ca, nil
}

// Issue signs a leaf certificate for key.
func (ca *CA) Issue(id Identity, key crypto.Signer, now time.Time, validity time.Duration) (*x509.Certificate, error) {
	if ca.Key == nil {
		return nil, errors.New("the CA's key is not on this host")
	}
	template := &x509.Certificate{
		Subject:               id.Subject,
		NotBefore:             now.Add(-backdate),
		NotAfter:              now.Add(validity),
		KeyUsage:              x509.KeyUsageDigitalSignature | x509.KeyUsageKeyEncipherment,
		ExtKeyUsage:           id.Usages,
		BasicConstraintsValid: true,
	}
	template.DNSNames, template.IPAddresses = id.splitNames()
	return sign(template, ca.Cert, key.Public(), ca.Key)
}

// CrossSign signs another CA's certificate, so that clients that trust only this CA accept what the other has signed.
func (ca *CA) CrossSign(other *x509.Certificate) (*x509.Certificate, error) {
	template := *other
	template.SerialNumber, template.SignatureAlgorithm = nil, x509.UnknownSignatureAlgorithm
	return sign(&template, ca.Cert, other.PublicKey, ca.Key)
}

// Chain returns a leaf as PEM, followed by the cross-signed certificates of this CA from the leaf's earlier file.
func (ca *CA) Chain(leaf *x509.Certificate, earlier []byte) []byte {
	chain := EncodeCert(leaf)
	certs, _ := certutil.ParseCertsPEM(earlier)
	for _, cert := range certs {
		if cert.IsCA && bytes.Equal(cert.RawSubjectPublicKeyInfo, ca.Cert.RawSubjectPublicKeyInfo) {
			chain = append(chain, EncodeCert(cert)...)
		}
	}
	return chain
}

func sign(template, parent *x509.Certificate, public crypto.PublicKey, parentKey crypto.Signer) (*x509.Certificate, error) {
	der, err := x509.CreateCertificate(rand.Reader, template, parent, public, parentKey)
	if err != nil {
		return nil, fmt.Errorf("sign a certificate for %s: %w", template.Subject.CommonName, err)
	}
	return x509.ParseCertificate(der)
}

// Check says why a PEM certificate and key cannot serve as want, or returns nil. Any valid pair
// that chains to the CA and covers the names will do: the subject and extra names do not matter.
func (ca *CA) Check(certPEM, keyPEM []byte, want Identity, now time.Time) error {
	chain, err := certutil.ParseCertsPEM(certPEM)
	if err != nil {
		return errors.New("the certificate is missing or damaged")
	}
	cert := chain[0]
	key, err := ParseKey(keyPEM)
	switch {
	case err != nil:
		return errors.New("the key is missing or damaged")
	case !IsKeyOf(key, cert.PublicKey):
		return errors.New("the key does not belong to the certificate")
	case now.After(cert.NotAfter):
		return fmt.Errorf("the certificate expired at %s", cert.NotAfter.UTC().Format(time.RFC3339))
	}
	options := x509.VerifyOptions{Roots: x509.NewCertPool(), Intermediates: x509.NewCertPool(), CurrentTime: now}
	options.Roots.AppendCertsFromPEM(ca.PEM)
	for _, intermediate := range chain[1:] {
		options.Intermediates.AddCert(intermediate)
	}
	// Verify accepts a certificate with any one of several usages, and each is needed.
	for _, usage := range want.Usages {
		options.KeyUsages = []x509.ExtKeyUsage{usage}
		if _, err := cert.Verify(options); err != nil {
			return fmt.Errorf("the certificate cannot be verified against the CA: %w", err)
		}
	}
	var missing []string
	for _, name := range want.Names {
		if !slices.Contains(cert.DNSNames, name) && cert.VerifyHostname(name) != nil && !slices.Contains(missing, name) {
			missing = append(missing, name)
		}
	}
	if len(missing) > 0 {
		return fmt.Errorf("SAN %s is missing", strings.Join(missing, ", "))
	}
	return nil
}

// CheckTime says why the CA is not valid at the given time, or returns nil.
func (ca *CA) CheckTime(now time.Time) error {
	stamp := func(t time.Time) string { return t.UTC().Format(time.RFC3339) }
	switch {
	case now.Before(ca.Cert.NotBefore):
		return fmt.Errorf("this host's clock says %s, but the CA is only valid from %s", stamp(now), stamp(ca.Cert.NotBefore))
	case now.After(ca.Cert.NotAfter):
		return fmt.Errorf("this host's clock says %s, and the CA expired at %s", stamp(now), stamp(ca.Cert.NotAfter))
	}
	return nil
}

// TrustedBy reports whether a client with this bundle accepts what the CA issues. It is not enough
// to share another of the CAs in PEM, unless the one that signs is an intermediate, or is not known.
func (ca *CA) TrustedBy(bundle []byte) bool {
	if ca.Key == nil || !bytes.Equal(ca.Cert.RawIssuer, ca.Cert.RawSubject) {
		return SharesCert(bundle, ca.PEM)
	}
	return SharesCert(bundle, EncodeCert(ca.Cert))
}

// SharesCert reports whether two PEM bundles have a certificate with the same public key.
func SharesCert(a, b []byte) bool {
	ours, _ := certutil.ParseCertsPEM(a)
	theirs, _ := certutil.ParseCertsPEM(b)
	return slices.ContainsFunc(ours, func(our *x509.Certificate) bool {
		return slices.ContainsFunc(theirs, func(their *x509.Certificate) bool {
			return slices.Equal(our.RawSubjectPublicKeyInfo, their.RawSubjectPublicKeyInfo)
		})
	})
}

// Describe returns what the certificates in PEM data say, a fact to a line, and nothing of any key there.
func Describe(data []byte) string {
	var text strings.Builder
	certs, _ := certutil.ParseCertsPEM(data)
	for _, cert := range certs {
		fmt.Fprintf(&text, "subject: %s\nissuer: %s\nexpires: %s\n", cert.Subject, cert.Issuer, cert.NotAfter.UTC().Format(time.DateOnly))
		for _, name := range slices.Sorted(slices.Values(IdentityOf(cert).Names)) {
			fmt.Fprintf(&text, "name: %s\n", name)
		}
	}
	return text.String()
}
