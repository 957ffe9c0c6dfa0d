package renewal_test

import (
	"bytes"
	"crypto/x509"
	"errors"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	certutil "k8s.io/client-go/util/cert"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/certs/renewal"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/pki"
)

const year = 365 * 24 * time.Hour

type node struct {
	*fake.Host
	t   *testing.T
	cfg *kubeinit.ClusterRuntimeConfig
}

func newNode(t *testing.T) node {
	n := node{fake.NewHost(), t, fake.Config()}
	n.ensure()
	return n
}

// ensure runs init's phases, which change nothing where all is valid.
func (n node) ensure() {
	for _, cert := range certs.Table() {
		expect.NoError(n.t, cert.Ensure(n.t.Context(), n.Host.Host, n.cfg))
	}
	for _, file := range kubeconfig.Table() {
		expect.NoError(n.t, file.Ensure(n.t.Context(), n.Host.Host, n.cfg, kubeinit.KubernetesDir))
	}
}

func named(name string) renewal.Cert {
	table := renewal.Table()
	return table[slices.IndexFunc(table, func(c renewal.Cert) bool { return c.Name == name })]
}

func (n node) renew(name string, algorithm pki.Algorithm) error {
	return named(name).Renew(n.t.Context(), n.Host.Host, n.cfg, algorithm)
}

func (n node) status(name string) renewal.Status {
	status, err := named(name).Status(n.Host.Host, n.cfg)
	expect.NoError(n.t, err)
	return status
}

func (n node) cert(file string) *x509.Certificate {
	chain, err := certutil.ParseCertsPEM([]byte(n.Disk.Text(n.cfg.CertPath(file))))
	expect.NoError(n.t, err)
	return chain[0]
}

// editAdmin changes admin.conf, and returns its cluster as it then is.
func (n node) editAdmin(change func(*clientcmdapi.Cluster, *clientcmdapi.AuthInfo)) *clientcmdapi.Cluster {
	admin, err := kube.ParseKubeconfig([]byte(n.Disk.Text(kubeinit.AdminKubeconfig)))
	expect.NoError(n.t, err)
	cluster, user := kube.Current(admin)
	if change != nil {
		change(cluster, user)
		expect.NoError(n.t, kubeconfig.Write(n.t.Context(), n.Host.Host, kubeinit.AdminKubeconfig, admin, ""))
	}
	return cluster
}

func TestExpiredCertificatesAreRenewedUntilTheCAExpires(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newNode(t)
		expect.NoError(t, n.Disk.RemoveAll(kubeinit.KubeletKubeconfig))
		before := n.Disk.Snapshot()
		time.Sleep(2 * year)
		for _, cert := range renewal.Table() {
			if cert.Issuer != "" {
				expect.Equal(t, time.Until(n.status(cert.Name).Expires), -year)
				expect.NoError(t, n.renew(cert.Name, ""))
				expect.Equal(t, time.Until(n.status(cert.Name).Expires), year)
			}
		}
		renewed := n.Disk.Snapshot()
		n.ensure()
		for path, file := range renewed {
			expect.Equal(t, n.Disk.Text(path), file.Data)
			expect.Equal(t, file.Mode, before[path].Mode)
			if isLeaf := strings.HasPrefix(path, kubeinit.KubernetesDir) && !file.Mode.IsDir() && !strings.Contains(path, "ca."); isLeaf == (file == before[path]) {
				t.Errorf("%s: changed is %t", path, !isLeaf)
			}
		}
		time.Sleep(9 * year)
		expect.Error(t, n.renew("apiserver", ""), "the CA expired")
	})
}

func TestRenewalKeepsTheIdentityAndAddsConfiguredNames(t *testing.T) {
	n := newNode(t)
	old := pki.IdentityOf(n.cert("apiserver.crt"))
	n.cfg = &kubeinit.ClusterRuntimeConfig{Cluster: n.cfg.Cluster}
	n.cfg.Cluster.APIServer.CertSANs = []string{"api.example.com"}
	expect.NoError(t, n.renew("apiserver", ""))
	old.Names = append([]string{"api.example.com"}, old.Names...)
	expect.Equal(t, pki.IdentityOf(n.cert("apiserver.crt")), old)
	expect.Equal(t, pki.AlgorithmOf(n.cert("apiserver.crt").PublicKey), pki.ECDSAP256)
	expect.NoError(t, n.renew("apiserver", pki.ECDSAP384))
	expect.Equal(t, pki.AlgorithmOf(n.cert("apiserver.crt").PublicKey), pki.ECDSAP384)
}

func TestAFailedRenewalLeavesAWorkingPair(t *testing.T) {
	for _, file := range []string{"etcd/peer.key", "etcd/peer.crt"} {
		n := newNode(t)
		before := n.Disk.Snapshot()
		n.Disk.Fail = fake.FailOn(fake.Write, n.cfg.CertPath(file), errors.New("disk full"))
		expect.Error(t, n.renew("etcd-peer", ""), "disk full")
		expect.Equal(t, n.Disk.Snapshot(), before)
	}
}

func TestRenewalOfAKubeconfigKeepsItsServerAndBundle(t *testing.T) {
	n, other := newNode(t), fake.NewCA(t)
	want := n.editAdmin(func(cluster *clientcmdapi.Cluster, _ *clientcmdapi.AuthInfo) {
		cluster.Server, cluster.CertificateAuthorityData = "https://edited:1", slices.Concat(other.PEM, cluster.CertificateAuthorityData)
	})
	expect.NoError(t, n.renew("admin.conf", ""))
	expect.Equal(t, n.editAdmin(nil), want)

	n.editAdmin(func(cluster *clientcmdapi.Cluster, _ *clientcmdapi.AuthInfo) {
		cluster.CertificateAuthorityData = other.PEM
	})
	expect.NoError(t, n.renew("admin.conf", ""))
	expect.Equal(t, bytes.Equal(n.editAdmin(nil).CertificateAuthorityData, pki.EncodeCert(n.cert("ca.crt"))), true)

	n.editAdmin(func(_ *clientcmdapi.Cluster, user *clientcmdapi.AuthInfo) {
		*user = clientcmdapi.AuthInfo{ClientCertificate: "pki/apiserver.crt", ClientKey: "pki/apiserver.key"}
	})
	expect.Error(t, n.renew("admin.conf", ""), "refers to pki/apiserver.crt")
	n.editAdmin(func(_ *clientcmdapi.Cluster, user *clientcmdapi.AuthInfo) { *user = clientcmdapi.AuthInfo{Token: "t"} })
	expect.Equal(t, n.status("admin.conf").Missing, true)
}

func TestStatus(t *testing.T) {
	n := newNode(t)
	expect.NoError(t, errors.Join(n.Disk.RemoveAll(n.cfg.CertPath("etcd/ca.key")), n.Disk.RemoveAll(n.cfg.CertPath("etcd/peer.crt"))))
	expect.Equal(t, n.status("etcd-peer"), renewal.Status{Missing: true})
	expect.Equal(t, []bool{n.status("etcd-ca").External, n.status("etcd-server").External, n.status("apiserver").External}, []bool{true, true, false})
	n.Disk.Put(n.cfg.CertPath("apiserver.crt"), "")
	_, err := named("apiserver").Status(n.Host.Host, n.cfg)
	expect.Error(t, err, "apiserver.crt is damaged")
}
