package cmd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/staticpod"
	"github.com/kubeinit/kubeinit/app/phases/addons"
	"github.com/kubeinit/kubeinit/app/phases/certs/renewal"
	"github.com/kubeinit/kubeinit/app/phases/controlplane"
	"github.com/kubeinit/kubeinit/app/phases/etcd"
	"github.com/kubeinit/kubeinit/app/phases/health"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/phases/marknode"
	"github.com/kubeinit/kubeinit/app/phases/nodeconfig"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/uploadconfig"
	"github.com/kubeinit/kubeinit/app/phases/workflow"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/patches"
)

var errNoNode = errors.New("this host is no node of a cluster; run init or join first")

// changeRun is what the commands that change a running node have in common.
type changeRun struct {
	world
	// stored is the cluster's configuration as it was found, and cfg the one to reach. Both have this node's own part.
	stored, cfg *kubeinit.ClusterRuntimeConfig
	// revision is what stored was read from. damage, if not nil, says why a part of stored had to be rebuilt from this node.
	revision *uploadconfig.Revision
	damage   error
	record   nodestate.Record
	// pending is what this Node is marked as having yet to apply.
	pending []string
	// written is stored, at the version for which this node's files were written.
	written    *kubeinit.ClusterRuntimeConfig
	kubeconfig string
	// admin is the cluster as its administrator, or on a worker as its kubelet.
	admin      *kube.Cluster
	patches    patches.Set
	patchesDir string
	timeouts   *v1beta4.Timeouts
	// startup is what the static pods' probes allow.
	startup time.Duration
	ignored []string
}

// readNode returns what a node's own files say. It must be finished, but for the commands that may go on.
func (p *program) readNode(ctx context.Context, mayGoOn ...string) (*kubeinit.ClusterRuntimeConfig, error) {
	if !p.host.Machine.Privileged() {
		return nil, errors.New("this needs root, to read the node's credentials and ask its container runtime")
	}
	state, err := nodestate.Classify(p.host)
	switch {
	case err != nil:
		return nil, err
	case state.Stage == nodestate.Fresh:
		return nil, errNoNode
	case state.Command != "" && !slices.Contains(mayGoOn, state.Command):
		return nil, fmt.Errorf("`kubeinit %s` has not finished on this host; run it again first", state.Command)
	}
	local, err := nodeconfig.FromHost(ctx, p.host)
	if err != nil {
		return nil, err
	}
	local.Node.CRISocket, err = config.CRISocket(ctx, p.host, "")
	return local, err
}

// ownKubeconfig is the one with which a node reaches its cluster.
func ownKubeconfig(cfg *kubeinit.ClusterRuntimeConfig) string {
	if cfg.IsControlPlane() {
		return kubeinit.AdminKubeconfig
	}
	return kubeinit.KubeletKubeconfig
}

// openNode reads a running node and its cluster. Unless it is only to look, it first finishes or rolls
// back what an interrupted run left, which may be why the API server is down.
func (p *program) openNode(ctx context.Context, kubeconfig string, timeouts *v1beta4.Timeouts, look bool) (*changeRun, error) {
	r, err := p.openDamagedNode(ctx, kubeconfig, timeouts, look)
	if err == nil && r.damage != nil {
		return nil, r.damage
	}
	return r, err
}

// openDamagedNode is openNode for a command that can repair the stored configuration.
func (p *program) openDamagedNode(ctx context.Context, kubeconfig string, timeouts *v1beta4.Timeouts, look bool) (*changeRun, error) {
	local, err := p.readNode(ctx)
	if err != nil {
		return nil, err
	}
	patience := timeouts.KubernetesAPICall.Duration
	if look {
		patience = storedConfigPatience
	}
	r := changeRun{cfg: local, kubeconfig: cmp.Or(kubeconfig, ownKubeconfig(local)), timeouts: timeouts}.in(p.realWorld(patience))
	if !look {
		if err := inOrder(ctx, func(ctx context.Context) error { return renewal.Mend(ctx, r.host, local) }, r.replacer().Settle); err != nil {
			return nil, err
		}
		// A rollback may have changed the kubelet's flags.
		if local, err = p.readNode(ctx); err != nil {
			return nil, err
		}
	}
	// The Node comes first, so that each of its marks is for the configuration that is read next, or for an earlier one.
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: local.Node.Name}}
	registered, err := r.admin.Get(ctx, node)
	if err == nil {
		r.revision, err = uploadconfig.Read(ctx, r.admin)
	}
	if err != nil {
		return nil, fmt.Errorf("%w\n`kubeinit doctor` says what is wrong with this node", err)
	}
	if !registered {
		return nil, fmt.Errorf("the cluster has no Node %s; `systemctl restart kubelet` registers it", node.Name)
	}
	if r.stored, r.damage, err = nodeconfig.Recover(ctx, p.host, r.admin, r.revision, local); err != nil {
		return nil, err
	}
	if local.IsControlPlane() {
		if r.stored.KubeProxy, err = addons.FetchKubeProxy(ctx, r.admin); err != nil {
			return nil, err
		}
	}
	if r.record, err = nodestate.ReadRecord(p.host); err != nil {
		return nil, err
	}
	r.cfg, r.pending, r.patchesDir = r.stored, marknode.Pending(node), r.record.Inputs.PatchesDir
	r.written = r.stored
	r.startup = nodeconfig.Startup(p.host, timeouts.ControlPlaneComponentHealthCheck.Duration)
	return r.in(r.world), nil
}

// in returns a copy of the run that acts on a world. The components keep the proxy settings that they have, whatever this shell's are.
func (r changeRun) in(w world) *changeRun {
	if r.world = w; r.stored != nil {
		r.host = w.host.WithEnviron(nodeconfig.Environ(w.host, r.stored))
		r.revision = r.revision.Clone()
	}
	if r.admin = w.connect(w.kubeconfigAt(r.kubeconfig)); r.kubeconfig == kubeinit.AdminKubeconfig {
		r.admin = w.connect(w.balanced(r.kubeconfig))
	}
	return &r
}

// usePatches loads the given folder, or else the one that this node was last given.
func (r *changeRun) usePatches(ctx context.Context, given *v1beta4.Patches) (err error) {
	if given != nil {
		if r.patchesDir = given.Directory; given.Directory != "" {
			if r.patchesDir, err = filepath.Abs(given.Directory); err != nil {
				return err
			}
		}
	}
	if r.patches, err = patches.Load(ctx, r.host.Files, r.patchesDir); given == nil && errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%w; this node was set up with them, so name their new place with --patches, or give --patches= to go without", err)
	}
	return err
}

func (r *changeRun) recordPatches(ctx context.Context) error {
	if r.patchesDir == r.record.Inputs.PatchesDir {
		return nil
	}
	return nodestate.UpdateRecord(ctx, r.host, func(record *nodestate.Record) { record.Inputs.PatchesDir = r.patchesDir })
}

func (r *changeRun) replacer() staticpod.Replacer {
	return staticpod.Replacer{Host: r.host, Config: r.cfg, Cluster: r.admin, Dial: r.dialEtcd, Timeout: r.timeouts.UpgradeManifests.Duration}
}

func (r *changeRun) isControlPlane() bool { return r.cfg.IsControlPlane() }

// runs reports whether this node has a static pod, or should have. A lost etcd manifest is not
// made anew: only it says which cluster the member is of.
func (r *changeRun) runs(component string) bool {
	if component == kubeinit.Etcd {
		return r.cfg.Cluster.Etcd.Local != nil && r.host.Exists(kubeinit.ManifestPath(component))
	}
	made := workflow.Selection{Skip: r.record.Inputs.SkipPhases}.Includes("control-plane/" + strings.TrimPrefix(component, "kube-"))
	return r.isControlPlane() && (made || r.host.Exists(kubeinit.ManifestPath(component)))
}

// manifestChange writes a static pod as cfg has it.
func (r *changeRun) manifestChange(component string, keepEtcdTag bool) staticpod.Change {
	return func(ctx context.Context, h *host.Host) error {
		switch {
		case !r.runs(component):
			return nil
		case component == kubeinit.Etcd:
			return etcd.EnsureLocal(ctx, h, r.cfg, etcd.Options{Patches: r.patches, Startup: r.startup, KeepTag: keepEtcdTag})
		}
		return controlplane.Ensure(ctx, h, r.cfg, component, controlplane.Options{Patches: r.patches, Startup: r.startup})
	}
}

func (r *changeRun) configureKubelet(ctx context.Context, h *host.Host) error {
	return kubelet.Configure(ctx, h, r.cfg, r.patches)
}

// awaitHealthy is needed after restarts: with one API server, the other components lose their leases and restart too.
func (r *changeRun) awaitHealthy(ctx context.Context) error {
	return health.NewWatch(r.host, r.cfg).ControlPlane(ctx, r.timeouts.ControlPlaneComponentHealthCheck.Duration)
}

// awaitEndpoint waits until a host:port leads to this node's cluster, with a certificate that covers it.
func (w world) awaitEndpoint(ctx context.Context, kubeconfig, endpoint, node string) error {
	const reloadPatience = 20 * time.Second
	return w.host.Wait(ctx, "the API at "+endpoint, reloadPatience, func(ctx context.Context) error {
		_, err := w.connect(w.kubeconfigFor(kubeconfig, endpoint)).Get(ctx, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: node}})
		return err
	})
}

// nodes returns all the Nodes, or on a worker its own.
func (r *changeRun) nodes(ctx context.Context) ([]corev1.Node, error) {
	if r.isControlPlane() {
		return kube.List[corev1.Node](ctx, r.admin, "", metav1.ListOptions{})
	}
	own := corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: r.cfg.Node.Name}}
	_, err := r.admin.Get(ctx, &own)
	return []corev1.Node{own}, err
}

func resumable(err error) error {
	return fmt.Errorf("%w\nOnce that is mended, run the same command again: it goes on from here", err)
}

var errNoControlPlane = errors.New("this host is no control plane")

func asideFor(h *host.Host, what string) string {
	return kubeinit.TmpDir + "/kubeinit-" + what + "-" + h.Timestamp()
}
