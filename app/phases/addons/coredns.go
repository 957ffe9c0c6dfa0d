// Package addons installs CoreDNS, kube-proxy and the user's manifests.
package addons

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/phases/internal/rbac"
	"github.com/kubeinit/kubeinit/app/phases/marknode"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/patches"
)

// CoreDNS names the addon's Deployment, ConfigMap, ServiceAccount and container.
const CoreDNS = "coredns"

const corefileFormat = `.:53 {
    errors
    health {
       lameduck 5s
    }
    ready
    kubernetes %[1]s in-addr.arpa ip6.arpa {
       pods insecure
       fallthrough in-addr.arpa ip6.arpa
       ttl 30
    }
    prometheus :9153
    forward . /etc/resolv.conf {
       max_concurrent 1000
    }
    cache 30%[2]s
    loop
    reload
    loadbalance
}
`

const uncachedDomain = ` {
       disable success %[1]s
       disable denial %[1]s
    }`

func corefile(cfg *kubeinit.ClusterRuntimeConfig) string {
	domain, cacheOptions := cfg.Cluster.Networking.DNSDomain, ""
	if !cfg.Release().CoreDNSCachesClusterNames() {
		cacheOptions = fmt.Sprintf(uncachedDomain, domain)
	}
	return fmt.Sprintf(corefileFormat, domain, cacheOptions)
}

// EnsureCoreDNS installs CoreDNS. An existing installation keeps its Corefile, migrated if need be, its Service, and
// whatever operators and autoscalers have changed in its Deployment, except for the image and what patches set.
//
// started is called before the Service is created, and may wait for the pods. kube-proxy rewrites its rules
// at most once a second, so a Service whose pods are not ready yet would delay the update that matters.
func EnsureCoreDNS(ctx context.Context, cluster *kube.Cluster, cfg *kubeinit.ClusterRuntimeConfig, set patches.Set, started func(context.Context) error) error {
	running, template := workload(CoreDNS)
	installed, err := cluster.Get(ctx, running)
	if err != nil && !errors.Is(err, event.ErrUnknown) {
		return err
	}
	plain := coreDNSDeployment(cfg, cfg.Release().NamesProbePorts())
	objects, err := coreDNSObjects(cfg, plain, set)
	if err != nil {
		return err
	}
	deployment := objects[len(objects)-1]
	for _, object := range objects[:len(objects)-1] {
		if err := ensureKeepingEdits(ctx, cluster, object); err != nil {
			return err
		}
	}
	// This comes first: once the Deployment has the new image, a second run cannot tell the former version.
	if installed {
		if err := migrateCorefile(ctx, cluster, mainContainer(&template.Spec, CoreDNS).Image, mainContainer(&templateOf(deployment).Spec, CoreDNS).Image); err != nil {
			return err
		}
	}
	err = ensureWorkload(ctx, cluster, plain, deployment, func(live *corev1.PodSpec) kube.Object {
		probe := mainContainer(live, CoreDNS).LivenessProbe
		return coreDNSDeployment(cfg, probe != nil && probe.HTTPGet != nil && probe.HTTPGet.Port.Type == intstr.String)
	})
	if err != nil {
		return err
	}
	if err := started(ctx); err != nil {
		return err
	}
	// A Service's address cannot change, and its operators may have chosen another.
	if exists, _ := cluster.Get(ctx, dnsService(cfg)); exists && installed {
		return nil
	}
	return cluster.Ensure(ctx, dnsService(cfg))
}

// ensureKeepingEdits leaves an existing Corefile alone, and keeps the rules that were added to the role for additional plugins.
func ensureKeepingEdits(ctx context.Context, cluster *kube.Cluster, object kube.Object) error {
	live := object.DeepCopyObject().(kube.Object)
	found, err := cluster.Get(ctx, live)
	if err != nil && !errors.Is(err, event.ErrUnknown) {
		return err
	}
	if _, isCorefile := object.(*corev1.ConfigMap); found && isCorefile {
		return nil
	}
	if role, isRole := object.(*rbacv1.ClusterRole); found && isRole {
		present := live.(*rbacv1.ClusterRole).Rules
		role.Rules = slices.Concat(present, slices.DeleteFunc(role.Rules, func(rule rbacv1.PolicyRule) bool {
			return slices.ContainsFunc(present, func(other rbacv1.PolicyRule) bool { return reflect.DeepEqual(rule, other) })
		}))
	}
	return cluster.Ensure(ctx, object)
}

// CoreDNSObjects returns what a new installation of CoreDNS consists of.
func CoreDNSObjects(cfg *kubeinit.ClusterRuntimeConfig, set patches.Set) ([]kube.Object, error) {
	objects, err := coreDNSObjects(cfg, coreDNSDeployment(cfg, cfg.Release().NamesProbePorts()), set)
	return append(objects, dnsService(cfg)), err
}

// coreDNSObjects returns all objects but the Service. The Corefile comes first, and the Deployment after everything that its pods need.
func coreDNSObjects(cfg *kubeinit.ClusterRuntimeConfig, deployment *appsv1.Deployment, set patches.Set) ([]kube.Object, error) {
	deployment, err := patches.Apply(set, patches.CoreDNSDeployment, deployment, appsv1.Deployment{})
	if err != nil {
		return nil, err
	}
	watch := []string{"list", "watch"}
	return []kube.Object{
		&corev1.ConfigMap{ObjectMeta: kube.System(CoreDNS), Data: map[string]string{corefileKey: corefile(cfg)}},
		&corev1.ServiceAccount{ObjectMeta: kube.System(CoreDNS)},
		&rbacv1.ClusterRole{ObjectMeta: metav1.ObjectMeta{Name: "system:coredns"}, Rules: []rbacv1.PolicyRule{
			{Verbs: watch, APIGroups: []string{""}, Resources: []string{"endpoints", "services", "pods", "namespaces"}},
			{Verbs: watch, APIGroups: []string{"discovery.k8s.io"}, Resources: []string{"endpointslices"}},
		}},
		rbac.Bind("system:coredns", "system:coredns", rbac.ServiceAccount(CoreDNS)),
		deployment,
	}, nil
}

func dnsLabels() map[string]string { return map[string]string{"k8s-app": "kube-dns"} }

func dnsService(cfg *kubeinit.ClusterRuntimeConfig) *corev1.Service {
	port := func(name string, number int32, protocol corev1.Protocol) corev1.ServicePort {
		return corev1.ServicePort{Name: name, Port: number, Protocol: protocol, TargetPort: intstr.FromInt32(number)}
	}
	service := &corev1.Service{ObjectMeta: kube.System("kube-dns"), Spec: corev1.ServiceSpec{
		ClusterIP: cfg.DNSAddress().String(),
		Selector:  dnsLabels(),
		Ports:     []corev1.ServicePort{port("dns", 53, corev1.ProtocolUDP), port("dns-tcp", 53, corev1.ProtocolTCP), port("metrics", 9153, corev1.ProtocolTCP)},
	}}
	service.Labels = map[string]string{"k8s-app": "kube-dns", "kubernetes.io/cluster-service": "true", "kubernetes.io/name": "CoreDNS"}
	service.Annotations = map[string]string{"prometheus.io/port": "9153", "prometheus.io/scrape": "true"}
	return service
}

func coreDNSDeployment(cfg *kubeinit.ClusterRuntimeConfig, namedProbePorts bool) *appsv1.Deployment {
	apart := corev1.WeightedPodAffinityTerm{Weight: 100, PodAffinityTerm: corev1.PodAffinityTerm{
		TopologyKey: corev1.LabelHostname,
		LabelSelector: &metav1.LabelSelector{MatchExpressions: []metav1.LabelSelectorRequirement{
			{Key: "k8s-app", Operator: metav1.LabelSelectorOpIn, Values: []string{"kube-dns"}},
		}},
	}}
	deployment := &appsv1.Deployment{ObjectMeta: kube.System(CoreDNS), Spec: appsv1.DeploymentSpec{
		Replicas: new(int32(2)),
		Selector: &metav1.LabelSelector{MatchLabels: dnsLabels()},
		Strategy: appsv1.DeploymentStrategy{
			Type: appsv1.RollingUpdateDeploymentStrategyType, RollingUpdate: &appsv1.RollingUpdateDeployment{MaxUnavailable: new(intstr.FromInt32(1))},
		},
		Template: corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: dnsLabels()}, Spec: corev1.PodSpec{
			Containers:         []corev1.Container{coreDNSContainer(cfg, namedProbePorts)},
			ServiceAccountName: CoreDNS,
			PriorityClassName:  "system-cluster-critical",
			DNSPolicy:          corev1.DNSDefault,
			NodeSelector:       map[string]string{corev1.LabelOSStable: "linux"},
			Affinity:           &corev1.Affinity{PodAntiAffinity: &corev1.PodAntiAffinity{PreferredDuringSchedulingIgnoredDuringExecution: []corev1.WeightedPodAffinityTerm{apart}}},
			Tolerations: []corev1.Toleration{
				{Key: "CriticalAddonsOnly", Operator: corev1.TolerationOpExists},
				{Key: marknode.ControlPlaneRole, Effect: corev1.TaintEffectNoSchedule},
			},
			Volumes: []corev1.Volume{{Name: "config-volume", VolumeSource: corev1.VolumeSource{ConfigMap: &corev1.ConfigMapVolumeSource{
				LocalObjectReference: corev1.LocalObjectReference{Name: CoreDNS}, Items: []corev1.KeyToPath{{Key: "Corefile", Path: "Corefile"}},
			}}}},
		}},
	}}
	deployment.Labels = dnsLabels()
	return deployment
}

func coreDNSContainer(cfg *kubeinit.ClusterRuntimeConfig, namedProbePorts bool) corev1.Container {
	ports := []corev1.ContainerPort{
		{Name: "dns", ContainerPort: 53, Protocol: corev1.ProtocolUDP},
		{Name: "dns-tcp", ContainerPort: 53, Protocol: corev1.ProtocolTCP},
		{Name: "metrics", ContainerPort: 9153, Protocol: corev1.ProtocolTCP},
	}
	get := func(path, portName string, number int32) corev1.ProbeHandler {
		port := intstr.FromInt32(number)
		if namedProbePorts {
			port = intstr.FromString(portName)
			ports = append(ports, corev1.ContainerPort{Name: portName, ContainerPort: number, Protocol: corev1.ProtocolTCP})
		}
		return corev1.ProbeHandler{HTTPGet: &corev1.HTTPGetAction{Path: path, Port: port, Scheme: corev1.URISchemeHTTP}}
	}
	liveness := &corev1.Probe{ProbeHandler: get("/health", "liveness-probe", 8080), InitialDelaySeconds: 60, TimeoutSeconds: 5, SuccessThreshold: 1, FailureThreshold: 5}
	// Probed each second, a new pod serves up to 9 s sooner. It still takes 30 s of failures to drop out.
	readiness := &corev1.Probe{ProbeHandler: get("/ready", "readiness-probe", 8181), PeriodSeconds: 1, FailureThreshold: 30}
	return corev1.Container{
		Name: CoreDNS, Image: cfg.CoreDNSImage(), ImagePullPolicy: corev1.PullIfNotPresent,
		Args:  []string{"-conf", "/etc/coredns/Corefile"},
		Ports: ports, LivenessProbe: liveness, ReadinessProbe: readiness,
		Resources: corev1.ResourceRequirements{
			Requests: corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("100m"), corev1.ResourceMemory: resource.MustParse("70Mi")},
			Limits:   corev1.ResourceList{corev1.ResourceMemory: resource.MustParse("170Mi")},
		},
		VolumeMounts: []corev1.VolumeMount{{Name: "config-volume", MountPath: "/etc/coredns", ReadOnly: true}},
		SecurityContext: &corev1.SecurityContext{
			AllowPrivilegeEscalation: new(false), ReadOnlyRootFilesystem: new(true),
			Capabilities: &corev1.Capabilities{Add: []corev1.Capability{"NET_BIND_SERVICE"}, Drop: []corev1.Capability{"ALL"}},
		},
	}
}
