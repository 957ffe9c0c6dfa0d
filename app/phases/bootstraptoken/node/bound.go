package node

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	authorizationv1 "k8s.io/api/authorization/v1"
	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	bootstrapapi "k8s.io/cluster-bootstrap/token/api"

	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/internal/rbac"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/pki"
	"github.com/kubeinit/kubeinit/app/util/token"
)

// A bound token is in no group that may ask for certificates. All it can do is read one Secret,
// which holds a short-lived certificate for its node, and delete itself. The kubelet trades that
// certificate for its own, as it would when renewing. docs/reference/stored-formats.md has the format.
const (
	credentialVersion = "1"
	versionKey        = "version"
	nodeKey           = "node"
)

func credentialMeta(id string) metav1.ObjectMeta { return kube.System("kubeinit-node-" + id) }

// CheckBindable fails if binding the grant to its node would not restrict it: the Node exists, another token is bound to it,
// or the cluster lets the token become other nodes. It changes nothing, so pass the real cluster in a dry run too.
func CheckBindable(ctx context.Context, cluster *kube.Cluster, grant token.Grant, now time.Time) error {
	exists, err := cluster.Get(ctx, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: grant.Node}})
	if err != nil {
		return err
	}
	if exists {
		return fmt.Errorf("the Node %s exists, and the token's holder could pose as it; if it is dead, run `kubeinit node remove %[1]s` first", grant.Node)
	}
	others, err := List(ctx, cluster, "")
	if err != nil {
		return err
	}
	// A join deletes only its own token, so the other one would stay valid for a running node.
	if i := slices.IndexFunc(others, func(other token.Grant) bool { return other.Node == grant.Node && !other.Expired(now) }); i >= 0 {
		return fmt.Errorf("token %s is already bound to %s; use it, or run `kubeinit token delete %[1]s` first", others[i].Token.ID(), grant.Node)
	}
	const requests = "certificatesigningrequests"
	for _, way := range []struct {
		what   string
		access authorizationv1.ResourceAttributes
	}{
		{"get a certificate for any node", authorizationv1.ResourceAttributes{Verb: "create", Group: certificatesv1.GroupName, Resource: requests, Subresource: "nodeclient"}},
		{"approve certificate requests", authorizationv1.ResourceAttributes{Verb: "update", Group: certificatesv1.GroupName, Resource: requests, Subresource: "approval"}},
		{"read other tokens", authorizationv1.ResourceAttributes{Verb: "get", Namespace: metav1.NamespaceSystem, Resource: "secrets"}},
		{"list other tokens", authorizationv1.ResourceAttributes{Verb: "list", Namespace: metav1.NamespaceSystem, Resource: "secrets"}},
	} {
		review := &authorizationv1.SubjectAccessReview{Spec: authorizationv1.SubjectAccessReviewSpec{
			User: bootstrapapi.BootstrapUserPrefix + grant.Token.ID(), Groups: []string{bootstrapapi.BootstrapDefaultGroup, "system:authenticated"},
			ResourceAttributes: &way.access,
		}}
		if err := cluster.Create(event.Quiet(ctx), review); err != nil {
			return err
		}
		if review.Status.Allowed {
			return fmt.Errorf("this cluster lets every token %s, so none can be bound to one (%s)", way.what, review.Status.Reason)
		}
	}
	return nil
}

// CreateBound makes a token that can become grant.Node alone, and returns it with the expiry of its
// certificate if that comes sooner. The token's Secret owns all else that is made, so its
// deletion or expiry leaves nothing.
func CreateBound(ctx context.Context, h *host.Host, cluster *kube.Cluster, grant token.Grant) (token.Grant, error) {
	signed, err := certs.Order{
		Signer: certificatesv1.KubeAPIServerClientKubeletSignerName, Identity: certs.NodeIdentity(grant.Node),
		Algorithm: pki.ECDSAP256, Lifetime: max(grant.Expires.Sub(h.Machine.Now()), certs.MinSignedLifetime),
	}.Sign(ctx, h, cluster)
	if err != nil {
		return grant, err
	}
	if signed.Expires.Before(grant.Expires) {
		grant.Expires = signed.Expires
	}
	owner, err := create(ctx, cluster, grant)
	if err != nil {
		return grant, err
	}
	meta := credentialMeta(grant.Token.ID())
	meta.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Secret", Name: owner.Name, UID: owner.UID}}
	err = cluster.Ensure(ctx,
		&corev1.Secret{ObjectMeta: meta, Data: map[string][]byte{
			versionKey: []byte(credentialVersion), nodeKey: []byte(grant.Node), corev1.TLSCertKey: signed.Cert, corev1.TLSPrivateKeyKey: signed.Key,
		}},
		&rbacv1.Role{ObjectMeta: meta, Rules: []rbacv1.PolicyRule{
			{Verbs: []string{"get"}, APIGroups: []string{""}, Resources: []string{"secrets"}, ResourceNames: []string{meta.Name}},
			{Verbs: []string{"get", "delete"}, APIGroups: []string{""}, Resources: []string{"secrets"}, ResourceNames: []string{owner.Name}},
		}},
		&rbacv1.RoleBinding{
			ObjectMeta: meta, RoleRef: rbacv1.RoleRef{APIGroup: rbacv1.GroupName, Kind: "Role", Name: meta.Name},
			Subjects: []rbacv1.Subject{rbac.User(bootstrapapi.BootstrapUserPrefix + grant.Token.ID())},
		})
	if err != nil {
		_, deleteErr := Delete(ctx, cluster, grant.Token.ID())
		err = errors.Join(err, deleteErr)
	}
	return grant, err
}

// Credential is what a bound token unlocks: a certificate and its key, as PEM.
type Credential struct {
	Node      string
	Cert, Key []byte
}

// FetchCredential reads, as the token with this ID, the credential that it is bound to. For any other token it returns nil.
func FetchCredential(ctx context.Context, asToken *kube.Cluster, id string) (*Credential, error) {
	secret := &corev1.Secret{ObjectMeta: credentialMeta(id)}
	found, err := asToken.Get(ctx, secret)
	switch {
	case apierrors.IsForbidden(err):
		return nil, nil
	case !found:
		return nil, err
	case string(secret.Data[versionKey]) != credentialVersion:
		return nil, fmt.Errorf("token %s was made by a later kubeinit; join with that release", id)
	}
	return &Credential{Node: string(secret.Data[nodeKey]), Cert: secret.Data[corev1.TLSCertKey], Key: secret.Data[corev1.TLSPrivateKeyKey]}, nil
}

// Spend deletes a bound token, as that token. One that is already gone is not an error.
func Spend(ctx context.Context, asToken *kube.Cluster, id string) error {
	_, err := Delete(ctx, asToken, id)
	if apierrors.IsUnauthorized(err) || apierrors.IsForbidden(err) {
		return nil
	}
	return err
}
