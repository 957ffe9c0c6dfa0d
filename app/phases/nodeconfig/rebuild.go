package nodeconfig

import (
	"cmp"
	"fmt"
	"path"
	"reflect"
	"slices"

	corev1 "k8s.io/api/core/v1"
	certutil "k8s.io/client-go/util/cert"
	"k8s.io/utils/ptr"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/phases/agent"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/patches"
	"github.com/kubeinit/kubeinit/app/util/pki"
	"github.com/kubeinit/kubeinit/app/util/release"
)

// rebuild returns the configuration under which this control plane's files would be written as they are. published is cluster-info's endpoint, if known.
func rebuild(h *host.Host, local *kubeinit.ClusterRuntimeConfig, set patches.Set, published string) (*kubeinit.ClusterRuntimeConfig, error) {
	running := map[string]*corev1.Pod{}
	for _, component := range kubeinit.StaticPods() {
		pod, err := podmanifest.Read(h, component)
		if err != nil {
			return nil, err
		}
		if podmanifest.Image(pod) != "" {
			running[component] = pod
		}
	}
	if running[kubeinit.APIServer] == nil {
		return nil, fmt.Errorf("%s is missing", kubeinit.ManifestPath(kubeinit.APIServer))
	}
	cfg := new(*local)
	installed, _ := agent.ReadConfig(h) // The agent reports a damaged file, and then has no options.
	cfg.Agent, cfg.Settings.VirtualIP, cfg.Kubelet = installed.AgentOptions, installed.VirtualIP, local.Kubelet.Clone()
	delete(cfg.Kubelet, "containerRuntimeEndpoint")
	if cfg.Kubelet.Text("resolvConf") == kubelet.ResolvedConf {
		delete(cfg.Kubelet, "resolvConf")
	}
	// admin.conf may have been pointed elsewhere by hand. Beside a local load balancer, cluster-info names the first control plane.
	if published == "" || cfg.Agent.LocalLoadBalancer {
		published = kubeconfig.Endpoint(h, kubeinit.AdminKubeconfig)
	}
	// An endpoint that is this node's own address cannot be told from none. Only with one can additional control planes join.
	if !cfg.Agent.LocalLoadBalancer || published != cfg.LocalEndpoint() {
		cfg.Cluster.ControlPlaneEndpoint = published
	}
	rebuildSettings(cfg, running)
	if err := rebuildNames(h, cfg); err != nil {
		return nil, err
	}
	defaults, err := StaticPods(h.WithEnviron(Environ(h, cfg)), cfg, set, 0)
	if err != nil {
		return nil, err
	}
	for _, pod := range defaults {
		switch extra := beyond(pod, running[pod.Name]); pod.Name {
		case kubeinit.APIServer:
			cfg.Cluster.APIServer.Component = extra
		case kubeinit.ControllerManager:
			cfg.Cluster.ControllerManager = extra
		case kubeinit.Scheduler:
			cfg.Cluster.Scheduler = extra
		case kubeinit.Etcd:
			cfg.Cluster.Etcd.Local.ExtraEnvs = extra.ExtraEnvs
			// These flags only record how this one member joined its cluster.
			cfg.Cluster.Etcd.Local.ExtraArgs = slices.DeleteFunc(extra.ExtraArgs, func(arg v1beta4.Arg) bool {
				return arg.Name == "initial-cluster" || arg.Name == "initial-cluster-state"
			})
		}
	}
	return cfg, nil
}

// rebuildSettings fills in the fields that the components' default flags and images derive from.
func rebuildSettings(cfg *kubeinit.ClusterRuntimeConfig, running map[string]*corev1.Pod) {
	cluster, apiServer, controllerManager := &cfg.Cluster, running[kubeinit.APIServer], running[kubeinit.ControllerManager]
	cluster.ImageRepository = path.Dir(podmanifest.Image(apiServer))
	cluster.ClusterName = cmp.Or(podmanifest.Flag(controllerManager, "cluster-name"), cluster.ClusterName)
	cluster.Networking.PodSubnet = podmanifest.Flag(controllerManager, "cluster-cidr")
	cluster.Networking.DNSDomain = cmp.Or(cfg.Kubelet.Text("clusterDomain"), cluster.Networking.DNSDomain)
	if security := apiServer.Spec.SecurityContext; security != nil && len(security.SupplementalGroups) > 0 && security.RunAsUser != nil {
		cluster.FeatureGates = map[string]bool{release.RootlessControlPlane: true}
	}
	if cluster.Etcd.Local == nil {
		return
	}
	cluster.Etcd.Local = new(*cluster.Etcd.Local)
	if member := running[kubeinit.Etcd]; member != nil {
		image := podmanifest.Image(member)
		cluster.Etcd.Local.DataDir = cmp.Or(podmanifest.EtcdDataDir(member), cluster.Etcd.Local.DataDir)
		if path.Dir(image) != cluster.ImageRepository {
			cluster.Etcd.Local.ImageRepository = path.Dir(image)
		}
	}
}

// rebuildNames takes the kind of key, and the names that no default gives, from the certificates.
func rebuildNames(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) error {
	lists := map[string]*[]string{"apiserver": &cfg.Cluster.APIServer.CertSANs}
	if local := cfg.Cluster.Etcd.Local; local != nil {
		lists["etcd-server"], lists["etcd-peer"] = &local.ServerCertSANs, &local.PeerCertSANs
	}
	for _, cert := range certs.Table() {
		if lists[cert.Name] == nil {
			continue
		}
		data, err := h.Read(cfg.CertPath(cert.File + ".crt"))
		if err != nil {
			return err
		}
		if chain, err := certutil.ParseCertsPEM(data); err == nil {
			*lists[cert.Name] = cert.Unneeded(cfg, pki.IdentityOf(chain[0]).Names)
			cfg.Cluster.EncryptionAlgorithm = cmp.Or(string(pki.AlgorithmOf(chain[0].PublicKey)), cfg.Cluster.EncryptionAlgorithm)
		}
	}
	return nil
}

// beyond returns the flags, variables and volumes that a running pod, which may be nil, has beyond the default one.
func beyond(defaults, running *corev1.Pod) (extra v1beta4.Component) {
	if running == nil {
		return extra
	}
	given, standard := podmanifest.Args(running), podmanifest.Args(defaults)
	for _, arg := range given {
		// A configured flag replaces the default of its name, so a repeated flag is needed with all its values.
		if slices.ContainsFunc(given, func(other v1beta4.Arg) bool { return other.Name == arg.Name && !slices.Contains(standard, other) }) {
			extra.ExtraArgs = append(extra.ExtraArgs, arg)
		}
	}
	for _, env := range running.Spec.Containers[0].Env {
		if !slices.ContainsFunc(defaults.Spec.Containers[0].Env, func(other corev1.EnvVar) bool { return reflect.DeepEqual(env, other) }) {
			extra.ExtraEnvs = append(extra.ExtraEnvs, env)
		}
	}
	mounts := hostMounts(defaults)
	extra.ExtraVolumes = slices.DeleteFunc(hostMounts(running), func(mount v1beta4.HostPathMount) bool { return slices.Contains(mounts, mount) })
	return extra
}

func hostMounts(pod *corev1.Pod) (mounts []v1beta4.HostPathMount) {
	for _, mount := range pod.Spec.Containers[0].VolumeMounts {
		for _, volume := range pod.Spec.Volumes {
			if source := volume.HostPath; volume.Name == mount.Name && source != nil {
				mounts = append(mounts, v1beta4.HostPathMount{
					Name: mount.Name, HostPath: source.Path, MountPath: mount.MountPath, ReadOnly: mount.ReadOnly, PathType: ptr.Deref(source.Type, ""),
				})
			}
		}
	}
	return mounts
}
