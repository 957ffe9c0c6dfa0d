package vip

import (
	"net"
	"net/netip"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Hold adds the address, or extends its lifetime. The kernel removes the address when the lifetime ends, even if this process hangs or dies.
func Hold(address netip.Addr, lifetime time.Duration) error {
	link, subnet, err := Interface(address)
	if err != nil {
		return err
	}
	seconds := int(lifetime / time.Second)
	// The host's own connections must not use the address as their source. For IPv4 that takes a secondary address, and for IPv6 a deprecated one.
	entry := &netlink.Addr{IPNet: &net.IPNet{IP: address.AsSlice(), Mask: net.CIDRMask(subnet.Bits(), 32)}, ValidLft: seconds, PreferedLft: seconds}
	if address.Is6() {
		entry.Mask, entry.PreferedLft, entry.Flags = net.CIDRMask(128, 128), 0, unix.IFA_F_NODAD|unix.IFA_F_NOPREFIXROUTE
	}
	return netlink.AddrReplace(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: link.Index, Name: link.Name}}, entry)
}

// Release removes the address, if Hold has added it.
func Release(address netip.Addr) error {
	entries, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
	for _, entry := range entries {
		if entry.IP.Equal(address.AsSlice()) && entry.Flags&unix.IFA_F_PERMANENT == 0 {
			resetConnections(address)
			return netlink.AddrDel(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: entry.LinkIndex, Name: entry.Label}}, &entry)
		}
	}
	return err
}

// resetConnections resets the TCP connections to the address, so that clients reconnect at once. An idle watch would otherwise take 30 s to notice.
// It works for IPv4, if the kernel has CONFIG_INET_DIAG_DESTROY.
func resetConnections(address netip.Addr) {
	// A server that listens on both families has IPv6 sockets.
	for _, family := range []uint8{unix.AF_INET, unix.AF_INET6} {
		sockets, _ := netlink.SocketDiagTCP(family)
		for _, socket := range sockets {
			if id := socket.ID; id.Source.Equal(address.AsSlice()) && socket.State == netlink.TCP_ESTABLISHED {
				_ = netlink.SocketDestroy(&net.TCPAddr{IP: id.Source, Port: int(id.SourcePort)}, &net.TCPAddr{IP: id.Destination, Port: int(id.DestinationPort)})
			}
		}
	}
}
