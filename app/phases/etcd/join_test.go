package etcd

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/internal/leaselock"
	"github.com/kubeinit/kubeinit/app/phases/health"
	"github.com/kubeinit/kubeinit/app/util/await"
	etcdutil "github.com/kubeinit/kubeinit/app/util/etcd"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/pki"
)

// environment is a cluster with one control plane, for others to join.
type environment struct {
	t       *testing.T
	cluster *kube.Cluster
	store   *fake.Store
	members *fake.Etcd
}

func newEnvironment(t *testing.T) environment {
	w := environment{t: t, members: &fake.Etcd{}}
	w.cluster, w.store = fake.NewCluster()
	w.members.AddVoter("first", "192.0.2.1")
	expect.NoError(t, w.cluster.Create(t.Context(), &discoveryv1.EndpointSlice{
		ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: "kubernetes"}, Endpoints: []discoveryv1.Endpoint{{Addresses: []string{"192.0.2.1"}}},
	}))
	return w
}

// roles lists the members, such as "first second? 3?", with a question mark on each learner.
func (w environment) roles() string {
	var roles []string
	for _, member := range w.members.List() {
		roles = append(roles, member.String()+map[bool]string{true: "?"}[member.Learner])
	}
	return strings.Join(roles, " ")
}

type node struct {
	Joiner
	host *fake.Host
	// starts says whether etcd comes up once it has a manifest.
	starts bool
}

func (w environment) node(name, address string) *node {
	h, cfg, ca := fake.NewHost(), fake.Config(), fake.NewCA(w.t)
	cfg.Node.Name, cfg.LocalAPIEndpoint.AdvertiseAddress = name, address
	key, err := pki.EncodeKey(ca.Key)
	expect.NoError(w.t, err)
	h.Disk.Put(cfg.CertPath("etcd/ca.crt"), string(ca.PEM))
	h.Disk.Put(cfg.CertPath("apiserver-etcd-client.crt"), string(ca.PEM))
	h.Disk.Put(cfg.CertPath("apiserver-etcd-client.key"), string(key))
	h.Systemd.Set("kubelet", host.Unit{Running: true})
	n := &node{host: h, starts: true, Joiner: Joiner{
		Host: h.Host, Config: cfg, Cluster: w.cluster, Dial: w.members.Dial, Watch: health.NewWatch(h.Host, cfg), Options: Options{Startup: 2 * time.Minute},
	}}
	h.Wait = func(ctx context.Context, what string, timeout time.Duration, probe await.Probe) error {
		return await.Until(ctx, what, timeout, func(ctx context.Context) error {
			err := probe(ctx)
			if err != nil && n.starts && h.Exists(kubeinit.ManifestPath(kubeinit.Etcd)) && etcdutil.WithPeerURL(w.members.List(), PeerURL(cfg)) != nil {
				h.Disk.Put("/var/lib/etcd/member/wal", "log")
				w.members.Start(name, PeerURL(cfg))
			}
			return err
		})
	}
	return n
}

func (n *node) joinFor(ctx context.Context, d time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, d)
	defer cancel()
	return n.Join(ctx)
}

func TestJoinAndJoinAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newEnvironment(t)
		n := w.node("second", "192.0.2.2")
		ctx, events := fake.Record(t.Context())
		expect.NoError(t, n.Join(ctx))
		expect.Equal(t, w.roles(), "first second")
		expect.Contains(t, events.Text(event.Warned), TwoVoters)
		expect.Contains(t, n.host.Disk.Text(kubeinit.ManifestPath(kubeinit.Etcd)),
			"--initial-cluster=first=https://192.0.2.1:2380,second=https://192.0.2.2:2380\n", "--initial-cluster-state=existing")
		expect.Equal(t, w.store.Snapshot()["Lease kube-system/"+leaseName], nil)

		ctx, events = fake.Record(t.Context())
		expect.NoError(t, n.Join(ctx))
		expect.Equal(t, events.Changes(), nil)
	})
}

func TestJoinersAcquireTheLeaseOneAtATime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newEnvironment(t)
		ctx, events := fake.Record(t.Context())
		var group sync.WaitGroup
		results := make([]error, 3)
		for i := range results {
			n := w.node(fmt.Sprint("n", i), fmt.Sprint("192.0.2.", i+2))
			group.Go(func() { results[i] = n.Join(ctx) })
		}
		group.Wait()
		expect.NoError(t, errors.Join(results...))
		expect.Equal(t, slices.Sorted(strings.FieldsSeq(w.roles())), []string{"first", "n0", "n1", "n2"})
		expect.Lacks(t, events.Text(event.Acted), "remove")
	})
}

func TestALearnerIsRemovedOnlyOnceItsLeaseHasRunOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newEnvironment(t)
		stuck, next := w.node("stuck", "192.0.2.2"), w.node("next", "192.0.2.3")
		stuck.starts = false
		const killedAfter = 4*leaseDuration + time.Second
		killed, joined := make(chan error), make(chan error)
		go func() { killed <- stuck.joinFor(t.Context(), killedAfter) }()
		synctest.Wait()
		go func() { joined <- next.Join(t.Context()) }()

		expect.Error(t, <-killed, "deadline exceeded")
		time.Sleep(leaseDuration - 3*time.Second)
		expect.Equal(t, w.roles(), "first 2?")

		expect.NoError(t, <-joined)
		expect.Equal(t, w.roles(), "first next")

		stuck.starts, stuck.Resuming = true, true
		expect.NoError(t, stuck.Join(t.Context()))
		expect.Equal(t, w.roles(), "first next stuck")
	})
}

func TestAnExpiredLeaseNeverCostsAVoter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newEnvironment(t)
		w.store.Fail = fake.FailOn(fake.Remove, "Lease kube-system/"+leaseName, errors.New("cut off"))
		expect.Error(t, w.node("second", "192.0.2.2").Join(t.Context()), "cut off")
		w.store.Fail = nil
		expect.NoError(t, w.node("third", "192.0.2.3").Join(t.Context()))
		expect.Equal(t, w.roles(), "first second third")
	})
}

func TestAnotherToolsLearnerStays(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newEnvironment(t)
		_, err := w.members.AddLearner(t.Context(), "https://192.0.2.9:2380")
		expect.NoError(t, err)
		expect.Error(t, w.node("second", "192.0.2.2").Join(t.Context()), "too many learner")
		expect.Error(t, w.node("third", "192.0.2.3").Join(t.Context()), "too many learner")
		expect.Equal(t, w.roles(), "first 2?")
	})
}

func TestAJoinThatFailsAtAnyRequestIsFinishedByTheNext(t *testing.T) {
	for failing, reached := int32(1), true; reached; failing++ {
		synctest.Test(t, func(t *testing.T) {
			w := newEnvironment(t)
			n := w.node("second", "192.0.2.2")
			var requests atomic.Int32
			fault := func(op fake.Op, _ string) error {
				if op != fake.Read && requests.Add(1) == failing {
					return errors.New("injected")
				}
				return nil
			}
			w.members.Fail, w.store.Fail, n.host.Disk.Fail = fault, fault, fault
			err := n.Join(t.Context())
			if reached = requests.Load() >= failing; !reached {
				expect.NoError(t, err)
			}
			n.Resuming = true
			expect.NoError(t, n.Join(t.Context()))
			expect.Equal(t, w.roles(), "first second")
			expect.Equal(t, w.store.Snapshot()["Lease kube-system/"+leaseName], nil)
		})
	}
}

func TestJoinWithACorrectedAddressClearsItsOwnLearner(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newEnvironment(t)
		n := w.node("second", "192.0.2.99")
		n.starts = false
		expect.Error(t, n.joinFor(t.Context(), time.Second), "deadline exceeded")
		n.Config.LocalAPIEndpoint.AdvertiseAddress, n.starts = "192.0.2.2", true
		expect.NoError(t, n.joinFor(t.Context(), leaseDuration/2))
		expect.Equal(t, w.roles(), "first second")
	})
}

func TestJoinRefusesAnotherMembersPlace(t *testing.T) {
	for _, c := range []struct {
		name, address string
		hasData       bool
		want          string
	}{
		{"first", "192.0.2.2", false, "`kubeinit node remove first`"},
		{"second", "192.0.2.1", false, "`kubeinit node remove first`"},
		{"second", "192.0.2.2", true, "a member that the cluster no longer has"},
	} {
		w := newEnvironment(t)
		n := w.node(c.name, c.address)
		if c.hasData {
			n.host.Disk.Put("/var/lib/etcd/member/wal", "log")
		}
		before := n.host.Disk.Snapshot()
		expect.Error(t, n.Join(t.Context()), c.want)
		expect.Equal(t, w.roles(), "first")
		expect.Equal(t, n.host.Disk.Snapshot(), before)
	}
}

func TestAResumedJoinMovesOldDataAway(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newEnvironment(t).node("second", "192.0.2.2")
		n.Resuming = true
		n.host.Disk.Put("/var/lib/etcd/member/wal", "old log")
		expect.NoError(t, n.Join(t.Context()))
		expect.Equal(t, n.host.Disk.Text("/var/lib/etcd/removed-member-20000101T000000Z/wal"), "old log")
	})
}

func TestAPlannedJoinChangesNothing(t *testing.T) {
	w := newEnvironment(t)
	n := w.node("second", "192.0.2.2")
	files, objects := n.host.Disk.Snapshot(), w.store.Snapshot()
	n.Host, n.Dial, n.Cluster = n.Host.Plan(), etcdutil.Plan(n.Dial), &kube.Cluster{Store: new(kube.Plan).Over(w.store)}
	n.Watch = health.NewWatch(n.Host, n.Config)
	ctx, events := fake.Record(t.Context())
	expect.NoError(t, n.Join(ctx))
	expect.Contains(t, events.Text(event.Acted, event.Created), "as a learner", "etcd.yaml", "promote")
	expect.Equal(t, w.roles(), "first")
	expect.Equal(t, n.host.Disk.Snapshot(), files)
	expect.Equal(t, w.store.Snapshot(), objects)
}

func TestAVoterKeepsItsAddress(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newEnvironment(t)
		n := w.node("second", "192.0.2.2")
		expect.NoError(t, n.Join(t.Context()))
		n.Config.Node.Name, n.Config.LocalAPIEndpoint.AdvertiseAddress, n.Resuming = "renamed", "192.0.2.3", true
		expect.Error(t, n.Join(t.Context()), "already votes as https://192.0.2.2:2380")
		expect.Equal(t, n.host.Exists("/var/lib/etcd/member/wal"), true)
	})
}

func TestAJoinerWhoseLeaseIsGoneStops(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newEnvironment(t)
		n := w.node("second", "192.0.2.2")
		n.starts = false
		result := make(chan error)
		go func() { result <- n.Join(t.Context()) }()
		synctest.Wait()
		expect.NoError(t, joinLock("second", "", w.members).End(t.Context(), w.cluster))
		expect.Error(t, <-result, leaselock.ErrLost.Error())
	})
}

func TestKeepTagKeepsOnlyADefaultTag(t *testing.T) {
	h, cfg := fake.NewHost(), fake.Config()
	for _, c := range []struct {
		given   string
		keepTag bool
		want    string
	}{{"3.6.1-0", false, "3.6.1-0"}, {"", true, "3.6.1-0"}, {"3.6.2-0", true, "3.6.2-0"}, {"", false, cfg.Release().EtcdTag()}} {
		cfg.Cluster.Etcd.Local.ImageTag = c.given
		expect.NoError(t, EnsureLocal(t.Context(), h.Host, cfg, Options{KeepTag: c.keepTag}))
		expect.Contains(t, h.Disk.Text(kubeinit.ManifestPath(kubeinit.Etcd)), "/etcd:"+c.want+"\n")
		expect.Equal(t, cfg.Cluster.Etcd.Local.ImageTag, c.given)
	}
}
