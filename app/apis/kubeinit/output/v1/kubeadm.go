package v1

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/version"
)

// KubeadmAPIVersion is the apiVersion of the documents in this file, which keep kubeadm's format.
const KubeadmAPIVersion = "output.kubeadm.k8s.io/v1alpha3"

// BootstrapToken is a token with its secret. token list prints one for each token.
type BootstrapToken struct {
	metav1.TypeMeta `json:",inline"`
	Token           string       `json:"token"`
	Description     string       `json:"description,omitempty"`
	Expires         *metav1.Time `json:"expires,omitempty"`
	Usages          []string     `json:"usages,omitempty"`
	Groups          []string     `json:"groups,omitempty"`
	// Node is the only node name with which a bound token can join.
	Node string `json:"node,omitempty"`
}

// CreatedToken is the result of token create. Its kind is BootstrapToken. After a dry run it holds no token, key or command.
type CreatedToken struct {
	Operation
	Token          string       `json:"token"`
	Description    string       `json:"description,omitempty"`
	Expires        *metav1.Time `json:"expires,omitempty"`
	Usages         []string     `json:"usages,omitempty"`
	Groups         []string     `json:"groups,omitempty"`
	Node           string       `json:"node,omitempty"`
	JoinCommand    string       `json:"joinCommand,omitempty"`
	CertificateKey string       `json:"certificateKey,omitempty"`
}

// CertificateExpirationInfo is the result of certs check-expiration.
type CertificateExpirationInfo struct {
	metav1.TypeMeta `json:",inline"`
	Certificates    []Certificate `json:"certificates"`
	Authorities     []Certificate `json:"certificateAuthorities"`
	// Kubelet lists the kubelet's certificates separately, because scripts renew whatever is due in Certificates.
	Kubelet []Certificate `json:"kubeletCertificates,omitempty"`
}

// Certificate says when a certificate expires.
type Certificate struct {
	Name           string      `json:"name"`
	ExpirationDate metav1.Time `json:"expirationDate"`
	// ResidualTime is in seconds, and negative once the certificate has expired.
	ResidualTime      int64  `json:"residualTime"`
	ExternallyManaged bool   `json:"externallyManaged"`
	CAName            string `json:"caName,omitempty"`
	Missing           bool   `json:"missing"`
	// Rotates marks a certificate that the kubelet renews by itself.
	Rotates bool `json:"rotates,omitempty"`
}

// UpgradePlan is the result of upgrade plan.
type UpgradePlan struct {
	metav1.TypeMeta   `json:",inline"`
	AvailableUpgrades []AvailableUpgrade `json:"availableUpgrades"`
	ConfigVersions    []ConfigVersion    `json:"configVersions"`
}

// AvailableUpgrade is one version that the cluster can be upgraded to.
type AvailableUpgrade struct {
	Description string             `json:"description"`
	Components  []ComponentUpgrade `json:"components"`
}

// ComponentUpgrade is the version of a component before and after an upgrade.
type ComponentUpgrade struct {
	Name           string `json:"name"`
	CurrentVersion string `json:"currentVersion"`
	NewVersion     string `json:"newVersion"`
	NodeName       string `json:"nodeName,omitempty"`
}

// ConfigVersion is the API version of a component's configuration.
type ConfigVersion struct {
	Group                 string `json:"group"`
	CurrentVersion        string `json:"currentVersion"`
	PreferredVersion      string `json:"preferredVersion"`
	ManualUpgradeRequired bool   `json:"manualUpgradeRequired"`
}

// Images is the result of config images list.
type Images struct {
	metav1.TypeMeta `json:",inline"`
	Images          []string `json:"images"`
}

// Version is the result of version.
type Version struct {
	ClientVersion version.Info `json:"clientVersion"`
	// KubeinitVersion is set only when the binary is invoked as kubeadm.
	KubeinitVersion string `json:"kubeinitVersion,omitempty"`
}
