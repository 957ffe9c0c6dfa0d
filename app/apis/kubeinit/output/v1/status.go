package v1

import "time"

// NodeStatus is the result of node status. What could not be read is left out, and has a warning in Events. It holds no secret.
type NodeStatus struct {
	Header
	KubeinitVersion string `json:"kubeinitVersion"`
	Host            Host   `json:"host"`
	// Runtime is nil if no container runtime answers.
	Runtime *Runtime `json:"runtime,omitempty"`
	// KubeletVersion is the version of the installed kubelet binary, or empty if none is installed.
	KubeletVersion string `json:"kubeletVersion,omitempty"`
	KubeletRunning bool   `json:"kubeletRunning"`
	Role           Role   `json:"role"`
	// Node is the name of this host's Node. It is empty if Role is RoleNone.
	Node string `json:"node,omitempty"`
	// Cluster is nil if the host has no kubeconfig for one.
	Cluster *Cluster `json:"cluster,omitempty"`
	// Components are the static pods, as their manifests describe them.
	Components []Component `json:"components"`
	// UnfinishedOperation names the command to run again, such as init, upgrade or backup restore.
	UnfinishedOperation string `json:"unfinishedOperation,omitempty"`
	// InterruptedChanges names the components whose change the next command will finish or roll back.
	InterruptedChanges []string `json:"interruptedChanges"`
	// PendingChanges are the parts of the stored configuration that this node has yet to apply. It is null if the cluster does not answer.
	PendingChanges []string `json:"pendingChanges"`
	// Certificates lists the CAs, the leaf certificates and the kubelet's certificates.
	Certificates []Certificate `json:"certificates"`
	// Timers holds both of kubeinit's timers, by the name of the unit.
	Timers map[string]Timer `json:"timers"`
}

// Role says what a host is in its cluster.
type Role string

// The roles.
const (
	RoleNone         Role = "none"
	RoleWorker       Role = "worker"
	RoleControlPlane Role = "control-plane"
)

// Host describes a machine.
type Host struct {
	Hostname string `json:"hostname"`
	OS       OS     `json:"os"`
	// Architecture is as Kubernetes names it, such as amd64.
	Architecture string `json:"architecture"`
	// Addresses omits loopback and link-local addresses. DefaultAddress is the address of the interface with the default route.
	Addresses      []string `json:"addresses"`
	DefaultAddress string   `json:"defaultAddress,omitempty"`
	// HardwareAddress is the MAC address of the interface that has DefaultAddress.
	HardwareAddress string `json:"hardwareAddress,omitempty"`
	// MachineID and ProductUUID are as a Node reports them. Two hosts that share one were cloned.
	MachineID   string `json:"machineID,omitempty"`
	ProductUUID string `json:"productUUID,omitempty"`
	Clock       Clock  `json:"clock"`
}

// OS describes an operating system. ID, VersionID and Name are from os-release(5).
type OS struct {
	ID        string `json:"id"`
	VersionID string `json:"versionID"`
	Name      string `json:"name"`
	Kernel    string `json:"kernel"`
}

// Clock is a host's time.
type Clock struct {
	Time time.Time `json:"time"`
	// Synchronized means that a service such as NTP keeps the kernel's clock right.
	Synchronized bool `json:"synchronized"`
}

// Runtime describes a container runtime.
type Runtime struct {
	Name    string `json:"name"`
	Version string `json:"version"`
	Socket  string `json:"socket"`
	// NetworkReady is false until a pod network is installed.
	NetworkReady bool `json:"networkReady"`
}

// Cluster describes the cluster that a node belongs to.
type Cluster struct {
	// Endpoint is the host:port in the node's kubeconfig.
	Endpoint string `json:"endpoint"`
	// CACertHashes are the pins of its CA.
	CACertHashes []string `json:"caCertHashes"`
	Reachable    bool     `json:"reachable"`
	// KubernetesVersion is the version in the stored configuration.
	KubernetesVersion string `json:"kubernetesVersion,omitempty"`
}

// Component is a static pod.
type Component struct {
	Name string `json:"name"`
	// Version is the tag of Image.
	Version string `json:"version"`
	Image   string `json:"image"`
	Running bool   `json:"running"`
}
