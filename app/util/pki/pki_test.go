package pki_test

import (
	"crypto"
	"crypto/x509"
	"crypto/x509/pkix"
	"slices"
	"testing"
	"time"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/util/pki"
)

func newKey(t *testing.T, algorithm pki.Algorithm) (crypto.Signer, []byte) {
	t.Helper()
	key, err := pki.NewKey(algorithm)
	expect.NoError(t, err)
	data, err := pki.EncodeKey(key)
	expect.NoError(t, err)
	return key, data
}

// The larger RSA keys take seconds each, and are left to the comparison with kubeadm.
func TestAlgorithms(t *testing.T) {
	for _, algorithm := range []pki.Algorithm{pki.RSA2048, pki.ECDSAP256, pki.ECDSAP384} {
		key, data := newKey(t, algorithm)
		parsed, err := pki.ParseKey(data)
		expect.NoError(t, err)
		expect.Equal(t, pki.AlgorithmOf(parsed.Public()), algorithm)
		expect.Equal(t, pki.IsKeyOf(parsed, key.Public()), true)
	}
}

func server(names ...string) pki.Identity {
	return pki.Identity{Subject: pkix.Name{CommonName: "server"}, Names: names, Usages: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}}
}

func TestCheck(t *testing.T) {
	ca, other, now := fake.NewCA(t), fake.NewCA(t), fake.CAStart()
	key, keyPEM := newKey(t, pki.ECDSAP256)
	_, otherKey := newKey(t, pki.ECDSAP256)
	cert, err := ca.Issue(server("a", "*.example.com", "fd00::1", "a"), key, now, time.Hour)
	expect.NoError(t, err)
	expect.Equal(t, pki.IdentityOf(cert).Names, []string{"*.example.com", "a", "fd00::1"})
	certPEM, both := pki.EncodeCert(cert), server()
	both.Usages = append(both.Usages, x509.ExtKeyUsageClientAuth)

	expect.NoError(t, ca.Check(certPEM, keyPEM, server("b.example.com", "*.example.com", "fd00:0::1"), now))
	expect.NoError(t, ca.Check(certPEM, keyPEM, server(), now.Add(-4*time.Minute)))
	expect.NoError(t, (&pki.CA{PEM: slices.Concat(other.PEM, ca.PEM)}).Check(certPEM, keyPEM, server(), now))
	expect.Error(t, ca.Check(certPEM, keyPEM, server("a", "b", "192.0.2.1"), now), "SAN b, 192.0.2.1 is missing")
	expect.Error(t, ca.Check(certPEM, keyPEM, both, now), "cannot be verified against the CA")
	expect.Error(t, other.Check(certPEM, keyPEM, server(), now), "cannot be verified against the CA")
	expect.Error(t, ca.Check(certPEM, keyPEM, server(), now.Add(2*time.Hour)), "expired at")
	expect.Error(t, ca.Check(certPEM, otherKey, server(), now), "does not belong")
	expect.Error(t, ca.Check(certPEM, keyPEM[:50], server(), now), "the key is missing or damaged")
	expect.Error(t, ca.Check(nil, keyPEM, server(), now), "the certificate is missing or damaged")

	_, err = pki.ParseCA(certPEM, keyPEM)
	expect.Error(t, err, "not a CA's")
	_, err = pki.ParseCA(ca.PEM, keyPEM)
	expect.Error(t, err, "does not belong")
	external, err := pki.ParseCA(ca.PEM, nil)
	expect.NoError(t, err)
	_, err = external.Issue(server(), key, now, time.Hour)
	expect.Error(t, err, "not on this host")
	expect.Error(t, ca.CheckTime(now.Add(-time.Hour)), "only valid from")
}

func TestRequestMeaning(t *testing.T) {
	key, _ := newKey(t, pki.ECDSAP256)
	otherKey, _ := newKey(t, pki.ECDSAP256)
	meaning := func(id pki.Identity, key crypto.Signer) string {
		request, err := pki.NewRequest(id, key)
		expect.NoError(t, err)
		return pki.RequestMeaning(request)
	}
	first := meaning(server("a", "b"), key)
	expect.Equal(t, meaning(server("b", "a"), key), first)
	expect.Lacks(t, meaning(server("a", "b", "192.0.2.1"), key), first)
	expect.Lacks(t, meaning(server("a", "b"), otherKey), first)
}
