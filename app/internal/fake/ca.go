package fake

import (
	"crypto/tls"
	"crypto/x509"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/util/pki"
)

// Certificates are valid both now and in a synctest bubble, whose clock starts in the year 2000.
const validity = 200 * 365 * 24 * time.Hour

// CAStart is when a CA from NewCA was made.
func CAStart() time.Time { return time.Date(1999, time.January, 1, 0, 0, 0, 0, time.UTC) }

// NewCA makes a CA.
func NewCA(t testing.TB) *pki.CA {
	t.Helper()
	key, err := pki.NewKey(pki.ECDSAP256)
	expect.NoError(t, err)
	ca, err := pki.NewCA("kubernetes", key, CAStart(), validity)
	expect.NoError(t, err)
	return ca
}

// Serve starts an HTTPS server on the loopback, with a certificate from ca, until the test ends.
func Serve(t testing.TB, ca *pki.CA, handler http.HandlerFunc) *httptest.Server {
	t.Helper()
	key, err := pki.NewKey(pki.ECDSAP256)
	expect.NoError(t, err)
	cert, err := ca.Issue(pki.Identity{Names: []string{"127.0.0.1", "::1"}, Usages: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}}, key, CAStart(), validity)
	expect.NoError(t, err)
	server := httptest.NewUnstartedServer(handler)
	server.TLS = &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{cert.Raw}, PrivateKey: key}}}
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	t.Cleanup(server.Close)
	return server
}
