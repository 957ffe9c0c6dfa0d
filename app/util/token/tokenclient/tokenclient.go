// Package tokenclient keeps bootstrap tokens in a cluster, through client-go. Its errors wrap the
// API's, so apierrors.IsNotFound and the like work on them.
package tokenclient

import (
	"context"
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/pager"
	"k8s.io/client-go/util/retry"
	bootstrapapi "k8s.io/cluster-bootstrap/token/api"
	bootstraputil "k8s.io/cluster-bootstrap/token/util"

	"github.com/kubeinit/kubeinit/app/util/token"
	"github.com/kubeinit/kubeinit/app/util/token/clusterinfo"
)

// Client acts on one cluster's tokens.
type Client struct {
	secrets corev1client.SecretInterface
	public  corev1client.ConfigMapInterface
}

// New returns a client that works through core, such as a clientset's CoreV1().
func New(core corev1client.CoreV1Interface) *Client {
	return &Client{secrets: core.Secrets(metav1.NamespaceSystem), public: core.ConfigMaps(metav1.NamespacePublic)}
}

func wrap(verb, id string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s token %s: %w", verb, id, err)
}

// Create makes a token whose ID must be new. It does not make tokens that are bound to a node.
func (c *Client) Create(ctx context.Context, grant token.Grant) error {
	err := grant.Validate()
	switch {
	case grant.Token.IsZero():
		return errors.New("the grant has no token")
	case grant.Node != "":
		err = errors.New("a binding to a node is made only by `kubeinit token create --node`")
	case err == nil:
		_, err = c.secrets.Create(ctx, grant.ToSecret(), metav1.CreateOptions{})
	}
	return wrap("create", grant.Token.ID(), err)
}

// Get returns the token with this ID.
func (c *Client) Get(ctx context.Context, id string) (token.Grant, error) {
	id, err := token.ParseID(id)
	if err != nil {
		return token.Grant{}, err
	}
	secret, err := c.secrets.Get(ctx, bootstraputil.BootstrapTokenSecretName(id), metav1.GetOptions{})
	if err != nil {
		return token.Grant{}, wrap("read", id, err)
	}
	return token.FromSecret(secret)
}

// Update gives an existing token the grant's secret and terms. The Secret's labels and owners
// stay. A token that is bound to a node is refused: its certificate could not follow.
func (c *Client) Update(ctx context.Context, grant token.Grant) error {
	want := grant.ToSecret()
	err := grant.Validate()
	if err == nil {
		err = retry.RetryOnConflict(retry.DefaultBackoff, func() error {
			live, err := c.secrets.Get(ctx, want.Name, metav1.GetOptions{})
			if err != nil {
				return err
			}
			// The binding is an annotation, so it holds whatever state the Secret's data is in.
			live.Data = want.Data
			if updated, _ := token.FromSecret(live); updated.Node != "" || grant.Node != "" {
				return errors.New("a binding to a node cannot be changed")
			}
			_, err = c.secrets.Update(ctx, live, metav1.UpdateOptions{})
			return err
		})
	}
	return wrap("update", grant.Token.ID(), err)
}

// List returns every token that can be read, expired ones too, fetched page by page. The error
// then names the Secrets that hold no valid token.
func (c *Client) List(ctx context.Context) ([]token.Grant, error) {
	var grants []token.Grant
	var errs []error
	pages := pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		return c.secrets.List(ctx, options)
	})
	err := pages.EachListItem(ctx, metav1.ListOptions{FieldSelector: "type=" + string(bootstrapapi.SecretTypeBootstrapToken)}, func(item runtime.Object) error {
		if grant, err := token.FromSecret(item.(*corev1.Secret)); err != nil {
			errs = append(errs, err)
		} else {
			grants = append(grants, grant)
		}
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("list the tokens: %w", err)
	}
	return grants, errors.Join(errs...)
}

// Delete removes the token with this ID.
func (c *Client) Delete(ctx context.Context, id string) error {
	id, err := token.ParseID(id)
	if err != nil {
		return err
	}
	return wrap("delete", id, c.secrets.Delete(ctx, bootstraputil.BootstrapTokenSecretName(id), metav1.DeleteOptions{}))
}

// Sign adds a token's signature to cluster-info now, and returns what it has signed. The
// controller manager signs too, a little later; it also drops the signature of a token that is
// gone or lacks token.UsageSigning.
func (c *Client) Sign(ctx context.Context, t token.Token) (info clusterinfo.Info, err error) {
	err = retry.RetryOnConflict(retry.DefaultBackoff, func() error {
		configMap, err := c.public.Get(ctx, bootstrapapi.ConfigMapClusterInfo, metav1.GetOptions{})
		if err != nil {
			return err
		}
		if info, err = clusterinfo.FromConfigMap(configMap); err != nil {
			return err
		}
		if err := clusterinfo.Sign(configMap, t); err != nil {
			return err
		}
		_, err = c.public.Update(ctx, configMap, metav1.UpdateOptions{})
		return err
	})
	return info, wrap("sign cluster-info with", t.ID(), err)
}
