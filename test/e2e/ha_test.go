//go:build linux

package e2e

import (
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"

	"github.com/kubeinit/kubeinit/test/lab"
)

// haproxyConfig is the recipe of docs/tasks/high-availability.md.
const haproxyConfig = `defaults
  mode tcp
  timeout connect 2s
  timeout client 1h
  timeout server 1h
  option redispatch 1

frontend kubernetes
  bind :::6443 v4v6
  default_backend apiservers

backend apiservers
  option httpchk GET /readyz
  default-server check check-ssl verify none inter 1s fall 2 rise 1 on-marked-down shutdown-sessions
`

func startLoadBalancer(t *testing.T, balancer *lab.Host, addresses ...string) {
	t.Helper()
	settings := haproxyConfig
	for i, address := range addresses {
		settings += fmt.Sprintf("  server cp-%d %s\n", i+1, net.JoinHostPort(address, "6443"))
	}
	balancer.WriteFile(t, "/root/haproxy.cfg", settings)
	balancer.Run(t, "systemd-run", "haproxy", "-db", "-f", "/root/haproxy.cfg")
}

// checkWrites writes through the load balancer, and reads that back from another control plane's own API server.
func checkWrites(t *testing.T, writer, reader *lab.Host, name string) {
	t.Helper()
	awaitCommand(t, writer, "kubectl", "--request-timeout=3s", "annotate", "--overwrite", "namespace", "default", "written="+name)
	wantText(t, awaitCommand(t, reader, "kubectl", "--request-timeout=3s", "--server", "https://"+reader.IP+":6443", "get", "namespace", "default", "-o", "yaml"), "written: "+name)
}

// TestHighAvailability takes three control planes behind HAProxy through the loss and replacement of the first, and a lost quorum.
func TestHighAvailability(t *testing.T) {
	hosts := lab.New(t).Hosts(t, 1, 2, 3, 4, 9)
	n1, n2, n3, n4, balancer := hosts[0], hosts[1], hosts[2], hosts[3], hosts[4]
	var made nodeResult
	steps(t,
		step{"a load balancer that answers late", func(t *testing.T) {
			// A dead node shows as Ready for this long, and a later step waits for that.
			const impatient = "controllerManager: {extraArgs: [{name: node-monitor-grace-period, value: 20s}]}\n"
			first := n1.Start(t, config{cluster: quickKeys + impatient + "controlPlaneEndpoint: " + balancer.IP}.initCommand(t, n1, "kubeinit", "--upload-certs", "-o", "json")...)
			awaitText(t, first, "waiting for controlPlaneEndpoint "+balancer.IP+":6443", "it must reach the API server at "+n1.IP)
			startLoadBalancer(t, balancer, n1.IP, n2.IP, n3.IP, n4.IP)
			wantSuccess(t, first.Wait())
			made = decode[nodeResult](t, first.Wait().Stdout)
		}},
		step{"two join at once", func(t *testing.T) {
			join := joinWith("kubeinit", made.ControlPlaneJoinCommand)
			second, third := n2.Start(t, join...), n3.Start(t, join...)
			wantSuccess(t, second.Wait())
			wantSuccess(t, third.Wait())
			if warnings := strings.Count(second.Output()+third.Output(), "etcd has two voters"); warnings != 1 {
				t.Errorf("%d of the two joins warned of two voters", warnings)
			}
			awaitMembers(t, n1, "n1=ok n2=ok n3=ok")
			awaitHealthy(t, n1, n2, n3)
			before := hostState(t, n2)
			wantText(t, n2.Run(t, join...), "Nothing was changed")
			wantUnchanged(t, n2, before)
			wantRefusal(t, n2.Try(t, "kubeinit", "node", "remove", n3.Name), "n3 is Ready")
		}},
		step{"each is cut off", func(t *testing.T) {
			for i, away := range hosts[:3] {
				away.Disconnect(t)
				checkWrites(t, hosts[(i+1)%3], hosts[(i+2)%3], "without-"+away.Name)
				away.Reconnect(t)
				awaitMembers(t, away, "n1=ok n2=ok n3=ok")
			}
		}},
		step{"one is stopped, and comes back", func(t *testing.T) {
			n2.PowerOff(t)
			checkWrites(t, n1, n3, "n2-stopped")
			n2.PowerOn(t)
			checkWrites(t, n1, n2, "n2-back")
		}},
		step{"the first dies, and is removed", func(t *testing.T) {
			n1.PowerOff(t)
			checkWrites(t, n2, n3, "n1-stopped")
			awaitMembers(t, n2, "n1=failed n2=ok n3=ok")
			before := hostState(t, n3)
			wantRefusal(t, n3.Try(t, "kubeinit", "reset", "--force"), "etcd would lose its quorum", "`kubeinit node remove n1`")
			wantUnchanged(t, n3, before)
			awaitCommand(t, n2, "kubeinit", "node", "remove", n1.Name, "--dry-run")
			awaitMembers(t, n2, "n1=failed n2=ok n3=ok")
			removal := n2.Try(t, "kubeinit", "node", "remove", n1.Name)
			wantSuccess(t, removal)
			wantText(t, removal.Stderr, "etcd has two voters")
			awaitMembers(t, n2, "n2=ok n3=ok")
			wantText(t, examine(t, n2).result("Quorum"), "warning", "two voters")
		}},
		step{"without a quorum, reset is refused", func(t *testing.T) {
			n3.Disconnect(t)
			before := hostState(t, n3)
			wantRefusal(t, n3.Try(t, "kubeinit", "reset", "--force"), "etcd has no quorum among its voters")
			wantUnchanged(t, n3, before)
			n3.Reconnect(t)
			checkWrites(t, n2, n3, "quorum-back")
		}},
		step{"it is replaced", func(t *testing.T) {
			fresh := n2.Try(t, "kubeinit", "token", "create", "--control-plane")
			wantSuccess(t, fresh)
			wantText(t, fresh.Stderr, "earlier control plane join commands no longer work")
			wantRefusal(t, n4.Try(t, joinWith("kubeinit", made.ControlPlaneJoinCommand)...), "the certificate key is not the one")
			wantUntouched(t, n4)
			// The removed host comes back. Its kubelet might register it again, so that is stopped.
			n1.PowerOn(t)
			n1.Run(t, "systemctl", "stop", "kubelet")
			n2.Run(t, "kubectl", "delete", "node", n1.Name, "--ignore-not-found")
			wantRefusal(t, n1.Try(t, joinWith("kubeinit", fresh.Stdout)...), "a member that the cluster no longer has; run `kubeinit reset`")
			n1.PowerOff(t)
			n4.Run(t, joinWith("kubeinit", fresh.Stdout)...)
			awaitMembers(t, n4, "n2=ok n3=ok n4=ok")
			checkWrites(t, n3, n4, "replaced")
			if nodes := strings.Fields(n4.Run(t, "kubectl", "get", "nodes", "-o", "name")); !slices.Equal(nodes, []string{"node/n2", "node/n3", "node/n4"}) {
				t.Errorf("the Nodes are %s", nodes)
			}
		}},
		step{"reset leaves etcd", func(t *testing.T) {
			resetHost(t, n3)
			awaitMembers(t, n2, "n2=ok n4=ok")
		}},
		step{"the quorum is lost, and the survivor restores it", func(t *testing.T) {
			checkWrites(t, n2, n4, "last")
			n2.PowerOff(t)
			awaitCommand(t, n4, "bash", "-c", "! kubectl --request-timeout=2s get namespace default")
			n4.Run(t, "kubeinit", "backup", "create", archivePath)
			n4.Run(t, "kubeinit", "backup", "restore", archivePath, "--yes")
			wantText(t, awaitCommand(t, n4, "kubectl", "get", "namespace", "default", "-o", "yaml"), "written: last")
			awaitMembers(t, n4, "n4=ok")
			checkWrites(t, n4, n4, "alone")
		}},
	)
}

type step struct {
	name string
	run  func(*testing.T)
}

// steps runs subtests that each build on the one before, up to the first failure.
func steps(t *testing.T, all ...step) {
	t.Helper()
	for _, s := range all {
		if !t.Run(s.name, s.run) {
			return
		}
	}
}

// copySharedFiles does by hand what --certificate-key does.
func copySharedFiles(t *testing.T, from, to *lab.Host) {
	t.Helper()
	for _, name := range []string{"ca.crt", "ca.key", "sa.key", "sa.pub", "front-proxy-ca.crt", "front-proxy-ca.key", "etcd/ca.crt", "etcd/ca.key"} {
		to.WriteFile(t, "/etc/kubernetes/pki/"+name, from.ReadFile(t, "/etc/kubernetes/pki/"+name))
	}
}

// TestControlPlanePhases joins a control plane phase by phase, with CA files that were copied by hand.
func TestControlPlanePhases(t *testing.T) {
	lab.Full(t)
	hosts := lab.New(t).Hosts(t, 1, 2)
	n1, n2 := hosts[0], hosts[1]
	made := initCluster(t, n1, config{cluster: "controlPlaneEndpoint: " + n1.IP})
	copySharedFiles(t, n1, n2)
	n2.WriteFile(t, "/root/join.yaml", fmt.Sprintf(`apiVersion: kubeadm.k8s.io/v1beta4
kind: JoinConfiguration
controlPlane: {}
discovery:
  bootstrapToken: {apiServerEndpoint: %q, token: %s, caCertHashes: [%q]}
`, made.Endpoint, made.Token, made.CACertHashes[0]))
	for _, phase := range []string{
		"preflight", "control-plane-prepare download-certs", "control-plane-prepare certs", "control-plane-prepare kubeconfig", "control-plane-prepare control-plane",
		"kubelet-start", "etcd-join", "control-plane-join etcd", "control-plane-join mark-control-plane", "wait-control-plane",
	} {
		n2.Sh(t, "kubeinit join phase "+phase+" --config /root/join.yaml")
		if phase == "etcd-join" {
			n2.Sh(t, "kubeinit join phase kubelet-wait-bootstrap; test ! -e /etc/kubernetes/bootstrap-kubelet.conf; kubectl get node n2")
		}
	}
	awaitMembers(t, n1, "n1=ok n2=ok")
	awaitHealthy(t, n2)
	wantText(t, n2.Run(t, "kubeinit", "join", "--config", "/root/join.yaml"), "Nothing was changed")
}

// TestExternalEtcd runs two control planes on an etcd that demands client certificates.
func TestExternalEtcd(t *testing.T) {
	lab.Full(t)
	hosts := lab.New(t).Hosts(t, 1, 2, 9)
	n1, n2, store := hosts[0], hosts[1], hosts[2]
	store.Sh(t, `for cert in etcd-ca etcd-server apiserver-etcd-client; do kubeinit init phase certs $cert; done`)
	const pki = "/etc/kubernetes/pki/"
	for _, name := range []string{"etcd/ca.crt", "apiserver-etcd-client.crt", "apiserver-etcd-client.key"} {
		n1.WriteFile(t, pki+name, store.ReadFile(t, pki+name))
	}
	url := "https://" + store.IP + ":2379"
	settings := config{cluster: fmt.Sprintf(`controlPlaneEndpoint: %s
etcd:
  external: {endpoints: [%q], caFile: %[3]setcd/ca.crt, certFile: %[3]sapiserver-etcd-client.crt, keyFile: %[3]sapiserver-etcd-client.key}`, n1.IP, url, pki)}
	wantRefusal(t, n1.Try(t, settings.initCommand(t, n1, "kubeinit")...), "the external etcd cannot be used", "connection refused")

	server := store.Start(t, "etcd", "--data-dir=/var/lib/etcd", "--listen-client-urls="+url, "--advertise-client-urls="+url,
		"--client-cert-auth", "--trusted-ca-file="+pki+"etcd/ca.crt", "--cert-file="+pki+"etcd/server.crt", "--key-file="+pki+"etcd/server.key")
	awaitText(t, server, "serving client traffic securely")
	made := initCluster(t, n1, settings, "--upload-certs")
	n2.Run(t, joinWith("kubeinit", made.ControlPlaneJoinCommand)...)
	checkWrites(t, n1, n2, "external")
	awaitHealthy(t, n1, n2)
	wantText(t, examine(t, n2).result("ExternalEtcdVersion"), "ok")
	n2.Run(t, "test", "!", "-e", "/etc/kubernetes/manifests/etcd.yaml")
	resetHost(t, n2)
	checkWrites(t, n1, n1, "after-reset")
}

// TestAddressFamilies builds two control planes and a worker without IPv4, and with both families.
func TestAddressFamilies(t *testing.T) {
	lab.Full(t)
	for _, test := range []struct {
		name     string
		network  lab.Option
		config   config
		families int
	}{
		{"IPv6 only", lab.IPv6Only(), config{pods: "fd00:10:244::/56", services: "fd00:10:96::/112", cluster: `controlPlaneEndpoint: "[2001:db8::11]:6443"`}, 1},
		{"dual stack", lab.DualStack(), config{pods: "10.244.0.0/16,fd00:10:244::/56", services: "10.96.0.0/12,fd00:10:96::/112", cluster: "controlPlaneEndpoint: 192.0.2.11"}, 2},
	} {
		t.Run(test.name, func(t *testing.T) {
			hosts := lab.New(t, test.network).Hosts(t, 1, 2, 3)
			n1, n2, n3 := hosts[0], hosts[1], hosts[2]
			made := initCluster(t, n1, test.config, "--upload-certs")
			// Through a shell, as users paste it. An IPv6 endpoint is unquoted, since scripts run the line as $(...).
			n2.Sh(t, made.ControlPlaneJoinCommand)
			n3.Sh(t, made.JoinCommand)
			addresses := checkTraffic(t, n1, n2, n3)
			if len(addresses) != test.families || !strings.HasPrefix(addresses[len(addresses)-1], "fd00:10:96:") {
				t.Errorf("the Service has the addresses %s", addresses)
			}
			awaitMembers(t, n2, "n1=ok n2=ok")
			awaitHealthy(t, n1, n2, n3)
		})
	}
}
