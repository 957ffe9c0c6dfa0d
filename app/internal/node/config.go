package node

import (
	"cmp"
	"context"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/phases/etcd"
	"github.com/kubeinit/kubeinit/app/phases/nodeconfig"
	"github.com/kubeinit/kubeinit/app/phases/uploadconfig"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// StoredConfig is a cluster's configuration, with one node's own part.
type StoredConfig struct {
	Config   *kubeinit.ClusterRuntimeConfig
	Revision *uploadconfig.Revision
	// Damage, if not nil, says why a part of Config had to be rebuilt from the node.
	Damage error
}

// LoadConfig reads the stored configuration. On a control plane it rebuilds what is missing or damaged from the node's files.
func LoadConfig(ctx context.Context, h *host.Host, cluster *kube.Cluster, local *kubeinit.ClusterRuntimeConfig) (stored StoredConfig, err error) {
	if stored.Revision, err = uploadconfig.Read(ctx, cluster); err != nil {
		return stored, unreachable(err)
	}
	stored.Config, stored.Damage, err = nodeconfig.Recover(ctx, h, cluster, stored.Revision, local)
	return stored, err
}

// LoadConfigDuringOutage is LoadConfig for a control plane whose API server may be down. It then reads this node's etcd.
func (s *System) LoadConfigDuringOutage(ctx context.Context, local *kubeinit.ClusterRuntimeConfig) (stored StoredConfig, err error) {
	asked, cancel := context.WithTimeout(ctx, 2*QuickTimeout)
	defer cancel()
	cluster := s.Real(0).Cluster(Access{Path: kubeinit.AdminKubeconfig, Balanced: true})
	revision, unread := uploadconfig.Read(asked, cluster)
	if unread != nil {
		cluster = nil
	}
	if member, _ := etcd.ReadLocal(s.Host); unread != nil && member != nil {
		event.Warn(ctx, "the API server does not give the configuration, so it is read from etcd: %v", unread)
		revision, unread = s.revisionInEtcd(ctx, member)
	}
	stored.Revision = revision
	if stored.Config, stored.Damage, err = nodeconfig.Recover(ctx, s.Host, cluster, revision, local); stored.Damage != nil {
		stored.Damage = cmp.Or(unread, stored.Damage)
	}
	return stored, err
}

func (s *System) revisionInEtcd(ctx context.Context, member *etcd.Local) (*uploadconfig.Revision, error) {
	membership, err := member.Dial(s.Host, s.DialEtcd, 0)
	if err != nil {
		return nil, err
	}
	cluster, err := uploadconfig.InEtcd(ctx, membership)
	if err != nil {
		return nil, err
	}
	return uploadconfig.Read(ctx, cluster)
}

func unreachable(err error) error {
	reason := output.ReasonClusterUnreachable
	if apierrors.IsUnauthorized(err) || apierrors.IsForbidden(err) {
		reason = output.ReasonPermissionDenied
	}
	return failure.WithFix(failure.Because(reason, err), "Run `kubeinit doctor` to see what is wrong with this node.")
}
