package staticpod

import (
	"context"
	"errors"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/phases/addons"
	"github.com/kubeinit/kubeinit/app/util/await"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

func (b *bench) isRewritten(component string) bool {
	pod, _ := podmanifest.Read(b.Host.Host, component)
	return podmanifest.IsUnedited(pod) && pod.Annotations[podmanifest.RewrittenAnnotation] != ""
}

func TestAManifestIsRewrittenOnlyBetweenTheOldPodAndTheKubeletsRetry(t *testing.T) {
	const cgroup = "/sys/fs/cgroup/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-podold.slice"
	for name, c := range map[string]struct {
		endsAfter time.Duration
		edited    bool
		rewritten bool
	}{
		"a quick end":           {endsAfter: 2 * time.Second, rewritten: true},
		"a slow end":            {endsAfter: 11 * time.Second},
		"a manifest of another": {endsAfter: 2 * time.Second, edited: true},
	} {
		t.Run(name, func(t *testing.T) {
			onBench(t, func(t *testing.T, b *bench) {
				b.Wait = await.Until
				old := fake.StaticPod(kubeinit.Scheduler, nil)
				old.Labels["io.kubernetes.pod.uid"] = "old"
				b.CRI.SetPod(old)
				b.Disk.Put(cgroup, "")
				b.Disk.Put(kubeinit.KubeletDir+"/pods/old", "")
				expect.NoError(t, manifest(kubeinit.Scheduler, "second")(t.Context(), b.Host.Host))
				if path := kubeinit.ManifestPath(kubeinit.Scheduler); c.edited {
					b.Disk.Put(path, b.Disk.Text(path)+"  hostPID: true\n")
				}
				ending := time.AfterFunc(c.endsAfter, func() {
					expect.Equal(t, b.isRewritten(kubeinit.Scheduler), false)
					expect.NoError(t, b.Disk.RemoveAll(cgroup))
				})
				defer ending.Stop()
				predecessors, err := b.Replacer.predecessors(t.Context(), kubeinit.Scheduler)
				expect.NoError(t, err)
				expect.NoError(t, b.Replacer.hastenSuccessor(t.Context(), kubeinit.Scheduler, predecessors))
				expect.Equal(t, b.isRewritten(kubeinit.Scheduler), c.rewritten)
			})
		})
	}
}

func TestOnlyARecentRestartCallsForANewPod(t *testing.T) {
	for ago, want := range map[time.Duration]bool{time.Minute: true, time.Hour: false} {
		onBench(t, func(t *testing.T, b *bench) {
			b.CRI.SetPod(fake.StaticPod(kubeinit.Scheduler, nil),
				host.Container{Name: kubeinit.Scheduler, Running: true}, host.Container{Name: kubeinit.Scheduler, Finished: time.Now().Add(-ago)})
			expect.NoError(t, b.Replacer.avoidBackOff(t.Context(), kubeinit.Scheduler))
			expect.Equal(t, b.isRewritten(kubeinit.Scheduler), want)
		})
	}
}

func TestOnlyThisNodesLeaderLosesItsLease(t *testing.T) {
	for check, want := range map[string]string{"node-ipam-controller": "", "leaderElection": "leader"} {
		onBench(t, func(t *testing.T, b *bench) {
			lease := &coordinationv1.Lease{ObjectMeta: kube.System(kubeinit.ControllerManager), Spec: coordinationv1.LeaseSpec{HolderIdentity: new("leader")}}
			expect.NoError(t, b.Replacer.Cluster.Ensure(t.Context(), lease))
			b.PassedChecks = func(context.Context, string) []string { return []string{check} }
			expect.NoError(t, b.Replacer.Pod(t.Context(), kubeinit.ControllerManager, manifest(kubeinit.ControllerManager, "second")))
			_, err := b.Replacer.Cluster.Get(t.Context(), lease)
			expect.NoError(t, err)
			expect.Equal(t, *lease.Spec.HolderIdentity, want)
		})
	}
}

func TestARewriteIsNothingToRollBack(t *testing.T) {
	onBench(t, func(t *testing.T, b *bench) {
		expect.NoError(t, manifest(kubeinit.Scheduler, "broken")(t.Context(), b.Host.Host))
		expect.NoError(t, b.Replacer.save(t.Context(), b.Replacer.pod(kubeinit.Scheduler)))
		pod, err := podmanifest.Read(b.Host.Host, kubeinit.Scheduler)
		expect.NoError(t, err)
		expect.NoError(t, podmanifest.Rewrite(b.Host.Host, kubeinit.Scheduler, pod))
		expect.NoError(t, b.Replacer.Settle(t.Context()))
		expect.Equal(t, b.state(), "broken false false")
	})
}

func TestALeaderThatListsItsControllersNeedNotLast(t *testing.T) {
	for check, want := range map[string]string{"node-ipam-controller": "", "leaderElection": "only just acquired"} {
		onBench(t, func(t *testing.T, b *bench) {
			b.PassedChecks = func(context.Context, string) []string { return []string{check} }
			b.meanwhile = func() {
				now := new(metav1.NowMicro())
				expect.NoError(t, b.Replacer.Cluster.Ensure(t.Context(), &coordinationv1.Lease{
					ObjectMeta: kube.System(kubeinit.ControllerManager), Spec: coordinationv1.LeaseSpec{AcquireTime: now, RenewTime: now},
				}))
			}
			expect.Error(t, b.Replacer.awaitSteadyLeader(t.Context()), want)
		})
	}
}

func TestKubeProxyWaitsUntilEachKubeletHasItsSettings(t *testing.T) {
	for name, c := range map[string]struct {
		freshAfter time.Duration
		refusal    error
		want       time.Duration
	}{
		"the slowest kubelet":    {freshAfter: 20 * time.Second, want: 20 * time.Second},
		"a kubelet that is dead": {freshAfter: time.Hour, want: cacheLag},
		"a policy against a pod": {refusal: errors.New("denied"), want: cacheLag},
	} {
		t.Run(name, func(t *testing.T) {
			onBench(t, func(t *testing.T, b *bench) {
				ctx, cluster := t.Context(), b.Replacer.Cluster
				expect.NoError(t, manifest(kubeinit.APIServer, "first")(ctx, b.Host.Host))
				b.playKubelet()
				expect.NoError(t, cluster.Ensure(ctx, &corev1.ConfigMap{ObjectMeta: kube.System(addons.KubeProxy), Data: map[string]string{"config.conf": "new"}}))
				for _, node := range []string{"quick", "slow"} {
					proxy := &corev1.Pod{ObjectMeta: kube.System(node), Spec: corev1.PodSpec{NodeName: node, Containers: []corev1.Container{{Image: "proxy"}}}}
					proxy.Labels = map[string]string{"k8s-app": addons.KubeProxy}
					expect.NoError(t, cluster.Ensure(ctx, proxy, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: node}}))
				}
				before, start := b.store.Snapshot(), time.Now()
				b.store.Fail = fake.FailOn(fake.Write, "Pod kube-system/"+cacheCheck+"-uid-slow", c.refusal)
				b.meanwhile = func() {
					checks, _ := b.Replacer.systemPods(ctx, cacheCheck)
					for _, pod := range checks {
						if pod.Spec.NodeName == "quick" || time.Since(start) >= c.freshAfter {
							expect.NoError(t, cluster.Edit(ctx, &pod, func() error {
								pod.Status.ContainerStatuses = []corev1.ContainerStatus{{State: corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{}}}}
								return nil
							}))
						}
					}
				}
				expect.NoError(t, b.Replacer.awaitKubeletCaches(ctx))
				expect.Equal(t, time.Since(start).Truncate(5*time.Second), c.want)
				expect.Equal(t, b.store.Snapshot(), before)
			})
		})
	}
}
