package addons

import (
	"context"
	"fmt"
	"regexp"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"sigs.k8s.io/yaml"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/phases/internal/rbac"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/patches"
	"github.com/kubeinit/kubeinit/app/util/token"
)

// KubeProxy names the addon's DaemonSet, ConfigMap, ServiceAccount and container.
const KubeProxy = "kube-proxy"

const (
	proxyDir           = "/var/lib/kube-proxy"
	proxyConfigKey     = "config.conf"
	proxyKubeconfigKey = "kubeconfig.conf"
	serviceAccountDir  = "/var/run/secrets/kubernetes.io/serviceaccount"
)

// EnsureKubeProxy installs kube-proxy. It inherits the proxy settings in environ. An existing DaemonSet keeps
// whatever else operators have changed in it, except for the image and what patches set.
func EnsureKubeProxy(ctx context.Context, cluster *kube.Cluster, cfg *kubeinit.ClusterRuntimeConfig, environ []string, set patches.Set) error {
	configMap, objects, err := kubeProxyObjects(cfg, environ, set)
	if err != nil {
		return err
	}
	if err := cluster.EnsureSettings(ctx, configMap, proxySettingMeaning); err != nil {
		return err
	}
	return ensureKubeProxyObjects(ctx, cluster, kubeProxyDaemonSet(cfg, environ), objects, func(live *corev1.PodSpec) kube.Object {
		var inherited []string
		for _, variable := range mainContainer(live, KubeProxy).Env {
			inherited = append(inherited, variable.Name+"="+variable.Value)
		}
		return kubeProxyDaemonSet(cfg, inherited)
	})
}

// UpdateKubeProxy is like EnsureKubeProxy, but leaves the ConfigMap alone, since operators may have pointed its kubeconfig elsewhere.
// An existing DaemonSet keeps its proxy settings too.
func UpdateKubeProxy(ctx context.Context, cluster *kube.Cluster, cfg *kubeinit.ClusterRuntimeConfig, environ []string, set patches.Set) error {
	_, objects, err := kubeProxyObjects(cfg, environ, set)
	if err != nil {
		return err
	}
	plain := kubeProxyDaemonSet(cfg, environ)
	return ensureKubeProxyObjects(ctx, cluster, plain, objects, func(*corev1.PodSpec) kube.Object { return plain })
}

// ensureKubeProxyObjects applies the objects, the last of which must be the patched DaemonSet.
func ensureKubeProxyObjects(ctx context.Context, cluster *kube.Cluster, plain kube.Object, objects []kube.Object, installed baseline) error {
	last := len(objects) - 1
	if err := cluster.Ensure(ctx, objects[:last]...); err != nil {
		return err
	}
	return ensureWorkload(ctx, cluster, plain, objects[last], installed)
}

// EnsureKubeProxySettings stores the ConfigMap that kube-proxy's pods read as they start.
// repoint is given the API's host:port from their kubeconfig, and returns the one to store.
func EnsureKubeProxySettings(ctx context.Context, cluster *kube.Cluster, cfg *kubeinit.ClusterRuntimeConfig, repoint func(endpoint string) string) error {
	configMap, _, err := kubeProxyObjects(cfg, nil, patches.Set{})
	if err != nil {
		return err
	}
	live := configMap.DeepCopy()
	if _, err := cluster.Get(ctx, live); err != nil {
		return err
	}
	configMap.Data[proxyKubeconfigKey] = serverLine.ReplaceAllStringFunc(live.Data[proxyKubeconfigKey], func(line string) string {
		return server(repoint(serverLine.FindStringSubmatch(line)[1]))
	})
	return cluster.EnsureSettings(ctx, configMap, proxySettingMeaning)
}

var serverLine = regexp.MustCompile(`server: https://(\S+)\n`)

func server(endpoint string) string { return "server: https://" + endpoint + "\n" }

// RepointKubeProxy moves kube-proxy from one host:port of the API to another, if it uses that.
func RepointKubeProxy(ctx context.Context, cluster *kube.Cluster, from, to string, now time.Time) error {
	configMap := &corev1.ConfigMap{ObjectMeta: kube.System(KubeProxy)}
	if found, err := cluster.Get(ctx, configMap); !found {
		return err
	}
	err := cluster.Edit(ctx, configMap, func() error {
		configMap.Data[proxyKubeconfigKey] = strings.ReplaceAll(configMap.Data[proxyKubeconfigKey], server(from), server(to))
		return nil
	})
	// A run that was cut short may have made the edit, and not the restart.
	if err != nil || !strings.Contains(configMap.Data[proxyKubeconfigKey], server(to)) {
		return err
	}
	event.Act(ctx, "restart %s", KubeProxy)
	return Restart(event.Quiet(ctx), cluster, KubeProxy, now)
}

// FetchKubeProxy returns the stored KubeProxyConfiguration, or nil if the cluster has none.
func FetchKubeProxy(ctx context.Context, cluster *kube.Cluster) (kubeinit.Document, error) {
	configMap := &corev1.ConfigMap{ObjectMeta: kube.System(KubeProxy)}
	if _, err := cluster.Get(ctx, configMap); err != nil || configMap.Data[proxyConfigKey] == "" {
		return nil, err
	}
	return kubeinit.ParseDocument([]byte(configMap.Data[proxyConfigKey]))
}

// KubeProxyObjects returns what an installation of kube-proxy consists of.
func KubeProxyObjects(cfg *kubeinit.ClusterRuntimeConfig, environ []string, set patches.Set) ([]kube.Object, error) {
	configMap, objects, err := kubeProxyObjects(cfg, environ, set)
	return append([]kube.Object{configMap}, objects...), err
}

func proxySettingMeaning(key, value string) string {
	if kubeconfig, err := kube.ParseKubeconfig([]byte(value)); key == proxyKubeconfigKey && err == nil {
		cluster, _ := kube.Current(kubeconfig)
		return "server: " + cluster.Server + "\n"
	}
	if document, err := kubeinit.ParseDocument([]byte(value)); key == proxyConfigKey && err == nil {
		return document.Meaning()
	}
	return value
}

func kubeProxyObjects(cfg *kubeinit.ClusterRuntimeConfig, environ []string, set patches.Set) (*corev1.ConfigMap, []kube.Object, error) {
	settings, err := yaml.Marshal(cfg.KubeProxy)
	if err != nil {
		return nil, nil, fmt.Errorf("encode kube-proxy's configuration: %w", err)
	}
	// kube-proxy cannot use the kubernetes Service, which it has yet to set up.
	kubeconfig, err := clientcmd.Write(*kube.NewKubeconfig(
		"default", &clientcmdapi.Cluster{Server: "https://" + cfg.NodeEndpoint(), CertificateAuthority: serviceAccountDir + "/ca.crt"},
		"default", &clientcmdapi.AuthInfo{TokenFile: serviceAccountDir + "/token"}))
	if err != nil {
		return nil, nil, fmt.Errorf("encode kube-proxy's kubeconfig: %w", err)
	}
	configMap := &corev1.ConfigMap{ObjectMeta: kube.System(KubeProxy), Data: map[string]string{proxyConfigKey: string(settings), proxyKubeconfigKey: string(kubeconfig)}}
	configMap.Labels = map[string]string{"app": KubeProxy}
	daemonSet, err := patches.Apply(set, patches.KubeProxyDaemonSet, kubeProxyDaemonSet(cfg, environ), appsv1.DaemonSet{})
	if err != nil {
		return nil, nil, err
	}
	objects := append(rbac.AllowGet(KubeProxy, "configmaps", configMap.ObjectMeta, rbac.Group(token.NodeGroup)),
		&corev1.ServiceAccount{ObjectMeta: kube.System(KubeProxy)},
		rbac.Bind("kubeadm:node-proxier", "system:node-proxier", rbac.ServiceAccount(KubeProxy)),
		daemonSet)
	return configMap, objects, nil
}

func kubeProxyDaemonSet(cfg *kubeinit.ClusterRuntimeConfig, environ []string) *appsv1.DaemonSet {
	labels := map[string]string{"k8s-app": KubeProxy}
	nodeName := corev1.EnvVar{Name: "NODE_NAME", ValueFrom: &corev1.EnvVarSource{FieldRef: &corev1.ObjectFieldSelector{FieldPath: "spec.nodeName"}}}
	container := corev1.Container{
		Name: KubeProxy, Image: cfg.KubernetesImage(KubeProxy), ImagePullPolicy: corev1.PullIfNotPresent,
		Command:         []string{"/usr/local/bin/kube-proxy", "--config=" + proxyDir + "/" + proxyConfigKey, "--hostname-override=$(NODE_NAME)"},
		Env:             append([]corev1.EnvVar{nodeName}, podmanifest.ProxyEnv(environ, nil)...),
		SecurityContext: &corev1.SecurityContext{Privileged: new(true)},
		VolumeMounts: []corev1.VolumeMount{
			{Name: KubeProxy, MountPath: proxyDir},
			{Name: "xtables-lock", MountPath: "/run/xtables.lock"},
			{Name: "lib-modules", MountPath: "/lib/modules", ReadOnly: true},
		},
	}
	daemonSet := &appsv1.DaemonSet{ObjectMeta: kube.System(KubeProxy), Spec: appsv1.DaemonSetSpec{
		Selector:       &metav1.LabelSelector{MatchLabels: labels},
		UpdateStrategy: appsv1.DaemonSetUpdateStrategy{Type: appsv1.RollingUpdateDaemonSetStrategyType},
		Template: corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: labels}, Spec: corev1.PodSpec{
			Containers:         []corev1.Container{container},
			ServiceAccountName: KubeProxy,
			PriorityClassName:  "system-node-critical",
			HostNetwork:        true,
			NodeSelector:       map[string]string{corev1.LabelOSStable: "linux"},
			Tolerations:        []corev1.Toleration{{Operator: corev1.TolerationOpExists}},
			Volumes: []corev1.Volume{
				{Name: KubeProxy, VolumeSource: corev1.VolumeSource{ConfigMap: &corev1.ConfigMapVolumeSource{LocalObjectReference: corev1.LocalObjectReference{Name: KubeProxy}}}},
				{Name: "xtables-lock", VolumeSource: corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: "/run/xtables.lock", Type: new(corev1.HostPathFileOrCreate)}}},
				{Name: "lib-modules", VolumeSource: corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: "/lib/modules"}}},
			},
		}},
	}}
	daemonSet.Labels = labels
	return daemonSet
}
