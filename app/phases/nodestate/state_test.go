package nodestate

import (
	"testing"

	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

func TestClassify(t *testing.T) {
	type files = map[string]string
	const current = kubeinit.KubeletDir + "/pki/kubelet-client-current.pem"
	kubeletConf := func(user *clientcmdapi.AuthInfo) string {
		data, err := clientcmd.Write(*kube.NewKubeconfig("c", &clientcmdapi.Cluster{Server: fake.Endpoint}, "u", user))
		expect.NoError(t, err)
		return string(data)
	}
	unfinished := func(command string) files {
		return files{RecordPath: `{"version": 1, "unfinished": "` + command + `"}`}
	}
	var (
		rotating     = files{kubeinit.KubeletKubeconfig: kubeletConf(&clientcmdapi.AuthInfo{ClientCertificate: current}), current: "issued"}
		embedded     = files{kubeinit.KubeletKubeconfig: kubeletConf(&clientcmdapi.AuthInfo{ClientCertificateData: []byte("first\n")}), current: "first\nkey"}
		bootstrap    = files{kubeinit.BootstrapKubeconfig: ""}
		controlPlane = files{kubeinit.ManifestPath(kubeinit.APIServer): ""}
		joinedEtcd   = files{kubeinit.ManifestPath(kubeinit.Etcd): "spec: {containers: [{command: [etcd, --initial-cluster-state=existing]}]}"}
	)
	for name, c := range map[string]struct {
		parts []files
		want  State
	}{
		"empty":                                          {nil, State{}},
		"certificates alone":                             {[]files{{"/etc/kubernetes/pki/ca.crt": ""}}, State{}},
		"a record that kubeadm's reset left":             {[]files{unfinished(Init)}, State{}},
		"an interrupted reset":                           {[]files{unfinished(Reset)}, State{Stage: Unfinished, Command: Reset}},
		"an init at its last step":                       {[]files{unfinished(Init), controlPlane, rotating}, State{Stage: Unfinished, Command: Init, ControlPlane: true}},
		"an init before its manifests":                   {[]files{unfinished(Init), rotating}, State{Stage: Unfinished, Command: Init}},
		"an interrupted join":                            {[]files{unfinished(Join), bootstrap}, State{Stage: Unfinished, Command: Join, Joined: true}},
		"kubeadm's interrupted init":                     {[]files{controlPlane, embedded}, State{Stage: Unfinished, ControlPlane: true}},
		"kubeadm's interrupted join":                     {[]files{bootstrap}, State{Stage: Unfinished, Joined: true}},
		"a first control plane":                          {[]files{controlPlane, rotating}, State{Stage: Established, ControlPlane: true}},
		"one that has outlived its embedded certificate": {[]files{controlPlane, embedded, {current: "renewed"}}, State{Stage: Established, ControlPlane: true}},
		"an additional control plane":                    {[]files{controlPlane, rotating, joinedEtcd}, State{Stage: Established, ControlPlane: true, Joined: true}},
		"a worker":                                       {[]files{rotating}, State{Stage: Established, Joined: true}},
	} {
		t.Run(name, func(t *testing.T) {
			h := fake.NewHost()
			for _, part := range c.parts {
				for path, data := range part {
					h.Disk.Put(path, data)
				}
			}
			state, err := Classify(h.Host)
			expect.NoError(t, err)
			expect.Equal(t, state, c.want)
		})
	}
}
