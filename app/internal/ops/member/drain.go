package member

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/cluster"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/util/await"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// evictionInterval spaces the requests for a pod whose eviction has been refused.
const evictionInterval = 2 * time.Second

// drainer empties one Node.
type drainer struct {
	admin *kube.Cluster
	api   *corev1client.CoreV1Client
	name  string
	// evictions has the pods that were on the Node at the start. A pod that arrives later tolerates the cordon, and would return if evicted.
	evictions map[types.UID]*eviction
}

// eviction is the last request for a pod.
type eviction struct {
	asked   time.Time
	refusal error
}

// Drain cordons a Node, and evicts its pods as their PodDisruptionBudgets allow. Those of DaemonSets and static pods stay.
func Drain(ctx context.Context, sys *node.System, name string, timeout time.Duration, ignored []string) (err error) {
	d := &drainer{admin: connect(sys), name: name, evictions: map[types.UID]*eviction{}}
	if d.api, err = coreClient(sys); err != nil {
		return err
	}
	if err := preflight.Run(ctx, ignored, preflight.Check{Name: "UnmanagedPods", Run: d.checkManaged}); err != nil {
		return err
	}
	object := nodeNamed(name)
	err = d.admin.Edit(ctx, object, func() error {
		// A Node that its operator has cordoned stays so afterwards.
		if !object.Spec.Unschedulable {
			object.Spec.Unschedulable = true
			metav1.SetMetaDataAnnotation(&object.ObjectMeta, cluster.CordonAnnotation, "true")
		}
		return nil
	})
	if err != nil {
		return err
	}
	pods, err := d.pods(ctx)
	if err != nil {
		return err
	}
	for _, pod := range pods {
		d.evictions[pod.UID] = &eviction{}
	}
	err = await.Until(ctx, "the pods to leave "+name, timeout, d.evictRemaining)
	return failure.WithFix(failure.Because(output.ReasonDrainBlocked, err),
		"Give the pod's workload more replicas or room elsewhere, or change its budget; --drain-timeout waits longer. "+name+" stays cordoned meanwhile.")
}

func coreClient(sys *node.System) (*corev1client.CoreV1Client, error) {
	config, err := kube.NewFactory(sys.Real(0).Kubeconfig(asAdmin)).ToRESTConfig()
	if err != nil {
		return nil, err
	}
	return corev1client.NewForConfig(config)
}

// pods returns the pods that a drain must evict.
func (d *drainer) pods(ctx context.Context) ([]corev1.Pod, error) {
	pods, err := kube.List[corev1.Pod](ctx, d.admin, "", metav1.ListOptions{FieldSelector: "spec.nodeName=" + d.name})
	return slices.DeleteFunc(pods, func(pod corev1.Pod) bool {
		owner := metav1.GetControllerOf(&pod)
		ended := pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
		return ended || metav1.HasAnnotation(pod.ObjectMeta, corev1.MirrorPodAnnotationKey) || owner != nil && owner.Kind == "DaemonSet"
	}), err
}

func (d *drainer) checkManaged(ctx context.Context) error {
	pods, err := d.pods(ctx)
	var names []string
	for _, pod := range pods {
		if metav1.GetControllerOf(&pod) == nil && pod.DeletionTimestamp == nil {
			names = append(names, pod.Namespace+"/"+pod.Name)
		}
	}
	if len(names) > 0 {
		return fmt.Errorf("these pods on %s have no controller that would start them elsewhere: %s; move or delete them", d.name, strings.Join(names, ", "))
	}
	return err
}

func (d *drainer) evictRemaining(ctx context.Context) error {
	object := nodeNamed(d.name)
	switch exists, err := d.admin.Get(ctx, object); {
	case err != nil:
		return err
	case !exists || cluster.IsSilent(object):
		// No kubelet is left to stop the pods.
		return nil
	case !object.Spec.Unschedulable:
		return await.Stop(fmt.Errorf("someone has uncordoned %s", d.name))
	}
	pods, err := d.pods(ctx)
	if err != nil {
		return err
	}
	// One reason for each budget or workload is enough.
	refused, stopping := map[string]string{}, ""
	for _, pod := range pods {
		last, name := d.evictions[pod.UID], pod.Namespace+"/"+pod.Name
		if last == nil {
			continue
		}
		if pod.DeletionTimestamp == nil && time.Since(last.asked) >= evictionInterval {
			if last.asked, last.refusal = time.Now(), d.evict(ctx, &pod); last.refusal == nil {
				event.Act(ctx, "evict the pod %s", name)
			}
		}
		if stopping = name; pod.DeletionTimestamp == nil && last.refusal != nil {
			refused[last.refusal.Error()] = fmt.Sprintf("the pod %s cannot be evicted: %v", name, last.refusal)
		}
	}
	switch {
	case len(refused) > 0:
		return errors.New(strings.Join(slices.Sorted(maps.Values(refused)), "; "))
	case stopping != "":
		return fmt.Errorf("the pod %s has not stopped yet", stopping)
	}
	return nil
}

func (d *drainer) evict(ctx context.Context, pod *corev1.Pod) error {
	request := &policyv1.Eviction{
		ObjectMeta:    metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name},
		DeleteOptions: &metav1.DeleteOptions{Preconditions: metav1.NewUIDPreconditions(string(pod.UID))},
	}
	err := d.api.RESTClient().Post().Namespace(pod.Namespace).Resource("pods").Name(pod.Name).SubResource("eviction").Body(request).MaxRetries(0).Do(ctx).Error()
	// Only the error's status cause names the PodDisruptionBudget.
	if cause, found := apierrors.StatusCause(err, policyv1.DisruptionBudgetCause); found {
		return errors.New(strings.Replace(cause.Message, "The disruption budget", "the PodDisruptionBudget", 1))
	}
	return err
}

// Uncordon uncordons a Node, but only if Drain cordoned it.
func Uncordon(ctx context.Context, sys *node.System, name string) error {
	object := nodeNamed(name)
	return connect(sys).Edit(ctx, object, func() error {
		if metav1.HasAnnotation(object.ObjectMeta, cluster.CordonAnnotation) {
			delete(object.Annotations, cluster.CordonAnnotation)
			object.Spec.Unschedulable = false
		}
		return nil
	})
}
