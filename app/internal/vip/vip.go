// Package vip puts an address on the interface whose subnet it is in, and announces it to that network.
package vip

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/mdlayher/arp"
	"github.com/mdlayher/ndp"
)

// Interface returns the interface that is up and has another address in the same subnet, and that subnet.
func Interface(address netip.Addr) (*net.Interface, netip.Prefix, error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, netip.Prefix{}, err
	}
	var subnets []string
	for _, candidate := range interfaces {
		if candidate.Flags&net.FlagRunning == 0 || len(candidate.HardwareAddr) == 0 {
			continue
		}
		assigned, _ := candidate.Addrs() // An interface may go while it is listed.
		for _, each := range assigned {
			own, _ := netip.ParsePrefix(each.String())
			if !own.Addr().IsGlobalUnicast() || own.IsSingleIP() {
				continue
			}
			if subnets = append(subnets, own.Masked().String()); own.Contains(address) {
				return &candidate, own.Masked(), checkHostAddress(address, own.Masked())
			}
		}
	}
	return nil, netip.Prefix{}, fmt.Errorf("%s is outside this host's subnets (%s); choose an unused address in the one that the control planes share",
		address, strings.Join(slices.Compact(subnets), ", "))
}

func checkHostAddress(address netip.Addr, subnet netip.Prefix) error {
	if address == subnet.Addr() || address.Is4() && !subnet.Contains(address.Next()) {
		return fmt.Errorf("%s is the network or broadcast address of %s", address, subnet)
	}
	return nil
}

// Neighbor returns the hardware address of another host that answers for an address, or "".
func Neighbor(ctx context.Context, address netip.Addr) (string, error) {
	const attempts, timeout = 3, 150 * time.Millisecond
	link, _, err := Interface(address)
	if err != nil {
		return "", err
	}
	for range attempts {
		ask := askARP
		if address.Is6() {
			ask = askNDP
		}
		if holder, err := ask(link, address, time.Now().Add(timeout)); !errors.Is(err, os.ErrDeadlineExceeded) || ctx.Err() != nil {
			return holder, err
		}
	}
	return "", nil
}

func askARP(link *net.Interface, address netip.Addr, deadline time.Time) (string, error) {
	client, err := arp.Dial(link)
	if err != nil {
		return "", err
	}
	defer func() { _ = client.Close() }()
	if err := client.SetDeadline(deadline); err != nil {
		return "", err
	}
	holder, err := client.Resolve(address)
	return holder.String(), err
}

func askNDP(link *net.Interface, address netip.Addr, deadline time.Time) (string, error) {
	conn, _, err := ndp.Listen(link, ndp.Unspecified)
	if err != nil {
		return "", err
	}
	defer func() { _ = conn.Close() }()
	group, err := ndp.SolicitedNodeMulticast(address)
	if err != nil {
		return "", err
	}
	question := &ndp.NeighborSolicitation{TargetAddress: address, Options: []ndp.Option{&ndp.LinkLayerAddress{Direction: ndp.Source, Addr: link.HardwareAddr}}}
	if err := errors.Join(conn.SetDeadline(deadline), conn.WriteTo(question, nil, group)); err != nil {
		return "", err
	}
	for {
		message, _, from, err := conn.ReadFrom()
		if err != nil {
			return "", err
		}
		if answer, is := message.(*ndp.NeighborAdvertisement); is && answer.TargetAddress == address {
			for _, option := range answer.Options {
				if hardware, is := option.(*ndp.LinkLayerAddress); is {
					return hardware.Addr.String(), nil
				}
			}
			return from.String(), nil
		}
	}
}

// Announce tells the network that the address is here now, with a gratuitous ARP request or an unsolicited neighbor advertisement.
func Announce(address netip.Addr) error {
	link, _, err := Interface(address)
	if err != nil {
		return err
	}
	if address.Is6() {
		conn, _, err := ndp.Listen(link, ndp.Unspecified)
		if err != nil {
			return err
		}
		defer func() { _ = conn.Close() }()
		options := []ndp.Option{&ndp.LinkLayerAddress{Direction: ndp.Target, Addr: link.HardwareAddr}}
		return conn.WriteTo(&ndp.NeighborAdvertisement{Override: true, TargetAddress: address, Options: options}, nil, netip.IPv6LinkLocalAllNodes())
	}
	client, err := arp.Dial(link)
	if err != nil {
		return err
	}
	defer func() { _ = client.Close() }()
	everyone := net.HardwareAddr{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}
	packet, err := arp.NewPacket(arp.OperationRequest, link.HardwareAddr, address, everyone, address)
	if err != nil {
		return err
	}
	return client.WriteTo(packet, everyone)
}
