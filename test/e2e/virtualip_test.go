//go:build linux

package e2e

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"testing"
	"time"

	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/kubeinit/kubeinit/test/lab"
)

// holdings tracks when each host has held an address, from the kernel's notifications. All hosts share a clock.
type holdings struct {
	address  string
	monitors map[*lab.Host]*lab.Process
	// cut holds when a host lost its power, which its kernel cannot report.
	cut map[*lab.Host]time.Time
}

func followHoldings(t *testing.T, address string, hosts ...*lab.Host) *holdings {
	h := &holdings{address: address, monitors: map[*lab.Host]*lab.Process{}, cut: map[*lab.Host]time.Time{}}
	for _, host := range hosts {
		h.monitors[host] = host.Start(t, "env", "TZ=UTC", "ip", "-oneline", "-tshort", "monitor", "address")
	}
	return h
}

// wantOneAtATime fails if two hosts have had the address at once, or if it has moved fewer times than it should have.
func (h *holdings) wantOneAtATime(t *testing.T, moves int) {
	t.Helper()
	type change struct {
		at   time.Time
		host string
		has  bool
	}
	var changes []change
	line := regexp.MustCompile(`(?m)^\[(\S+)\] (Deleted )?.* inet6? ` + regexp.QuoteMeta(h.address) + `/`)
	for host, monitor := range h.monitors {
		for _, match := range line.FindAllStringSubmatch(monitor.Output(), -1) {
			at, err := time.Parse("2006-01-02T15:04:05.999999", match[1])
			orFatal(t, err)
			changes = append(changes, change{at, host.Name, match[2] == ""})
		}
		if at, cut := h.cut[host]; cut {
			changes = append(changes, change{at, host.Name, false})
		}
	}
	slices.SortFunc(changes, func(a, b change) int { return a.at.Compare(b.at) })
	var holder string
	var since time.Time
	for _, c := range changes {
		switch {
		case c.has && holder != "" && holder != c.host:
			t.Fatalf("at %s, %s took the address while %s had it", c.at, c.host, holder)
		case c.has && holder == "":
			if holder = c.host; !since.IsZero() {
				moves--
				t.Logf("%s has the address, which nobody had for %.2fs", holder, c.at.Sub(since).Seconds())
			}
		case !c.has && holder == c.host:
			holder, since = "", c.at
		}
	}
	if moves > 0 {
		t.Fatalf("%d moves of the address were not seen", moves)
	}
}

// awaitHolder waits until one of the hosts has the address, and returns that host and the others.
func awaitHolder(t *testing.T, address string, hosts ...*lab.Host) (holder *lab.Host, others []*lab.Host) {
	t.Helper()
	lab.Eventually(t, waitTimeout, "a host to have "+address, func() error {
		i := slices.IndexFunc(hosts, func(h *lab.Host) bool { return h.Run(t, "ip", "-o", "address", "show", "to", address) != "" })
		if i < 0 {
			return errors.New("none has")
		}
		holder, others = hosts[i], slices.Delete(slices.Clone(hosts), i, i+1)
		return nil
	})
	return holder, others
}

// writeThrough starts a client on a host outside the cluster, with a control plane's admin.conf as it is.
func writeThrough(t *testing.T, outside, controlPlane *lab.Host) (w *writer, awaitWrites func(*testing.T)) {
	config, err := clientcmd.RESTConfigFromKubeConfig([]byte(controlPlane.ReadFile(t, "/etc/kubernetes/admin.conf")))
	orFatal(t, err)
	config.Dial, config.QPS = outside.DialContext, -1
	core, err := corev1client.NewForConfig(config)
	orFatal(t, err)
	w = startWriter(t, core.ConfigMaps("default"))
	return w, func(t *testing.T) {
		t.Helper()
		wanted := len(w.written()) + 20
		lab.Eventually(t, waitTimeout, "more writes through the virtual IP", func() error {
			if count := len(w.written()); count < wanted {
				return fmt.Errorf("%d of %d", count, wanted)
			}
			return nil
		})
	}
}

// TestVirtualIP fails the holder of the address in each way, under a client outside the cluster.
func TestVirtualIP(t *testing.T) {
	lab.Full(t)
	all := lab.New(t).Hosts(t, 1, 2, 3, 9)
	n1, controlPlanes, outside := all[0], all[:3], all[3]
	initWith := func(address string) lab.Result {
		n1.WriteFile(t, configPath, config{cluster: quickKeys}.String()+settingsDocument("virtualIP: "+address))
		return n1.Try(t, "kubeinit", "init", "--config", configPath)
	}
	wantRefusal(t, initWith(outside.IP), "[ERROR VirtualIP]", "is in use")
	wantRefusal(t, initWith("198.51.100.7"), "[ERROR VirtualIP]", "outside this host's subnets")
	wantUntouched(t, n1)
	held := followHoldings(t, virtualIP, controlPlanes...)
	wantSuccess(t, initWith(virtualIP))
	for _, h := range controlPlanes[1:] {
		h.Sh(t, n1.Run(t, "kubeinit", "token", "create", "--control-plane"))
	}
	w, awaitWrites := writeThrough(t, outside, n1)
	script := func(text string) func(*lab.Host, testing.TB) {
		return func(h *lab.Host, t testing.TB) { h.Sh(t, text) }
	}
	failures := []struct {
		name      string
		fail, fix func(*lab.Host, testing.TB)
	}{
		{"restarted", script("kubeinit certs renew apiserver-etcd-client --restart"), script("true")},
		{"its API server is killed", script("pkill -KILL -x kube-apiserver"), script("true")},
		{"its agent hangs", script("systemctl kill --signal=STOP kubeinit-agent"), script("systemctl kill --signal=CONT kubeinit-agent")},
		{"its etcd hangs", script("pkill -STOP -x etcd"), script("pkill -CONT -x etcd")},
		{"partitioned", (*lab.Host).Disconnect, (*lab.Host).Reconnect},
		{"powered off", func(h *lab.Host, t testing.TB) {
			h.PowerOff(t)
			held.cut[h] = time.Now()
		}, nil},
	}
	for _, failure := range failures {
		if !t.Run(failure.name, func(t *testing.T) {
			awaitHealthy(t, controlPlanes...)
			holder, others := awaitHolder(t, virtualIP, controlPlanes...)
			failure.fail(holder, t)
			awaitHolder(t, virtualIP, others...)
			if awaitWrites(t); failure.fix != nil {
				failure.fix(holder, t)
			} else {
				controlPlanes = others
			}
		}) {
			return
		}
	}
	w.stop()
	wantPresent(t, controlPlanes[0], w.written())
	held.wantOneAtATime(t, len(failures))
}

// TestVirtualIPv6 has the holder leave the cluster.
func TestVirtualIPv6(t *testing.T) {
	lab.Full(t)
	const address = "2001:db8::100"
	all := lab.New(t, lab.IPv6Only()).Hosts(t, 1, 2, 9)
	n1, n2, outside := all[0], all[1], all[2]
	initWith := func(address string, flags ...string) lab.Result {
		n1.WriteFile(t, configPath, config{pods: "fd00:10:244::/56", services: "fd00:10:96::/112", cluster: quickKeys}.String()+settingsDocument("virtualIP: "+address))
		return n1.Try(t, append([]string{"kubeinit", "init", "--config", configPath}, flags...)...)
	}
	wantRefusal(t, initWith(outside.IP), "is in use")
	wantRefusal(t, initWith(address), "--node-ip")
	held := followHoldings(t, address, n1, n2)
	wantSuccess(t, initWith(address, "--node-ip", n1.IP))
	n2.Run(t, joinWith("kubeinit", n1.Run(t, "kubeinit", "token", "create", "--control-plane"), "--node-ip", n2.IP)...)
	awaitHealthy(t, n1, n2)
	w, awaitWrites := writeThrough(t, outside, n1)
	awaitWrites(t)
	holder, others := awaitHolder(t, address, n1, n2)
	resetHost(t, holder)
	awaitWrites(t)
	w.stop()
	wantPresent(t, others[0], w.written())
	held.wantOneAtATime(t, 1)
}
