package cmd

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/phases/timer"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// releasedOutputs print each kind of output.kubeinit/v1, in a situation that fills its optional fields and its lists.
func releasedOutputs() map[string]func(*testing.T) outcome {
	edited := func(t *testing.T) *simulatedHost {
		h := withWorker(t)
		manifest := kubeinit.ManifestPath(kubeinit.Scheduler)
		h.Disk.Put(manifest, strings.Replace(h.Disk.Text(manifest), "--leader-elect=true", "--leader-elect=false", 1))
		return h
	}
	// Run one phase and replace its certificate, so that the full run reports a change with a reason.
	damaged := func(h *simulatedHost) *simulatedHost {
		h.run(simulatedInit, "init", "phase", "certs", "all")
		h.Disk.Put("/etc/kubernetes/pki/apiserver.crt", h.Disk.Text("/etc/kubernetes/pki/front-proxy-client.crt"))
		return h
	}
	return map[string]func(*testing.T) outcome{
		"InitResult": func(t *testing.T) outcome {
			return damaged(freshHost(t)).run(simulatedInit, "init", "--upload-certs", "-o", "json")
		},
		"JoinResult":  func(t *testing.T) outcome { return joiningHost(t).run(simulatedWorker, "join", "-o", "json") },
		"Difference":  func(t *testing.T) outcome { return edited(t).try(nil, simulatedChange, "diff", "-o", "json") },
		"ApplyResult": func(t *testing.T) outcome { return edited(t).run(simulatedChange, "apply", "--yes", "-o", "json") },
		"Backup": func(t *testing.T) outcome {
			h := freshHost(t)
			h.Disk.Put("/root/patches/etcd.yaml", "metadata: {labels: {patched: here}}")
			h.run(simulatedInit, "init", "--patches", "/root/patches")
			return h.run("", "backup", "create", "/root/backup.tar.gz", "-o", "json")
		},
		"RotationStatus": func(t *testing.T) outcome {
			return rotatedUpTo()(t).run("", "certs", "rotate-ca", "status", "-o", "json")
		},
		"TimerStatus": func(t *testing.T) outcome {
			h := runningHost(t)
			h.run("", "certs", "auto-renew", "enable")
			h.Systemd.Set(timer.Renewal+".timer", host.Unit{Enabled: true, Running: true, NextRun: "Sun 2000-01-02 03:00:00 UTC"})
			h.Systemd.Set(timer.Renewal+".service", host.Unit{Crashed: true, Invocation: "last"}, "error: the disk is full")
			return h.try(nil, "", "certs", "auto-renew", "status", "-o", "json")
		},
		"AddonResult": func(t *testing.T) outcome {
			manifest := filepath.Join(t.TempDir(), "addon.yaml")
			expect.NoError(t, os.WriteFile(manifest, []byte("apiVersion: v1\nkind: ConfigMap\nmetadata: {name: addon, namespace: default}\n"), 0o600))
			return runningHost(t).run("", "addon", "apply", manifest, "--kubeconfig", kubeinit.AdminKubeconfig, "-o", "json")
		},
		"Explanation": func(t *testing.T) outcome {
			return freshHost(t).run("", "config", "explain", "--pod-network-cidr", "192.0.0.0/16", "-o", "json")
		},
		"DoctorReport": func(t *testing.T) outcome { return runningHost(t).try(nil, "", "doctor", "-o", "json") },
	}
}

// jsonFields returns a line such as ".changes[].what is string" for each value in a document, and the document's type and version.
func jsonFields(t *testing.T, data []byte) map[string]bool {
	t.Helper()
	var document map[string]any
	expect.NoError(t, json.Unmarshal(data, &document))
	fields := map[string]bool{fmt.Sprint(document["apiVersion"], " ", document["kind"]): true}
	var walk func(path string, value any)
	walk = func(path string, value any) {
		fields[fmt.Sprintf("%s is %T", path, value)] = true
		switch value := value.(type) {
		case map[string]any:
			for name, field := range value {
				walk(path+"."+name, field)
			}
		case []any:
			for _, item := range value {
				walk(path+"[]", item)
			}
		}
	}
	walk("", document)
	return fields
}

func TestReleasedOutputKeepsItsFields(t *testing.T) {
	for kind, produce := range releasedOutputs() {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				printed := produce(t)
				if printed.stdout == "" {
					t.Fatalf("nothing is printed:\n%s", printed.stderr)
				}
				current := jsonFields(t, []byte(printed.stdout))
				for _, field := range slices.Sorted(maps.Keys(jsonFields(t, readReleased(t, "output/"+kind+".json")))) {
					if !current[field] {
						t.Errorf("the release printed this, and today's code does not: %s", field)
					}
				}
			})
		})
	}
}
