// Package status holds node status, which describes any host and changes nothing.
package status

import (
	"cmp"
	"context"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/node"
	certsops "github.com/kubeinit/kubeinit/app/internal/ops/certs"
	"github.com/kubeinit/kubeinit/app/internal/ops/timers"
	tokenops "github.com/kubeinit/kubeinit/app/internal/ops/token"
	"github.com/kubeinit/kubeinit/app/phases/certs/rotation"
	"github.com/kubeinit/kubeinit/app/phases/health"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/phases/marknode"
	"github.com/kubeinit/kubeinit/app/phases/nodeconfig"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/timer"
	"github.com/kubeinit/kubeinit/app/phases/uploadconfig"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/release"
)

// Read describes this host. A part that cannot be read draws a warning, and does not stop the rest. criSocket may be empty.
func Read(ctx context.Context, sys *node.System, criSocket string) (*output.NodeStatus, error) {
	h := sys.Host
	status := &output.NodeStatus{
		Header: output.NewHeader("NodeStatus"), KubeinitVersion: release.Build().GitVersion, Host: readHost(h), Role: output.RoleNone,
		Components: []output.Component{}, InterruptedChanges: []string{}, PendingChanges: []string{}, Certificates: []output.Certificate{}, Timers: map[string]output.Timer{},
	}
	if !h.Machine.Privileged() {
		event.Warn(ctx, "without root, the container runtime, the certificates and the cluster may not be readable")
	}
	socket, err := config.CRISocket(ctx, h, criSocket)
	if succeeded(ctx, "the container runtime", err) {
		status.Runtime = readRuntime(ctx, h, socket)
	}
	status.KubeletVersion, _ = h.Machine.KubeletVersion(ctx) // A bare host has none.
	unit, _ := h.Services.Status(ctx, kubelet.Unit)
	status.KubeletRunning = unit.Running
	for _, name := range []string{timer.Renewal, timer.Backup} {
		if found, err := timers.Status(ctx, sys, name); succeeded(ctx, name+".timer", err) {
			status.Timers[name+".timer"] = found.Timer
		}
	}
	// A host with a damaged record is described as a node.
	if state, err := nodestate.Classify(h); !succeeded(ctx, "the node record", err) || state.Stage != nodestate.Fresh {
		readNode(ctx, sys, state, socket, status)
	}
	return status, context.Cause(ctx)
}

// succeeded reports whether a part was read, and otherwise warns.
func succeeded(ctx context.Context, what string, err error) bool {
	if err != nil {
		event.Warn(ctx, "cannot read %s: %s", what, failure.FirstLine(err))
	}
	return err == nil
}

func readRuntime(ctx context.Context, h *host.Host, socket string) *output.Runtime {
	asked, cancel := context.WithTimeout(ctx, node.QuickTimeout)
	defer cancel()
	info, err := h.Runtime(socket).Info(asked)
	if err == nil {
		return &output.Runtime{Name: info.Name, Version: info.Version, Socket: socket, NetworkReady: info.NetworkReady}
	}
	if h.Exists(strings.TrimPrefix(socket, "unix://")) {
		succeeded(ctx, "the container runtime", err)
	}
	return nil
}

func readNode(ctx context.Context, sys *node.System, state nodestate.State, socket string, status *output.NodeStatus) {
	h := sys.Host
	if status.Role = output.RoleWorker; h.Exists(kubeinit.ManifestPath(kubeinit.APIServer)) || state.Command == nodestate.Init {
		status.Role = output.RoleControlPlane
	}
	status.UnfinishedOperation, status.PendingChanges = unfinishedOperation(h, state), nil
	saved, err := h.List(nodestate.RollbackDir)
	succeeded(ctx, nodestate.RollbackDir, err)
	for _, file := range saved {
		if component, isSaved := strings.CutSuffix(file, ".json"); isSaved {
			status.InterruptedChanges = append(status.InterruptedChanges, component)
		}
	}
	cfg, err := nodeconfig.FromHost(ctx, h)
	if !succeeded(ctx, "this node's configuration", err) {
		return
	}
	status.Node, cfg.Node.CRISocket = cfg.Node.Name, socket
	watch := health.NewWatch(h, cfg)
	for _, name := range kubeinit.StaticPods() {
		image := nodeconfig.Image(h, name)
		if image == "" {
			continue
		}
		component := output.Component{Name: name, Version: release.TagOf(image), Image: image}
		if status.Runtime != nil {
			container, err := watch.Running(ctx, name)
			component.Running = succeeded(ctx, "the container of "+name, err) && container != nil
		}
		status.Components = append(status.Components, component)
	}
	listing, err := certsops.ReadExpiry(sys, cfg, !cfg.IsControlPlane(), certsops.Period{})
	succeeded(ctx, "the certificates", err)
	status.Certificates = append(status.Certificates, slices.Concat(listing.Authorities, listing.Certificates, listing.Kubelet)...)
	if doubled, _, _ := rotation.Unfinished(h, cfg, nil); len(doubled) > 0 {
		status.UnfinishedOperation = cmp.Or(status.UnfinishedOperation, "certs rotate-ca")
	}
	readCluster(ctx, sys, cfg, status)
}

func unfinishedOperation(h *host.Host, state nodestate.State) string {
	record, _ := nodestate.ReadRecord(h) // Classify has reported a damaged record.
	switch {
	case state.Command != "":
		return state.Command
	case state.Stage == nodestate.Unfinished && state.Joined:
		return nodestate.Join
	case state.Stage == nodestate.Unfinished:
		return nodestate.Init
	case record.UpgradeBackup != "", record.UpgradeTarget != "" && record.UpgradeTarget == release.TagOf(nodeconfig.Image(h, kubeinit.APIServer)):
		return "upgrade"
	}
	return ""
}

func readCluster(ctx context.Context, sys *node.System, cfg *kubeinit.ClusterRuntimeConfig, status *output.NodeStatus) {
	env, path := sys.Real(0), node.OwnKubeconfig(cfg)
	info, err := node.ClusterInfo(env.Kubeconfig(node.Access{Path: path}))
	if !succeeded(ctx, path, err) {
		return
	}
	target, err := tokenops.NewJoinTarget(info)
	if !succeeded(ctx, path, err) {
		return
	}
	status.Cluster = &output.Cluster{Endpoint: target.Endpoint, CACertHashes: target.Pins}
	asked, cancel := context.WithTimeout(ctx, node.QuickTimeout)
	defer cancel()
	cluster, object := env.Cluster(node.Access{Path: path, Balanced: true}), &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: cfg.Node.Name}}
	registered, err := cluster.Get(asked, object)
	if status.Cluster.Reachable = succeeded(ctx, "the cluster", err); !status.Cluster.Reachable {
		return
	}
	if !registered {
		event.Warn(ctx, "the cluster has no Node %s", object.Name)
	}
	status.PendingChanges = append([]string{}, marknode.Pending(object)...)
	if stored, err := uploadconfig.FetchCluster(asked, cluster); succeeded(ctx, "the stored configuration", err) {
		status.Cluster.KubernetesVersion = stored.KubernetesVersion
	}
}
