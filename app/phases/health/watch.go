// Package health waits for the kubelet and the static pods. Meanwhile it watches them through
// systemd and the CRI, and stops with the cause as soon as waiting cannot help.
package health

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/util/await"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// lookInterval keeps the watch from taking the CPU that a starting control plane needs.
const lookInterval = time.Second

// Watch follows one node for the length of a run. Only crashes after it was made count as evidence.
type Watch struct {
	host  *host.Host
	cfg   *kubeinit.ClusterRuntimeConfig
	since time.Time

	mu sync.Mutex
	// crashes holds, for each component, the IDs of the failed starts seen so far.
	crashes map[string][]string
}

// NewWatch starts to watch a node.
func NewWatch(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) *Watch {
	return &Watch{host: h, cfg: cfg, since: h.Machine.Now(), crashes: map[string][]string{}}
}

// Until is Host.Wait for something that depends on the kubelet and on the given static pods, each
// listed after those that it needs. It stops if one of them fails permanently, and otherwise says
// which of them is not running.
func (w *Watch) Until(ctx context.Context, what string, timeout time.Duration, probe await.Probe, components ...string) error {
	looked := time.Now()
	var obstacle error
	return w.host.Wait(ctx, what, timeout, func(ctx context.Context) error {
		err := probe(ctx)
		if err == nil {
			return nil
		}
		if time.Since(looked) >= lookInterval {
			looked, obstacle = time.Now(), w.look(ctx, components)
		}
		if _, permanent := errors.AsType[*Failure](obstacle); permanent {
			return await.Stop(obstacle)
		}
		if obstacle != nil && !await.IsStop(err) {
			return obstacle
		}
		return err
	})
}

// look checks once. It returns a *Failure, or else the first temporary problem, or nil.
func (w *Watch) look(ctx context.Context, components []string) error {
	if err := w.lookAtKubelet(ctx); err != nil {
		return err
	}
	var first error
	for _, component := range components {
		err := w.lookAtPod(ctx, component)
		if _, permanent := errors.AsType[*Failure](err); permanent {
			return err
		}
		if first == nil {
			first = err
		}
	}
	return first
}

// count notes a failed start, and returns how many the component has had.
func (w *Watch) count(component, start string) int {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !slices.Contains(w.crashes[component], start) {
		w.crashes[component] = append(w.crashes[component], start)
	}
	return len(w.crashes[component])
}

func (w *Watch) lookAtKubelet(ctx context.Context) error {
	unit, err := w.host.Services.Status(ctx, kubelet.Unit)
	if err != nil || unit.Running {
		return nil //nolint:nilerr // Without systemd there is nothing to see, and the probe decides.
	}
	if failure := UnitFailure(unit); failure != nil {
		return failure
	}
	if !unit.Crashed {
		return errors.New("the kubelet is not running; `systemctl start kubelet` starts it")
	}
	log, _ := w.host.Services.Log(ctx, unit.Invocation)
	failure, verdict := explain(kubelet.Unit, log)
	return w.judge(failure, verdict, unit.Invocation)
}

func (w *Watch) lookAtPod(ctx context.Context, component string) error {
	manifest, err := podmanifest.Read(w.host, component)
	if err != nil || manifest == nil {
		return err
	}
	containers, err := w.containers(ctx, component, manifest)
	if err != nil {
		return err
	}
	if len(containers) == 0 {
		return w.whyNotStarted(ctx, component, manifest)
	}
	latest := containers[0]
	if latest.Running {
		return nil
	}
	if latest.Finished.IsZero() {
		return fmt.Errorf("%s is starting", component)
	}
	failure, verdict := explainContainer(component, latest)
	if !latest.Finished.After(w.since) {
		verdict = passing
	}
	if mount := missingMount(manifest, failure.Log); mount != "" {
		failure.Advice = mount
	}
	return w.judge(failure, verdict, latest.Finished.String())
}

// judge decides whether a crash is a failure. A component may crash once for an unknown reason, and any number of times
// for a temporary one. start identifies this failed start.
func (w *Watch) judge(failure *Failure, verdict verdict, start string) error {
	if verdict == permanent || verdict == unexplained && w.count(failure.Component, start) > 1 {
		return failure
	}
	return restarting{failure}
}

// restarting is a crash that does not count as a failure yet.
type restarting struct{ failure *Failure }

func (r restarting) Error() string {
	return fmt.Sprintf("%s has exited and will be restarted: %s", r.failure.Component, r.failure.lastLine())
}

// Diagnose asks the kubelet or a static pod once, and says why it is not healthy. Any crash counts.
func (w *Watch) Diagnose(ctx context.Context, component string) error {
	var cause, symptom error
	if component == kubelet.Unit {
		cause, symptom = w.lookAtKubelet(ctx), w.probeKubelet(ctx)
	} else {
		cause, symptom = w.lookAtPod(ctx, component), w.componentProbe(component)(ctx)
	}
	if crash, crashed := errors.AsType[restarting](cause); crashed {
		return crash.failure
	}
	return cmp.Or(cause, symptom)
}

// Running returns the container that runs a component as its present manifest says, or nil.
func (w *Watch) Running(ctx context.Context, component string) (*host.Container, error) {
	manifest, err := podmanifest.Read(w.host, component)
	if err != nil || manifest == nil {
		return nil, err
	}
	containers, err := w.containers(ctx, component, manifest)
	if err != nil || len(containers) == 0 || !containers[0].Running {
		return nil, err
	}
	return &containers[0], nil
}

// containers returns the attempts, newest first, to run the component as its present manifest says.
func (w *Watch) containers(ctx context.Context, component string, manifest *corev1.Pod) ([]host.Container, error) {
	runtime := w.host.Runtime(w.cfg.Node.CRISocket)
	pods, err := runtime.Pods(ctx)
	if err != nil {
		return nil, err
	}
	for _, sandbox := range podmanifest.Sandboxes(pods, component) {
		if sandbox.Annotations[podmanifest.HashAnnotation] == manifest.Annotations[podmanifest.HashAnnotation] {
			containers, err := runtime.Containers(ctx, sandbox.ID)
			return slices.DeleteFunc(containers, func(c host.Container) bool { return c.Name != component }), err
		}
	}
	return nil, nil
}

func (w *Watch) whyNotStarted(ctx context.Context, component string, manifest *corev1.Pod) error {
	// What the kubelet said before the manifest was written is about an earlier pod.
	written, _ := w.host.Files.ModTime(kubeinit.ManifestPath(component))
	complaint := w.kubeletComplaint(ctx, written, `pod="kube-system/`+component+"-", kubeinit.ManifestPath(component))
	others, _ := podmanifest.OtherFiles(w.host)
	if i := slices.IndexFunc(others, func(f podmanifest.OtherFile) bool { return f.Defines(component) }); i >= 0 {
		complaint = "; " + others[i].Path + " defines the same pod, so move it out of that directory"
	}
	if strings.Contains(complaint, "expected cgroupsPath to be of format") {
		return &Failure{
			Component: component, Log: []string{strings.TrimPrefix(complaint, kubeletSays)}, Permanent: true,
			Advice: "The container runtime uses the systemd cgroup driver, and the kubelet does not. Set cgroupDriver: systemd in the KubeletConfiguration.",
		}
	}
	for _, container := range manifest.Spec.Containers {
		present, err := w.host.Runtime(w.cfg.Node.CRISocket).HasImage(ctx, container.Image)
		if err == nil && !present && container.ImagePullPolicy == corev1.PullNever {
			return &Failure{Component: component, Advice: fmt.Sprintf("Its image %s is not on this host, and its imagePullPolicy is Never. Import the image.", container.Image)}
		}
		if err == nil && !present {
			return fmt.Errorf("the image %s is not on this host yet%s", container.Image, complaint)
		}
	}
	return fmt.Errorf("the kubelet has not started %s yet%s", component, complaint)
}

const kubeletSays = "; the kubelet says: "

// loggedBefore reports whether a line's header, which has no year, is dated before an instant.
func loggedBefore(line string, instant, now time.Time) bool {
	const layout = "0102 15:04:05.000000"
	if len(line) <= len(layout) {
		return false
	}
	logged, err := time.ParseInLocation(layout, line[1:1+len(layout)], time.Local)
	if logged = logged.AddDate(now.Year(), 0, 0); logged.After(now.AddDate(0, 0, 1)) {
		logged = logged.AddDate(-1, 0, 0)
	}
	return err == nil && logged.Before(instant)
}

// kubeletComplaint returns the kubelet's last error since an instant that mentions one of the subjects, as the end of a sentence.
func (w *Watch) kubeletComplaint(ctx context.Context, since time.Time, subjects ...string) string {
	unit, err := w.host.Services.Status(ctx, kubelet.Unit)
	if err != nil {
		return ""
	}
	log, _ := w.host.Services.Log(ctx, unit.Invocation)
	for _, line := range slices.Backward(log) {
		if loggedBefore(line, since, w.host.Machine.Now()) {
			break
		}
		mentions := func(subject string) bool { return strings.Contains(line, subject) }
		// A mirror pod cannot be made until the API server is up, and nothing waits for one.
		if errorLine.MatchString(line) && slices.ContainsFunc(subjects, mentions) && !mentions("mirror pod") {
			return kubeletSays + tidy(line)
		}
	}
	return ""
}

// explained adds the kubelet's complaint to the error of a probe, once the wait has grown long.
func (w *Watch) explained(probe await.Probe, subjects ...string) await.Probe {
	looked := time.Now().Add(lookInterval)
	var complaint string
	return func(ctx context.Context) error {
		err := probe(ctx)
		if err == nil {
			return nil
		}
		if time.Since(looked) >= lookInterval {
			looked, complaint = time.Now(), w.kubeletComplaint(ctx, w.since, subjects...)
		}
		return fmt.Errorf("%w%s", err, complaint)
	}
}
