package node

import (
	"errors"
	"strconv"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/token"
)

func ttl(d time.Duration) *metav1.Duration { return &metav1.Duration{Duration: d} }

func TestEnsureAgain(t *testing.T) {
	type spec = v1beta4.BootstrapToken
	start := fake.CAStart()
	fixed := &metav1.Time{Time: start.Add(100 * time.Hour)}
	for name, c := range map[string]struct {
		first, second spec
		later         time.Duration
		sameToken     bool
		existed       bool
		// lasts is counted from the first run; 0 is for ever.
		lasts time.Duration
	}{
		"a generated token is found":        {spec{}, spec{}, time.Hour, true, true, 24 * time.Hour},
		"an expired generated one is not":   {spec{}, spec{}, 24 * time.Hour, false, false, 48 * time.Hour},
		"a given token keeps its expiry":    {spec{Token: fake.Token}, spec{Token: fake.Token}, time.Hour, true, true, 24 * time.Hour},
		"an expired given one is recreated": {spec{Token: fake.Token}, spec{Token: fake.Token}, 25 * time.Hour, true, false, 49 * time.Hour},
		"another secret is another token":   {spec{Token: fake.Token}, spec{Token: "abcdef.zzzzzzzzzzzzzzzz"}, 23 * time.Hour, false, false, 47 * time.Hour},
		"a ttl of zero is for ever":         {spec{}, spec{TTL: ttl(0)}, time.Hour, true, true, 0},
		"for ever can be taken back":        {spec{TTL: ttl(0)}, spec{}, time.Hour, true, true, 25 * time.Hour},
		"a given expiry wins":               {spec{}, spec{Expires: fixed}, time.Hour, true, true, 100 * time.Hour},
		"a usage can be taken away":         {spec{}, spec{Usages: []string{token.UsageSigning}}, time.Hour, true, true, 24 * time.Hour},
	} {
		t.Run(name, func(t *testing.T) {
			cluster, _ := fake.NewCluster()
			ctx, events := fake.Record(t.Context())
			c.first.SetDefaults()
			c.second.SetDefaults()
			first, err := Ensure(ctx, cluster, []spec{c.first}, start)
			expect.NoError(t, err)
			second, err := Ensure(ctx, cluster, []spec{c.second}, start.Add(c.later))
			expect.NoError(t, err)

			got := second[0]
			expect.Equal(t, []bool{first[0].Existed, got.Token == first[0].Token, got.Existed}, []bool{false, c.sameToken, c.existed})
			var expires time.Time
			if c.lasts > 0 {
				expires = start.Add(c.lasts)
			}
			expect.Equal(t, got.Expires, expires)
			stored := got.ToSecret()
			_, err = cluster.Get(ctx, stored)
			expect.NoError(t, err)
			expect.Equal(t, stored.Data, got.ToSecret().Data)
			for _, e := range events.Of() {
				expect.Equal(t, e.Diff, "")
			}
		})
	}
}

func TestASecondRunWritesNothing(t *testing.T) {
	cluster, store := fake.NewCluster()
	run := func(now time.Time) []string {
		tokens, err := Ensure(t.Context(), cluster, []v1beta4.BootstrapToken{{TTL: ttl(time.Hour)}, {Token: fake.Token}, {}}, now)
		expect.NoError(t, errors.Join(err, AllowJoin(t.Context(), cluster)))
		return []string{tokens[0].Token.Reveal(), tokens[1].Token.Reveal(), tokens[2].Token.Reveal(), strconv.Itoa(store.Writes())}
	}
	first := run(fake.CAStart())
	expect.Equal(t, run(fake.CAStart().Add(time.Minute)), first)
	expect.Equal(t, first[0] == first[2], false)
}

func TestCreateListDelete(t *testing.T) {
	cluster, _ := fake.NewCluster()
	ctx, events := fake.Record(t.Context())
	grant, err := NewGrant(v1beta4.BootstrapToken{Token: fake.Token}, fake.CAStart())
	expect.NoError(t, err)
	damaged := grant.ToSecret()
	damaged.Name = "bootstrap-token-broken"
	expect.NoError(t, errors.Join(Create(ctx, cluster, grant), cluster.Ensure(ctx, damaged, &corev1.Secret{ObjectMeta: kube.System("unrelated")})))
	expect.Error(t, Create(ctx, cluster, grant), "the ID abcdef already exists")

	listed, err := List(ctx, cluster, "")
	expect.NoError(t, err)
	expect.Equal(t, len(listed) == 1 && listed[0].Token == grant.Token, true)
	expect.Equal(t, events.Text(event.Warned), "the Secret bootstrap-token-broken holds a token with another ID, abcdef\n")

	for _, want := range []bool{true, false} {
		existed, err := Delete(ctx, cluster, "abcdef")
		expect.NoError(t, err)
		expect.Equal(t, existed, want)
	}
}

func TestAllowJoinGrantsNoMoreThanAJoinNeeds(t *testing.T) {
	cluster, _ := fake.NewCluster()
	expect.NoError(t, AllowJoin(t.Context(), cluster))
	bindings, err := kube.List[rbacv1.ClusterRoleBinding](t.Context(), cluster, "", metav1.ListOptions{})
	expect.NoError(t, err)
	roles := map[string][]string{}
	for _, binding := range bindings {
		for _, subject := range binding.Subjects {
			roles[subject.Kind+" "+subject.Name] = append(roles[subject.Kind+" "+subject.Name], binding.RoleRef.Name)
		}
	}
	expect.Equal(t, roles, map[string][]string{
		"Group " + token.NodeGroup:           {"kubeadm:get-nodes", "system:node-bootstrapper", "system:certificates.k8s.io:certificatesigningrequests:nodeclient"},
		"Group system:nodes":                 {"system:certificates.k8s.io:certificatesigningrequests:selfnodeclient"},
		"User kube-apiserver-kubelet-client": {"system:kubelet-api-admin"},
	})
}
