//go:build linux

package e2e

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/kubeinit/kubeinit/test/lab"
)

func agentLog(t *testing.T, h *lab.Host) string {
	t.Helper()
	return h.Sh(t, `journalctl -o cat _SYSTEMD_INVOCATION_ID=$(systemctl show --value -p InvocationID kubeinit-agent)`)
}

func awaitAgentLog(t *testing.T, h *lab.Host, line string) {
	t.Helper()
	lab.Eventually(t, waitTimeout, "the agent to say "+line, func() error {
		if log := agentLog(t, h); !strings.Contains(log, line) {
			return errors.New(log)
		}
		return nil
	})
}

// pinTo has a worker's kubelet and kube-proxy use the first of the control planes, with the others ready to take over.
func pinTo(t *testing.T, worker *lab.Host, controlPlanes ...*lab.Host) {
	t.Helper()
	for _, other := range controlPlanes[1:] {
		worker.Run(t, "ip", "route", "add", "unreachable", other.IP)
	}
	worker.Run(t, "systemctl", "restart", "kubeinit-agent")
	awaitAgentLog(t, worker, controlPlanes[0].IP+":6443 is ready")
	awaitCommand(t, worker, "bash", "-c", `open=$(ss -Htnp state established dst 127.0.0.1:6444); [[ $open == *'"kubelet"'* && $open == *'"kube-proxy"'* ]]`)
	for _, other := range controlPlanes[1:] {
		worker.Run(t, "ip", "route", "del", "unreachable", other.IP)
	}
	for _, other := range controlPlanes[1:] {
		awaitAgentLog(t, worker, other.IP+":6443 is ready")
	}
}

// awaitReaction makes a pod and a Service through a control plane, and waits until a worker's kubelet and kube-proxy have acted on them.
func awaitReaction(t *testing.T, controlPlane, worker *lab.Host, name string) {
	t.Helper()
	controlPlane.WriteFile(t, "/root/probe.yaml", fmt.Sprintf(`{apiVersion: v1, kind: Service, metadata: {name: %[1]s}, spec: {ports: [{port: 80}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: %[1]s}, spec: {nodeName: %[2]s, containers: [{name: main, image: %[3]q, command: [echo, started]}], restartPolicy: Never}}
`, name, worker.Name, lab.BusyboxImage))
	awaitCommand(t, controlPlane, "kubectl", "--request-timeout=2s", "apply", "--server-side", "--validate=false", "-f", "/root/probe.yaml")
	// On their own, these clients drop a silent connection after 45 s, so the timeout here is shorter.
	worker.Run(t, "timeout", "35", "bash", "-c", `until compgen -G "/var/log/pods/default_$0_*" && iptables-save | grep -q "default/$0 "; do sleep 0.2; done`, name)
}

// TestLocalLoadBalancer fails the first of three control planes in four ways, under a worker that is using it.
func TestLocalLoadBalancer(t *testing.T) {
	lab.Full(t)
	hosts := lab.New(t).Hosts(t, 1, 2, 3, 4, 5)
	n1, n2, n3, n4, n5 := hosts[0], hosts[1], hosts[2], hosts[3], hosts[4]
	c, options := config{cluster: quickKeys}, []string{"--local-load-balancer", "--kubelet-serving-certs"}
	made := initCluster(t, n1, c, append(options, "--upload-certs")...)
	// The worker has to learn of the other two by itself.
	n4.Sh(t, made.JoinCommand)
	n2.Sh(t, made.ControlPlaneJoinCommand)
	n3.Sh(t, made.ControlPlaneJoinCommand)
	awaitHealthy(t, n1, n2, n3, n4)
	wantText(t, n1.Run(t, c.initCommand(t, n1, "kubeinit", options...)...), "Nothing was changed")
	wantText(t, n4.Sh(t, made.JoinCommand), "Nothing was changed")
	wantNoDrift(t, n1, n2, n4)
	awaitAgentLog(t, n4, n3.IP+":6443 is ready")
	awaitReady(t, n2, n4)
	readiness := func() string {
		return n2.Run(t, "kubectl", "get", "node", n4.Name, "-o", `jsonpath={range .status.conditions[?(@.type=="Ready")]}{.status} {.lastTransitionTime}{end}`)
	}
	since, clients := readiness(), pidOf(t, n4, "kubelet")+pidOf(t, n4, "kube-proxy")
	script := func(text string) func(testing.TB) { return func(t testing.TB) { n1.Sh(t, text) } }
	for _, failure := range []struct {
		name      string
		fail, fix func(testing.TB)
	}{
		{"killed", script("systemctl stop kubelet; pkill -KILL -x kube-apiserver"), script("systemctl start kubelet")},
		{"frozen", script("pkill -STOP -x kube-apiserver"), script("pkill -CONT -x kube-apiserver")},
		{"dropping-packets", n1.Disconnect, n1.Reconnect},
		{"unplugged", script("ip link set eth0 down"), n1.PowerOff},
	} {
		if !t.Run(failure.name, func(t *testing.T) {
			awaitHealthy(t, n1)
			pinTo(t, n4, n1, n2, n3)
			awaitReaction(t, n2, n4, "before-"+failure.name)
			failure.fail(t)
			start := time.Now()
			awaitReaction(t, n2, n4, failure.name)
			t.Logf("the kubelet and kube-proxy had acted %.1fs after the failure", time.Since(start).Seconds())
			awaitAgentLog(t, n4, n1.IP+":6443 has failed")
			failure.fix(t)
		}) {
			return
		}
	}
	steps(t,
		step{"the worker has stayed Ready, and the agents small", func(t *testing.T) {
			wantSame(t, "the Node's readiness", since, readiness())
			wantSame(t, "the kubelet and kube-proxy", clients, pidOf(t, n4, "kubelet")+pidOf(t, n4, "kube-proxy"))
			for _, h := range []*lab.Host{n2, n4} {
				size, err := strconv.Atoi(strings.TrimSpace(h.Sh(t, `ps -o rss= -p $(systemctl show --value -p MainPID kubeinit-agent)`)))
				if t.Logf("%s's agent holds %d MB", h.Name, size>>10); err != nil || size >= 40<<10 {
					t.Errorf("that is too much: %v", err)
				}
			}
		}},
		step{"it boots without the first", func(t *testing.T) {
			n4.PowerOff(t)
			n4.PowerOn(t)
			awaitHealthy(t, n4)
			awaitReaction(t, n2, n4, "rebooted")
		}},
		step{"a new one joins without the first", func(t *testing.T) {
			join := n3.Run(t, "kubeinit", "token", "create", "--print-join-command", "--node", n5.Name)
			wantText(t, join, n3.IP+":6443")
			wantRefusal(t, n5.Try(t, "bash", "-c", "cp /usr/local/bin/kubeinit /root/; /root/"+join), "[ERROR AgentProgram]")
			n5.Sh(t, join)
			awaitHealthy(t, n5)
			awaitReaction(t, n2, n5, "joined")
			wantText(t, awaitCommand(t, n2, "kubectl", "logs", "--follow", "joined"), "started")
		}},
		step{"the first is replaced", func(t *testing.T) {
			awaitCommand(t, n3, "kubeinit", "node", "remove", n1.Name)
			n1.PowerOn(t)
			n1.Run(t, "kubeinit", "reset", "--force", "--ignore-preflight-errors=EtcdQuorum")
			n1.Sh(t, n3.Run(t, "kubeinit", "token", "create", "--control-plane"))
			awaitMembers(t, n1, "n1=ok n2=ok n3=ok")
		}},
		step{"doctor misses it, and reset removes it", func(t *testing.T) {
			n5.Run(t, "systemctl", "stop", "kubeinit-agent")
			wantText(t, examine(t, n5).result("Agent"), "failed", "kubeinit-agent.service is not running")
			n5.Run(t, "systemctl", "start", "kubeinit-agent")
			resetHost(t, n5)
			wantSame(t, "the agent's units", "", n5.Sh(t, "find /etc/systemd -name '*kubeinit*'; ss -Htl src :6444"))
		}},
	)
}
