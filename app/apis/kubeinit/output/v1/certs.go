package v1

// RenewResult is the result of certs renew.
type RenewResult struct {
	Operation
	// Certificates omits the certificates that were not due for renewal.
	Certificates []Renewal `json:"certificates"`
	// RestartNeeded means that running components still use the certificates that were replaced.
	RestartNeeded bool `json:"restartNeeded"`
}

// Renewal says what became of one certificate.
type Renewal struct {
	Name   string        `json:"name"`
	CAName string        `json:"caName"`
	Status RenewalStatus `json:"status"`
}

// RenewalStatus is the outcome of a Renewal.
type RenewalStatus string

// The outcomes. RenewalExternal means that the CA's key is not on this host.
const (
	RenewalRenewed  RenewalStatus = "Renewed"
	RenewalMissing  RenewalStatus = "Missing"
	RenewalExternal RenewalStatus = "External"
)

// CSRResult is the result of certs generate-csr.
type CSRResult struct{ Operation }

// Rotation is the progress of a CA rotation. Its steps are named none, trust, switch and drop.
type Rotation struct {
	// ControlPlane means that this was read on a control plane, which sees all nodes.
	ControlPlane bool `json:"controlPlane"`
	// Authorities is empty if no rotation has begun.
	Authorities []string `json:"authorities"`
	// Step is the step that the cluster has reached.
	Step     string `json:"pass"`
	Finished bool   `json:"finished"`
	// Nodes lists all nodes when read on a control plane. On a worker it lists only that worker.
	Nodes []RotationNode `json:"nodes"`
	// NextStep is the step to run next. It is empty on a worker, and once the rotation has finished.
	NextStep string `json:"nextStep,omitempty"`
	// PendingNodes have not completed Step yet. They must do so in this order.
	PendingNodes []string `json:"pendingNodes,omitempty"`
}

// RotationNode is the last step that a node has completed.
type RotationNode struct {
	Name string `json:"name"`
	Done string `json:"done"`
}

// RotationStatus is the result of certs rotate-ca status.
type RotationStatus struct {
	Header
	Rotation
}

// RotationResult is the result of certs rotate-ca trust, switch and drop.
type RotationResult struct {
	Operation
	Rotation
	// CertificateKey is a secret, with which the other control planes fetch the new CAs.
	CertificateKey string `json:"certificateKey,omitempty"`
	// PreviousFilesDir holds what this node had before the rotation.
	PreviousFilesDir string `json:"previousFilesDir,omitempty"`
}
