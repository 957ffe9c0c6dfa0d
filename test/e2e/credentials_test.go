//go:build linux

package e2e

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/clientcmd"
	certutil "k8s.io/client-go/util/cert"

	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/token"
	"github.com/kubeinit/kubeinit/app/util/token/clusterinfo"
	"github.com/kubeinit/kubeinit/app/util/token/tokenclient"
	"github.com/kubeinit/kubeinit/test/lab"
)

// adminClient reaches a control plane's API server from the test itself.
func adminClient(t *testing.T, h *lab.Host) corev1client.CoreV1Interface {
	t.Helper()
	config, err := clientcmd.RESTConfigFromKubeConfig([]byte(h.ReadFile(t, "/etc/kubernetes/admin.conf")))
	orFatal(t, err)
	config.Host, config.ServerName, config.Dial, config.QPS = "https://"+h.IP+":6443", "kubernetes", h.DialContext, -1
	core, err := corev1client.NewForConfig(config)
	orFatal(t, err)
	return core
}

// testTokenLibrary checks the token library against Kubernetes' real authenticator, signer and cleaner.
func (c *cluster) testTokenLibrary(t *testing.T) {
	ctx, n1, core := t.Context(), c.controlPlane, adminClient(t, c.controlPlane)
	tokens := tokenclient.New(core)
	made, err := token.Generate()
	orFatal(t, err)
	grant := token.Grant{Token: made, Usages: []string{token.UsageAuthentication, token.UsageSigning}, Groups: []string{"system:bootstrappers:first"}}
	orFatal(t, tokens.Create(ctx, grant))
	if err := tokens.Create(ctx, grant); !apierrors.IsAlreadyExists(err) {
		t.Errorf("a second Create gives %v", err)
	}
	wantText(t, awaitCommand(t, n1, c.whoami(made.Reveal())...), "system:bootstrappers:first")
	lab.Eventually(t, waitTimeout, "the cluster's own signature to verify", func() error {
		configMap, err := core.ConfigMaps(metav1.NamespacePublic).Get(ctx, "cluster-info", metav1.GetOptions{})
		orFatal(t, err)
		return clusterinfo.Verify(configMap, made)
	})

	grant.Groups, grant.Description = []string{"system:bootstrappers:second"}, "updated"
	orFatal(t, tokens.Update(ctx, grant))
	awaitCommand(t, n1, "sh", "-c", strings.Join(c.whoami(made.Reveal()), " ")+" | grep second")
	listed, err := tokens.List(ctx)
	if orFatal(t, err); !slices.ContainsFunc(listed, func(g token.Grant) bool { return g.Token == made && g.Description == "updated" }) {
		t.Errorf("the list is %v", listed)
	}

	grant.Expires = time.Now().Add(2 * time.Second)
	orFatal(t, tokens.Update(ctx, grant))
	lab.Eventually(t, waitTimeout, "the cleaner to delete the token", func() error {
		if _, err := tokens.Get(ctx, made.ID()); !apierrors.IsNotFound(err) {
			return fmt.Errorf("reading it gives %w", err)
		}
		return nil
	})

	grant.Expires = time.Time{}
	orFatal(t, tokens.Create(ctx, grant))
	orFatal(t, tokens.Delete(ctx, made.ID()))
	if err := tokens.Delete(ctx, made.ID()); !apierrors.IsNotFound(err) {
		t.Errorf("a second Delete gives %v", err)
	}
}

func installExample(t *testing.T, h *lab.Host, name string) string {
	t.Helper()
	built := filepath.Join(t.TempDir(), name)
	orFatal(t, lab.BuildProgram(t.Context(), "./docs/examples/"+name, built))
	program, err := os.ReadFile(built)
	orFatal(t, err)
	h.WriteFile(t, "/root/"+name, string(program))
	h.Run(t, "chmod", "+x", "/root/"+name)
	return "/root/" + name
}

func (c *cluster) testExamples(t *testing.T) {
	n1, n3 := c.controlPlane, c.spare
	n3.Sh(t, n1.Run(t, "env", "KUBECONFIG=/etc/kubernetes/admin.conf", installExample(t, n1, "joincommand")))
	c.leave(t, n3.Name)

	phases := installExample(t, n3, "phases")
	wantText(t, n3.Run(t, phases, "/root/out"), "wrote /root/out/admin.conf")
	n3.Run(t, "openssl", "verify", "-CAfile", "/root/out/pki/ca.crt", "-verify_hostname", "api.example.com", "/root/out/pki/apiserver.crt")
	wantSame(t, "the changes of a second run", "", n3.Run(t, phases, "/root/out"))
	wantUntouched(t, n3)
}

// awaitNoTrace waits until no object is left of a token, and no certificate request of kubeinit's.
func (c *cluster) awaitNoTrace(t *testing.T, id string) {
	t.Helper()
	lab.Eventually(t, waitTimeout, "token "+id+" to leave nothing", func() error {
		objects := c.controlPlane.Run(t, "kubectl", "get", "-n", "kube-system", "secrets,roles,rolebindings,csr", "-o", "name")
		if strings.Contains(objects, id) || strings.Contains(objects, "/kubeinit-") {
			return errors.New(objects)
		}
		return nil
	})
}

func (c *cluster) testBoundToken(t *testing.T) {
	n1, n3 := c.controlPlane, c.spare
	type created struct{ Token, JoinCommand, Node string }
	create := []string{"kubeinit", "token", "create", "--print-join-command", "-o", "json", "--node"}
	mint := func(t *testing.T, name string) created { return decode[created](t, n1.Run(t, append(create, name)...)) }

	t.Run("refused", func(t *testing.T) {
		wantRefusal(t, n1.Try(t, append(create, c.worker.Name)...), "the Node n2 exists")
		n1.Run(t, "kubectl", "create", "clusterrolebinding", "lax", "--group", "system:bootstrappers",
			"--clusterrole", "system:certificates.k8s.io:certificatesigningrequests:nodeclient")
		// A dry run makes the same check, and so shows when the binding has taken effect.
		awaitCommand(t, n1, "sh", "-c", "! kubeinit token create --node other --dry-run")
		wantRefusal(t, n1.Try(t, append(create, "other")...), "lets every token get a certificate for any node", "lax")
		n1.Run(t, "kubectl", "delete", "clusterrolebinding", "lax")
		awaitCommand(t, n1, "kubeinit", "token", "create", "--node", "other", "--dry-run")
	})

	t.Run("for no other name", func(t *testing.T) {
		bound := mint(t, "Worker.Seven")
		id := bound.Token[:6]
		wantRefusal(t, n1.Try(t, append(create, bound.Node)...), "token "+id+" is already bound")
		wantText(t, n1.Run(t, "kubeinit", "token", "list"), "[only for node worker.seven]")
		wantText(t, n1.Run(t, "kubeinit", "token", "list", "-o", `jsonpath={.token} {.node}{"\n"}`), bound.Token+" worker.seven")
		wantRefusal(t, n3.Try(t, joinWith("kubeinit", bound.JoinCommand, "--node-name", "n3")...), "is bound to the node worker.seven")
		wantRefusal(t, n3.Try(t, joinWith("kubeinit", bound.JoinCommand, "--control-plane")...), "is bound to a worker")
		wantUntouched(t, n3)

		// Request another node's certificate by hand: with the token, and then with the certificate that the token can fetch.
		kubectl := strings.Join(c.whoami(bound.Token)[:7], " ")
		n1.Sh(t, `cd /root; openssl req -new -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout other.key -out other.csr -subj /O=system:nodes/CN=system:node:n1
echo "{apiVersion: certificates.k8s.io/v1, kind: CertificateSigningRequest, metadata: {name: other}, spec: {request: $(base64 -w0 other.csr),
  signerName: kubernetes.io/kube-apiserver-client-kubelet, usages: [digital signature, client auth]}}" >other.yaml
for part in crt key; do `+kubectl+` --token `+bound.Token+` -n kube-system get secret kubeinit-node-`+id+` -o "jsonpath={.data.tls\.$part}" | base64 -d >bound.$part; done`)
		asToken, asNode := kubectl+" --token "+bound.Token, kubectl+" --client-certificate /root/bound.crt --client-key /root/bound.key"
		const request = " create --validate=false -f /root/other.yaml"
		wantText(t, n1.Sh(t, "! "+asToken+request+" 2>&1"), "cannot create resource \"certificatesigningrequests\"")
		wantText(t, n1.Sh(t, "! "+asNode+request+" 2>&1"), "can only create a node CSR with CN=system:node:worker.seven")
		wantText(t, n1.Sh(t, "! "+asToken+" -n kube-system get secret bootstrap-token-abcdef 2>&1"), "Forbidden")

		n1.Run(t, "kubeinit", "token", "delete", id)
		c.awaitNoTrace(t, id)
		// As docs/concepts/security.md warns, a certificate that was already fetched stays valid.
		wantText(t, n1.Sh(t, asNode+" auth whoami"), "system:node:worker.seven")
	})

	t.Run("expired", func(t *testing.T) {
		id := mint(t, "late").Token[:6]
		n1.Run(t, "kubectl", "-n", "kube-system", "patch", "secret", "bootstrap-token-"+id, "-p", `{"stringData": {"expiration": "2001-01-01T00:00:00Z"}}`)
		c.awaitNoTrace(t, id)
	})

	t.Run("used, from a discovery file", func(t *testing.T) {
		bound := mint(t, n3.Name)
		n3.WriteFile(t, "/root/bound.conf", n1.Sh(t, `kubectl config view --raw | sed '/client-key-data/d; s/client-certificate-data: .*/token: `+bound.Token+`/'`))
		n3.Run(t, "kubeinit", "join", "--discovery-file", "/root/bound.conf")
		c.awaitNoTrace(t, bound.Token[:6])
		c.leave(t, n3.Name)
	})

	for _, interrupt := range []string{"", "bootstrap-kubelet.conf", "start the kubelet"} {
		t.Run("used, killed after "+interrupt, func(t *testing.T) {
			bound := mint(t, n3.Name)
			n3.WriteFile(t, "/root/token", bound.Token+"\r\n")
			join := joinWith("kubeinit", strings.Replace(bound.JoinCommand, "--token "+bound.Token, "--token-file /root/token", 1))
			if interrupt != "" {
				first := n3.Start(t, join...)
				awaitText(t, first, interrupt)
				kill(first)
			}
			if interrupt == "start the kubelet" {
				awaitReady(t, n1, n3)
			}
			n3.Run(t, join...)
			awaitHealthy(t, n3)
			c.awaitNoTrace(t, bound.Token[:6])
			// The kubelet's own certificate outlasts the token's.
			n3.Run(t, "openssl", "x509", "-checkend", "86400", "-in", "/var/lib/kubelet/pki/kubelet-client-current.pem")
			wantText(t, n3.Run(t, join...), "has joined the cluster already")
			c.leave(t, n3.Name)
		})
	}
}

// testUserByCSR runs on a host that has an administrator's kubeconfig, and no CA key.
func (c *cluster) testUserByCSR(t *testing.T) {
	n3 := c.spare
	n3.WriteFile(t, "/root/admin.conf", c.controlPlane.ReadFile(t, "/etc/kubernetes/admin.conf"))
	user := []string{"kubeinit", "kubeconfig", "user", "--via-csr", "--kubeconfig", "/root/admin.conf", "--client-name", "alice", "--org", "developers", "--validity-period"}
	made := n3.Try(t, append(user, "1h")...)
	wantSuccess(t, made)
	wantSame(t, "the warnings", "", made.Stderr)
	n3.WriteFile(t, "/root/alice.conf", made.Stdout)
	wantText(t, n3.Run(t, "kubectl", "--kubeconfig", "/root/alice.conf", "auth", "whoami"), "alice", "developers")
	kubeconfig, err := kube.ParseKubeconfig([]byte(made.Stdout))
	orFatal(t, err)
	_, alice := kube.Current(kubeconfig)
	chain, err := certutil.ParseCertsPEM(alice.ClientCertificateData)
	orFatal(t, err)
	wantSame(t, "the lifetimes, with the signer's backdating", 65*time.Minute, chain[0].NotAfter.Sub(chain[0].NotBefore))

	capped := n3.Try(t, append(user, "20000h")...)
	wantSuccess(t, capped)
	wantText(t, capped.Stderr, "the signer has granted less than 20000h")
	wantRefusal(t, n3.Try(t, append(user, "1h", "--org", "system:masters")...), "system:masters")
	c.awaitNoTrace(t, "alice")
}
