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

	// SSH says how to log in to every host. What it leaves out comes from ssh's own configuration.
	SSH SSH `json:"ssh,omitzero"`
	// InstallDirectory is where kubeinit is put on each host.
	InstallDirectory string `json:"installDirectory,omitempty"`
	// Hosts are the machines. The first control plane among them begins a new cluster.
	Hosts []Host `json:"hosts"`
}

// Host is one machine.
type Host struct {
	// Address is the name or IP address that ssh connects to. It is required.
	Address string `json:"address"`
	// Role is control-plane or worker. It is required.
	Role string `json:"role"`
	// Name is the Node's name. It defaults to the one that the host has as a node, or else to its host name.
	Name string `json:"name,omitempty"`
	// NodeAddress is the IP address at which other nodes reach it, or one of each family with a comma between. For a new node it defaults to address, if the host has that, and otherwise to that of the default route.
	NodeAddress string `json:"nodeAddress,omitempty"`
	// Labels are kept on the Node. One that is taken out of the file is taken off the Node.
	Labels map[string]string `json:"labels,omitempty"`
	// Taints are kept on the Node in the same way. If absent, a new control plane gets the default taint; [] means none.
	Taints []corev1.Taint `json:"taints,omitzero"`
	// KubeletExtraArgs add flags to this node's kubelet, and win over those of nodeRegistration.
	KubeletExtraArgs []v1beta4.Arg `json:"kubeletExtraArgs,omitempty"`
	// SSH wins, field by field, over the document's.
	SSH SSH `json:"ssh,omitzero"`
}

// SSH says how to log in to a host.
type SSH struct {
	// User is root, or a user who may run any command with sudo.
	User string `json:"user,omitempty"`
	// Port is that of the host's SSH server.
	Port int32 `json:"port,omitempty"`
	// IdentityFile is the private key to log in with. A relative path starts from the directory of this file.
	IdentityFile string `json:"identityFile,omitempty"`
	// ProxyJump is a bastion, as ssh's -J takes it: [user@]host[:port]. The word none turns it off for one host.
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
