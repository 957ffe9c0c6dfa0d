package etcd

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/leaselock"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/phases/health"
	"github.com/kubeinit/kubeinit/app/util/await"
	etcdutil "github.com/kubeinit/kubeinit/app/util/etcd"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// Joiner makes this node a voting member of the cluster's etcd. A join does not change
// the quorum until its last step, the promotion.
type Joiner struct {
	Host    *host.Host
	Config  *kubeinit.ClusterRuntimeConfig
	Cluster *kube.Cluster
	Dial    etcdutil.Dialer
	Watch   *health.Watch
	Options Options
	// Patience is the timeout for each change of membership.
	Patience time.Duration
	// Resuming says that any data here is from an attempt of this same join, and may be moved away.
	Resuming bool
}

// Join does nothing if etcd is external. Run again, it resumes wherever it was stopped.
func (j Joiner) Join(ctx context.Context) error {
	cfg := j.Config
	if cfg.Cluster.Etcd.Local == nil {
		return nil
	}
	membership, members, err := j.connect(ctx)
	if err != nil {
		return err
	}
	if own := etcdutil.WithPeerURL(members, PeerURL(cfg)); own != nil && !own.Learner && own.Name != "" {
		if j.Resuming && len(etcdutil.Voters(members)) == 2 {
			event.Warn(ctx, "%s", TwoVoters)
		}
		if !j.Host.Exists(kubeinit.ManifestPath(kubeinit.Etcd)) {
			return write(ctx, j.Host, cfg, j.Options, j.initialCluster(members))
		}
		if err := EnsureLocal(ctx, j.Host, cfg, j.Options); err != nil {
			return err
		}
		return joinLock(cfg.Node.Name, PeerURL(cfg), membership).End(ctx, j.Cluster)
	}
	return joinLock(cfg.Node.Name, PeerURL(cfg), membership).Run(ctx, j.Host, j.Cluster, func(ctx context.Context) error {
		return j.learnAndVote(ctx, membership)
	})
}

// Check returns the error with which Join would refuse this host, and changes nothing.
func (j Joiner) Check(ctx context.Context) (err error) {
	if j.Config.Cluster.Etcd.Local != nil {
		_, _, err = j.connect(ctx)
	}
	return err
}

// connect reads the members, and fails unless this host can become one.
func (j Joiner) connect(ctx context.Context) (etcdutil.Membership, []etcdutil.Member, error) {
	cfg := j.Config
	endpoints, err := Endpoints(ctx, j.Cluster)
	if err != nil {
		return nil, nil, err
	}
	credentials, err := ClientTLS(j.Host, cfg.CertPath("etcd/ca.crt"), cfg.CertPath("apiserver-etcd-client.crt"), cfg.CertPath("apiserver-etcd-client.key"))
	if err != nil {
		return nil, nil, err
	}
	membership := j.Dial(endpoints, credentials, j.Patience)
	members, err := membership.Members(ctx)
	if err != nil {
		return nil, nil, err
	}
	return membership, members, j.checkPlace(members)
}

// checkPlace refuses to take the place of a member whose data is elsewhere, and to join with data that belongs to no member.
func (j Joiner) checkPlace(members []etcdutil.Member) error {
	name, dataDir := j.Config.Node.Name, j.Config.Cluster.Etcd.Local.DataDir
	own, hasData := etcdutil.WithPeerURL(members, PeerURL(j.Config)), HasData(j.Host, dataDir)
	if local, _ := ReadLocal(j.Host); local != nil && local.PeerURL != PeerURL(j.Config) && etcdutil.WithPeerURL(etcdutil.Voters(members), local.PeerURL) != nil {
		return fmt.Errorf("this host's etcd already votes as %s, which cannot become %s; give the earlier address, or run `kubeinit reset`", local.PeerURL, PeerURL(j.Config))
	}
	for _, member := range members {
		isOwn := own != nil && member.ID == own.ID
		if member.Name != "" && !member.Learner && (isOwn && !hasData || !isOwn && member.Name == name) {
			return fmt.Errorf("etcd already has a member %s at %s, whose data is not on this host; if it is dead, run `kubeinit node remove %[1]s` on a control plane",
				member, strings.Join(member.PeerURLs, ","))
		}
	}
	if own == nil && hasData && !j.Resuming {
		return fmt.Errorf("%s holds the data of a member that the cluster no longer has; run `kubeinit reset`, then join again", dataDir)
	}
	return nil
}

func (j Joiner) learnAndVote(ctx context.Context, membership etcdutil.Membership) error {
	peerURL := PeerURL(j.Config)
	members, err := membership.Members(ctx)
	if err != nil {
		return err
	}
	own := etcdutil.WithPeerURL(members, peerURL)
	if own != nil && own.Learner && own.Name != "" && !HasData(j.Host, j.Config.Cluster.Etcd.Local.DataDir) {
		// A member that has started once cannot start again without its data.
		if err := remove(ctx, membership, *own); err != nil {
			return err
		}
		own = nil
	}
	if own == nil {
		if err := j.clearEarlierAttempt(ctx); err != nil {
			return err
		}
		if members, err = membership.AddLearner(ctx, peerURL); err != nil {
			return err
		}
		event.Act(ctx, "add %s to etcd as a learner", peerURL)
		own = etcdutil.WithPeerURL(members, peerURL)
	}
	if err := write(ctx, j.Host, j.Config, j.Options, j.initialCluster(members)); err != nil {
		return err
	}
	err = j.Watch.Until(ctx, "this node's etcd to start", j.Options.Startup, func(ctx context.Context) error {
		members, err := membership.Members(ctx)
		switch learner := etcdutil.WithPeerURL(members, peerURL); {
		case err != nil:
			return err
		case learner == nil:
			return await.Stop(leaselock.ErrLost)
		case learner.Name == "":
			return errors.New("it has not reached the other members yet; they must be able to reach " + peerURL)
		}
		return nil
	}, kubeinit.Etcd)
	if err != nil {
		return err
	}
	if err := membership.Promote(ctx, own.ID); err != nil {
		return err
	}
	event.Act(ctx, "promote this node's etcd member to a voter")
	if voters := slices.DeleteFunc(members, func(m etcdutil.Member) bool { return m.Learner && !slices.Contains(m.PeerURLs, peerURL) }); len(voters) == 2 {
		event.Warn(ctx, "%s", TwoVoters)
	}
	return nil
}

// TwoVoters is the warning for a cluster of two.
const TwoVoters = "etcd has two voters, so the loss of either stops the cluster; join a third control plane"

func (j Joiner) initialCluster(members []etcdutil.Member) string {
	var peers []string
	for _, member := range members {
		name := member.String()
		if slices.Contains(member.PeerURLs, PeerURL(j.Config)) {
			name = j.Config.Node.Name
		}
		for _, url := range member.PeerURLs {
			peers = append(peers, name+"="+url)
		}
	}
	slices.Sort(peers)
	return strings.Join(peers, ",")
}

// clearEarlierAttempt stops a learner that the cluster has since removed, and moves its data to another directory.
func (j Joiner) clearEarlierAttempt(ctx context.Context) error {
	dataDir := j.Config.Cluster.Etcd.Local.DataDir
	if !j.Host.Exists(kubeinit.ManifestPath(kubeinit.Etcd)) && !HasData(j.Host, dataDir) {
		return nil
	}
	if err := stop(ctx, j.Host, j.Config.Node.CRISocket); err != nil {
		return err
	}
	if !HasData(j.Host, dataDir) {
		return nil
	}
	movedTo := path.Join(dataDir, "removed-member-"+j.Host.Timestamp())
	if err := j.Host.Files.Rename(path.Join(dataDir, "member"), movedTo); err != nil {
		return err
	}
	event.Act(ctx, "move the data of an earlier attempt to %s", movedTo)
	return nil
}

// stop removes etcd's manifest, and returns once etcd no longer runs.
func stop(ctx context.Context, h *host.Host, socket string) error {
	if err := h.Remove(ctx, kubeinit.ManifestPath(kubeinit.Etcd)); err != nil {
		return err
	}
	runtime := h.Runtime(socket)
	return h.Wait(event.Quiet(ctx), "etcd to stop", time.Minute, func(ctx context.Context) error {
		pods, err := runtime.Pods(ctx)
		if err != nil {
			// A reset must work while the runtime is down, and warns of that itself. But a runtime that hangs may still be running etcd.
			return ctx.Err()
		}
		sandboxes := podmanifest.Sandboxes(pods, kubeinit.Etcd)
		for _, sandbox := range sandboxes {
			if err := runtime.RemovePod(ctx, sandbox.ID); err != nil {
				return err
			}
		}
		if len(sandboxes) > 0 {
			return errors.New("its pod is still there")
		}
		return nil
	})
}

func remove(ctx context.Context, membership etcdutil.Membership, member etcdutil.Member) error {
	if err := membership.Remove(ctx, member); err != nil {
		return fmt.Errorf("remove etcd member %s: %w", member, err)
	}
	event.Act(ctx, "remove etcd member %s (%s)", member, strings.Join(member.PeerURLs, ","))
	return nil
}
