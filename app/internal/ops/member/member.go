// Package member holds what the cluster commands ask of a node, beyond the commands that a person would run there.
// Both ends are of one release, so its documents carry no promise.
package member

import (
	"context"
	"errors"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/internal/ops/status"
	"github.com/kubeinit/kubeinit/app/internal/remote"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// asAdmin reaches the cluster from a control plane.
var asAdmin = node.Access{Path: kubeinit.AdminKubeconfig, Balanced: true}

// connect returns the cluster, with the patience that an API server's restart needs.
func connect(sys *node.System) *kube.Cluster {
	return sys.Real(node.DefaultTimeouts().KubernetesAPICall.Duration).Cluster(asAdmin)
}

// Facts is node status. With settle, it first finishes or rolls back what an interrupted run has left, and fails while another run is under way.
func Facts(ctx context.Context, sys *node.System, criSocket string, settle bool) (*output.NodeStatus, error) {
	if settle {
		unlock, err := sys.Lock(ctx)
		if err != nil {
			return nil, err
		}
		defer unlock()
		if err := removeStrays(event.Quiet(ctx), sys.Host); err != nil {
			return nil, err
		}
		sys.Settle(ctx)
	}
	// What is absent is the workstation's to judge.
	facts, err := status.Read(event.Silent(ctx), sys, criSocket)
	// A host that has got no further than a cluster's keys is no node to node status, yet must not be taken for a clean one.
	if record, _ := nodestate.ReadRecord(sys.Host); facts.Role == output.RoleNone && sys.Host.Exists(v1beta4.DefaultCertificatesDir+"/ca.key") {
		facts.UnfinishedOperation = record.Unfinished
	}
	return facts, err
}

// removeStrays deletes the secrets that a workstation has left when it was killed. Recent files may be those of another operator's diff.
func removeStrays(ctx context.Context, h *host.Host) error {
	const inUseFor = 10 * time.Minute
	calls, err := h.List(remote.CallsDir)
	problems := []error{err, h.EmptyDir(ctx, remote.TransferDir)}
	for _, name := range calls {
		if written, err := h.Files.ModTime(remote.CallsDir + "/" + name); err == nil && time.Since(written) > inUseFor {
			problems = append(problems, h.EmptyDir(ctx, remote.CallsDir+"/"+name))
		}
	}
	return errors.Join(problems...)
}

// Listing is what a plan needs to know of the cluster.
type Listing struct {
	output.Header
	Nodes []corev1.Node `json:"nodes"`
	// TightBudgets names the PodDisruptionBudgets that have pods, and let none of them go.
	TightBudgets []string `json:"tightBudgets"`
}

// List reads the Listing on a control plane.
func List(ctx context.Context, sys *node.System) (*Listing, error) {
	cluster := sys.Real(node.InteractiveTimeout).Cluster(asAdmin)
	nodes, err := kube.List[corev1.Node](ctx, cluster, "", metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	for i := range nodes {
		nodes[i].ManagedFields, nodes[i].Status.Images = nil, nil
	}
	listing := &Listing{Header: output.NewHeader("Listing"), Nodes: nodes}
	budgets, err := kube.List[policyv1.PodDisruptionBudget](ctx, cluster, "", metav1.ListOptions{})
	for _, budget := range slices.DeleteFunc(budgets, func(b policyv1.PodDisruptionBudget) bool {
		return b.Status.ExpectedPods == 0 || b.Status.DisruptionsAllowed > 0
	}) {
		listing.TightBudgets = append(listing.TightBudgets, budget.Namespace+"/"+budget.Name)
	}
	return listing, err
}

func nodeNamed(name string) *corev1.Node {
	return &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}}
}
