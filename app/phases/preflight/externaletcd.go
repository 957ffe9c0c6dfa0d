package preflight

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/phases/etcd"
	etcdutil "github.com/kubeinit/kubeinit/app/util/etcd"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// ExternalEtcd checks that this host can use the external etcd, if there is one. Members that
// cannot be reached draw a warning while one can.
func ExternalEtcd(h *host.Host, external *v1beta4.ExternalEtcd, dial etcdutil.Dialer) []Check {
	if external == nil {
		return nil
	}
	credentials, loadErr := etcd.ClientTLS(h, external.CAFile, external.CertFile, external.KeyFile)
	return []Check{
		{Name: "ExternalEtcdClientCertificates", Run: func(context.Context) error { return loadErr }},
		{Name: "ExternalEtcdVersion", Run: func(ctx context.Context) error {
			if loadErr != nil {
				return nil //nolint:nilerr // The check above reports it.
			}
			var problems []error
			for _, endpoint := range external.Endpoints {
				if err := checkExternalMember(ctx, dial(nil, credentials, 0), etcdutil.Member{ClientURLs: []string{endpoint}}); err != nil {
					problems = append(problems, fmt.Errorf("the external etcd cannot be used: %w", err))
				}
			}
			if len(problems) < len(external.Endpoints) {
				return Warning(errors.Join(problems...))
			}
			return errors.Join(problems...)
		}},
	}
}

func checkExternalMember(ctx context.Context, membership etcdutil.Membership, member etcdutil.Member) error {
	if reader, reads := membership.(etcdutil.AlarmReader); reads {
		alarms, err := reader.Alarms(ctx, member)
		if err != nil {
			return err
		}
		if slices.Contains(alarms, etcdutil.AlarmNoSpace) {
			return errors.New("it has reached its quota (alarm NOSPACE); compact and defragment it, or raise its quota, and then run `etcdctl alarm disarm`")
		}
	}
	return membership.Check(ctx, member)
}
