package token

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	bootstrapapi "k8s.io/cluster-bootstrap/token/api"
	bootstraputil "k8s.io/cluster-bootstrap/token/util"
)

// What a token may be used for.
const (
	// UsageSigning lets a joining node check cluster-info with the token.
	UsageSigning = "signing"
	// UsageAuthentication makes the token a bearer token for the API server.
	UsageAuthentication = "authentication"
)

// NodeGroup is the group whose members may join as nodes.
const NodeGroup = "system:bootstrappers:kubeadm:default-node-token"

// Grant is a token with its expiry, usages and groups.
type Grant struct {
	Token       Token
	Description string
	// Expires is the zero time for a token that never expires.
	Expires time.Time
	Usages  []string
	// Groups are added to system:bootstrappers when the token authenticates.
	Groups []string
	// Node is the one node that the token can become, or "". It only reports what
	// `kubeinit token create --node` has set up: by itself it restricts nothing.
	Node string
}

const nodeAnnotation = "kubeinit/node"

// Expired reports whether the grant has run out at the given time.
func (g Grant) Expired(now time.Time) bool { return !g.Expires.IsZero() && !now.Before(g.Expires) }

// Validate checks the usages and groups.
func (g Grant) Validate() error {
	errs := []error{bootstraputil.ValidateUsages(g.Usages)}
	for _, group := range g.Groups {
		errs = append(errs, bootstraputil.ValidateBootstrapGroupName(group))
	}
	if len(g.Groups) > 0 && !slices.Contains(g.Usages, UsageAuthentication) {
		errs = append(errs, errors.New("groups need the authentication usage"))
	}
	return errors.Join(errs...)
}

// ToSecret returns the Secret through which the cluster knows the grant.
func (g Grant) ToSecret() *corev1.Secret {
	data := map[string][]byte{
		bootstrapapi.BootstrapTokenIDKey:     []byte(g.Token.ID()),
		bootstrapapi.BootstrapTokenSecretKey: []byte(g.Token.Secret()),
	}
	if g.Description != "" {
		data[bootstrapapi.BootstrapTokenDescriptionKey] = []byte(g.Description)
	}
	if !g.Expires.IsZero() {
		data[bootstrapapi.BootstrapTokenExpirationKey] = []byte(g.Expires.UTC().Format(time.RFC3339))
	}
	for _, usage := range g.Usages {
		data[bootstrapapi.BootstrapTokenUsagePrefix+usage] = []byte("true")
	}
	if len(g.Groups) > 0 {
		data[bootstrapapi.BootstrapTokenExtraGroupsKey] = []byte(strings.Join(g.Groups, ","))
	}
	meta := metav1.ObjectMeta{Name: bootstraputil.BootstrapTokenSecretName(g.Token.ID()), Namespace: metav1.NamespaceSystem}
	if g.Node != "" {
		meta.Annotations = map[string]string{nodeAnnotation: g.Node}
	}
	return &corev1.Secret{ObjectMeta: meta, Type: bootstrapapi.SecretTypeBootstrapToken, Data: data}
}

// FromSecret reads a grant from its Secret. Usages come back sorted.
func FromSecret(secret *corev1.Secret) (Grant, error) {
	value := func(key string) string { return string(secret.Data[key]) }
	t, err := Parse(value(bootstrapapi.BootstrapTokenIDKey) + "." + value(bootstrapapi.BootstrapTokenSecretKey))
	if err != nil {
		return Grant{}, fmt.Errorf("the Secret %s holds no valid token: %w", secret.Name, err)
	}
	if secret.Name != bootstraputil.BootstrapTokenSecretName(t.ID()) {
		return Grant{}, fmt.Errorf("the Secret %s holds a token with another ID, %s", secret.Name, t.ID())
	}
	grant := Grant{Token: t, Description: value(bootstrapapi.BootstrapTokenDescriptionKey), Node: secret.Annotations[nodeAnnotation]}
	if text := value(bootstrapapi.BootstrapTokenExpirationKey); text != "" {
		if grant.Expires, err = time.Parse(time.RFC3339, text); err != nil {
			return Grant{}, fmt.Errorf("the Secret %s has an unreadable expiration, so it counts as expired: %w", secret.Name, err)
		}
	}
	for key := range secret.Data {
		if usage, ok := strings.CutPrefix(key, bootstrapapi.BootstrapTokenUsagePrefix); ok && value(key) == "true" {
			grant.Usages = append(grant.Usages, usage)
		}
	}
	slices.Sort(grant.Usages)
	if groups := value(bootstrapapi.BootstrapTokenExtraGroupsKey); groups != "" {
		grant.Groups = strings.Split(groups, ",")
	}
	return grant, nil
}
