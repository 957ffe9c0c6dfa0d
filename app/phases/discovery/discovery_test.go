package discovery

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/pki"
	"github.com/kubeinit/kubeinit/app/util/token/clusterinfo"
)

const timeout = 10 * time.Second

func withToken(t *testing.T, server *httptest.Server, pinned ...*pki.CA) v1beta4.Discovery {
	settings := &v1beta4.BootstrapTokenDiscovery{Token: fake.Token, APIServerEndpoint: server.Listener.Addr().String()}
	for _, ca := range pinned {
		pins, err := clusterinfo.Info{CA: ca.PEM}.Pins()
		expect.NoError(t, err)
		settings.CACertHashes = append(settings.CACertHashes, pins[0].String())
	}
	return v1beta4.Discovery{BootstrapToken: settings, TLSBootstrapToken: fake.Token}
}

func withFile(t *testing.T, h *fake.Host, server string, ca []byte, user *clientcmdapi.AuthInfo) v1beta4.Discovery {
	data, err := clientcmd.Write(*kube.NewKubeconfig("c", &clientcmdapi.Cluster{Server: server, CertificateAuthorityData: ca}, "u", user))
	expect.NoError(t, err)
	h.Disk.Put("/discovery.conf", string(data))
	return v1beta4.Discovery{File: &v1beta4.FileDiscovery{KubeConfigPath: "/discovery.conf"}}
}

func answer(code int) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(code) }
}

// inSequence gives each answer once, and the last for ever.
func inSequence(answers ...http.HandlerFunc) http.HandlerFunc {
	var asked atomic.Int32
	return func(w http.ResponseWriter, r *http.Request) { answers[min(int(asked.Add(1)), len(answers))-1](w, r) }
}

func TestDiscoverByToken(t *testing.T) {
	ca, other := fake.NewCA(t), fake.NewCA(t)
	signed, unsigned, otherSecret := fake.ClusterInfo(t, ca.PEM, fake.Token), fake.ClusterInfo(t, ca.PEM), fake.ClusterInfo(t, ca.PEM, "abcdef.zzzzzzzzzzzzzzzz")
	for name, c := range map[string]struct {
		handler http.HandlerFunc
		pinned  *pki.CA
		skew    time.Duration
		want    string
		waits   bool
	}{
		"a worker started before init":  {inSequence(answer(503), answer(403), answer(404), unsigned, signed), ca, 0, "", false},
		"a signature about to be fresh": {inSequence(otherSecret, otherSecret, signed), ca, 0, "", false},
		"wrong secret":                  {otherSecret, ca, 0, "the secret of token abcdef is wrong, or the server", false},
		"wrong pin":                     {signed, other, 0, "its own is sha256:", false},
		"another cluster's server":      {fake.ClusterInfo(t, other.PEM, fake.Token), other, 0, "no pinned CA", false},
		"clock behind":                  {signed, ca, -2 * 365 * 24 * time.Hour, "set the clock", false},
		"unknown token":                 {unsigned, ca, 0, "token abcdef is unknown to it or has expired", true},
	} {
		t.Run(name, func(t *testing.T) {
			settings := withToken(t, fake.Serve(t, ca, c.handler), c.pinned)
			synctest.Test(t, func(t *testing.T) {
				h := fake.NewHost()
				h.Facts.Skew = c.skew
				ctx, events := fake.Record(t.Context())
				start := time.Now()
				found, err := Discover(ctx, h.Host, settings, timeout)
				expect.Error(t, err, c.want)
				expect.Equal(t, time.Since(start) >= timeout, c.waits)
				expect.Lacks(t, fmt.Sprint(err), "0123456789abcdef")
				if c.waits {
					expect.Contains(t, events.Text(event.Waiting), c.want)
				}
				if err == nil {
					cluster, user := kube.Current(found)
					expect.Equal(t, []string{cluster.Server, string(cluster.CertificateAuthorityData), user.Token}, []string{fake.Endpoint, string(ca.PEM), fake.Token})
				}
			})
		})
	}
}

func TestDiscoverByFile(t *testing.T) {
	ca, other := fake.NewCA(t), fake.NewCA(t)
	both := slices.Concat(ca.PEM, other.PEM)
	for name, c := range map[string]struct {
		handler        http.HandlerFunc
		fileCA, wantCA []byte
		token, want    string
	}{
		"the cluster has a newer bundle": {fake.ClusterInfo(t, both), ca.PEM, both, fake.Token, ""},
		"cluster-info is closed":         {answer(401), ca.PEM, ca.PEM, fake.Token, ""},
		"cluster-info holds no CA":       {fake.ClusterInfo(t, nil), ca.PEM, ca.PEM, fake.Token, ""},
		"another CA":                     {answer(200), other.PEM, nil, fake.Token, "unknown authority"},
		"no CA":                          {answer(200), nil, nil, fake.Token, "holds no CA"},
		"no credentials":                 {answer(401), ca.PEM, nil, "", "--tls-bootstrap-token"},
	} {
		t.Run(name, func(t *testing.T) {
			server := fake.Serve(t, ca, c.handler)
			synctest.Test(t, func(t *testing.T) {
				h := fake.NewHost()
				found, err := Discover(t.Context(), h.Host, withFile(t, h, server.URL+"/", c.fileCA, &clientcmdapi.AuthInfo{Token: c.token}), timeout)
				expect.Error(t, err, c.want)
				expect.Lacks(t, fmt.Sprint(err), "gave up")
				if err == nil {
					cluster, user := kube.Current(found)
					expect.Equal(t, []string{string(cluster.CertificateAuthorityData), user.Token}, []string{string(c.wantCA), c.token})
				}
			})
		})
	}
}

func TestCheckSameClusterNeedsNoValidToken(t *testing.T) {
	ca, other, h := fake.NewCA(t), fake.NewCA(t), fake.NewHost()
	server := fake.Serve(t, ca, answer(http.StatusForbidden))
	for want, settings := range map[string]v1beta4.Discovery{
		"matches none of the given pins":    withToken(t, server, ca),
		"has another CA":                    withToken(t, server),
		"the discovery file has another CA": withFile(t, h, server.URL, ca.PEM, &clientcmdapi.AuthInfo{}),
	} {
		synctest.Test(t, func(t *testing.T) {
			expect.NoError(t, CheckSameCluster(t.Context(), h.Host, settings, ca.PEM, timeout))
			expect.Error(t, CheckSameCluster(t.Context(), h.Host, settings, other.PEM, timeout), want)
		})
	}
}
