// Package v1beta3 holds the types of kubeadm.k8s.io/v1beta3 that differ from v1beta4, and converts them to v1beta4.
package v1beta3

import (
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
)

// APIVersion is the apiVersion of this package's kinds.
const APIVersion = "kubeadm.k8s.io/v1beta3"

// InitConfiguration lacks dryRun and timeouts.
type InitConfiguration struct {
	metav1.TypeMeta  `json:",inline"`
	BootstrapTokens  []v1beta4.BootstrapToken `json:"bootstrapTokens"`
	NodeRegistration nodeRegistration         `json:"nodeRegistration"`
	LocalAPIEndpoint v1beta4.APIEndpoint      `json:"localAPIEndpoint"`
	CertificateKey   v1beta4.Secret           `json:"certificateKey"`
	SkipPhases       []string                 `json:"skipPhases"`
	Patches          *v1beta4.Patches         `json:"patches"`
}

// JoinConfiguration keeps its one timeout under discovery.
type JoinConfiguration struct {
	metav1.TypeMeta  `json:",inline"`
	NodeRegistration nodeRegistration `json:"nodeRegistration"`
	CACertPath       string           `json:"caCertPath"`
	Discovery        struct {
		v1beta4.Discovery `json:",inline"`
		Timeout           *metav1.Duration `json:"timeout"`
	} `json:"discovery"`
	ControlPlane *v1beta4.JoinControlPlane `json:"controlPlane"`
	SkipPhases   []string                  `json:"skipPhases"`
	Patches      *v1beta4.Patches          `json:"patches"`
}

// ClusterConfiguration has maps for flags, and keeps init's timeout under apiServer.
type ClusterConfiguration struct {
	metav1.TypeMeta `json:",inline"`
	Etcd            struct {
		Local    *localEtcd            `json:"local"`
		External *v1beta4.ExternalEtcd `json:"external"`
	} `json:"etcd"`
	Networking           v1beta4.Networking `json:"networking"`
	KubernetesVersion    string             `json:"kubernetesVersion"`
	ControlPlaneEndpoint string             `json:"controlPlaneEndpoint"`
	APIServer            struct {
		Component              `json:",inline"`
		CertSANs               []string         `json:"certSANs"`
		TimeoutForControlPlane *metav1.Duration `json:"timeoutForControlPlane"`
	} `json:"apiServer"`
	ControllerManager Component         `json:"controllerManager"`
	Scheduler         Component         `json:"scheduler"`
	DNS               v1beta4.ImageMeta `json:"dns"`
	CertificatesDir   string            `json:"certificatesDir"`
	ImageRepository   string            `json:"imageRepository"`
	FeatureGates      map[string]bool   `json:"featureGates"`
	ClusterName       string            `json:"clusterName"`
}

// Component lacks extraEnvs.
type Component struct {
	ExtraArgs    args                    `json:"extraArgs"`
	ExtraVolumes []v1beta4.HostPathMount `json:"extraVolumes"`
}

type args map[string]string

type nodeRegistration struct {
	Name                  string            `json:"name"`
	CRISocket             string            `json:"criSocket"`
	Taints                []corev1.Taint    `json:"taints"`
	KubeletExtraArgs      args              `json:"kubeletExtraArgs"`
	IgnorePreflightErrors []string          `json:"ignorePreflightErrors"`
	ImagePullPolicy       corev1.PullPolicy `json:"imagePullPolicy"`
}

type localEtcd struct {
	v1beta4.ImageMeta `json:",inline"`
	DataDir           string   `json:"dataDir"`
	ExtraArgs         args     `json:"extraArgs"`
	ServerCertSANs    []string `json:"serverCertSANs"`
	PeerCertSANs      []string `json:"peerCertSANs"`
}
