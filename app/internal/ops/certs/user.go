package certs

import (
	"context"
	"fmt"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/configfile"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// UserOptions describe the kubeconfig of an additional user.
type UserOptions struct {
	File   *config.File
	Name   string
	Groups []string
}

// UserKubeconfig returns a kubeconfig with a bearer token or, if token is empty, with a client certificate signed by the CA key on this host.
func UserKubeconfig(ctx context.Context, sys *node.System, options UserOptions, token string) (*clientcmdapi.Config, error) {
	cfg, err := options.File.Runtime(ctx, sys.Host)
	if err != nil {
		return nil, err
	}
	ca, err := certs.LoadCA(sys.Host, cfg, "ca")
	if err != nil {
		return nil, err
	}
	user := clientcmdapi.AuthInfo{Token: token}
	if token == "" {
		if user, err = kubeconfig.NewUser(sys.Host, cfg, ca, certs.ClientIdentity(options.Name, options.Groups...)); err != nil {
			return nil, fmt.Errorf("issue a certificate for %s: %w", options.Name, err)
		}
	}
	cluster := &clientcmdapi.Cluster{Server: "https://" + cfg.Endpoint(), CertificateAuthorityData: ca.PEM}
	return kube.NewKubeconfig(cfg.Cluster.ClusterName, cluster, options.Name, &user), nil
}

// SignedKubeconfig has the cluster sign the user's certificate. The new kubeconfig reaches the cluster the way that the administrator's does.
func SignedKubeconfig(ctx context.Context, sys *node.System, options UserOptions, adminKubeconfig string, lifetime time.Duration) (*clientcmdapi.Config, error) {
	if lifetime < certs.MinSignedLifetime {
		return nil, failure.Usage("--validity-period: a cluster signs for no less than %.0f minutes", certs.MinSignedLifetime.Minutes())
	}
	file := options.File
	file.Cluster.CertificateValidityPeriod = nil
	if err := configfile.Check(ctx, file, v1beta4.KindCluster); err != nil {
		return nil, err
	}
	env := sys.Real(node.InteractiveTimeout)
	admin, err := env.Kubeconfig(node.Access{Path: adminKubeconfig})()
	if err != nil {
		return nil, err
	}
	signed, err := certs.Order{
		Signer: certificatesv1.KubeAPIServerClientSignerName, Identity: certs.ClientIdentity(options.Name, options.Groups...),
		Algorithm: (&kubeinit.ClusterRuntimeConfig{Cluster: file.Cluster}).KeyAlgorithm(), Lifetime: lifetime,
	}.Sign(event.Quiet(ctx), env.Host, env.Connect(node.Loaded(admin)))
	if err != nil {
		return nil, err
	}
	cluster, _ := kube.Current(admin)
	name := file.Cluster.ClusterName
	if current := admin.Contexts[admin.CurrentContext]; current != nil {
		name = current.Cluster
	}
	return kube.NewKubeconfig(name, cluster, options.Name, &clientcmdapi.AuthInfo{ClientCertificateData: signed.Cert, ClientKeyData: signed.Key}), nil
}
