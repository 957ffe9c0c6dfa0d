//go:build linux

package e2e

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/kubeinit/kubeinit/test/lab"
)

const formerVersion = "v1.33.4"

// keepServing starts the pod web on a node, and asks its Service from that node until the function that it returns is called.
func keepServing(t *testing.T, controlPlane, node *lab.Host) (stop func()) {
	t.Helper()
	controlPlane.WriteFile(t, "/root/workload.yaml", fmt.Sprintf(workload, lab.BusyboxImage, node.Name, node.Name))
	awaitCommand(t, controlPlane, "kubectl", "apply", "-f", "/root/workload.yaml")
	url := "http://" + controlPlane.Run(t, "kubectl", "get", "service", "web", "-o", "jsonpath={.spec.clusterIP}")
	awaitCommand(t, node, "curl", "-sf", "-m", "2", url)
	client := &http.Client{Timeout: 10 * time.Second, Transport: &http.Transport{DialContext: node.DialContext, DisableKeepAlives: true}}
	ctx, cancel := context.WithCancel(context.Background())
	t.Cleanup(cancel)
	var answers int
	var failures []error
	var asker sync.WaitGroup
	asker.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(200 * time.Millisecond) {
			if response, err := client.Get(url); err != nil {
				failures = append(failures, err)
			} else if answers++; response.Body.Close() != nil || response.StatusCode != http.StatusOK {
				failures = append(failures, errors.New(response.Status))
			}
		}
	})
	return func() {
		cancel()
		asker.Wait()
		if t.Logf("the workload answered %d times", answers); len(failures) > 0 || answers < 20 {
			t.Errorf("%d requests failed: %v", len(failures), failures[:min(len(failures), 3)])
		}
		wantSame(t, "the restarts of the workload", "0", controlPlane.Run(t, "kubectl", "get", "pod", "web", "-o", "jsonpath={.status.containerStatuses[0].restartCount}"))
		controlPlane.Run(t, "kubectl", "delete", "-f", "/root/workload.yaml")
	}
}

// installProgram puts one of a version's binaries in /usr/bin.
func installProgram(t *testing.T, h *lab.Host, version, name string) {
	t.Helper()
	h.Run(t, "mv", putProgram(t, h, version, name), "/usr/bin/")
}

// pullImages gives the hosts a version's images, from a registry on the last of them.
func pullImages(t *testing.T, images http.Handler, version string, hosts ...*lab.Host) {
	t.Helper()
	server := hosts[len(hosts)-1]
	registry := server.Listen(t, server.IP+":0")
	go func() { _ = http.Serve(registry, images) }()
	for _, h := range hosts {
		h.WriteFile(t, "/etc/containerd/certs.d/registry.k8s.io/hosts.toml", fmt.Sprintf("[host.\"http://%s\"]\n", registry.Addr()))
		h.Run(t, "kubeinit", "config", "images", "pull", "--kubernetes-version", version)
	}
}

// staticPodsAreCurrent succeeds once the kubelet of node $0 lists $1 static pods, and exactly those pods are Ready. A kubelet of another
// minor version gives them other UIDs, and so recreates them a few seconds after it starts.
const staticPodsAreCurrent = `pods="-n kube-system -l tier=control-plane --field-selector spec.nodeName=$0"
wanted=($(kubectl get --raw /api/v1/nodes/$0/proxy/pods | grep -oP '"kubernetes.io/config.hash": ?"\K\w+' || true))
test ${#wanted[@]} = $1
for uid in ${wanted[@]}; do
	kubectl get pods $pods -o jsonpath='{range .items[*]}{.metadata.annotations.kubernetes\.io/config\.hash}={.status.containerStatuses[0].ready} {end}' | grep -q $uid=true
done`

// upgradeKubelets replaces the kubelet of each host, of which the first is a control plane, and waits for the addons.
func upgradeKubelets(t *testing.T, version string, hosts ...*lab.Host) {
	t.Helper()
	for _, h := range hosts {
		installProgram(t, h, version, "kubelet")
		h.Run(t, "systemctl", "restart", "kubelet")
		awaitCommand(t, hosts[0], "kubectl", "wait", "--for=jsonpath={.status.nodeInfo.kubeletVersion}="+version, "node/"+h.Name)
		manifests := strings.Fields(h.Sh(t, "find /etc/kubernetes -maxdepth 2 -path '*/manifests/*.yaml'"))
		awaitCommand(t, hosts[0], "bash", "-ec", staticPodsAreCurrent, h.Name, fmt.Sprint(len(manifests)))
		awaitHealthy(t, h)
	}
	awaitCommand(t, hosts[0], "kubectl", "-n", "kube-system", "rollout", "status", "daemonset/kube-proxy", "deployment/coredns")
}

func etcdVersions(h *lab.Host) []string {
	return []string{"curl", "-sf", "--cacert", "/etc/kubernetes/pki/etcd/ca.crt", "--cert", "/etc/kubernetes/pki/etcd/peer.crt", "--key", "/etc/kubernetes/pki/etcd/peer.key", "https://" + h.IP + ":2379/version"}
}

// wantKubeadmAgrees checks that the host's kubeadm finds nothing to change in the manifests that kubeinit has written.
func wantKubeadmAgrees(t *testing.T, h *lab.Host, version string) {
	t.Helper()
	diff := regexp.MustCompile(`(?m)^.*(manifest-hash|rewritten-at|annotations:).*$`).ReplaceAllString(h.Run(t, "kubeadm", "upgrade", "diff", version), "")
	wantSame(t, "kubeadm's changes", "", strings.Join(regexp.MustCompile(`(?m)^[+-] .*`).FindAllString(diff, -1), "\n"))
}

// TestUpgrade takes two control planes and a worker that kubeadm made from 1.33 and etcd 3.5 to 1.34 and etcd 3.6.
func TestUpgrade(t *testing.T) {
	lab.Full(t)
	hosts := lab.NewAt(t, formerVersion).Hosts(t, 1, 2, 3)
	n1, n2, n3 := hosts[0], hosts[1], hosts[2]
	c := config{version: formerVersion, cluster: quickKeys + "controlPlaneEndpoint: 192.0.2.11:6443", init: "nodeRegistration: {kubeletExtraArgs: [{name: register-schedulable, value: 'true'}]}"}
	n1.Run(t, c.initCommand(t, n1, "kubeadm")...)
	n2.Run(t, joinWith("kubeadm", n1.Run(t, "kubeinit", "token", "create", "--control-plane"))...)
	n3.Sh(t, n1.Run(t, "kubeadm", "token", "create", "--print-join-command"))
	awaitHealthy(t, hosts...)
	wantNoDrift(t, hosts...)
	stop := keepServing(t, n1, n3)
	apply := []string{"kubeinit", "upgrade", "apply", "-y", lab.KubernetesVersion}
	images := func() string {
		return n1.Run(t, "kubectl", "-n", "kube-system", "get", "daemonset/kube-proxy", "deployment/coredns", "-o", "jsonpath={..image}")
	}
	steps(t,
		step{"plan, diff and refusals change nothing", func(t *testing.T) {
			before := hostState(t, n1)
			installProgram(t, n1, lab.KubernetesVersion, "kubeadm")
			plan := func(tool string) (rows []string) {
				listing := n1.Run(t, tool, "upgrade", "plan", lab.KubernetesVersion, "--ignore-preflight-errors=all", "-o",
					`jsonpath={.apiVersion} {.kind} {.configVersions}{"\n"}{range .availableUpgrades[*].components[*]}{.name} {.nodeName} {.currentVersion} {.newVersion}{"\n"}{end}`)
				return slices.DeleteFunc(slices.Sorted(strings.Lines(listing)), func(row string) bool { return strings.HasPrefix(row, "kubeadm ") })
			}
			wantSame(t, "the plans", plan("kubeadm"), plan("kubeinit"))
			wantText(t, n1.Run(t, "kubeinit", "upgrade", "diff", lab.KubernetesVersion, "-c", "0"), "+    image: registry.k8s.io/etcd:3.6.5-0", "+    image: registry.k8s.io/kube-apiserver:v1.34.3")
			wantText(t, n1.Try(t, append(apply, "--dry-run")...).Stderr, "would pull the image", "would restart etcd")
			wantRefusal(t, n1.Try(t, "kubeinit", "upgrade", "apply", "-f", "v1.35.0"), "one minor at a time")
			wantRefusal(t, n1.Try(t, "kubeinit", "upgrade", "apply", "-y", "v1.34.0-rc.1"), "--allow-release-candidate-upgrades")
			wantRefusal(t, n1.Try(t, apply...), "[ERROR ImagePull]")
			wantUnchanged(t, n1, before)
			wantText(t, n1.Run(t, etcdVersions(n1)...), `"etcdcluster":"3.5.0"`)
		}},
		step{"the first control plane, killed three times", func(t *testing.T) {
			pullImages(t, lab.Registry(), lab.KubernetesVersion, hosts...)
			certificate := n1.ReadFile(t, "/etc/kubernetes/pki/apiserver.crt")
			killAfter(t, n1, "update /etc/kubernetes/pki/apiserver-etcd-client.key", apply...)
			killAfter(t, n1, "restart etcd", apply...)
			killAfter(t, n1, "restart kube-apiserver", apply...)
			wantText(t, n1.Run(t, apply...), "still need `kubeinit upgrade node`: n2")
			wantText(t, images(), "kube-proxy:"+formerVersion)
			wantText(t, n1.Sh(t, "kubeinit backup verify $(ls /etc/kubernetes/tmp/kubeinit-before-* | head -n 1)"), "a snapshot by etcd 3.5.21-0", formerVersion)
			if flags := n1.ReadFile(t, "/var/lib/kubelet/kubeadm-flags.env"); strings.Contains(flags, "register-schedulable") || certificate == n1.ReadFile(t, "/etc/kubernetes/pki/apiserver.crt") {
				t.Errorf("the certificate is the old one, or a removed flag is left: %s", flags)
			}
			before := hostState(t, n1)
			n1.Run(t, apply...)
			wantUnchanged(t, n1, before)
		}},
		step{"the others", func(t *testing.T) {
			wantRefusal(t, n2.Try(t, "kubeinit", "apply", "-y"), "finish the upgrade first")
			n2.Run(t, "kubeinit", "upgrade", "node")
			wantText(t, images(), "kube-proxy:"+lab.KubernetesVersion, "coredns:v1.12.1")
			n3.Run(t, "kubeinit", "upgrade", "node")
			upgradeKubelets(t, lab.KubernetesVersion, hosts...)
			stop()
			wantText(t, awaitCommand(t, n1, etcdVersions(n1)...), `"etcdcluster":"3.6.0"`)
			checkTraffic(t, n1, n2, n3)
			awaitHealthy(t, hosts...)
			wantNoDrift(t, hosts...)
			wantKubeadmAgrees(t, n1, lab.KubernetesVersion)
		}},
	)
}

// TestUpgradeToTheNewest takes three control planes and a worker that kubeadm made through each later minor,
// while a workload serves and a client writes.
func TestUpgradeToTheNewest(t *testing.T) {
	lab.Full(t)
	// Building these later would starve the cluster.
	registries := map[string]http.Handler{}
	for _, version := range lab.Versions() {
		if version > lab.KubernetesVersion {
			registries[version] = lab.RegistryAt(t, version)
		}
	}
	all := lab.New(t, lab.Containerd2()).Hosts(t, 1, 2, 3, 4, 9)
	hosts, controlPlanes, n1, worker := all[:4], all[:3], all[0], all[3]
	startLoadBalancer(t, all[4], all[0].IP, all[1].IP, all[2].IP)
	n1.Run(t, config{cluster: balanced, proxy: anyCgroupVersion}.initCommand(t, n1, "kubeadm")...)
	for _, h := range controlPlanes[1:] {
		h.Run(t, joinWith("kubeadm", n1.Run(t, "kubeinit", "token", "create", "--control-plane"))...)
	}
	worker.Sh(t, n1.Run(t, "kubeadm", "token", "create", "--print-join-command"))
	awaitHealthy(t, hosts...)
	stopServing, stopWriting := keepServing(t, n1, worker), keepWriting(t, controlPlanes)
	// CoreDNS has removed no option since 1.8, so set an older image tag to test the Corefile's migration. The remaining pod keeps its Corefile.
	n1.Sh(t, `kubectl -n kube-system set image deployment/coredns coredns=registry.k8s.io/coredns/coredns:v1.6.9
kubectl -n kube-system get configmap coredns -o yaml | sed 's/^\( *\)pods insecure$/&\n\1upstream/' | kubectl replace -f -`)
	for _, version := range slices.Sorted(maps.Keys(registries)) {
		if !t.Run(version, func(t *testing.T) {
			pullImages(t, registries[version], version, hosts...)
			n1.Run(t, "kubeinit", "upgrade", "apply", "--yes", version)
			for _, h := range hosts[1:] {
				h.Run(t, "kubeinit", "upgrade", "node")
			}
			upgradeKubelets(t, version, hosts...)
			awaitHealthy(t, hosts...)
			wantNoDrift(t, hosts...)
			installProgram(t, n1, version, "kubeadm")
			wantKubeadmAgrees(t, n1, version)
			running := n1.Run(t, "kubectl", "-n", "kube-system", "get", "pods", "-o", "jsonpath={..spec.containers[*].image}")
			for image := range strings.FieldsSeq(n1.Run(t, "kubeadm", "config", "images", "list", "--kubernetes-version", version)) {
				if !strings.Contains(image, "/pause:") {
					wantText(t, running, image)
				}
			}
		}) {
			return
		}
	}
	stopWriting()
	stopServing()
	wantText(t, n1.Run(t, etcdVersions(n1)...), `"etcdcluster":"3.7.0"`)
	wantSame(t, "the Corefiles with the removed option", "Corefile-backup\n", n1.Sh(t, `for key in Corefile Corefile-backup; do
	if kubectl -n kube-system get configmap coredns -o "jsonpath={.data.$key}" | grep -q upstream; then echo $key; fi
done`))
	for _, h := range controlPlanes {
		wantSame(t, "the kubelet client", "subject=CN = kube-apiserver-kubelet-client\n", h.Run(t, "openssl", "x509", "-noout", "-subject", "-in", "/etc/kubernetes/pki/apiserver-kubelet-client.crt"))
	}
	checkTraffic(t, n1, n1, worker)
}
