// Package kubeconfig keeps the kubeconfigs of a control plane's administrators and components.
package kubeconfig

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	certutil "k8s.io/client-go/util/cert"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/internal/rbac"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/pki"
	"github.com/kubeinit/kubeinit/app/util/release"
)

const (
	kubeletName    = "kubelet"
	superAdminName = "super-admin"
)

// File is a row of the table of kubeconfigs.
type File struct {
	// Name is that of its phase, and of its file without .conf.
	Name string
	// Holder says who uses it.
	Holder string
	// FirstOnly files are not made on a control plane that joins.
	FirstOnly bool

	user, group string
	// local files point to this node's own API server, because their component must not be newer than its server.
	local bool
}

// Table lists the kubeconfigs.
func Table() []File {
	return []File{
		{"admin", "administrators", false, "kubernetes-admin", certs.AdminGroup, false},
		{superAdminName, "emergencies: it bypasses RBAC", true, "kubernetes-super-admin", "system:masters", false},
		{kubeletName, "the first control plane's kubelet", true, "system:node:", rbac.NodesGroup, true},
		{"controller-manager", "the controller manager", false, "system:kube-controller-manager", "", true},
		{"scheduler", "the scheduler", false, "system:kube-scheduler", "", true},
	}
}

func (f File) identity(cfg *kubeinit.ClusterRuntimeConfig) pki.Identity {
	switch {
	case f.Name == kubeletName:
		return certs.ClientIdentity(f.user+cfg.Node.Name, f.group)
	case f.group == "":
		return certs.ClientIdentity(f.user)
	}
	return certs.ClientIdentity(f.user, f.group)
}

// servers returns the URLs that the file may name. A new file gets the first.
func (f File) servers(cfg *kubeinit.ClusterRuntimeConfig) []string {
	local, shared := "https://"+cfg.LocalEndpoint(), "https://"+cfg.Endpoint()
	switch {
	case f.Name == kubeletName && cfg.Agent.LocalLoadBalancer && !cfg.GateEnabled(release.ControlPlaneKubeletLocalMode):
		return []string{"https://" + cfg.NodeEndpoint(), local}
	case f.Name == kubeletName && cfg.GateEnabled(release.ControlPlaneKubeletLocalMode):
		return []string{local, shared}
	case f.Name == kubeletName:
		return []string{shared, local}
	case f.local:
		return []string{local}
	}
	return []string{shared}
}

// Ensure makes the kubeconfig in dir valid for this node. In an existing file it changes only the parts that are wrong.
func (f File) Ensure(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, dir string) error {
	ca, err := certs.LoadCA(h, cfg, "ca")
	if err != nil {
		return err
	}
	path, id, servers := filepath.Join(dir, f.Name+".conf"), f.identity(cfg), f.servers(cfg)
	if err := h.RemoveStrayDir(ctx, path); err != nil {
		return err
	}
	data, err := h.Read(path)
	if err != nil {
		return err
	}
	if data == nil && ca.Key == nil && f.Name == superAdminName {
		event.Note(ctx, "%s is not made: the CA is external", path)
		return nil
	}
	var problems []error
	// present has the files that the kubeconfig refers to embedded; written is what gets saved.
	present, readErr := kube.ReadKubeconfig(h.Files.ReadFile, path)
	written, _ := kube.ParseKubeconfig(data)
	if errors.Is(readErr, event.ErrUnknown) {
		return readErr
	}
	if readErr != nil || len(written.AuthInfos) == 0 || written.Contexts[written.CurrentContext] == nil {
		written = kube.NewKubeconfig(cfg.Cluster.ClusterName, clientcmdapi.NewCluster(), id.Subject.CommonName, clientcmdapi.NewAuthInfo())
		present = written
	}
	presentCluster, presentUser := kube.Current(present)
	cluster, user := kube.Current(written)
	if !slices.Contains(servers, presentCluster.Server) {
		problems = append(problems, fmt.Errorf("its server is %s, not %s", presentCluster.Server, servers[0]))
		cluster.Server = servers[0]
	}
	if !ca.TrustedBy(presentCluster.CertificateAuthorityData) {
		problems = append(problems, errors.New("it does not trust the cluster's CA"))
		cluster.CertificateAuthority, cluster.CertificateAuthorityData = "", ca.PEM
	}
	if err := f.checkName(h, cfg, presentUser); err != nil {
		return err
	}
	if problem := checkUser(h, ca, presentUser, id, f.Name == kubeletName); problem != nil {
		problems = append(problems, problem)
		if ca.Key == nil {
			return fmt.Errorf("%s: %w; the CA is external, so have it issue a new one", path, problem)
		}
		if *user, err = NewUser(h, cfg, ca, id); err != nil {
			return err
		}
	}
	if len(problems) == 0 {
		event.Emit(ctx, event.Event{Kind: event.Kept, Text: path})
		return nil
	}
	reason := problems[0].Error()
	if present == written {
		reason = "it is damaged"
	}
	return Write(ctx, h, path, written, reason)
}

// checkName refuses to rename a kubelet that has already run: it would keep using the certificate in its own store.
func (f File) checkName(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, user *clientcmdapi.AuthInfo) error {
	have, want := commonName(user), f.identity(cfg).Subject.CommonName
	if f.Name == kubeletName && have != "" && have != want && h.Exists(cfg.KubeletClientCertPath()) {
		return fmt.Errorf("this host's kubelet is already %s, not %s; give the same node name as before, or run `kubeinit reset` to rename it", have, want)
	}
	return nil
}

func commonName(user *clientcmdapi.AuthInfo) string {
	chain, err := certutil.ParseCertsPEM(user.ClientCertificateData)
	if err != nil {
		return ""
	}
	return chain[0].Subject.CommonName
}

// checkUser accepts a token or a plugin as it is: someone put it there on purpose.
func checkUser(h *host.Host, ca *pki.CA, user *clientcmdapi.AuthInfo, id pki.Identity, exactName bool) error {
	if user.ClientCertificateData == nil && (user.Token != "" || user.TokenFile != "" || user.Exec != nil) {
		return nil
	}
	if err := ca.Check(user.ClientCertificateData, user.ClientKeyData, id, h.Machine.Now()); err != nil {
		return err
	}
	if name := commonName(user); exactName && name != id.Subject.CommonName {
		return fmt.Errorf("it is for %s", name)
	}
	return nil
}

// NewUser returns credentials with a new key and a certificate from the CA.
func NewUser(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, ca *pki.CA, id pki.Identity) (clientcmdapi.AuthInfo, error) {
	key, keyPEM, err := pki.NewKeyPEM(cfg.KeyAlgorithm())
	if err != nil {
		return clientcmdapi.AuthInfo{}, err
	}
	cert, err := ca.Issue(id, key, h.Machine.Now(), cfg.Cluster.CertificateValidityPeriod.Duration)
	if err != nil {
		return clientcmdapi.AuthInfo{}, err
	}
	return clientcmdapi.AuthInfo{ClientCertificateData: pki.EncodeCert(cert), ClientKeyData: keyPEM}, nil
}

// Write saves a kubeconfig that only root can read. reason is reported if it replaces another.
func Write(ctx context.Context, h *host.Host, path string, kubeconfig *clientcmdapi.Config, reason string) error {
	data, err := clientcmd.Write(*kubeconfig)
	if err != nil {
		return fmt.Errorf("encode %s: %w", path, err)
	}
	return h.EnsureFile(ctx, host.File{Path: path, Data: data, Mode: 0o600, Secret: true, Summary: summary, Reason: reason})
}
