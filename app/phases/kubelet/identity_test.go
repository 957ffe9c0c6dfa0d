package kubelet

import (
	"errors"
	"testing"

	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/pki"
)

func accessTo(ca *pki.CA, user *clientcmdapi.AuthInfo) *clientcmdapi.Config {
	return kube.NewKubeconfig("c", &clientcmdapi.Cluster{Server: fake.Endpoint, CertificateAuthorityData: ca.PEM}, "u", user)
}

func putKubeletConf(t *testing.T, h *fake.Host, ca *pki.CA) {
	data, err := clientcmd.Write(*accessTo(ca, &clientcmdapi.AuthInfo{ClientCertificateData: []byte("cert"), ClientKeyData: []byte("key")}))
	expect.NoError(t, err)
	h.Disk.Put(kubeinit.KubeletKubeconfig, string(data))
}

func TestPrepareBootstrap(t *testing.T) {
	ca, other := fake.NewCA(t), fake.NewCA(t)
	for name, c := range map[string]struct {
		present         *pki.CA
		withKey         bool
		wantCA          *pki.CA
		wantsKubeconfig string
		err             string
	}{
		"a fresh host":                 {nil, false, ca, kubeinit.BootstrapKubeconfig, ""},
		"one that has its certificate": {ca, false, ca, kubeinit.KubeletKubeconfig, ""},
		"what another cluster left":    {other, false, ca, kubeinit.BootstrapKubeconfig, ""},
		"another cluster's CA and key": {other, true, other, kubeinit.KubeletKubeconfig, "never replaced"},
	} {
		t.Run(name, func(t *testing.T) {
			h, cfg := fake.NewHost(), fake.Config()
			if c.present != nil {
				h.Disk.Put("/pki/ca.crt", string(c.present.PEM))
				putKubeletConf(t, h, c.present)
			}
			if c.withKey {
				h.Disk.Put("/pki/ca.key", "key")
			}
			ctx, events := fake.Record(t.Context())
			expect.Error(t, PrepareBootstrap(ctx, h.Host, cfg, accessTo(ca, &clientcmdapi.AuthInfo{Token: fake.Token}), "/pki/ca.crt"), c.err)
			expect.Equal(t, h.Disk.Text("/pki/ca.crt"), string(c.wantCA.PEM))
			for _, path := range []string{kubeinit.BootstrapKubeconfig, kubeinit.KubeletKubeconfig} {
				expect.Equal(t, h.Exists(path), path == c.wantsKubeconfig)
			}
			expect.Equal(t, h.Disk.Snapshot()[kubeinit.BootstrapKubeconfig].Mode&0o077, 0)
			expect.Lacks(t, events.Text(), "abcdef")
		})
	}
}

func TestEnableRotation(t *testing.T) {
	h, cfg := fake.NewHost(), fake.Config()
	putKubeletConf(t, h, fake.NewCA(t))
	ctx, events := fake.Record(t.Context())
	expect.NoError(t, errors.Join(EnableRotation(ctx, h.Host, cfg), EnableRotation(ctx, h.Host, cfg)))
	expect.Equal(t, len(events.Changes()), 1)
	expect.Contains(t, h.Disk.Text(kubeinit.KubeletKubeconfig), "client-key: /var/lib/kubelet/pki/kubelet-client-current.pem")
	expect.Lacks(t, h.Disk.Text(kubeinit.KubeletKubeconfig), "client-key-data")
}
