// Package v1beta4 holds the types of kubeadm.k8s.io/v1beta4 configuration files, and those of their defaults that do
// not depend on a host. Older files are converted to these types on loading.
package v1beta4

import (
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// APIVersion is the apiVersion of this package's kinds.
const APIVersion = "kubeadm.k8s.io/v1beta4"

// The kinds of document in a configuration file.
const (
	KindCluster   = "ClusterConfiguration"
	KindInit      = "InitConfiguration"
	KindJoin      = "JoinConfiguration"
	KindReset     = "ResetConfiguration"
	KindUpgrade   = "UpgradeConfiguration"
	KindKubelet   = "KubeletConfiguration"
	KindKubeProxy = "KubeProxyConfiguration"
)

// ClusterConfiguration is the configuration that all nodes share. It is stored in the kubeadm-config ConfigMap.
type ClusterConfiguration struct {
	metav1.TypeMeta `json:",inline"`

	// Etcd says whether etcd runs on the control planes or elsewhere.
	Etcd Etcd `json:"etcd"`
	// Networking holds the cluster's address ranges and DNS domain.
	Networking Networking `json:"networking"`
	// KubernetesVersion is a version, or a label such as stable-1.34. It defaults to the version of the
	// host's control plane, or else to the version of its kubelet.
	KubernetesVersion string `json:"kubernetesVersion,omitempty"`
	// ControlPlaneEndpoint is a stable host or host:port for the API servers, such as a load
	// balancer. Additional control planes need it, or --local-load-balancer.
	ControlPlaneEndpoint string `json:"controlPlaneEndpoint,omitempty"`
	// APIServer customises kube-apiserver.
	APIServer APIServer `json:"apiServer"`
	// ControllerManager customises kube-controller-manager.
	ControllerManager Component `json:"controllerManager"`
	// Scheduler customises kube-scheduler.
	Scheduler Component `json:"scheduler"`
	// DNS customises CoreDNS.
	DNS DNS `json:"dns"`
	// Proxy customises kube-proxy.
	Proxy Proxy `json:"proxy"`
	// CertificatesDir is the directory of the certificates and keys.
	CertificatesDir string `json:"certificatesDir,omitempty"`
	// ImageRepository is the registry, with an optional path, from which the cluster's own images are pulled.
	ImageRepository string `json:"imageRepository,omitempty"`
	// FeatureGates sets kubeadm's own feature gates, not those of the Kubernetes components.
	FeatureGates map[string]bool `json:"featureGates,omitempty"`
	// ClusterName is the cluster's name in kubeconfigs. It is also passed to the controller manager.
	ClusterName string `json:"clusterName,omitempty"`
	// EncryptionAlgorithm is the algorithm for new private keys: RSA-2048, RSA-3072, RSA-4096, ECDSA-P256 or ECDSA-P384.
	EncryptionAlgorithm string `json:"encryptionAlgorithm,omitempty"`
	// CertificateValidityPeriod is how long a new leaf certificate lasts.
	CertificateValidityPeriod *metav1.Duration `json:"certificateValidityPeriod,omitempty"`
	// CACertificateValidityPeriod is how long a new CA lasts.
	CACertificateValidityPeriod *metav1.Duration `json:"caCertificateValidityPeriod,omitempty"`
}

// Networking holds the cluster's address ranges. A range is one CIDR, or one IPv4 and one IPv6 CIDR separated by a comma.
type Networking struct {
	// ServiceSubnet is the range of Service addresses.
	ServiceSubnet string `json:"serviceSubnet,omitempty"`
	// PodSubnet is the range of pod addresses. If set, each node is given a part of it.
	PodSubnet string `json:"podSubnet,omitempty"`
	// DNSDomain is the domain of Service names.
	DNSDomain string `json:"dnsDomain,omitempty"`
}

// Component customises a control plane component's static pod.
type Component struct {
	// ExtraArgs add flags, and replace default flags of the same name.
	ExtraArgs []Arg `json:"extraArgs,omitempty"`
	// ExtraVolumes add mounts from the host, and replace default mounts of the same name.
	ExtraVolumes []HostPathMount `json:"extraVolumes,omitempty"`
	// ExtraEnvs add environment variables.
	ExtraEnvs []corev1.EnvVar `json:"extraEnvs,omitempty"`
}

// APIServer customises kube-apiserver.
type APIServer struct {
	Component `json:",inline"`
	// CertSANs are additional names and addresses for the serving certificate.
	CertSANs []string `json:"certSANs,omitempty"`
}

// Arg is a command-line flag. A name may repeat, and repeats keep their order.
type Arg struct {
	// Name is the flag's name, without leading dashes.
	Name string `json:"name"`
	// Value is the flag's value, which is passed unchanged.
	Value string `json:"value"`
}

// HostPathMount mounts a path of the host into a static pod.
type HostPathMount struct {
	// Name names the volume.
	Name string `json:"name"`
	// HostPath is the path on the host.
	HostPath string `json:"hostPath"`
	// MountPath is the path in the pod.
	MountPath string `json:"mountPath"`
	// ReadOnly mounts the path read-only.
	ReadOnly bool `json:"readOnly,omitempty"`
	// PathType is a hostPath type such as File or DirectoryOrCreate.
	PathType corev1.HostPathType `json:"pathType,omitempty"`
}

// ImageMeta overrides where one image comes from.
type ImageMeta struct {
	// ImageRepository replaces the cluster's imageRepository for this image.
	ImageRepository string `json:"imageRepository,omitempty"`
	// ImageTag replaces the default tag.
	ImageTag string `json:"imageTag,omitempty"`
}

// DNS customises CoreDNS.
type DNS struct {
	ImageMeta `json:",inline"`
	// Disabled skips the installation of CoreDNS.
	Disabled bool `json:"disabled,omitempty"`
}

// Proxy customises kube-proxy.
type Proxy struct {
	// Disabled skips the installation of kube-proxy.
	Disabled bool `json:"disabled,omitempty"`
}

// Etcd configures the cluster's etcd. Set either `local` or `external`.
type Etcd struct {
	// Local runs an etcd member on each control plane.
	Local *LocalEtcd `json:"local,omitempty"`
	// External uses an etcd cluster that runs elsewhere.
	External *ExternalEtcd `json:"external,omitempty"`
}

// LocalEtcd customises etcd's static pod.
type LocalEtcd struct {
	ImageMeta `json:",inline"`
	// DataDir is the directory of etcd's data.
	DataDir string `json:"dataDir"`
	// ExtraArgs add flags, and replace default flags of the same name.
	ExtraArgs []Arg `json:"extraArgs,omitempty"`
	// ExtraEnvs add environment variables.
	ExtraEnvs []corev1.EnvVar `json:"extraEnvs,omitempty"`
	// ServerCertSANs are additional names and addresses for the serving certificate.
	ServerCertSANs []string `json:"serverCertSANs,omitempty"`
	// PeerCertSANs are additional names and addresses for the peer certificate.
	PeerCertSANs []string `json:"peerCertSANs,omitempty"`
}

// ExternalEtcd says how the API server reaches an etcd cluster that runs elsewhere.
type ExternalEtcd struct {
	// Endpoints are the members' client URLs.
	Endpoints []string `json:"endpoints"`
	// HTTPEndpoints are the URLs at which etcd serves HTTP separately from gRPC. They are only stored
	// for kubeadm's use: kubeinit checks etcd over gRPC.
	HTTPEndpoints []string `json:"httpEndpoints,omitempty"`
	// CAFile is the CA that signed etcd's serving certificates.
	CAFile string `json:"caFile"`
	// CertFile is the API server's client certificate.
	CertFile string `json:"certFile"`
	// KeyFile is the private key for `certFile`.
	KeyFile string `json:"keyFile"`
}
