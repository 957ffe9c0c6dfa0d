package kube_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/pki"
)

// apiServer serves the discovery of ConfigMaps, and leaves requests for them to handler.
func apiServer(t *testing.T, ca *pki.CA, handler http.HandlerFunc) string {
	discovery := data{
		"/api":    `{"kind": "APIVersions", "versions": ["v1"]}`,
		"/apis":   `{"kind": "APIGroupList"}`,
		"/readyz": "ok",
		"/api/v1": `{"kind": "APIResourceList", "groupVersion": "v1", "resources": [{"name": "configmaps", "kind": "ConfigMap", "namespaced": true}]}`,
	}
	return fake.Serve(t, ca, func(w http.ResponseWriter, r *http.Request) {
		// An idle connection would keep a bubble's clock from moving.
		w.Header().Set("Connection", "close")
		w.Header().Set("Content-Type", "application/json")
		switch {
		case r.Header.Get("Authorization") != "Bearer "+fake.Token:
			w.WriteHeader(http.StatusUnauthorized)
		case discovery[r.URL.Path] != "":
			_, _ = io.WriteString(w, discovery[r.URL.Path])
		default:
			handler(w, r)
		}
	}).URL
}

func connect(server string, ca *pki.CA, bearer string) *kube.Cluster {
	return &kube.Cluster{Store: kube.NewFactory(func() (*clientcmdapi.Config, error) {
		return kube.NewKubeconfig("c", &clientcmdapi.Cluster{Server: server, CertificateAuthorityData: ca.PEM}, "u", &clientcmdapi.AuthInfo{Token: bearer}), nil
	}).Store(time.Minute)}
}

func TestServerRepeatsOnlyWhatMaySucceedLater(t *testing.T) {
	for name, c := range map[string]struct {
		// codes answer the first attempts; later ones succeed.
		codes     []int
		bearer    string
		untrusted bool
		attempts  int32
		want      string
	}{
		"a server that is starting": {[]int{503, 429, 404}, fake.Token, false, 4, ""},
		"forbidden":                 {[]int{403}, fake.Token, false, 1, "create ConfigMap kube-system/c"},
		"wrong credentials":         {nil, "another", false, 0, "credentials"},
		"another CA":                {nil, fake.Token, true, 0, "unknown authority"},
	} {
		t.Run(name, func(t *testing.T) {
			var attempts atomic.Int32
			ca := fake.NewCA(t)
			server := apiServer(t, ca, func(w http.ResponseWriter, r *http.Request) {
				body, _ := io.ReadAll(r.Body)
				if n := int(attempts.Add(1)); n <= len(c.codes) {
					w.WriteHeader(c.codes[n-1])
					return
				}
				_, _ = w.Write(body)
			})
			if c.untrusted {
				ca = fake.NewCA(t)
			}
			synctest.Test(t, func(t *testing.T) {
				ctx, events := fake.Record(t.Context())
				err := connect(server, ca, c.bearer).Create(ctx, configMap("c", data{"key": "hunter2"}))
				expect.Error(t, err, c.want)
				expect.Equal(t, attempts.Load(), c.attempts)
				expect.Lacks(t, fmt.Sprint(err)+events.Text(event.Traced), "gave up", "hunter2", "abcdef")
			})
		})
	}
}

func TestListFetchesEveryPage(t *testing.T) {
	ca := fake.NewCA(t)
	server := apiServer(t, ca, func(w http.ResponseWriter, r *http.Request) {
		page := r.URL.Query().Get("continue")
		fmt.Fprintf(w, `{"apiVersion": "v1", "kind": "ConfigMapList", "metadata": {"continue": %q}, "items": [{"metadata": {"name": "page%s"}}]}`, data{"": "2", "2": "3"}[page], page)
	})
	listed, err := kube.List[corev1.ConfigMap](t.Context(), connect(server, ca, fake.Token), "kube-system", metav1.ListOptions{})
	expect.NoError(t, err)
	expect.Equal(t, len(listed), 3)
	expect.Equal(t, listed[2].Name, "page3")
}

func TestACancelledRunAsksNothingEvenOfDiscovery(t *testing.T) {
	ca := fake.NewCA(t)
	server := fake.Serve(t, ca, func(_ http.ResponseWriter, r *http.Request) { t.Errorf("%s was asked for", r.URL) })
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := connect(server.URL, ca, fake.Token).Get(ctx, configMap("c", nil))
	expect.Error(t, err, "context canceled")
}
