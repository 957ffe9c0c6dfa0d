package fake

import (
	"encoding/json"
	"net/http"
	"strings"
	"testing"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/util/token"
	"github.com/kubeinit/kubeinit/app/util/token/clusterinfo"
)

// Token is a bootstrap token, and Endpoint the server that ClusterInfo names.
const (
	Token    = "abcdef.0123456789abcdef"
	Endpoint = "https://api.example.com:6443"
)

// ClusterInfo returns a handler that serves cluster-info with a CA bundle, signed by some tokens.
// It fails the test if a request carries anything but its path: discovery must send no credential.
func ClusterInfo(t testing.TB, bundle []byte, signers ...string) http.HandlerFunc {
	t.Helper()
	configMap, err := clusterinfo.Info{Server: Endpoint, CA: bundle}.ToConfigMap()
	expect.NoError(t, err)
	for _, text := range signers {
		signer, err := token.Parse(text)
		expect.NoError(t, err)
		expect.NoError(t, clusterinfo.Sign(configMap, signer))
	}
	return func(w http.ResponseWriter, r *http.Request) {
		expect.Equal(t, r.Method+" "+r.RequestURI, "GET /api/v1/namespaces/kube-public/configmaps/cluster-info")
		var headers strings.Builder
		_ = r.Header.Write(&headers)
		expect.Lacks(t, headers.String(), "Authorization", "abcdef")
		_ = json.NewEncoder(w).Encode(configMap)
	}
}
