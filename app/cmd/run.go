package cmd

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"sync"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/phases/controlplane"
	"github.com/kubeinit/kubeinit/app/phases/etcd"
	"github.com/kubeinit/kubeinit/app/phases/health"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/phases/marknode"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/workflow"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/patches"
)

// nodeRun is what init, join and restore have in common.
type nodeRun struct {
	world
	// command is nodestate.Init, Join or Restore.
	command    string
	cfg        *kubeinit.ClusterRuntimeConfig
	state      nodestate.State
	selection  workflow.Selection
	order      startOrder
	ignored    []string
	timeouts   *v1beta4.Timeouts
	patches    patches.Set
	patchesDir string
	// archives are tar files of images, which preflight imports.
	archives []string
	watch    *health.Watch
	// admin is the cluster as its administrator.
	admin *kube.Cluster
	// superAdmin bypasses RBAC. Only init has it.
	superAdmin *kube.Cluster
	// inspecting marks the plan that compares an established node with the configuration.
	inspecting bool
	// began is set once the host is marked unfinished.
	began bool
	// proxyWarning is shared by the phases that pass the shell's proxy settings on.
	proxyWarning *sync.Once
}

// prepare reads all that a run needs besides its configuration, so that bad input is refused before any write.
func (p *program) prepare(ctx context.Context, command, only string, fields nodeFields, timeouts *v1beta4.Timeouts) (r nodeRun, err error) {
	r = nodeRun{command: command, timeouts: timeouts, ignored: fields.registration.IgnorePreflightErrors, proxyWarning: new(sync.Once)}
	r.selection = workflow.Selection{Only: only, Serial: p.serial}
	if only == "" {
		r.selection.Skip = currentPhaseNames(ctx, *fields.skipPhases)
		if !p.host.Exists(kubeinit.ManifestPath(kubeinit.ControllerManager)) {
			r.order = staged
		}
	}
	if !r.selection.Includes("preflight") && only == "" {
		r.ignored = []string{"all"}
	}
	if given := *fields.patches; given != nil && given.Directory != "" {
		if r.patchesDir, err = filepath.Abs(given.Directory); err != nil {
			return r, err
		}
	}
	if r.patches, err = patches.Load(ctx, p.host.Files, r.patchesDir); err != nil {
		return r, err
	}
	r.state, err = nodestate.Classify(p.host)
	return r, err
}

// useArchives refuses an archive that is not there, or that no phase of this run would import.
func (r *nodeRun) useArchives(ctx context.Context, h *host.Host, archives []string) error {
	for _, archive := range archives {
		absolute, err := filepath.Abs(archive)
		if mode, _ := h.Files.Mode(absolute); err != nil || !h.Exists(absolute) || !mode.IsRegular() {
			return fmt.Errorf("--image-archive: %s is not a file", archive)
		}
		r.archives = append(r.archives, absolute)
	}
	switch {
	case len(archives) == 0:
	case !r.selection.Includes("preflight"):
		return errors.New("--image-archive needs the phase preflight, which is skipped")
	case r.whole() && r.state.Stage == nodestate.Established:
		event.Warn(ctx, "--image-archive has no effect on a finished node; `kubeinit %s phase preflight` imports it", r.command)
	}
	return nil
}

func (r *nodeRun) whole() bool { return r.selection.Only == "" }

func (r *nodeRun) begin(ctx context.Context) error {
	err := nodestate.UpdateRecord(ctx, r.host, func(record *nodestate.Record) {
		record.Unfinished = r.command
		record.Inputs = nodestate.Inputs{PatchesDir: r.patchesDir, SkipPhases: r.selection.Skip}
	})
	r.began = err == nil && !r.planning
	return err
}

// finish clears the mark after a success, and after a failure says how to go on.
func (r *nodeRun) finish(ctx context.Context, err error) error {
	switch {
	case !r.began:
		return err
	case err != nil:
		return fmt.Errorf("%w, with no reset", resumable(err))
	}
	return nodestate.UpdateRecord(ctx, r.host, func(record *nodestate.Record) { record.Unfinished, record.Recovery = "", nodestate.Recovery{} })
}

func (r *nodeRun) controlPlaneOptions() controlplane.Options {
	return controlplane.Options{Patches: r.patches, Startup: r.timeouts.ControlPlaneComponentHealthCheck.Duration}
}

func (r *nodeRun) etcdOptions() etcd.Options {
	return etcd.Options{
		Patches: r.patches, Startup: r.timeouts.ControlPlaneComponentHealthCheck.Duration,
		KeepTag: r.whole() && r.state.Stage == nodestate.Established,
	}
}

func (r *nodeRun) writeManifest(ctx context.Context, component string) error {
	r.warnOfProxy(ctx)
	return controlplane.Ensure(ctx, r.host, r.cfg, component, r.controlPlaneOptions())
}

// startKubelet restarts it on an unfinished host whatever its inputs: a component that crashed
// before the fault was mended may be in a back-off of minutes.
func (r *nodeRun) startKubelet(ctx context.Context) error {
	return kubelet.Start(ctx, r.host, r.cfg, kubelet.Options{Patches: r.patches, Restart: r.whole() && r.state.Stage != nodestate.Established})
}

func (r *nodeRun) awaitAPIServer(ctx context.Context) error {
	if err := r.watch.Kubelet(ctx, r.timeouts.KubeletHealthCheck.Duration); err != nil {
		return err
	}
	return r.watch.Component(ctx, kubeinit.APIServer, r.timeouts.ControlPlaneComponentHealthCheck.Duration, kubeinit.Etcd)
}

func (r *nodeRun) awaitRoles(ctx context.Context) error {
	if r.order != staged {
		return nil
	}
	return r.watch.Roles(ctx, r.superAdmin, r.timeouts.ControlPlaneComponentHealthCheck.Duration)
}

func (r *nodeRun) awaitComponent(ctx context.Context, component string) error {
	return r.watch.Component(ctx, component, r.timeouts.ControlPlaneComponentHealthCheck.Duration)
}

// awaitHealthy waits for an established node's kubelet and static pods.
func (r *nodeRun) awaitHealthy(ctx context.Context) error {
	if err := r.awaitAPIServer(ctx); err != nil {
		return err
	}
	if err := r.awaitComponent(ctx, kubeinit.ControllerManager); err != nil {
		return err
	}
	return r.awaitComponent(ctx, kubeinit.Scheduler)
}

func (r *nodeRun) markControlPlane(ctx context.Context) error {
	if err := r.watch.Node(ctx, r.admin, r.timeouts.KubeletHealthCheck.Duration); err != nil {
		return err
	}
	return marknode.ControlPlane(ctx, r.admin, r.cfg)
}

func defaultTimeouts() *v1beta4.Timeouts { return (*v1beta4.Timeouts)(nil).WithDefaults() }
