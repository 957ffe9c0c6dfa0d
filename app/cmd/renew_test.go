package cmd

import (
	"context"
	"errors"
	"net/http"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/gofrs/flock"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/util/host"
)

func TestRenewalRestartsNothingWithoutTheLeaseUnlessTheServerIsDown(t *testing.T) {
	const renew = "certs renew all --restart"
	for name, answer := range map[string]error{
		"401":     apierrors.NewUnauthorized("Unauthorized"),
		"403":     apierrors.NewForbidden(schema.GroupResource{Resource: "nodes"}, "first", errors.New("no")),
		"timeout": context.DeadlineExceeded,
	} {
		t.Run(name, func(t *testing.T) {
			onSimulatedHost(t, runningHost, func(t *testing.T, h *simulatedHost) {
				var stopped int
				h.fault = func(part string, op fake.Op, _ string) error {
					if part == "runtime" && op == fake.Remove {
						stopped++
					}
					if part == "API" {
						return answer
					}
					return nil
				}
				h.refuse("", renew, "Nothing was restarted")
				expect.Equal(t, stopped, 0)
				if name != "timeout" {
					return
				}
				// An API server that itself reports that it is not ready may be restarted, since nothing is lost.
				h.Facts.Fail = func(_ fake.Op, url string) error {
					if stopped == 0 && strings.HasSuffix(url, ":6443/readyz") {
						return &host.StatusError{URL: url, Code: http.StatusInternalServerError}
					}
					return nil
				}
				h.do(renew)
				expect.Equal(t, stopped, 3)
			})
		})
	}
}

func TestRenewalHasADryRun(t *testing.T) {
	onSimulatedHost(t, runningHost, func(t *testing.T, h *simulatedHost) {
		before := h.exact()
		planned := h.do("certs renew scheduler.conf --restart --dry-run")
		expect.Equal(t, planned.stdout, "certificate scheduler.conf would be renewed\n"+dryRunDone)
		expect.Equal(t, planned.changes(), []string{"restart kube-scheduler"})
		expect.Equal(t, h.exact(), before)
	})
}

func TestATimersRunWaitsForTheLock(t *testing.T) {
	for _, command := range []string{"certs renew all --if-expiring 30d --restart", "backup create /backups/ --keep 7"} {
		onSimulatedHost(t, runningHost, func(t *testing.T, h *simulatedHost) {
			h.Disk.Put("/run/systemd", "")
			h.lockPath = filepath.Join(t.TempDir(), "lock")
			other := flock.New(h.lockPath)
			expect.NoError(t, other.Lock())
			h.refuse("", command, "another run is changing this host")

			h.Facts.Env = []string{"INVOCATION_ID=1"}
			time.AfterFunc(time.Minute, func() { _ = other.Unlock() })
			expect.Contains(t, h.do(command).stderr, "waiting for this host's lock")
		})
	}
}
