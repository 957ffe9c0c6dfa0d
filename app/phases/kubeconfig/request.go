package kubeconfig

import (
	"context"
	"fmt"
	"path/filepath"

	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/pki"
)

// EnsureRequest writes a kubeconfig in dir that has a key and no certificate, and beside it the
// .csr for an external CA to sign. An existing kubeconfig is kept, and its key is used.
func (f File) EnsureRequest(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, dir string) error {
	path, id := filepath.Join(dir, f.Name+".conf"), f.identity(cfg)
	if !h.Exists(path) {
		_, keyPEM, err := pki.NewKeyPEM(cfg.KeyAlgorithm())
		if err != nil {
			return err
		}
		cluster, user := &clientcmdapi.Cluster{Server: f.servers(cfg)[0]}, &clientcmdapi.AuthInfo{ClientKeyData: keyPEM}
		// Workers get their kubelet.conf this way too, and have no API server of their own.
		if f.Name == kubeletName {
			cluster.Server = "https://" + cfg.Endpoint()
		}
		if err := Write(ctx, h, path, kube.NewKubeconfig(cfg.Cluster.ClusterName, cluster, id.Subject.CommonName, user), ""); err != nil {
			return err
		}
	}
	present, err := kube.ReadKubeconfig(h.Files.ReadFile, path)
	if err != nil {
		return err
	}
	_, user := kube.Current(present)
	key, err := pki.ParseKey(user.ClientKeyData)
	if err != nil {
		return fmt.Errorf("%s holds no client key, and is not replaced; move it away, or choose another directory", path)
	}
	return certs.WriteRequest(ctx, h, path+".csr", id, key)
}
