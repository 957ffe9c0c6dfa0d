package controlplane

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/util/host"
)

func apiServer(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) (podmanifest.Spec, map[string]string) {
	args := cfg.Cluster.APIServer.ExtraArgs
	flags := map[string]string{
		"advertise-address":                  cfg.LocalAPIEndpoint.AdvertiseAddress,
		"allow-privileged":                   "true",
		"authorization-mode":                 "Node,RBAC",
		"client-ca-file":                     cfg.CertPath("ca.crt"),
		"enable-admission-plugins":           "NodeRestriction",
		"enable-bootstrap-token-auth":        "true",
		"kubelet-client-certificate":         cfg.CertPath("apiserver-kubelet-client.crt"),
		"kubelet-client-key":                 cfg.CertPath("apiserver-kubelet-client.key"),
		"kubelet-preferred-address-types":    "InternalIP,ExternalIP,Hostname",
		"proxy-client-cert-file":             cfg.CertPath("front-proxy-client.crt"),
		"proxy-client-key-file":              cfg.CertPath("front-proxy-client.key"),
		"requestheader-allowed-names":        "front-proxy-client",
		"requestheader-client-ca-file":       cfg.CertPath("front-proxy-ca.crt"),
		"requestheader-extra-headers-prefix": "X-Remote-Extra-",
		"requestheader-group-headers":        "X-Remote-Group",
		"requestheader-username-headers":     "X-Remote-User",
		"secure-port":                        strconv.Itoa(int(cfg.LocalAPIEndpoint.BindPort)),
		"service-account-issuer":             "https://kubernetes.default.svc." + cfg.Cluster.Networking.DNSDomain,
		"service-account-key-file":           cfg.CertPath("sa.pub"),
		"service-account-signing-key-file":   cfg.CertPath("sa.key"),
		"service-cluster-ip-range":           cfg.Cluster.Networking.ServiceSubnet,
		"tls-cert-file":                      cfg.CertPath("apiserver.crt"),
		"tls-private-key-file":               cfg.CertPath("apiserver.key"),
	}
	maps.Copy(flags, etcdClientFlags(cfg))
	// Without this, a server that is told to stop keeps its watches open until it is killed.
	tune(h, kubeinit.APIServer, flags, args, map[string]string{"shutdown-watch-termination-grace-period": "2s"})
	// The API server refuses to have both.
	if _, structured := kubeinit.ArgValue(args, "authorization-config"); structured {
		delete(flags, "authorization-mode")
	}
	mounts := trustMounts(h, cfg)
	if external := cfg.Cluster.Etcd.External; external != nil {
		mounts = externalEtcdMounts(mounts, external)
	}
	address, _ := kubeinit.ArgValue(args, "bind-address")
	return podmanifest.Spec{
		CPU:         "250m",
		Mounts:      mounts,
		Annotations: map[string]string{EndpointAnnotation: cfg.LocalEndpoint()},
		Health: podmanifest.Health{
			Scheme: corev1.URISchemeHTTPS, Host: cmp.Or(probeHost(address), cfg.LocalAPIEndpoint.AdvertiseAddress),
			Port:    podmanifest.Port(args, "secure-port", cfg.LocalAPIEndpoint.BindPort),
			Startup: "/livez", Live: "/livez", Ready: "/readyz",
		},
	}, flags
}

func etcdClientFlags(cfg *kubeinit.ClusterRuntimeConfig) map[string]string {
	if external := cfg.Cluster.Etcd.External; external != nil {
		flags := map[string]string{
			"etcd-servers": strings.Join(external.Endpoints, ","),
			"etcd-cafile":  external.CAFile, "etcd-certfile": external.CertFile, "etcd-keyfile": external.KeyFile,
		}
		maps.DeleteFunc(flags, func(_, value string) bool { return value == "" })
		return flags
	}
	advertised, _ := kubeinit.ArgValue(cfg.Cluster.Etcd.Local.ExtraArgs, "advertise-client-urls")
	return map[string]string{
		"etcd-servers":  cmp.Or(advertised, "https://"+netip.AddrPortFrom(cfg.Loopback(), kubeinit.EtcdClientPort).String()),
		"etcd-cafile":   cfg.CertPath("etcd/ca.crt"),
		"etcd-certfile": cfg.CertPath("apiserver-etcd-client.crt"),
		"etcd-keyfile":  cfg.CertPath("apiserver-etcd-client.key"),
	}
}

// clientFlags are those of a component that serves only its health and metrics.
func clientFlags(kubeconfig string) map[string]string {
	return map[string]string{
		"authentication-kubeconfig": kubeconfig,
		"authorization-kubeconfig":  kubeconfig,
		"bind-address":              "127.0.0.1",
		"kubeconfig":                kubeconfig,
		"leader-elect":              "true",
	}
}

func controllerManager(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) (podmanifest.Spec, map[string]string) {
	args := cfg.Cluster.ControllerManager.ExtraArgs
	flags := clientFlags(kubeinit.ControllerManagerKubeconfig)
	maps.Copy(flags, map[string]string{
		"client-ca-file":                   cfg.CertPath("ca.crt"),
		"cluster-name":                     cfg.Cluster.ClusterName,
		"cluster-signing-cert-file":        cfg.CertPath("ca.crt"),
		"cluster-signing-key-file":         cfg.CertPath("ca.key"),
		"controllers":                      "*,bootstrapsigner,tokencleaner",
		"requestheader-client-ca-file":     cfg.CertPath("front-proxy-ca.crt"),
		"root-ca-file":                     cfg.CertPath("ca.crt"),
		"service-account-private-key-file": cfg.CertPath("sa.key"),
		"use-service-account-credentials":  "true",
	})
	if signer(h, cfg) != nil {
		flags[SigningFlag] = SignerPath(cfg)
	}
	// Under an external CA there is nothing to sign with; empty values turn the signer off.
	if h.Exists(cfg.CertPath("ca.crt")) && !h.Exists(cfg.CertPath("ca.key")) {
		flags["cluster-signing-cert-file"], flags["cluster-signing-key-file"] = "", ""
	}
	if networking := cfg.Cluster.Networking; networking.PodSubnet != "" {
		flags["allocate-node-cidrs"], flags["cluster-cidr"], flags["service-cluster-ip-range"] = "true", networking.PodSubnet, networking.ServiceSubnet
	}
	// At its default of 20 requests a second, it takes 5 s to start its controllers.
	tune(h, kubeinit.ControllerManager, flags, args, map[string]string{"kube-api-qps": "200", "kube-api-burst": "400"})
	mounts := append(trustMounts(h, cfg), kubeconfigMount(kubeinit.ControllerManagerKubeconfig))
	if cfg.Release().MountsFlexVolumes() {
		const defaultDir = "/usr/libexec/kubernetes/kubelet-plugins/volume/exec"
		// With a read-only /usr, as on Flatcar, the kubelet could not make the directory, and would never start the pod.
		if dir, _ := kubeinit.ArgValue(args, "flex-volume-plugin-dir"); dir != "" || h.Exists(defaultDir) || !h.IsReadOnly(defaultDir) {
			mounts = append(mounts, podmanifest.Mount("flexvolume-dir", cmp.Or(dir, defaultDir), corev1.HostPathDirectoryOrCreate, false))
		}
	}
	return podmanifest.Spec{CPU: "200m", Mounts: mounts, Health: localHealth(args, kubeinit.ControllerManagerPort, "/healthz")}, flags
}

// tune adds flags that kubeadm does not set. It does not add them to an existing manifest that lacks them,
// such as one from kubeadm, nor if the user has set any of them.
func tune(h *host.Host, component string, flags map[string]string, given []v1beta4.Arg, tuning map[string]string) {
	if slices.ContainsFunc(given, func(arg v1beta4.Arg) bool { return tuning[arg.Name] != "" }) {
		return
	}
	existing, _ := podmanifest.Read(h, component)
	for name, value := range tuning {
		if existing == nil || podmanifest.Flag(existing, name) == value {
			flags[name] = value
		}
	}
}

func scheduler(cfg *kubeinit.ClusterRuntimeConfig) (podmanifest.Spec, map[string]string) {
	health := localHealth(cfg.Cluster.Scheduler.ExtraArgs, kubeinit.SchedulerPort, "/healthz")
	if cfg.Release().SchedulerHasReadyz() {
		health.Startup, health.Live, health.Ready = "/livez", "/livez", "/readyz"
	}
	spec := podmanifest.Spec{CPU: "100m", Health: health}
	spec.Mounts = append(spec.Mounts, kubeconfigMount(kubeinit.SchedulerKubeconfig))
	return spec, clientFlags(kubeinit.SchedulerKubeconfig)
}
