package health

import (
	"context"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/util/host"
)

const timeout = 4 * time.Minute

// crashes has the API server exit once every ten seconds with a log, the given number of times, and then stay up.
func crashes(times, code int, log ...string) func(context.Context, *fake.Host) {
	return func(ctx context.Context, h *fake.Host) {
		for range times {
			time.Sleep(time.Millisecond)
			h.CRI.SetPod(fake.StaticPod(kubeinit.APIServer, nil), host.Container{Name: kubeinit.APIServer, Finished: time.Now(), ExitCode: code, Log: log})
			select {
			case <-time.After(10 * time.Second):
			case <-ctx.Done():
				return
			}
		}
		h.CRI.SetPod(fake.StaticPod(kubeinit.APIServer, nil), host.Container{Name: kubeinit.APIServer, Running: true})
	}
}

func TestWaitStopsOnlyOnPermanentEvidence(t *testing.T) {
	const manifest = "{metadata: {name: kube-apiserver}, spec: {containers: [{image: api, imagePullPolicy: Never, command: [kube-apiserver, --audit-policy-file=/etc/audit.yaml]}]}}"
	const unknownFlag = "Error: unknown flag: --nope"
	for name, c := range map[string]struct {
		play func(context.Context, *fake.Host)
		want string
	}{
		"an unknown flag":     {crashes(1, 1, "I1225 starting", unknownFlag, "Usage:"), unknownFlag + "\n  Correct or remove that flag in apiServer.extraArgs"},
		"a file not mounted":  {crashes(9, 1, "Error: open /etc/audit.yaml: no such file or directory"), "extraVolumes"},
		"one odd crash":       {crashes(1, 2, "panic: odd"), ""},
		"two odd crashes":     {crashes(2, 2, "panic: odd"), "panic: odd"},
		"etcd comes up late":  {crashes(9, 1, "F1225 10:00:00.000000 1 a.go:1] dial: connection refused"), ""},
		"killed, not crashed": {crashes(3, 137), ""},
		"a crash from before the run": {func(ctx context.Context, h *fake.Host) {
			h.CRI.SetPod(fake.StaticPod(kubeinit.APIServer, nil), host.Container{Name: kubeinit.APIServer, Finished: time.Now().Add(-time.Hour), ExitCode: 1, Log: []string{unknownFlag}})
			time.Sleep(time.Minute)
			crashes(0, 0)(ctx, h)
		}, ""},
		"the pod of an earlier manifest": {func(_ context.Context, h *fake.Host) {
			h.CRI.SetPod(fake.StaticPod(kubeinit.APIServer, map[string]string{podmanifest.HashAnnotation: "old"}), host.Container{Name: kubeinit.APIServer, Running: true})
		}, "its imagePullPolicy is Never"},
		"an unknown kubelet flag": {func(_ context.Context, h *fake.Host) {
			h.Systemd.Set("kubelet", host.Unit{Crashed: true, Invocation: "1"}, `E1225 10:00:00.000000 1 run.go:72] "command failed" err="unknown flag: --nope"`)
		}, "nodeRegistration.kubeletExtraArgs"},
		"a masked kubelet": {func(_ context.Context, h *fake.Host) { h.Systemd.Set("kubelet", host.Unit{Masked: true}) }, "systemctl unmask"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				h := fake.NewHost()
				h.Systemd.Set("kubelet", host.Unit{Running: true})
				h.Disk.Put(kubeinit.ManifestPath(kubeinit.APIServer), manifest)
				watch := NewWatch(h.Host, fake.Config())
				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				go c.play(ctx, h)
				time.Sleep(time.Second)
				err := watch.Component(ctx, kubeinit.APIServer, timeout)
				expect.Error(t, err, c.want)
				expect.Lacks(t, fmt.Sprint(err), "gave up")
			})
		})
	}
}

func TestHealthURL(t *testing.T) {
	container := corev1.Container{Ports: []corev1.ContainerPort{{Name: "probe-port", ContainerPort: 6443}}}
	expect.Equal(t, healthURL(container), "")
	get := &corev1.HTTPGetAction{Scheme: corev1.URISchemeHTTPS, Host: "::1", Port: intstr.FromString("probe-port"), Path: "/livez"}
	container.LivenessProbe = &corev1.Probe{ProbeHandler: corev1.ProbeHandler{HTTPGet: get}}
	expect.Equal(t, healthURL(container), "https://[::1]:6443/livez")
}
