package v1

import "time"

// ApplyResult is the result of apply.
type ApplyResult struct {
	Operation
	Node      string     `json:"node"`
	LostEdits []LostEdit `json:"lostEdits"`
	// PendingNodes still have to apply the stored configuration.
	PendingNodes []string `json:"pendingNodes"`
	// RunAgain means that apply must run once more on a control plane, after the pending nodes, to begin the next stage of a change to the Settings.
	RunAgain bool `json:"runAgain,omitempty"`
}

// Difference is the result of diff. Its Changes are those that apply would make, and Changed is false.
type Difference ApplyResult

// LostEdit holds the lines of a file's diff that undo an edit made by hand.
type LostEdit struct {
	What  string   `json:"what"`
	Lines []string `json:"lines"`
}

// UpgradeResult is the result of upgrade apply, upgrade node and their phases.
type UpgradeResult struct {
	Operation
	Node string `json:"node"`
	// FromVersion is what this node's API server ran before, or on a worker the stored version.
	FromVersion string     `json:"fromVersion"`
	ToVersion   string     `json:"toVersion"`
	LostEdits   []LostEdit `json:"lostEdits"`
	// PendingControlPlanes still have to run upgrade node.
	PendingControlPlanes []string `json:"pendingControlPlanes"`
}

// Move is a node's address and the cluster's endpoint, before and after a command.
type Move struct {
	// The addresses are empty on a worker without --node-ip.
	FromAddress  string `json:"fromAddress,omitempty"`
	ToAddress    string `json:"toAddress,omitempty"`
	FromEndpoint string `json:"fromEndpoint"`
	ToEndpoint   string `json:"toEndpoint"`
}

// ReaddressResult is the result of node readdress. If the endpoint has changed, every other node must be given the new endpoint.
type ReaddressResult struct {
	Operation
	Node         string `json:"node"`
	ControlPlane bool   `json:"controlPlane"`
	Move
	// PreviousFilesDir holds the files that were replaced.
	PreviousFilesDir string `json:"previousFilesDir,omitempty"`
}

// Backup is the result of backup create and backup verify.
type Backup struct {
	Operation
	Path              string    `json:"path"`
	Format            int       `json:"format"`
	Created           time.Time `json:"created"`
	Node              string    `json:"node"`
	KubernetesVersion string    `json:"kubernetesVersion"`
	Endpoint          string    `json:"endpoint"`
	// EtcdVersion is the image tag of the etcd that took the snapshot. It is empty where etcd is external.
	EtcdVersion   string   `json:"etcdVersion,omitempty"`
	SnapshotBytes int64    `json:"snapshotBytes"`
	Files         []string `json:"files"`
	Patches       []string `json:"patches"`
}

// RestoreResult is the result of backup restore. If the endpoint has changed, every other node must be given the new endpoint.
type RestoreResult struct {
	Operation
	Node          string    `json:"node"`
	BackupCreated time.Time `json:"backupCreated"`
	Move
	// PreviousFilesDir holds the files that were replaced, if there were any.
	PreviousFilesDir string `json:"previousFilesDir,omitempty"`
	// WithoutTimers means that this host is new and the backup holds no timers for it.
	WithoutTimers bool `json:"withoutTimers"`
	// Rotating means that the backup was made during a CA rotation, which must still be finished.
	Rotating bool `json:"rotating"`
}

// Timer is the state of a systemd timer.
type Timer struct {
	Enabled bool `json:"enabled"`
	// Command is the command line in the systemd unit.
	Command string `json:"command,omitempty"`
	NextRun string `json:"nextRun,omitempty"`
	// Failure holds the last lines of the latest run since the boot, if that has failed.
	Failure []string `json:"failure,omitempty"`
}

// TimerStatus is the result of enable, disable and status, under backup schedule and certs auto-renew.
type TimerStatus struct {
	Operation
	Timer
}
