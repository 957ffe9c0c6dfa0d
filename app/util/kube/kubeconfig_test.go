package kube_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

func TestReadKubeconfig(t *testing.T) {
	const current = `
current-context: b
contexts: [{name: b, context: {cluster: b, user: b}}]
clusters:
- {name: a, cluster: {server: "https://a", certificate-authority: /absent}}
- {name: b, cluster: {server: "https://b", certificate-authority: pki/ca.crt}}
users: [{name: b, user: {client-certificate: /pair.pem, client-key: /pair.pem}}]
`
	for _, c := range []struct{ text, want, err string }{
		{current, "https://b CA pair pair", ""},
		{`clusters: [{cluster: {server: "https://only"}}]`, "https://only   ", ""},
		{strings.Replace(current, "pki/ca.crt", "gone.crt", 1), "", "/etc/gone.crt"},
		{strings.Replace(current, "current-context: b", "", 1), "", "names no server"},
		{"", "", "names no server"},
		{"users: hunter2", "", "not a kubeconfig"},
	} {
		disk := &fake.Disk{}
		disk.Put("/etc/admin.conf", c.text)
		disk.Put("/etc/pki/ca.crt", "CA")
		disk.Put("/pair.pem", "pair")
		read, err := kube.ReadKubeconfig(disk.ReadFile, "/etc/admin.conf")
		expect.Error(t, err, c.err)
		expect.Lacks(t, fmt.Sprint(err), "hunter2")
		if err == nil {
			cluster, user := kube.Current(read)
			expect.Equal(t, fmt.Sprintf("%s %s %s %s", cluster.Server, cluster.CertificateAuthorityData, user.ClientCertificateData, user.ClientKeyData), c.want)
			expect.Equal(t, cluster.CertificateAuthority+user.ClientCertificate+user.ClientKey, "")
		}
	}
}
