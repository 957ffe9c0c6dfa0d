package member

import (
	"cmp"
	"context"
	"errors"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/cluster"
	"github.com/kubeinit/kubeinit/app/internal/node"
	tokenops "github.com/kubeinit/kubeinit/app/internal/ops/token"
	jointoken "github.com/kubeinit/kubeinit/app/phases/bootstraptoken/node"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/token"
	"github.com/kubeinit/kubeinit/app/util/token/clusterinfo"
)

// TokenFor describes the token with which a host becomes a node. Mark finds it again by its description.
func TokenFor(name string) v1beta4.BootstrapToken {
	return v1beta4.BootstrapToken{Description: "for kubeinit cluster apply to add " + name, TTL: &metav1.Duration{Duration: time.Hour}}
}

// Admission says whether hosts can join.
type Admission struct {
	output.Header
	Open bool `json:"open"`
}

// AwaitAdmission watches, for a few seconds, a cluster whose init is under way on this host. Hosts can join once its endpoint
// answers, init has published cluster-info, and the controller manager has started, which shows in a default ServiceAccount.
func AwaitAdmission(ctx context.Context, sys *node.System) (*Admission, error) {
	const window = 10 * time.Second
	admin := sys.Real(0).Cluster(node.Access{Path: asAdmin.Path})
	err := sys.Host.Wait(event.Silent(ctx), "the cluster to accept nodes", window, func(ctx context.Context) error {
		if !sys.Host.Exists(asAdmin.Path) {
			return errors.New("init has not written it yet")
		}
		for _, object := range []kube.Object{&corev1.ConfigMap{ObjectMeta: clusterinfo.Meta()}, &corev1.ServiceAccount{ObjectMeta: kube.System("default")}} {
			if found, err := admin.Get(ctx, object); !found {
				return cmp.Or(err, errors.New("it does not exist yet"))
			}
		}
		return nil
	})
	return &Admission{Header: output.NewHeader("Admission"), Open: err == nil}, context.Cause(ctx)
}

// Invitation is what a host needs to join. Its token and key are secrets.
type Invitation struct {
	output.Header
	Discovery      v1beta4.BootstrapTokenDiscovery `json:"discovery"`
	CertificateKey v1beta4.Secret                  `json:"certificateKey"`
}

// Invite creates a join token for one host, replacing any that an earlier run created for it. A worker's token is bound to its node name.
func Invite(ctx context.Context, sys *node.System, name string, controlPlane bool) (*Invitation, error) {
	admin, spec := connect(sys), TokenFor(name)
	if err := revoke(ctx, admin, map[string]bool{spec.Description: true}); err != nil {
		return nil, err
	}
	registered, err := admin.Get(ctx, nodeNamed(name))
	if err != nil {
		return nil, err
	}
	options := tokenops.CreateOptions{Options: tokenops.Options{Kubeconfig: asAdmin.Path}, File: &config.File{}, ControlPlane: controlPlane}
	switch {
	case controlPlane:
	case registered:
		// Its kubelet has a certificate already, so the join needs only to know the cluster.
		spec.Usages = []string{token.UsageSigning}
	default:
		options.Node = &name
	}
	options.File.Init.BootstrapTokens = []v1beta4.BootstrapToken{spec}
	created, err := tokenops.Create(event.Silent(ctx), sys, options)
	if err != nil {
		return nil, err
	}
	info, err := node.ClusterInfo(sys.Real(0).Kubeconfig(node.Access{Path: asAdmin.Path}))
	if err != nil {
		return nil, err
	}
	target, err := tokenops.NewJoinTarget(info)
	return &Invitation{
		Header: output.NewHeader("Invitation"), CertificateKey: v1beta4.Secret(created.CertificateKey),
		Discovery: v1beta4.BootstrapTokenDiscovery{Token: v1beta4.Secret(created.Token), APIServerEndpoint: target.Endpoint, CACertHashes: target.Pins},
	}, err
}

func revoke(ctx context.Context, admin *kube.Cluster, descriptions map[string]bool) error {
	grants, err := jointoken.List(ctx, admin, "")
	for _, grant := range grants {
		if err == nil && descriptions[grant.Description] {
			_, err = jointoken.Delete(event.Quiet(ctx), admin, grant.Token.ID())
		}
	}
	return err
}

// Mark deletes the tokens that some hosts have joined with, and gives their Nodes the labels and taints of the file.
func Mark(ctx context.Context, sys *node.System, hosts []configv1.Host) error {
	admin, spent := connect(sys), map[string]bool{}
	for _, spec := range hosts {
		spent[TokenFor(spec.Name).Description] = true
	}
	// The marks come last, since they tell a later run that this is done.
	if err := revoke(ctx, admin, spent); err != nil {
		return err
	}
	for _, spec := range hosts {
		object := nodeNamed(spec.Name)
		if err := admin.Edit(ctx, object, func() error { _, err := cluster.Mark(object, spec); return err }); err != nil {
			return err
		}
	}
	return nil
}
