//go:build linux

package e2e

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	udiff "github.com/aymanbagabas/go-udiff"
	"sigs.k8s.io/yaml"

	"github.com/kubeinit/kubeinit/test/lab"
)

// comparison is one input to the phases that write a control plane's files.
type comparison struct {
	name string
	// init and cluster are YAML at the top level of those documents; more holds additional documents.
	init, cluster, more string
	apiVersion          string
	// before is a script that runs first, in the shell of the phases.
	before string
	// since is the oldest kubeadm version that accepts the input, and goneIn is the first that no longer does.
	since, goneIn string
}

func (c comparison) config(version string) string {
	return fmt.Sprintf("apiVersion: kubeadm.k8s.io/%[1]s\nkind: InitConfiguration\n%[2]s\n---\n"+
		"apiVersion: kubeadm.k8s.io/%[1]s\nkind: ClusterConfiguration\nkubernetesVersion: %[3]s\n%[4]s\n%[5]s",
		cmp.Or(c.apiVersion, "v1beta4"), c.init, version, c.cluster, c.more)
}

const quickKeys = "encryptionAlgorithm: ECDSA-P256\n"

// everyPatch writes a patch of each kind for each target.
const everyPatch = `mkdir -p /root/patches; cd /root/patches
for pod in etcd kube-apiserver kube-controller-manager kube-scheduler; do
  echo "spec: {containers: [{name: $pod, resources: {limits: {memory: 2Gi}}}]}" >${pod}0.yaml
  printf 'metadata: {labels: {merged: "1"}}\n---\nspec: {priority: 7}\n' >${pod}1+merge.yaml
  echo '[{"op": "add", "path": "/spec/containers/0/command/-", "value": "--zeta=1"}]' >${pod}2+json.json
done
echo 'maxPods: 77' >kubeletconfiguration0+strategic.yaml
echo '{"evictionHard": {"memory.available": "1Gi"}}' >kubeletconfiguration1+merge.json
echo '- {op: replace, path: /cgroupDriver, value: cgroupfs}' >kubeletconfiguration2+json.yaml
echo 'spec: {template: {spec: {containers: [{name: coredns, resources: {limits: {cpu: 1}}}]}}}' >corednsdeployment0.yaml
echo 'spec: {replicas: 3}' >corednsdeployment1+merge.yaml
echo '- {op: add, path: /metadata/labels/patched, value: "1"}' >corednsdeployment2+json.yaml`

func comparisons() []comparison {
	return []comparison{
		{name: "defaults"},
		{name: "customised", before: everyPatch, init: `
localAPIEndpoint: {advertiseAddress: 192.0.2.99, bindPort: 8443}
nodeRegistration:
  name: first.example.com
  criSocket: unix:///run/crio/crio.sock
  kubeletExtraArgs: [{name: node-ip, value: 192.0.2.99}, {name: node-labels, value: "a=b,c=d"}]
patches: {directory: /root/patches}
timeouts: {controlPlaneComponentHealthCheck: 95s}`,
			cluster: quickKeys + `
clusterName: custom
controlPlaneEndpoint: api.example.com:443
certificatesDir: /srv/pki
imageRepository: mirror.example.com/k8s
certificateValidityPeriod: 720h
caCertificateValidityPeriod: 2400h
networking: {podSubnet: "10.244.0.0/16,fd00:244::/56", serviceSubnet: "10.100.0.0/20,fd00:96::/112", dnsDomain: corp.example}
dns: {imageRepository: dns.example.com/x, imageTag: v1.11.4}
apiServer:
  certSANs: [api2.example.com, "*.apps.example.com", 198.51.100.7]
  extraArgs: [{name: authorization-mode, value: "Node,RBAC,Webhook"}, {name: audit-log-path, value: "-"}, {name: enable-admission-plugins, value: AlwaysPullImages}]
  extraEnvs: [{name: GOGC, value: "50"}, {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}]
  extraVolumes: [{name: audit, hostPath: /var/log/audit, mountPath: /audit, pathType: DirectoryOrCreate}, {name: ca-certs, hostPath: /opt/ssl, mountPath: /etc/ssl/certs, readOnly: true}]
controllerManager:
  extraArgs: [{name: bind-address, value: 0.0.0.0}, {name: flex-volume-plugin-dir, value: /opt/flex}, {name: node-cidr-mask-size-ipv4, value: "25"}]
scheduler:
  extraArgs: [{name: bind-address, value: 192.0.2.99}]
etcd:
  local:
    dataDir: /srv/etcd
    serverCertSANs: [etcd.example.com]
    peerCertSANs: [198.51.100.8]
    extraArgs: [{name: listen-metrics-urls, value: "http://0.0.0.0:2382"}, {name: snapshot-count, value: "5"}]
    extraEnvs: [{name: GOMAXPROCS, value: "2"}]`,
			more: `---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
clusterDNS: [169.254.20.10]
serverTLSBootstrap: true
runtimeRequestTimeout: 15m
---
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
mode: nftables
conntrack: {maxPerCore: 0}`},
		{name: "IPv6", init: `localAPIEndpoint: {advertiseAddress: "2001:db8::11"}`, cluster: quickKeys + `
controlPlaneEndpoint: "[2001:db8::99]:6443"
networking: {podSubnet: "fd00:244::/56", serviceSubnet: "fd00:96::/112"}
apiServer: {extraArgs: [{name: bind-address, value: "::"}, {name: authorization-config, value: /etc/kubernetes/pki/authz.yaml}]}
scheduler: {extraArgs: [{name: bind-address, value: "::1"}]}`},
		{name: "external etcd and a proxy", before: "export HTTPS_PROXY=http://proxy.example.com:3128 no_proxy=10.0.0.0/8", cluster: quickKeys + `
etcd:
  external: {endpoints: ["https://a.example.com:2379", "https://b.example.com:2379"], caFile: /etc/etcd/ca/ca.pem, certFile: /etc/etcd/client/client.pem, keyFile: /etc/kubernetes/pki/etcd.key}`},
		// kubeadm 1.36 gives this etcd flags that only 3.6 takes.
		{name: "v1beta3", goneIn: "v1.36", apiVersion: "v1beta3", init: `nodeRegistration: {criSocket: /run/crio/crio.sock, kubeletExtraArgs: {v: "2"}}`, cluster: `
featureGates: {PublicKeysECDSA: true}
apiServer: {extraArgs: {v: "3", advertise-address: 192.0.2.98}}
controllerManager: {extraArgs: {allocate-node-cidrs: "false"}}
networking: {podSubnet: 10.80.0.0/12}
etcd: {local: {imageTag: 3.5.21-0, extraArgs: {advertise-client-urls: "https://192.0.2.98:2379", name: other}}}`},
		{name: "gates off", since: "v1.32", goneIn: "v1.35", cluster: quickKeys + "controlPlaneEndpoint: api.example.com\nfeatureGates: {ControlPlaneKubeletLocalMode: false, NodeLocalCRISocket: false}"},
		{name: "gates on", since: "v1.32", goneIn: "v1.36", cluster: quickKeys + "controlPlaneEndpoint: api.example.com\nfeatureGates: {ControlPlaneKubeletLocalMode: true, NodeLocalCRISocket: true}"},
		{name: "P-384", since: "v1.34", cluster: "encryptionAlgorithm: ECDSA-P384"},
		{name: "v1beta3 timeout", since: "v1.34", goneIn: "v1.37", apiVersion: "v1beta3", cluster: "featureGates: {PublicKeysECDSA: true}\napiServer: {timeoutForControlPlane: 10m}"},
		{name: "external etcd with HTTP endpoints", since: "v1.35", cluster: quickKeys + `
etcd:
  external: {endpoints: ["https://a.example.com:2379"], httpEndpoints: ["https://a.example.com:2382"], caFile: /etc/etcd/ca.pem, certFile: /etc/etcd/client.pem, keyFile: /etc/etcd/client.key}`},
		{name: "a patch of kube-proxy", since: "v1.37", cluster: quickKeys, init: "patches: {directory: /root/patches}",
			before: "mkdir -p /root/patches; echo 'spec: {minReadySeconds: 7}' >/root/patches/kubeproxydaemonset.yaml"},
		{name: "external CA", cluster: quickKeys,
			before: "for phase in certs kubeconfig; do $tool init phase $phase all --config $config; done; cd /etc/kubernetes/pki; rm ca.key front-proxy-ca.key"},
		{name: "rootless", cluster: quickKeys + "featureGates: {RootlessControlPlane: true}"},
	}
}

const (
	nodeDirs   = "/etc/kubernetes /srv /var/lib/etcd /var/lib/kubelet"
	clearFiles = `rm -rf /etc/kubernetes /srv/* /var/lib/etcd /var/lib/kubelet/* /var/lib/kubeinit /root/patches
sed -i /^kubeadm-/d /etc/passwd /etc/group /etc/shadow /etc/gshadow`
	writeFiles = `for phase in "certs all" "kubeconfig all" "etcd local" "control-plane all" kubelet-start; do $tool init phase $phase --config $config; done`
)

// idleKubelet replaces the kubelet with sleep, so that manifests start nothing.
func idleKubelet(t *testing.T, h *lab.Host) {
	t.Helper()
	h.WriteFile(t, "/etc/systemd/system/kubelet.service.d/99-idle.conf", "[Service]\nExecStart=\nExecStart=/bin/sleep inf\n")
	h.Sh(t, "systemctl daemon-reload; systemctl restart kubelet")
}

// withTool runs a script in which $tool and $config are set.
func withTool(t *testing.T, h *lab.Host, tool string, script ...string) string {
	t.Helper()
	return h.Sh(t, fmt.Sprintf("tool=%s config=%s\n%s", tool, configPath, strings.Join(script, "\n")))
}

// wantSame compares two values as YAML. Where they come from the two tools, want is kubeadm's.
func wantSame[T any](t *testing.T, what string, want, got T) {
	t.Helper()
	text := func(value T) string {
		data, err := yaml.Marshal(value)
		orFatal(t, err)
		return string(data)
	}
	if diff := udiff.Unified("want", "got", text(want), text(got)); diff != "" {
		t.Errorf("%s differ:\n%s", what, diff)
	}
}

// TestCompareFiles has both tools write a control plane's files from the same input.
func TestCompareFiles(t *testing.T) {
	h := lab.New(t).Host(t, 1)
	idleKubelet(t, h)
	eachKubeadm(t, h, func(t *testing.T, kubeadm, version string) {
		for _, c := range comparisons() {
			if version < c.since || c.goneIn != "" && version >= c.goneIn {
				continue
			}
			t.Run(c.name, func(t *testing.T) {
				h.WriteFile(t, configPath, c.config(version))
				withTool(t, h, "kubeinit", clearFiles, c.before, writeFiles)
				ours := describeFiles(t, h, nodeDirs)
				withTool(t, h, kubeadm, clearFiles, c.before, writeFiles)
				wantSame(t, "the files", describeFiles(t, h, nodeDirs), ours)

				list := "$tool config images list --config $config"
				wantSame(t, "the images", withTool(t, h, kubeadm, list), withTool(t, h, "kubeinit", list))
				if addons := "--config $config"; version >= "v1.32" {
					wantSame(t, "the addons", printedAddons(t, h, kubeadm, addons), printedAddons(t, h, "kubeinit", addons))
				} else if addons = "--kubernetes-version " + version; c.name == "defaults" {
					// kubeadm before 1.32 does not print a manifest when it is given a configuration file.
					wantSame(t, "the addons", printedAddons(t, h, kubeadm, addons), printedAddons(t, h, "kubeinit", addons))
				}

				if c.name != "external CA" {
					stamps := `find /etc/kubernetes /srv /var/lib/kubelet -type f -printf '%p %i %T@ %C@\n' | sort`
					before := withTool(t, h, "kubeinit", c.before, stamps)
					wantSame(t, "kubeadm's files, once kubeinit has run over them,", before, withTool(t, h, "kubeinit", c.before, writeFiles, stamps))
				}
			})
		}
	})
}

func printedAddons(t *testing.T, h *lab.Host, tool, flags string) map[string]any {
	t.Helper()
	// kubeadm mixes progress lines into its manifests, and omits the newline after the separator of a patched manifest.
	return describeObjects(t, withTool(t, h, tool, "set -o pipefail",
		`for addon in coredns kube-proxy; do $tool init phase addon $addon --print-manifest `+flags+`; done | sed '/^\[patches\]/d; s/^---/&\n/'`))
}

// TestCompareCommands compares what the commands that need no cluster print and write.
func TestCompareCommands(t *testing.T) {
	h := lab.New(t).Host(t, 1)
	idleKubelet(t, h)
	c := comparison{cluster: quickKeys + "controlPlaneEndpoint: api.example.com\napiServer: {certSANs: [a.example.com]}"}
	h.WriteFile(t, configPath, c.config(lab.KubernetesVersion))
	const makeCerts = "for phase in certs kubeconfig; do kubeadm init phase $phase all --config $config >&2; done"
	both := func(t *testing.T, result func(stdout string) any, script ...string) {
		t.Helper()
		var results []any
		for _, tool := range []string{"kubeadm", "kubeinit"} {
			results = append(results, result(withTool(t, h, tool, append([]string{clearFiles}, script...)...)))
		}
		wantSame(t, "the results", results[0], results[1])
	}
	masking := func(pattern string) func(string) any {
		return func(text string) any { return regexp.MustCompile(pattern).ReplaceAllString(text, "*") }
	}
	files := func(t *testing.T) func(string) any {
		return func(string) any { return describeFiles(t, h, nodeDirs) }
	}

	t.Run("config print", func(t *testing.T) {
		both(t, masking(`kubernetesVersion: .*`), "for of in init join reset upgrade; do $tool config print $of-defaults; done")
	})
	t.Run("config print of components", func(t *testing.T) {
		both(t, func(text string) any {
			var documents []any
			for _, document := range strings.Split(text, "---\n")[2:] {
				documents = append(documents, describeComponent(t, document))
			}
			return documents
		}, "$tool config print init-defaults --component-configs KubeletConfiguration,KubeProxyConfiguration")
	})
	t.Run("config images list", func(t *testing.T) {
		both(t, func(text string) any { return text }, "for format in text json yaml; do $tool config images list --config $config -o $format; done")
	})
	t.Run("certs check-expiration", func(t *testing.T) {
		// kubeinit lists the kubelet's certificate too, once in each format and after all that kubeadm prints.
		kubelet := regexp.MustCompile(`\nKUBELET CERTIFICATE .*\nkubelet-client .*\n|,\n +"kubeletCertificates": \[[^\]]*\]|kubeletCertificates:\n(?:[- ] .*\n)+`)
		var additions []int
		both(t, func(text string) any {
			additions = append(additions, len(kubelet.FindAllString(text, -1)))
			return masking(`\w{3} \d\d, \d{4} \d\d:\d\d|\d{4}-\S+Z|\d{8,}`)(kubelet.ReplaceAllString(text, ""))
		}, makeCerts, "cd /etc/kubernetes; rm super-admin.conf pki/front-proxy-ca.key pki/etcd/peer.crt",
			"for format in text json yaml; do $tool certs check-expiration --config $config -o $format; done")
		wantSame(t, "the listings of the kubelet's certificate", []int{0, 3}, additions)
	})
	t.Run("certs renew", func(t *testing.T) {
		both(t, files(t), makeCerts, "sed 's/P256/P384/; s/^kubernetesVersion.*/&\\ncertificateValidityPeriod: 48h/' $config >/root/renew.yaml",
			"$tool certs renew all --config /root/renew.yaml")
	})
	t.Run("certs generate-csr", func(t *testing.T) {
		both(t, files(t), "$tool certs generate-csr --config $config --cert-dir /srv/out/pki --kubeconfig-dir /srv/out")
	})
	t.Run("kubeconfig user", func(t *testing.T) {
		both(t, files(t), makeCerts, "$tool kubeconfig user --config $config --client-name alice --org b --org a --validity-period 72h >/srv/alice.conf",
			"$tool kubeconfig user --config $config --client-name bob --token secret >/srv/bob.conf")
	})
	t.Run("flags in place of a file", func(t *testing.T) {
		both(t, files(t), `shared="--kubernetes-version `+lab.KubernetesVersion+` --cert-dir /srv/pki --apiserver-advertise-address 192.0.2.99 --control-plane-endpoint api.example.com"`,
			"mkdir /etc/kubernetes",
			"$tool init phase certs ca --cert-dir /srv/pki --kubernetes-version "+lab.KubernetesVersion,
			"$tool init phase certs apiserver $shared --apiserver-cert-extra-sans a,198.51.100.7 --service-cidr 10.100.0.0/20 --service-dns-domain corp.example",
			"$tool init phase kubeconfig kubelet $shared --apiserver-bind-port 8443 --kubeconfig-dir /srv --node-name other",
			"$tool init phase control-plane all $shared --apiserver-bind-port 8443 --image-repository mirror --pod-network-cidr 10.0.0.0/16 --service-cidr 10.100.0.0/20"+
				" --apiserver-extra-args a=1,b=2 --controller-manager-extra-args c=3 --scheduler-extra-args d=4")
	})
	t.Run("rootfs", func(t *testing.T) {
		both(t, files(t), "mkdir /srv/root; cp $config /srv/root/c.yaml", "$tool --rootfs /srv/root init phase certs ca --config /c.yaml")
		if !slices.Contains(strings.Fields(h.Sh(t, "find /srv /etc/kubernetes -name ca.key 2>/dev/null || true")), "/srv/root/etc/kubernetes/pki/ca.key") {
			t.Error("the CA is not under the root that was given")
		}
	})
	for _, algorithm := range []string{"RSA-3072", "RSA-4096"} {
		t.Run(algorithm, func(t *testing.T) {
			lab.Full(t)
			both(t, files(t), "sed s/ECDSA-P256/"+algorithm+"/ $config >/root/rsa.yaml",
				`for phase in "certs ca" "certs sa" "kubeconfig admin"; do $tool init phase $phase --config /root/rsa.yaml; done`)
		})
	}
}
