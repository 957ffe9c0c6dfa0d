package kubeconfig_test

import (
	"errors"
	"strings"
	"testing"

	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	certutil "k8s.io/client-go/util/cert"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/pki"
)

const (
	local  = "https://" + fake.Address + ":6443"
	shared = "https://api.example.com:6443"
)

type node struct {
	*fake.Host
	t   *testing.T
	cfg *kubeinit.ClusterRuntimeConfig
}

func newNode(t *testing.T) node {
	n := node{fake.NewHost(), t, fake.Config()}
	n.cfg.Cluster.ControlPlaneEndpoint = "api.example.com"
	expect.NoError(t, certs.Table()[0].Ensure(t.Context(), n.Host.Host, n.cfg))
	return n
}

func (n node) ensure() (err error) {
	for _, file := range kubeconfig.Table() {
		err = errors.Join(err, file.Ensure(n.t.Context(), n.Host.Host, n.cfg, kubeinit.KubernetesDir))
	}
	return err
}

func (n node) read(path string) (*clientcmdapi.Config, *clientcmdapi.Cluster, *clientcmdapi.AuthInfo) {
	whole, err := kube.ParseKubeconfig([]byte(n.Disk.Text(path)))
	expect.NoError(n.t, err)
	cluster, user := kube.Current(whole)
	return whole, cluster, user
}

func (n node) summary(path string) string {
	_, cluster, user := n.read(path)
	chain, err := certutil.ParseCertsPEM(user.ClientCertificateData)
	expect.NoError(n.t, err)
	return chain[0].Subject.String() + " " + cluster.Server
}

func TestIdentitiesAndServers(t *testing.T) {
	n := newNode(t)
	n.Facts.Name, n.cfg.Node.Name = "Worker-A", ""
	expect.NoError(t, config.Complete(t.Context(), n.Host.Host, n.cfg))
	expect.NoError(t, n.ensure())
	for path, want := range map[string]string{
		kubeinit.AdminKubeconfig:             "CN=kubernetes-admin,O=kubeadm:cluster-admins " + shared,
		kubeinit.SuperAdminKubeconfig:        "CN=kubernetes-super-admin,O=system:masters " + shared,
		kubeinit.KubeletKubeconfig:           "CN=system:node:worker-a,O=system:nodes " + local,
		kubeinit.ControllerManagerKubeconfig: "CN=system:kube-controller-manager " + local,
		kubeinit.SchedulerKubeconfig:         "CN=system:kube-scheduler " + local,
	} {
		expect.Equal(t, n.summary(path), want)
		expect.Equal(t, n.Disk.Snapshot()[path].Mode, 0o600)
	}
}

func TestOnlyWhatIsWrongChanges(t *testing.T) {
	n := newNode(t)
	expect.NoError(t, n.ensure())
	_, _, user := n.read(kubeinit.AdminKubeconfig)
	scheduler := n.Disk.Text(kubeinit.SchedulerKubeconfig) + "# An operator's note.\n"
	n.Disk.Put(kubeinit.SchedulerKubeconfig, scheduler)
	n.Disk.Put(kubeinit.ControllerManagerKubeconfig, "clusters: [")
	n.cfg.Cluster.ControlPlaneEndpoint = "new.example.com"
	expect.NoError(t, n.ensure())

	_, cluster, sameUser := n.read(kubeinit.AdminKubeconfig)
	expect.Equal(t, cluster.Server, "https://new.example.com:6443")
	expect.Equal(t, sameUser, user)
	expect.Equal(t, n.Disk.Text(kubeinit.SchedulerKubeconfig), scheduler)
	expect.Equal(t, n.summary(kubeinit.ControllerManagerKubeconfig), "CN=system:kube-controller-manager "+local)
}

func TestARotatingKubeletIsKeptAndNotRenamed(t *testing.T) {
	n := newNode(t)
	expect.NoError(t, n.ensure())
	whole, _, user := n.read(kubeinit.KubeletKubeconfig)
	current := n.cfg.KubeletClientCertPath()
	n.Disk.Put(current, string(user.ClientCertificateData)+string(user.ClientKeyData))
	*user = clientcmdapi.AuthInfo{ClientCertificate: current, ClientKey: current}
	expect.NoError(t, kubeconfig.Write(t.Context(), n.Host.Host, kubeinit.KubeletKubeconfig, whole, ""))
	before := n.Disk.Snapshot()
	expect.NoError(t, n.ensure())
	n.cfg.Node.Name = "other"
	expect.Error(t, n.ensure(), "is already system:node:"+fake.NodeName)
	expect.Equal(t, n.Disk.Snapshot(), before)
}

func TestUnderAnExternalCANothingIsIssued(t *testing.T) {
	n := newNode(t)
	expect.NoError(t, n.ensure())
	expect.NoError(t, errors.Join(n.Disk.RemoveAll(n.cfg.CertPath("ca.key")), n.Disk.RemoveAll(kubeinit.SuperAdminKubeconfig)))
	expect.NoError(t, n.ensure())
	expect.NoError(t, n.Disk.RemoveAll(kubeinit.AdminKubeconfig))
	expect.Error(t, n.ensure(), "the CA is external")
	expect.Equal(t, n.Exists(kubeinit.AdminKubeconfig) || n.Exists(kubeinit.SuperAdminKubeconfig), false)
}

func TestRequestsKeepExistingKubeconfigs(t *testing.T) {
	n := newNode(t)
	request := func(dir string) (err error) {
		for _, file := range kubeconfig.Table() {
			err = errors.Join(err, file.EnsureRequest(t.Context(), n.Host.Host, n.cfg, dir))
		}
		return err
	}
	expect.NoError(t, request("/out"))
	_, cluster, user := n.read("/out/kubelet.conf")
	expect.Equal(t, cluster.Server, shared)
	expect.Equal(t, user.ClientCertificateData, nil)
	expect.Contains(t, pki.RequestMeaning([]byte(n.Disk.Text("/out/kubelet.conf.csr"))), "CN=system:node:"+fake.NodeName)
	before := n.Disk.Snapshot()
	expect.NoError(t, request("/out"))
	expect.Equal(t, n.Disk.Snapshot(), before)

	withToken := strings.Replace(n.Disk.Text("/out/admin.conf"), "client-key-data", "token", 1)
	n.Disk.Put("/out/admin.conf", withToken)
	expect.Error(t, request("/out"), "/out/admin.conf holds no client key")
	expect.Equal(t, n.Disk.Text("/out/admin.conf"), withToken)
}
