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

// InitConfiguration configures `kubeinit init`. It is never stored in the cluster.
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
	// CertificateKey is the key, as 64 hexadecimal digits, that encrypts the CA certificates and keys that --upload-certs stores.
	CertificateKey Secret `json:"certificateKey,omitempty"`
	// SkipPhases lists phases to leave out, such as addon/kube-proxy.
	SkipPhases []string `json:"skipPhases,omitempty"`
	// Patches are applied to the manifests and the kubelet's configuration.
	Patches *Patches `json:"patches,omitempty"`
	// Timeouts limit how long each step may wait.
	Timeouts *Timeouts `json:"timeouts,omitempty"`
}

// JoinConfiguration configures `kubeinit join`. It is never stored in the cluster.
type JoinConfiguration struct {
	metav1.TypeMeta `json:",inline"`

	// DryRun shows what would change and changes nothing.
	DryRun bool `json:"dryRun,omitempty"`
	// NodeRegistration describes this node.
	NodeRegistration NodeRegistrationOptions `json:"nodeRegistration"`
	// CACertPath is where the cluster's CA certificate is written.
	CACertPath string `json:"caCertPath,omitempty"`
	// Discovery says how the node finds the cluster and verifies its identity.
	Discovery Discovery `json:"discovery"`
	// ControlPlane, if present, makes this node a control plane.
	ControlPlane *JoinControlPlane `json:"controlPlane,omitempty"`
	// SkipPhases lists phases to leave out.
	SkipPhases []string `json:"skipPhases,omitempty"`
	// Patches are applied to the manifests and the kubelet's configuration.
	Patches *Patches `json:"patches,omitempty"`
	// Timeouts limit how long each step may wait.
	Timeouts *Timeouts `json:"timeouts,omitempty"`
}

// ResetConfiguration configures `kubeinit reset`.
type ResetConfiguration struct {
	metav1.TypeMeta `json:",inline"`

	// CleanupTmpDir also empties /etc/kubernetes/tmp, which holds backups and replaced files, old keys among them.
	CleanupTmpDir bool `json:"cleanupTmpDir,omitempty"`
	// CertificatesDir is the directory of certificates to empty.
	CertificatesDir string `json:"certificatesDir,omitempty"`
	// CRISocket is the socket of the container runtime whose pods are removed. It defaults to the socket that the node uses.
	CRISocket string `json:"criSocket,omitempty"`
	// DryRun shows what would change and changes nothing.
	DryRun bool `json:"dryRun,omitempty"`
	// Force resets without asking for confirmation.
	Force bool `json:"force,omitempty"`
	// IgnorePreflightErrors lists the preflight checks whose errors become warnings. [all] selects every check.
	IgnorePreflightErrors []string `json:"ignorePreflightErrors,omitempty"`
	// SkipPhases lists phases to leave out.
	SkipPhases []string `json:"skipPhases,omitempty"`
	// UnmountFlags are the flags for unmounting the kubelet's mounts: MNT_FORCE, MNT_DETACH, MNT_EXPIRE, UMOUNT_NOFOLLOW.
	UnmountFlags []string `json:"unmountFlags,omitempty"`
	// Timeouts limit how long each step may wait.
	Timeouts *Timeouts `json:"timeouts,omitempty"`
}

// BootstrapToken describes a token to create.
type BootstrapToken struct {
	// Token has the form abcdef.0123456789abcdef. If it is empty, a random token is generated.
	Token Secret `json:"token,omitempty"`
	// Description says what the token is for.
	Description string `json:"description,omitempty"`
	// TTL is how long the token is valid; 0s means that it never expires. It cannot be combined with `expires`.
	TTL *metav1.Duration `json:"ttl,omitempty"`
	// Expires is the time at which the token expires.
	Expires *metav1.Time `json:"expires,omitempty"`
	// Usages are signing, authentication or both.
	Usages []string `json:"usages,omitempty"`
	// Groups are the groups that the token authenticates as. Each must start with `system:bootstrappers:`.
	Groups []string `json:"groups,omitempty"`
}

// NodeRegistrationOptions describes one node.
type NodeRegistrationOptions struct {
	// Name is the Node's name. It defaults to the host name in lower case.
	Name string `json:"name,omitempty"`
	// CRISocket is the container runtime's socket. It is detected if the host has only one runtime.
	CRISocket string `json:"criSocket,omitempty"`
	// Taints are put on the Node. If absent, a control plane gets the default taint; [] means none.
	Taints []corev1.Taint `json:"taints"`
	// KubeletExtraArgs add flags to this node's kubelet.
	KubeletExtraArgs []Arg `json:"kubeletExtraArgs,omitempty"`
	// IgnorePreflightErrors lists the preflight checks whose errors become warnings. [all] selects every check.
	IgnorePreflightErrors []string `json:"ignorePreflightErrors,omitempty"`
	// ImagePullPolicy says when preflight pulls images: IfNotPresent, Always or Never.
	ImagePullPolicy corev1.PullPolicy `json:"imagePullPolicy,omitempty"`
	// ImagePullSerial pulls one image at a time.
	ImagePullSerial *bool `json:"imagePullSerial,omitempty"`
}

// APIEndpoint is where one API server listens.
type APIEndpoint struct {
	// AdvertiseAddress is the IP address that the API server advertises. It defaults to the address of the interface with the default route.
	AdvertiseAddress string `json:"advertiseAddress,omitempty"`
	// BindPort is the API server's port.
	BindPort int32 `json:"bindPort,omitempty"`
}

// JoinControlPlane describes the control plane that a joining node will run.
type JoinControlPlane struct {
	// LocalAPIEndpoint is where this node's API server listens.
	LocalAPIEndpoint APIEndpoint `json:"localAPIEndpoint"`
	// CertificateKey decrypts the uploaded CA certificates and keys. Without it, the CA files must be copied by hand.
	CertificateKey Secret `json:"certificateKey,omitempty"`
}

// Discovery says how a joining node finds the cluster. Set either `bootstrapToken` or `file`.
type Discovery struct {
	// BootstrapToken finds the cluster through the cluster-info ConfigMap, which is signed with a token.
	BootstrapToken *BootstrapTokenDiscovery `json:"bootstrapToken,omitempty"`
	// File finds the cluster through a kubeconfig.
	File *FileDiscovery `json:"file,omitempty"`
	// TLSBootstrapToken is the token with which the kubelet requests its certificate. It defaults to the
	// discovery token, or to the credentials in the discovery file.
	TLSBootstrapToken Secret `json:"tlsBootstrapToken,omitempty"`
}

// BootstrapTokenDiscovery finds the cluster through cluster-info.
type BootstrapTokenDiscovery struct {
	// Token is the bootstrap token that verifies the signature on cluster-info.
	Token Secret `json:"token"`
	// APIServerEndpoint is the host:port of the API server from which cluster-info is fetched.
	APIServerEndpoint string `json:"apiServerEndpoint,omitempty"`
	// CACertHashes are hashes of a CA's public key, in the form `sha256:<hex>`. One of them must match the cluster's CA.
	CACertHashes []string `json:"caCertHashes,omitempty"`
	// UnsafeSkipCAVerification allows joining without `caCertHashes`. Anyone who has the token can then impersonate the cluster.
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

// Timeouts limit how long each step of a command may wait.
type Timeouts struct {
	// ControlPlaneComponentHealthCheck is how long to wait for each control plane component to become healthy.
	ControlPlaneComponentHealthCheck *metav1.Duration `json:"controlPlaneComponentHealthCheck,omitempty"`
	// KubeletHealthCheck is how long to wait for the kubelet to become healthy.
	KubeletHealthCheck *metav1.Duration `json:"kubeletHealthCheck,omitempty"`
	// KubernetesAPICall is how long one request to the API server is retried.
	KubernetesAPICall *metav1.Duration `json:"kubernetesAPICall,omitempty"`
	// EtcdAPICall is how long one change to etcd's membership is retried.
	EtcdAPICall *metav1.Duration `json:"etcdAPICall,omitempty"`
	// TLSBootstrap is how long to wait for a joining kubelet to get its certificate.
	TLSBootstrap *metav1.Duration `json:"tlsBootstrap,omitempty"`
	// Discovery is how long a joining node tries to find the cluster.
	Discovery *metav1.Duration `json:"discovery,omitempty"`
	// UpgradeManifests is how long `upgrade` or `apply` waits for a static pod to be replaced.
	UpgradeManifests *metav1.Duration `json:"upgradeManifests,omitempty"`
}
