package kubeinit

import "path"

// The paths that kubeadm and the kubelet's packaged unit agree on.
const (
	KubernetesDir = "/etc/kubernetes"
	ManifestsDir  = KubernetesDir + "/manifests"
	// TmpDir holds what an upgrade or a recovery has moved out of the way.
	TmpDir = KubernetesDir + "/tmp"

	AdminKubeconfig             = KubernetesDir + "/admin.conf"
	SuperAdminKubeconfig        = KubernetesDir + "/super-admin.conf"
	KubeletKubeconfig           = KubernetesDir + "/kubelet.conf"
	BootstrapKubeconfig         = KubernetesDir + "/bootstrap-kubelet.conf"
	ControllerManagerKubeconfig = KubernetesDir + "/controller-manager.conf"
	SchedulerKubeconfig         = KubernetesDir + "/scheduler.conf"

	KubeletDir          = "/var/lib/kubelet"
	KubeletConfigFile   = KubeletDir + "/config.yaml"
	KubeletInstanceFile = KubeletDir + "/instance-config.yaml"
	KubeletFlagsFile    = KubeletDir + "/kubeadm-flags.env"
)

// The static pods of a control plane, by the names of their manifests, containers and binaries.
const (
	Etcd              = "etcd"
	APIServer         = "kube-apiserver"
	ControllerManager = "kube-controller-manager"
	Scheduler         = "kube-scheduler"
)

// StaticPods lists the control plane's static pods in dependency order.
func StaticPods() []string { return []string{Etcd, APIServer, ControllerManager, Scheduler} }

// ManifestPath returns the manifest of a static pod.
func ManifestPath(component string) string { return path.Join(ManifestsDir, component+".yaml") }

// CertPath returns a file in the certificates directory, such as etcd/ca.crt.
func (c *ClusterRuntimeConfig) CertPath(name string) string {
	return path.Join(c.Cluster.CertificatesDir, name)
}

// KubeletClientCertPath returns the file in which the kubelet keeps its current certificate and key.
func (c *ClusterRuntimeConfig) KubeletClientCertPath() string {
	dir, given := ArgValue(c.Node.KubeletExtraArgs, "cert-dir")
	if !given {
		dir = KubeletDir + "/pki"
	}
	return path.Join(dir, "kubelet-client-current.pem")
}

// KubeletServerCertPath returns the file that holds the kubelet's current serving certificate, if the cluster signs that certificate.
func (c *ClusterRuntimeConfig) KubeletServerCertPath() string {
	return path.Join(path.Dir(c.KubeletClientCertPath()), "kubelet-server-current.pem")
}
