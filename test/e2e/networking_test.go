//go:build linux

package e2e

import (
	"encoding/json"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"slices"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/test/lab"
)

// TestOneCommandCluster makes a cluster with its own address, a token webhook and a pod network from --addon.
func TestOneCommandCluster(t *testing.T) {
	hosts := lab.New(t, lab.NoPodNetwork(), lab.DualStack()).Hosts(t, 1, 2)
	n1, n2 := hosts[0], hosts[1]
	const second = "192.0.2.111"
	n1.Sh(t, "ip address add "+second+"/24 dev $(ip -4 route show default | cut -d' ' -f5)")
	serveTokenWebhook(t, n1)
	writeAddons(t, n1)
	c := config{services: "10.96.0.0/26", cluster: quickKeys + `apiServer:
  extraArgs: [{name: authentication-token-webhook-config-file, value: /etc/webhook/kubeconfig}, {name: authentication-token-webhook-version, value: v1}]
  extraVolumes: [{name: webhook, hostPath: /srv/webhook, mountPath: /etc/webhook, readOnly: true}`}
	var made nodeResult
	if !t.Run("init", func(t *testing.T) {
		incomplete := c
		incomplete.cluster += "]"
		wantRefusal(t, n1.Try(t, incomplete.initCommand(t, n1, "kubeinit", "--node-ip", "192.0.2.99")...), "the node IP 192.0.2.99 is not an address of this host",
			"certificate-authority: /srv/webhook-ca.crt is not mounted", `hostPath: "/srv/webhook-ca.crt"`)
		c.cluster += ", {name: webhook-ca, hostPath: /srv/webhook-ca.crt, mountPath: /srv/webhook-ca.crt, pathType: File}]"
		wantRefusal(t, n1.Try(t, c.initCommand(t, n1, "kubeinit", "--addon", "/root/widgets/a-widget.yaml")...), "no kind Widget", "operator-crds.yaml", "kubeinit addon apply")
		wantUntouched(t, n1)
		made = initCluster(t, n1, c, "--node-ip", second, "--addon", "/root/widgets", "--addon", "/root/network")
		wantSame(t, "the endpoints", second+":6443", made.Endpoint)
		awaitReady(t, n1, n1)
		wantSame(t, "the node's addresses", second, internalIPs(t, n1, n1))
	}) {
		return
	}
	t.Run("webhook", func(t *testing.T) {
		wantText(t, n1.Run(t, "kubectl", "--kubeconfig", "/dev/null", "--server", "https://"+made.Endpoint, "--certificate-authority", "/etc/kubernetes/pki/ca.crt",
			"--token", "open-sesame", "auth", "whoami"), "ali-baba")
	})
	t.Run("external cloud", func(t *testing.T) { testExternalCloud(t, n1, n2, made) })
	t.Run("pod network", func(t *testing.T) { checkTraffic(t, n1, n1, n1) })
	t.Run("addon apply", func(t *testing.T) { testAddonApply(t, n1) })
	t.Run("local traffic", func(t *testing.T) { testDetectLocal(t, n1, c, second) })
	t.Run("bands", func(t *testing.T) { testBands(t, n1) })
}

func internalIPs(t *testing.T, controlPlane, node *lab.Host) string {
	t.Helper()
	return controlPlane.Run(t, "kubectl", "get", "node", node.Name, "-o", `jsonpath={.status.addresses[?(@.type=="InternalIP")].address}`)
}

// serveTokenWebhook knows one token, and writes its kubeconfig and CA to the host.
func serveTokenWebhook(t *testing.T, h *lab.Host) {
	server := &httptest.Server{Listener: h.Listen(t, "127.0.0.1:0"), Config: &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var review authenticationv1.TokenReview
		if json.NewDecoder(r.Body).Decode(&review) == nil && review.Spec.Token == "open-sesame" {
			review.Status = authenticationv1.TokenReviewStatus{Authenticated: true, User: authenticationv1.UserInfo{Username: "ali-baba"}}
		}
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(review)
	})}}
	server.StartTLS()
	t.Cleanup(server.Close)
	h.WriteFile(t, "/srv/webhook-ca.crt", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})))
	h.WriteFile(t, "/srv/webhook/kubeconfig", fmt.Sprintf(`{apiVersion: v1, kind: Config, current-context: webhook, contexts: [{name: webhook, context: {cluster: webhook}}],
  clusters: [{name: webhook, cluster: {server: "%s/review", certificate-authority: /srv/webhook-ca.crt}}]}`, server.URL))
}

// writeAddons writes a pod network as a kustomization, and a directory whose files are in the wrong order.
func writeAddons(t *testing.T, h *lab.Host) {
	for path, content := range map[string]string{
		"network/kustomization.yaml": "{namespace: network, resources: [network.yaml], configMapGenerator: [{name: cni, files: [10-lab.conflist]}]}",
		"network/10-lab.conflist": `{"cniVersion": "0.4.0", "name": "lab", "plugins": [{"type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true,
  "ipam": {"type": "host-local", "ranges": [[{"subnet": "10.244.1.0/24"}]]}}]}`,
		"network/network.yaml": `apiVersion: apps/v1
kind: DaemonSet
metadata: {name: cni}
spec:
  selector: {matchLabels: {app: cni}}
  template:
    metadata: {labels: {app: cni}}
    spec:
      hostNetwork: true
      nodeSelector: {kubernetes.io/hostname: n1}
      tolerations: [{operator: Exists}]
      volumes: [{name: given, configMap: {name: cni}}, {name: host, hostPath: {path: /etc/cni/net.d, type: DirectoryOrCreate}}]
      containers:
      - name: install
        image: ` + lab.BusyboxImage + `
        command: [sh, -c, 'cp /given/10-lab.conflist /host; exec sleep inf']
        volumeMounts: [{name: given, mountPath: /given}, {name: host, mountPath: /host}]
---
{apiVersion: v1, kind: Namespace, metadata: {name: network}}
`,
		"widgets/a-widget.yaml": "{apiVersion: example.com/v1, kind: Widget, metadata: {name: first, namespace: widgets}, spec: {size: 1, colour: red}}",
		"widgets/b-pod.yaml":    "{apiVersion: v1, kind: Pod, metadata: {name: bare, namespace: widgets}, spec: {nodeSelector: {never: here}, containers: [{name: a, image: a}]}}",
		"widgets/z/definitions.yaml": `apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: widgets.example.com}
spec:
  group: example.com
  scope: Namespaced
  names: {kind: Widget, plural: widgets}
  versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}]
---
{apiVersion: v1, kind: Namespace, metadata: {name: widgets}}
`,
	} {
		h.WriteFile(t, "/root/"+path, content)
	}
}

func testAddonApply(t *testing.T, h *lab.Host) {
	apply := []string{"kubeinit", "addon", "apply", "/root/network", "/root/widgets", "-o", "jsonpath={.changes[*].what}"}
	widget := []string{"kubectl", "get", "widget", "first", "-n", "widgets", "-o", "jsonpath={.spec}"}
	wantSame(t, "the changes of a second run", "", h.Run(t, apply...))

	h.Run(t, "sed", "-i", "s/, colour: red//", "/root/widgets/a-widget.yaml")
	h.WriteFile(t, "/root/bad.yaml", `{apiVersion: v1, kind: Namespace, metadata: {name: fresh}}
---
{apiVersion: apps/v1, kind: Deployment, metadata: {name: no-selector, namespace: fresh}}
---
{apiVersion: v1, kind: ConfigMap, metadata: {name: lost, namespace: nowhere}}
---
{apiVersion: example.com/v2, kind: Widget, metadata: {name: second}}`)
	wantRefusal(t, h.Try(t, append(apply, "/root/bad.yaml")...), "none of the manifests was applied", "spec.selector", "nowhere/lost: its namespace does not exist", "no kind Widget in example.com/v2")
	wantSame(t, "the namespaces made", "", h.Run(t, "kubectl", "get", "namespace", "fresh", "--ignore-not-found"))
	h.Run(t, append(apply, "--dry-run")...)
	wantSame(t, "the widgets", `{"colour":"red","size":1}`, h.Run(t, widget...))

	wantSame(t, "the changes", "Widget widgets/first", h.Run(t, apply...))
	wantSame(t, "the widgets", `{"size":1}`, h.Run(t, widget...))

	// A dropped field is removed even if kubectl's client-side apply set it. A field that an operator added stays.
	const configMap = "{apiVersion: v1, kind: ConfigMap, metadata: {name: inherited}, data: {kept: a%s}}"
	h.WriteFile(t, "/root/inherited.yaml", fmt.Sprintf(configMap, ", dropped: b"))
	h.Sh(t, `kubectl apply -f /root/inherited.yaml && kubectl patch configmap inherited -p '{"data":{"added":"c"}}'`)
	h.WriteFile(t, "/root/inherited.yaml", fmt.Sprintf(configMap, ""))
	apply = []string{"kubeinit", "addon", "apply", "/root/inherited.yaml", "-o", "jsonpath={.changed}"}
	for _, flags := range [][]string{{"--dry-run"}, nil} {
		wantSame(t, "changed", "true", h.Run(t, append(apply, flags...)...))
	}
	wantSame(t, "the data", `{"added":"c","kept":"a"}`, h.Run(t, "kubectl", "get", "configmap", "inherited", "-o", "jsonpath={.data}"))
	wantSame(t, "changed by a second run", "false", h.Run(t, apply...))
}

func testExternalCloud(t *testing.T, n1, n2 *lab.Host, made nodeResult) {
	n2.WriteFile(t, "/root/join.yaml", fmt.Sprintf(`apiVersion: kubeadm.k8s.io/v1beta4
kind: JoinConfiguration
nodeRegistration: {kubeletExtraArgs: [{name: cloud-provider, value: external}]}
discovery: {bootstrapToken: {apiServerEndpoint: %q, token: %s, caCertHashes: [%q]}}`, made.Endpoint, made.Token, made.CACertHashes[0]))
	join := []string{"kubeinit", "join", "--config", "/root/join.yaml"}
	wantText(t, n2.Try(t, append(join, "--dry-run")...).Stderr, "[WARNING NodeIP]: with cloud-provider=external and no node IP")
	both := n2.IP + "," + n2.IPv6
	joined := n2.Try(t, append(join, "--node-ip", both)...)
	if wantSuccess(t, joined); strings.Contains(joined.Stderr, "NodeIP") {
		t.Error(joined.Stderr)
	}
	wantSame(t, "the annotations", both, n1.Run(t, "kubectl", "get", "node", n2.Name, "-o", `jsonpath={.metadata.annotations.alpha\.kubernetes\.io/provided-node-ip}`))
	wantSame(t, "the node's addresses", n2.IP+" "+n2.IPv6, internalIPs(t, n1, n2))
	wantText(t, n1.Run(t, "kubectl", "get", "node", n2.Name, "-o", "jsonpath={.spec.taints[*].key}"), "node.cloudprovider.kubernetes.io/uninitialized")
}

// testDetectLocal looks for the rule that masquerades what comes from elsewhere to the API's Service.
func testDetectLocal(t *testing.T, h *lab.Host, c config, address string) {
	for _, mode := range []struct{ settings, rule string }{
		{"detectLocalMode: NodeCIDR", "! -s " + h.Run(t, "kubectl", "get", "node", h.Name, "-o", "jsonpath={.spec.podCIDR}")},
		{"detectLocalMode: BridgeInterface\ndetectLocal: {bridgeInterface: cni0}", "! -i cni0"},
		{"detectLocalMode: InterfaceNamePrefix\ndetectLocal: {interfaceNamePrefix: veth}", "! -i veth+"},
		{"detectLocalMode: ClusterCIDR", "! -s 10.244.0.0/16"},
	} {
		c.proxy = mode.settings
		h.WriteFile(t, configPath, c.String())
		h.Run(t, "kubeinit", "init", "phase", "addon", "kube-proxy", "--config", configPath, "--node-ip", address)
		h.Run(t, "kubectl", "delete", "pod", "-n", "kube-system", "-l", "k8s-app=kube-proxy", "--field-selector", "spec.nodeName="+h.Name)
		awaitCommand(t, h, "sh", "-c", `{ iptables-nft-save; iptables-legacy-save; } | grep -F -e '-d 10.96.0.1/32' | grep KUBE-MARK-MASQ | grep -F -e "$1"`, "sh", mode.rule)
	}
}

// testBands fills the dynamic band that config explain has named, and then asks for one address more.
func testBands(t *testing.T, h *lab.Host) {
	type band struct {
		First, Last netip.Addr
		Size        int
	}
	bands := decode[struct{ LowBand, DynamicBand band }](t, h.Run(t, "kubeinit", "config", "explain", "--config", configPath, "-o", "jsonpath={.addresses.services[0]}"))
	services := adminClient(t, h).Services(metav1.NamespaceDefault)
	var given []netip.Addr
	for i := range bands.DynamicBand.Size + 1 {
		service, err := services.Create(t.Context(), &corev1.Service{
			ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("s", i)}, Spec: corev1.ServiceSpec{Ports: []corev1.ServicePort{{Port: 80}}},
		}, metav1.CreateOptions{})
		orFatal(t, err)
		given = append(given, netip.MustParseAddr(service.Spec.ClusterIP))
	}
	dynamic, extra := given[:len(given)-1], given[len(given)-1]
	wantSame(t, "the dynamic bands", bands.DynamicBand, band{slices.MinFunc(dynamic, netip.Addr.Compare), slices.MaxFunc(dynamic, netip.Addr.Compare), len(dynamic)})
	if extra.Less(bands.LowBand.First) || bands.LowBand.Last.Less(extra) {
		t.Errorf("with the dynamic band full, a Service got %s, outside %v", extra, bands.LowBand)
	}
}
