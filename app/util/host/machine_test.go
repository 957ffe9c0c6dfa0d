package host_test

import (
	"net/http"
	"testing"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/util/host"
)

func TestProbeNamesTheFailingChecks(t *testing.T) {
	server := fake.Serve(t, fake.NewCA(t), func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/readyz" {
			http.Error(w, "[+]ping ok\n[-]etcd failed: reason withheld\n[-]informer-sync failed", http.StatusInternalServerError)
		}
	})
	machine := host.Real().Machine
	expect.NoError(t, machine.Probe(t.Context(), server.URL+"/livez"))
	expect.Error(t, machine.Probe(t.Context(), server.URL+"/readyz"), "/readyz answers 500 (etcd, informer-sync)")
}
