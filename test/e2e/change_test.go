//go:build linux

package e2e

import (
	"strings"
	"testing"

	"github.com/kubeinit/kubeinit/test/lab"
)

// difference is what diff and apply print with -o json.
type difference struct {
	Changes      []struct{ Action, What, Diff string }
	LostEdits    []struct{ What string }
	PendingNodes []string
}

func (d difference) restarts() (components []string) {
	for _, change := range d.Changes {
		if component, restarted := strings.CutPrefix(change.What, "restart "); restarted {
			components = append(components, component)
		}
	}
	return components
}

// applyCommand writes the configuration to the host, and returns the apply that reads it.
func (c config) applyCommand(t *testing.T, h *lab.Host, flags ...string) []string {
	t.Helper()
	h.WriteFile(t, configPath, c.String())
	return append([]string{"kubeinit", "apply", "--yes", "--config", configPath}, flags...)
}

func wantNoDrift(t *testing.T, hosts ...*lab.Host) {
	t.Helper()
	for _, h := range hosts {
		if r := h.Try(t, "kubeinit", "diff"); r.ExitCode != 0 || r.Stdout != "" {
			t.Fatalf("diff on %s exits %d with:\n%s%s", h.Name, r.ExitCode, r.Stdout, r.Stderr)
		}
	}
}

func storedConfig(t *testing.T, h *lab.Host) string {
	t.Helper()
	return h.Run(t, "kubectl", "-n", "kube-system", "get", "configmap", "kubeadm-config", "kubelet-config", "kube-proxy", "-o", "jsonpath={.items[*].data}")
}

// pidOf returns a component's PID, which shows whether it has restarted.
func pidOf(t *testing.T, h *lab.Host, program string) string {
	t.Helper()
	return h.Run(t, "pgrep", "-f", "^(/usr/(local/)?bin/)?"+program+" ")
}

// killAfter kills a command a moment after it has printed a text.
func killAfter(t *testing.T, h *lab.Host, text string, command ...string) {
	t.Helper()
	p := h.Start(t, command...)
	awaitText(t, p, text)
	kill(p)
}

func kubeletDocument(settings string) string {
	return "\n---\napiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n" + settings
}

// TestChange takes a cluster that kubeadm made through diff and apply.
func TestChange(t *testing.T) {
	hosts := lab.New(t).Hosts(t, 1, 2)
	n1, n2 := hosts[0], hosts[1]
	base := config{cluster: quickKeys}
	n1.Run(t, base.initCommand(t, n1, "kubeadm")...)
	n2.Sh(t, n1.Run(t, "kubeinit", "token", "create", "--print-join-command"))
	awaitHealthy(t, n1, n2)
	stored := storedConfig(t, n1)
	const scheduler = "/etc/kubernetes/manifests/kube-scheduler.yaml"
	steps(t,
		step{"the same configuration changes nothing", func(t *testing.T) {
			before := hostState(t, n1)
			wantNoDrift(t, n1, n2)
			wantText(t, n1.Run(t, base.applyCommand(t, n1)...), "Nothing was changed")
			wantUnchanged(t, n1, before)
		}},
		step{"what cannot change is refused", func(t *testing.T) {
			before := hostState(t, n1)
			wantRefusal(t, n1.Try(t, config{cluster: quickKeys, services: "10.100.0.0/16"}.applyCommand(t, n1)...), "networking.serviceSubnet is 10.96.0.0/12", "every Service keeps")
			wantRefusal(t, n1.Try(t, config{cluster: quickKeys + "controlPlaneEndpoint: n2"}.applyCommand(t, n1)...), "must reach the API server")
			config{cluster: quickKeys + "apiServer: {certSANs: [api.example.com]}"}.applyCommand(t, n1)
			wantRefusal(t, n1.Try(t, "kubeinit", "apply", "--config", configPath), "the answer was not y")
			shown := n1.Try(t, "kubeinit", "diff", "--config", configPath)
			if wantText(t, shown.Stdout, "+name: api.example.com", "ConfigMap kube-system/kubeadm-config"); shown.ExitCode != 1 || strings.Contains(shown.Stdout, "restart") {
				t.Errorf("diff exits %d with:\n%s", shown.ExitCode, shown.Stdout)
			}
			wantSame(t, "diff's exit code in trouble", 2, n1.Try(t, "kubeinit", "diff", "--config", "/nowhere").ExitCode)
			wantUnchanged(t, n1, before)
		}},
		step{"a hand edit is shown first", func(t *testing.T) {
			n1.Sh(t, `sed 's/^    - --leader-elect=true/&\n    - --v=3/' `+scheduler+` >/etc/kubernetes/edited; mv /etc/kubernetes/edited `+scheduler)
			wantMatch(t, `\AEdited by hand, and would be lost: `+scheduler+`\n- +- --v=3\n`, n1.Try(t, "kubeinit", "diff").Stdout)
			kept := config{cluster: quickKeys + "scheduler: {extraArgs: [{name: v, value: '3'}]}"}
			wantSame(t, "the edits that a configuration with them loses", 0, len(decode[difference](t, n1.Run(t, kept.applyCommand(t, n1, "--dry-run", "-o", "json")...)).LostEdits))
			wantSame(t, "the restarts", []string{"kube-scheduler"}, decode[difference](t, n1.Run(t, "kubeinit", "apply", "-y", "-o", "json")).restarts())
			wantNoDrift(t, n1)
		}},
		step{"a bad flag is rolled back", func(t *testing.T) {
			manifest := n1.ReadFile(t, "/etc/kubernetes/manifests/kube-apiserver.yaml")
			bad := config{cluster: quickKeys + "apiServer: {extraArgs: [{name: no-such-flag, value: x}]}"}
			wantRefusal(t, n1.Try(t, bad.applyCommand(t, n1)...), "unknown flag: --no-such-flag", "kube-apiserver was rolled back", "The configuration is not stored")
			wantSame(t, "the manifest", manifest, n1.ReadFile(t, "/etc/kubernetes/manifests/kube-apiserver.yaml"))
			wantSame(t, "the stored configuration", stored, storedConfig(t, n1))
		}},
		step{"so are bad settings of the kubelet and kube-proxy", func(t *testing.T) {
			wantRefusal(t, n1.Try(t, config{cluster: quickKeys, proxy: kubeletDocument("maxPods: -1")}.applyCommand(t, n1)...), "maxPods", "kubelet was rolled back")
			other := pidOf(t, n2, "kube-proxy")
			wantRefusal(t, n1.Try(t, config{cluster: quickKeys, proxy: "featureGates: {NoSuchGate: true}"}.applyCommand(t, n1)...), "NoSuchGate", "kube-proxy was rolled back")
			wantSame(t, "the worker's kube-proxy", other, pidOf(t, n2, "kube-proxy"))
			wantSame(t, "the stored configuration", stored, storedConfig(t, n1))
			wantNoDrift(t, n1)
		}},
		step{"an endpoint, a volume, a patch and settings", func(t *testing.T) {
			n1.WriteFile(t, "/root/patches/kube-scheduler.yaml", "metadata: {labels: {patched: 'yes'}}")
			changed := config{
				cluster: quickKeys + "controlPlaneEndpoint: n1\nscheduler: {extraVolumes: [{name: extra, hostPath: /srv, mountPath: /srv}]}",
				proxy:   "metricsBindAddress: 127.0.0.1:10300" + kubeletDocument("maxPods: 77"),
			}
			server := pidOf(t, n1, "kube-apiserver")
			apply := changed.applyCommand(t, n1, "--patches", "/root/patches", "-o", "json")
			killAfter(t, n1, "[control-plane] restart kube-scheduler", apply...)
			result := decode[difference](t, n1.Run(t, apply...))
			wantSame(t, "the restarts", []string{"kubelet", "kube-proxy"}, result.restarts())
			wantSame(t, "the nodes that need it", []string{"n2"}, result.PendingNodes)
			wantSame(t, "the API server", server, pidOf(t, n1, "kube-apiserver"))
			wantText(t, n1.ReadFile(t, scheduler), "patched", "/srv")
			wantText(t, n1.Run(t, "kubeinit", "token", "create", "--print-join-command"), " n1:6443 ")
			wantText(t, n1.Run(t, "kubectl", "-n", "kube-public", "get", "configmap", "cluster-info", "-o", "yaml"), "https://n1:6443")

			wantSame(t, "the worker's restarts", []string{"kubelet"}, decode[difference](t, n2.Run(t, "kubeinit", "apply", "-y", "-o", "json")).restarts())
			wantText(t, n2.ReadFile(t, "/etc/kubernetes/kubelet.conf"), "https://n1:6443")
			awaitCommand(t, n1, "kubectl", "wait", "--for=jsonpath={.status.capacity.pods}=77", "node/n1", "node/n2")
			awaitCommand(t, n2, "curl", "-sf", "http://127.0.0.1:10300/proxyMode")
			wantNoDrift(t, n1, n2)
			wantSame(t, "the nodes that need it", 0, len(decode[difference](t, n1.Run(t, "kubeinit", "diff", "-o", "json")).PendingNodes))
		}},
	)
}

// threeControlPlanes sets up hosts 1 to 3 as control planes behind a load balancer on host 9, and returns them with init's result.
func threeControlPlanes(t *testing.T, l *lab.Lab, flags ...string) ([]*lab.Host, nodeResult) {
	t.Helper()
	hosts := l.Hosts(t, 1, 2, 3, 9)
	startLoadBalancer(t, hosts[3], hosts[0].IP, hosts[1].IP, hosts[2].IP)
	made := initCluster(t, hosts[0], config{cluster: balanced}, append(flags, "--upload-certs")...)
	for _, h := range hosts[1:3] {
		h.Run(t, joinWith("kubeinit", made.ControlPlaneJoinCommand)...)
	}
	return hosts[:3], made
}

const balanced = quickKeys + "controlPlaneEndpoint: 192.0.2.19\n"

// TestApplyOnThree changes three control planes, two of them at once, under a client that keeps writing.
func TestApplyOnThree(t *testing.T) {
	lab.Full(t)
	hosts, _ := threeControlPlanes(t, lab.New(t), "--encrypt-secrets")
	n1, n2, n3 := hosts[0], hosts[1], hosts[2]
	n1.Run(t, "kubectl", "create", "secret", "generic", "shared", "--from-literal=word=plain")
	stop := keepWriting(t, hosts)
	changed := config{cluster: balanced + "apiServer: {certSANs: [api.example.com], extraArgs: [{name: event-ttl, value: 2h}]}"}
	first := decode[difference](t, n1.Run(t, changed.applyCommand(t, n1, "-o", "json")...))
	wantSame(t, "the restarts", []string{"kube-apiserver"}, first.restarts())
	wantSame(t, "the nodes that need it", []string{"n2", "n3"}, first.PendingNodes)
	second, third := n2.Start(t, "kubeinit", "apply", "--yes"), n3.Start(t, "kubeinit", "apply", "--yes")
	wantSuccess(t, second.Wait())
	wantSuccess(t, third.Wait())
	wantText(t, second.Output()+third.Output(), "is restarting a component")
	stop()
	for _, h := range hosts {
		wantText(t, h.Run(t, "pgrep", "-af", "^kube-apiserver "), "--event-ttl=2h")
		// The encryption key for Secrets was copied with the CAs, and stays although the file does not mention it.
		wantText(t, h.Run(t, "kubectl", "--server", "https://"+h.IP+":6443", "--tls-server-name", "api.example.com", "get", "secret", "shared", "-o", "yaml"), "cGxhaW4=")
	}
	wantNoDrift(t, hosts...)
	n3.PowerOff(t)
	wantText(t, n1.Try(t, config{cluster: changed.cluster + "\netcd: {local: {extraArgs: [{name: log-level, value: warn}]}}"}.applyCommand(t, n1)...).Stderr, "would cost etcd its quorum, since n3")
	wantNoDrift(t, n1)
}
