package cmd

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/token/clusterinfo"
)

// adminPatience is how long a command that a person is waiting on asks a silent API server.
const adminPatience = 10 * time.Second

// clusterFlags are those of the commands that act on a cluster from anywhere.
type clusterFlags struct {
	kubeconfig string
	dryRun     bool
}

func (f *clusterFlags) add(command *cobra.Command) {
	flags := command.PersistentFlags()
	flags.StringVar(&f.kubeconfig, "kubeconfig", "", "The kubeconfig with which to reach the cluster (default: $KUBECONFIG, ~/.kube/config or "+kubeinit.AdminKubeconfig+")")
	flags.BoolVar(&f.dryRun, "dry-run", false, "Show what would change, and change nothing")
}

// findKubeconfig looks where kubectl does, and then for admin.conf.
func findKubeconfig(w world, given string) kube.Loader {
	return func() (*clientcmdapi.Config, error) {
		if given != "" {
			return w.kubeconfigAt(given)()
		}
		paths := filepath.SplitList(os.Getenv(clientcmd.RecommendedConfigPathEnvVar))
		if home, err := os.UserHomeDir(); err == nil && len(paths) == 0 {
			paths = []string{filepath.Join(home, clientcmd.RecommendedHomeDir, clientcmd.RecommendedFileName)}
		}
		paths = slices.DeleteFunc(paths, func(path string) bool { return !w.host.Exists(path) })
		if len(paths) <= 1 {
			return w.kubeconfigAt(append(paths, kubeinit.AdminKubeconfig)[0])()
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
}

// clusterInfo is what a kubeconfig says of its cluster, which is what joining nodes are told.
func clusterInfo(load kube.Loader) (clusterinfo.Info, error) {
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

func fixed(kubeconfig *clientcmdapi.Config) kube.Loader {
	return func() (*clientcmdapi.Config, error) { return kubeconfig, nil }
}
