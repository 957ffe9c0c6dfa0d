package staticpod

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/phases/health"
	"github.com/kubeinit/kubeinit/app/util/await"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// bench is a host whose scheduler and controller manager run, unless their manifests say broken.
type bench struct {
	*fake.Host
	Replacer Replacer
	store    *fake.Store
	// meanwhile is called in each round of a wait, after the kubelet's work.
	meanwhile func()
}

func onBench(t *testing.T, test func(t *testing.T, b *bench)) {
	synctest.Test(t, func(t *testing.T) {
		b := &bench{Host: fake.NewHost(), meanwhile: func() {}}
		b.Replacer = Replacer{Host: b.Host.Host, Config: fake.Config(), Timeout: time.Minute}
		b.Replacer.Cluster, b.store = fake.NewCluster()
		b.Systemd.Set("kubelet", host.Unit{Running: true})
		b.Disk.Put(kubeinit.SchedulerKubeconfig, "")
		b.Wait = func(ctx context.Context, what string, timeout time.Duration, probe await.Probe) error {
			return await.Until(ctx, what, timeout, func(ctx context.Context) error {
				b.playKubelet()
				b.meanwhile()
				return probe(ctx)
			})
		}
		for _, component := range []string{kubeinit.Scheduler, kubeinit.ControllerManager} {
			expect.NoError(t, manifest(component, "first")(t.Context(), b.Host.Host))
		}
		b.playKubelet()
		time.Sleep(time.Second)
		test(t, b)
	})
}

func (b *bench) playKubelet() {
	for _, component := range kubeinit.StaticPods() {
		pod, _ := podmanifest.Read(b.Host.Host, component)
		if pod == nil {
			continue
		}
		container := host.Container{ID: podmanifest.Image(pod), Name: component, Created: time.Now(), Running: true}
		if present, _ := b.CRI.Containers(context.Background(), component); len(present) > 0 && present[0].ID == container.ID && present[0].Running {
			continue
		}
		if container.ID == "broken" {
			container.Running, container.Finished, container.ExitCode, container.Log = false, time.Now(), 1, []string{"Error: unknown flag: --broken"}
		}
		b.CRI.SetPod(fake.StaticPod(component, pod.Annotations), container)
	}
}

func manifest(component, image string) Change {
	return func(ctx context.Context, h *host.Host) error {
		spec := podmanifest.Spec{Name: component, Image: image, CPU: "1", Flags: []string{"--kubeconfig=" + kubeinit.SchedulerKubeconfig}}
		spec.Mounts = append(spec.Mounts, podmanifest.Mount("kubeconfig", kubeinit.SchedulerKubeconfig, "", true))
		return podmanifest.Write(ctx, h, component, spec.Pod(fake.Config().Release(), time.Minute))
	}
}

// state is the image in the scheduler's manifest, whether a change to it is unfinished, and whether the Lease is held.
func (b *bench) state() string {
	pod, _ := podmanifest.Read(b.Host.Host, kubeinit.Scheduler)
	return fmt.Sprint(podmanifest.Image(pod), " ", b.Exists(savedPath(kubeinit.Scheduler)), b.store.Snapshot()["Lease kube-system/"+restartLease] != nil)
}

func TestAChangeIsKeptOrRolledBack(t *testing.T) {
	onBench(t, func(t *testing.T, b *bench) {
		expect.NoError(t, b.Replacer.Pod(t.Context(), kubeinit.Scheduler, manifest(kubeinit.Scheduler, "second")))
		expect.Equal(t, b.state(), "second false false")
		expect.Error(t, b.Replacer.Pod(t.Context(), kubeinit.Scheduler, manifest(kubeinit.Scheduler, "broken")), "kube-scheduler was rolled back")
		expect.Equal(t, b.state(), "second false false")
	})
}

func TestAnInterruptedChangeIsSettledByTheNextRun(t *testing.T) {
	for image, want := range map[string]string{"second": "second", "broken": "first"} {
		onBench(t, func(t *testing.T, b *bench) {
			ctx, interrupt := context.WithCancel(t.Context())
			b.meanwhile = func() {
				if b.Exists(savedPath(kubeinit.Scheduler)) {
					interrupt()
				}
			}
			expect.Error(t, b.Replacer.Pod(ctx, kubeinit.Scheduler, manifest(kubeinit.Scheduler, image)), "canceled")
			expect.Equal(t, b.state(), image+" true true")
			expect.NoError(t, b.Replacer.Settle(t.Context()))
			expect.Equal(t, b.state(), want+" false false")
		})
	}
}

func TestAnInterruptionDoesNotCutARollbackShort(t *testing.T) {
	onBench(t, func(t *testing.T, b *bench) {
		s := b.Replacer.pod(kubeinit.Scheduler)
		expect.NoError(t, b.Replacer.save(t.Context(), s))
		expect.NoError(t, manifest(kubeinit.Scheduler, "broken")(t.Context(), b.Host.Host))
		ctx, interrupt := context.WithCancel(t.Context())
		interrupt()
		expect.Error(t, b.Replacer.finishOrRollBack(ctx, s, &health.Failure{Component: kubeinit.Scheduler}), "cannot start")
		expect.Contains(t, b.state(), "first ")
	})
}

func TestAnInterruptedRestartIsFinishedByTheNextRun(t *testing.T) {
	onBench(t, func(t *testing.T, b *bench) {
		b.Disk.Put(kubeinit.SchedulerKubeconfig, "renewed")
		ctx, interrupt := context.WithCancel(t.Context())
		b.CRI.Fail = func(op fake.Op, _ string) error {
			if op == fake.Remove {
				interrupt()
			}
			return ctx.Err()
		}
		expect.Error(t, b.Replacer.Refresh(ctx, kubeinit.Scheduler), "canceled")
		b.CRI.Fail = nil
		expect.NoError(t, b.Replacer.Settle(t.Context()))
		file, err := b.Replacer.outdatedBy(t.Context(), kubeinit.Scheduler)
		expect.NoError(t, err)
		expect.Equal(t, file, "")
	})
}

func TestARuntimeThatDoesNotAnswerIsNoReasonToSkipTheLease(t *testing.T) {
	onBench(t, func(t *testing.T, b *bench) {
		b.CRI.Fail = fake.FailOn(fake.Read, "", errors.New("the runtime does not answer"))
		expect.Error(t, b.Replacer.Pod(t.Context(), kubeinit.Scheduler, manifest(kubeinit.Scheduler, "second")), "does not answer")
		expect.Equal(t, b.state(), "first false false")
		expect.Equal(t, b.Replacer.HasWork(t.Context()), true)
	})
}

func TestAControllerManagerCountsOnceALeaderHasLasted(t *testing.T) {
	// Each case gives how long the leader has led, or a negative time for one that no longer renews.
	for want, led := range map[string]time.Duration{"": time.Hour, "only just acquired": time.Second, "none has acquired": -1} {
		onBench(t, func(t *testing.T, b *bench) {
			lease := &coordinationv1.Lease{ObjectMeta: kube.System(kubeinit.ControllerManager)}
			lease.Spec.AcquireTime, lease.Spec.RenewTime = new(metav1.NewMicroTime(time.Now().Add(-time.Hour))), new(metav1.NowMicro())
			b.meanwhile = func() {
				if led > 0 {
					lease.Spec.AcquireTime, lease.Spec.RenewTime = new(metav1.NewMicroTime(time.Now().Add(-led))), new(metav1.NowMicro())
				}
				expect.NoError(t, b.Replacer.Cluster.Ensure(t.Context(), lease))
			}
			expect.Error(t, b.Replacer.awaitSteadyLeader(t.Context()), want)
		})
	}
}
