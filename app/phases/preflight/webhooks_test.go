package preflight

import (
	"fmt"
	"testing"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/phases/controlplane"
)

func TestWebhooks(t *testing.T) {
	const (
		token, audit          = "authentication-token-webhook-config-file", "audit-webhook-config-file"
		authorizers, plugins  = "authorization-config", "admission-control-config-file"
		server                = "server: 'https://hook.example.com/x'"
		admitsWithOtherConfig = "{plugins: [{name: ValidatingAdmissionWebhook, configuration: {kubeConfigFile: /etc/hooks/other}}]}"
	)
	kubeconfig := func(cluster, user string) string {
		return fmt.Sprintf("{current-context: a, contexts: [{name: a, context: {cluster: a, user: a}}], clusters: [{name: a, cluster: {%s}}], users: [{name: a, user: {%s}}]}", cluster, user)
	}
	for name, c := range map[string]struct{ flag, file, other, want string }{
		"a relative CA":           {token, kubeconfig(server+", certificate-authority: ca.crt", "token: hunter2"), "", ""},
		"a CA that init makes":    {token, kubeconfig(server+", certificate-authority: /etc/kubernetes/pki/ca.crt", ""), "", ""},
		"no file":                 {audit, "", "", "/srv/hooks/file does not exist on this host"},
		"no YAML":                 {audit, "users: {token: hunter2", "", "is not a kubeconfig"},
		"no context":              {token, "{clusters: [{name: a, cluster: {" + server + "}}]}", "", "its current-context must name"},
		"no server":               {token, kubeconfig("", ""), "", "does not name a cluster with a server"},
		"a CA outside the pod":    {token, kubeconfig(server+", certificate-authority: /opt/My CA.pem", ""), "", "name: webhook-opt-my-ca-pem\n      hostPath: \"/opt/My CA.pem\""},
		"a CA that is none":       {token, kubeconfig(server+", certificate-authority: other", ""), "hunter2", "unable to load root certificates"},
		"a CA twice":              {token, kubeconfig(server+", certificate-authority: ca.crt, certificate-authority-data: YQ==", ""), "", "either certificate-authority or"},
		"a lone certificate":      {token, kubeconfig(server, "client-certificate: ca.crt"), "", "client-key"},
		"a lost token file":       {token, kubeconfig(server, "tokenFile: lost"), "", "/srv/hooks/lost does not exist"},
		"an authorizer":           {authorizers, "{authorizers: [{type: Node}, {name: hook, webhook: {connectionInfo: {kubeConfigFile: /etc/hooks/other}}}]}", kubeconfig("", ""), "authorizer hook: "},
		"admission needs users":   {plugins, admitsWithOtherConfig, "{users: [{name: '*', user: {token: hunter2}}]}", ""},
		"an admission user":       {plugins, admitsWithOtherConfig, "{users: [{name: '*.svc', user: {client-certificate: lost, client-key: lost}}]}", "user *.svc: client-certificate"},
		"an auth-provider":        {plugins, admitsWithOtherConfig, "{users: [{name: '*', user: {auth-provider: {name: oidc}}}]}", "does not support auth-provider"},
		"a plugin's own file":     {plugins, "{plugins: [{name: MutatingAdmissionWebhook, path: other}]}", "kubeConfigFile: relative", "relative must be an absolute path"},
		"a plugin with no client": {plugins, "{plugins: [{name: PodSecurity, configuration: {defaults: {enforce: baseline}}}]}", "", ""},
	} {
		t.Run(name, func(t *testing.T) {
			h, cfg := fake.NewHost(), fake.Config()
			for path, content := range map[string]string{"file": c.file, "other": c.other, "ca.crt": string(fake.NewCA(t).PEM)} {
				if content != "" {
					h.Disk.Put("/srv/hooks/"+path, content)
				}
			}
			cfg.Cluster.APIServer.ExtraArgs = []v1beta4.Arg{{Name: c.flag, Value: "/etc/hooks/file"}}
			cfg.Cluster.APIServer.ExtraVolumes = []v1beta4.HostPathMount{{Name: "hooks", HostPath: "/srv/hooks", MountPath: "/etc/hooks"}}
			pod, err := controlplane.Pod(h.Host, cfg, kubeinit.APIServer, controlplane.Options{})
			expect.NoError(t, err)
			err = Webhooks(h.Host, cfg, pod).Run(t.Context())
			expect.Error(t, err, c.want)
			expect.Lacks(t, fmt.Sprint(err), "hunter2")
		})
	}
}
