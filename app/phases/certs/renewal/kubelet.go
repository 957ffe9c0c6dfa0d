package renewal

import (
	"context"
	"path"
	"strings"
	"time"

	certutil "k8s.io/client-go/util/cert"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// KubeletCert is a certificate that the kubelet keeps.
type KubeletCert struct {
	// Name is kubelet-client or kubelet-server.
	Name    string
	Expires time.Time
	// Rotates means that the kubelet asks the cluster for the next one by itself.
	Rotates bool

	issued time.Time
}

const kubeletClient, kubeletServer = "kubelet-client", "kubelet-server"

func kubeletFile(cfg *kubeinit.ClusterRuntimeConfig, name string) string {
	return path.Join(path.Dir(cfg.KubeletClientCertPath()), name)
}

// KubeletCerts returns those of the kubelet's certificates that can be read.
func KubeletCerts(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) (found []KubeletCert) {
	if cert := kubelet.Certificate(h); cert != nil {
		found = append(found, KubeletCert{kubeletClient, cert.NotAfter, kubelet.Rotates(h, cfg), cert.NotBefore})
	}
	flag, _ := kubeinit.ArgValue(cfg.Node.KubeletExtraArgs, "rotate-server-certificates")
	rotates, file := flag == "true" || cfg.Kubelet.Flag("serverTLSBootstrap", false), kubeletFile(cfg, "kubelet.crt")
	if rotates {
		file = cfg.KubeletServerCertPath()
	}
	data, _ := h.Read(file)
	if chain, err := certutil.ParseCertsPEM(data); err == nil {
		found = append(found, KubeletCert{kubeletServer, chain[0].NotAfter, rotates, chain[0].NotBefore})
	}
	return found
}

// DueBy reports whether someone must renew the certificate before a deadline. A certificate that rotates is
// renewed by the kubelet between 70% and 90% of its life, however short that is, and is not due until then.
func (c KubeletCert) DueBy(now, deadline time.Time) bool {
	return c.Expires.Before(deadline) && (!c.Rotates || c.Expires.Sub(now) < c.Expires.Sub(c.issued)/10)
}

// IsClient reports whether this is the kubelet's client certificate, and not its serving certificate.
func (c KubeletCert) IsClient() bool { return c.Name == kubeletClient }

// RenewKubeletClient reissues the kubelet's identity. It needs the CA's key.
func RenewKubeletClient(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) error {
	ca, err := certs.LoadCA(h, cfg, "ca")
	if err != nil {
		return err
	}
	user, err := kubeconfig.NewUser(h, cfg, ca, certs.NodeIdentity(cfg.Node.Name))
	if err != nil {
		return err
	}
	return kubelet.SetCertificate(ctx, h, cfg, user.ClientCertificateData, user.ClientKeyData, reason)
}

// DropKubeletServer removes the certificate that the kubelet signed for itself, and never renews. It makes another as it starts.
func DropKubeletServer(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) error {
	data, _ := h.Read(kubeletFile(cfg, "kubelet.crt"))
	if chain, err := certutil.ParseCertsPEM(data); err != nil || !strings.Contains(chain[0].Issuer.CommonName, "-ca@") {
		event.Warn(ctx, "%s is left as it is: the kubelet did not make it", kubeletFile(cfg, "kubelet.crt"))
		return nil //nolint:nilerr // It is someone else's to renew.
	}
	// The kubelet refuses to start with one of the two, so both go before its restart.
	// The certificate is removed last, so that after an interruption its expiry makes the next run finish the job.
	if err := h.Remove(ctx, kubeletFile(cfg, "kubelet.key")); err != nil {
		return err
	}
	return h.Remove(ctx, kubeletFile(cfg, "kubelet.crt"))
}
