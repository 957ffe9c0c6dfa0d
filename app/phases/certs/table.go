// Package certs keeps a control plane's CAs, leaf certificates and service account key.
package certs

import (
	"crypto/x509"
	"crypto/x509/pkix"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/phases/internal/rbac"
	"github.com/kubeinit/kubeinit/app/util/pki"
)

// AdminGroup is bound to cluster-admin by RBAC, so that, unlike system:masters, its access can be revoked.
const AdminGroup = "kubeadm:cluster-admins"

// KubeletClientUser is who the API server is to a kubelet.
const KubeletClientUser = "kube-apiserver-kubelet-client"

// Cert is a row of the table of certificates.
type Cert struct {
	// Name is that of its phase, such as etcd-peer.
	Name string
	// File is the path of its pair in the certificates directory, without .crt or .key.
	File string
	// Issuer is the Name of its CA, and empty for a CA.
	Issuer string
	// Purpose completes "the certificate that ...".
	Purpose string
	// LocalEtcd certificates are not needed with an external etcd.
	LocalEtcd bool

	identity func(cfg *kubeinit.ClusterRuntimeConfig) pki.Identity
}

// Table lists the certificates, each CA before what it signs.
func Table() []Cert {
	return []Cert{
		{"ca", "ca", "", "signs the identities of the cluster's components", false, client("kubernetes")},
		{"apiserver", "apiserver", "ca", "the API server serves", false, apiServer},
		{"apiserver-kubelet-client", "apiserver-kubelet-client", "ca", "the API server shows to kubelets", false, kubeletClient},
		{"front-proxy-ca", "front-proxy-ca", "", "signs the front proxy's identity", false, client("front-proxy-ca")},
		{"front-proxy-client", "front-proxy-client", "front-proxy-ca", "the API server shows to aggregated APIs", false, client("front-proxy-client")},
		{"etcd-ca", "etcd/ca", "", "signs the identities of etcd and its clients", true, client("etcd-ca")},
		{"etcd-server", "etcd/server", "etcd-ca", "etcd serves to clients", true, etcdServer},
		{"etcd-peer", "etcd/peer", "etcd-ca", "etcd shows to other members", true, etcdPeer},
		{"etcd-healthcheck-client", "etcd/healthcheck-client", "etcd-ca", "health checks show to etcd", true, client("kube-etcd-healthcheck-client")},
		{"apiserver-etcd-client", "apiserver-etcd-client", "etcd-ca", "the API server shows to etcd", true, client("kube-apiserver-etcd-client")},
	}
}

// Needed reports whether a cluster with this configuration uses the certificate.
func (c Cert) Needed(cfg *kubeinit.ClusterRuntimeConfig) bool {
	return !c.LocalEtcd || cfg.Cluster.Etcd.Local != nil
}

// ConfiguredNames returns the names that the ClusterConfiguration lists for the certificate, which are the same on every node.
func (c Cert) ConfiguredNames(cfg *kubeinit.ClusterRuntimeConfig) []string {
	switch local := cfg.Cluster.Etcd.Local; {
	case c.Name == "apiserver":
		return apiServerNames(cfg)
	case c.Name == "etcd-server" && local != nil:
		return local.ServerCertSANs
	case c.Name == "etcd-peer" && local != nil:
		return local.PeerCertSANs
	}
	return nil
}

// ClientIdentity returns the identity of a client certificate.
func ClientIdentity(name string, groups ...string) pki.Identity {
	return pki.Identity{Subject: pkix.Name{CommonName: name, Organization: groups}, Usages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}}
}

// NodeIdentity returns the identity of a kubelet.
func NodeIdentity(node string) pki.Identity {
	return ClientIdentity("system:node:"+node, rbac.NodesGroup)
}

func client(name string) func(*kubeinit.ClusterRuntimeConfig) pki.Identity {
	return func(*kubeinit.ClusterRuntimeConfig) pki.Identity { return ClientIdentity(name) }
}

func kubeletClient(cfg *kubeinit.ClusterRuntimeConfig) pki.Identity {
	if cfg.Release().KubeletClientIsAdmin() {
		return ClientIdentity(KubeletClientUser, AdminGroup)
	}
	return ClientIdentity(KubeletClientUser)
}

func apiServer(cfg *kubeinit.ClusterRuntimeConfig) pki.Identity {
	names := []string{
		cfg.Node.Name, "kubernetes", "kubernetes.default", "kubernetes.default.svc", "kubernetes.default.svc." + cfg.Cluster.Networking.DNSDomain,
		cfg.APIServiceAddress().String(), cfg.LocalAPIEndpoint.AdvertiseAddress,
	}
	return pki.Identity{
		Subject: pkix.Name{CommonName: kubeinit.APIServer},
		Names:   append(names, apiServerNames(cfg)...),
		Usages:  []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
}

func apiServerNames(cfg *kubeinit.ClusterRuntimeConfig) []string {
	if host, _, err := kubeinit.SplitEndpoint(cfg.Cluster.ControlPlaneEndpoint); err == nil {
		return append([]string{host}, cfg.Cluster.APIServer.CertSANs...)
	}
	return cfg.Cluster.APIServer.CertSANs
}

func etcdServer(cfg *kubeinit.ClusterRuntimeConfig) pki.Identity {
	return etcdMember(cfg, cfg.Cluster.Etcd.Local.ServerCertSANs)
}

func etcdPeer(cfg *kubeinit.ClusterRuntimeConfig) pki.Identity {
	return etcdMember(cfg, cfg.Cluster.Etcd.Local.PeerCertSANs)
}

// etcdMember has both server and client usage: etcd connects to its peers and its own gateway with these certificates.
func etcdMember(cfg *kubeinit.ClusterRuntimeConfig, extraNames []string) pki.Identity {
	return pki.Identity{
		Subject: pkix.Name{CommonName: cfg.Node.Name},
		Names:   append([]string{cfg.Node.Name, "localhost", cfg.LocalAPIEndpoint.AdvertiseAddress, "127.0.0.1", "::1"}, extraNames...),
		Usages:  []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}
}
