package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/phases/addons"
	"github.com/kubeinit/kubeinit/app/phases/certs/renewal"
	"github.com/kubeinit/kubeinit/app/phases/marknode"
	"github.com/kubeinit/kubeinit/app/phases/nodeconfig"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/uploadconfig"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/patches"
)

// The errors of a command that is run on the wrong host.
var (
	ErrNotANode        = failure.New(output.ReasonNotANode, "this host is not a node of a cluster", "run init or join first")
	ErrNotControlPlane = failure.Because(output.ReasonNotAControlPlane, errors.New("this host is not a control plane"))
)

// Node is a running node, opened for a change.
type Node struct {
	Environment
	// Stored is the cluster's configuration as it was found, and Config is the desired one. Both include this node's own settings.
	Stored, Config *kubeinit.ClusterRuntimeConfig
	// Written is Stored, at the version for which this node's files were written.
	Written *kubeinit.ClusterRuntimeConfig
	// Revision is what Stored was read from. Damage, if not nil, says why a part of Stored had to be rebuilt from this node.
	Revision *uploadconfig.Revision
	Damage   error
	Record   nodestate.Record
	// Pending lists what this node has yet to apply, as marked on its Node.
	Pending        []string
	KubeconfigPath string
	// Admin is a client with the administrator's credentials, or on a worker with the kubelet's.
	Admin      *kube.Cluster
	Patches    patches.Set
	PatchesDir string
	Timeouts   *v1beta4.Timeouts
	// Startup is how long the static pods' startup probes allow a component to start.
	Startup time.Duration
	// Ignored names the preflight checks whose errors are warnings.
	Ignored []string
}

// RequireRoot refuses a command that needs the node's credentials or its container runtime.
func (s *System) RequireRoot() error {
	if s.Host.Machine.Privileged() {
		return nil
	}
	return failure.New(output.ReasonPermissionDenied, "this command needs root, to read the node's credentials and ask its container runtime", "run it with sudo")
}

// ReadLocal returns what a node's own files say. It refuses a host with an unfinished command, unless that is one of resumable.
func (s *System) ReadLocal(ctx context.Context, resumable ...string) (*kubeinit.ClusterRuntimeConfig, error) {
	if err := s.RequireRoot(); err != nil {
		return nil, err
	}
	state, err := nodestate.Classify(s.Host)
	switch {
	case err != nil:
		return nil, err
	case state.Stage == nodestate.Fresh:
		return nil, ErrNotANode
	case state.Command != "" && !slices.Contains(resumable, state.Command):
		return nil, failure.New(output.ReasonOperationUnfinished, "`kubeinit "+state.Command+"` has not finished on this host", "run it again first")
	}
	local, err := nodeconfig.FromHost(ctx, s.Host)
	if err != nil {
		return nil, err
	}
	local.Node.CRISocket, err = config.CRISocket(ctx, s.Host, "")
	return local, err
}

// OpenOptions says how to open a node. The zero value is for a command that changes it.
type OpenOptions struct {
	// Kubeconfig defaults to the node's own.
	Kubeconfig string
	Timeouts   *v1beta4.Timeouts
	// ReadOnly leaves an interrupted change as it is, and does not wait long for the cluster.
	ReadOnly bool
	// AllowDamage is for a command that can repair the stored configuration.
	AllowDamage bool
}

// Open reads a running node and its cluster. It first finishes or rolls back what an interrupted run left,
// which may be why the API server is down.
func (s *System) Open(ctx context.Context, options OpenOptions) (*Node, error) {
	local, err := s.ReadLocal(ctx)
	if err != nil {
		return nil, err
	}
	timeouts := cmp.Or(options.Timeouts, DefaultTimeouts())
	timeout := timeouts.KubernetesAPICall.Duration
	if options.ReadOnly {
		timeout = QuickTimeout
	}
	n := Node{Config: local, KubeconfigPath: cmp.Or(options.Kubeconfig, OwnKubeconfig(local)), Timeouts: timeouts}.In(s.Real(timeout))
	if !options.ReadOnly {
		if err := renewal.Mend(ctx, n.Host, local); err != nil {
			return nil, err
		}
		if err := n.Replacer().Settle(ctx); err != nil {
			return nil, err
		}
		// A rollback may have changed the kubelet's flags.
		if local, err = s.ReadLocal(ctx); err != nil {
			return nil, err
		}
	}
	// Read the Node first, so that its pending marks are never newer than the configuration that is read next.
	object := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: local.Node.Name}}
	registered, err := n.Admin.Get(ctx, object)
	if err != nil {
		return nil, unreachable(err)
	}
	if !registered {
		return nil, failure.New(output.ReasonNotFound, "the cluster has no Node "+object.Name, "`systemctl restart kubelet` registers it")
	}
	stored, err := LoadConfig(ctx, s.Host, n.Admin, local)
	if err != nil {
		return nil, err
	}
	if stored.Damage != nil && !options.AllowDamage {
		return nil, stored.Damage
	}
	if local.IsControlPlane() {
		if stored.Config.KubeProxy, err = addons.FetchKubeProxy(ctx, n.Admin); err != nil {
			return nil, err
		}
	}
	if n.Record, err = nodestate.ReadRecord(s.Host); err != nil {
		return nil, err
	}
	n.Stored, n.Config, n.Written, n.Revision, n.Damage = stored.Config, stored.Config, stored.Config, stored.Revision, stored.Damage
	n.Pending, n.PatchesDir = marknode.Pending(object), n.Record.Inputs.PatchesDir
	n.Startup = nodeconfig.Startup(s.Host, timeouts.ControlPlaneComponentHealthCheck.Duration)
	return n.In(n.Environment), nil
}

// Settle finishes or rolls back what an interrupted run has left, and only warns if that fails. The caller must hold the host's lock.
func (s *System) Settle(ctx context.Context) {
	if interrupted, _ := s.Host.List(nodestate.RollbackDir); len(interrupted) > 0 {
		if _, err := s.Open(ctx, OpenOptions{AllowDamage: true}); err != nil {
			event.Warn(ctx, "cannot settle an interrupted change: %s", failure.FirstLine(err))
		}
	}
}

// In returns a copy of the node that acts on env. The components keep their current proxy variables, whatever this process has.
func (n Node) In(env Environment) *Node {
	if n.Environment = env; n.Stored != nil {
		n.Host = env.Host.WithEnviron(nodeconfig.Environ(env.Host, n.Stored))
		n.Revision = n.Revision.Clone()
	}
	n.Admin = env.Cluster(Access{Path: n.KubeconfigPath, Balanced: n.KubeconfigPath == kubeinit.AdminKubeconfig})
	return &n
}

// IsControlPlane reports whether this node is a control plane.
func (n *Node) IsControlPlane() bool { return n.Config.IsControlPlane() }

// Nodes returns all the Nodes, or on a worker its own.
func (n *Node) Nodes(ctx context.Context) ([]corev1.Node, error) {
	if n.IsControlPlane() {
		return kube.List[corev1.Node](ctx, n.Admin, "", metav1.ListOptions{})
	}
	own := corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: n.Config.Node.Name}}
	_, err := n.Admin.Get(ctx, &own)
	return []corev1.Node{own}, err
}

// CheckRevision fails if the stored configuration has changed since the node was opened.
func (n *Node) CheckRevision(ctx context.Context) error { return n.Revision.Check(ctx, n.Admin) }

// UsePatches loads the given directory, or else the one that this node was last given.
func (n *Node) UsePatches(ctx context.Context, given *v1beta4.Patches) (err error) {
	if given != nil {
		if n.PatchesDir = given.Directory; given.Directory != "" {
			if n.PatchesDir, err = filepath.Abs(given.Directory); err != nil {
				return err
			}
		}
	}
	if n.Patches, err = patches.Load(ctx, n.Host.Files, n.PatchesDir); given == nil && errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%w; this node was set up with them, so name their new place with --patches, or give --patches= to go without", err)
	}
	return err
}

// RecordPatches keeps the patches directory for later runs.
func (n *Node) RecordPatches(ctx context.Context) error {
	if n.PatchesDir == n.Record.Inputs.PatchesDir {
		return nil
	}
	return nodestate.UpdateRecord(ctx, n.Host, func(record *nodestate.Record) { record.Inputs.PatchesDir = n.PatchesDir })
}
