// Package node is the joining node's side of bootstrap tokens: the tokens themselves, and the
// RBAC that lets a node join with one.
package node

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	bootstrapapi "k8s.io/cluster-bootstrap/token/api"
	bootstraputil "k8s.io/cluster-bootstrap/token/util"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/token"
)

// generatedLabel marks a token that init generated with its index in init's list, so that a re-run finds it.
const generatedLabel = "kubeinit/init-token"

// NewGrant returns the grant that a defaulted, valid spec describes, with a random token if it names none.
func NewGrant(spec v1beta4.BootstrapToken, now time.Time) (grant token.Grant, err error) {
	grant = token.Grant{Description: spec.Description, Usages: slices.Compact(slices.Sorted(slices.Values(spec.Usages))), Groups: spec.Groups}
	switch {
	case spec.Expires != nil:
		grant.Expires = spec.Expires.Time
	case spec.TTL != nil && spec.TTL.Duration > 0:
		grant.Expires = now.Add(spec.TTL.Duration).Truncate(time.Second)
	}
	if spec.Token == "" {
		grant.Token, err = token.Generate()
	} else {
		grant.Token, err = token.Parse(string(spec.Token))
	}
	return grant, err
}

// Create makes a token whose ID must be new.
func Create(ctx context.Context, cluster *kube.Cluster, grant token.Grant) error {
	_, err := create(ctx, cluster, grant)
	return err
}

func create(ctx context.Context, cluster *kube.Cluster, grant token.Grant) (*corev1.Secret, error) {
	secret := grant.ToSecret()
	err := cluster.Create(ctx, secret)
	if apierrors.IsAlreadyExists(err) {
		return nil, fmt.Errorf("a token with the ID %s already exists", grant.Token.ID())
	}
	return secret, err
}

// Delete removes the token with this ID, and reports whether there was one.
func Delete(ctx context.Context, cluster *kube.Cluster, id string) (bool, error) {
	return cluster.Delete(ctx, &corev1.Secret{ObjectMeta: kube.System(bootstraputil.BootstrapTokenSecretName(id))})
}

// List returns the tokens that match a label selector, which may be empty. An unreadable one draws a warning.
func List(ctx context.Context, cluster *kube.Cluster, selector string) ([]token.Grant, error) {
	secrets, err := kube.List[corev1.Secret](ctx, cluster, metav1.NamespaceSystem,
		metav1.ListOptions{FieldSelector: "type=" + string(bootstrapapi.SecretTypeBootstrapToken), LabelSelector: selector})
	var grants []token.Grant
	for i := range secrets {
		grant, err := token.FromSecret(&secrets[i])
		if err != nil {
			event.Warn(ctx, "%v", err)
			continue
		}
		grants = append(grants, grant)
	}
	return grants, err
}

// Ensured is a token of init's list.
type Ensured struct {
	token.Grant
	// Existed means that the cluster had it before this run.
	Existed bool
}

// Ensure makes the tokens of init's list. One that exists and has not expired keeps its expiry.
func Ensure(ctx context.Context, cluster *kube.Cluster, specs []v1beta4.BootstrapToken, now time.Time) ([]Ensured, error) {
	tokens := make([]Ensured, len(specs))
	for i, spec := range specs {
		grant, err := NewGrant(spec, now)
		if err != nil {
			return nil, err
		}
		labels := map[string]string{}
		if spec.Token == "" {
			labels[generatedLabel] = strconv.Itoa(i)
			earlier, err := List(ctx, cluster, generatedLabel+"="+labels[generatedLabel])
			if err != nil && !errors.Is(err, event.ErrUnknown) {
				return nil, err
			}
			if j := slices.IndexFunc(earlier, func(g token.Grant) bool { return !g.Expired(now) }); j >= 0 {
				grant.Token = earlier[j].Token
			}
		}
		if tokens[i], err = ensure(ctx, cluster, grant, labels, spec.Expires == nil, now); err != nil {
			return nil, err
		}
	}
	return tokens, nil
}

func ensure(ctx context.Context, cluster *kube.Cluster, grant token.Grant, labels map[string]string, keepExpiry bool, now time.Time) (Ensured, error) {
	secret := grant.ToSecret()
	secret.Labels = labels
	live := secret.DeepCopy()
	found, err := cluster.Get(ctx, live)
	if !found || err != nil {
		return Ensured{Grant: grant}, cluster.Ensure(ctx, secret)
	}
	existing, err := token.FromSecret(live)
	usable := err == nil && existing.Token == grant.Token && !existing.Expired(now)
	if usable && keepExpiry && existing.Expires.IsZero() == grant.Expires.IsZero() {
		grant.Expires = existing.Expires
	}
	// An edit, unlike an apply, drops the usages and groups that another tool gave it.
	err = cluster.Edit(ctx, live, func() error {
		live.Data = grant.ToSecret().Data
		return nil
	})
	return Ensured{Grant: grant, Existed: usable}, err
}
