package etcd

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	etcdutil "github.com/kubeinit/kubeinit/app/util/etcd"
	"github.com/kubeinit/kubeinit/app/util/event"
)

func TestCheckQuorumWithout(t *testing.T) {
	for _, c := range []struct{ voters, down, leaving, want string }{
		{"a", "", "a", ""},
		{"a b", "", "a", ""},
		{"a b", "b", "a", "b cannot be reached"},
		{"a b c", "c", "c", ""},
		{"a b c", "c", "a", "`kubeinit node remove c`"},
		{"a b c d", "d", "a", ""},
		{"a b c d e", "d e", "a", "d and e cannot be reached"},
		{"a b c", "c", "learner", ""},
	} {
		cluster := &fake.Etcd{}
		for i, name := range strings.Fields(c.voters) {
			cluster.AddVoter(name, fmt.Sprint("192.0.2.", i+1))
		}
		_, err := cluster.AddLearner(t.Context(), "https://192.0.2.99:2380")
		expect.NoError(t, err)
		cluster.Start("learner", "https://192.0.2.99:2380")
		cluster.Down = strings.Fields(c.down)
		members := cluster.List()
		leaving := members[slices.IndexFunc(members, func(m etcdutil.Member) bool { return m.Name == c.leaving })]
		expect.Error(t, CheckQuorumWithout(t.Context(), cluster, members, leaving), c.want)
	}
}

func TestRemoveMemberLeavesTheLastVoter(t *testing.T) {
	w := newEnvironment(t)
	w.members.AddVoter("second", "192.0.2.2")
	w.members.AddVoter("third", "192.0.2.3")
	ctx, events := fake.Record(t.Context())
	for _, want := range []string{"second third", "third", "third"} {
		members := w.members.List()
		expect.NoError(t, RemoveMember(ctx, w.members, members, members[0]))
		expect.Equal(t, w.roles(), want)
	}
	expect.Equal(t, events.Text(event.Warned), TwoVoters+"\n")
}

const database = "/data/etcd/member/snap/db"

func runningMember(t *testing.T) *fake.Host {
	h, cfg := fake.NewHost(), fake.Config()
	cfg.Cluster.Etcd.Local.DataDir = "/data/etcd"
	expect.NoError(t, EnsureLocal(t.Context(), h.Host, cfg, Options{}))
	h.Disk.Put(database, "keys")
	h.CRI.SetPod(fake.StaticPod(kubeinit.Etcd, nil))
	return h
}

func TestEraseDeletesNoDataUntilEtcdHasStopped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := runningMember(t)
		h.CRI.Fail = fake.FailOn(fake.Remove, kubeinit.Etcd, errors.New("stuck"))
		expect.Error(t, Erase(t.Context(), h.Host, ""), "stuck")
		expect.Equal(t, []bool{h.Exists(kubeinit.ManifestPath(kubeinit.Etcd)), h.Exists(database)}, []bool{false, true})

		h.CRI.Fail = nil
		expect.NoError(t, Erase(t.Context(), h.Host, ""))
		expect.Equal(t, h.Exists(database), false)

		h.Disk.Put(database, "another program's")
		expect.NoError(t, Erase(t.Context(), h.Host, ""))
		expect.Equal(t, h.Exists(database), true)
	})
}

func TestEraseNeedsNoRecord(t *testing.T) {
	for name, spoil := range map[string]func(*fake.Disk){
		"full disk":      func(d *fake.Disk) { d.Fail = fake.FailOn(fake.Write, nodestate.RecordPath, syscall.ENOSPC) },
		"damaged record": func(d *fake.Disk) { d.Put(nodestate.RecordPath, "{") },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				h := runningMember(t)
				spoil(h.Disk)
				expect.NoError(t, Erase(t.Context(), h.Host, ""))
				expect.Equal(t, h.Exists(database), false)
			})
		})
	}
}

func TestWithoutAQuorumNoVoterOfSeveralMayGo(t *testing.T) {
	cluster := &fake.Etcd{Down: []string{"a", "b"}}
	cluster.AddVoter("a", "192.0.2.1")
	expect.NoError(t, CheckNotNeededForQuorum(t.Context(), cluster, "https://192.0.2.1:2380"))
	cluster.AddVoter("b", "192.0.2.2")
	expect.Error(t, CheckNotNeededForQuorum(t.Context(), cluster, "https://192.0.2.1:2380"), "no quorum among its voters [a b]")
	expect.NoError(t, CheckNotNeededForQuorum(t.Context(), cluster, "https://192.0.2.3:2380"))
}
