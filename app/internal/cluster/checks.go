package cluster

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
)

// maxClockOffset leaves room inside the five minutes by which certificates are backdated.
const maxClockOffset = 30 * time.Second

// Checks returns the preflight checks that compare the hosts with each other. A user may ignore them.
func (f *Facts) Checks() []preflight.Check {
	return []preflight.Check{
		{Name: "Clones", Run: func(context.Context) error {
			return errors.Join(
				f.shared("machine ID", "remove /etc/machine-id on a clone, and reboot it", func(h *Host) []string { return []string{h.Status.Host.MachineID} }),
				f.shared("product UUID", "give each virtual machine its own", func(h *Host) []string { return []string{h.Status.Host.ProductUUID} }),
				f.shared("MAC address", "give each its own", func(h *Host) []string { return []string{h.Status.Host.HardwareAddress} }))
		}},
		{Name: "Clocks", Run: func(context.Context) error { return f.checkClocks() }},
	}
}

// shared fails if two hosts have the same value of something.
func (f *Facts) shared(what, fix string, values func(*Host) []string) error {
	var problems []error
	first := map[string]*Host{}
	for _, h := range Select(f.Hosts, (*Host).IsReached) {
		for _, value := range values(h) {
			if other := first[value]; other == nil {
				first[value] = h
			} else if value != "" {
				problems = append(problems, fmt.Errorf("%s and %s have the same %s, %s; %s", other.Spec.Address, h.Spec.Address, what, value, fix))
			}
		}
	}
	return joinSome(problems)
}

// joinSome joins the first ten errors and counts the rest, so that a fault on a thousand hosts does not fill the screen.
func joinSome(problems []error) error {
	const limit = 10
	if len(problems) > limit {
		problems = append(problems[:limit], fmt.Errorf("and %d more", len(problems)-limit))
	}
	return errors.Join(problems...)
}

func (f *Facts) checkClocks() error {
	hosts := Select(f.Hosts, (*Host).IsReached)
	var offsets []time.Duration
	for _, h := range hosts {
		offsets = append(offsets, h.ClockOffset)
	}
	// With an even number of hosts, the workstation's clock breaks the tie for the median.
	if len(offsets)%2 == 0 {
		offsets = append(offsets, 0)
	}
	slices.Sort(offsets)
	var problems []error
	for _, h := range hosts {
		if offset := h.ClockOffset - offsets[len(offsets)/2]; offset.Abs() > maxClockOffset {
			way := map[bool]string{true: "ahead of", false: "behind"}[offset > 0]
			problems = append(problems, fmt.Errorf("the clock of %s is %s %s the others; set it, and turn on NTP", h.Name(), offset.Abs().Round(time.Second), way))
		}
	}
	return joinSome(problems)
}

// Refuse combines problems that no flag can override into one preflight error. It returns nil if there are none.
func Refuse(problems ...error) error {
	err := errors.Join(problems...)
	if err == nil {
		return nil
	}
	return failure.Because(output.ReasonPreflightFailed, errors.New("nothing was changed, because:\n  "+strings.ReplaceAll(err.Error(), "\n", "\n  ")))
}

// CheckReached fails unless all of some hosts have answered.
func CheckReached(hosts []*Host, fix string) error {
	var problems []error
	for _, h := range Select(hosts, Not((*Host).IsReached)) {
		problems = append(problems, fmt.Errorf("%s cannot be reached: %w", h.Spec.Address, h.Problem))
	}
	return failure.WithFix(joinSome(problems), fix)
}

// CheckOneCluster fails if a host is a node of a cluster other than the one with these CA pins.
// If pins is nil, it uses those of the Leader, or else of the first node.
func (f *Facts) CheckOneCluster(pins []string, whose string) error {
	nodes := Select(f.Hosts, func(h *Host) bool { return h.Pins() != nil && h.Unfinished() != nodestate.Reset })
	if pins == nil && len(nodes) > 0 {
		first := nodes[0]
		if f.Leader != nil && f.Leader.Pins() != nil {
			first = f.Leader
		}
		pins, whose = first.Pins(), "that of "+first.Name()
	}
	var problems []error
	for _, h := range nodes {
		if !h.IsIn(pins) {
			problems = append(problems, fmt.Errorf("%s (%s) is a node of another cluster than %s; check its address, or run `kubeinit reset` on it", h.Name(), h.Spec.Address, whose))
		}
	}
	return joinSome(problems)
}

// CheckHosts fails if a host's role, name or address conflicts with the file or with another host. It works before SetNodes is called.
func (f *Facts) CheckHosts() error {
	var problems []error
	for _, h := range Select(f.Hosts, (*Host).IsReached) {
		if err := h.check(); err != nil {
			problems = append(problems, fmt.Errorf("%s: %w", h.Spec.Address, err))
		}
	}
	return errors.Join(f.CheckRoles(), joinSome(problems), f.shared("node name", "give each a name, or list the host once", func(h *Host) []string { return []string{h.Name()} }),
		f.shared("node address", "give each a nodeAddress", func(h *Host) []string {
			// A member's Node may use an address other than the host's default address.
			if h.IsMember() && h.Spec.NodeAddress == "" {
				return nil
			}
			return h.Addresses()
		}))
}

const rejoin = "take it out of the file, run `kubeinit cluster apply --prune`, and add it again"

// CheckRoles fails if a member's role differs from the one in the file, since the roles decide the order of all work.
func (f *Facts) CheckRoles() error {
	var problems []error
	for _, h := range Select(f.Hosts, (*Host).IsMember, func(h *Host) bool { return string(h.Status.Role) != h.Spec.Role }) {
		problems = append(problems, fmt.Errorf("%s: it is a %s node, and the file says %s; to change its role, %s", h.Spec.Address, h.Status.Role, h.Spec.Role, rejoin))
	}
	return joinSome(problems)
}

func (h *Host) check() error {
	status := h.Status
	if h.IsMember() && h.Spec.Name != "" && !strings.EqualFold(h.Spec.Name, h.Name()) {
		return fmt.Errorf("it is the node %s, and the file says %s; to rename it, %s", h.Name(), h.Spec.Name, rejoin)
	}
	if h.Spec.NodeAddress != "" {
		for _, address := range h.Addresses() {
			if !slices.Contains(status.Host.Addresses, address) {
				return fmt.Errorf("it does not have its nodeAddress %s, but %s", address, strings.Join(status.Host.Addresses, ", "))
			}
		}
	}
	return nil
}

// CheckPrepared fails if a host will lack a kubelet or a runtime even after its Preparation.
func (f *Facts) CheckPrepared() error {
	var problems []error
	for _, h := range Select(f.Hosts, (*Host).IsReached) {
		startsRuntime := slices.ContainsFunc(h.Preparation.Changes, func(c output.Change) bool { return c.Phase == "containerd" && c.Action == output.ActionDo })
		switch {
		case h.NextKubelet() == "":
			problems = append(problems, fmt.Errorf("%s: its kubelet does not run; `kubeinit node prepare` there says why", h.Spec.Address))
		case h.Status.Runtime == nil && !startsRuntime:
			problems = append(problems, fmt.Errorf("%s: its container runtime does not answer; `kubeinit node prepare` there says what to do", h.Spec.Address))
		}
	}
	return joinSome(problems)
}
