//go:build linux

package e2e

import (
	"context"
	cryptorand "crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"filippo.io/age"
	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	"github.com/kubeinit/kubeinit/test/lab"
)

const archivePath = "/root/cluster.backup"

func nodeNames(t *testing.T, h *lab.Host) string {
	t.Helper()
	return awaitCommand(t, h, "kubectl", "get", "nodes", "-o", "jsonpath={.items[*].metadata.name}")
}

// TestRestore destroys a control plane, and rebuilds it on a host with another name and address.
func TestRestore(t *testing.T) {
	hosts := lab.New(t).Hosts(t, 1, 2, 3)
	n1, n2, n3 := hosts[0], hosts[1], hosts[2]
	const takeEndpoint, password = "ip address add 192.0.2.100/24 dev eth0", "correct-horse-battery"
	n1.Sh(t, takeEndpoint)
	n1.WriteFile(t, "/etc/audit/policy.yaml", "apiVersion: audit.k8s.io/v1\nkind: Policy\nrules: [{level: None}]\n")
	n1.WriteFile(t, "/root/patches/kube-scheduler.yaml", "metadata: {labels: {patched: 'yes'}}")
	c := config{proxy: kubeletDocument("maxPods: 77"), cluster: quickKeys + `controlPlaneEndpoint: 192.0.2.100
apiServer:
  extraArgs: [{name: audit-policy-file, value: /etc/audit/policy.yaml}]
  extraVolumes: [{name: audit, hostPath: /etc/audit, mountPath: /etc/audit, readOnly: true}]`}
	n2.Sh(t, initCluster(t, n1, c, "--encrypt-secrets", "--patches", "/root/patches", "--apiserver-advertise-address", n1.IP).JoinCommand)
	n1.Run(t, "kubectl", "create", "secret", "generic", "kept", "--from-literal=password="+password)
	n1.Run(t, "kubectl", "create", "configmap", "kept", "--from-literal=word=in-the-clear")
	identity, err := age.GenerateX25519Identity()
	orFatal(t, err)
	n3.WriteFile(t, "/root/key.txt", "# a comment\r\n"+identity.String()+"\r\n")
	restore := []string{"kubeinit", "backup", "restore", archivePath, "--identity", "/root/key.txt", "--yes"}
	var stored string
	steps(t,
		step{"etcd holds no Secret in the clear", func(t *testing.T) {
			n1.Sh(t, "grep -rq in-the-clear /var/lib/etcd; grep -rq k8s:enc:secretbox:v1 /var/lib/etcd")
			wantSame(t, "the files with the password", "", n1.Try(t, "grep", "-rl", password, "/var/lib/etcd").Stdout)
			wantText(t, n1.Run(t, c.initCommand(t, n1, "kubeinit", "--patches", "/root/patches", "--apiserver-advertise-address", n1.IP)...), "Nothing was changed")
		}},
		step{"the timer keeps the last two", func(t *testing.T) {
			const dir = `/root/odd $HOME %h "name"`
			wantRefusal(t, n1.Try(t, "kubeinit", "backup", "schedule", "enable", dir, "--calendar", "now and then"), "systemd does not accept the timer")
			n1.Run(t, "kubeinit", "backup", "schedule", "enable", dir, "--keep", "2", "--calendar", "Mon 03:00")
			n1.Sh(t, "for run in 1 2 3; do systemctl start kubeinit-backup.service; sleep 1; done")
			wantMatch(t, `\A(kubeinit-backup-n1-\w+\.tar\.gz\n){2}\z`, n1.Run(t, "ls", "-A", dir))
		}},
		step{"a backup", func(t *testing.T) {
			stored = storedConfig(t, n1)
			wantText(t, n1.Run(t, "kubeinit", "backup", "create", archivePath, "--recipient", identity.Recipient().String()),
				"/etc/kubernetes/pki/ca.key", "kubeinit-encryption.yaml", "/etc/audit/policy.yaml", "kube-scheduler.yaml")
			wantText(t, n1.Run(t, "stat", "--format=%a", archivePath), "600")
			n1.Run(t, "kubectl", "create", "configmap", "later")
			n1.CopyTo(t, n3, archivePath)
		}},
		step{"refusals touch nothing", func(t *testing.T) {
			wantRefusal(t, n3.Try(t, "kubeinit", "backup", "restore", archivePath, "--yes"), "it is encrypted")
			n3.Sh(t, "head -c -100 "+archivePath+" >/root/cut")
			wantRefusal(t, n3.Try(t, "kubeinit", "backup", "restore", "/root/cut", "--identity", "/root/key.txt", "--yes"), "truncated or altered")
			wantRefusal(t, n3.Try(t, restore...), "would split the cluster in two")
			n1.PowerOff(t)
			n3.Sh(t, takeEndpoint)
			n2.Run(t, "ip", "neighbour", "flush", "all")
			wantText(t, n3.Run(t, append(restore, "--dry-run")...), "create /etc/kubernetes/pki/ca.key", "restore etcd's data")
			wantUntouched(t, n3)
		}},
		step{"a restore that is killed twice", func(t *testing.T) {
			kubelet := pidOf(t, n2, "kubelet")
			killAfter(t, n3, "[begin] create /etc/kubernetes/pki/sa.key", restore...)
			killAfter(t, n3, "[etcd] create /etc/kubernetes/manifests/etcd.yaml", restore...)
			wantRefusal(t, n3.Try(t, "kubeinit", "init"), "`kubeinit backup restore` has not finished")
			n3.Run(t, restore...)
			wantSame(t, "the Nodes", "n2 n3", nodeNames(t, n3))
			wantSame(t, "the lost node's pods", "", n3.Run(t, "kubectl", "get", "pods", "--all-namespaces", "--field-selector=spec.nodeName=n1", "-o", "name"))
			wantSame(t, "the Secret", password, n3.Sh(t, "kubectl get secret kept -o jsonpath={.data.password} | base64 -d"))
			wantSame(t, "the ConfigMaps", "kept kube-root-ca.crt", n3.Run(t, "kubectl", "get", "configmaps", "-o", "jsonpath={.items[*].metadata.name}"))
			wantSame(t, "the stored configuration", stored, storedConfig(t, n3))
			wantText(t, n3.Sh(t, "cat /etc/kubernetes/manifests/kube-scheduler.yaml /var/lib/kubelet/config.yaml"), "patched", "maxPods: 77")
			checkTraffic(t, n3, n2, n2)
			wantSame(t, "the worker's kubelet", kubelet, pidOf(t, n2, "kubelet"))
			awaitHealthy(t, n2, n3)
			wantNoDrift(t, n2, n3)
		}},
	)
}

// moveHost gives a host another address, and tells the others where its pods are.
func moveHost(t *testing.T, h *lab.Host, address string, others ...*lab.Host) {
	t.Helper()
	h.Sh(t, fmt.Sprintf("ip address del %s/24 dev eth0; ip address add %s/24 dev eth0; ip route replace default via 192.0.2.1", h.IP, address))
	for _, other := range others {
		other.Run(t, "ip", "route", "replace", "10.244."+h.Name[1:]+".0/24", "via", address)
	}
}

// TestReaddress changes the address of a control plane that kubeadm made, and which is the cluster's endpoint too.
func TestReaddress(t *testing.T) {
	lab.Full(t)
	hosts := lab.New(t).Hosts(t, 1, 2)
	n1, n2 := hosts[0], hosts[1]
	const address = "192.0.2.21"
	c := config{cluster: quickKeys + "controlPlaneEndpoint: " + n1.IP, init: "nodeRegistration: {kubeletExtraArgs: [{name: node-ip, value: " + n1.IP + "}]}"}
	n1.Run(t, c.initCommand(t, n1, "kubeadm")...)
	n2.Sh(t, n1.Run(t, "kubeinit", "token", "create", "--print-join-command"))
	awaitHealthy(t, n1, n2)
	wantText(t, n1.Run(t, "kubeinit", "node", "readdress"), "Nothing was changed")
	wantRefusal(t, n1.Try(t, "kubeinit", "node", "readdress", address), "is not an address of this host")
	moveHost(t, n1, address, n2)
	wantText(t, examine(t, n1).result("AdvertiseAddress"), "failed", "`kubeinit node readdress`")
	before := hostState(t, n1)
	wantText(t, n1.Run(t, "kubeinit", "node", "readdress", "--dry-run"), "+name: "+address, "-name: "+n1.IP, "--advertise-address="+address)
	wantUnchanged(t, n1, before)

	move := []string{"kubeinit", "node", "readdress", "--yes"}
	killAfter(t, n1, "[files] update /etc/kubernetes/pki/apiserver.crt", move...)
	killAfter(t, n1, "[etcd] tell etcd", move...)
	n2.Sh(t, regexp.MustCompile(`kubeinit node readdress .*`).FindString(n1.Run(t, move...)))
	wantSame(t, "the files with the old address", "", n1.Try(t, "grep", "-rlF", "--exclude-dir=tmp", n1.IP, "/etc/kubernetes", "/var/lib/kubelet/kubeadm-flags.env").Stdout)
	if left := n1.Run(t, "kubectl", "get", "configmaps", "--all-namespaces", "-o", "jsonpath={..data}"); strings.Contains(left, n1.IP) {
		t.Errorf("a ConfigMap has the old address:\n%s", left)
	}
	wantText(t, examine(t, n1).result("Member-n1"), "ok", address+":2380")
	checkTraffic(t, n1, n1, n2)
	awaitHealthy(t, n1, n2)
	wantNoDrift(t, n1, n2)
	wantText(t, n1.Run(t, move...), "Nothing was changed")
}

// TestLostQuorum moves one of three control planes, and then recovers from the loss of two with no earlier backup.
func TestLostQuorum(t *testing.T) {
	lab.Full(t)
	hosts, _ := threeControlPlanes(t, lab.New(t))
	n1, n2, n3 := hosts[0], hosts[1], hosts[2]
	restore := []string{"kubeinit", "backup", "restore", archivePath, "--yes"}
	steps(t,
		step{"one member moves", func(t *testing.T) {
			moveHost(t, n1, "192.0.2.21", n2, n3)
			if out := n1.Run(t, "kubeinit", "node", "readdress", "--yes"); strings.Contains(out, "endpoint has moved") {
				t.Error(out)
			}
			awaitMembers(t, n2, "n1=ok n2=ok n3=ok")
			wantText(t, examine(t, n2).result("Member-n1"), "192.0.2.21:2380")
		}},
		step{"with a quorum, a restore is refused", func(t *testing.T) {
			n2.Run(t, "kubeinit", "backup", "create", "/root/early.backup")
			wantRefusal(t, n2.Try(t, "kubeinit", "backup", "restore", "/root/early.backup", "--yes"), "etcd has a quorum")
			checkWrites(t, n3, n2, "last")
		}},
		step{"two are lost", func(t *testing.T) {
			n1.PowerOff(t)
			n3.PowerOff(t)
			lab.Eventually(t, waitTimeout, "the API to fail", func() error {
				if n2.Try(t, "kubectl", "--request-timeout=2s", "get", "namespace", "default").ExitCode == 0 {
					return errors.New("it answers")
				}
				return nil
			})
			wantText(t, examine(t, n2).result("Quorum"), "failed", "do not answer: n1 (", ", n3 (")
			n2.Run(t, "kubeinit", "backup", "create", archivePath)
			killAfter(t, n2, "[begin] stop etcd", restore...)
			wantText(t, n2.Run(t, restore...), "earlier files are in /etc/kubernetes/tmp/kubeinit-restore-")
			n2.Sh(t, "test -f /var/lib/etcd/replaced-member-*/snap/db; test -f /etc/kubernetes/tmp/kubeinit-restore-*/etc/kubernetes/manifests/etcd.yaml")
			wantSame(t, "the Nodes", "n2", nodeNames(t, n2))
			wantText(t, n2.Run(t, "kubectl", "get", "namespace", "default", "-o", "yaml"), "written: last")
		}},
		step{"one comes back, is reset and joins", func(t *testing.T) {
			n3.PowerOn(t)
			n3.Run(t, "kubeinit", "reset", "--force", "--ignore-preflight-errors=EtcdQuorum")
			n3.Run(t, joinWith("kubeinit", n2.Run(t, "kubeinit", "token", "create", "--control-plane"))...)
			awaitMembers(t, n2, "n2=ok n3=ok")
			checkWrites(t, n2, n3, "again")
		}},
	)
}

// peakAnonymous runs kubeinit, and returns the most memory that it has had apart from mapped files, in MB.
func peakAnonymous(t *testing.T, h *lab.Host, args string) int {
	t.Helper()
	peak, err := strconv.Atoi(strings.TrimSpace(h.Sh(t, `kubeinit `+args+` >/dev/null &
peak=0
while kill -0 $! 2>/dev/null; do
	while read -r name size _; do [[ $name == RssAnon: && $size -gt $peak ]] && peak=$size; done </proc/$!/status || true
	sleep 0.02
done
wait $!; echo $peak`)))
	orFatal(t, err)
	return peak >> 10
}

// TestBackupMemory fills etcd to 100 MB and then to 1 GB.
func TestBackupMemory(t *testing.T) {
	lab.Full(t)
	n1 := lab.New(t).Host(t, 1)
	initCluster(t, n1, config{cluster: quickKeys})
	client, err := tls.X509KeyPair([]byte(n1.ReadFile(t, "/etc/kubernetes/pki/etcd/peer.crt")), []byte(n1.ReadFile(t, "/etc/kubernetes/pki/etcd/peer.key")))
	orFatal(t, err)
	peaks, filled := map[string][]int{}, 0
	for _, megabytes := range []int{100, 1000} {
		connection, err := grpc.NewClient("passthrough:///"+n1.IP+":2379", grpc.WithNoProxy(),
			grpc.WithTransportCredentials(credentials.NewTLS(&tls.Config{Certificates: []tls.Certificate{client}, InsecureSkipVerify: true})),
			grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
				return n1.DialContext(ctx, "tcp", address)
			}))
		orFatal(t, err)
		// Many values of a common size, a hundred to a transaction.
		for ; filled < megabytes; filled++ {
			request := &etcdserverpb.TxnRequest{}
			for i := range 100 {
				put := &etcdserverpb.PutRequest{Key: fmt.Appendf(nil, "/filler/%d/%d", filled, i), Value: make([]byte, 10_000)}
				_, _ = cryptorand.Read(put.Value)
				request.Success = append(request.Success, &etcdserverpb.RequestOp{Request: &etcdserverpb.RequestOp_RequestPut{RequestPut: put}})
			}
			_, err := etcdserverpb.NewKVClient(connection).Txn(t.Context(), request)
			orFatal(t, err)
		}
		orFatal(t, connection.Close())
		file := fmt.Sprintf("/root/%d.backup", megabytes)
		peaks["create"] = append(peaks["create"], peakAnonymous(t, n1, "backup create "+file))
		peaks["restore"] = append(peaks["restore"], peakAnonymous(t, n1, "backup restore --yes "+file))
		if size := decode[struct{ SnapshotBytes int }](t, n1.Run(t, "kubeinit", "backup", "verify", file, "-o", "json")).SnapshotBytes; size < megabytes*1_000_000 {
			t.Fatalf("the snapshot has only %d bytes", size)
		}
	}
	// The 10 MB allow for the garbage collector's timing. etcdutl indexes the database's pages, so a restore's memory grows with the data.
	for command, growth := range map[string]int{"create": 10, "restore": 40} {
		peak := peaks[command]
		if t.Logf("%s: %d MB, then %d MB", command, peak[0], peak[1]); peak[0] == 0 || peak[1] > peak[0]+growth {
			t.Errorf("%s takes over %d MB more memory for 900 MB more data", command, growth)
		}
	}
}
