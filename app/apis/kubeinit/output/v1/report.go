package v1

import "net/netip"

// Document is the result of a command that prints text for other tools, such as a kubeconfig, a diff or a random token.
type Document struct {
	Header
	// Content is what the command prints without -o.
	Content string `json:"content"`
}

// ConfigResult is the result of config validate, and of config migrate with --new-config.
type ConfigResult struct {
	Header
	Path string `json:"path"`
	// Kinds lists the documents in the file.
	Kinds []string `json:"kinds"`
}

// Explanation is the result of config explain.
type Explanation struct {
	Header
	Settings  []Setting   `json:"settings"`
	Addresses AddressPlan `json:"addresses"`
	Warnings  []string    `json:"warnings"`
}

// DoctorReport is the result of doctor.
type DoctorReport struct {
	Header
	KubeinitVersion string  `json:"kubeinitVersion"`
	Node            string  `json:"node"`
	Role            string  `json:"role"`
	Healthy         bool    `json:"healthy"`
	Checks          []Check `json:"checks"`
}

// CheckStatus is the outcome of a Check.
type CheckStatus string

// The outcomes. CheckSkipped means that the check needs something that is itself broken or absent.
const (
	CheckOK      CheckStatus = "ok"
	CheckWarning CheckStatus = "warning"
	CheckFailed  CheckStatus = "failed"
	CheckSkipped CheckStatus = "skipped"
)

// Check is the result of one of doctor's checks. It holds no secret.
type Check struct {
	// Area is host, runtime, kubelet, components, etcd, certificates, tokens, versions, agent or resilience. With --profile it is cis, and Name is the check's number.
	Area   string      `json:"area"`
	Name   string      `json:"name"`
	Status CheckStatus `json:"status"`
	Detail string      `json:"detail,omitempty"`
}

// Setting is one value of a resolved configuration. It holds no secret.
type Setting struct {
	Kind  string `json:"kind"`
	Field string `json:"field"`
	Value string `json:"value"`
	// Source is FILE:LINE, a flag, "host", "profile" or "default".
	Source string `json:"source"`
	// Reason says why the profile has set the value.
	Reason string `json:"reason,omitempty"`
}

// AddressPlan is how a cluster's ranges are used.
type AddressPlan struct {
	APIService netip.Addr     `json:"apiService"`
	DNS        netip.Addr     `json:"dns"`
	Services   []ServiceRange `json:"services"`
	Pods       []PodRange     `json:"pods"`
}

// ServiceRange is a range of Service addresses, in its two bands.
type ServiceRange struct {
	Range netip.Prefix `json:"range"`
	// Low is the band for manually assigned addresses: the API server allocates from it only once
	// Dynamic is full. A range of 16 addresses has no low band.
	Low     *Band `json:"lowBand,omitempty"`
	Dynamic Band  `json:"dynamicBand"`
}

// Band is a range of addresses, including First and Last.
type Band struct {
	First netip.Addr `json:"first"`
	Last  netip.Addr `json:"last"`
	Size  int        `json:"size"`
}

// String returns a form such as "10.96.0.1 to 10.96.1.0".
func (b Band) String() string { return b.First.String() + " to " + b.Last.String() }

// PodRange is a range of pod addresses. Nodes is zero if the controller manager does not divide it.
type PodRange struct {
	Range    netip.Prefix `json:"range"`
	NodeMask int          `json:"nodeMask,omitempty"`
	Nodes    int          `json:"nodes,omitempty"`
}
