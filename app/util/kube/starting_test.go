package kube_test

import (
	"io"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

func TestARefusalIsFinalOnlyFromAServerThatHasStarted(t *testing.T) {
	for name, test := range map[string]struct {
		// refusals is how many requests for the object are refused, and readiness what /readyz answers meanwhile.
		refusals, readiness int
		body, want          string
	}{
		"no roles yet":             {3, http.StatusForbidden, "", ""},
		"hooks still running":      {3, http.StatusInternalServerError, "[-]poststarthook/rbac/bootstrap-roles failed", ""},
		"ready, and no access":     {100, http.StatusOK, "ok", "forbidden"},
		"unhealthy, and no access": {100, http.StatusInternalServerError, "[-]kms-providers failed", "forbidden"},
	} {
		t.Run(name, func(t *testing.T) {
			ca := fake.NewCA(t)
			var asked atomic.Int32
			server := fake.Serve(t, ca, func(w http.ResponseWriter, r *http.Request) {
				w.Header().Set("Content-Type", "application/json")
				code, body := http.StatusOK, "{}"
				switch r.URL.Path {
				case "/readyz":
					w.Header().Set("Content-Type", "text/plain")
					code, body = test.readiness, test.body
				case "/api":
					body = `{"versions": ["v1"]}`
				case "/api/v1":
					body = `{"groupVersion": "v1", "resources": [{"name": "configmaps", "kind": "ConfigMap", "namespaced": true}]}`
				case "/api/v1/namespaces/kube-system/configmaps/a":
					if body = `{"apiVersion": "v1", "kind": "ConfigMap"}`; int(asked.Add(1)) <= test.refusals {
						code, body = http.StatusForbidden, `{"apiVersion": "v1", "kind": "Status", "status": "Failure", "code": 403, "reason": "Forbidden", "message": "forbidden"}`
					}
				}
				w.WriteHeader(code)
				_, _ = io.WriteString(w, body)
			})
			factory := kube.NewFactory(func() (*clientcmdapi.Config, error) {
				return kube.NewKubeconfig("c", &clientcmdapi.Cluster{Server: server.URL, CertificateAuthorityData: ca.PEM}, "u", clientcmdapi.NewAuthInfo()), nil
			})
			_, err := (&kube.Cluster{Store: factory.Store(time.Minute)}).Get(t.Context(), &corev1.ConfigMap{ObjectMeta: kube.System("a")})
			expect.Error(t, err, test.want)
		})
	}
}
