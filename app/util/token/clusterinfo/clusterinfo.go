// Package clusterinfo builds, signs and verifies kube-public/cluster-info, the ConfigMap from
// which a joining node learns the cluster's address and CA.
package clusterinfo

import (
	"crypto/subtle"
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	bootstrapapi "k8s.io/cluster-bootstrap/token/api"
	"k8s.io/cluster-bootstrap/token/jws"

	"github.com/kubeinit/kubeinit/app/util/token"
)

// The errors of Verify.
var (
	// ErrNotSigned means that the token is unknown, expired, or not yet seen by the signer.
	ErrNotSigned = errors.New("cluster-info has no signature for the token")
	// ErrBadSignature means that the token's secret is wrong or that the ConfigMap is forged.
	ErrBadSignature = errors.New("the signature on cluster-info does not match the token")
)

// Info is what cluster-info says.
type Info struct {
	// Server is the URL of the API server.
	Server string
	// CA is a PEM bundle of the certificates to trust.
	CA []byte
}

// Meta names the ConfigMap.
func Meta() metav1.ObjectMeta {
	return metav1.ObjectMeta{Name: bootstrapapi.ConfigMapClusterInfo, Namespace: metav1.NamespacePublic}
}

// ToConfigMap returns the unsigned ConfigMap.
func (i Info) ToConfigMap() (*corev1.ConfigMap, error) {
	kubeconfig, err := clientcmd.Write(clientcmdapi.Config{
		Clusters: map[string]*clientcmdapi.Cluster{"": {Server: i.Server, CertificateAuthorityData: i.CA}},
	})
	if err != nil {
		return nil, fmt.Errorf("encode cluster-info: %w", err)
	}
	return &corev1.ConfigMap{
		ObjectMeta: Meta(),
		Data:       map[string]string{bootstrapapi.KubeConfigKey: string(kubeconfig)},
	}, nil
}

// FromConfigMap reads the ConfigMap without checking any signature.
func FromConfigMap(configMap *corev1.ConfigMap) (Info, error) {
	kubeconfig, err := clientcmd.Load([]byte(configMap.Data[bootstrapapi.KubeConfigKey]))
	if err != nil {
		return Info{}, fmt.Errorf("cluster-info holds no kubeconfig: %w", err)
	}
	if len(kubeconfig.Clusters) != 1 {
		return Info{}, fmt.Errorf("cluster-info describes %d clusters, not one", len(kubeconfig.Clusters))
	}
	var info Info
	for _, cluster := range kubeconfig.Clusters {
		info = Info{Server: cluster.Server, CA: cluster.CertificateAuthorityData}
	}
	return info, nil
}

// Sign adds the token's signature to the ConfigMap, exactly as the cluster's own signer would.
func Sign(configMap *corev1.ConfigMap, t token.Token) error {
	signature, err := signature(configMap, t)
	if err != nil {
		return err
	}
	configMap.Data[bootstrapapi.JWSSignatureKeyPrefix+t.ID()] = signature
	return nil
}

// Verify checks the token's signature on the ConfigMap.
func Verify(configMap *corev1.ConfigMap, t token.Token) error {
	want, err := signature(configMap, t)
	if err != nil {
		return err
	}
	got, signed := configMap.Data[bootstrapapi.JWSSignatureKeyPrefix+t.ID()]
	if !signed {
		return ErrNotSigned
	}
	if subtle.ConstantTimeCompare([]byte(got), []byte(want)) != 1 {
		return ErrBadSignature
	}
	return nil
}

func signature(configMap *corev1.ConfigMap, t token.Token) (string, error) {
	kubeconfig := configMap.Data[bootstrapapi.KubeConfigKey]
	if kubeconfig == "" {
		return "", errors.New("cluster-info holds no kubeconfig")
	}
	return jws.ComputeDetachedSignature(kubeconfig, t.ID(), t.Secret())
}
