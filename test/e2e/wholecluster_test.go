//go:build linux

package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/test/lab"
)

// TestClusterThroughABastion creates and resets a control plane, and a worker that is reached through it. sudo requires a password.
func TestClusterThroughABastion(t *testing.T) {
	hosts := lab.New(t).Hosts(t, 1, 2, 9)
	n1, n2, w := hosts[0], hosts[1], newWorkstation(t, hosts[2])
	w.admit(t, "ALL=(ALL) ALL", n1, n2)
	n2.Run(t, "iptables", "-A", "INPUT", "-s", w.IP, "-j", "REJECT")
	w.WriteFile(t, "/home/alice/password", sudoPassword+"\r\n")
	write := func(t *testing.T, entries ...string) {
		w.WriteFile(t, clusterFile, config{cluster: quickKeys}.String()+hostsDocument(append([]string{entryOf(n1, "control-plane")}, entries...)...))
	}
	worker := func(fields ...string) string {
		return entryOf(n2, "worker", append(fields, "ssh: {proxyJump: ops@"+n1.IP+"}")...)
	}
	steps(t,
		step{"refusals change nothing", func(t *testing.T) {
			write(t, worker())
			wantRefusal(t, w.try(t, "apply", "--yes"), "--accept-new-host-keys")
			wantRefusal(t, w.try(t, "apply", "--yes", "--accept-new-host-keys"), "--sudo-password-file")
			w.flags = []string{"--sudo-password-file", "/home/alice/password"}
			identity := n2.ReadFile(t, "/etc/machine-id")
			n2.WriteFile(t, "/etc/machine-id", n1.ReadFile(t, "/etc/machine-id"))
			wantRefusal(t, w.try(t, "apply", "--yes", "--accept-new-host-keys"), "[ERROR Clones]", "the same machine ID")
			n2.WriteFile(t, "/etc/machine-id", identity)
			wantRefusal(t, w.try(t, "apply"), "the answer was not y")
			diff := w.try(t, "diff")
			wantSame(t, "diff's exit code", 1, diff.ExitCode)
			wantText(t, diff.Stdout, "begin a new cluster on n1", "join n2 as a worker")
			wantUntouched(t, n1)
			wantUntouched(t, n2)
		}},
		step{"apply, with a second operator and a kill", func(t *testing.T) {
			write(t, worker("labels: {tier: web}", "taints: [{key: reserved, effect: PreferNoSchedule}]", "kubeletExtraArgs: [{name: max-pods, value: '50'}]"))
			first := w.Start(t, w.command("apply", "--yes")...)
			awaitText(t, first, "[n1] begin a new cluster")
			wantRefusal(t, w.try(t, "apply", "--yes"), "the cluster is held by alice on "+w.Name)
			awaitText(t, first, "[n2] [kubelet-start]")
			kill(first)
			wantSame(t, "the hosts", "n1=Changed n2=Changed", w.change(t, "apply"))
			w.wantSettled(t)
			wantSame(t, "the hosts", "n1=Unchanged n2=Unchanged", w.change(t, "apply"))
			wantSame(t, "the hosts", "n1=Ready n2=Ready", states(decode[output.ClusterStatus](t, w.run(t, "status", "-o", "json")).Hosts))
			wantSame(t, "the tokens", "", n1.Run(t, "kubeinit", "token", "list", "-o", "jsonpath={.token}"))
			n2.WriteFile(t, "/root/alice.conf", w.run(t, "kubeconfig"))
			wantSame(t, "the worker", "web reserved 50", n2.Run(t, "kubectl", "--kubeconfig=/root/alice.conf", "get", "node", "n2", "-o",
				"jsonpath={.metadata.labels.tier} {.spec.taints[*].key} {.status.capacity.pods}"))
		}},
		step{"what leaves a host's entry leaves its node", func(t *testing.T) {
			write(t, worker())
			wantText(t, w.try(t, "diff").Stdout, "kubeadm-flags.env (n2)", "--max-pods=50")
			wantSame(t, "the hosts", "n1=Unchanged n2=Changed", w.change(t, "apply"))
			wantSame(t, "the label and the taint", "", n1.Run(t, "kubectl", "get", "node", "n2", "-o", "jsonpath={.metadata.labels.tier}{.spec.taints[?(@.key=='reserved')]}"))
			wantSame(t, "the plan", "", w.run(t, "diff"))
		}},
		step{"removal needs --prune", func(t *testing.T) {
			n2.Run(t, "iptables", "-D", "INPUT", "-s", w.IP, "-j", "REJECT")
			write(t)
			wantSame(t, "the hosts", "n1=Unchanged n2=Unlisted", w.change(t, "apply"))
			wantSame(t, "the hosts", "n1=Unchanged n2=Removed", w.change(t, "apply", "--prune"))
			wantUntouched(t, n2)
			wantSame(t, "the Nodes", "node/n1\n", n1.Run(t, "kubectl", "get", "nodes", "-o", "name"))
		}},
		step{"reset", func(t *testing.T) {
			wantSame(t, "the hosts", "n1=Changed", w.change(t, "reset"))
			wantUntouched(t, n1)
		}},
	)
}

// TestClusterAdoptsKubeadms takes over a cluster that kubeadm made, renews it, and takes it back to a backup in place.
func TestClusterAdoptsKubeadms(t *testing.T) {
	lab.Full(t)
	hosts := lab.New(t).Hosts(t, 1, 2, 3, 9)
	n1, n2, stranger, w := hosts[0], hosts[1], hosts[2], newWorkstation(t, hosts[3])
	w.admit(t, "ALL=(ALL) NOPASSWD: ALL", n1, n2, stranger)
	w.flags = []string{"--accept-new-host-keys"}
	c := config{cluster: quickKeys}
	n1.Run(t, c.initCommand(t, n1, "kubeadm")...)
	n2.Sh(t, n1.Run(t, "kubeadm", "token", "create", "--print-join-command"))
	file := c.String() + hostsDocument(entryOf(n1, "control-plane"), entryOf(n2, "worker"))
	steps(t,
		step{"a host of another cluster is refused", func(t *testing.T) {
			stranger.Run(t, c.initCommand(t, stranger, "kubeadm")...)
			w.WriteFile(t, clusterFile, file+entryOf(stranger, "control-plane"))
			wantRefusal(t, w.try(t, "apply", "--yes"), "n3 (192.0.2.13) is a node of another cluster")
			stranger.PowerOff(t)
			wantRefusal(t, w.try(t, "apply", "--yes"), "192.0.2.13 cannot be reached")
		}},
		step{"adopting restarts nothing", func(t *testing.T) {
			w.WriteFile(t, clusterFile, file)
			awaitReady(t, n1, n1, n2)
			before, workerBefore := hostState(t, n1), hostState(t, n2)
			w.change(t, "apply")
			wantUnchanged(t, n1, before)
			wantUnchanged(t, n2, workerBefore)
			w.wantSettled(t)
		}},
		step{"renew", func(t *testing.T) {
			const path = "/etc/kubernetes/pki/apiserver.crt"
			before := n1.ReadFile(t, path)
			wantSame(t, "the hosts", "n1=Unchanged n2=Unchanged", w.change(t, "renew", "--if-expiring", "30d"))
			if w.change(t, "renew"); n1.ReadFile(t, path) == before {
				t.Fatal("the certificate is the old one")
			}
		}},
		step{"restore in place", func(t *testing.T) {
			w.run(t, "backup", "/home/alice/cluster.tar.gz")
			n1.Run(t, "kubectl", "create", "configmap", "later")
			w.change(t, "restore", "/home/alice/cluster.tar.gz")
			wantSame(t, "what came after the backup", "", n1.Run(t, "kubectl", "get", "configmap", "later", "--ignore-not-found"))
			w.wantSettled(t)
		}},
	)
}

// guardedWorkload has a pod on each of two workers, and a PodDisruptionBudget that lets neither be evicted.
const guardedWorkload = `apiVersion: apps/v1
kind: Deployment
metadata: {name: guarded}
spec:
  replicas: 2
  selector: {matchLabels: {app: guarded}}
  template:
    metadata: {labels: {app: guarded}}
    spec:
      terminationGracePeriodSeconds: 0
      affinity: {podAntiAffinity: {requiredDuringSchedulingIgnoredDuringExecution: [{topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: guarded}}}]}}
      containers: [{name: main, image: %s, command: [sleep, inf]}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: both}
spec: {minAvailable: 2, selector: {matchLabels: {app: guarded}}}
`

// keepWritingAcrossCAs is keepWriting for a client that outlasts a CA: it has a service account's token, and trusts any server.
func keepWritingAcrossCAs(t *testing.T, hosts []*lab.Host) (stop func()) {
	hosts[0].Run(t, "kubectl", "create", "rolebinding", "writer", "--clusterrole=edit", "--serviceaccount=default:default")
	token := hosts[0].Run(t, "kubectl", "create", "token", "default", "--duration=2h")
	var clients []corev1client.ConfigMapInterface
	for _, h := range hosts {
		core, err := corev1client.NewForConfig(&rest.Config{
			Host: "https://" + h.IP + ":6443", BearerToken: strings.TrimSpace(token), Dial: h.DialContext, QPS: -1, TLSClientConfig: rest.TLSClientConfig{Insecure: true},
		})
		orFatal(t, err)
		clients = append(clients, core.ConfigMaps("default"))
	}
	awaitCommand(t, hosts[0], "kubectl", "auth", "can-i", "create", "configmaps", "--as=system:serviceaccount:default:default")
	return keepWritingThrough(t, hosts[0], clients)
}

// wholeCluster is the file of three control planes and two workers, and the workstation that applies it.
type wholeCluster struct {
	*workstation
	config                 config
	controlPlanes, workers []*lab.Host
}

func newWholeCluster(t *testing.T, l *lab.Lab, c config) *wholeCluster {
	hosts := l.Hosts(t, 1, 2, 3, 4, 5, 9)
	w := &wholeCluster{workstation: newWorkstation(t, hosts[5]), config: c, controlPlanes: hosts[:3], workers: hosts[3:5]}
	w.admit(t, "ALL=(ALL) NOPASSWD: ALL", hosts[:5]...)
	w.flags = []string{"--accept-new-host-keys"}
	w.WriteFile(t, "/home/alice/tokens.csv", hidden+",static-user,1,system:masters\n")
	w.WriteFile(t, "/home/alice/addons/guarded.yaml", fmt.Sprintf(guardedWorkload, lab.BusyboxImage))
	w.write(t)
	return w
}

func (w *wholeCluster) write(t *testing.T) {
	t.Helper()
	var entries []string
	for _, h := range w.controlPlanes {
		entries = append(entries, entryOf(h, "control-plane"))
	}
	for _, h := range w.workers {
		entries = append(entries, entryOf(h, "worker"))
	}
	settings := "virtualIP: " + virtualIP + "\nencryptSecrets: true\naddons: [addons/]\nfiles: [{flag: token-auth-file, source: tokens.csv}]"
	w.WriteFile(t, clusterFile, w.config.String()+settingsDocument(settings)+hostsDocument(entries...))
}

// TestWholeCluster runs a cluster of five from one file, with the workstation killed in each change, and then restores it onto fresh hosts.
func TestWholeCluster(t *testing.T) {
	lab.Full(t)
	c := config{cluster: quickKeys, proxy: anyCgroupVersion}
	var archive string
	if !t.Run("its life", func(t *testing.T) { c, archive = testWholeLife(t, c) }) {
		return
	}
	t.Run("restored onto fresh hosts", func(t *testing.T) {
		w := newWholeCluster(t, lab.NewAt(t, c.version, lab.Containerd2()), c)
		w.WriteFile(t, "/home/alice/cluster.tar.gz", archive)
		w.change(t, "restore", "/home/alice/cluster.tar.gz", "--prune")
		w.wantSettled(t)
		n1 := w.controlPlanes[0]
		awaitMembers(t, n1, "n1=ok n2=ok n3=ok")
		wantSecretReadable(t, n1)
		checkTraffic(t, n1, w.workers[0], w.workers[1])
	})
}

// testWholeLife runs the cluster through its changes, and returns the final configuration and a backup.
func testWholeLife(t *testing.T, c config) (_ config, archive string) {
	const restartOnSecond = "[n2] [control-plane] restart kube-apiserver"
	next := nextVersion()
	images, l := lab.RegistryAt(t, next), lab.New(t, lab.Containerd2())
	w := newWholeCluster(t, l, c)
	n1, all := w.controlPlanes[0], slices.Concat(w.controlPlanes, w.workers)
	wantSame(t, "the hosts", "n1=Changed n2=Changed n3=Changed n4=Changed n5=Changed", w.change(t, "apply"))
	w.wantSettled(t)
	n1.Run(t, "kubectl", "create", "secret", "generic", "probe", "--from-literal=text="+hidden)
	stopServing, stopWriting := keepServing(t, n1, w.workers[1]), keepWritingAcrossCAs(t, w.controlPlanes)
	steps(t,
		step{"a flag", func(t *testing.T) {
			w.config.cluster += "apiServer: {extraArgs: [{name: event-ttl, value: 2h}]}"
			w.write(t)
			// The workstation is disconnected before the kill, so the hosts do not notice it and have to let the lock expire.
			p := w.runUntil(t, restartOnSecond, "apply")
			w.Disconnect(t)
			kill(p)
			awaitCommand(t, n1, "bash", "-c", "! pgrep -f '[c]luster remote hold'")
			w.Reconnect(t)
			w.change(t, "apply")
			for _, h := range w.controlPlanes {
				wantText(t, h.Run(t, "pgrep", "-af", "^kube-apiserver "), "--event-ttl=2h")
			}
			w.wantSettled(t)
		}},
		step{"a CA rotation", func(t *testing.T) {
			before := n1.ReadFile(t, "/etc/kubernetes/pki/ca.crt")
			kill(w.runUntil(t, restartOnSecond, "rotate-ca"))
			w.change(t, "rotate-ca")
			for _, h := range all {
				if ca := h.ReadFile(t, "/etc/kubernetes/pki/ca.crt"); strings.Contains(ca, before) || strings.Count(ca, "BEGIN") != 1 {
					t.Fatalf("%s trusts:\n%s", h.Name, ca)
				}
			}
			w.wantSettled(t)
		}},
		step{"an upgrade", func(t *testing.T) {
			pullImages(t, images, next, all...)
			w.config.version = next
			w.write(t)
			// The node's command outlives the workstation's, unless it is killed too.
			kill(w.runUntil(t, restartOnSecond, "apply"))
			w.controlPlanes[1].Run(t, "pkill", "-KILL", "-f", "^/usr/local/bin/kubeinit upgrade ")
			w.change(t, "apply")
			for _, h := range w.controlPlanes {
				wantText(t, h.ReadFile(t, "/etc/kubernetes/manifests/kube-apiserver.yaml"), "kube-apiserver:"+next)
			}
			w.wantSettled(t)
			stopServing()
		}},
		step{"new kubelets, with a drain that is blocked", func(t *testing.T) {
			for _, h := range all {
				installProgram(t, h, next, "kubelet")
			}
			blocked := w.try(t, "apply", "--yes", "--drain-timeout=30s", "-o", "json")
			failure := decode[output.Error](t, blocked.Stdout)
			wantSame(t, "the reason, in "+failure.Cause, output.ReasonDrainBlocked, failure.Reason)
			wantText(t, failure.Cause, "the pod default/guarded-", "the PodDisruptionBudget both")
			wantSame(t, "the hosts", "n1=Changed n2=Changed n3=Changed n4=Failed n5=Pending", states(failure.Hosts))
			w.WriteFile(t, "/home/alice/addons/guarded.yaml", strings.Replace(fmt.Sprintf(guardedWorkload, lab.BusyboxImage), "minAvailable: 2", "minAvailable: 1", 1))
			w.change(t, "apply")
			wantSame(t, "the kubelets, and any cordon", strings.Repeat(next+" ", len(all)),
				n1.Run(t, "kubectl", "get", "nodes", "-o", "jsonpath={range .items[*]}{.status.nodeInfo.kubeletVersion}{.spec.unschedulable} {end}"))
			w.wantSettled(t)
		}},
		step{"a dead control plane is replaced", func(t *testing.T) {
			n6 := l.Host(t, 6)
			installProgram(t, n6, next, "kubelet")
			pullImages(t, images, next, n6)
			w.admit(t, "ALL=(ALL) NOPASSWD: ALL", n6)
			stopWriting()
			w.controlPlanes[2].PowerOff(t)
			wantRefusal(t, w.try(t, "apply", "--yes"), "192.0.2.13 cannot be reached")
			w.controlPlanes[2] = n6
			w.write(t)
			wantText(t, w.change(t, "apply", "--prune"), "n6=Changed", "n3=Removed")
			awaitMembers(t, n1, "n1=ok n2=ok n6=ok")
			w.wantSettled(t)
		}},
		step{"a backup", func(t *testing.T) {
			saved := decode[output.Backup](t, w.run(t, "backup", "/home/alice/backups/", "-o", "json"))
			wantSame(t, "its mode", "600\n", w.Run(t, "stat", "-c", "%a", saved.Path))
			n1.Run(t, "test", "!", "-e", "/var/lib/kubeinit/transfer")
			archive = w.ReadFile(t, saved.Path)
		}},
	)
	return w.config, archive
}
