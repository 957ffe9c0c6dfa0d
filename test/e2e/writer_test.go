//go:build linux

package e2e

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/kubeinit/kubeinit/test/lab"
)

// writer creates ConfigMaps until its test ends. For each, it tries its clients in order until one succeeds.
type writer struct {
	stop func()

	mu           sync.Mutex
	acknowledged []string
	failedRounds []error
}

func startWriter(t *testing.T, clients ...corev1client.ConfigMapInterface) *writer {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	w := &writer{stop: func() {
		cancel()
		running.Wait()
	}}
	t.Cleanup(w.stop)
	running.Go(func() {
		for n := 0; ctx.Err() == nil; time.Sleep(200 * time.Millisecond) {
			var refusals []error
			for _, client := range clients {
				n++
				attempt, done := context.WithTimeout(context.Background(), 3*time.Second)
				made, err := client.Create(attempt, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("write-", n)}}, metav1.CreateOptions{})
				if done(); err == nil {
					w.locked(func() { w.acknowledged = append(w.acknowledged, made.Name) })
					break
				}
				refusals = append(refusals, err)
			}
			if len(refusals) == len(clients) {
				w.locked(func() { w.failedRounds = append(w.failedRounds, errors.Join(refusals...)) })
			}
		}
	})
	return w
}

func (w *writer) locked(do func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	do()
}

// written returns the writes that have been acknowledged so far.
func (w *writer) written() (names []string) {
	w.locked(func() { names = slices.Clone(w.acknowledged) })
	return names
}

// wantPresent checks that the cluster has all the named ConfigMaps, and that there are enough of them to be meaningful.
func wantPresent(t *testing.T, h *lab.Host, names []string) {
	t.Helper()
	present := sets.New(strings.Fields(awaitCommand(t, h, "kubectl", "get", "configmaps", "-o", "jsonpath={.items[*].metadata.name}"))...)
	t.Logf("%d writes were acknowledged", len(names))
	if lost := sets.New(names...).Difference(present); len(lost) > 0 || len(names) < 20 {
		t.Fatalf("lost: %s", sets.List(lost))
	}
}

// keepWriting creates ConfigMaps through any of the API servers until stop is called. stop fails the test if an
// acknowledged write is missing, or if all servers were ever down in the same round.
func keepWriting(t *testing.T, hosts []*lab.Host) (stop func()) {
	var clients []corev1client.ConfigMapInterface
	for _, h := range hosts {
		clients = append(clients, adminClient(t, h).ConfigMaps("default"))
	}
	return keepWritingThrough(t, hosts[0], clients)
}

// keepWritingThrough is keepWriting with given clients. The writes are looked for on a control plane.
func keepWritingThrough(t *testing.T, controlPlane *lab.Host, clients []corev1client.ConfigMapInterface) (stop func()) {
	w := startWriter(t, clients...)
	return func() {
		w.stop()
		if wantPresent(t, controlPlane, w.written()); len(w.failedRounds) > 0 {
			t.Errorf("rounds in which no server took the write: %v", w.failedRounds)
		}
	}
}
