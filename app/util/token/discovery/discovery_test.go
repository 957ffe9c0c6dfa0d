package discovery

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/util/pki"
	"github.com/kubeinit/kubeinit/app/util/token"
	"github.com/kubeinit/kubeinit/app/util/token/clusterinfo"
)

func pinOf(t testing.TB, ca *pki.CA) clusterinfo.Pin {
	pins, err := clusterinfo.Info{CA: ca.PEM}.Pins()
	expect.NoError(t, err)
	return pins[0]
}

func requestTo(t testing.TB, server *httptest.Server, pins ...clusterinfo.Pin) Request {
	parsed, err := token.Parse(fake.Token)
	expect.NoError(t, err)
	return Request{Endpoint: server.Listener.Addr().String(), Token: parsed, Pins: pins}
}

func TestByToken(t *testing.T) {
	ca, other := fake.NewCA(t), fake.NewCA(t)
	pin, otherPin, both := pinOf(t, ca), pinOf(t, other), slices.Concat(ca.PEM, other.PEM)
	type pins = []clusterinfo.Pin
	for name, c := range map[string]struct {
		serverCA *pki.CA
		bundle   []byte
		signer   string
		pins     pins
		skipPins bool
		want     string
	}{
		"right pin":                        {ca, ca.PEM, fake.Token, pins{pin}, false, ""},
		"the second of two pins":           {ca, ca.PEM, fake.Token, pins{otherPin, pin}, false, ""},
		"a pinned server vouches for a CA": {ca, both, fake.Token, pins{pin}, false, ""},
		"two CAs, both pinned":             {other, both, fake.Token, pins{pin, otherPin}, false, ""},
		"no pin, as asked":                 {other, ca.PEM, fake.Token, nil, true, ""},
		"no pin":                           {ca, ca.PEM, fake.Token, nil, false, "needs a CA pin"},
		"wrong pin":                        {ca, ca.PEM, fake.Token, pins{otherPin}, false, "its own is " + pin.String()},
		"a given pin is never skipped":     {ca, ca.PEM, fake.Token, pins{otherPin}, true, "matches none"},
		"wrong secret":                     {ca, ca.PEM, "abcdef.zzzzzzzzzzzzzzzz", pins{pin}, false, clusterinfo.ErrBadSignature.Error()},
		"unsigned":                         {ca, ca.PEM, "zzzzzz.0123456789abcdef", nil, true, clusterinfo.ErrNotSigned.Error()},
		"no CA":                            {ca, nil, fake.Token, nil, true, "read the cluster's CA"},
		"a copy on another server":         {other, ca.PEM, fake.Token, pins{pin}, false, "no pinned CA has signed"},
		"an unpinned CA beside the pinned": {other, both, fake.Token, pins{pin}, false, "no pinned CA has signed"},
	} {
		t.Run(name, func(t *testing.T) {
			request := requestTo(t, fake.Serve(t, c.serverCA, fake.ClusterInfo(t, c.bundle, c.signer)), c.pins...)
			request.UnsafeSkipPins = c.skipPins
			info, err := ByToken(t.Context(), request)
			expect.Error(t, err, c.want)
			want := clusterinfo.Info{}
			if err == nil {
				want = clusterinfo.Info{Server: fake.Endpoint, CA: c.bundle}
			}
			expect.Equal(t, info, want)
		})
	}
}

func TestByTokenWantsTheSameAnswerTwice(t *testing.T) {
	ca := fake.NewCA(t)
	answers := []http.HandlerFunc{fake.ClusterInfo(t, slices.Concat(ca.PEM, fake.NewCA(t).PEM), fake.Token), fake.ClusterInfo(t, ca.PEM, fake.Token)}
	var asked atomic.Int32
	server := fake.Serve(t, ca, func(w http.ResponseWriter, r *http.Request) { answers[asked.Add(1)-1](w, r) })
	_, err := ByToken(t.Context(), requestTo(t, server, pinOf(t, ca)))
	expect.Error(t, err, "differs between")
}

func TestByTokenGivesBothTimesOfAClockThatIsBehind(t *testing.T) {
	ca := fake.NewCA(t)
	request := requestTo(t, fake.Serve(t, ca, fake.ClusterInfo(t, ca.PEM, fake.Token)), pinOf(t, ca))
	request.Now = func() time.Time { return time.Unix(0, 0) }
	_, err := ByToken(t.Context(), request)
	expect.Error(t, err, "1970-01-01T00:00:00Z, but the cluster's CA is only valid from "+ca.Cert.NotBefore.Format(time.RFC3339))
}

func TestOversizedRepliesAreRefusedBeforeTheyEnd(t *testing.T) {
	for name, begin := range map[string]func(http.ResponseWriter){
		"announced": func(w http.ResponseWriter) { w.Header().Set("Content-Length", strconv.Itoa(MaxReplySize+1)) },
		"streamed":  func(w http.ResponseWriter) { _, _ = w.Write(make([]byte, MaxReplySize+1)) },
	} {
		t.Run(name, func(t *testing.T) {
			server := fake.Serve(t, fake.NewCA(t), func(w http.ResponseWriter, r *http.Request) {
				begin(w)
				_ = http.NewResponseController(w).Flush()
				<-r.Context().Done()
			})
			_, err := ByToken(t.Context(), requestTo(t, server, clusterinfo.Pin{}))
			expect.Error(t, err, ErrTooLarge.Error())
		})
	}
}

func TestRedirects(t *testing.T) {
	ca := fake.NewCA(t)
	plain := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { t.Error("a redirect to HTTP was followed") }))
	defer plain.Close()
	server := fake.Serve(t, ca, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/file" {
			_, _ = io.WriteString(w, "content")
			return
		}
		http.Redirect(w, r, cmp.Or(map[string]string{"/plain": plain.URL, "/loop": "/loop"}[r.URL.Path], "/file"), http.StatusFound)
	})
	_, err := ByToken(t.Context(), requestTo(t, server, pinOf(t, ca)))
	expect.Error(t, err, "answered 302")

	roots := x509.NewCertPool()
	roots.AddCert(ca.Cert)
	for path, want := range map[string]string{"/moved": "", "/plain": "answered 302", "/loop": "answered 302"} {
		data, err := get(t.Context(), server.URL+path, &tls.Config{RootCAs: roots}, 3)
		expect.Error(t, err, want)
		expect.Equal(t, string(data) == "content", want == "")
	}
}

func TestDownloadVerifiesTheServer(t *testing.T) {
	server := fake.Serve(t, fake.NewCA(t), func(http.ResponseWriter, *http.Request) {})
	_, err := Download(t.Context(), server.URL)
	expect.Error(t, err, "failed to verify certificate")
}

// FuzzByToken serves data as the whole reply, or as a kubeconfig that a holder of the token has signed.
func FuzzByToken(f *testing.F) {
	ca := fake.NewCA(f)
	genuine, err := clusterinfo.Info{Server: fake.Endpoint, CA: ca.PEM}.ToConfigMap()
	expect.NoError(f, err)
	for _, seed := range []string{
		genuine.Data["kubeconfig"], "", "null", "<html>", `{"data":7}`, `{"data":{"kubeconfig":"a","jws-kubeconfig-abcdef":".."}}`,
		"clusters: [null]", "clusters: [{cluster: {certificate-authority-data: AAAA}}]", "a: &a [*a]", "kind: Pod\napiVersion: v1",
	} {
		f.Add(seed, false)
		f.Add(seed, true)
	}
	var reply atomic.Pointer[[]byte]
	server := fake.Serve(f, ca, func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(*reply.Load()) })
	request := requestTo(f, server, pinOf(f, ca))
	f.Fuzz(func(t *testing.T, data string, signed bool) {
		body := []byte(data)
		if configMap := (&corev1.ConfigMap{Data: map[string]string{"kubeconfig": data}}); signed && clusterinfo.Sign(configMap, request.Token) == nil {
			body, _ = json.Marshal(configMap)
		}
		reply.Store(&body)
		info, err := ByToken(t.Context(), request)
		switch {
		case signed && data == genuine.Data["kubeconfig"]:
			expect.NoError(t, err)
		case err != nil:
			expect.Equal(t, info, clusterinfo.Info{})
		case !signed || info.CheckPins(request.Pins) != nil:
			t.Errorf("discovery accepted %q", body)
		}
	})
}
