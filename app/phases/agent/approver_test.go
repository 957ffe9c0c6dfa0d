package agent

import (
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"io"
	"log"
	"net"
	"testing"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"
	"k8s.io/utils/ptr"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/pki"
	"github.com/kubeinit/kubeinit/app/util/token/clusterinfo"
)

func nodeWith(name, pods string, addresses ...string) *corev1.Node {
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: corev1.NodeSpec{PodCIDRs: []string{pods}}}
	for _, address := range addresses {
		node.Status.Addresses = append(node.Status.Addresses, corev1.NodeAddress{Address: address})
	}
	return node
}

// ask is a kubelet's request before it is encoded.
type ask struct {
	*certificatesv1.CertificateSigningRequest
	content *x509.CertificateRequest
}

// verdict has a node that reports some names as its addresses ask for them.
func verdict(t *testing.T, node string, names []string, forge func(ask)) string {
	t.Helper()
	a := ask{&certificatesv1.CertificateSigningRequest{
		ObjectMeta: metav1.ObjectMeta{Name: "request", CreationTimestamp: metav1.Now()},
		Spec: certificatesv1.CertificateSigningRequestSpec{
			SignerName: certificatesv1.KubeletServingSignerName, Username: nodePrefix + node, Groups: []string{"system:nodes"},
			Usages: []certificatesv1.KeyUsage{certificatesv1.UsageDigitalSignature, certificatesv1.UsageServerAuth},
		},
	}, &x509.CertificateRequest{Subject: pkix.Name{CommonName: nodePrefix + node, Organization: []string{"system:nodes"}}}}
	for _, name := range names {
		if address := net.ParseIP(name); address != nil {
			a.content.IPAddresses = append(a.content.IPAddresses, address)
		} else {
			a.content.DNSNames = append(a.content.DNSNames, name)
		}
	}
	forge(a)
	key, err := pki.NewKey(pki.ECDSAP256)
	expect.NoError(t, err)
	encoded, err := x509.CreateCertificateRequest(rand.Reader, a.content, key)
	expect.NoError(t, err)
	a.Spec.Request = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: encoded})

	controlPlane, servers := nodeWith("cp", "10.244.0.0/24", "cp", "192.0.2.11"), serversSlice()
	controlPlane.Labels = map[string]string{"node-role.kubernetes.io/control-plane": ""}
	servers.Endpoints, servers.Ports = []discoveryv1.Endpoint{{Addresses: []string{"192.0.2.11"}}}, []discoveryv1.EndpointPort{{Port: ptr.To[int32](6443)}}
	worker := nodeWith("worker", "10.244.1.0/24")
	if node == "worker" {
		worker = nodeWith("worker", "10.244.1.0/24", names...)
	}
	worker.Labels = map[string]string{vouchPrefix + "2001_db8__1": "", vouchPrefix + "10.96.0.1": "", vouchPrefix + "10.244.2.9": ""}
	info, err := clusterinfo.Info{Server: "https://192.0.2.10:6443"}.ToConfigMap()
	expect.NoError(t, err)
	client := fake.NewSimpleClientset(a.CertificateSigningRequest, info, controlPlane, worker, nodeWith("other", "10.244.2.0/24", "other.example.com", "192.0.2.13"), servers,
		&corev1.ConfigMap{ObjectMeta: kube.System(clusterConfigMap), Data: map[string]string{
			"ClusterConfiguration": "{controlPlaneEndpoint: 'api.example.com:443', apiServer: {certSANs: ['*.api.example.com', 192.0.2.100]}}",
		}},
		&corev1.Service{ObjectMeta: metav1.ObjectMeta{Name: "web", Namespace: "shop"}, Spec: corev1.ServiceSpec{ExternalIPs: []string{"198.51.100.1", "2001:db8::1", "192.0.2.11"}}})
	expect.NoError(t, review(t.Context(), client, log.New(io.Discard, "", 0)))
	reviewed, err := client.CertificatesV1().CertificateSigningRequests().Get(t.Context(), a.Name, metav1.GetOptions{})
	expect.NoError(t, err)
	for _, condition := range reviewed.Status.Conditions {
		return string(condition.Type) + ": " + condition.Message
	}
	return "pending"
}

func TestOwnNamesAreApproved(t *testing.T) {
	expect.Contains(t, verdict(t, "worker", []string{"worker", "Worker.Example.com", "192.0.2.12", "2001:db8::12"}, func(ask) {}), "Approved")
	// Another Node's pod range has this one.
	expect.Contains(t, verdict(t, "worker", []string{"10.244.2.9"}, func(ask) {}), "Approved")
	// A Service has each of these addresses too.
	expect.Contains(t, verdict(t, "worker", []string{"2001:db8::1"}, func(ask) {}), "Approved")
	expect.Contains(t, verdict(t, "cp", []string{"cp", "192.0.2.11"}, func(ask) {}), "Approved")
}

func TestOthersNamesAreDeniedThoughTheNodeReportsThem(t *testing.T) {
	for reason, names := range map[string][]string{
		"the API server":            {"kubernetes", "192.0.2.11", "api.example.com", "API.example.com", "x.api.example.com", "192.0.2.100", "192.0.2.10"},
		"a Service":                 {"10.96.0.1", "10.111.0.9", "web", "web.shop", "later.default.svc", "later.default.svc.cluster.local", "198.51.100.1", "web-0.web.shop"},
		"claimed by the node other": {"other", "other.example.com", "192.0.2.13"},
		"a pod on the node other":   {"10.244.2.7"},
		"cannot be one host's":      {"*.example.com", "localhost", "127.0.0.1", "::1", "0.0.0.0"},
	} {
		for _, name := range names {
			t.Run(name, func(t *testing.T) {
				expect.Contains(t, verdict(t, "worker", []string{"worker", name}, func(ask) {}), "Denied", reason)
			})
		}
	}
}

func TestForgedRequestsAreDenied(t *testing.T) {
	for _, test := range []struct {
		want  string
		forge func(ask)
	}{
		{"Denied: the requester is not a node", func(a ask) { a.Spec.Username = "kubernetes-admin" }},
		{"Denied: the requester is not a node", func(a ask) { a.Spec.Groups = nil }},
		{"Denied: the subject must be", func(a ask) { a.content.Subject.CommonName = nodePrefix + "other" }},
		{"Denied: the subject must be", func(a ask) { a.content.Subject.Organization = []string{"system:nodes", "system:masters"} }},
		{"Denied: the usages must be", func(a ask) { a.Spec.Usages = append(a.Spec.Usages, certificatesv1.UsageClientAuth) }},
		{"Denied: the SANs must be", func(a ask) { a.content.EmailAddresses = []string{"root@example.com"} }},
		{"Denied: the SANs must be", func(a ask) { a.content.DNSNames = nil }},
		{"is not among the Node's addresses", func(a ask) { a.content.DNSNames = []string{"example.org"} }},
	} {
		expect.Contains(t, verdict(t, "worker", []string{"worker"}, test.forge), test.want)
	}
}

func TestARequestMayBeAheadOfItsNode(t *testing.T) {
	expect.Equal(t, verdict(t, "new", []string{"new"}, func(ask) {}), "pending")
	expect.Contains(t, verdict(t, "new", []string{"new"}, func(a ask) { a.CreationTimestamp.Time = time.Now().Add(-time.Hour) }), "Denied", "does not exist")
}
