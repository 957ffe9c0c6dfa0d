package host

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	utilnet "k8s.io/apimachinery/pkg/util/net"
)

type machine struct{ probes *http.Client }

func newMachine() machine {
	// Connections are kept: a handshake for each probe would take CPU from a starting control plane.
	return machine{&http.Client{Timeout: 3 * time.Second, Transport: &http.Transport{TLSClientConfig: &tls.Config{InsecureSkipVerify: true}}}}
}

func (machine) Hostname() (string, error) { return os.Hostname() }
func (machine) CPUs() int                 { return runtime.NumCPU() }
func (machine) Privileged() bool          { return os.Geteuid() == 0 }
func (machine) Environ() []string         { return os.Environ() }
func (machine) Now() time.Time            { return time.Now() }

func (machine) HasProgram(name string) bool {
	_, err := exec.LookPath(name)
	return err == nil
}

func (machine) DefaultAddress(preferred netip.Addr) (netip.Addr, error) {
	ip, err := utilnet.ResolveBindAddress(preferred.AsSlice())
	address, _ := netip.AddrFromSlice(ip)
	return address.Unmap(), err
}

// SourceAddress asks the routing table, and sends nothing. It returns the zero address if there is no route.
func (machine) SourceAddress(to netip.Addr) netip.Addr {
	if !to.IsValid() {
		return netip.Addr{}
	}
	connection, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(to, 1)))
	if err != nil {
		return netip.Addr{}
	}
	defer func() { _ = connection.Close() }()
	return connection.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap()
}

func (machine) HasAddress(address netip.Addr) bool {
	listener, err := net.Listen("tcp", netip.AddrPortFrom(address, 0).String())
	return err == nil && listener.Close() == nil
}

func (m machine) OwnsAddress(address netip.Addr) bool {
	return slices.Contains(m.InterfaceAddresses(), address.Unmap().WithZone(""))
}

func (machine) InterfaceAddresses() (addresses []netip.Addr) {
	assigned, _ := net.InterfaceAddrs()
	for _, each := range assigned {
		if subnet, err := netip.ParsePrefix(each.String()); err == nil {
			addresses = append(addresses, subnet.Addr())
		}
	}
	return addresses
}

func (machine) KubeletVersion(ctx context.Context) (string, error) {
	output, err := run(ctx, "kubelet", "--version")
	return strings.TrimPrefix(strings.TrimSpace(output), "Kubernetes "), err
}

func (machine) PortHolder(port int) *Process {
	listener, err := net.Listen("tcp", ":"+strconv.Itoa(port))
	if err == nil {
		_ = listener.Close()
	}
	if !errors.Is(err, syscall.EADDRINUSE) {
		return nil
	}
	sockets := listeningSockets(port)
	descriptors, _ := filepath.Glob("/proc/[0-9]*/fd/*")
	for _, descriptor := range descriptors {
		if target, _ := os.Readlink(descriptor); sockets[target] {
			dir := filepath.Dir(filepath.Dir(descriptor))
			pid, _ := strconv.Atoi(filepath.Base(dir))
			// comm is cut to 15 characters, which is too few for kube-controller-manager.
			commandLine, _ := os.ReadFile(filepath.Join(dir, "cmdline"))
			program, _, _ := strings.Cut(string(commandLine), "\x00")
			program, _, _ = strings.Cut(program, " ")
			return &Process{PID: pid, Name: filepath.Base(program)}
		}
	}
	return &Process{}
}

// listeningSockets returns the sockets on a port, named as /proc/PID/fd links to them. See proc_net(5).
func listeningSockets(port int) map[string]bool {
	const localAddress, state, inode, listening = 1, 3, 9, "0A"
	sockets := map[string]bool{}
	for _, table := range []string{"/proc/net/tcp", "/proc/net/tcp6"} {
		data, _ := os.ReadFile(table)
		for line := range strings.Lines(string(data)) {
			f := strings.Fields(line)
			if len(f) > inode && f[state] == listening && strings.HasSuffix(f[localAddress], fmt.Sprintf(":%04X", port)) {
				sockets["socket:["+f[inode]+"]"] = true
			}
		}
	}
	return sockets
}

// StatusError is a health URL's answer other than 200.
type StatusError struct {
	URL  string
	Code int
	// Failing lists the checks that a Kubernetes component names as failing.
	Failing []string
}

func (e *StatusError) Error() string {
	text := fmt.Sprintf("%s answers %d", e.URL, e.Code)
	if len(e.Failing) > 0 {
		text += " (" + strings.Join(e.Failing[:min(len(e.Failing), 3)], ", ") + ")"
	}
	return text
}

func (m machine) Probe(ctx context.Context, address string) error {
	code, body, err := m.get(ctx, address)
	if err != nil || code == http.StatusOK {
		return err
	}
	return &StatusError{URL: address, Code: code, Failing: checksMarked("[-]", body)}
}

func (m machine) passedChecks(ctx context.Context, address string) []string {
	_, body, _ := m.get(ctx, address+"?verbose") // No answer lists no check.
	return checksMarked("[+]", body)
}

func (m machine) get(ctx context.Context, address string) (code int, body string, err error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return 0, "", err
	}
	response, err := m.probes.Do(request)
	if urlError, ok := errors.AsType[*url.Error](err); ok {
		return 0, "", fmt.Errorf("%s does not answer: %w", address, urlError.Err)
	}
	if err != nil {
		return 0, "", err
	}
	defer func() { _ = response.Body.Close() }()
	text, _ := io.ReadAll(io.LimitReader(response.Body, 16<<10))
	return response.StatusCode, string(text), nil
}

func checksMarked(mark, body string) (names []string) {
	for line := range strings.Lines(body) {
		if check, marked := strings.CutPrefix(line, mark); marked {
			name, _, _ := strings.Cut(check, " ")
			names = append(names, name)
		}
	}
	return names
}

func (machine) Executable() (string, error) {
	self, err := os.Executable()
	// The cluster commands plan with an upload, and carry out the plan once that is installed.
	if dir, name := filepath.Split(self); strings.HasPrefix(name, ".kubeinit-") {
		self = dir + "kubeinit"
	}
	return self, err
}
