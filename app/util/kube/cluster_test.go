package kube_test

import (
	"context"
	"errors"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

type data = map[string]string

func configMap(name string, d data) *corev1.ConfigMap {
	return &corev1.ConfigMap{ObjectMeta: kube.System(name), Data: d}
}

func dataOf(t *testing.T, cluster *kube.Cluster, name string) data {
	live := configMap(name, nil)
	_, err := cluster.Get(t.Context(), live)
	expect.NoError(t, err)
	return live.Data
}

func TestEnsure(t *testing.T) {
	lowerCase := func(_, value string) string { return strings.ToLower(value) }
	for name, c := range map[string]struct {
		live, given, want data
		settings          bool
		kind              event.Kind
	}{
		"absent":                         {nil, data{"a": "x"}, data{"a": "x"}, false, event.Created},
		"others have added to it":        {data{"a": "x", "b": "y"}, data{"a": "x"}, data{"a": "x", "b": "y"}, false, event.Kept},
		"different":                      {data{"a": "X", "b": "y"}, data{"a": "x"}, data{"a": "x", "b": "y"}, false, event.Updated},
		"absent settings":                {nil, data{"a": "x"}, data{"a": "x"}, true, event.Created},
		"settings of the same meaning":   {data{"a": "X"}, data{"a": "x"}, data{"a": "X"}, true, event.Kept},
		"one of two settings differs":    {data{"a": "X", "b": "y"}, data{"a": "x", "b": "z"}, data{"a": "X", "b": "z"}, true, event.Updated},
		"a blank setting is not missing": {data{"b": "y"}, data{"a": ""}, data{"a": "", "b": "y"}, true, event.Updated},
	} {
		t.Run(name, func(t *testing.T) {
			cluster, store := fake.NewCluster()
			if c.live != nil {
				expect.NoError(t, cluster.Create(t.Context(), configMap("c", c.live)))
			}
			writes := store.Writes()
			ctx, events := fake.Record(t.Context())
			if c.settings {
				expect.NoError(t, cluster.EnsureSettings(ctx, configMap("c", c.given), lowerCase))
			} else {
				expect.NoError(t, cluster.Ensure(ctx, configMap("c", c.given)))
			}
			expect.Equal(t, dataOf(t, cluster, "c"), c.want)
			expect.Equal(t, []int{len(events.Of()), len(events.Of(c.kind))}, []int{1, 1})
			expect.Equal(t, store.Writes() == writes, c.kind == event.Kept)
		})
	}
}

func TestSecretsAreInNoDiff(t *testing.T) {
	cluster, _ := fake.NewCluster()
	ctx, events := fake.Record(t.Context())
	secret := func(name, value string) *corev1.Secret {
		return &corev1.Secret{ObjectMeta: kube.System(name), StringData: data{"key": value}}
	}
	edited := secret("a", "")
	expect.NoError(t, errors.Join(
		cluster.Create(ctx, secret("a", "hunter1")), cluster.Ensure(ctx, secret("a", "hunter2"), secret("b", "hunter3")),
		cluster.Edit(ctx, edited, func() error { edited.StringData["key"] = "hunter4"; return nil })))
	expect.Equal(t, len(events.Changes()), 4)
	expect.Lacks(t, events.Text(), "hunter")
}

func TestEditStartsOverWhenAnotherWriterComesBetween(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cluster, _ := fake.NewCluster()
		expect.NoError(t, cluster.Create(t.Context(), configMap("c", data{"list": "", "dropped": "x"})))
		object, interrupted := configMap("c", nil), false
		expect.NoError(t, cluster.Edit(t.Context(), object, func() error {
			object.Data = data{"list": object.Data["list"] + "ours"}
			if interrupted {
				return nil
			}
			interrupted = true
			return cluster.Ensure(t.Context(), configMap("c", data{"list": "theirs,"}))
		}))
		expect.Equal(t, dataOf(t, cluster, "c"), data{"list": "theirs,ours"})
	})
}

func TestPlanSeesItsOwnWritesAndMakesNone(t *testing.T) {
	cluster, store := fake.NewCluster()
	ctx := t.Context()
	expect.NoError(t, cluster.Ensure(ctx, configMap("deleted", nil), configMap("edited", data{"a": "x"}), configMap("untouched", nil)))
	before := store.Snapshot()
	plan := &kube.Cluster{Store: new(kube.Plan).Over(store)}

	_, err := plan.Delete(ctx, configMap("deleted", nil))
	expect.NoError(t, errors.Join(err, plan.Ensure(ctx, configMap("edited", data{"b": "y"})), plan.Create(ctx, configMap("created", nil))))
	expect.Error(t, plan.Create(ctx, configMap("untouched", nil)), "already exists")

	for namespace, want := range map[string]string{"kube-system": "created edited untouched ", "": "created edited untouched ", "default": ""} {
		listed, err := kube.List[corev1.ConfigMap](ctx, plan, namespace, metav1.ListOptions{})
		expect.NoError(t, err)
		var names string
		for _, item := range listed {
			names += item.Name + " "
		}
		expect.Equal(t, names, want)
	}
	expect.Equal(t, dataOf(t, plan, "edited"), data{"a": "x", "b": "y"})
	expect.Equal(t, store.Snapshot(), before)
}

func TestPlanAsksASilentServerOnce(t *testing.T) {
	_, store := fake.NewCluster()
	asked := 0
	store.Fail = func(fake.Op, string) error { asked++; return syscall.ECONNREFUSED }
	plan := &kube.Cluster{Store: new(kube.Plan).Over(store)}
	ctx, events := fake.Record(t.Context())
	_, err := plan.Get(ctx, configMap("a", nil))
	expect.Equal(t, errors.Is(err, event.ErrUnknown), true)
	expect.NoError(t, plan.Ensure(ctx, configMap("b", nil)))
	expect.Contains(t, events.Text(event.Created), "the cluster cannot be read")
	expect.Equal(t, asked, 1)
}

func TestPlanAsksAgainAfterAReadThatWasCanceled(t *testing.T) {
	_, store := fake.NewCluster()
	impatient, cancel := context.WithCancel(t.Context())
	store.Fail = func(fake.Op, string) error { cancel(); return context.Canceled }
	plan := &kube.Cluster{Store: new(kube.Plan).Over(store)}
	_, err := plan.Get(impatient, configMap("a", nil))
	expect.Equal(t, errors.Is(err, event.ErrUnknown), true)
	store.Fail = nil
	_, err = plan.Get(t.Context(), configMap("a", nil))
	expect.NoError(t, err)
}
