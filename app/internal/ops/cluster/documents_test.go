package cluster

import (
	"bytes"
	"strings"
	"testing"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/cluster"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/ops/member"
	"github.com/kubeinit/kubeinit/app/internal/remote"
)

const hostsHeader = "apiVersion: config.kubeinit/v1\nkind: Hosts\n"

func load(t *testing.T, text string) (*documents, error) {
	file, err := config.Load("cluster.yaml", strings.NewReader(text))
	expect.NoError(t, err)
	return checkFile(t.Context(), file)
}

func TestNodesGetTheirOwnDocuments(t *testing.T) {
	d, err := load(t, hostsHeader+`hosts:
- {address: one.example.com, role: control-plane, name: "007", nodeAddress: 10.0.0.1, kubeletExtraArgs: [{name: v, value: "4"}]}
- {address: 10.0.0.2, role: worker}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {bindPort: 8443}
nodeRegistration: {kubeletExtraArgs: [{name: v, value: "2"}, {name: max-pods, value: "50"}]}
`)
	expect.NoError(t, err)
	controlPlane := &cluster.Host{Spec: d.Hosts.Hosts[0]}
	worker := &cluster.Host{Spec: d.Hosts.Hosts[1], Status: &output.NodeStatus{Role: output.RoleNone, Host: output.Host{Hostname: "Two"}}}
	const secret = "abcdef.0123456789abcdef"
	read := func(call remote.Call, kinds ...string) *config.File {
		expect.Lacks(t, strings.Join(call.Args, " "), secret)
		file, err := config.Load("stdin", bytes.NewReader(call.Stdin))
		expect.NoError(t, err)
		_, err = file.Check(true, kinds...)
		expect.NoError(t, err)
		return file
	}
	init := read(d.initCall(controlPlane, d.version), v1beta4.KindInit).Init
	expect.Equal(t, init.NodeRegistration.Name, "007")
	expect.Equal(t, init.NodeRegistration.KubeletExtraArgs, []v1beta4.Arg{{Name: "max-pods", Value: "50"}, {Name: "v", Value: "4"}, {Name: "node-ip", Value: "10.0.0.1"}})
	expect.Equal(t, init.LocalAPIEndpoint, v1beta4.APIEndpoint{AdvertiseAddress: "10.0.0.1", BindPort: 8443})

	invitation := &member.Invitation{Discovery: v1beta4.BootstrapTokenDiscovery{Token: secret, APIServerEndpoint: "10.0.0.1:8443", CACertHashes: []string{"sha256:" + strings.Repeat("0", 64)}}}
	join := read(d.joinCall(worker, invitation), v1beta4.KindJoin).Join
	expect.Equal(t, join.NodeRegistration.Name, "two")
	expect.Equal(t, string(join.Discovery.TLSBootstrapToken), secret)
	expect.Equal(t, join.ControlPlane, nil)
	expect.Equal(t, read(d.joinCall(controlPlane, invitation), v1beta4.KindJoin).Join.ControlPlane.LocalAPIEndpoint, init.LocalAPIEndpoint)
	// Without a list, apply would keep the flags that the file has lost.
	expect.Equal(t, read(d.applyCall(worker)).Join.NodeRegistration.KubeletExtraArgs != nil, true)
	expect.Equal(t, read(d.resetCall(worker), v1beta4.KindReset).Reset.CertificatesDir, v1beta4.DefaultCertificatesDir)
	read(d.upgradeCall("node"), v1beta4.KindUpgrade)
}

func TestBadFilesAreRefused(t *testing.T) {
	const one, init = "hosts: [{address: a, role: control-plane}]\n", "---\napiVersion: kubeadm.k8s.io/v1beta4\nkind: InitConfiguration\n"
	const settings = "---\napiVersion: config.kubeinit/v1\nkind: Settings\n"
	for text, want := range map[string]string{
		"hosts: [{address: a, role: worker}]":                                       "at least one control plane",
		"hosts: [{address: a, role: master}]":                                       "cluster.yaml:3: hosts[0].role",
		"hosts: [{address: -oProxyCommand=x, role: control-plane}]":                 "must be a name or an IP address",
		"hosts: [{address: ops@a, role: control-plane}]":                            "a user and a port go in ssh",
		"hosts: [{address: a, role: control-plane}, {address: A, role: worker}]":    "hosts[0] has A too",
		"hosts: [{address: a, role: control-plane, label: {a: b}}]":                 "labels",
		"hosts: [{address: a, role: control-plane, labels: {a: not a value}}]":      "hosts[0].labels.a",
		"hosts: [{address: a, role: control-plane, ssh: {proxyJump: 'b; reboot'}}]": "proxyJump",
		one + settings + "prepare: {githubMirror: mirror.test}":                     "prepare.githubMirror: must be an https or http URL",
		one + settings + "prepare: {registryMirrors: {../a: [https://a]}}":          "must be named for a registry",
		one + settings + "prepare: {registryMirrors: {a: ['https://u:p@a']}}":       "with no user or password",
		one + settings + "prepare: {versions: {runc: '1.4'}}":                       "must be a full version",
		one + "installDirectory: /tmp/bin":                                          "under /usr or /opt",
		one + init + "nodeRegistration: {name: a}":                                  "give each host a name",
		one + init + "localAPIEndpoint: {advertiseAddress: 10.0.0.1}":               "give each host a nodeAddress",
	} {
		_, err := load(t, hostsHeader+text)
		expect.Error(t, err, want)
	}
}
