// Package member implements the internal commands that the cluster commands run on a node, beyond those that a person would run there.
// Both ends run the same release, so its documents have no compatibility guarantee.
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

// connect returns an administrator's client, with a timeout long enough to outlast an API server's restart.
func connect(sys *node.System) *kube.Cluster {
	return sys.Real(node.DefaultTimeouts().KubernetesAPICall.Duration).Cluster(asAdmin)
}

// Facts returns this host's node status.
// With settle, it first finishes or rolls back what an interrupted run has left, and fails if another run holds the host's lock.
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
	// Suppress warnings: the workstation decides whether anything that is missing matters.
	facts, err := status.Read(event.Silent(ctx), sys, criSocket)
	// node status does not count a host that has only a cluster's keys as a node, but such a host must not be mistaken for a clean one.
	if record, _ := nodestate.ReadRecord(sys.Host); facts.Role == output.RoleNone && sys.Host.Exists(v1beta4.DefaultCertificatesDir+"/ca.key") {
		facts.UnfinishedOperation = record.Unfinished
	}
	return facts, err
}

// removeStrays deletes the secrets that a killed run on a workstation has left. It keeps recent files, which another operator's diff may be using.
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
	// TightBudgets names the PodDisruptionBudgets that cover pods and currently allow no disruption.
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
