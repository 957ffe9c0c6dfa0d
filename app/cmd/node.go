package cmd

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/phases/etcd"
	"github.com/kubeinit/kubeinit/app/phases/marknode"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/phases/uploadconfig"
	etcdutil "github.com/kubeinit/kubeinit/app/util/etcd"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

func (p *program) nodeCommand() *cobra.Command {
	flags := &clusterFlags{}
	var ignored []string
	var yes bool
	remove := &cobra.Command{
		Use:   "remove name",
		Short: "Clear a dead node's etcd member and Node",
		Long: p.help(`
			Clear a dead node from the cluster: its etcd member, if it has one, and its Node. Run this
			on a surviving control plane. A Node that is Ready is refused: run reset on that host.

			A learner that never started has no name; give its ID, as doctor shows it.`),
		Example: p.example(`kubeinit node remove cp-2`),
		Args:    cobra.ExactArgs(1),
		RunE: func(command *cobra.Command, args []string) error {
			w := p.world(flags.dryRun, adminPatience)
			ask := func(what string) error {
				// Scripts were never asked, and have no terminal to answer on.
				if yes || flags.dryRun || !p.isInteractive() {
					return nil
				}
				p.reporter.Close()
				_, _ = fmt.Fprintf(p.ErrOut, "This deletes %s.\n", what)
				return p.confirm("--yes")
			}
			if err := removeNode(command.Context(), w, w.connect(w.balance(findKubeconfig(w, flags.kubeconfig))), args[0], ignored, ask); err != nil {
				return err
			}
			if w.planning {
				return p.printf(dryRunDone)
			}
			return p.printf("%s is removed. If its host comes back, reset it before it joins again.\n", args[0])
		},
	}
	flags.add(remove)
	remove.Flags().BoolVarP(&yes, "yes", "y", false, "Do not ask first; it asks only on a terminal")
	remove.Flags().StringSliceVar(&ignored, "ignore-preflight-errors", nil, "Checks whose errors become warnings: NodeReady, EtcdQuorum, or all")
	return group(&cobra.Command{Use: "node", Short: "Manage the cluster's nodes"}, remove, p.readdressCommand())
}

func removeNode(ctx context.Context, w world, cluster *kube.Cluster, name string, ignored []string, ask func(what string) error) error {
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}}
	registered, err := cluster.Get(ctx, node)
	if err != nil {
		return err
	}
	checks := []preflight.Check{{Name: "NodeReady", Run: func(context.Context) error {
		if preflight.IsReady(node) {
			return fmt.Errorf("%s is Ready; run reset on that host. A node that has just died still shows as Ready for about a minute", name)
		}
		return nil
	}}}
	isWorker := registered && !marknode.IsControlPlane(node)
	membership, members, err := etcdMembers(ctx, w, cluster, isWorker)
	if err != nil {
		return err
	}
	index := slices.IndexFunc(members, func(m etcdutil.Member) bool { return m.String() == name })
	if index < 0 && !registered {
		return fmt.Errorf("the cluster has no Node and no etcd member called %s", name)
	}
	if index >= 0 {
		if local, _ := etcd.ReadLocal(w.host); slices.Contains(members[index].PeerURLs, local.PeerURL) {
			return fmt.Errorf("%s is this host; run reset here, or node remove on another control plane", name)
		}
		checks = append(checks, preflight.Check{Name: "EtcdQuorum", Run: func(ctx context.Context) error {
			return etcd.CheckQuorumWithout(ctx, membership, members, members[index])
		}})
	}
	if err := preflight.Run(ctx, ignored, checks...); err != nil {
		return err
	}
	var doomed []string
	if registered {
		doomed = append(doomed, "the Node "+name+" with its pods")
	}
	if index >= 0 {
		doomed = append(doomed, "the etcd member "+name)
	}
	if err := ask(strings.Join(doomed, ", and ")); err != nil {
		return err
	}
	if index >= 0 {
		if err := etcd.RemoveMember(ctx, membership, members, members[index]); err != nil {
			return err
		}
	}
	_, err = cluster.Delete(ctx, node)
	return err
}

// etcdMembers returns no members where etcd is external, or where this host has none and none is needed.
func etcdMembers(ctx context.Context, w world, cluster *kube.Cluster, optional bool) (etcdutil.Membership, []etcdutil.Member, error) {
	local, err := etcd.ReadLocal(w.host)
	if local == nil && optional {
		return nil, nil, nil
	}
	if err != nil {
		return nil, nil, err
	}
	if local == nil {
		cfg, err := uploadconfig.Fetch(ctx, cluster)
		if err == nil && cfg.Cluster.Etcd.Local != nil {
			err = errors.New("this host has no credentials for etcd; run this on a surviving control plane")
		}
		return nil, nil, err
	}
	credentials, err := local.TLS(w.host)
	if err != nil {
		return nil, nil, err
	}
	endpoints, err := etcd.Endpoints(ctx, cluster)
	if err != nil {
		return nil, nil, err
	}
	// The cluster's own endpoints: this host's etcd may be another cluster's.
	membership := w.dialEtcd(endpoints, credentials, defaultTimeouts().EtcdAPICall.Duration)
	members, err := membership.Members(ctx)
	return membership, members, err
}
