// Package cluster works out what a whole cluster needs, from what its hosts and Nodes say of themselves. It does no I/O.
package cluster

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/phases/marknode"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/util/release"
)

// Host is a machine of the file, or one whose Node the file lacks.
type Host struct {
	// Spec has the taints of its template if it gives none, and the whole of its SSH.
	Spec configv1.Host
	// Status is nil if the host could not be reached, and Problem then says why.
	Status  *output.NodeStatus
	Problem error
	// ClockOffset is how far its clock is ahead of the workstation's.
	ClockOffset time.Duration
	// Installed means that it has the workstation's kubeinit.
	Installed bool
	// Node is its Node, if it is a member that has one.
	Node *corev1.Node
	// Drift is what apply would change on it. StaleKubeletFiles means that upgrade node would change something.
	Drift             []output.Change
	StaleKubeletFiles bool
	// Preparation is the zero value if it needs none.
	Preparation Preparation
}

// Preparation is what node prepare does on a host, or would do.
type Preparation struct {
	output.Operation
	// Postponed are the changes that wait for a drain, since they restart a running node's kubelet or runtime.
	Postponed []string `json:"postponed"`
	// Kubelet is the version of the kubelet that it installs, or "".
	Kubelet     string `json:"kubelet"`
	NeedsBundle bool   `json:"needsBundle"`
}

// IsBare reports whether it lacks a kubelet, or a runtime that answers.
func (h *Host) IsBare() bool { return h.Status.KubeletVersion == "" || h.Status.Runtime == nil }

// NeedsPreparing reports whether it has something to prepare that needs no drain.
func (h *Host) NeedsPreparing() bool { return h.IsReached() && len(h.Preparation.Changes) > 0 }

// NextKubelet is the version of the kubelet that it has installed once it is prepared.
func (h *Host) NextKubelet() string { return cmp.Or(h.Preparation.Kubelet, h.Status.KubeletVersion) }

// Facts is all that a plan is made from.
type Facts struct {
	Hosts []*Host
	// Unlisted are the Nodes that are not those of any of Hosts.
	Unlisted []*Host
	// Leader is the control plane that speaks for the cluster. It is nil if there is no cluster yet.
	Leader *Host
	// Endpoint is the host:port of the cluster's API, and Stored the version in its configuration.
	Endpoint string
	Stored   release.Kubernetes
	// Pending names the Nodes that have something to apply once the leader has applied the file.
	Pending []string
}

// Name is that of its Node, or of the Node that it will be. Of a host that has said nothing, it may be the address.
func (h *Host) Name() string {
	var member, hostname string
	if h.Status != nil {
		member, hostname = h.Status.Node, h.Status.Host.Hostname
	}
	if h.Node != nil {
		member = h.Node.Name
	}
	if !h.IsMember() {
		member, hostname = "", cmp.Or(member, hostname)
	}
	return strings.ToLower(cmp.Or(member, h.Spec.Name, hostname, h.Spec.Address))
}

// IsControlPlane reports whether it is to be one.
func (h *Host) IsControlPlane() bool { return h.Spec.Role == configv1.RoleControlPlane }

// IsNode reports whether init or join has begun on it.
func (h *Host) IsNode() bool { return h.Status != nil && h.Status.Role != output.RoleNone }

// IsMember reports whether init or join has finished on it, and no reset has begun.
func (h *Host) IsMember() bool {
	return h.IsNode() && !slices.Contains([]string{nodestate.Init, nodestate.Join, nodestate.Reset}, h.Unfinished())
}

// Unfinished names the command that must be run again on it, if any.
func (h *Host) Unfinished() string {
	if h.Status == nil {
		return ""
	}
	return h.Status.UnfinishedOperation
}

// IsRotating reports whether it trusts both the old and the new CA of a rotation.
func (h *Host) IsRotating() bool { return h.Unfinished() == "certs rotate-ca" }

// Pins are those of the CA of the cluster that it is in.
func (h *Host) Pins() []string {
	if h.Status == nil || h.Status.Cluster == nil {
		return nil
	}
	return h.Status.Cluster.CACertHashes
}

// IsIn reports whether it trusts one of a cluster's CAs.
func (h *Host) IsIn(pins []string) bool {
	return slices.ContainsFunc(h.Pins(), func(pin string) bool { return slices.Contains(pins, pin) })
}

// NodeIP is what its kubelet is to be told, or "" where the kubelet keeps the address that it has or would take anyway.
func (h *Host) NodeIP() string {
	if h.Spec.NodeAddress != "" || h.Status == nil || h.IsMember() {
		return strings.ReplaceAll(h.Spec.NodeAddress, " ", "")
	}
	own := h.Status.Host
	address, err := netip.ParseAddr(h.Spec.Address)
	// An address of the other family serves SSH, and may not be that of the cluster.
	usual, _ := netip.ParseAddr(own.DefaultAddress)
	if err != nil || address == usual || usual.IsValid() && usual.Is4() != address.Is4() || !slices.Contains(own.Addresses, address.String()) {
		return ""
	}
	return address.String()
}

// Addresses are those at which other nodes reach it, or will.
func (h *Host) Addresses() (addresses []string) {
	switch given, err := kubeinit.ParseNodeIPs(h.NodeIP()); {
	case err == nil:
		for _, address := range given {
			addresses = append(addresses, address.String())
		}
	case h.Node != nil:
		return InternalIPs(h.Node)
	case h.Status != nil && h.Status.Host.DefaultAddress != "":
		return []string{h.Status.Host.DefaultAddress}
	}
	return addresses
}

// InternalIPs returns a Node's own addresses.
func InternalIPs(node *corev1.Node) (addresses []string) {
	for _, address := range node.Status.Addresses {
		if address.Type == corev1.NodeInternalIP {
			addresses = append(addresses, address.Address)
		}
	}
	return addresses
}

// Version returns the tag of one of its static pods, or "".
func (h *Host) Version(component string) string {
	if h.Status != nil {
		for _, each := range h.Status.Components {
			if each.Name == component {
				return each.Version
			}
		}
	}
	return ""
}

// KubeletVersion is that of the kubelet which last reported to the cluster.
func (h *Host) KubeletVersion() string {
	if h.Node == nil {
		return ""
	}
	return h.Node.Status.NodeInfo.KubeletVersion
}

// IsSilent reports whether a Node's kubelet has stopped reporting.
func IsSilent(node *corev1.Node) bool {
	return !slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.Status != corev1.ConditionUnknown
	})
}

// Select returns the hosts that pass every test.
func Select(hosts []*Host, tests ...func(*Host) bool) (selected []*Host) {
	for _, h := range hosts {
		if !slices.ContainsFunc(tests, func(test func(*Host) bool) bool { return !test(h) }) {
			selected = append(selected, h)
		}
	}
	return selected
}

// Not negates a test.
func Not(test func(*Host) bool) func(*Host) bool { return func(h *Host) bool { return !test(h) } }

// IsReached reports whether it has answered.
func (h *Host) IsReached() bool { return h.Status != nil }

// Names lists hosts for a message, and leaves out the end of a long list.
func Names(hosts []*Host) string {
	const limit = 10
	var names []string
	for _, h := range hosts[:min(len(hosts), limit)] {
		names = append(names, h.Name())
	}
	if len(hosts) > limit {
		names = append(names, "and more")
	}
	return strings.Join(names, ", ")
}

// ChooseLeader prefers the first control plane that reaches the cluster.
func (f *Facts) ChooseLeader() {
	members := Select(f.Hosts, (*Host).IsMember, func(h *Host) bool { return h.Status.Role == output.RoleControlPlane })
	connected := Select(members, func(h *Host) bool { return h.Status.Cluster != nil && h.Status.Cluster.Reachable })
	f.Leader = slices.Concat(connected, members, []*Host{nil})[0]
}

// SetNodes gives each host its Node, and makes the other Nodes Unlisted. login is how to reach those.
func (f *Facts) SetNodes(nodes []corev1.Node, login configv1.SSH) {
	byName, byAddress := map[string]*Host{}, map[string]*Host{}
	for _, h := range f.Hosts {
		switch {
		case h.IsNode() && h.Unfinished() != nodestate.Reset:
			byName[cmp.Or(h.Status.Node, h.Name())] = h
		case !h.IsReached():
			// It cannot say which Node it is, and must not be taken for one that has left the file.
			byName[strings.ToLower(cmp.Or(h.Spec.Name, h.Spec.Address))] = h
			for _, address := range append(h.Addresses(), h.Spec.Address) {
				byAddress[address] = h
			}
		}
	}
	f.Unlisted = nil
	for i := range nodes {
		node := &nodes[i]
		record, h := recordOf(node), byName[node.Name]
		for _, address := range append(InternalIPs(node), record.Address) {
			if candidate := byAddress[address]; h == nil && candidate != nil && candidate.Node == nil {
				h = candidate
			}
		}
		if h != nil {
			h.Node = node
			continue
		}
		spec := configv1.Host{Name: node.Name, Role: configv1.RoleWorker, Address: cmp.Or(append([]string{record.Address}, InternalIPs(node)...)...)}
		if spec.SSH = (configv1.SSH{User: record.User, Port: record.Port}).Or(login); marknode.IsControlPlane(node) {
			spec.Role = configv1.RoleControlPlane
		}
		f.Unlisted = append(f.Unlisted, &Host{Spec: spec, Node: node})
	}
}
