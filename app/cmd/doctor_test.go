package cmd

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// diagnosis runs doctor, and returns a line "NAME STATUS: DETAIL" for each check whose name starts with prefix.
func (h *simulatedHost) diagnosis(prefix string) string {
	var report output.DoctorReport
	expect.NoError(h.cluster.t, json.Unmarshal([]byte(h.try(nil, "", "doctor", "-o", "json").stdout), &report))
	var text strings.Builder
	for _, check := range report.Checks {
		if strings.HasPrefix(check.Name, prefix) {
			fmt.Fprintf(&text, "%s %s: %s\n", check.Name, check.Status, check.Detail)
		}
	}
	return text.String()
}

func (h *simulatedHost) setNodeStatus(name, status string) {
	node := kube.Ref{Kind: corev1.SchemeGroupVersion.WithKind("Node"), Name: name}
	_, err := h.cluster.store.Patch(h.cluster.t.Context(), node, []byte(`{"status": `+status+`}`))
	expect.NoError(h.cluster.t, err)
}

// healthyHost is a control plane on which doctor finds no failure.
func healthyHost(t *testing.T) *simulatedHost {
	h := runningHost(t)
	h.setNodeStatus("first", `{"conditions": [{"type": "Ready", "status": "True"}]}`)
	h.run("", "doctor")
	return h
}

// endContainer makes a component's container exit now, after running for the duration ran. It returns a function that restarts it.
func (h *simulatedHost) endContainer(component string, ran time.Duration, log string) (restart func()) {
	ctx := h.cluster.t.Context()
	pods, _ := h.CRI.Pods(ctx)
	for _, pod := range pods {
		if pod.ID == component {
			h.CRI.SetPod(pod, host.Container{Name: component, Created: time.Now().Add(-ran), Finished: time.Now(), ExitCode: 1, Log: []string{log}})
			restart = func() { h.CRI.SetPod(pod, host.Container{Name: component, Created: time.Now(), Running: true}) }
		}
	}
	return restart
}

func TestDoctorNeverSuggestsRemovingTheOnlyMember(t *testing.T) {
	onSimulatedHost(t, healthyHost, func(t *testing.T, h *simulatedHost) {
		for alarm, words := range map[string][]string{"NOSPACE": {"compact", "defrag", "alarm disarm", "quota-backend-bytes"}, "CORRUPT": {"backup restore"}} {
			h.cluster.etcd.Raised = map[string][]string{"first": {alarm}}
			report := h.diagnosis("")
			expect.Contains(t, report, append(words, "Member-first failed")...)
			expect.Lacks(t, report, "node remove")
		}
		h.cluster.etcd.Raised, h.cluster.etcd.Down = nil, []string{"https://192.0.2.11:2379"}
		report := h.diagnosis("")
		expect.Contains(t, report, "Member-first failed")
		expect.Lacks(t, report, "node remove")
	})
}

func TestDoctorComparesMembersWithNodes(t *testing.T) {
	onSimulatedHost(t, healthyHost, func(t *testing.T, h *simulatedHost) {
		h.cluster.etcd.AddVoter("member-2", "192.0.2.12")
		expect.Contains(t, h.diagnosis("MemberNodes"), "failed", "member-2", "has no Node")
		h.cluster.publish(&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "second", Labels: map[string]string{"node-role.kubernetes.io/control-plane": ""}}})
		h.setNodeStatus("second", `{"addresses": [{"type": "InternalIP", "address": "192.0.2.12"}]}`)
		expect.Contains(t, h.diagnosis("MemberNodes"), "ok")
		expect.NoError(t, h.cluster.etcd.Remove(t.Context(), h.cluster.etcd.List()[1]))
		expect.Contains(t, h.diagnosis("MemberNodes"), "warning", "second has no etcd member")
	})
}

func TestDoctorNamesAChangedHostName(t *testing.T) {
	onSimulatedHost(t, healthyHost, func(t *testing.T, h *simulatedHost) {
		h.Facts.Name = "renamed"
		h.endContainer(kubeinit.Etcd, 0, "listen tcp 192.0.2.11:2380: bind: address already in use")
		report := h.diagnosis("")
		expect.Contains(t, report, "Hostname failed: the host name has changed from first to renamed")
		expect.Lacks(t, report, "that port")
	})
}

func TestDoctorNamesANodeAtAnotherAddress(t *testing.T) {
	onSimulatedHost(t, healthyHost, func(t *testing.T, h *simulatedHost) {
		h.setNodeStatus("first", `{"addresses": [{"type": "InternalIP", "address": "10.0.2.15"}]}`)
		expect.Contains(t, h.diagnosis("NodeAddress"), "warning", "10.0.2.15", "--node-ip")
	})
}

func TestDoctorWaitsOnlyForWhatMayBeStarting(t *testing.T) {
	const lostLease = "E1225 10:00:00.000000 1 a.go:1] leaderelection lost"
	for name, c := range map[string]struct {
		ran, backAfter, within time.Duration
		log, want              string
	}{
		"stopped, and started again": {time.Hour, 3 * time.Second, 6 * time.Second, "finished without leader elect", "warning: it had exited"},
		"in a back-off":              {time.Second, 25 * time.Second, 28 * time.Second, lostLease, "warning: it had exited"},
		"never back":                 {time.Hour, time.Hour, 45 * time.Second, lostLease, "failed"},
		"a bad flag":                 {time.Second, 3 * time.Second, 2 * time.Second, "Error: unknown flag: --x", "failed"},
		"a crash at its start":       {time.Second, 3 * time.Second, 2 * time.Second, "panic: odd", "failed"},
	} {
		t.Run(name, func(t *testing.T) {
			onSimulatedHost(t, healthyHost, func(t *testing.T, h *simulatedHost) {
				defer time.AfterFunc(c.backAfter, h.endContainer(kubeinit.Scheduler, c.ran, c.log)).Stop()
				start := time.Now()
				expect.Contains(t, h.diagnosis(kubeinit.Scheduler), c.want)
				expect.Equal(t, time.Since(start) <= c.within, true)
			})
		})
	}
	onSimulatedHost(t, healthyHost, func(t *testing.T, h *simulatedHost) {
		up := time.Now().Add(6 * time.Second)
		refused := func(fake.Op, string) error {
			if time.Now().Before(up) {
				return errors.New("connection refused")
			}
			return nil
		}
		h.Facts.Fail, h.cluster.store.Fail = refused, refused
		expect.Lacks(t, h.diagnosis(""), "failed", "had exited", "cannot be asked")

		h.Systemd.Set("kubelet", host.Unit{Enabled: true, Crashed: true},
			`E1225 10:00:00.000000 1 a.go:1] validate CRI v1 runtime API: server is not initialized yet`)
		time.AfterFunc(8*time.Second, func() { h.Systemd.Set("kubelet", host.Unit{Enabled: true, Running: true}) })
		expect.Lacks(t, h.diagnosis(""), "failed")
	})
}
