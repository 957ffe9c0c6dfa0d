package doctor

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"time"

	certutil "k8s.io/client-go/util/cert"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/journal"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/certs/rotation"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/pki"
)

// expiryNotice is how long before its end a certificate draws a warning.
const expiryNotice = 30 * 24 * time.Hour

func (n *Node) examineCertificates(ctx context.Context) []output.Check {
	var findings []output.Check
	for _, cert := range certs.Table() {
		if n.cfg.IsControlPlane() && cert.Needed(n.cfg) {
			findings = append(findings, n.examinePair(cert))
		}
	}
	for _, file := range kubeconfig.Table() {
		// super-admin.conf is best kept elsewhere, so an absent file is not an error here.
		if path := filepath.Join(kubeinit.KubernetesDir, file.Name+".conf"); n.host.Exists(path) {
			findings = append(findings, n.examineKubeconfig(path))
		}
	}
	return append(findings, finding("KeyPermissions", "", n.checkKeyPermissions(ctx)), finding("Rotation", "", n.checkRotation(ctx)))
}

func (n *Node) checkKeyPermissions(ctx context.Context) error {
	changes, err := journal.Collect(event.Silent(ctx), func(ctx context.Context) error { return certs.RestrictKeys(ctx, n.host.Plan(), n.cfg) })
	var exposed []string
	for _, change := range changes {
		exposed = append(exposed, change.What)
	}
	if len(exposed) > 0 {
		return preflight.Warning(fmt.Errorf("others have access to %s; `kubeinit apply` or `chmod 600` fixes that", some(exposed)))
	}
	return err
}

// checkRotation asks the cluster only if the node trusts more than one generation of a CA.
func (n *Node) checkRotation(ctx context.Context) error {
	doubled, _, err := rotation.Unfinished(n.host, n.cfg, nil)
	if len(doubled) == 0 {
		return err
	}
	if n.clusterErr != nil {
		return errNoCluster
	}
	latest, err := rotation.Load(ctx, n.cluster)
	if err != nil {
		return err
	}
	doubled, stranded, err := rotation.Unfinished(n.host, n.cfg, latest)
	switch {
	case len(doubled) == 0:
		return err
	case len(stranded) > 0:
		return fmt.Errorf("this node still trusts the old %s of a rotation that the cluster no longer knows of; "+
			"a new rotation, begun with `kubeinit certs rotate-ca trust` on a control plane, drops it", strings.Join(stranded, ", "))
	}
	return preflight.Warning(fmt.Errorf("the rotation of %s has not finished on this node; `kubeinit certs rotate-ca status` says what comes next",
		strings.Join(doubled, ", ")))
}

// checkSigner warns of a certificate that is valid only through another CA of the bundle than the one whose key is here.
func checkSigner(ca *pki.CA, certPEM []byte) error {
	if chain, _ := certutil.ParseCertsPEM(certPEM); ca.Key != nil && len(chain) > 0 && chain[0].CheckSignatureFrom(ca.Cert) != nil {
		return preflight.Warning(fmt.Errorf("%s has signed it, but this node signs with %s; finish the rotation, or run `kubeinit certs renew all --restart`",
			chain[0].Issuer.CommonName, ca.Cert.Subject.CommonName))
	}
	return nil
}

func (n *Node) examinePair(cert certs.Cert) output.Check {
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
		return finding(name, "", fmt.Errorf("%w; `kubeinit init phase certs %s --config FILE`, with the cluster's configuration, issues it again", err, cert.Name))
	}
	if err := checkSigner(ca, certPEM); err != nil {
		return finding(name, "", err)
	}
	return n.expiry(name, certPEM, "run `kubeinit certs renew all`")
}

func (n *Node) examineKubeconfig(path string) output.Check {
	name := filepath.Base(path)
	config, err := kube.ReadKubeconfig(n.host.Files.ReadFile, path)
	if err != nil {
		return finding(name, "", err)
	}
	cluster, user := kube.Current(config)
	// The check of ca.crt reports a CA that cannot be used.
	ca, _ := certs.LoadCA(n.host, n.cfg, "ca")
	if ca != nil && len(cluster.CertificateAuthorityData) > 0 && !ca.TrustedBy(cluster.CertificateAuthorityData) {
		return finding(name, "", fmt.Errorf("it does not trust the CA in %s that signs, so the API server's next certificate would cut it off; "+
			"put that file's content in its certificate-authority-data", n.cfg.CertPath("ca.crt")))
	}
	if user.ClientCertificateData == nil {
		return finding(name, "", skipped{errors.New("it holds no certificate")})
	}
	if err := n.checkIssued(&pki.CA{PEM: cluster.CertificateAuthorityData}, user.ClientCertificateData, user.ClientKeyData); err != nil {
		return finding(name, "", err)
	}
	fix := "run `kubeinit certs renew all`"
	if path == kubeinit.KubeletKubeconfig {
		fix = "the kubelet should renew it by itself; `kubectl get csr` shows its request"
	}
	return n.expiry(name, user.ClientCertificateData, fix)
}

// checkIssued checks a certificate for the usages that it has. Whether it suits the configuration is for init to check.
func (n *Node) checkIssued(ca *pki.CA, certPEM, keyPEM []byte) error {
	var own pki.Identity
	if chain, err := certutil.ParseCertsPEM(certPEM); err == nil {
		own = pki.IdentityOf(chain[0])
	}
	return ca.Check(certPEM, keyPEM, own, n.host.Machine.Now())
}

func (n *Node) expiry(name string, certPEM []byte, fix string) output.Check {
	chain, err := certutil.ParseCertsPEM(certPEM)
	if err != nil {
		return finding(name, "", err)
	}
	detail := "expires on " + chain[0].NotAfter.UTC().Format(time.DateOnly)
	if chain[0].NotAfter.Sub(n.host.Machine.Now()) < expiryNotice {
		err = preflight.Warning(fmt.Errorf("it %s; %s", detail, fix))
	}
	return finding(name, detail, err)
}
