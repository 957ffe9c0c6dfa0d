//go:build linux

package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/kubeinit/kubeinit/test/lab"
)

const fixedToken = "abcdef.0123456789abcdef"

// cluster is a control plane and a worker that subtests share, with a spare host that they leave reset.
type cluster struct {
	controlPlane, worker, spare *lab.Host
	config                      config
	made                        nodeResult
}

// TestCluster follows one cluster from its dry run to its reset.
func TestCluster(t *testing.T) {
	hosts := lab.New(t).Hosts(t, 1, 2, 3)
	c := &cluster{controlPlane: hosts[0], worker: hosts[1], spare: hosts[2]}
	c.config = config{init: "bootstrapTokens: [{token: " + fixedToken + "}]", cluster: "controlPlaneEndpoint: " + c.controlPlane.IP}
	if !t.Run("init and join", c.testCreation) {
		return
	}
	t.Run("DNS, Service, logs and exec", func(t *testing.T) { checkTraffic(t, c.controlPlane, c.controlPlane, c.worker) })
	t.Run("second run", c.testSecondRun)
	t.Run("foreign commands", c.testForeignCommands)
	t.Run("doctor", c.testDoctor)
	t.Run("bundle", c.testBundle)
	t.Run("token commands", c.testTokenCommands)
	t.Run("token lifetime", c.testTokenLifetime)
	t.Run("token library", c.testTokenLibrary)
	t.Run("examples", c.testExamples)
	t.Run("bound token", c.testBoundToken)
	t.Run("certificate by CSR", c.testUserByCSR)
	t.Run("refused joins", c.testRefusedJoins)
	t.Run("file discovery", c.testFileDiscovery)
	t.Run("kubelet arguments stay text", c.testKubeletArguments)
	t.Run("kubeadm joins", c.testKubeadmJoins)
	t.Run("reset with a hanging shim", c.testHangingShim)
	t.Run("reset", c.testReset)
	t.Run("init again, phase by phase", c.testPhaseByPhase)
}

func changesOf(r nodeResult) []string {
	var changes []string
	for _, change := range r.Changes {
		changes = append(changes, change.Phase+": "+change.Action+" "+change.What)
	}
	return slices.Sorted(slices.Values(changes))
}

func (c *cluster) testCreation(t *testing.T) {
	n1 := c.controlPlane
	dryRun := c.config.initCommand(t, n1, "kubeinit", "--dry-run")
	n1.Sh(t, "cp "+configPath+" /tmp/cluster.yaml")
	unprivileged := n1.Try(t, "setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups", "kubeinit", "init", "--config", "/tmp/cluster.yaml", "--dry-run")
	wantSuccess(t, unprivileged)
	wantText(t, unprivileged.Stderr, "would create /etc/kubernetes/pki/ca.crt", "would create DaemonSet kube-system/kube-proxy")
	planned := decode[nodeResult](t, n1.Run(t, append(dryRun, "-o", "json")...))
	wantUntouched(t, n1)

	early := c.worker.Start(t, "kubeinit", "join", n1.IP+":6443", "--token", fixedToken, "--discovery-token-unsafe-skip-ca-verification")
	awaitText(t, early, "waiting for the cluster at "+n1.IP, "connection refused")
	run := n1.Try(t, c.config.initCommand(t, n1, "kubeinit", "-o", "json")...)
	wantSuccess(t, run)
	c.made = decode[nodeResult](t, run.Stdout)
	if diff := cmp.Diff(changesOf(planned), changesOf(c.made)); diff != "" {
		t.Errorf("the dry run (-) and the real run (+) differ:\n%s", diff)
	}
	wantSuccess(t, early.Wait())
	n1.Run(t, "kubectl", "get", "node", c.worker.Name)
	if strings.Contains(run.Stderr+early.Output(), "0123456789abcdef") {
		t.Errorf("the token is in the progress:\n%s%s", run.Stderr, early.Output())
	}
	pin := n1.Sh(t, `openssl x509 -pubkey -noout -in /etc/kubernetes/pki/ca.crt | openssl pkey -pubin -outform der | sha256sum | cut -c1-64`)
	if want := fmt.Sprintf("kubeinit join %s:6443 --token %s --discovery-token-ca-cert-hash sha256:%s", n1.IP, fixedToken, strings.TrimSpace(pin)); c.made.JoinCommand != want {
		t.Errorf("the join command is %q, want %q", c.made.JoinCommand, want)
	}
	awaitReady(t, n1, n1, c.worker)
}

func (c *cluster) objectVersions(t *testing.T) string {
	t.Helper()
	return c.controlPlane.Run(t, "kubectl", "get", "--all-namespaces", "secrets,configmaps,roles,rolebindings,clusterrolebindings,services",
		"-o", "custom-columns=NAME:.metadata.name,VERSION:.metadata.resourceVersion")
}

func (c *cluster) testSecondRun(t *testing.T) {
	n1 := c.controlPlane
	first, worker, objects := hostState(t, n1), hostState(t, c.worker), c.objectVersions(t)
	wantText(t, n1.Run(t, c.config.initCommand(t, n1, "kubeinit")...), "Nothing was changed", "--token "+fixedToken)
	wantText(t, c.worker.Run(t, joinWith("kubeinit", c.made.JoinCommand)...), "Nothing was changed")
	wantRefusal(t, n1.Try(t, c.config.initCommand(t, n1, "kubeinit", "--apiserver-cert-extra-sans", "api.example.com")...),
		"the configuration differs", "SAN api.example.com is missing")
	wantUnchanged(t, n1, first)
	wantUnchanged(t, c.worker, worker)
	if diff := cmp.Diff(objects, c.objectVersions(t)); diff != "" {
		t.Errorf("the cluster's objects have changed:\n%s", diff)
	}
}

func (c *cluster) testForeignCommands(t *testing.T) {
	before := hostState(t, c.worker)
	wantRefusal(t, c.worker.Try(t, c.config.initCommand(t, c.worker, "kubeinit")...), "this host has joined a cluster")
	otherPin := strings.Replace(c.made.JoinCommand, c.made.CACertHashes[0], wrongPin, 1)
	wantRefusal(t, c.worker.Try(t, joinWith("kubeinit", otherPin)...), "a node of another cluster")
	wantUnchanged(t, c.worker, before)
}

// testKubeletArguments checks that a kubelet argument with special characters survives systemd's parsing of the environment file.
func (c *cluster) testKubeletArguments(t *testing.T) {
	const value = "a b\"c'd\\e$HOME`f`%n"
	c.spare.WriteFile(t, "/root/join.yaml", fmt.Sprintf(`apiVersion: kubeadm.k8s.io/v1beta4
kind: JoinConfiguration
nodeRegistration: {name: Worker-A, kubeletExtraArgs: [{name: provider-id, value: %q}]}
discovery:
  bootstrapToken: {apiServerEndpoint: %q, token: %s, caCertHashes: [%q, %q]}
`, value, c.made.Endpoint, fixedToken, wrongPin, c.made.CACertHashes[0]))
	c.spare.Run(t, "kubeinit", "join", "--config", "/root/join.yaml")
	if got := c.controlPlane.Run(t, "kubectl", "get", "node", "worker-a", "-o", "jsonpath={.spec.providerID}"); got != value {
		t.Errorf("the kubelet was given %q, want %q", got, value)
	}
	c.leave(t, "worker-a")
}

// leave takes the spare host out of the cluster.
func (c *cluster) leave(t *testing.T, name string) {
	t.Helper()
	resetHost(t, c.spare)
	c.controlPlane.Run(t, "kubectl", "delete", "node", name)
}

func (c *cluster) testKubeadmJoins(t *testing.T) {
	n1, n3 := c.controlPlane, c.spare
	n3.Run(t, joinWith("kubeadm", c.made.JoinCommand)...)
	awaitReady(t, n1, n3)
	c.leave(t, n3.Name)

	n3.Run(t, joinWith("kubeadm", n1.Run(t, "kubeinit", "token", "create", "--control-plane"))...)
	awaitMembers(t, n1, "n1=ok n3=ok")
	awaitHealthy(t, n3)
	wantText(t, n3.Run(t, "kubectl", "--server", "https://"+n3.IP+":6443", "get", "nodes"), "n3")
	c.leave(t, n3.Name)
	awaitMembers(t, n1, "n1=ok")
}

// testHangingShim stops a shim with SIGSTOP, to stand for one that hangs because the kubelet was stopped while its pod started.
func (c *cluster) testHangingShim(t *testing.T) {
	n3 := c.spare
	n3.Run(t, joinWith("kubeinit", c.made.JoinCommand)...)
	awaitCommand(t, n3, "sh", "-c", "grep -qsx kube-proxy /proc/[0-9]*/comm")
	n3.Sh(t, `kill -STOP $(grep -lsx containerd-shim /proc/[0-9]*/comm | cut -d/ -f3)`)
	n3.Run(t, "ctr", "--namespace", "k8s.io", "run", "--detach", "--null-io", lab.BusyboxImage, "no-pod", "sleep", "3600")

	reset := n3.Try(t, "kubeinit", "reset", "--force")
	wantSuccess(t, reset)
	wantText(t, reset.Stderr, "leftover containerd shims")
	if strings.Contains(reset.Stderr, "may be left running") || reset.Elapsed > 30*time.Second {
		t.Errorf("reset took %s:\n%s", reset.Elapsed, reset.Stderr)
	}
	if left := n3.Run(t, "ctr", "--namespace", "k8s.io", "containers", "list", "--quiet"); left != "no-pod\n" {
		t.Errorf("want only the container that is no pod's, got:\n%s", left)
	}
	if left := n3.Sh(t, `grep -hsxE 'containerd-shim|runc.*|pause|kube-proxy|sleep' /proc/[0-9]*/comm | sort`); left != "containerd-shim\nsleep\n" {
		t.Errorf("want only the processes of the container that is no pod's, got:\n%s", left)
	}
	n3.Sh(t, "ctr --namespace k8s.io tasks delete --force no-pod; ctr --namespace k8s.io containers delete no-pod")
	c.leave(t, n3.Name)
}

func (c *cluster) testReset(t *testing.T) {
	n2 := c.worker
	before := hostState(t, n2)
	wantRefusal(t, n2.Try(t, "sh", "-c", "echo n | kubeinit reset"), "[y/N]", "nothing was changed")
	n2.Run(t, "kubeinit", "reset", "--dry-run")
	wantUnchanged(t, n2, before)

	// A process in a mount keeps it from being unmounted.
	n2.Sh(t, `mkdir -p /srv/volume /var/lib/kubelet/plugins/volume; echo precious >/srv/volume/data; mount --bind /srv/volume /var/lib/kubelet/plugins/volume`)
	user := n2.Start(t, "sh", "-c", "cd /var/lib/kubelet/plugins/volume; echo inside; exec sleep inf")
	awaitText(t, user, "inside")
	wantRefusal(t, n2.Try(t, "kubeinit", "reset", "--force"), "still mounted", "/var/lib/kubelet/plugins/volume")
	kill(user)
	wantText(t, n2.Sh(t, "echo y | kubeinit reset"), "Left as they were", "/etc/cni/net.d")
	wantText(t, n2.ReadFile(t, "/srv/volume/data"), "precious")
	// This simulates a sandbox whose creation was interrupted when the kubelet stopped, and which the CRI does not list.
	n2.Run(t, "ctr", "--namespace", "k8s.io", "run", "--detach", "--null-io", "--label", "io.cri-containerd.kind=sandbox", lab.BusyboxImage, "unlisted", "sleep", "3600")

	resetHost(t, n2)
	resetHost(t, c.controlPlane)
}

func (c *cluster) testPhaseByPhase(t *testing.T) {
	n1 := c.controlPlane
	n1.WriteFile(t, configPath, c.config.String())
	var printed string
	for _, phase := range []string{
		"preflight", "certs all", "kubeconfig all", "etcd local", "control-plane all", "kubelet-start", "wait-control-plane", "upload-config all",
		"upload-certs", "mark-control-plane", "bootstrap-token", "kubelet-finalize all", "addon all", "show-join-command",
	} {
		printed = n1.Sh(t, "kubeinit init phase "+phase+" --config "+configPath)
	}
	if strings.Contains(printed, c.made.CACertHashes[0]) {
		t.Error("the new cluster has the old CA")
	}
	wantText(t, n1.Run(t, "kubeinit", "init", "--config", configPath), "Nothing was changed")
	_, join, _ := strings.Cut(printed[strings.Index(printed, "To add a worker"):], "kubeinit join")
	for _, phase := range []string{"preflight", "kubelet-start"} {
		c.worker.Sh(t, "kubeinit join phase "+phase+join)
	}
	checkTraffic(t, n1, n1, c.worker)
}
