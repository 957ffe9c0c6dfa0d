package cmd

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/gofrs/flock"
	"github.com/spf13/cobra"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
)

// decodeOnly decodes stdout into result. It fails unless stdout holds exactly one document, with no unknown field.
func decodeOnly(t *testing.T, o outcome, result output.Result) {
	t.Helper()
	decoder := json.NewDecoder(strings.NewReader(o.stdout))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(result); err != nil {
		t.Fatalf("%v in:\n%s%s", err, o.stdout, o.stderr)
	}
	if _, err := decoder.Token(); !errors.Is(err, io.EOF) {
		t.Fatalf("stdout has more than one document:\n%s", o.stdout)
	}
}

func TestEveryCommandTakesOutput(t *testing.T) {
	var lacking []string
	var walk func(*cobra.Command)
	walk = func(command *cobra.Command) {
		_, works := command.Annotations[runsPhases]
		if (works || !command.HasSubCommands()) && command.Flags().ShorthandLookup("o") == nil {
			lacking = append(lacking, command.Name())
		}
		for _, sub := range command.Commands() {
			walk(sub)
		}
	}
	walk(Tree())
	expect.Equal(t, lacking, names{"agent", "alpha", "bash", "fish", "powershell", "zsh"})
}

func withBackup(t *testing.T) *simulatedHost {
	h := runningHost(t)
	h.do("backup create /root/backup.tar.gz")
	return h
}

// Each command runs as a dry run and then for real. A command that must be idempotent then runs once more.
func TestResultsSayWhetherAnythingChanged(t *testing.T) {
	withToken := func(t *testing.T) *simulatedHost {
		h := runningHost(t)
		h.do("token create zyxwvu.0123456789abcdef --kubeconfig " + kubeinit.AdminKubeconfig)
		return h
	}
	withTimer := func(t *testing.T) *simulatedHost {
		h := runningHost(t)
		h.do("certs auto-renew enable")
		return h
	}
	mirrored := func(t *testing.T) *simulatedHost {
		h := freshHost(t)
		h.mirrors = true
		h.run(simulatedInit, "init")
		return h
	}
	moved := func(t *testing.T) *simulatedHost {
		h := runningHost(t)
		h.Facts.Addresses[0] = h.Facts.Addresses[0].Next().Next().Next()
		return h
	}
	const admin = " --kubeconfig " + kubeinit.AdminKubeconfig
	for _, c := range []struct {
		line, config, kind string
		host               func(*testing.T) *simulatedHost
		result             func() output.Result
		converges          bool
	}{
		{"init", simulatedInit, "InitResult", freshHost, newOf[output.InitResult], true},
		{"init phase certs all", simulatedInit, "InitResult", freshHost, newOf[output.InitResult], true},
		{"join", simulatedWorker, "JoinResult", joiningHost, newOf[output.JoinResult], true},
		{"reset --force", "", "ResetResult", runningHost, newOf[output.ResetResult], true},
		{"apply --yes", simulatedChange, "ApplyResult", runningHost, newOf[output.ApplyResult], true},
		{"upgrade apply v1.34.4 --yes --ignore-preflight-errors=all --force", "", "UpgradeResult", mirrored, newOf[output.UpgradeResult], true},
		{"certs renew all --restart", "", "RenewResult", runningHost, newOf[output.RenewResult], false},
		{"certs generate-csr", simulatedInit, "CSRResult", freshHost, newOf[output.CSRResult], true},
		{"certs rotate-ca trust --yes", "", "RotationResult", runningHost, newOf[output.RotationResult], true},
		{"certs auto-renew enable", "", "TimerStatus", runningHost, newOf[output.TimerStatus], true},
		{"certs auto-renew disable", "", "TimerStatus", withTimer, newOf[output.TimerStatus], true},
		{"backup schedule enable /root/backups", "", "TimerStatus", runningHost, newOf[output.TimerStatus], true},
		{"backup create /root/backups/", "", "Backup", runningHost, newOf[output.Backup], false},
		{"backup restore /root/backup.tar.gz --yes", "", "RestoreResult", withBackup, newOf[output.RestoreResult], false},
		{"node readdress --yes", "", "ReaddressResult", moved, newOf[output.ReaddressResult], true},
		{"node remove worker --ignore-preflight-errors=all" + admin, "", "NodeRemoveResult", withWorker, newOf[output.NodeRemoveResult], false},
		{"token create" + admin, "", "BootstrapToken", runningHost, newOf[output.CreatedToken], false},
		{"token delete zyxwvu" + admin, "", "TokenDeleteResult", withToken, newOf[output.TokenDeleteResult], false},
	} {
		t.Run(c.line, func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				h := c.host(t)
				run := func(more string) output.Operation {
					o := h.run(c.config, strings.Fields(c.line+" -o json "+more)...)
					decodeOnly(t, o, c.result())
					var common output.Operation
					expect.NoError(t, output.Decode([]byte(o.stdout), &common))
					expect.Equal(t, common.Kind, c.kind)
					expect.Equal(t, common.Changed, len(common.Changes) > 0)
					return common
				}
				before := h.exact()
				planned := run("--dry-run")
				expect.Equal(t, []bool{planned.DryRun, planned.Changed}, []bool{true, true})
				expect.Equal(t, h.exact(), before)
				made := run("")
				expect.Equal(t, []bool{made.DryRun, made.Changed}, []bool{false, true})
				if c.converges {
					expect.Equal(t, run("").Changes, []output.Change{})
				}
			})
		})
	}
}

func newOf[T any, P interface {
	*T
	output.Result
}]() output.Result {
	return P(new(T))
}

func TestReportsChangeNothing(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		h := withBackup(t)
		before := h.exact()
		for line, result := range map[string]output.Result{
			"node status": &output.NodeStatus{}, "doctor": &output.DoctorReport{}, "diff": &output.Difference{}, "config explain": &output.Explanation{},
			"backup verify /root/backup.tar.gz": &output.Backup{}, "backup schedule status": &output.TimerStatus{}, "certs rotate-ca status": &output.RotationStatus{},
			"certs renew all --if-expiring 2d --restart": &output.RenewResult{}, "upgrade diff v1.34.4": &output.Document{}, "token generate": &output.Document{},
			"config print init-defaults": &output.Document{}, "kubeconfig user --client-name alice": &output.Document{},
			"init phase addon coredns --print-manifest": &output.Document{},
		} {
			decodeOnly(t, h.try(nil, "", strings.Fields(line+" -o json")...), result)
			if header := result.GetHeader(); header.Changed || header.APIVersion != output.APIVersion || header.Kind == output.KindError {
				t.Errorf("%s prints %+v", line, header)
			}
		}
		expect.Equal(t, h.exact(), before)
	})
}

func TestFailuresAreErrorDocuments(t *testing.T) {
	prepared := func(host func(*testing.T) *simulatedHost, prepare func(*testing.T, *simulatedHost)) func(*testing.T) *simulatedHost {
		return func(t *testing.T) *simulatedHost {
			h := host(t)
			prepare(t, h)
			return h
		}
	}
	oneCPU := prepared(freshHost, func(_ *testing.T, h *simulatedHost) { h.Facts.Cores = 1 })
	notRoot := prepared(runningHost, func(_ *testing.T, h *simulatedHost) { h.Facts.Root = false })
	unfinished := prepared(freshHost, func(_ *testing.T, h *simulatedHost) {
		h.dieAt(kubeinit.ManifestPath(kubeinit.Scheduler), simulatedInit, "init")
	})
	locked := prepared(runningHost, func(t *testing.T, h *simulatedHost) {
		h.Disk.Put("/run/systemd", "")
		h.lockPath = filepath.Join(t.TempDir(), "lock")
		lock := flock.New(h.lockPath)
		expect.NoError(t, lock.Lock())
		t.Cleanup(func() { _ = lock.Unlock() })
	})
	interrupted := prepared(freshHost, func(t *testing.T, h *simulatedHost) {
		var cancel context.CancelFunc
		h.ctx, cancel = context.WithCancel(t.Context())
		h.once(fake.Write, kubeinit.ManifestPath(kubeinit.APIServer), func() error { cancel(); return nil })
	})
	offline := prepared(runningHost, func(_ *testing.T, h *simulatedHost) {
		h.fault = func(part string, _ fake.Op, _ string) error { return map[string]error{"API": errInjected}[part] }
	})
	refused := prepared(runningHost, func(_ *testing.T, h *simulatedHost) {
		h.fault = func(part string, _ fake.Op, _ string) error {
			return map[string]error{"API": apierrors.NewUnauthorized("the certificate is revoked")}[part]
		}
	})
	noRoomForBundle := prepared(runningHost, func(_ *testing.T, h *simulatedHost) {
		h.once(fake.Write, "/root/report.tar.gz", func() error { return errInjected })
	})
	diskFull := prepared(freshHost, func(_ *testing.T, h *simulatedHost) {
		h.once(fake.Write, "/etc/kubernetes/pki/apiserver.crt", func() error { return errInjected })
	})
	for _, c := range []struct {
		line, config      string
		host              func(*testing.T) *simulatedHost
		reason            output.Reason
		phase, cause, fix string
		changed           bool
	}{
		{"init --no-such-flag", "", freshHost, output.ReasonInvalidArgument, "", "--no-such-flag", "--help", false},
		{"reset surplus", "", freshHost, output.ReasonInvalidArgument, "", "surplus", "--help", false},
		{"upgrade apply", "", runningHost, output.ReasonInvalidArgument, "", "name the version", "upgrade plan", false},
		{"init --service-cidr nonsense", "", freshHost, output.ReasonInvalidConfiguration, "", "networking.serviceSubnet", "config validate", false},
		{"init", simulatedInit, oneCPU, output.ReasonPreflightFailed, "preflight", "[ERROR NumCPU]", "re-run the same command.\nTo continue anyway, add --ignore-preflight-errors=NumCPU", false},
		{"init --scheduler-extra-args broken=true", simulatedInit, freshHost, output.ReasonComponentFailed, "wait-control-plane/scheduler", "unknown flag: --broken", "no reset is needed", true},
		{"init", simulatedInit, diskFull, output.ReasonFailed, "certs/apiserver", errInjected.Error(), "no reset is needed", true},
		{"init", simulatedInit, interrupted, output.ReasonInterrupted, "", "signal", "re-run", true},
		{"apply", "", freshHost, output.ReasonNotANode, "", "not a node", "init or join", false},
		{"apply", "", notRoot, output.ReasonPermissionDenied, "", "needs root", "sudo", false},
		{"apply", "", unfinished, output.ReasonOperationUnfinished, "", "kubeinit init", "run it again", false},
		{"apply", "", offline, output.ReasonClusterUnreachable, "", errInjected.Error(), "kubeinit doctor", false},
		{"apply", "", refused, output.ReasonPermissionDenied, "", "revoked", "kubeinit doctor", false},
		{"doctor --bundle /root/report.tar.gz", "", noRoomForBundle, output.ReasonFailed, "", errInjected.Error(), "re-run", false},
		{"reset --force", "", locked, output.ReasonLocked, "", "another run", "wait", false},
		{"reset", "", runningHost, output.ReasonNotConfirmed, "", "nothing was changed", "--force", false},
		{"token create --print-join-command", "", freshHost, output.ReasonNotAControlPlane, "", "admin.conf", "--kubeconfig", false},
		{"certs renew all", "", freshHost, output.ReasonNotAControlPlane, "", "holds none", "--cert-dir", false},
		{"token delete nosuch --kubeconfig " + kubeinit.AdminKubeconfig, "", runningHost, output.ReasonNotFound, "", "not found", "--help", false},
	} {
		t.Run(string(c.reason)+" "+c.line, func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				o := c.host(t).refuse(c.config, c.line+" -o json")
				decodeOnly(t, o, &output.Error{})
				got, isError := errors.AsType[*output.Error](output.Decode([]byte(o.stdout), &output.Header{}))
				if !isError || got.Reason != c.reason || got.Phase != c.phase || got.Changed != c.changed {
					t.Fatalf("want %s in phase %q with changed %t, got:\n%s", c.reason, c.phase, c.changed, o.stdout)
				}
				expect.Contains(t, got.Cause, c.cause)
				expect.Contains(t, got.Fix, c.fix)
				for line := range strings.Lines(got.Fix) {
					if strings.Contains(got.Cause, strings.TrimSpace(line)) {
						t.Errorf("the cause repeats the fix: %s", got.Cause)
					}
				}
				expect.Equal(t, slices.Contains(got.Checks, "NumCPU"), c.reason == output.ReasonPreflightFailed)
			})
		})
	}
}

func TestDocumentsLeakNoSecretFromAnError(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		const secret = "0123456789abcdef"
		h := freshHost(t)
		h.once(fake.Write, "/etc/kubernetes/pki/ca.key", func() error { return errors.New("cannot use abcdef." + secret) })
		o := h.refuse(simulatedInit, "init -o json", "cannot use")
		if expect.Contains(t, o.stdout, "cannot use"); strings.Contains(o.stdout, secret) {
			t.Errorf("the token is in:\n%s", o.stdout)
		}
	})
}

// Scripts read a field from each document that these commands print, and would mistake an Error for an entry.
func TestKubeadmsListingsPrintNothingWhenTheyFail(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		h := freshHost(t)
		for _, line := range (names{"token list --no-such-flag", "upgrade plan", "certs check-expiration", "config images list --config " + os.DevNull}) {
			expect.Equal(t, h.refuse("", line+" -o json", "error:").stdout, "")
		}
	})
}

func TestAFailedDryRunListsNoChangeAsMade(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		h := freshHost(t)
		h.Disk.Put("/etc/kubernetes/pki/sa.pub", "damaged")
		var failure output.Error
		o := h.refuse(simulatedInit, "init --dry-run -o json", "sa.pub")
		decodeOnly(t, o, &failure)
		expect.Contains(t, o.stderr, "/etc/kubernetes/pki/ca.key")
		expect.Equal(t, failure.Changes, nil)
	})
}

func TestARestartIsNeededOnlyForWhatAComponentHolds(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		h := runningHost(t)
		for line, want := range map[string]bool{"admin.conf": false, "scheduler.conf": true, "all --restart": false} {
			var result output.RenewResult
			decodeOnly(t, h.run("", strings.Fields("certs renew -o json "+line)...), &result)
			expect.Equal(t, result.RestartNeeded, want)
		}
	})
}

func TestAResultHoldsNoNewFilesContent(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		var result output.RestoreResult
		decodeOnly(t, withBackup(t).run("", strings.Fields("backup restore /root/backup.tar.gz --yes -o json")...), &result)
		created := slices.DeleteFunc(result.Changes, func(c output.Change) bool { return c.Action != output.ActionCreate })
		if len(created) == 0 || slices.ContainsFunc(created, func(c output.Change) bool { return c.Diff != "" }) {
			t.Errorf("the restore has created %+v", created)
		}
	})
}
