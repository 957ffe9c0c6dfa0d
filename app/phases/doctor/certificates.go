package doctor

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"time"

	certutil "k8s.io/client-go/util/cert"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/pki"
)

// expiryNotice is how long before its end a certificate draws a warning.
const expiryNotice = 30 * 24 * time.Hour

func (n *Node) examineCertificates(context.Context) []Finding {
	var findings []Finding
	for _, cert := range certs.Table() {
		if n.cfg.IsControlPlane() && cert.Needed(n.cfg) {
			findings = append(findings, n.examinePair(cert))
		}
	}
	for _, file := range kubeconfig.Table() {
		// super-admin.conf is best kept elsewhere, so an absent file is no fault here.
		if path := filepath.Join(kubeinit.KubernetesDir, file.Name+".conf"); n.host.Exists(path) {
			findings = append(findings, n.examineKubeconfig(path))
		}
	}
	return findings
}

func (n *Node) examinePair(cert certs.Cert) Finding {
	name := cert.File + ".crt"
	if cert.Issuer == "" {
		ca, err := certs.LoadCA(n.host, n.cfg, cert.Name)
		if err == nil {
			err = ca.CheckTime(n.host.Machine.Now())
		}
		if err != nil {
			return finding(name, "", err)
		}
		return n.expiry(name, ca.PEM, "`kubeinit certs rotate-ca` replaces it")
	}
	ca, err := certs.LoadCA(n.host, n.cfg, cert.Issuer)
	if err != nil {
		return finding(name, "", skipped{errors.New("its CA cannot be used")})
	}
	certPEM, _ := n.host.Read(n.cfg.CertPath(name))
	keyPEM, _ := n.host.Read(n.cfg.CertPath(cert.File + ".key"))
	if err := n.checkIssued(ca, certPEM, keyPEM); err != nil {
		return finding(name, "", fmt.Errorf("%w; `kubeinit init phase certs %s`, with the cluster's configuration, issues it again", err, cert.Name))
	}
	return n.expiry(name, certPEM, "run `kubeinit certs renew all`")
}

func (n *Node) examineKubeconfig(path string) Finding {
	name := filepath.Base(path)
	config, err := kube.ReadKubeconfig(n.host.Files.ReadFile, path)
	if err != nil {
		return finding(name, "", err)
	}
	cluster, user := kube.Current(config)
	if user.ClientCertificateData == nil {
		return finding(name, "", skipped{errors.New("it holds no certificate")})
	}
	if err := n.checkIssued(&pki.CA{PEM: cluster.CertificateAuthorityData}, user.ClientCertificateData, user.ClientKeyData); err != nil {
		return finding(name, "", err)
	}
	cure := "run `kubeinit certs renew all`"
	if path == kubeinit.KubeletKubeconfig {
		cure = "the kubelet should renew it by itself; `kubectl get csr` shows its request"
	}
	return n.expiry(name, user.ClientCertificateData, cure)
}

// checkIssued holds a certificate to its own usages: whether it suits the configuration is init's question.
func (n *Node) checkIssued(ca *pki.CA, certPEM, keyPEM []byte) error {
	var own pki.Identity
	if chain, err := certutil.ParseCertsPEM(certPEM); err == nil {
		own = pki.IdentityOf(chain[0])
	}
	return ca.Check(certPEM, keyPEM, own, n.host.Machine.Now())
}

func (n *Node) expiry(name string, certPEM []byte, cure string) Finding {
	chain, err := certutil.ParseCertsPEM(certPEM)
	if err != nil {
		return finding(name, "", err)
	}
	detail := "expires on " + chain[0].NotAfter.UTC().Format(time.DateOnly)
	if chain[0].NotAfter.Sub(n.host.Machine.Now()) < expiryNotice {
		err = preflight.Warning(fmt.Errorf("it %s; %s", detail, cure))
	}
	return finding(name, detail, err)
}
