//go:build linux

package e2e

import (
	"encoding/pem"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"

	"github.com/kubeinit/kubeinit/test/lab"
)

const wrongPin = "sha256:0000000000000000000000000000000000000000000000000000000000000000"

func kill(p *lab.Process) lab.Result {
	p.Signal(os.Kill)
	return p.Wait()
}

func (c *cluster) testTokenCommands(t *testing.T) {
	n1 := c.controlPlane
	token := strings.TrimSpace(n1.Run(t, "kubeinit", "token", "generate"))
	n1.Run(t, "kubeinit", "token", "create", token, "--dry-run")
	made := n1.Run(t, "kubeinit", "token", "create", token, "--ttl", "0", "--description", "for: a test", "--usages", "authentication", "--groups", "system:bootstrappers:test")
	if made != token+"\n" {
		t.Errorf("token create printed %q, want the token alone", made)
	}
	wantRefusal(t, n1.Try(t, "kubeinit", "token", "create", token), "already exists")
	wantText(t, n1.Run(t, "kubeinit", "token", "list"), token, "<forever>", "for: a test")
	wantText(t, n1.Run(t, "kubeinit", "token", "list", "-o", `jsonpath={.token} {.usages} {.groups}{"\n"}`), token+` ["authentication"] ["system:bootstrappers:test"]`)
	wantText(t, awaitCommand(t, n1, c.whoami(token)...), "system:bootstrap:"+token[:6], "system:bootstrappers:test")
	wantText(t, examine(t, n1).result("BootstrapTokens"), "warning", token[:6])
	n1.Run(t, "kubeinit", "token", "delete", token[:6])
	if listed := n1.Run(t, "kubeinit", "token", "list"); strings.Contains(listed, token) {
		t.Errorf("the deleted token is listed:\n%s", listed)
	}
}

func (c *cluster) whoami(token string) []string {
	return []string{"kubectl", "--kubeconfig", "/dev/null", "--server", "https://" + c.made.Endpoint, "--certificate-authority", "/etc/kubernetes/pki/ca.crt", "--token", token, "auth", "whoami"}
}

func (c *cluster) testTokenLifetime(t *testing.T) {
	n1, n3 := c.controlPlane, c.spare
	type created struct{ Token, JoinCommand string }
	expiring := decode[created](t, n1.Run(t, "kubeinit", "token", "create", "--print-join-command", "--ttl", "10s", "-o", "json"))
	awaitCommand(t, n1, c.whoami(expiring.Token)...)
	deleted := decode[created](t, n1.Run(t, "kubeinit", "token", "create", "--print-join-command", "-o", "json"))
	n3.Run(t, joinWith("kubeinit", deleted.JoinCommand)...)
	n1.Run(t, "kubeinit", "token", "delete", deleted.Token)
	wantText(t, n3.Run(t, joinWith("kubeinit", deleted.JoinCommand)...), "has joined the cluster already")
	c.leave(t, n3.Name)

	for _, ended := range []created{deleted, expiring} {
		lab.Eventually(t, waitTimeout, "the token to stop working", func() error {
			if n1.Try(t, c.whoami(ended.Token)...).ExitCode == 0 || strings.Contains(n1.Run(t, "kubectl", "-n", "kube-public", "get", "configmap", "cluster-info", "-o", "yaml"), "jws-kubeconfig-"+ended.Token[:6]) {
				return errors.New("it still authenticates or signs")
			}
			return nil
		})
		join := n3.Start(t, joinWith("kubeinit", ended.JoinCommand)...)
		awaitText(t, join, "token "+ended.Token[:6]+" is unknown to it or has expired")
		join.Signal(os.Interrupt)
		if r := join.Wait(); r.ExitCode != 130 || !strings.Contains(r.Stderr, "re-run the same command") {
			t.Errorf("after Ctrl-C, exit code %d:\n%s", r.ExitCode, r.Stderr)
		}
	}
	wantUntouched(t, n3)
}

func (c *cluster) testRefusedJoins(t *testing.T) {
	replaced := func(old, with string) []string {
		return joinWith("kubeinit", strings.Replace(c.made.JoinCommand, old, with, 1))
	}
	for _, test := range []struct {
		name    string
		command []string
		want    []string
	}{
		{"wrong pin", replaced(c.made.CACertHashes[0], wrongPin), []string{c.made.CACertHashes[0], "check the pin"}},
		{"wrong secret", replaced(fixedToken, "abcdef.ffffffffffffffff"), []string{"the secret of token abcdef is wrong, or the server", "is not the cluster"}},
		{"name in use", joinWith("kubeinit", c.made.JoinCommand, "--node-name", c.worker.Name), []string{"already has a Ready Node called n2"}},
		{"no CA material", joinWith("kubeinit", c.made.JoinCommand, "--control-plane"), []string{"this host lacks", "--certificate-key"}},
	} {
		t.Run(test.name, func(t *testing.T) {
			wantRefusal(t, c.spare.Try(t, test.command...), test.want...)
			wantUntouched(t, c.spare)
		})
	}
}

func (c *cluster) testFileDiscovery(t *testing.T) {
	n1, n3 := c.controlPlane, c.spare
	file := n1.Run(t, "kubectl", "-n", "kube-public", "get", "configmap", "cluster-info", "-o", "jsonpath={.data.kubeconfig}")
	n3.WriteFile(t, "/root/discovery.conf", file)
	n3.Run(t, "kubeinit", "join", "--discovery-file", "/root/discovery.conf", "--tls-bootstrap-token", fixedToken)
	c.leave(t, n3.Name)

	server := &httptest.Server{Listener: n3.Listen(t, "127.0.0.1:0"), Config: &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, file) }),
	}}
	server.StartTLS()
	defer server.Close()
	join := []string{"kubeinit", "join", "--discovery-file", server.URL, "--tls-bootstrap-token", fixedToken}
	wantRefusal(t, n3.Try(t, join...), "certificate signed by unknown authority")
	n3.WriteFile(t, "/root/web-ca.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})))
	n3.Run(t, append([]string{"env", "SSL_CERT_FILE=/root/web-ca.pem"}, join...)...)
	c.leave(t, n3.Name)
}
