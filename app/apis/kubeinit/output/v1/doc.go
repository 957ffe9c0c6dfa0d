// Package v1 holds every document that kubeinit prints with -o json.
//
// With that flag, stdout holds exactly one document: the command's result, or an Error. Decode it into a Header to
// learn its kind, or use Decode. Under this version fields, kinds and reasons are only ever added.
package v1

import (
	"encoding/json"
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// APIVersion is the apiVersion of kubeinit's own documents.
const APIVersion = "output.kubeinit/v1"

// Header starts each of kubeinit's own documents.
type Header struct {
	metav1.TypeMeta `json:",inline"`
	// Changed means that the command changed the host or the cluster, or with --dry-run that it would have.
	Changed bool `json:"changed"`
	// Events are the warnings and notes that the command printed on stderr.
	Events []Event `json:"events,omitempty"`
}

// NewHeader returns the header of a kind, which is the name of the document's type.
func NewHeader(kind string) Header {
	return Header{TypeMeta: metav1.TypeMeta{APIVersion: APIVersion, Kind: kind}}
}

// GetHeader returns the header of the document that embeds it.
func (h *Header) GetHeader() *Header { return h }

// Result is a pointer to any document with a Header.
type Result interface{ GetHeader() *Header }

// Event is a message for the user that did not stop the command.
type Event struct {
	Type  EventType `json:"type"`
	Phase string    `json:"phase,omitempty"`
	// Check names the preflight check that a warning comes from.
	Check string `json:"check,omitempty"`
	// Message is for people, and its wording may change.
	Message string `json:"message"`
}

// EventType says how much attention an Event needs.
type EventType string

// The types of events. EventUnknown is something that a dry run could not work out.
const (
	EventWarning EventType = "Warning"
	EventNote    EventType = "Note"
	EventUnknown EventType = "Unknown"
)

// Operation is embedded in the result of each command that can change something.
type Operation struct {
	Header
	DryRun bool `json:"dryRun"`
	// Changes are those that were made, or with --dry-run those that would be.
	Changes []Change    `json:"changes"`
	Phases  []PhaseTime `json:"phases"`
}

// Change is one change to the host or the cluster. It holds no secret.
type Change struct {
	// Phase is the path of the phase that makes the change, such as certs/ca.
	Phase  string `json:"phase"`
	Action Action `json:"action"`
	// What names a file or an API object. For ActionDo it is a phrase, such as "restart kubelet".
	What   string `json:"what"`
	Reason string `json:"reason,omitempty"`
	// Diff is a unified diff. Only the commands that show a plan give it.
	Diff string `json:"diff,omitempty"`
}

// Action says what a Change does.
type Action string

// The actions.
const (
	ActionCreate Action = "create"
	ActionUpdate Action = "update"
	ActionDelete Action = "delete"
	ActionDo     Action = "do"
)

// PhaseTime is how long a top-level phase ran.
type PhaseTime struct {
	Name    string  `json:"name"`
	Seconds float64 `json:"seconds"`
}

// Decode reads a command's stdout into result. If the command has printed an Error, Decode returns that as an *Error.
func Decode(stdout []byte, result Result) error {
	var header Header
	if err := json.Unmarshal(stdout, &header); err != nil {
		return fmt.Errorf("decode kubeinit's output: %w", err)
	}
	if header.Kind != KindError {
		return json.Unmarshal(stdout, result)
	}
	failure := &Error{}
	if err := json.Unmarshal(stdout, failure); err != nil {
		return fmt.Errorf("decode kubeinit's error: %w", err)
	}
	return failure
}
