// Package discovery finds the cluster that a node is to join, and retries for as long as that can still succeed.
// It only reads, so it waits in a dry run too: nothing about a join can be planned without it.
package discovery

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/util/await"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/pki"
	"github.com/kubeinit/kubeinit/app/util/token"
	"github.com/kubeinit/kubeinit/app/util/token/clusterinfo"
	tokendiscovery "github.com/kubeinit/kubeinit/app/util/token/discovery"
)

// resignGrace is how long a bad signature is tolerated, since it may be an old one that the signer is about to replace.
const resignGrace = 2 * time.Second

// Discover returns the kubeconfig with which the kubelet asks for its certificate.
// The token is not sent to any server before that server has been verified.
func Discover(ctx context.Context, h *host.Host, settings v1beta4.Discovery, timeout time.Duration) (*clientcmdapi.Config, error) {
	var (
		cluster *clientcmdapi.Cluster
		user    = clientcmdapi.NewAuthInfo()
		err     error
	)
	if settings.File != nil {
		cluster, user, err = byFile(ctx, h, settings.File.KubeConfigPath, timeout)
	} else {
		cluster, err = byToken(ctx, h, settings.BootstrapToken, timeout)
	}
	if err != nil {
		return nil, err
	}
	if settings.TLSBootstrapToken != "" {
		user = &clientcmdapi.AuthInfo{Token: string(settings.TLSBootstrapToken)}
	}
	if user.Token == "" && user.TokenFile == "" && len(user.ClientCertificateData) == 0 && user.Exec == nil {
		return nil, errors.New("the discovery file holds no credentials, so give a token with --tls-bootstrap-token")
	}
	return kube.NewKubeconfig("kubernetes", cluster, "tls-bootstrap-token-user", user), nil
}

// Token returns the token with which the node asks for its certificate, which a discovery file may hold, or "".
func Token(ctx context.Context, h *host.Host, settings v1beta4.Discovery, timeout time.Duration) (string, error) {
	if settings.TLSBootstrapToken != "" || settings.File == nil {
		return string(settings.TLSBootstrapToken), nil
	}
	kubeconfig, err := readFile(ctx, h, settings.File.KubeConfigPath, timeout)
	if err != nil {
		return "", err
	}
	_, user := kube.Current(kubeconfig)
	return user.Token, nil
}

func pins(settings *v1beta4.BootstrapTokenDiscovery) ([]clusterinfo.Pin, error) {
	pins := make([]clusterinfo.Pin, len(settings.CACertHashes))
	for i, text := range settings.CACertHashes {
		var err error
		if pins[i], err = clusterinfo.ParsePin(text); err != nil {
			return nil, err
		}
	}
	return pins, nil
}

func byToken(ctx context.Context, h *host.Host, settings *v1beta4.BootstrapTokenDiscovery, timeout time.Duration) (*clientcmdapi.Cluster, error) {
	request := tokendiscovery.Request{Endpoint: settings.APIServerEndpoint, UnsafeSkipPins: settings.UnsafeSkipCAVerification, Now: h.Machine.Now}
	var err error
	if request.Token, err = token.Parse(string(settings.Token)); err != nil {
		return nil, err
	}
	if request.Pins, err = pins(settings); err != nil {
		return nil, err
	}
	var info clusterinfo.Info
	var badSince time.Time
	err = await.Until(ctx, "the cluster at "+request.Endpoint, timeout, func(ctx context.Context) (err error) {
		info, err = tokendiscovery.ByToken(ctx, request)
		switch {
		case errors.Is(err, clusterinfo.ErrNotSigned):
			return fmt.Errorf("token %s is unknown to it or has expired (the two look alike from here); "+
				"`kubeinit token create --print-join-command` on a control plane prints a new join command", request.Token.ID())
		case errors.Is(err, clusterinfo.ErrBadSignature):
			if badSince.IsZero() {
				badSince = time.Now()
			}
			if time.Since(badSince) > resignGrace {
				return await.Stop(fmt.Errorf("the secret of token %s is wrong, or the server at %s is not the cluster: %w", request.Token.ID(), request.Endpoint, err))
			}
		}
		return classify(err)
	})
	return &clientcmdapi.Cluster{Server: info.Server, CertificateAuthorityData: info.CA}, err
}

// classify marks an error that waiting cannot fix as final, and adds an explanation to the others.
func classify(err error) error {
	if _, wrong := errors.AsType[*clusterinfo.PinMismatchError](err); wrong {
		return await.Stop(fmt.Errorf("%w; check the pin against `kubeinit token create --print-join-command` on a control plane", err))
	}
	if _, early := errors.AsType[*tokendiscovery.ClockError](err); early {
		return await.Stop(fmt.Errorf("%w; set the clock", err))
	}
	if _, untrusted := errors.AsType[*tls.CertificateVerificationError](err); untrusted || errors.Is(err, tokendiscovery.ErrTooLarge) {
		return await.Stop(err)
	}
	if refused(err) {
		return fmt.Errorf("%w; init has not published cluster-info yet, or the API server admits no anonymous request", err)
	}
	return err
}

func refused(err error) bool {
	status, ok := errors.AsType[*tokendiscovery.StatusError](err)
	return ok && (status.Code == http.StatusUnauthorized || status.Code == http.StatusForbidden || status.Code == http.StatusNotFound)
}

func readFile(ctx context.Context, h *host.Host, location string, timeout time.Duration) (*clientcmdapi.Config, error) {
	if !strings.HasPrefix(location, "https://") {
		return kube.ReadKubeconfig(h.Files.ReadFile, location)
	}
	var data []byte
	err := await.Until(ctx, "the discovery file", timeout, func(ctx context.Context) (err error) {
		if data, err = tokendiscovery.Download(ctx, location); refused(err) {
			return err
		}
		return classify(err)
	})
	if err != nil {
		return nil, err
	}
	kubeconfig, err := kube.ParseKubeconfig(data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", location, err)
	}
	return kubeconfig, nil
}

func byFile(ctx context.Context, h *host.Host, location string, timeout time.Duration) (*clientcmdapi.Cluster, *clientcmdapi.AuthInfo, error) {
	kubeconfig, err := readFile(ctx, h, location, timeout)
	if err != nil {
		return nil, nil, err
	}
	cluster, user := kube.Current(kubeconfig)
	if len(cluster.CertificateAuthorityData) == 0 {
		return nil, nil, fmt.Errorf("%s holds no CA for its cluster, and the node needs it", location)
	}
	if err := tokendiscovery.CheckClock(cluster.CertificateAuthorityData, h.Machine.Now()); err != nil {
		return nil, nil, fmt.Errorf("%w; set the clock", err)
	}
	// A kubeconfig with its own way to the server is used as it is.
	if cluster.TLSServerName != "" || cluster.ProxyURL != "" {
		return cluster, user, nil
	}
	// The file may be older than the cluster's CA bundle, which cluster-info has in full.
	err = await.Until(ctx, "the cluster at "+cluster.Server, timeout, func(ctx context.Context) error {
		info, err := tokendiscovery.ByCA(ctx, clusterinfo.Info{Server: cluster.Server, CA: cluster.CertificateAuthorityData})
		if refused(err) {
			event.Note(ctx, "cluster-info cannot be read, so the discovery file's CA is used as it is")
			return nil
		}
		if _, unusable := info.Pins(); err == nil && unusable == nil {
			cluster.CertificateAuthorityData = info.CA
		}
		return classify(err)
	})
	return cluster, user, err
}

// ErrOtherCluster means that the settings reach a cluster with another CA.
var ErrOtherCluster = errors.New("this host is a node of another cluster")

// CheckSameCluster returns ErrOtherCluster if the settings' cluster does not have this CA. It needs no
// valid token, so that a node that has joined can be joined again after its token has expired.
func CheckSameCluster(ctx context.Context, h *host.Host, settings v1beta4.Discovery, ca []byte, timeout time.Duration) error {
	if settings.File != nil {
		kubeconfig, err := readFile(ctx, h, settings.File.KubeConfigPath, timeout)
		if err != nil {
			return err
		}
		if cluster, _ := kube.Current(kubeconfig); !pki.SharesCert(cluster.CertificateAuthorityData, ca) {
			return fmt.Errorf("%w: the discovery file has another CA", ErrOtherCluster)
		}
		return nil
	}
	known := clusterinfo.Info{Server: "https://" + settings.BootstrapToken.APIServerEndpoint, CA: ca}
	given, err := pins(settings.BootstrapToken)
	if err != nil {
		return err
	}
	if len(given) > 0 {
		if err := known.CheckPins(given); err != nil {
			return fmt.Errorf("%w: %w", ErrOtherCluster, err)
		}
		return nil
	}
	return await.Until(ctx, "the cluster at "+known.Server, timeout, func(ctx context.Context) error {
		_, err := tokendiscovery.ByCA(ctx, known)
		if untrusted, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
			if _, otherName := errors.AsType[x509.HostnameError](untrusted); !otherName {
				return await.Stop(fmt.Errorf("%w: the server at %s has another CA", ErrOtherCluster, known.Server))
			}
			return await.Stop(fmt.Errorf("the server at %s cannot be recognised without a CA pin: %w", known.Server, untrusted))
		}
		if refused(err) {
			return nil
		}
		return err
	})
}
