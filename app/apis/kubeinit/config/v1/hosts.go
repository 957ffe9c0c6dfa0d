package v1

import (
	"cmp"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
)

// KindHosts is the kind of Hosts.
const KindHosts = "Hosts"

// Hosts lists the machines of a cluster, for the `kubeinit cluster` commands.
type Hosts struct {
	metav1.TypeMeta `json:",inline"`

	// SSH holds the login options for all hosts. Options that are not set here come from ssh's own configuration.
	SSH SSH `json:"ssh,omitzero"`
	// InstallDirectory is the directory on each host in which the kubeinit binary is installed.
	InstallDirectory string `json:"installDirectory,omitempty"`
	// Hosts lists the machines. A new cluster is initialized on the first control plane in the list.
	Hosts []Host `json:"hosts"`
}

// Host is one machine.
type Host struct {
	// Address is the name or IP address that ssh connects to. It is required.
	Address string `json:"address"`
	// Role is control-plane or worker. It is required.
	Role string `json:"role"`
	// Name is the Node's name. It defaults to the host's current Node name if the host is already a node, and otherwise to its host name.
	Name string `json:"name,omitempty"`
	// NodeAddress is the IP address at which other nodes reach this host, or one IPv4 and one IPv6 address separated by a comma. For a new node it
	// defaults to `address` if the host has that address, and otherwise to the address of the interface with the default route.
	NodeAddress string `json:"nodeAddress,omitempty"`
	// Labels are set on the Node. A label that you remove from the file is removed from the Node.
	Labels map[string]string `json:"labels,omitempty"`
	// Taints are set on and removed from the Node in the same way as labels. If the field is absent, a new
	// control plane gets the default taint; [] means no taints.
	Taints []corev1.Taint `json:"taints,omitzero"`
	// KubeletExtraArgs add flags to this node's kubelet, and override flags of the same name in nodeRegistration.
	KubeletExtraArgs []v1beta4.Arg `json:"kubeletExtraArgs,omitempty"`
	// SSH holds the login options for this host. Each field that is set overrides the same field of the top-level `ssh`.
	SSH SSH `json:"ssh,omitzero"`
}

// SSH says how to log in to a host.
type SSH struct {
	// User is root, or a user who may run any command with sudo.
	User string `json:"user,omitempty"`
	// Port is the port of the host's SSH server.
	Port int32 `json:"port,omitempty"`
	// IdentityFile is the private key to log in with. A relative path starts from the directory of this file.
	IdentityFile string `json:"identityFile,omitempty"`
	// ProxyJump is a bastion host, in the format of `ssh -J`: [user@]host[:port]. Set it to `none` to reach one host without the bastion.
	ProxyJump string `json:"proxyJump,omitempty"`
}

// The roles of a Host.
const (
	RoleControlPlane = "control-plane"
	RoleWorker       = "worker"
)

// Or returns s, with each empty field taken from fallback.
func (s SSH) Or(fallback SSH) SSH {
	return SSH{cmp.Or(s.User, fallback.User), cmp.Or(s.Port, fallback.Port), cmp.Or(s.IdentityFile, fallback.IdentityFile), cmp.Or(s.ProxyJump, fallback.ProxyJump)}
}

// SetDefaults fills in what is not given.
func (h *Hosts) SetDefaults() {
	h.TypeMeta = metav1.TypeMeta{APIVersion: APIVersion, Kind: KindHosts}
	h.InstallDirectory = cmp.Or(h.InstallDirectory, "/usr/local/bin")
}
