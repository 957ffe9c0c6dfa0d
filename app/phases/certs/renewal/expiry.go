// Package renewal tells when a control plane's certificates expire, and renews them, those in its kubeconfigs too.
package renewal

import (
	"cmp"
	"crypto/x509"
	"fmt"
	"path"
	"slices"
	"time"

	certutil "k8s.io/client-go/util/cert"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/pki"
)

// Cert is a certificate in the certificates directory or in a kubeconfig.
type Cert struct {
	// Name is such as etcd-peer or admin.conf.
	Name string
	// Issuer is the Name of its CA, and empty for a CA.
	Issuer string
	// Purpose completes "the certificate that ...".
	Purpose string

	// pair is the zero value for a kubeconfig.
	pair certs.Cert
	// A renewal leaves formerGroup out of the subject of formerMember.
	formerGroup, formerMember string
}

// OutsideGroup returns a copy of c whose renewal removes a group from the subject, if the subject names this user.
func (c Cert) OutsideGroup(group, user string) Cert {
	c.formerGroup, c.formerMember = group, user
	return c
}

// Table lists the certificates by name. The kubelet's are not among them: see KubeletCerts.
func Table() []Cert {
	var table []Cert
	for _, pair := range certs.Table() {
		table = append(table, Cert{Name: pair.Name, Issuer: pair.Issuer, Purpose: pair.Purpose, pair: pair})
	}
	for _, file := range kubeconfig.Table() {
		if name := file.Name + ".conf"; name != path.Base(kubeinit.KubeletKubeconfig) {
			table = append(table, Cert{Name: name, Issuer: "ca", Purpose: "is embedded in " + name})
		}
	}
	slices.SortFunc(table, func(a, b Cert) int { return cmp.Compare(a.Name, b.Name) })
	return table
}

// Leaves is Table without the CAs.
func Leaves() []Cert { return slices.DeleteFunc(Table(), func(c Cert) bool { return c.Issuer == "" }) }

// Paths returns the files that renewing the leaves writes.
func Paths(cfg *kubeinit.ClusterRuntimeConfig) (paths []string) {
	for _, leaf := range Leaves() {
		if paths = append(paths, leaf.path(cfg)); !leaf.inKubeconfig() {
			paths = append(paths, cfg.CertPath(leaf.pair.File+".key"))
		}
	}
	return paths
}

// Needed reports whether a cluster with this configuration uses the certificate.
func (c Cert) Needed(cfg *kubeinit.ClusterRuntimeConfig) bool { return c.pair.Needed(cfg) }

func (c Cert) inKubeconfig() bool { return c.pair.File == "" }

func (c Cert) path(cfg *kubeinit.ClusterRuntimeConfig) string {
	if c.inKubeconfig() {
		return path.Join(kubeinit.KubernetesDir, c.Name)
	}
	return cfg.CertPath(c.pair.File + ".crt")
}

// Status is the state of one certificate on a host. If the certificate is missing, no other field is set.
type Status struct {
	Missing         bool
	Issued, Expires time.Time
	// Torn means that the key does not match the certificate, as after an interrupted renewal.
	Torn bool
	// External means that the key of the CA is not on the host.
	External bool
}

// Status reads the certificate. A damaged one is an error.
func (c Cert) Status(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) (Status, error) {
	cert, err := c.read(h, cfg)
	if err != nil || cert == nil {
		return Status{Missing: err == nil}, err
	}
	external := slices.ContainsFunc(certs.Table(), func(ca certs.Cert) bool {
		return ca.Name == cmp.Or(c.Issuer, c.Name) && !h.Exists(cfg.CertPath(ca.File+".key"))
	})
	status := Status{Issued: cert.NotBefore, Expires: cert.NotAfter, External: external}
	if !c.inKubeconfig() {
		keyPEM, _ := h.Read(cfg.CertPath(c.pair.File + ".key"))
		key, err := pki.ParseKey(keyPEM)
		status.Torn = err == nil && !pki.IsKeyOf(key, cert.PublicKey)
	}
	return status, nil
}

// SignedBy reports whether a CA has signed the certificate. It is true for an absent certificate, which needs no reissuing.
func (c Cert) SignedBy(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, ca *x509.Certificate) (bool, error) {
	cert, err := c.read(h, cfg)
	return cert == nil || cert.CheckSignatureFrom(ca) == nil, err
}

// read returns nil if there is no file, or a kubeconfig that authenticates in another way.
func (c Cert) read(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) (*x509.Certificate, error) {
	data, err := h.Read(c.path(cfg))
	if err != nil || data == nil {
		return nil, err
	}
	if c.inKubeconfig() {
		embedded, err := kube.ReadKubeconfig(h.Files.ReadFile, c.path(cfg))
		if err != nil {
			return nil, err
		}
		_, user := kube.Current(embedded)
		if data = user.ClientCertificateData; len(data) == 0 {
			return nil, nil
		}
	}
	chain, err := certutil.ParseCertsPEM(data)
	if err != nil {
		return nil, fmt.Errorf("the certificate in %s is damaged: %w", c.path(cfg), err)
	}
	return chain[0], nil
}
