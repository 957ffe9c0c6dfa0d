package fake

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/kubeinit/kubeinit/app/util/host"
)

// Machine is a host.Machine that answers from its fields.
type Machine struct {
	Name string
	// Addresses start with that of the default route.
	Addresses       []netip.Addr
	Ports           map[int]*host.Process
	Cores           int
	Root            bool
	Env             []string
	MissingBinaries []string
	// Neighbors holds the hardware addresses of other hosts.
	Neighbors map[netip.Addr]string
	// Binary is kubeinit's path, by default in /usr/bin.
	Binary string
	// Kubelet is the kubelet's version, or "" if it is not installed.
	Kubelet string
	// Fail is given each health URL, as a Read.
	Fail Fault
	// Skew is how far this host's clock is ahead.
	Skew time.Duration
}

func newMachine() *Machine {
	return &Machine{
		Name: NodeName, Addresses: []netip.Addr{netip.MustParseAddr(Address)}, Ports: map[int]*host.Process{}, Cores: 2, Root: true, Kubelet: Version,
	}
}

// Hostname implements host.Machine.
func (m *Machine) Hostname() (string, error) { return m.Name, nil }

// DefaultAddress implements host.Machine.
func (m *Machine) DefaultAddress(preferred netip.Addr) (netip.Addr, error) {
	if len(m.Addresses) == 0 {
		return netip.Addr{}, errors.New("no default route")
	}
	return m.Addresses[max(slices.IndexFunc(m.Addresses, func(a netip.Addr) bool { return a.BitLen() == preferred.BitLen() }), 0)], nil
}

// SourceAddress returns the address in the same /24 as another, or the zero address.
func (m *Machine) SourceAddress(to netip.Addr) netip.Addr {
	for _, address := range m.Addresses {
		if netip.PrefixFrom(address, 24).Contains(to) {
			return address
		}
	}
	return netip.Addr{}
}

// HasAddress implements host.Machine.
func (m *Machine) HasAddress(address netip.Addr) bool { return slices.Contains(m.Addresses, address) }

// PortHolder implements host.Machine.
func (m *Machine) PortHolder(port int) *host.Process { return m.Ports[port] }

// CPUs implements host.Machine.
func (m *Machine) CPUs() int { return m.Cores }

// Privileged implements host.Machine.
func (m *Machine) Privileged() bool { return m.Root }

// Environ implements host.Machine.
func (m *Machine) Environ() []string { return m.Env }

// HasProgram implements host.Machine.
func (m *Machine) HasProgram(name string) bool { return !slices.Contains(m.MissingBinaries, name) }

// KubeletVersion implements host.Machine.
func (m *Machine) KubeletVersion(context.Context) (string, error) {
	if m.Kubelet == "" {
		return "", errors.New("kubelet: not found")
	}
	return m.Kubelet, nil
}

// Probe implements host.Machine.
func (m *Machine) Probe(_ context.Context, url string) error { return m.Fail.check(Read, url) }

// Now implements host.Machine.
func (m *Machine) Now() time.Time { return time.Now().Add(m.Skew) }

// OwnsAddress implements host.Machine.
func (m *Machine) OwnsAddress(address netip.Addr) bool { return m.HasAddress(address) }

// Executable implements host.Machine.
func (m *Machine) Executable() (string, error) { return cmp.Or(m.Binary, "/usr/bin/kubeinit"), nil }

// InterfaceAddresses implements host.Machine.
func (m *Machine) InterfaceAddresses() []netip.Addr { return m.Addresses }

func (m *Machine) neighbor(_ context.Context, address netip.Addr) (string, error) {
	if !m.SourceAddress(address).IsValid() {
		return "", errors.New("it is outside this host's subnets")
	}
	return m.Neighbors[address], nil
}
