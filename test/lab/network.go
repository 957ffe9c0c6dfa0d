//go:build linux

package lab

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

const maxHosts = 9

// family is the address plan of one IP version.
type family struct {
	hub                    string
	hostFormat, podsFormat string
	prefix                 string // Ends the arguments of `ip address add`.
}

var (
	ipv4 = family{"192.0.2.1", "192.0.2.1%d", "10.244.%d.0/24", "/24"}
	ipv6 = family{"2001:db8::1", "2001:db8::1%d", "fd00:10:244:%d::/64", "/64 nodad"}
)

func (f family) host(n int) string { return fmt.Sprintf(f.hostFormat, n) }
func (f family) pods(n int) string { return fmt.Sprintf(f.podsFormat, n) }

// hubRules reject unroutable packets at once, because dropping them silently would stall CoreDNS for 30 s. A port in the set "cut" loses all
// traffic except neighbour discovery, so that its peers see timeouts and not "no route to host".
const hubRules = `
table inet hub {
	chain pre {
		type filter hook prerouting priority 0;
		ip daddr != { 192.0.2.0/24, 10.244.0.0/16 } meta l4proto tcp reject with tcp reset
		ip6 daddr != { 2001:db8::/64, fd00:10:244::/56 } meta l4proto tcp reject with tcp reset
	}
}
table bridge hub {
	set cut { type ifname; }
	chain silence {
		ether type arp accept
		icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } accept
		drop
	}
	chain pre { type filter hook prerouting priority 0; iifname @cut jump silence; }
	chain post { type filter hook postrouting priority 0; oifname @cut jump silence; }
}
`

func (s *Set) hubFile() string { return filepath.Join(s.dir, "hub.json") }

// startHub makes the bridge, in a network namespace that an idle process holds.
// The namespace has no link to the machine's, and needs no removal.
func (s *Set) startHub(ctx context.Context) error {
	// Without br_netfilter, replies from a Service's pod on the same host bypass kube-proxy's rules.
	if !exists("/proc/sys/net/bridge") {
		s.cache.logf("loading the kernel module br_netfilter")
		if _, err := runTool(tool(ctx, "modprobe", "br_netfilter")); err != nil {
			return err
		}
	}
	cmd := s.cache.debianTool(context.WithoutCancel(ctx), "/usr/bin/sleep", "infinity")
	cmd.SysProcAttr.Cloneflags = syscall.CLONE_NEWNET
	if _, err := startDaemon(cmd, s.hubFile(), s.config.Keep); err != nil {
		return err
	}
	links := "link set lo up\nlink add br0 address 02:00:00:00:00:01 type bridge mcast_snooping 0\nlink set br0 up\n"
	for _, f := range s.config.families() {
		links += fmt.Sprintf("address add %s%s dev br0\n", f.hub, f.prefix)
		for n := 1; n <= maxHosts; n++ {
			links += fmt.Sprintf("route add %s via %s\n", f.pods(n), f.host(n))
		}
	}
	return inNetwork(s.hubFile(), func() error {
		if err := setSysctls("ipv4/icmp_ratelimit=0", "ipv6/icmp/ratelimit=0",
			"ipv4/conf/all/send_redirects=0", "ipv4/conf/default/send_redirects=0",
			"bridge/bridge-nf-call-iptables=0", "bridge/bridge-nf-call-ip6tables=0"); err != nil {
			return err
		}
		if err := s.cache.ip(ctx, links); err != nil {
			return err
		}
		return s.cache.nft(ctx, hubRules)
	})
}

// plugIn links a host's new network namespace to the hub. Its MAC address is
// the same on every boot, so that its peers' neighbour tables stay right.
func (m *Machine) plugIn(ctx context.Context, initPID int) error {
	c := m.set.cache
	if err := inNetwork(m.set.hubFile(), func() error {
		return c.ip(ctx, fmt.Sprintf("link add %[1]s type veth peer eth0 address 02:00:00:00:00:1%d netns %d\nlink set %[1]s master br0 up\n",
			m.Name, m.n, initPID))
	}); err != nil {
		return err
	}
	links := "link set lo up\nlink set eth0 up\n"
	for _, f := range m.set.config.families() {
		links += fmt.Sprintf("address add %s%s dev eth0\nroute add default via %s\n", f.host(m.n), f.prefix, f.hub)
	}
	return inNetwork(m.initFile(), func() error {
		if err := setSysctls("bridge/bridge-nf-call-iptables=1", "bridge/bridge-nf-call-ip6tables=1"); err != nil {
			return err
		}
		return c.ip(ctx, links)
	})
}

// unplug removes the host's link, if it has one.
func (m *Machine) unplug(ctx context.Context) error {
	return inNetwork(m.set.hubFile(), func() error {
		if _, err := net.InterfaceByName(m.Name); err == nil {
			return m.set.cache.ip(ctx, "link delete "+m.Name+"\n")
		}
		return nil
	})
}

// SetConnected with false drops the host's packets in silence, both ways, until
// it is called with true. The setting outlasts a power cut.
func (m *Machine) SetConnected(ctx context.Context, connected bool) error {
	rules := fmt.Sprintf("add element bridge hub cut { %q }\n", m.Name)
	if connected {
		// Adding first makes it no error to reconnect a connected host.
		rules += fmt.Sprintf("delete element bridge hub cut { %q }\n", m.Name)
	}
	return inNetwork(m.set.hubFile(), func() error { return m.set.cache.nft(ctx, rules) })
}

// DialContext connects from inside the host. The address holds an IP, a host's
// name or "localhost"; the machine's resolver is never asked.
func (m *Machine) DialContext(ctx context.Context, network, address string) (conn net.Conn, err error) {
	if address, err = m.resolve(address); err != nil {
		return nil, err
	}
	err = inNetwork(m.initFile(), func() (err error) {
		conn, err = new(net.Dialer).DialContext(ctx, network, address)
		return err
	})
	return conn, err
}

// ListenTCP listens inside the host, until it is closed or the host loses power.
func (m *Machine) ListenTCP(address string) (l net.Listener, err error) {
	if address, err = m.resolve(address); err != nil {
		return nil, err
	}
	err = inNetwork(m.initFile(), func() (err error) {
		l, err = net.Listen("tcp", address)
		return err
	})
	return l, err
}

// resolve makes an address numeric. Package net then opens the socket on the
// calling thread, which is the one inside the namespace.
func (m *Machine) resolve(address string) (string, error) {
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		return "", err
	}
	if _, err := netip.ParseAddr(host); err == nil || host == "" {
		return address, nil
	}
	if host == "localhost" {
		return net.JoinHostPort("127.0.0.1", port), nil
	}
	for _, peer := range m.set.machines {
		if peer.Name == host {
			return net.JoinHostPort(peer.IP, port), nil
		}
	}
	return "", fmt.Errorf("the lab has no host named %q", host)
}

// inNetwork runs f on a thread in the network namespace of the daemon that file
// names. Sockets, sysctls and child processes that f makes belong there.
func inNetwork(file string, f func() error) error {
	d, alive := findDaemon(file)
	if !alive {
		return fmt.Errorf("%s is not running", filepath.Base(filepath.Dir(file)))
	}
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		home, err := os.Open("/proc/thread-self/ns/net")
		if err != nil {
			runtime.UnlockOSThread()
			result <- err
			return
		}
		defer func() { _ = home.Close() }()
		target, err := os.Open(fmt.Sprintf("/proc/%d/ns/net", d.PID))
		if err == nil {
			err = errors.Join(unix.Setns(int(target.Fd()), unix.CLONE_NEWNET), target.Close())
		}
		if err == nil {
			err = f()
		}
		// A thread that cannot return to its original namespace stays locked, and so ends with this goroutine.
		if unix.Setns(int(home.Fd()), unix.CLONE_NEWNET) == nil {
			runtime.UnlockOSThread()
		}
		result <- err
	}()
	return <-result
}

// setSysctls enables forwarding in the thread's network namespace, and applies further settings
// below net/. It skips the settings that the kernel lacks.
func setSysctls(settings ...string) error {
	for _, setting := range append(settings, "ipv4/ip_forward=1", "ipv6/conf/all/forwarding=1",
		"ipv6/conf/default/accept_dad=0", "ipv6/conf/eth0/accept_dad=0") {
		name, value, _ := strings.Cut(setting, "=")
		if err := os.WriteFile("/proc/sys/net/"+name, []byte(value), 0); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// ip and nft act on the calling thread's network namespace.
func (c *Cache) ip(ctx context.Context, script string) error {
	cmd := c.debianTool(ctx, "/usr/bin/ip", "-batch", "-")
	cmd.Stdin = strings.NewReader(script)
	out, err := cmd.CombinedOutput()
	return withOutput(cmd, out, err)
}

func (c *Cache) nft(ctx context.Context, script string) error {
	cmd := c.debianTool(ctx, "/usr/sbin/nft", script)
	out, err := cmd.CombinedOutput()
	return withOutput(cmd, out, err)
}
