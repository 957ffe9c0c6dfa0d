//go:build linux

package e2e

import (
	"cmp"
	"fmt"
	"hash/fnv"
	"math/rand/v2"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/kubeinit/kubeinit/test/lab"
)

// killer picks the random instants at which commands are killed. KUBEINIT_TEST_SEED changes the seed.
type killer struct{ random *rand.Rand }

func newKiller(t *testing.T) killer {
	seed := cmp.Or(os.Getenv("KUBEINIT_TEST_SEED"), "1")
	t.Logf("KUBEINIT_TEST_SEED=%s", seed)
	hash := fnv.New64()
	_, _ = hash.Write([]byte(seed + t.Name()))
	return killer{rand.New(rand.NewPCG(hash.Sum64(), 0))}
}

// instants returns one random instant in each of n equal parts of a span, so that no stage of a run is missed.
func (k killer) instants(n int, span time.Duration) []time.Duration {
	instants := make([]time.Duration, n)
	for i := range instants {
		instants[i] = time.Duration((float64(i) + k.random.Float64()) / float64(n) * float64(span)).Round(time.Millisecond)
	}
	return instants
}

// killAt kills a command at an instant. A command that ends sooner must have succeeded.
func killAt(t *testing.T, h *lab.Host, instant time.Duration, command ...string) {
	t.Helper()
	p := h.Start(t, command...)
	select {
	case <-p.Done():
		wantSuccess(t, p.Wait())
		t.Logf("%s ended before %s", command[1], instant)
	case <-time.After(instant):
		kill(p)
		lines := strings.Split(strings.TrimSpace(p.Output()), "\n")
		t.Logf("%s killed at %s, after: %.100s", command[1], instant, lines[len(lines)-1])
	}
}

func timed(t *testing.T, h *lab.Host, command ...string) time.Duration {
	t.Helper()
	r := h.Try(t, command...)
	wantSuccess(t, r)
	return r.Elapsed
}

// TestKilledInit kills init, and then reset, at random instants. The same command finishes each.
func TestKilledInit(t *testing.T) {
	lab.Full(t)
	k, n1 := newKiller(t), lab.New(t).Host(t, 1)
	init, reset := config{}.initCommand(t, n1, "kubeinit", "--upload-certs"), []string{"kubeinit", "reset", "--force"}
	initTime, resetTime := timed(t, n1, init...), timed(t, n1, reset...)
	// Most of init's writes to the host fall in its first second.
	instants := append(k.instants(2, time.Second), k.instants(4, initTime)...)
	for i, resetInstant := range k.instants(len(instants), resetTime) {
		killAt(t, n1, instants[i], init...)
		ca := n1.Sh(t, "cat /etc/kubernetes/pki/ca.key 2>/dev/null || true")
		n1.Run(t, init...)
		if ca != "" && ca != n1.ReadFile(t, "/etc/kubernetes/pki/ca.key") {
			t.Fatal("the CA's key was replaced")
		}
		awaitHealthy(t, n1)
		awaitCommand(t, n1, "kubectl", "-n", "kube-system", "wait", "--for=condition=Available", "deployment/coredns")
		wantText(t, examine(t, n1).result("BootstrapTokens"), "ok: 1 valid")
		killAt(t, n1, resetInstant, reset...)
		resetHost(t, n1)
	}
}

// TestPowerCut cuts a host's power while its control plane starts.
func TestPowerCut(t *testing.T) {
	lab.Full(t)
	n1 := lab.New(t).Host(t, 1)
	init := config{}.initCommand(t, n1, "kubeinit")
	n1.Start(t, init...)
	awaitCommand(t, n1, "test", "-d", "/var/lib/etcd/member/wal")
	n1.PowerOff(t)
	n1.PowerOn(t)
	n1.Run(t, init...)
	awaitHealthy(t, n1)
}

// TestInterruptedJoins kills and cuts off joining workers and control planes, and their resets.
func TestInterruptedJoins(t *testing.T) {
	lab.Full(t)
	hosts := lab.New(t).Hosts(t, 1, 2, 3)
	n1, n2, n3 := hosts[0], hosts[1], hosts[2]
	made := initCluster(t, n1, config{cluster: "controlPlaneEndpoint: " + n1.IP}, "--upload-certs")
	worker, controlPlane, reset := joinWith("kubeinit", made.JoinCommand), joinWith("kubeinit", made.ControlPlaneJoinCommand), []string{"kubeinit", "reset", "--force"}
	leave := func(t *testing.T, h *lab.Host) {
		resetHost(t, h)
		n1.Run(t, "kubectl", "delete", "node", h.Name, "--ignore-not-found")
		awaitMembers(t, n1, "n1=ok")
	}
	// With the runtime stopped at the right moment, the learner is added and never starts.
	abandonLearner := func(t *testing.T, h *lab.Host) {
		join := h.Start(t, controlPlane...)
		awaitText(t, join, "start the kubelet")
		h.Run(t, "systemctl", "kill", "--kill-whom=main", "--signal=STOP", "containerd")
		awaitText(t, join, "to etcd as a learner")
		kill(join)
		checkWrites(t, n1, n1, "with-a-learner-from-"+h.Name)
		wantText(t, examine(t, n1).members(), "=warning")
	}
	steps(t,
		step{"worker killed", func(t *testing.T) {
			span := timed(t, n2, worker...)
			leave(t, n2)
			for _, instant := range newKiller(t).instants(5, span) {
				killAt(t, n2, instant, worker...)
				n2.Run(t, worker...)
				awaitHealthy(t, n2)
				n2.Run(t, "test", "!", "-e", "/etc/kubernetes/bootstrap-kubelet.conf")
				leave(t, n2)
			}
		}},
		step{"worker cut off", func(t *testing.T) {
			join := n2.Start(t, worker...)
			awaitText(t, join, "bootstrap-kubelet.conf")
			n2.Disconnect(t)
			awaitText(t, join, "waiting for")
			kill(join)
			n2.Reconnect(t)
			n2.Run(t, worker...)
			awaitHealthy(t, n2)
			leave(t, n2)
		}},
		step{"control plane killed", func(t *testing.T) {
			k := newKiller(t)
			instants := k.instants(4, timed(t, n2, controlPlane...))
			resetInstants := k.instants(len(instants), timed(t, n2, reset...))
			for i, instant := range instants {
				leave(t, n2)
				killAt(t, n2, instant, controlPlane...)
				checkWrites(t, n1, n1, fmt.Sprintf("kill-%d", i))
				n2.Run(t, controlPlane...)
				awaitMembers(t, n2, "n1=ok n2=ok")
				awaitHealthy(t, n2)
				killAt(t, n2, resetInstants[i], reset...)
			}
			leave(t, n2)
		}},
		step{"control plane cut off, with a full disk before", func(t *testing.T) {
			n2.Sh(t, "mkdir -p /etc/kubernetes; mount -t tmpfs -o size=20k full /etc/kubernetes")
			wantRefusal(t, n2.Try(t, controlPlane...), "no space left on device", "no reset is needed")
			n2.Run(t, "mount", "-o", "remount,size=10m", "/etc/kubernetes")
			join := n2.Start(t, controlPlane...)
			awaitText(t, join, "to etcd as a learner")
			n2.Disconnect(t)
			awaitText(t, join, "waiting for etcd")
			checkWrites(t, n1, n1, "joiner-cut-off")
			kill(join)
			n2.Reconnect(t)
			n2.Run(t, controlPlane...)
			awaitMembers(t, n2, "n1=ok n2=ok")
			leave(t, n2)
			n2.Run(t, "umount", "/etc/kubernetes")
		}},
		step{"killed after its member was added", func(t *testing.T) {
			abandonLearner(t, n2)
			n2.Run(t, "systemctl", "kill", "--kill-whom=main", "--signal=CONT", "containerd")
			n2.Run(t, controlPlane...)
			awaitMembers(t, n2, "n1=ok n2=ok")
			leave(t, n2)
		}},
		step{"an abandoned learner blocks nobody", func(t *testing.T) {
			abandonLearner(t, n2)
			n2.PowerOff(t)
			next := n3.Try(t, controlPlane...)
			wantSuccess(t, next)
			wantText(t, next.Stderr, "n2 is joining", "remove etcd member")
			awaitMembers(t, n3, "n1=ok n3=ok")
			n2.PowerOn(t)
			n2.Run(t, controlPlane...)
			awaitMembers(t, n2, "n1=ok n2=ok n3=ok")
		}},
	)
}
