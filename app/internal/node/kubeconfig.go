package node

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/phases/agent"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/token/clusterinfo"
)

// Access says which kubeconfig to use, and which server to send it to.
type Access struct {
	// Path names the kubeconfig. Without it, the one that kubectl would use is taken, or else admin.conf.
	Path string
	// Server, if set, is a host:port to use in place of the kubeconfig's.
	Server string
	// Balanced uses this node's load balancer, if that is listening and serves the kubeconfig's cluster.
	Balanced bool
}

// Cluster connects to the cluster when it is first used.
func (e Environment) Cluster(access Access) *kube.Cluster { return e.Connect(e.Kubeconfig(access)) }

// Kubeconfig loads a kubeconfig when it is first needed, so an earlier phase may write it.
func (e Environment) Kubeconfig(access Access) kube.Loader {
	return func() (*clientcmdapi.Config, error) {
		config, err := e.readKubeconfig(access.Path)
		if err != nil {
			return nil, err
		}
		switch cluster, _ := kube.Current(config); {
		case cluster == nil:
		case access.Server != "":
			cluster.Server = "https://" + access.Server
		case access.Balanced && agent.Balances(e.Host, cluster.CertificateAuthorityData):
			cluster.Server = "https://" + kubeinit.LocalProxyEndpoint
		}
		return config, nil
	}
}

func (e Environment) readKubeconfig(path string) (*clientcmdapi.Config, error) {
	if path != "" {
		return kube.ReadKubeconfig(e.Host.Files.ReadFile, path)
	}
	paths := filepath.SplitList(os.Getenv(clientcmd.RecommendedConfigPathEnvVar))
	if home, err := os.UserHomeDir(); err == nil && len(paths) == 0 {
		paths = []string{filepath.Join(home, clientcmd.RecommendedHomeDir, clientcmd.RecommendedFileName)}
	}
	paths = slices.DeleteFunc(paths, func(path string) bool { return !e.Host.Exists(path) })
	if len(paths) <= 1 {
		config, err := e.readKubeconfig(append(paths, kubeinit.AdminKubeconfig)[0])
		if len(paths) == 0 && errors.Is(err, fs.ErrNotExist) {
			err = failure.WithFix(failure.Because(output.ReasonNotAControlPlane, err), "Run the command on a control plane, or give it a --kubeconfig.")
		}
		return config, err
	}
	merged, err := (&clientcmd.ClientConfigLoadingRules{Precedence: paths}).Load()
	if err == nil {
		err = clientcmdapi.MinifyConfig(merged)
	}
	if err == nil {
		err = clientcmdapi.FlattenConfig(merged)
	}
	return merged, err
}

// OwnKubeconfig returns the path of the kubeconfig with which a node reaches its cluster.
func OwnKubeconfig(cfg *kubeinit.ClusterRuntimeConfig) string {
	if cfg.IsControlPlane() {
		return kubeinit.AdminKubeconfig
	}
	return kubeinit.KubeletKubeconfig
}

// ClusterInfo returns a kubeconfig's server and CA, which are what joining nodes are given.
func ClusterInfo(load kube.Loader) (clusterinfo.Info, error) {
	config, err := load()
	if err != nil {
		return clusterinfo.Info{}, err
	}
	cluster, _ := kube.Current(config)
	if len(cluster.CertificateAuthorityData) == 0 {
		return clusterinfo.Info{}, errors.New("the kubeconfig holds no CA for its cluster")
	}
	return clusterinfo.Info{Server: cluster.Server, CA: cluster.CertificateAuthorityData}, nil
}

// Loaded returns a loader of a kubeconfig that is in memory.
func Loaded(kubeconfig *clientcmdapi.Config) kube.Loader {
	return func() (*clientcmdapi.Config, error) { return kubeconfig, nil }
}

// AwaitEndpoint waits until a host:port reaches this node's cluster, with a certificate that covers it.
func (e Environment) AwaitEndpoint(ctx context.Context, kubeconfig, endpoint, name string) error {
	const reloadTimeout = 20 * time.Second
	return e.Host.Wait(ctx, "the API at "+endpoint, reloadTimeout, func(ctx context.Context) error {
		_, err := e.Cluster(Access{Path: kubeconfig, Server: endpoint}).Get(ctx, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}})
		return err
	})
}
