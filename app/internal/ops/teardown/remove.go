package teardown

import (
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	"github.com/kubeinit/kubeinit/app/phases/etcd"
	"github.com/kubeinit/kubeinit/app/phases/marknode"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/phases/uploadconfig"
	etcdutil "github.com/kubeinit/kubeinit/app/util/etcd"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// RemoveOptions are the options of Remove.
type RemoveOptions struct {
	// Name is that of a Node or an etcd member, or the ID of a member that never started.
	Name, Kubeconfig string
	IgnoredChecks    []string
	DryRun           bool
	Reviewer         plan.Reviewer
}

// Remove clears a dead node's etcd member and its Node from the cluster.
func Remove(ctx context.Context, sys *node.System, options RemoveOptions) (*output.NodeRemoveResult, error) {
	ctx, op := plan.Begin(ctx, sys, options.DryRun)
	env, name := op.Environment(node.InteractiveTimeout), options.Name
	cluster := env.Cluster(node.Access{Path: options.Kubeconfig, Balanced: true})
	object := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}}
	registered, err := cluster.Get(ctx, object)
	if err != nil {
		return nil, err
	}
	checks := []preflight.Check{{Name: "NodeReady", Run: func(context.Context) error {
		if preflight.IsReady(object) {
			return fmt.Errorf("%s is Ready; run `kubeinit reset` on that host. A node that has just died still shows as Ready for about a minute", name)
		}
		return nil
	}}}
	isWorker := registered && !marknode.IsControlPlane(object)
	membership, members, err := etcdMembers(ctx, env, cluster, isWorker)
	if err != nil {
		return nil, err
	}
	index := slices.IndexFunc(members, func(m etcdutil.Member) bool { return m.String() == name })
	if index < 0 && !registered {
		return nil, failure.Because(output.ReasonNotFound, fmt.Errorf("the cluster has no Node and no etcd member called %s", name))
	}
	if index >= 0 {
		if local, _ := etcd.ReadLocal(env.Host); slices.Contains(members[index].PeerURLs, local.PeerURL) {
			return nil, failure.New(output.ReasonInvalidArgument, name+" is this host", "run `kubeinit reset` here, or node remove on another control plane")
		}
		checks = append(checks, preflight.Check{Name: "EtcdQuorum", Run: func(ctx context.Context) error {
			return etcd.CheckQuorumWithout(ctx, membership, members, members[index])
		}})
	}
	if err := preflight.Run(ctx, options.IgnoredChecks, checks...); err != nil {
		return nil, err
	}
	var doomed []string
	if registered {
		doomed = append(doomed, "the Node "+name+" with its pods")
	}
	if index >= 0 {
		doomed = append(doomed, "the etcd member "+name)
	}
	err = op.Execute(ctx, options.Reviewer, plan.Plan{Summary: "This deletes " + strings.Join(doomed, ", and ") + "."}, func(ctx context.Context) error {
		if index >= 0 {
			if err := etcd.RemoveMember(ctx, membership, members, members[index]); err != nil {
				return err
			}
		}
		_, err := cluster.Delete(ctx, object)
		return err
	})
	if err != nil {
		return nil, err
	}
	return &output.NodeRemoveResult{Operation: op.Result("NodeRemoveResult"), Node: name}, nil
}

// etcdMembers returns no members where etcd is external, or where this host has none and none is needed.
func etcdMembers(ctx context.Context, env node.Environment, cluster *kube.Cluster, optional bool) (etcdutil.Membership, []etcdutil.Member, error) {
	local, err := etcd.ReadLocal(env.Host)
	if local == nil && optional {
		return nil, nil, nil
	}
	if err != nil {
		return nil, nil, err
	}
	if local == nil {
		cfg, err := uploadconfig.Fetch(ctx, cluster)
		if err == nil && cfg.Cluster.Etcd.Local != nil {
			err = failure.New(output.ReasonNotAControlPlane, "this host has no credentials for etcd", "run this on a surviving control plane")
		}
		return nil, nil, err
	}
	credentials, err := local.TLS(env.Host)
	if err != nil {
		return nil, nil, err
	}
	endpoints, err := etcd.Endpoints(ctx, cluster)
	if err != nil {
		return nil, nil, err
	}
	// The cluster's own endpoints: this host's etcd may be another cluster's.
	membership := env.DialEtcd(endpoints, credentials, node.DefaultTimeouts().EtcdAPICall.Duration)
	members, err := membership.Members(ctx)
	return membership, members, err
}
