package v1

// KindError is the kind of an Error.
const KindError = "Error"

// Error is what a command prints in place of its result when it fails. Changed says whether it had changed anything by then.
type Error struct {
	Header
	// Reason is stable, and meant for programs. The wording of Cause and Fix may change.
	Reason Reason `json:"reason"`
	// Phase is the path of the phase that failed. It is empty for a failure outside the phases.
	Phase string `json:"phase"`
	// Checks names the preflight checks that failed, as --ignore-preflight-errors takes them.
	Checks []string `json:"checks,omitempty"`
	Cause  string   `json:"cause"`
	Fix    string   `json:"fix"`
	// Changes are those that were made before the failure.
	Changes []Change `json:"changes"`
	// Hosts lists the state in which a cluster command left each host.
	Hosts []ClusterMember `json:"hosts,omitempty"`
}

func (e *Error) Error() string { return string(e.Reason) + ": " + e.Cause + "\n" + e.Fix }

// Reason classifies a failure. Later releases may add reasons, and may give a more specific one in place of ReasonFailed.
type Reason string

const (
	// ReasonInvalidArgument is a wrong command, flag or argument.
	ReasonInvalidArgument Reason = "InvalidArgument"
	// ReasonInvalidConfiguration is a configuration, or a flag that stands for one of its fields, that cannot be used.
	ReasonInvalidConfiguration Reason = "InvalidConfiguration"
	// ReasonPreflightFailed means that the checks in Checks have failed.
	ReasonPreflightFailed Reason = "PreflightFailed"
	// ReasonPermissionDenied means that the command needs root, or that the cluster has refused its credentials.
	ReasonPermissionDenied Reason = "PermissionDenied"
	// ReasonLocked means that another command is changing this host, or the cluster.
	ReasonLocked Reason = "Locked"
	// ReasonNotConfirmed means that the command asked, and the answer was not yes.
	ReasonNotConfirmed Reason = "NotConfirmed"
	// ReasonNotANode means that neither init nor join has run on this host.
	ReasonNotANode Reason = "NotANode"
	// ReasonNotAControlPlane means that the command must run on a control plane.
	ReasonNotAControlPlane Reason = "NotAControlPlane"
	// ReasonOperationUnfinished means that another command must finish first.
	ReasonOperationUnfinished Reason = "OperationUnfinished"
	// ReasonNotFound means that something which an argument names does not exist.
	ReasonNotFound Reason = "NotFound"
	// ReasonConflict means that the stored configuration changed while the command ran.
	ReasonConflict Reason = "Conflict"
	// ReasonClusterUnreachable means that the command could not read the cluster.
	ReasonClusterUnreachable Reason = "ClusterUnreachable"
	// ReasonHostUnreachable means that a cluster command could not log in to a host, or has lost the connection.
	ReasonHostUnreachable Reason = "HostUnreachable"
	// ReasonDrainBlocked means that a pod could not be evicted.
	ReasonDrainBlocked Reason = "DrainBlocked"
	// ReasonDownloadFailed means that a binary or an image could not be downloaded.
	ReasonDownloadFailed Reason = "DownloadFailed"
	// ReasonDamaged means that a download or a bundle does not match its checksums, or holds what it must not.
	ReasonDamaged Reason = "Damaged"
	// ReasonComponentFailed means that the kubelet, a static pod or an addon cannot start.
	ReasonComponentFailed Reason = "ComponentFailed"
	// ReasonTimeout means that a wait timed out.
	ReasonTimeout Reason = "Timeout"
	// ReasonInterrupted means that a signal stopped the command.
	ReasonInterrupted Reason = "Interrupted"
	// ReasonFailed is any other failure.
	ReasonFailed Reason = "Failed"
)
