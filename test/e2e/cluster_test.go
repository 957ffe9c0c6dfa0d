//go:build linux

package e2e

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kubeinit/kubeinit/test/lab"
)

// This file holds what the cluster tests share.

const (
	configPath = "/root/cluster.yaml"
	// waitTimeout limits a wait for something that must happen. It is not a measure of speed.
	waitTimeout = 3 * time.Minute
)

// config is a cluster's configuration file.
type config struct {
	// These are YAML, added at the top level of the InitConfiguration, the ClusterConfiguration
	// and the KubeProxyConfiguration.
	init, cluster, proxy string
	// pods and services default to IPv4 ranges.
	pods, services string
	// version defaults to the lab's.
	version string
}

func (c config) String() string {
	return fmt.Sprintf(`apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
%s
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: %s
networking: {podSubnet: %q, serviceSubnet: %q}
%s
---
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
conntrack: {maxPerCore: 0}
%s
`, c.init, cmp.Or(c.version, lab.KubernetesVersion), cmp.Or(c.pods, "10.244.0.0/16"), cmp.Or(c.services, "10.96.0.0/12"), c.cluster, c.proxy)
}

// initCommand writes the configuration to the host, and returns the init that reads it.
func (c config) initCommand(t *testing.T, h *lab.Host, tool string, flags ...string) []string {
	t.Helper()
	h.WriteFile(t, configPath, c.String())
	return append([]string{tool, "init", "--config", configPath}, flags...)
}

// nodeResult is what init and join print with -o json.
type nodeResult struct {
	Node, Endpoint, Token                string
	CACertHashes                         []string
	JoinCommand, ControlPlaneJoinCommand string
	Changes                              []struct{ Phase, Action, What string }
	Phases                               []struct {
		Name    string
		Seconds float64
	}
}

func decode[T any](t *testing.T, text string) T {
	t.Helper()
	var value T
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		t.Fatalf("%v in:\n%s", err, text)
	}
	return value
}

// initCluster runs kubeinit init.
func initCluster(t *testing.T, h *lab.Host, c config, flags ...string) nodeResult {
	t.Helper()
	return decode[nodeResult](t, h.Run(t, c.initCommand(t, h, "kubeinit", append(flags, "-o", "json")...)...))
}

// joinWith returns a printed join command as another tool's, with more flags.
func joinWith(tool, printed string, flags ...string) []string {
	return slices.Concat([]string{tool}, strings.Fields(printed)[1:], flags)
}

func wantText(t *testing.T, text string, fragments ...string) {
	t.Helper()
	for _, fragment := range fragments {
		if !strings.Contains(text, fragment) {
			t.Fatalf("%q is missing from:\n%s", fragment, text)
		}
	}
}

func wantSuccess(t *testing.T, r lab.Result) {
	t.Helper()
	if r.ExitCode != 0 {
		t.Fatalf("exit code %d:\n%s%s", r.ExitCode, r.Stdout, r.Stderr)
	}
}

// wantRefusal checks that a command has stopped by itself, with a message that holds the fragments.
func wantRefusal(t *testing.T, r lab.Result, fragments ...string) {
	t.Helper()
	if r.ExitCode != 1 || strings.Contains(r.Stderr, "gave up after") {
		t.Fatalf("want a refusal, got exit code %d:\n%s%s", r.ExitCode, r.Stdout, r.Stderr)
	}
	wantText(t, r.Stderr, fragments...)
	t.Logf("refused after %.1fs", r.Elapsed.Seconds())
}

// awaitText returns once a command has printed the fragments. It must still be running then.
func awaitText(t *testing.T, p *lab.Process, fragments ...string) {
	t.Helper()
	awaitTextWithin(t, p, waitTimeout, fragments...)
}

func awaitTextWithin(t *testing.T, p *lab.Process, limit time.Duration, fragments ...string) {
	t.Helper()
	start := time.Now()
	for slices.ContainsFunc(fragments, func(fragment string) bool { return !strings.Contains(p.Output(), fragment) }) {
		select {
		case <-p.Done():
			t.Fatalf("the command has ended, and should be waiting with %q:\n%s", fragments, p.Output())
		case <-time.After(5 * time.Millisecond):
		}
		if time.Since(start) > limit {
			t.Fatalf("%q is missing from:\n%s", fragments, p.Output())
		}
	}
	t.Logf("said %q after %.1fs", fragments[0], time.Since(start).Seconds())
}

// awaitCommand repeats a command until it succeeds, and returns what it printed then.
func awaitCommand(t *testing.T, h *lab.Host, args ...string) (stdout string) {
	t.Helper()
	lab.Eventually(t, waitTimeout, strings.Join(args, " "), func() error {
		r := h.Try(t, args...)
		if stdout = r.Stdout; r.ExitCode != 0 {
			time.Sleep(300 * time.Millisecond)
			return errors.New(r.Stdout + r.Stderr)
		}
		return nil
	})
	return stdout
}

func awaitReady(t *testing.T, controlPlane *lab.Host, nodes ...*lab.Host) {
	t.Helper()
	for _, node := range nodes {
		awaitCommand(t, controlPlane, "kubectl", "wait", "--for=condition=Ready", "node/"+node.Name)
	}
}

const workload = `apiVersion: v1
kind: Pod
metadata: {name: web, labels: {app: web}}
spec:
  nodeName: %[2]s
  terminationGracePeriodSeconds: 0
  containers:
  - {name: web, image: %[1]s, command: [sh, -c, 'echo serving; echo hello >/tmp/index.html; exec httpd -f -p 8080 -h /tmp']}
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec: {ipFamilyPolicy: PreferDualStack, selector: {app: web}, ports: [{port: 80, targetPort: 8080}]}
---
apiVersion: v1
kind: Pod
metadata: {name: client}
spec:
  nodeName: %[3]s
  terminationGracePeriodSeconds: 0
  containers:
  - {name: client, image: %[1]s, command: [sleep, inf]}
`

// checkTraffic has a pod on client reach a Service on server by name and by each of its addresses,
// which it returns. It uses kubectl exec and logs.
func checkTraffic(t *testing.T, controlPlane, server, client *lab.Host) []string {
	t.Helper()
	controlPlane.WriteFile(t, "/root/workload.yaml", fmt.Sprintf(workload, lab.BusyboxImage, server.Name, client.Name))
	awaitCommand(t, controlPlane, "kubectl", "apply", "-f", "/root/workload.yaml")
	addresses := strings.Fields(controlPlane.Run(t, "kubectl", "get", "service", "web", "-o", "jsonpath={.spec.clusterIPs[*]}"))
	for _, target := range append([]string{"web.default.svc.cluster.local"}, addresses...) {
		if strings.Contains(target, ":") {
			target = "[" + target + "]"
		}
		wantText(t, awaitCommand(t, controlPlane, "kubectl", "exec", "client", "--", "timeout", "5", "wget", "-qO-", "http://"+target), "hello")
	}
	wantText(t, controlPlane.Run(t, "kubectl", "logs", "web"), "serving")
	controlPlane.Run(t, "kubectl", "delete", "-f", "/root/workload.yaml")
	return addresses
}

// hostState returns a fingerprint that changes with any write to a node's files, and any restart of its kubelet or static pods.
func hostState(t *testing.T, h *lab.Host) string {
	t.Helper()
	return h.Sh(t, `find /etc/kubernetes /var/lib/kubeinit /var/lib/kubelet/*.yaml /var/lib/kubelet/*.env -type f -printf '%p %i %m %T@\n' 2>/dev/null | sort
systemctl show --property=InvocationID kubelet
grep -sxE 'etcd|kube-(apiserver|controller|scheduler)' /proc/[0-9]*/comm || true`)
}

func wantUnchanged(t *testing.T, h *lab.Host, before string) {
	t.Helper()
	if after := hostState(t, h); after != before {
		t.Fatalf("%s has changed from:\n%s\nto:\n%s", h.Name, before, after)
	}
}

// wantUntouched checks that nothing has been written to a host.
func wantUntouched(t *testing.T, h *lab.Host) {
	t.Helper()
	if files := h.Sh(t, `find /etc/kubernetes /var/lib/kubeinit /var/lib/kubelet /var/lib/etcd -type f 2>/dev/null || true`); files != "" {
		t.Fatalf("%s has these files:\n%s", h.Name, files)
	}
}

// resetHost resets a host, and checks that no key and no pod is left.
func resetHost(t *testing.T, h *lab.Host, flags ...string) {
	t.Helper()
	h.Run(t, append([]string{"kubeinit", "reset", "--force"}, flags...)...)
	wantUntouched(t, h)
	if tasks := h.Run(t, "ctr", "--namespace", "k8s.io", "tasks", "list", "--quiet"); tasks != "" {
		t.Fatalf("%s still runs:\n%s", h.Name, tasks)
	}
}

// doctorReport is what doctor prints with -o json.
type doctorReport struct {
	Role    string
	Healthy bool
	Checks  []struct{ Area, Name, Status, Detail string }
}

func examine(t *testing.T, h *lab.Host) doctorReport {
	t.Helper()
	r := h.Try(t, "kubeinit", "doctor", "-o", "json")
	report := decode[doctorReport](t, r.Stdout)
	if report.Healthy != (r.ExitCode == 0) {
		t.Fatalf("doctor exits %d with:\n%s", r.ExitCode, r.Stdout)
	}
	return report
}

// result returns a check's status and detail, as in "failed: the cause".
func (r doctorReport) result(name string) string {
	for _, check := range r.Checks {
		if check.Name == name {
			return check.Status + ": " + check.Detail
		}
	}
	return "no check " + name
}

// members returns the names of etcd's members, each with its status.
func (r doctorReport) members() string {
	var members []string
	for _, check := range r.Checks {
		if name, isMember := strings.CutPrefix(check.Name, "Member-"); isMember {
			members = append(members, name+"="+check.Status)
		}
	}
	return strings.Join(members, " ")
}

func awaitMembers(t *testing.T, h *lab.Host, want string) {
	t.Helper()
	lab.Eventually(t, waitTimeout, "etcd's members to be "+want, func() error {
		if report := examine(t, h); report.members() != want {
			return fmt.Errorf("they are %s; quorum %s", report.members(), report.result("Quorum"))
		}
		return nil
	})
}

func awaitHealthy(t *testing.T, hosts ...*lab.Host) {
	t.Helper()
	for _, h := range hosts {
		awaitCommand(t, h, "kubeinit", "doctor")
	}
}
