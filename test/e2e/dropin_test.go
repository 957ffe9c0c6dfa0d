//go:build linux

package e2e

import (
	"net/http"
	"strings"
	"testing"

	"github.com/kubeinit/kubeinit/test/lab"
)

// TestExternalCA makes a cluster whose CA keys are never in its directories.
func TestExternalCA(t *testing.T) {
	lab.Full(t)
	h := lab.New(t).Host(t, 1)
	command := config{init: "nodeRegistration: {taints: []}", cluster: quickKeys}.initCommand(t, h, "kubeinit")
	withTool(t, h, "kubeinit", `$tool certs generate-csr --config $config
mkdir /root/ca; cd /etc/kubernetes
for ca in ca front-proxy-ca etcd/ca; do
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=${ca/\//-} -keyout /root/ca/${ca/\//-}.key -out pki/$ca.crt
done
sign() { openssl x509 -req -in $2 -CA pki/$1.crt -CAkey /root/ca/${1/\//-}.key -copy_extensions copy -extfile <(echo extendedKeyUsage=serverAuth,clientAuth); }
for name in apiserver apiserver-kubelet-client; do sign ca pki/$name.csr >pki/$name.crt; done
for name in apiserver-etcd-client etcd/{server,peer,healthcheck-client}; do sign etcd/ca pki/$name.csr >pki/$name.crt; done
sign front-proxy-ca pki/front-proxy-client.csr >pki/front-proxy-client.crt
for file in *.conf; do echo "    client-certificate-data: $(sign ca $file.csr | base64 -w0)" >>$file; done`)
	h.Run(t, command...)
	awaitReady(t, h, h)
	checkTraffic(t, h, h, h)
	if keys := h.Run(t, "find", "/etc/kubernetes", "-name", "*ca.key"); keys != "" {
		t.Errorf("a CA key was made:\n%s", keys)
	}
	before := hostState(t, h)
	wantText(t, h.Run(t, command...), "Nothing was changed")
	wantText(t, h.Run(t, "kubeinit", "certs", "renew", "all"), "Detected external ca", "Detected external etcd-ca")
	wantUnchanged(t, h, before)
}

func TestRootlessControlPlane(t *testing.T) {
	lab.Full(t)
	hosts := lab.New(t).Hosts(t, 1, 2)
	n1, n2 := hosts[0], hosts[1]
	result := initCluster(t, n1, config{cluster: quickKeys + "controlPlaneEndpoint: 192.0.2.11:6443\nfeatureGates: {RootlessControlPlane: true}"}, "--upload-certs")
	n2.Sh(t, result.ControlPlaneJoinCommand)
	awaitMembers(t, n1, "n1=ok n2=ok")
	for _, h := range hosts {
		users := h.Sh(t, `for comm in $(grep -slxE 'etcd|kube-(apiserver|controller|scheduler)' /proc/[0-9]*/comm); do stat -c %U ${comm%/comm}; done | sort`)
		wantSame(t, "the components' users", "kubeadm-etcd\nkubeadm-kas\nkubeadm-kcm\nkubeadm-ks\n", users)
	}
	// The components can still read their keys after a renewal.
	n2.Run(t, "kubeinit", "certs", "renew", "all")
	n2.PowerOff(t)
	n2.PowerOn(t)
	awaitHealthy(t, n2)
}

func TestImagesPull(t *testing.T) {
	h := lab.New(t).Host(t, 1)
	registry := &http.Server{Handler: lab.Registry()}
	listener := h.Listen(t, "127.0.0.1:5000")
	go func() { _ = registry.Serve(listener) }()
	t.Cleanup(func() { _ = registry.Close() })
	h.WriteFile(t, "/etc/containerd/certs.d/registry.k8s.io/hosts.toml", "server = 'http://127.0.0.1:5000'\n[host.'http://127.0.0.1:5000']\n")
	images := strings.Fields(h.Run(t, "kubeinit", "config", "images", "list"))
	h.Run(t, append([]string{"ctr", "--namespace", "k8s.io", "images", "remove"}, images...)...)

	wantSame(t, "the lines", "[config/images] Pulled "+strings.Join(images, "\n[config/images] Pulled ")+"\n", h.Run(t, "kubeinit", "config", "images", "pull"))
	wantText(t, h.Run(t, "ctr", "--namespace", "k8s.io", "images", "list", "--quiet"), images...)
	wantRefusal(t, h.Try(t, "kubeinit", "config", "images", "pull", "--kubernetes-version", "v1.33.0"),
		"pull the image registry.k8s.io/kube-apiserver:v1.33.0", "pull the image registry.k8s.io/kube-proxy:v1.33.0", "not found")
	wantRefusal(t, h.Try(t, "kubeinit", "config", "images", "pull", "--cri-socket", "/run/absent.sock"), "/run/absent.sock")
}

// TestOneArchiveOfAllImages guards against asking containerd 2 for an image before its CRI plugin has heard of the import.
func TestOneArchiveOfAllImages(t *testing.T) {
	lab.Full(t)
	h := lab.New(t, lab.Containerd2()).Host(t, 1)
	h.Sh(t, `ctr --namespace k8s.io images export /root/images.tar $(ctr --namespace k8s.io images list --quiet | grep -v sha256:)
systemctl stop containerd; rm -rf /var/lib/containerd; systemctl start containerd`)
	c := config{init: "nodeRegistration: {imagePullPolicy: Never}"}
	h.WriteFile(t, configPath, c.String())
	h.Run(t, "kubeinit", "init", "phase", "preflight", "--config", configPath, "--image-archive", "/root/images.tar")
}
