package bootstrap

import (
	"context"
	"errors"
	"fmt"

	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/node"
	jointoken "github.com/kubeinit/kubeinit/app/phases/bootstraptoken/node"
	"github.com/kubeinit/kubeinit/app/phases/discovery"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/token"
)

// withUser returns a kubeconfig for the same cluster as the given one, with another user.
func withUser(kubeconfig *clientcmdapi.Config, name string, user *clientcmdapi.AuthInfo) *clientcmdapi.Config {
	cluster, _ := kube.Current(kubeconfig)
	return kube.NewKubeconfig("kubernetes", cluster, name, user)
}

// tradeBoundToken exchanges a token that is bound to this node for the certificate that it unlocks. Other credentials are left unchanged.
func (r *joinRun) tradeBoundToken(ctx context.Context) error {
	_, user := kube.Current(r.credentials)
	t, malformed := token.Parse(user.Token)
	if malformed != nil {
		return nil //nolint:nilerr // These credentials are not a bootstrap token.
	}
	credential, err := jointoken.FetchCredential(ctx, r.reader, t.ID())
	switch name := r.settings.NodeRegistration.Name; {
	case credential == nil:
		return err
	case r.settings.ControlPlane != nil:
		return errors.New("this token is bound to a worker; `kubeinit token create --control-plane` makes one for a control plane")
	case credential.Node != name:
		return fmt.Errorf("token %s is bound to the node %s, and this host would be %s; if it is meant to be %[2]s, add --node-name %[2]s", t.ID(), credential.Node, name)
	}
	r.credentials = withUser(r.credentials, "system:node:"+credential.Node, &clientcmdapi.AuthInfo{ClientCertificateData: credential.Cert, ClientKeyData: credential.Key})
	r.reader = r.read(node.Loaded(r.credentials))
	return nil
}

// spendBoundToken deletes the token if the bootstrap kubeconfig shows that tradeBoundToken exchanged it.
// That kubeconfig is removed only afterwards, so an interrupted join retries the deletion.
func (r *joinRun) spendBoundToken(ctx context.Context) error {
	bootstrap, absent := r.Kubeconfig(node.Access{Path: kubeinit.BootstrapKubeconfig})()
	if absent != nil {
		return nil //nolint:nilerr // Nothing was traded.
	}
	if _, user := kube.Current(bootstrap); user.ClientCertificateData == nil {
		return nil
	}
	text, err := discovery.Token(ctx, r.Host, r.settings.Discovery, r.Timeouts.Discovery.Duration)
	t, malformed := token.Parse(text)
	if malformed != nil {
		return err
	}
	return jointoken.Spend(ctx, r.Connect(node.Loaded(withUser(bootstrap, "token", &clientcmdapi.AuthInfo{Token: t.Reveal()}))), t.ID())
}
