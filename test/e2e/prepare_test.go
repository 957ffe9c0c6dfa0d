//go:build linux

package e2e

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"path"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/test/lab"
)

// mirror serves lab.Mirror on a host. While the field kubelet is set, its content replaces every kubelet
// binary, and the checksum is kubeletSum or else that of the content.
type mirror struct {
	url                 string
	kubelet, kubeletSum atomic.Pointer[string]
}

func serveMirror(t *testing.T, h *lab.Host, files http.Handler) *mirror {
	listener := h.Listen(t, h.IP+":0")
	m := &mirror{url: "http://" + listener.Addr().String()}
	go func() {
		_ = http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			switch name, kubelet, sum := path.Base(r.URL.Path), m.kubelet.Load(), m.kubeletSum.Load(); {
			case kubelet != nil && name == "kubelet":
				_, _ = fmt.Fprint(w, *kubelet)
			case sum != nil && name == "kubelet.sha256":
				_, _ = fmt.Fprint(w, *sum)
			case kubelet != nil && name == "kubelet.sha256":
				_, _ = fmt.Fprintf(w, "%x", sha256.Sum256([]byte(*kubelet)))
			default:
				files.ServeHTTP(w, r)
			}
		}))
	}()
	return m
}

func (m *mirror) flags() []string {
	return []string{"--kubernetes-mirror", m.url, "--github-mirror", m.url, "--registry-mirror", m.url}
}

func (m *mirror) settings() string {
	return fmt.Sprintf("prepare: {kubernetesMirror: '%s', githubMirror: '%[1]s', registryMirrors: {_default: ['%[1]s']}, extraImages: [%s]}", m.url, lab.BusyboxImage)
}

// preparedFiles lists what node prepare may write.
func preparedFiles(t *testing.T, h *lab.Host) string {
	return h.Sh(t, `find /usr/local /opt /etc/containerd /etc/systemd/system /etc/sysctl.d /etc/modules-load.d -type f ! -name '*kubeinit-*' -printf '%p %i\n' 2>/dev/null | sort`)
}

func nextVersion() string {
	return lab.Versions()[slices.Index(lab.Versions(), lab.KubernetesVersion)+1]
}

// TestPrepareOneHost takes a bare host to a node by hand, and upgrades its kubelet.
func TestPrepareOneHost(t *testing.T) {
	lab.Full(t)
	files, hosts := lab.Mirror(t, lab.KubernetesVersion, nextVersion()), lab.New(t).Hosts(t, 1, 2)
	bare, packaged := hosts[0], hosts[1]
	m, network := serveMirror(t, packaged, files), bare.ReadFile(t, "/etc/cni/net.d/10-lab.conflist")
	prepare := append([]string{"kubeinit", "node", "prepare"}, m.flags()...)
	c := config{cluster: quickKeys, proxy: anyCgroupVersion}
	bare.Strip(t)
	steps(t,
		step{"init and join name the fix", func(t *testing.T) {
			wantRefusal(t, bare.Try(t, c.initCommand(t, bare, "kubeinit")...), "`kubeinit node prepare`")
			wantRefusal(t, bare.Try(t, "kubeinit", "join", "192.0.2.12:6443", "--token=abcdef.0123456789abcdef", "--discovery-token-unsafe-skip-ca-verification"), "`kubeinit node prepare`")
		}},
		step{"a dry run, a refusal and a wrong checksum install nothing", func(t *testing.T) {
			before := preparedFiles(t, bare)
			wantText(t, bare.Run(t, append(prepare, "--dry-run")...), "install kubelet 1.34.3 in /usr/local/bin", "turn on net.ipv4.ip_forward", "start containerd")
			wantRefusal(t, bare.Try(t, prepare...), "the answer was not y")
			m.kubeletSum.Store(new(strings.Repeat("0", 64)))
			wantRefusal(t, bare.Try(t, append(prepare, "--yes")...), "kubelet 1.34.3", "its checksum is")
			m.kubeletSum.Store(nil)
			wantSame(t, "the files", before, preparedFiles(t, bare))
		}},
		step{"a second run changes nothing", func(t *testing.T) {
			bare.Run(t, append(prepare, "--yes")...)
			before := preparedFiles(t, bare)
			wantSame(t, "changed", false, decode[output.PrepareResult](t, bare.Run(t, append(prepare, "-o", "json")...)).Changed)
			wantText(t, bare.Run(t, "kubeinit", "node", "prepare"), "nothing to do")
			wantSame(t, "the files", before, preparedFiles(t, bare))
			wantSame(t, "the downloads", "", bare.Run(t, "find", "/var/cache/kubeinit", "-type", "f"))
		}},
		step{"it is a node", func(t *testing.T) {
			bare.WriteFile(t, "/etc/cni/net.d/10-lab.conflist", network)
			initCluster(t, bare, c)
			checkTraffic(t, bare, bare, bare)
			wantText(t, bare.Run(t, "crictl", "ps"), "kube-apiserver")
			awaitHealthy(t, bare)
		}},
		step{"its kubelet follows an upgrade", func(t *testing.T) {
			wantRefusal(t, bare.Try(t, append(prepare, "--yes", "--kubernetes-version", nextVersion())...), "[ERROR KubeletVersion]", "run `kubeinit upgrade` first")
			bare.Run(t, "kubeinit", "upgrade", "apply", "--yes", nextVersion())
			bare.Run(t, append(prepare, "--yes")...)
			wantSame(t, "the kubelet", nextVersion(), bare.Run(t, "kubectl", "get", "node", bare.Name, "-o", "jsonpath={.status.nodeInfo.kubeletVersion}"))
			awaitHealthy(t, bare)
		}},
		step{"a package's runtime is left alone", func(t *testing.T) {
			const state = "cat /etc/containerd/config.toml; systemctl show --property=InvocationID containerd; type -P containerd runc"
			packaged.UsePackages(t)
			before := packaged.Sh(t, state)
			r := packaged.Try(t, append(prepare, "--yes", "--containerd-version=2.3.7")...)
			wantSuccess(t, r)
			wantText(t, r.Stderr, "the package containerd owns it", "apt-get install 'containerd=2.3.7-*'")
			wantSame(t, "containerd", before, packaged.Sh(t, state))
		}},
	)
}

// bareCluster is a cluster configuration with Flannel, for three hosts that have only systemd, sshd and iptables.
type bareCluster struct {
	*workstation
	nodes  []*lab.Host
	mirror *mirror
	// controlPlanes is how many of the nodes are control planes, and settings is added to the file's Settings.
	controlPlanes int
	settings      string
}

func newBareCluster(t *testing.T, l *lab.Lab, files http.Handler) *bareCluster {
	hosts := l.Hosts(t, 1, 2, 3, 9)
	b := &bareCluster{workstation: newWorkstation(t, hosts[3]), nodes: hosts[:3], mirror: serveMirror(t, hosts[3], files), controlPlanes: 1}
	for _, h := range b.nodes {
		h.Strip(t)
	}
	b.admit(t, "ALL=(ALL) NOPASSWD: ALL", b.nodes...)
	b.flags = []string{"--accept-new-host-keys"}
	putFile(t, b.Host, "testdata/addons/flannel.yaml", "/home/alice/flannel.yaml")
	b.Run(t, "chown", "alice", "/home/alice/flannel.yaml")
	b.write(t, lab.KubernetesVersion)
	return b
}

func (b *bareCluster) write(t *testing.T, version string) {
	var entries []string
	for i, h := range b.nodes {
		entries = append(entries, entryOf(h, map[bool]string{true: "control-plane", false: "worker"}[i < b.controlPlanes]))
	}
	c := config{version: version, cluster: quickKeys, proxy: anyCgroupVersion}
	if b.controlPlanes == len(b.nodes) {
		c.init = "nodeRegistration: {taints: []}"
	}
	b.WriteFile(t, clusterFile, c.String()+settingsDocument("addons: [flannel.yaml]\n"+b.mirror.settings()+"\n"+b.settings)+hostsDocument(entries...))
}

func (b *bareCluster) wantWorking(t *testing.T, version string) {
	n1 := b.nodes[0]
	awaitReady(t, n1, b.nodes...)
	wantSame(t, "the kubelets, and any cordon", strings.Repeat(version+" ", len(b.nodes)),
		n1.Run(t, "kubectl", "get", "nodes", "-o", "jsonpath={range .items[*]}{.status.nodeInfo.kubeletVersion}{.spec.unschedulable} {end}"))
	checkTraffic(t, n1, b.nodes[1], b.nodes[2])
	wantText(t, b.nodes[1].Run(t, "ip", "route", "get", "10.244.0.2"), "dev flannel.1")
	b.wantSettled(t)
}

// TestBareHostsFromMirrors makes a cluster by one command, and upgrades it with its kubelets.
func TestBareHostsFromMirrors(t *testing.T) {
	lab.Full(t)
	next := nextVersion()
	b := newBareCluster(t, lab.New(t, lab.NoPodNetwork()), lab.Mirror(t, lab.KubernetesVersion, next))
	n1 := b.nodes[0]
	steps(t,
		step{"one apply", func(t *testing.T) {
			wantText(t, b.try(t, "diff").Stdout, "install containerd 2.3.7 in /usr/local/bin (n3)", "begin a new cluster on n1")
			wantSame(t, "the hosts", "n1=Changed n2=Changed n3=Changed", b.change(t, "apply"))
			b.wantWorking(t, lab.KubernetesVersion)
			if stored := n1.Run(t, "kubectl", "-n", "kube-system", "get", "configmaps", "-o", "yaml"); strings.Contains(stored, b.mirror.url) {
				t.Fatalf("a mirror, which may have a password, is stored in:\n%s", stored)
			}
		}},
		step{"a kubelet that does not start is rolled back", func(t *testing.T) {
			b.mirror.kubelet.Store(new("#!/bin/sh\n[ $1 = --version ] && exec echo Kubernetes " + next + "\necho 'Error: unknown flag: --config'; exit 1\n"))
			b.write(t, next)
			failure := decode[output.Error](t, b.try(t, "apply", "--yes", "-o", "json").Stdout)
			wantText(t, failure.Cause, "unknown flag", "was rolled back")
			wantSame(t, "the hosts", "n1=Failed n2=Pending n3=Pending", states(failure.Hosts))
			wantText(t, n1.ReadFile(t, "/etc/kubernetes/manifests/kube-apiserver.yaml"), "kube-apiserver:"+next)
			wantText(t, n1.Run(t, "kubelet", "--version"), lab.KubernetesVersion)
			awaitReady(t, n1, b.nodes...)
		}},
		step{"the upgrade ends with the kubelets, through a kill", func(t *testing.T) {
			b.mirror.kubelet.Store(nil)
			p := b.runUntil(t, "[n2] [kubelet] restart kubelet", "apply")
			b.nodes[1].Run(t, "pkill", "-KILL", "-f", "^/usr/local/bin/kubeinit cluster remote prepare")
			kill(p)
			wantText(t, b.run(t, "apply", "--yes"), "install kubelet "+next[1:]+" in /usr/local/bin, in place of "+lab.KubernetesVersion[1:]+" (n2)")
			b.wantWorking(t, next)
			for _, h := range b.nodes {
				wantSame(t, "what is left on "+h.Name, "", h.Run(t, "find", "/var/lib/kubeinit/rollback", "/var/cache/kubeinit", "-type", "f"))
			}
		}},
	)
}

// TestBareHostsFromABundle makes the same cluster with no mirror in reach.
func TestBareHostsFromABundle(t *testing.T) {
	lab.Full(t)
	b := newBareCluster(t, lab.New(t, lab.NoPodNetwork()), lab.Mirror(t, lab.KubernetesVersion))
	const path = "/home/alice/bundle.tar"
	b.Run(t, "iptables", "-I", "OUTPUT", "-o", "lo", "-j", "ACCEPT")
	b.Run(t, "iptables", "-A", "INPUT", "!", "-i", "lo", "-p", "tcp", "--syn", "-j", "REJECT")
	made := decode[output.BundleResult](t, b.Run(t, asAlice("kubeinit", "bundle", "create", path, "--config", clusterFile, "--arch", runtime.GOARCH, "-o", "json")...))
	wantText(t, strings.Join(made.Images, " "), "ghcr.io/flannel-io/flannel:", "registry.k8s.io/pause:", lab.BusyboxImage)
	b.Sh(t, "mkdir /root/out; cd /root/out; tar -xf "+path+"; sha256sum --quiet -c SHA256SUMS; ./kubeinit version")
	steps(t,
		step{"a damaged bundle is refused", func(t *testing.T) {
			before := preparedFiles(t, b.nodes[0])
			b.Sh(t, "cp "+path+" /home/alice/damaged.tar; echo damage | dd of=/home/alice/damaged.tar bs=1 seek=400M conv=notrunc")
			wantRefusal(t, b.try(t, "apply", "--yes", "--bundle", "/home/alice/damaged.tar"), "does not match its checksum")
			wantSame(t, "the files", before, preparedFiles(t, b.nodes[0]))
		}},
		step{"one apply", func(t *testing.T) {
			b.WriteFile(t, clusterFile, strings.Replace(b.ReadFile(t, clusterFile), "prepare: {", "prepare: {bundles: [bundle.tar], ", 1))
			wantSame(t, "the hosts", "n1=Changed n2=Changed n3=Changed", b.change(t, "apply"))
			b.wantWorking(t, lab.KubernetesVersion)
		}},
	)
}

// TestGuestPrepared prepares a guest with its own kernel, so modules, sysctls and swap are real.
func TestGuestPrepared(t *testing.T) {
	lab.Full(t)
	g, url, archives := lab.NewBareGuest(t)
	g.Sh(t, "fallocate -l 64M /swapfile; chmod 600 /swapfile; mkswap /swapfile; echo '/swapfile none swap sw 0 0' >>/etc/fstab; swapon -a; echo net.ipv4.ip_forward=0 >>/etc/sysctl.conf")
	wantText(t, g.Sh(t, "kubeinit node prepare --yes --kubernetes-mirror "+url+" --github-mirror "+url), "load the kernel module br_netfilter", "turn swap off")
	g.Sh(t, "kubeinit init --pod-network-cidr 10.244.0.0/16 --image-archive "+strings.Join(archives, " --image-archive "))
	const bootID = "cat /proc/sys/kernel/random/boot_id"
	before := g.Sh(t, bootID)
	if g.Reboot(t); g.Sh(t, bootID) == before {
		t.Fatal("the kernel is the same")
	}
	wantSame(t, "forwarding, bridge filtering and swap", "1\n1\n", g.Sh(t, "cat /proc/sys/net/{ipv4/ip_forward,bridge/bridge-nf-call-iptables}; swapon --show"))
	g.Sh(t, "cat >/root/workload.yaml <<'EOT'\n"+fmt.Sprintf(workload, lab.BusyboxImage, "n1", "n1")+"EOT")
	awaitInGuest(t, g, "kubectl apply -f /root/workload.yaml")
	wantText(t, awaitInGuest(t, g, "kubectl exec client -- timeout 20 wget -qO- http://web.default.svc.cluster.local"), "hello")
	wantText(t, g.Sh(t, "kubeinit node prepare"), "nothing to do")
}
