//go:build linux

package e2e

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"k8s.io/client-go/tools/clientcmd"

	"github.com/kubeinit/kubeinit/test/lab"
)

// These tests replay the commands of programs that run kubeadm, and read the output as they do.

// callerHosts returns hosts on which kubeinit has taken kubeadm's place.
func callerHosts(t *testing.T) (n1, n2 *lab.Host) {
	t.Helper()
	hosts := lab.New(t).Hosts(t, 1, 2)
	for _, h := range hosts {
		wantText(t, h.Sh(t, "ln -s kubeinit /usr/local/bin/kubeadm; kubeadm version"), "(kubeinit v")
	}
	return hosts[0], hosts[1]
}

func wantMatch(t *testing.T, pattern, text string) {
	t.Helper()
	if !regexp.MustCompile(pattern).MatchString(text) {
		t.Fatalf("%s does not match:\n%q", pattern, text)
	}
}

const (
	imageLines  = `\A([^\s:]+:[^\s:]+\n){7}\z`
	callerToken = "abcdef.0123456789abcdef"
	// callerProxy ends a file with the one setting that the lab needs.
	callerProxy = "---\napiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\nconntrack: {maxPerCore: 0}\n"
)

// kindConfig is one v1beta3 file for both init and join, with a metadata key that is in no schema.
func kindConfig(address, controlPlane string) string {
	return fmt.Sprintf(`apiVersion: kubeadm.k8s.io/v1beta3
kind: ClusterConfiguration
metadata: {name: config}
kubernetesVersion: %[1]s
clusterName: kind
controlPlaneEndpoint: 192.0.2.11:6443
apiServer: {certSANs: [localhost, 127.0.0.1], extraArgs: {runtime-config: ""}}
controllerManager: {extraArgs: {enable-hostpath-provisioner: "true"}}
scheduler:
  extraArgs:
networking: {podSubnet: 10.244.0.0/16, serviceSubnet: 10.96.0.0/16}
---
apiVersion: kubeadm.k8s.io/v1beta3
kind: InitConfiguration
metadata: {name: config}
bootstrapTokens: [{token: %[2]s}]
localAPIEndpoint: {advertiseAddress: %[3]s, bindPort: 6443}
nodeRegistration:
  criSocket: unix:///run/containerd/containerd.sock
  kubeletExtraArgs: {node-ip: %[3]s, node-labels: ""}
skipPhases: [preflight]
---
apiVersion: kubeadm.k8s.io/v1beta3
kind: JoinConfiguration
metadata: {name: config}
%[4]s
nodeRegistration: {criSocket: "unix:///run/containerd/containerd.sock", kubeletExtraArgs: {node-ip: %[3]s}}
discovery: {bootstrapToken: {apiServerEndpoint: "192.0.2.11:6443", token: %[2]s, unsafeSkipCAVerification: true}}
skipPhases: [preflight]
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
metadata: {name: config}
failSwapOn: false
`, lab.KubernetesVersion, callerToken, address, controlPlane) + callerProxy + "metadata: {name: config}\n"
}

func TestCallerKind(t *testing.T) {
	lab.Full(t)
	n1, n2 := callerHosts(t)
	wantMatch(t, imageLines, n1.Run(t, "kubeadm", "config", "images", "list", "--kubernetes-version", lab.KubernetesVersion))
	n1.WriteFile(t, "/kind/kubeadm.conf", kindConfig("192.0.2.11", ""))
	r := n1.Try(t, "kubeadm", "init", "--config=/kind/kubeadm.conf", "--skip-token-print", "--v=6")
	if wantSuccess(t, r); strings.Contains(r.Stdout+r.Stderr, callerToken) {
		t.Error("the token is in the output")
	}
	admin, err := clientcmd.Load([]byte(n1.ReadFile(t, "/etc/kubernetes/admin.conf")))
	if orFatal(t, err); len(admin.Clusters) != 1 || len(admin.AuthInfos) != 1 || len(admin.Contexts) != 1 {
		t.Error("admin.conf must hold one cluster, one user and one context")
	}
	n1.Run(t, "kubectl", "taint", "nodes", "--all", "node-role.kubernetes.io/control-plane-")
	wantText(t, n1.Run(t, "kubectl", "label", "nodes", "--all", "node.kubernetes.io/exclude-from-external-load-balancers-"), "unlabeled")

	for _, name := range []string{"admin.conf", "pki/ca.crt", "pki/ca.key", "pki/front-proxy-ca.crt", "pki/front-proxy-ca.key", "pki/sa.pub", "pki/sa.key", "pki/etcd/ca.crt", "pki/etcd/ca.key"} {
		n2.WriteFile(t, "/etc/kubernetes/"+name, n1.ReadFile(t, "/etc/kubernetes/"+name))
	}
	n2.WriteFile(t, "/kind/kubeadm.conf", kindConfig("192.0.2.12", "controlPlane: {localAPIEndpoint: {advertiseAddress: 192.0.2.12, bindPort: 6443}}"))
	n2.Run(t, "kubeadm", "join", "--config", "/kind/kubeadm.conf", "--v=6")
	awaitMembers(t, n1, "n1=ok n2=ok")

	// After a restart with another address, kind replaces the old one as text.
	n2.Sh(t, `grep -q 192.0.2.12 /etc/kubernetes/manifests/etcd.yaml; grep -q 192.0.2.12 /etc/kubernetes/scheduler.conf; grep -q 192.0.2.12 /var/lib/kubelet/kubeadm-flags.env
sed -i s/192.0.2.12/192.0.2.77/g /kind/kubeadm.conf; rm /etc/kubernetes/pki/apiserver.{crt,key}
kubeadm init phase certs apiserver --config /kind/kubeadm.conf`)
	wantText(t, n2.Run(t, "openssl", "x509", "-in", "/etc/kubernetes/pki/apiserver.crt", "-noout", "-ext", "subjectAltName"), "192.0.2.77")
}

func TestCallerMinikube(t *testing.T) {
	lab.Full(t)
	n1, n2 := callerHosts(t)
	for _, h := range []*lab.Host{n1, n2} {
		h.Sh(t, "echo 192.0.2.11 control-plane.minikube.internal >>/etc/hosts")
	}
	// minikube brings a CA and a serving certificate with subjects of its own.
	n1.Sh(t, `mkdir -p /var/lib/minikube/certs; cd /var/lib/minikube/certs
openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=minikubeCA -keyout ca.key -out ca.crt -days 3650
openssl req -x509 -newkey rsa:2048 -nodes -subj /O=system:masters/CN=minikube -CA ca.crt -CAkey ca.key -keyout apiserver.key -out apiserver.crt -days 1000 \
  -addext basicConstraints=CA:FALSE -addext extendedKeyUsage=serverAuth,clientAuth -addext subjectAltName=IP:192.0.2.11,IP:10.96.0.1,IP:127.0.0.1,\
DNS:n1,DNS:localhost,DNS:control-plane.minikube.internal,DNS:kubernetes,DNS:kubernetes.default,DNS:kubernetes.default.svc,DNS:kubernetes.default.svc.cluster.local`)
	serving := n1.ReadFile(t, "/var/lib/minikube/certs/apiserver.crt")
	c := config{init: "localAPIEndpoint: {advertiseAddress: 192.0.2.11, bindPort: 8443}\nnodeRegistration: {taints: []}", cluster: `
certificatesDir: /var/lib/minikube/certs
controlPlaneEndpoint: control-plane.minikube.internal:8443
apiServer: {certSANs: [127.0.0.1, localhost]}
controllerManager: {extraArgs: [{name: leader-elect, value: "false"}]}
etcd: {local: {dataDir: /var/lib/minikube/etcd}}`}
	ignore := "--ignore-preflight-errors=DirAvailable--etc-kubernetes-manifests,DirAvailable--var-lib-minikube,DirAvailable--var-lib-minikube-etcd," +
		"FileAvailable--etc-kubernetes-manifests-kube-apiserver.yaml,FileAvailable--etc-kubernetes-manifests-etcd.yaml,Port-10250,Swap,NumCPU,Mem," +
		"SystemVerification,FileContent--proc-sys-net-bridge-bridge-nf-call-iptables"

	holder := n1.Listen(t, ":8443")
	wantRefusal(t, n1.Try(t, c.initCommand(t, n1, "kubeadm", ignore)...), "ERROR Port-8443")
	orFatal(t, holder.Close())
	r := n1.Try(t, c.initCommand(t, n1, "kubeadm", ignore)...)
	wantSuccess(t, r)
	wantMatch(t, `(?s)\[certs\].*\[control-plane\].*\[bootstrap-token\]`, r.Stdout+r.Stderr)
	wantSame(t, "the serving certificates before and after", serving, n1.ReadFile(t, "/var/lib/minikube/certs/apiserver.crt"))
	wantMatch(t, imageLines, n1.Run(t, "kubeadm", "config", "images", "list"))

	before := hostState(t, n1)
	withTool(t, n1, "kubeadm", `for phase in "certs all" "kubeconfig all" kubelet-start "control-plane all" "etcd local" "addon all" "addon coredns"; do $tool init phase $phase --config $config; done`)
	wantUnchanged(t, n1, before)

	printed := n1.Run(t, "kubeadm", "token", "create", "--print-join-command", "--ttl=0")
	wantMatch(t, `\Akubeadm join [^\n]+\n\z`, printed)
	n2.WriteFile(t, "/var/lib/minikube/certs/ca.crt", n1.ReadFile(t, "/var/lib/minikube/certs/ca.crt"))
	n2.Sh(t, strings.Replace(strings.TrimSpace(printed), "kubeadm", "env PATH=$PATH kubeadm", 1)+
		" --ignore-preflight-errors=all --cri-socket unix:///run/containerd/containerd.sock --node-name=minikube-m02")
	awaitCommand(t, n1, "kubectl", "wait", "--for=condition=Ready", "node/minikube-m02")

	withTool(t, n1, "kubeadm", "$tool certs renew all --config $config")
	wantText(t, n1.Run(t, "openssl", "x509", "-in", "/var/lib/minikube/certs/apiserver.crt", "-noout", "-subject"), "CN = minikube")
	awaitCommand(t, n1, "kubectl", "get", "nodes")
	n2.Run(t, "kubeadm", "reset", "--force", "--cri-socket", "unix:///run/containerd/containerd.sock", "--ignore-preflight-errors=all")
	wantUntouched(t, n2)
}

func joinConfig(token, pins, more string) string {
	return fmt.Sprintf(`apiVersion: kubeadm.k8s.io/v1beta4
kind: JoinConfiguration
discovery: {bootstrapToken: {apiServerEndpoint: "192.0.2.11:6443", token: %s, %s}}
%s
`, token, pins, more)
}

func TestCallerKubespray(t *testing.T) {
	n1, n2 := callerHosts(t)
	const admin = "/etc/kubernetes/admin.conf"
	c := config{cluster: quickKeys + "controlPlaneEndpoint: 192.0.2.11:6443\ncertificatesDir: /etc/kubernetes/ssl"}
	// A retry skips the checks that kubeadm's own leftovers would fail.
	retry := "--ignore-preflight-errors=FileAvailable--etc-kubernetes-manifests-kube-controller-manager.yaml,FileAvailable--etc-kubernetes-manifests-kube-scheduler.yaml," +
		"FileAvailable--etc-kubernetes-manifests-kube-apiserver.yaml,Port-10250"
	command := c.initCommand(t, n1, "kubeadm", "--skip-phases=addon/coredns", "--upload-certs")
	n1.Run(t, "kubeadm", "config", "validate", "--config", configPath)
	wantMatch(t, imageLines, n1.Run(t, "kubeadm", "config", "images", "list", "--config="+configPath))
	holder := n1.Listen(t, ":10250")
	wantRefusal(t, n1.Try(t, append(command, "--ignore-preflight-errors=")...), "[ERROR Port-10250]")
	second := n1.Start(t, append(command, retry)...)
	awaitText(t, second, "[WARNING Port-10250]")
	if err := holder.Close(); err != nil {
		t.Fatal(err)
	}
	wantSuccess(t, second.Wait())
	n1.Run(t, "test", "-f", "/var/lib/kubelet/config.yaml")
	wantSame(t, "the deployments", "", n1.Run(t, "kubectl", "get", "deployments", "-A", "-o", "name"))

	uploaded := strings.Split(strings.TrimSpace(n1.Run(t, "kubeadm", "init", "phase", "--config", configPath, "upload-certs", "--upload-certs")), "\n")
	key := uploaded[len(uploaded)-1]
	wantMatch(t, `\A[0-9a-f]{64}\z`, key)
	wantSame(t, "the tokens given and printed", callerToken+"\n", n1.Run(t, "kubeadm", "--kubeconfig", admin, "token", "create", callerToken))
	n1.Run(t, "kubeadm", "--kubeconfig", admin, "token", "delete", callerToken)
	token := n1.Run(t, "kubeadm", "--kubeconfig", admin, "token", "create")
	wantMatch(t, `\A[a-z0-9]{6}\.[a-z0-9]{16}\n\z`, token)

	n1.WriteFile(t, "/root/user.conf", n1.Run(t, "kubeadm", "kubeconfig", "user", "--client-name=operator", "--org=kubeadm:cluster-admins", "--config", configPath))
	n1.Run(t, "kubectl", "--kubeconfig", "/root/user.conf", "get", "secrets", "-A")
	withTool(t, n1, "kubeadm", `for phase in "certs apiserver" "upload-config all" "addon kube-proxy" "etcd local" "control-plane all"; do $tool init phase $phase --config $config; done`)

	const skipPin = "unsafeSkipCAVerification: true"
	token = strings.TrimSpace(token)
	n2.WriteFile(t, "/root/control-plane.yaml", joinConfig(token, skipPin, "controlPlane: {certificateKey: '"+key+"'}"))
	n2.Sh(t, "for phase in download-certs certs; do kubeadm join phase control-plane-prepare $phase --config /root/control-plane.yaml; done")
	n2.Sh(t, "cd /etc/kubernetes/ssl; openssl verify -CAfile etcd/ca.crt apiserver-etcd-client.crt")
	n2.Run(t, "kubeadm", "reset", "-f", "--cert-dir", "/etc/kubernetes/ssl")
	wantUntouched(t, n2)
	n2.WriteFile(t, "/root/worker.yaml", joinConfig(token, skipPin, "caCertPath: /etc/kubernetes/ssl/ca.crt"))
	n2.Run(t, "kubeadm", "join", "--config", "/root/worker.yaml", "--ignore-preflight-errors=DirAvailable--etc-kubernetes-manifests", "--skip-phases=")
	wantMatch(t, `(?m)^    server: https://192.0.2.11:6443$`, n2.ReadFile(t, "/etc/kubernetes/kubelet.conf"))

	due := func(days int) []string {
		return strings.Fields(n1.Run(t, "kubeadm", "certs", "check-expiration", "-o", fmt.Sprintf("jsonpath={.certificates[?(@.residualTime<%d.0)].name}", days*24*3600)))
	}
	if soon, all := due(30), due(366); len(soon) != 0 || len(all) != 11 {
		t.Errorf("due in 30 days: %s; in 366: %s", soon, all)
	}
	n1.WriteFile(t, configPath, c.String()+"\n---\n{apiVersion: kubeadm.k8s.io/v1beta4, kind: UpgradeConfiguration, apply: {certificateRenewal: true, skipPhases: [addon/coredns]}}")
	n1.Run(t, "kubeadm", "upgrade", "apply", "-y", lab.KubernetesVersion, "--config="+configPath)
	n2.WriteFile(t, configPath, "{apiVersion: kubeadm.k8s.io/v1beta4, kind: UpgradeConfiguration, node: {etcdUpgrade: false}}")
	n2.Run(t, "kubeadm", "upgrade", "node", "--config="+configPath)
	n1.Run(t, "kubeadm", "certs", "renew", "all")
	awaitCommand(t, n1, "kubectl", "get", "node", "n2")
}

func TestCallerClusterAPI(t *testing.T) {
	lab.Full(t)
	n1, n2 := callerHosts(t)
	// Cluster API brings the CAs and the service account key to every control plane.
	n1.Sh(t, "for name in ca front-proxy-ca etcd-ca sa; do /usr/bin/kubeadm init phase certs $name --kubernetes-version "+lab.KubernetesVersion+"; done")
	for _, path := range strings.Fields(n1.Run(t, "find", "/etc/kubernetes/pki", "-type", "f")) {
		n2.WriteFile(t, path, n1.ReadFile(t, path))
	}
	c := config{init: "localAPIEndpoint: {}\nnodeRegistration: {taints: null}", cluster: "controlPlaneEndpoint: 192.0.2.11:6443\nfeatureGates: {ControlPlaneKubeletLocalMode: true}"}
	n1.Run(t, c.initCommand(t, n1, "kubeadm", "--v", "5")...)
	pin := regexp.MustCompile(`sha256:\w+`).FindString(n1.Run(t, "kubeadm", "token", "create", "--print-join-command"))

	// Cluster API creates tokens itself, and rewrites the stored configuration.
	n1.Sh(t, `kubectl -n kube-system create secret generic bootstrap-token-abcdef --type bootstrap.kubernetes.io/token \
  --from-literal={token-id=abcdef,token-secret=0123456789abcdef,usage-bootstrap-{signing,authentication}=true,auth-extra-groups=system:bootstrappers:kubeadm:default-node-token}
kubectl -n kube-system get configmap kubeadm-config -o 'jsonpath={.data.ClusterConfiguration}' >/root/stored.yaml
/usr/bin/kubeadm config validate --config /root/stored.yaml
sed -i 's/^scheduler: {}/scheduler: {extraArgs: [{name: v, value: "3"}]}/' /root/stored.yaml
kubectl -n kube-system create configmap kubeadm-config --from-file ClusterConfiguration=/root/stored.yaml --dry-run=client -o yaml | kubectl replace -f -`)
	n2.WriteFile(t, "/run/kubeadm/kubeadm-join-config.yaml", joinConfig(callerToken, "caCertHashes: ['"+pin+"']", "controlPlane: {localAPIEndpoint: {}}"))
	n2.Run(t, "kubeadm", "join", "--config", "/run/kubeadm/kubeadm-join-config.yaml", "--v", "5")
	wantText(t, n2.ReadFile(t, "/etc/kubernetes/manifests/kube-scheduler.yaml"), "--v=3")

	for _, component := range []string{"etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"} {
		awaitCommand(t, n1, "bash", "-c", fmt.Sprintf("kubectl -n kube-system get pods -l tier=control-plane,component=%[1]s -o name | grep -cx 'pod/%[1]s-n[12]' | grep -x 2", component))
	}
	n1.Sh(t, "kubectl -n kube-system get configmap/coredns; kubectl -n kube-system set image --dry-run=server deployment/coredns coredns=x; kubectl -n kube-system set image --dry-run=server daemonset/kube-proxy kube-proxy=x")
}
