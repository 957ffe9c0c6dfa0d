// Package cluster plans the changes that a whole cluster needs, from the state that its hosts and Nodes report. It does no I/O.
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

// Host is a machine listed in the configuration file, or one that has a Node but is not listed.
type Host struct {
	// Spec is the host's entry with its SSH settings filled in. If the entry has no taints, Spec has those of its template.
	Spec configv1.Host
	// Status is nil if the host could not be reached, and Problem then says why.
	Status  *output.NodeStatus
	Problem error
	// ClockOffset is how far its clock is ahead of the workstation's.
	ClockOffset time.Duration
	// Installed means that the host already has the same kubeinit binary as the workstation.
	Installed bool
	// Node is its Node, if it is a member that has one.
	Node *corev1.Node
	// Drift is what `kubeinit apply` would change on the host. StaleKubeletFiles means that `kubeinit upgrade node` would change something.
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

// IsBare reports whether the host lacks a kubelet or a responding container runtime.
func (h *Host) IsBare() bool { return h.Status.KubeletVersion == "" || h.Status.Runtime == nil }

// NeedsPreparing reports whether node prepare has changes for the host that need no drain.
func (h *Host) NeedsPreparing() bool { return h.IsReached() && len(h.Preparation.Changes) > 0 }

// NextKubelet returns the version of the kubelet that the host will have installed once it is prepared.
func (h *Host) NextKubelet() string { return cmp.Or(h.Preparation.Kubelet, h.Status.KubeletVersion) }

// Facts is all that a plan is made from.
type Facts struct {
	Hosts []*Host
	// Unlisted are the Nodes that match none of Hosts.
	Unlisted []*Host
	// Leader is the control plane through which the cluster is read and changed. It is nil if there is no cluster yet.
	Leader *Host
	// Endpoint is the host:port of the cluster's API, and Stored the version in its configuration.
	Endpoint string
	Stored   release.Kubernetes
	// Pending names the Nodes that have something to apply once the leader has applied the file.
	Pending []string
}

// Name returns the name of the host's current or future Node. For a host that has not answered, it may return the address.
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

// IsControlPlane reports whether the host's Spec gives it the control plane role.
func (h *Host) IsControlPlane() bool { return h.Spec.Role == configv1.RoleControlPlane }

// IsNode reports whether init or join has begun on the host.
func (h *Host) IsNode() bool { return h.Status != nil && h.Status.Role != output.RoleNone }

// IsMember reports whether init or join has finished on the host, and no reset has begun.
func (h *Host) IsMember() bool {
	return h.IsNode() && !slices.Contains([]string{nodestate.Init, nodestate.Join, nodestate.Reset}, h.Unfinished())
}

// Unfinished names the command that must be run again on the host, if any.
func (h *Host) Unfinished() string {
	if h.Status == nil {
		return ""
	}
	return h.Status.UnfinishedOperation
}

// IsRotating reports whether the host is in a CA rotation, and so trusts both the old and the new CA.
func (h *Host) IsRotating() bool { return h.Unfinished() == "certs rotate-ca" }

// Pins returns the CA certificate hashes of the host's cluster.
func (h *Host) Pins() []string {
	if h.Status == nil || h.Status.Cluster == nil {
		return nil
	}
	return h.Status.Cluster.CACertHashes
}

// IsIn reports whether the host trusts a CA with one of these pins.
func (h *Host) IsIn(pins []string) bool {
	return slices.ContainsFunc(h.Pins(), func(pin string) bool { return slices.Contains(pins, pin) })
}

// NodeIP returns the kubelet's --node-ip, or "" if the kubelet should keep its current or default address.
func (h *Host) NodeIP() string {
	if h.Spec.NodeAddress != "" || h.Status == nil || h.IsMember() {
		return strings.ReplaceAll(h.Spec.NodeAddress, " ", "")
	}
	own := h.Status.Host
	address, err := netip.ParseAddr(h.Spec.Address)
	// An address of the other IP family works for SSH, but the cluster may not use that family.
	usual, _ := netip.ParseAddr(own.DefaultAddress)
	if err != nil || address == usual || usual.IsValid() && usual.Is4() != address.Is4() || !slices.Contains(own.Addresses, address.String()) {
		return ""
	}
	return address.String()
}

// Addresses returns the addresses at which other nodes reach the host, or will reach it.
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

// Version returns the image tag of one of the host's static pods, or "".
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

// KubeletVersion returns the kubelet version that the host's Node last reported.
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

// IsReached reports whether the host has answered.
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

// ChooseLeader sets Leader to the first member control plane that reaches the cluster, or else to the first member control plane.
func (f *Facts) ChooseLeader() {
	members := Select(f.Hosts, (*Host).IsMember, func(h *Host) bool { return h.Status.Role == output.RoleControlPlane })
	connected := Select(members, func(h *Host) bool { return h.Status.Cluster != nil && h.Status.Cluster.Reachable })
	f.Leader = slices.Concat(connected, members, []*Host{nil})[0]
}

// SetNodes matches each host to its Node, and puts the other Nodes in Unlisted. login has the default SSH settings for the unlisted ones.
func (f *Facts) SetNodes(nodes []corev1.Node, login configv1.SSH) {
	byName, byAddress := map[string]*Host{}, map[string]*Host{}
	for _, h := range f.Hosts {
		switch {
		case h.IsNode() && h.Unfinished() != nodestate.Reset:
			byName[cmp.Or(h.Status.Node, h.Name())] = h
		case !h.IsReached():
			// An unreachable host cannot report its Node. Match it by name or address, so that the Node is not mistaken for an unlisted one.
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
