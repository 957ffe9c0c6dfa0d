package v1beta4

import (
	"fmt"
	"io"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Secret is text that fmt prints as a mask. It marshals as itself, and string(s) reveals it.
type Secret string

// Format masks the text under every verb.
func (Secret) Format(f fmt.State, _ rune) { _, _ = io.WriteString(f, "<redacted>") }

// InitConfiguration is the shape of init's file. It is never stored in the cluster.
type InitConfiguration struct {
	metav1.TypeMeta `json:",inline"`

	// BootstrapTokens are created for nodes to join with. The default is one random token.
	BootstrapTokens []BootstrapToken `json:"bootstrapTokens,omitempty"`
	// DryRun shows what would change and changes nothing.
	DryRun bool `json:"dryRun,omitempty"`
	// NodeRegistration describes this node.
	NodeRegistration NodeRegistrationOptions `json:"nodeRegistration"`
	// LocalAPIEndpoint is where this node's API server listens.
	LocalAPIEndpoint APIEndpoint `json:"localAPIEndpoint"`
	// CertificateKey encrypts the CA material that --upload-certs stores: 64 hexadecimal digits.
	CertificateKey Secret `json:"certificateKey,omitempty"`
	// SkipPhases lists phases to leave out, such as addon/kube-proxy.
	SkipPhases []string `json:"skipPhases,omitempty"`
	// Patches are applied to the manifests and the kubelet's configuration.
	Patches *Patches `json:"patches,omitempty"`
	// Timeouts bound the waits.
	Timeouts *Timeouts `json:"timeouts,omitempty"`
}

// JoinConfiguration is the shape of join's file. It is never stored in the cluster.
type JoinConfiguration struct {
	metav1.TypeMeta `json:",inline"`

	// DryRun shows what would change and changes nothing.
	DryRun bool `json:"dryRun,omitempty"`
	// NodeRegistration describes this node.
	NodeRegistration NodeRegistrationOptions `json:"nodeRegistration"`
	// CACertPath is where the cluster's CA certificate is written.
	CACertPath string `json:"caCertPath,omitempty"`
	// Discovery says how to find the cluster and come to trust it.
	Discovery Discovery `json:"discovery"`
	// ControlPlane, if present, makes this node a control plane.
	ControlPlane *JoinControlPlane `json:"controlPlane,omitempty"`
	// SkipPhases lists phases to leave out.
	SkipPhases []string `json:"skipPhases,omitempty"`
	// Patches are applied to the manifests and the kubelet's configuration.
	Patches *Patches `json:"patches,omitempty"`
	// Timeouts bound the waits.
	Timeouts *Timeouts `json:"timeouts,omitempty"`
}

// ResetConfiguration is the shape of reset's file.
type ResetConfiguration struct {
	metav1.TypeMeta `json:",inline"`

	// CleanupTmpDir also empties /etc/kubernetes/tmp, which holds backups and replaced files, old keys among them.
	CleanupTmpDir bool `json:"cleanupTmpDir,omitempty"`
	// CertificatesDir is the directory of certificates to empty.
	CertificatesDir string `json:"certificatesDir,omitempty"`
	// CRISocket is the container runtime whose pods are removed. It defaults to the node's own.
	CRISocket string `json:"criSocket,omitempty"`
	// DryRun shows what would change and changes nothing.
	DryRun bool `json:"dryRun,omitempty"`
	// Force resets without asking.
	Force bool `json:"force,omitempty"`
	// IgnorePreflightErrors names checks whose errors become warnings, or is [all].
	IgnorePreflightErrors []string `json:"ignorePreflightErrors,omitempty"`
	// SkipPhases lists phases to leave out.
	SkipPhases []string `json:"skipPhases,omitempty"`
	// UnmountFlags are used on the kubelet's mounts: MNT_FORCE, MNT_DETACH, MNT_EXPIRE, UMOUNT_NOFOLLOW.
	UnmountFlags []string `json:"unmountFlags,omitempty"`
	// Timeouts bound the waits.
	Timeouts *Timeouts `json:"timeouts,omitempty"`
}

// BootstrapToken describes a token to create.
type BootstrapToken struct {
	// Token has the form abcdef.0123456789abcdef. If empty, a random one is made.
	Token Secret `json:"token,omitempty"`
	// Description says what the token is for.
	Description string `json:"description,omitempty"`
	// TTL is how long the token lasts; 0s means for ever. It excludes Expires.
	TTL *metav1.Duration `json:"ttl,omitempty"`
	// Expires is when the token ends.
	Expires *metav1.Time `json:"expires,omitempty"`
	// Usages are signing, authentication or both.
	Usages []string `json:"usages,omitempty"`
	// Groups are those that the token authenticates as, each starting with system:bootstrappers:.
	Groups []string `json:"groups,omitempty"`
}

// NodeRegistrationOptions describes one node.
type NodeRegistrationOptions struct {
	// Name is the Node's name. It defaults to the host name in lower case.
	Name string `json:"name,omitempty"`
	// CRISocket is the container runtime's socket. It is detected if there is only one.
	CRISocket string `json:"criSocket,omitempty"`
	// Taints are put on the Node. If absent, a control plane gets the default taint; [] means none.
	Taints []corev1.Taint `json:"taints"`
	// KubeletExtraArgs add flags to this node's kubelet.
	KubeletExtraArgs []Arg `json:"kubeletExtraArgs,omitempty"`
	// IgnorePreflightErrors names checks whose errors become warnings, or is [all].
	IgnorePreflightErrors []string `json:"ignorePreflightErrors,omitempty"`
	// ImagePullPolicy says when preflight pulls images: IfNotPresent, Always or Never.
	ImagePullPolicy corev1.PullPolicy `json:"imagePullPolicy,omitempty"`
	// ImagePullSerial pulls one image at a time.
	ImagePullSerial *bool `json:"imagePullSerial,omitempty"`
}

// APIEndpoint is where one API server listens.
type APIEndpoint struct {
	// AdvertiseAddress is an IP address. It defaults to that of the interface with the default route.
	AdvertiseAddress string `json:"advertiseAddress,omitempty"`
	// BindPort is the API server's port.
	BindPort int32 `json:"bindPort,omitempty"`
}

// JoinControlPlane describes the control plane that a joining node will run.
type JoinControlPlane struct {
	// LocalAPIEndpoint is where this node's API server listens.
	LocalAPIEndpoint APIEndpoint `json:"localAPIEndpoint"`
	// CertificateKey decrypts the uploaded CA material. Without it, the CA files must be copied by hand.
	CertificateKey Secret `json:"certificateKey,omitempty"`
}

// Discovery holds either BootstrapToken or File.
type Discovery struct {
	// BootstrapToken finds the cluster through cluster-info, signed by a token.
	BootstrapToken *BootstrapTokenDiscovery `json:"bootstrapToken,omitempty"`
	// File finds the cluster through a kubeconfig.
	File *FileDiscovery `json:"file,omitempty"`
	// TLSBootstrapToken is what the kubelet asks for its certificate with. It defaults to the
	// discovery token, or to the credentials in the discovery file.
	TLSBootstrapToken Secret `json:"tlsBootstrapToken,omitempty"`
}

// BootstrapTokenDiscovery finds the cluster through cluster-info.
type BootstrapTokenDiscovery struct {
	// Token checks the signature on cluster-info.
	Token Secret `json:"token"`
	// APIServerEndpoint is the host:port to ask.
	APIServerEndpoint string `json:"apiServerEndpoint,omitempty"`
	// CACertHashes are pins of the form sha256:<hex>. One must match the cluster's CA.
	CACertHashes []string `json:"caCertHashes,omitempty"`
	// UnsafeSkipCAVerification allows joining with no pin. Any holder of the token can then pose as the cluster.
	UnsafeSkipCAVerification bool `json:"unsafeSkipCAVerification,omitempty"`
}

// FileDiscovery finds the cluster through a kubeconfig.
type FileDiscovery struct {
	// KubeConfigPath is a file or an https URL.
	KubeConfigPath string `json:"kubeConfigPath"`
}

// Patches names a directory of patch files.
type Patches struct {
	// Directory holds files named target[suffix][+strategic|merge|json].yaml or .json.
	Directory string `json:"directory,omitempty"`
}

// Timeouts bound the waits of a run.
type Timeouts struct {
	// ControlPlaneComponentHealthCheck bounds the wait for each control plane component.
	ControlPlaneComponentHealthCheck *metav1.Duration `json:"controlPlaneComponentHealthCheck,omitempty"`
	// KubeletHealthCheck bounds the wait for the kubelet.
	KubeletHealthCheck *metav1.Duration `json:"kubeletHealthCheck,omitempty"`
	// KubernetesAPICall bounds the retries of one request to the API server.
	KubernetesAPICall *metav1.Duration `json:"kubernetesAPICall,omitempty"`
	// EtcdAPICall bounds the retries of one change to etcd's membership.
	EtcdAPICall *metav1.Duration `json:"etcdAPICall,omitempty"`
	// TLSBootstrap bounds the wait for a joining kubelet's certificate.
	TLSBootstrap *metav1.Duration `json:"tlsBootstrap,omitempty"`
	// Discovery bounds the wait for the cluster to be found.
	Discovery *metav1.Duration `json:"discovery,omitempty"`
	// UpgradeManifests bounds the replacement of a static pod, by upgrade or apply.
	UpgradeManifests *metav1.Duration `json:"upgradeManifests,omitempty"`
}
