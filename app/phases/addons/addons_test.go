package addons

import (
	"context"
	"errors"
	"fmt"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/patches"
)

func noWait(context.Context) error { return nil }

func ensureBoth(t *testing.T, cluster *kube.Cluster, cfg *kubeinit.ClusterRuntimeConfig) *fake.Events {
	var none patches.Set
	ctx, events := fake.Record(t.Context())
	expect.NoError(t, errors.Join(EnsureCoreDNS(ctx, cluster, cfg, none, noWait), EnsureKubeProxy(ctx, cluster, cfg, []string{"HTTPS_PROXY=http://me:hunter2@proxy"}, none)))
	return events
}

func TestASecondRunKeepsWhatOperatorsOwn(t *testing.T) {
	cluster, store := fake.NewCluster()
	events := ensureBoth(t, cluster, fake.Config())
	expect.Contains(t, events.Text(event.Created), "clusterIP: 10.96.0.10", "server: https://192.0.2.10:6443", "@proxy")
	expect.Lacks(t, events.Text(), "hunter2")

	deployment, corefile := &appsv1.Deployment{ObjectMeta: kube.System(CoreDNS)}, &corev1.ConfigMap{ObjectMeta: kube.System(CoreDNS)}
	expect.NoError(t, errors.Join(
		cluster.Edit(t.Context(), deployment, func() error { deployment.Spec.Replicas = new(int32(7)); return nil }),
		cluster.Edit(t.Context(), corefile, func() error { corefile.Data["Corefile"] = "theirs"; return nil })))
	writes := store.Writes()

	expect.Equal(t, ensureBoth(t, cluster, fake.Config()).Changes(), nil)
	expect.Equal(t, store.Writes(), writes)
}

func TestAChangedSettingReachesKubeProxyAlone(t *testing.T) {
	cluster, _ := fake.NewCluster()
	cfg := fake.Config()
	ensureBoth(t, cluster, cfg)
	cfg.KubeProxy["mode"] = "nftables"
	changes := ensureBoth(t, cluster, cfg).Changes()
	expect.Equal(t, len(changes), 1)
	expect.Contains(t, changes[0].Text+changes[0].Diff, "ConfigMap kube-system/kube-proxy", "+mode: nftables")
}

func TestACorefileThatCannotBeReadIsNotReplaced(t *testing.T) {
	cluster, store := fake.NewCluster()
	corefile := &corev1.ConfigMap{ObjectMeta: kube.System(CoreDNS), Data: map[string]string{"Corefile": "theirs"}}
	expect.NoError(t, cluster.Create(t.Context(), corefile))
	store.Fail = func(op fake.Op, subject string) error {
		if op != fake.Read || subject != "ConfigMap kube-system/coredns" {
			return nil
		}
		store.Fail = nil
		return errors.New("timed out")
	}
	var none patches.Set
	expect.Error(t, EnsureCoreDNS(t.Context(), cluster, fake.Config(), none, noWait), "timed out")
	expect.Contains(t, fmt.Sprint(store.Snapshot()["ConfigMap kube-system/coredns"]), "theirs")
}
