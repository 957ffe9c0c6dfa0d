package kube

import (
	"errors"
	"fmt"
	"path/filepath"

	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
)

// NewKubeconfig returns a kubeconfig with one cluster, one user and the context that joins them.
func NewKubeconfig(clusterName string, cluster *clientcmdapi.Cluster, userName string, user *clientcmdapi.AuthInfo) *clientcmdapi.Config {
	context := userName + "@" + clusterName
	return &clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{clusterName: cluster},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{userName: user},
		Contexts:       map[string]*clientcmdapi.Context{context: {Cluster: clusterName, AuthInfo: userName}},
		CurrentContext: context,
	}
}

// Current returns the cluster and user of the current context, or the only cluster where there is
// no context. Neither is nil; one that the kubeconfig lacks is empty, and not part of it.
func Current(kubeconfig *clientcmdapi.Config) (*clientcmdapi.Cluster, *clientcmdapi.AuthInfo) {
	cluster, user := clientcmdapi.NewCluster(), clientcmdapi.NewAuthInfo()
	context := kubeconfig.Contexts[kubeconfig.CurrentContext]
	for name, candidate := range kubeconfig.Clusters {
		if context == nil && len(kubeconfig.Clusters) == 1 || context != nil && context.Cluster == name {
			cluster = candidate
		}
	}
	if context != nil && kubeconfig.AuthInfos[context.AuthInfo] != nil {
		user = kubeconfig.AuthInfos[context.AuthInfo]
	}
	return cluster, user
}

// ParseKubeconfig reads a kubeconfig. Its error quotes nothing from the data, which holds keys.
func ParseKubeconfig(data []byte) (*clientcmdapi.Config, error) {
	kubeconfig, err := clientcmd.Load(data)
	if err != nil {
		return nil, errors.New("it is not a kubeconfig in valid YAML")
	}
	if cluster, _ := Current(kubeconfig); cluster.Server == "" {
		return nil, errors.New("it names no server in its current context")
	}
	return kubeconfig, nil
}

// ReadKubeconfig reads a kubeconfig, and embeds the certificates and keys that its current context
// refers to. It reads through readFile alone, so that a plan sees its own files.
func ReadKubeconfig(readFile func(path string) ([]byte, error), path string) (*clientcmdapi.Config, error) {
	data, err := readFile(path)
	if err != nil {
		return nil, fmt.Errorf("read the kubeconfig: %w", err)
	}
	kubeconfig, err := ParseKubeconfig(data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	embed := func(reference *string, data *[]byte) (err error) {
		if *reference == "" {
			return nil
		}
		if !filepath.IsAbs(*reference) {
			*reference = filepath.Join(filepath.Dir(path), *reference)
		}
		*data, err = readFile(*reference)
		*reference = ""
		return err
	}
	cluster, user := Current(kubeconfig)
	err = embed(&cluster.CertificateAuthority, &cluster.CertificateAuthorityData)
	if err == nil {
		err = embed(&user.ClientCertificate, &user.ClientCertificateData)
	}
	if err == nil {
		err = embed(&user.ClientKey, &user.ClientKeyData)
	}
	if err != nil {
		return nil, fmt.Errorf("read a file that %s refers to: %w", path, err)
	}
	return kubeconfig, nil
}
