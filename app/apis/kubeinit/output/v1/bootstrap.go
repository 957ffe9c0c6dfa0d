package v1

// Node is what init and join report of the node that they have set up.
type Node struct {
	Name              string `json:"node"`
	ControlPlane      bool   `json:"controlPlane"`
	KubernetesVersion string `json:"kubernetesVersion"`
	// Endpoint is the host:port at which nodes join.
	Endpoint string `json:"endpoint,omitempty"`
	// CACertHashes are the pins of the cluster's CA, as --discovery-token-ca-cert-hash takes them.
	CACertHashes []string `json:"caCertHashes,omitempty"`
}

// InitResult is the result of init and of its phases. Its token, key and commands are secrets.
type InitResult struct {
	Operation
	Node
	Token                   string `json:"token,omitempty"`
	CertificateKey          string `json:"certificateKey,omitempty"`
	JoinCommand             string `json:"joinCommand,omitempty"`
	ControlPlaneJoinCommand string `json:"controlPlaneJoinCommand,omitempty"`
}

// JoinResult is the result of join and of its phases.
type JoinResult struct {
	Operation
	Node
}

// ResetResult is the result of reset and of its phases.
type ResetResult struct {
	Operation
	// Leftovers describes what is still on the host, once it has been cleaned up.
	Leftovers []string `json:"leftovers,omitempty"`
}

// NodeRemoveResult is the result of node remove.
type NodeRemoveResult struct {
	Operation
	Node string `json:"node"`
}

// TokenDeleteResult is the result of token delete.
type TokenDeleteResult struct {
	Operation
	// IDs are the public parts of the tokens that were deleted.
	IDs []string `json:"ids"`
}

// AddonResult is the result of addon apply.
type AddonResult struct{ Operation }

// ImagePullResult is the result of config images pull.
type ImagePullResult struct {
	Operation
	Images []string `json:"images"`
}
