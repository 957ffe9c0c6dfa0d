package kubeconfig

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/url"
	"reflect"
	"strings"

	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/pki"
)

// Edit lets change alter the current cluster and user of an existing kubeconfig, and saves that if
// it differs. A file that is absent stays so.
func Edit(ctx context.Context, h *host.Host, path, reason string, change func(*clientcmdapi.Cluster, *clientcmdapi.AuthInfo)) error {
	data, err := h.Read(path)
	if err != nil || data == nil {
		return err
	}
	kubeconfig, err := kube.ParseKubeconfig(data)
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	before := kubeconfig.DeepCopy()
	if change(kube.Current(kubeconfig)); reflect.DeepEqual(before, kubeconfig) {
		return nil
	}
	return Write(ctx, h, path, kubeconfig, reason)
}

// Endpoint returns the host:port of a kubeconfig's server, or "".
func Endpoint(h *host.Host, path string) string {
	data, _ := h.Read(path)
	kubeconfig, err := kube.ParseKubeconfig(data)
	if err != nil {
		return ""
	}
	cluster, _ := kube.Current(kubeconfig)
	server, err := url.Parse(cluster.Server)
	if err != nil {
		return ""
	}
	return net.JoinHostPort(server.Hostname(), cmp.Or(server.Port(), "443"))
}

// Repoint moves those of the kubeconfigs that point to one host:port to another.
func Repoint(ctx context.Context, h *host.Host, from, to string, paths ...string) error {
	for _, path := range paths {
		if Endpoint(h, path) != from {
			continue
		}
		err := Edit(ctx, h, path, "to reach the API at "+to, func(cluster *clientcmdapi.Cluster, _ *clientcmdapi.AuthInfo) { cluster.Server = "https://" + to })
		if err != nil {
			return err
		}
	}
	return nil
}

// summary is what a diff may show of a kubeconfig.
func summary(data []byte) string {
	kubeconfig, err := kube.ParseKubeconfig(data)
	if err != nil {
		return ""
	}
	cluster, user := kube.Current(kubeconfig)
	indented := func(certs []byte) (text string) {
		for line := range strings.Lines(pki.Describe(certs)) {
			text += "  " + line
		}
		return text
	}
	return fmt.Sprintf("server: %s\ntrusts:\n%suser:\n%s", cluster.Server, indented(cluster.CertificateAuthorityData), indented(user.ClientCertificateData))
}

// Paths returns the kubeconfigs that a control plane may have.
func Paths() (paths []string) {
	for _, file := range Table() {
		paths = append(paths, kubeinit.KubernetesDir+"/"+file.Name+".conf")
	}
	return paths
}
