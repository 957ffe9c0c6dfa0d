package v1

// ClusterResult is the result of cluster diff, apply, restore, rotate-ca, renew and reset.
// The Phase of each change is ACTION/NODE, such as join/worker-1. After diff, Changed is false.
type ClusterResult struct {
	Operation
	LostEdits []LostEdit      `json:"lostEdits"`
	Hosts     []ClusterMember `json:"hosts"`
}

// ClusterStatus is the result of cluster status.
type ClusterStatus struct {
	Header
	// Endpoint and KubernetesVersion are empty if no control plane can report them.
	Endpoint          string          `json:"endpoint,omitempty"`
	KubernetesVersion string          `json:"kubernetesVersion,omitempty"`
	Hosts             []ClusterMember `json:"hosts"`
}

// ClusterDoctorReport is the result of cluster doctor.
type ClusterDoctorReport struct {
	Header
	Healthy bool `json:"healthy"`
	// Checks compare the hosts with each other, and Nodes holds the report of each node that has made one.
	Checks []Check         `json:"checks"`
	Nodes  []DoctorReport  `json:"nodes"`
	Hosts  []ClusterMember `json:"hosts"`
}

// ClusterMember is a host in the configuration file, or a Node that the file does not list.
type ClusterMember struct {
	// Node is the name of its Node, or its address if the name is not known.
	Node    string    `json:"node"`
	Address string    `json:"address"`
	Role    Role      `json:"role"`
	State   HostState `json:"state"`
	// Detail is for people, and its wording may change.
	Detail string `json:"detail,omitempty"`
	// These are the running versions. Only cluster status sets them.
	APIServerVersion string `json:"apiServerVersion,omitempty"`
	KubeletVersion   string `json:"kubeletVersion,omitempty"`
}

// HostState is the state of a host after a cluster command. Later releases may add states.
type HostState string

const (
	// HostUnreachable means that ssh or sudo has failed.
	HostUnreachable HostState = "Unreachable"
	// HostUnlisted is a Node that the configuration file does not list.
	HostUnlisted HostState = "Unlisted"

	// HostUnchanged means that the command had nothing to do on the host.
	HostUnchanged HostState = "Unchanged"
	// HostChanged means that the command has done all of its work on the host.
	HostChanged HostState = "Changed"
	// HostPending means that the command has work left on the host.
	HostPending HostState = "Pending"
	// HostFailed means that the command failed on this host.
	HostFailed HostState = "Failed"
	// HostRemoved has been taken out of the cluster.
	HostRemoved HostState = "Removed"

	// HostReady is the state of a Ready Node, in status and doctor.
	HostReady HostState = "Ready"
	// HostNotReady is the state of a Node that is not Ready.
	HostNotReady HostState = "NotReady"
	// HostNotJoined is the state of a host that is not a node.
	HostNotJoined HostState = "NotJoined"
	// HostUnknown is the state of a node whose cluster does not answer.
	HostUnknown HostState = "Unknown"
)
