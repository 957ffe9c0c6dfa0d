// Package discovery learns a cluster's address and CA from an API server that is not trusted yet.
// Each function makes one attempt, and none sends the token or any other credential.
package discovery

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	certutil "k8s.io/client-go/util/cert"

	"github.com/kubeinit/kubeinit/app/util/token"
	"github.com/kubeinit/kubeinit/app/util/token/clusterinfo"
)

// MaxReplySize is four times the largest ConfigMap that an API server stores.
const MaxReplySize = 4 << 20

// ErrTooLarge means that a reply was longer than MaxReplySize.
var ErrTooLarge = fmt.Errorf("the reply is larger than the limit of %d MiB", MaxReplySize>>20)

// StatusError is a reply other than 200.
type StatusError struct {
	URL  string
	Code int
}

func (e *StatusError) Error() string {
	return fmt.Sprintf("%s answered %d %s", e.URL, e.Code, http.StatusText(e.Code))
}

// ClockError means that this host's clock is behind the start of the cluster's CA.
type ClockError struct{ Now, NotBefore time.Time }

func (e *ClockError) Error() string {
	return fmt.Sprintf("this host's clock says %s, but the cluster's CA is only valid from %s",
		e.Now.UTC().Format(time.RFC3339), e.NotBefore.UTC().Format(time.RFC3339))
}

// Request says whom to ask and what to accept.
type Request struct {
	// Endpoint is the API server's host:port.
	Endpoint string
	Token    token.Token
	// Pins must match the cluster's CA. At least one is needed unless UnsafeSkipPins is set.
	Pins []clusterinfo.Pin
	// UnsafeSkipPins allows an empty Pins. Anyone who holds the token can then pose as the cluster.
	UnsafeSkipPins bool
	// Now defaults to time.Now.
	Now func() time.Time
}

// ByToken fetches cluster-info, checks the token's signature and the pins, and then fetches it
// again over TLS verified against the pinned CAs alone: anyone who holds the token can sign a
// bundle that has a CA of their own beside the cluster's.
func ByToken(ctx context.Context, r Request) (clusterinfo.Info, error) {
	if len(r.Pins) == 0 && !r.UnsafeSkipPins {
		return clusterinfo.Info{}, errors.New("discovery needs a CA pin")
	}
	if r.Now == nil {
		r.Now = time.Now
	}
	server := "https://" + r.Endpoint
	// Trust comes from the signature and the pins below, not from this connection.
	configMap, err := fetch(ctx, server, &tls.Config{InsecureSkipVerify: true})
	if err != nil {
		return clusterinfo.Info{}, err
	}
	if err := clusterinfo.Verify(configMap, r.Token); err != nil {
		return clusterinfo.Info{}, err
	}
	info, err := clusterinfo.FromConfigMap(configMap)
	if err != nil {
		return clusterinfo.Info{}, err
	}
	trusted := info.CA
	if len(r.Pins) > 0 {
		if trusted, err = info.Pinned(r.Pins); err != nil {
			return clusterinfo.Info{}, err
		}
	}
	if err := CheckClock(trusted, r.Now()); err != nil {
		return clusterinfo.Info{}, err
	}
	if len(r.Pins) == 0 {
		return info, nil
	}
	verified, err := ByCA(ctx, clusterinfo.Info{Server: server, CA: trusted})
	if _, unpinned := errors.AsType[x509.UnknownAuthorityError](err); unpinned {
		return clusterinfo.Info{}, fmt.Errorf("no pinned CA has signed the server's certificate; if the cluster has several CAs, give the pin of each: %w", err)
	}
	if err != nil {
		return clusterinfo.Info{}, err
	}
	if verified.Server != info.Server || !bytes.Equal(verified.CA, info.CA) {
		return clusterinfo.Info{}, errors.New("cluster-info differs between the unverified and the verified connection")
	}
	return info, nil
}

// ByCA fetches cluster-info from a server whose CA is already known.
func ByCA(ctx context.Context, known clusterinfo.Info) (clusterinfo.Info, error) {
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(known.CA) {
		return clusterinfo.Info{}, errors.New("the CA holds no PEM certificate")
	}
	configMap, err := fetch(ctx, known.Server, &tls.Config{RootCAs: roots})
	if err != nil {
		return clusterinfo.Info{}, err
	}
	return clusterinfo.FromConfigMap(configMap)
}

// CheckClock returns a *ClockError if no certificate in the PEM bundle has begun to be valid.
func CheckClock(ca []byte, now time.Time) error {
	certs, err := certutil.ParseCertsPEM(ca)
	if err != nil {
		return fmt.Errorf("read the cluster's CA: %w", err)
	}
	for _, cert := range certs {
		if !now.Before(cert.NotBefore) {
			return nil
		}
	}
	return &ClockError{Now: now, NotBefore: certs[0].NotBefore}
}

// Download fetches a discovery file from an HTTPS server that the host's own CAs vouch for.
func Download(ctx context.Context, url string) ([]byte, error) {
	const maxRedirects = 10
	return get(ctx, url, nil, maxRedirects)
}

func fetch(ctx context.Context, server string, tlsConfig *tls.Config) (*corev1.ConfigMap, error) {
	// An API server never redirects this, and an impostor must not choose whom this host talks to.
	body, err := get(ctx, strings.TrimSuffix(server, "/")+"/api/v1/namespaces/kube-public/configmaps/cluster-info", tlsConfig, 0)
	if err != nil {
		return nil, err
	}
	var reply struct{ Data map[string]string }
	if err := json.Unmarshal(body, &reply); err != nil {
		return nil, fmt.Errorf("%s does not answer like a Kubernetes API server: %w", server, err)
	}
	return &corev1.ConfigMap{Data: reply.Data}, nil
}

func get(ctx context.Context, url string, tlsConfig *tls.Config, maxRedirects int) ([]byte, error) {
	client := &http.Client{
		Timeout: 10 * time.Second,
		Transport: &http.Transport{
			Proxy:               utilnet.NewProxierWithNoProxyCIDR(http.ProxyFromEnvironment),
			TLSClientConfig:     tlsConfig,
			TLSHandshakeTimeout: 5 * time.Second,
			DisableKeepAlives:   true,
		},
		CheckRedirect: func(next *http.Request, via []*http.Request) error {
			if next.URL.Scheme != "https" || len(via) > maxRedirects {
				return http.ErrUseLastResponse
			}
			return nil
		},
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, err
	}
	response, err := client.Do(request)
	if err != nil {
		return nil, err
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode != http.StatusOK {
		return nil, &StatusError{URL: request.URL.Redacted(), Code: response.StatusCode}
	}
	tooLarge := fmt.Errorf("%s: %w", request.URL.Redacted(), ErrTooLarge)
	if response.ContentLength > MaxReplySize {
		return nil, tooLarge
	}
	body, err := io.ReadAll(io.LimitReader(response.Body, MaxReplySize+1))
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", request.URL.Redacted(), err)
	}
	if len(body) > MaxReplySize {
		return nil, tooLarge
	}
	return body, nil
}
