package hardening

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"sync"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	podsecurity "k8s.io/pod-security-admission/api"
	"k8s.io/pod-security-admission/policy"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/cis"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// EnforcesPodSecurity reports whether a configuration has the profile's Pod Security.
func EnforcesPodSecurity(cfg *kubeinit.ClusterRuntimeConfig) bool {
	file, _ := kubeinit.ArgValue(cfg.Cluster.APIServer.ExtraArgs, cis.AdmissionFlag)
	return slices.Contains(cis.Paths(cfg), file)
}

// RefusedWorkloads names each running workload whose next pod the profile would refuse, with the reason.
func RefusedWorkloads(ctx context.Context, cluster *kube.Cluster) ([]string, error) {
	namespaces, err := kube.List[corev1.Namespace](ctx, cluster, "", metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	var refused []string
	for _, namespace := range namespaces {
		if !takesDefault(namespace.Name, namespace.Labels) {
			continue
		}
		pods, err := kube.List[corev1.Pod](ctx, cluster, namespace.Name, metav1.ListOptions{})
		if err != nil {
			return nil, err
		}
		for _, pod := range pods {
			if reason := refusal(pod.ObjectMeta, pod.Spec); reason != "" && pod.Status.Phase != corev1.PodSucceeded && pod.Status.Phase != corev1.PodFailed {
				refused = append(refused, fmt.Sprintf("%s (%s)", workloadOf(&pod), reason))
			}
		}
	}
	slices.Sort(refused)
	return slices.Compact(refused), nil
}

// takesDefault reports whether the profile's Pod Security level applies to a namespace. The namespace's own label overrides it.
func takesDefault(name string, labels map[string]string) bool {
	return labels[podsecurity.EnforceLevelLabel] == "" && !slices.Contains(cis.Exempt, name)
}

var newEvaluator = sync.OnceValues(func() (policy.Evaluator, error) { return policy.NewEvaluator(policy.DefaultChecks(), nil) })

// refusal says why the level baseline refuses a pod, or returns "".
func refusal(meta metav1.ObjectMeta, spec corev1.PodSpec) string {
	evaluator, err := newEvaluator()
	if err != nil {
		return err.Error()
	}
	result := policy.AggregateCheckResults(evaluator.EvaluatePod(podsecurity.LevelVersion{Level: podsecurity.LevelBaseline, Version: podsecurity.LatestVersion()}, &meta, &spec))
	return result.ForbiddenReason()
}

func workloadOf(pod *corev1.Pod) string {
	kind, name := "Pod", pod.Name
	if owner := metav1.GetControllerOf(pod); owner != nil && owner.Kind != "Node" {
		kind, name = owner.Kind, owner.Name
	}
	if deployment, has := strings.CutSuffix(name, "-"+pod.Labels[appsv1.DefaultDeploymentUniqueLabelKey]); has && kind == "ReplicaSet" {
		kind, name = "Deployment", deployment
	}
	return kind + " " + pod.Namespace + "/" + name
}

// RefusedManifests is like RefusedWorkloads, for the workloads in manifests that will be applied to a new cluster.
func RefusedManifests(manifests []kube.Manifest) (refused []string) {
	labels := map[string]map[string]string{}
	for _, m := range manifests {
		if m.GetKind() == "Namespace" {
			labels[m.GetName()] = m.GetLabels()
		}
	}
	for _, m := range manifests {
		var workload struct {
			Spec struct{ Template corev1.PodTemplateSpec }
		}
		namespace := cmp.Or(m.GetNamespace(), metav1.NamespaceDefault)
		if data, err := m.MarshalJSON(); err != nil || json.Unmarshal(data, &workload) != nil || !takesDefault(namespace, labels[namespace]) {
			continue
		}
		if reason := refusal(workload.Spec.Template.ObjectMeta, workload.Spec.Template.Spec); reason != "" {
			refused = append(refused, fmt.Sprintf("%s %s/%s (%s)", m.GetKind(), namespace, m.GetName(), reason))
		}
	}
	return refused
}

// Exemption is the advice on how to let a namespace's refused pods run.
const Exemption = "to let them run, give their namespace the label " + podsecurity.EnforceLevelLabel + "=privileged"
