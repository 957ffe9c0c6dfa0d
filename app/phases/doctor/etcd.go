package doctor

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/phases/etcd"
	"github.com/kubeinit/kubeinit/app/phases/marknode"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	etcdutil "github.com/kubeinit/kubeinit/app/util/etcd"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

func (n *Node) examineEtcd(ctx context.Context) []output.Check {
	if !n.cfg.IsControlPlane() {
		return nil
	}
	local, err := etcd.ReadLocal(n.host)
	if err == nil && local == nil {
		return probe(ctx, preflight.ExternalEtcd(n.host, n.cfg.Cluster.Etcd.External, n.dialEtcd)...)
	}
	var membership etcdutil.Membership
	var members []etcdutil.Member
	if err == nil {
		membership, members, err = n.etcdMembers(ctx, local)
	}
	if err != nil {
		return []output.Check{finding("Quorum", "", mayPass(err))}
	}
	slices.SortFunc(members, func(a, b etcdutil.Member) int { return strings.Compare(a.String(), b.String()) })
	findings := make([]output.Check, len(members))
	var group sync.WaitGroup
	voters := 0
	for i, member := range members {
		if !member.Learner {
			voters++
		}
		group.Go(func() {
			findings[i] = n.examineMember(ctx, membership, member, len(members) == 1 || slices.Contains(member.PeerURLs, local.PeerURL))
		})
	}
	group.Wait()
	switch {
	case etcdutil.WithPeerURL(members, local.PeerURL) == nil && len(members) == 1 && members[0].Name == n.Name():
		// A reset here would erase the only copy of the data.
		err = preflight.Warning(fmt.Errorf("etcd knows this member as %s, and its manifest says %s; "+
			"correct the one that is wrong, as with `etcdctl member update`",
			strings.Join(members[0].PeerURLs, ","), local.PeerURL))
	case etcdutil.WithPeerURL(members, local.PeerURL) == nil:
		err = errors.New("this node has been removed from etcd; run `kubeinit reset`, then join again")
	case voters == 2:
		err = preflight.Warning(errors.New(etcd.TwoVoters))
	}
	return append(findings, finding("Quorum", fmt.Sprintf("voters: %d, of which %d may fail", voters, (voters-1)/2), err),
		finding("MemberNodes", "", n.checkMemberNodes(ctx, members, local)))
}

func (n *Node) etcdMembers(ctx context.Context, local *etcd.Local) (etcdutil.Membership, []etcdutil.Member, error) {
	membership, err := local.Dial(n.host, n.dialEtcd, 0)
	if err != nil {
		return nil, nil, err
	}
	members, err := membership.Members(ctx)
	if err != nil {
		if silent := silentVoters(ctx, membership); len(silent) > 0 {
			err = fmt.Errorf("etcd has no quorum, and these members do not answer: %s", strings.Join(silent, ", "))
		}
	}
	return membership, members, err
}

// silentVoters names the voters that do not answer, as far as any member still knows them. It needs no quorum.
func silentVoters(ctx context.Context, membership etcdutil.Membership) []string {
	members, _ := membership.LastKnownMembers(ctx) // The caller reports that no member answers.
	voters := etcdutil.Voters(members)
	silent := make([]string, len(voters))
	var group sync.WaitGroup
	for i, voter := range voters {
		group.Go(func() {
			if _, err := membership.Version(ctx, voter); err != nil {
				silent[i] = fmt.Sprintf("%s (%s)", voter, strings.Join(voter.PeerURLs, ","))
			}
		})
	}
	group.Wait()
	slices.Sort(silent)
	return slices.DeleteFunc(silent, func(name string) bool { return name == "" })
}

// examineMember suggests removing a member only if it is on another host, and so is not the only one.
func (n *Node) examineMember(ctx context.Context, membership etcdutil.Membership, member etcdutil.Member, isLocal bool) output.Check {
	name, urls := "Member-"+member.String(), strings.Join(member.PeerURLs, ",")
	err := membership.Check(ctx, member)
	var alarms []string
	if reader, reads := membership.(etcdutil.AlarmReader); reads && (err == nil || strings.Contains(err.Error(), "alarm:")) {
		alarms, _ = reader.Alarms(ctx, member) // Check has reported a member that does not answer.
	}
	switch {
	case slices.Contains(alarms, etcdutil.AlarmCorrupt):
		err = fmt.Errorf(corruptAdvice, n.etcdctl())
	case slices.Contains(alarms, etcdutil.AlarmNoSpace):
		err = fmt.Errorf(noSpaceAdvice, kubeinit.ManifestPath(kubeinit.Etcd), n.etcdctl())
	case member.Learner && isLocal:
		err = preflight.Warning(fmt.Errorf("a learner at %s; run this host's join again to finish it", urls))
	case member.Learner:
		err = preflight.Warning(fmt.Errorf("a learner at %s; if its join was abandoned, run `kubeinit node remove %s`", urls, member))
	case err != nil && isLocal:
		err = mayPass(fmt.Errorf("%w; this is this host's own member, whose log is in %s/kube-system_etcd-*", err, podLogsDir))
	case err != nil:
		err = fmt.Errorf("%w; run `kubeinit doctor` on its host. Run `kubeinit node remove %s` only if that host is permanently gone", err, member)
	}
	return finding(name, urls, err)
}

const noSpaceAdvice = `its database has reached its quota (alarm NOSPACE), so etcd refuses writes. No data is lost.
Free space with ` + "`etcdctl compact REVISION` (`etcdctl endpoint status -w json` shows it) and `etcdctl defrag --cluster`," + `
or raise the quota: set --quota-backend-bytes in %s on each control plane, and later in etcd.local.extraArgs.
Then run ` + "`etcdctl alarm disarm`. Here etcdctl is `%s`"

const corruptAdvice = `its data differs from the other members' or is damaged (alarm CORRUPT), so etcd refuses requests. Keep a copy of its data directory.
If most members have no alarm, run ` + "`kubeinit reset`" + ` on its host, disarm the alarm and join that host again.
Otherwise restore the cluster with ` + "`kubeinit backup restore`. To disarm the alarm, run `%s alarm disarm`"

// etcdctl returns the command that runs it in this node's etcd pod.
func (n *Node) etcdctl() string {
	return fmt.Sprintf("kubectl -n kube-system exec etcd-%s -- etcdctl --cacert %s --cert %s --key %s",
		n.Name(), n.cfg.CertPath("etcd/ca.crt"), n.cfg.CertPath("etcd/peer.crt"), n.cfg.CertPath("etcd/peer.key"))
}

// checkMemberNodes compares etcd's voters with the control plane Nodes.
func (n *Node) checkMemberNodes(ctx context.Context, members []etcdutil.Member, local *etcd.Local) error {
	if err := n.asAdmin(); err != nil {
		return err
	}
	nodes, err := kube.List[corev1.Node](ctx, n.cluster, "", metav1.ListOptions{})
	if err != nil {
		return mayPass(err)
	}
	// A member need not have its Node's name.
	runsOn := func(member etcdutil.Member, node corev1.Node) bool {
		if member.Name == node.Name || node.Name == n.Name() && slices.Contains(member.PeerURLs, local.PeerURL) {
			return true
		}
		return slices.ContainsFunc(member.PeerURLs, func(peerURL string) bool {
			peer, err := url.Parse(peerURL)
			return err == nil && slices.ContainsFunc(node.Status.Addresses, func(a corev1.NodeAddress) bool { return a.Address == peer.Hostname() })
		})
	}
	var problems []error
	for _, member := range etcdutil.Voters(members) {
		switch {
		case slices.ContainsFunc(nodes, func(node corev1.Node) bool { return runsOn(member, node) }):
		case slices.Contains(member.PeerURLs, local.PeerURL):
			problems = append(problems, fmt.Errorf("this host's etcd member %s has no Node; "+
				"finish this host's init or join, or run `systemctl restart kubelet`", member))
		default:
			problems = append(problems, fmt.Errorf("etcd member %s at %s counts toward the quorum and has no Node; on its host, run the same join again, "+
				"or `kubeinit reset` to leave. If that host is permanently gone, run `kubeinit node remove %[1]s`",
				member, strings.Join(member.PeerURLs, ",")))
		}
	}
	if len(problems) > 0 {
		return mayPass(errors.Join(problems...))
	}
	for _, node := range nodes {
		if marknode.IsControlPlane(&node) && !slices.ContainsFunc(members, func(member etcdutil.Member) bool { return runsOn(member, node) }) {
			problems = append(problems, fmt.Errorf("the control plane %s has no etcd member; if its host was reset, run `kubectl delete node %[1]s`, "+
				"and otherwise run `kubeinit doctor` there", node.Name))
		}
	}
	return preflight.Warning(errors.Join(problems...))
}
