// Package bootstrap holds init and join, which make a host a node.
package bootstrap

import (
	"cmp"
	"context"
	"path/filepath"
	"sync"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/configfile"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/flagfiles"
	"github.com/kubeinit/kubeinit/app/internal/hardening"
	"github.com/kubeinit/kubeinit/app/internal/node"
	tokenops "github.com/kubeinit/kubeinit/app/internal/ops/token"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/internal/schedule"
	"github.com/kubeinit/kubeinit/app/phases/controlplane"
	"github.com/kubeinit/kubeinit/app/phases/etcd"
	"github.com/kubeinit/kubeinit/app/phases/health"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/phases/marknode"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/workflow"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/patches"
)

// Setup is what init, join and restore have in common.
type Setup struct {
	node.Environment
	// command is nodestate.Init, Join or Restore.
	command    string
	Config     *kubeinit.ClusterRuntimeConfig
	State      nodestate.State
	Selection  workflow.Selection
	Order      Order
	Ignored    []string
	Timeouts   *v1beta4.Timeouts
	Patches    patches.Set
	PatchesDir string
	// files is the content of the Settings' files. A restore has written them already.
	files flagfiles.Content
	// archives are tar files of images, which preflight imports.
	archives []string
	Watch    *health.Watch
	// Admin is a client with the administrator's credentials.
	Admin *kube.Cluster
	// superAdmin bypasses RBAC. A join does not have it.
	superAdmin *kube.Cluster
	// inspecting marks the dry run that compares an established node with the configuration.
	inspecting bool
	// began is set once the host is marked unfinished.
	began bool
	// proxyWarning is shared by the phases that pass the shell's proxy settings on.
	proxyWarning *sync.Once
}

// NewSetup returns the Setup for running all phases of a command on this host.
func NewSetup(sys *node.System, command string, timeouts *v1beta4.Timeouts) (Setup, error) {
	state, err := nodestate.Classify(sys.Host)
	order := Staged
	// If another static pod mounts a kubeconfig that does not exist when the kubelet starts, the runtime creates a directory in its place.
	if podmanifest.OthersMount(sys.Host, kubeconfig.Paths()...) {
		order = manifestsFirst
	}
	return Setup{command: command, State: state, Selection: workflow.Selection{Serial: sys.Serial}, Order: order, Timeouts: timeouts, proxyWarning: new(sync.Once)}, err
}

// Options are what init and join have in common.
type Options struct {
	// File is the configuration, with any flags laid over it.
	File *config.File
	// Only is the path of the one phase to run, or empty for all.
	Only string
	// RuntimeOptional is for a phase that does not use the container runtime, and so works on a host that has several.
	RuntimeOptional bool
	// ImageArchives are tar files of images to import first.
	ImageArchives []string
}

// prepare reads all that a run needs besides its configuration, so that bad input is refused before any write.
func prepare(ctx context.Context, sys *node.System, command string, options Options, fields configfile.NodeFields, timeouts *v1beta4.Timeouts) (Setup, error) {
	r, err := NewSetup(sys, command, timeouts)
	if err != nil {
		return r, err
	}
	r.Selection.Only, r.Ignored = options.Only, fields.Registration.IgnorePreflightErrors
	if !r.whole() || sys.Host.Exists(kubeinit.ManifestPath(kubeinit.ControllerManager)) {
		r.Order = manifestsFirst
	}
	if r.whole() {
		r.Selection.Skip = configfile.CurrentPhaseNames(ctx, *fields.SkipPhases)
	}
	if r.whole() && !r.Selection.Includes("preflight") {
		r.Ignored = []string{"all"}
	}
	if given := *fields.Patches; given != nil && given.Directory != "" {
		if r.PatchesDir, err = filepath.Abs(given.Directory); err != nil {
			return r, err
		}
	}
	if r.Patches, err = patches.Load(ctx, sys.Host.Files, r.PatchesDir); err != nil {
		return r, err
	}
	err = r.useArchives(ctx, sys.Host, options.ImageArchives)
	return r, err
}

// useArchives refuses an archive that is not there, or that no phase of this run would import.
func (r *Setup) useArchives(ctx context.Context, h *host.Host, archives []string) error {
	for _, archive := range archives {
		absolute, err := filepath.Abs(archive)
		if mode, _ := h.Files.Mode(absolute); err != nil || !h.Exists(absolute) || !mode.IsRegular() {
			return failure.Usage("--image-archive: %s is not a file", archive)
		}
		r.archives = append(r.archives, absolute)
	}
	switch {
	case len(archives) == 0:
	case !r.Selection.Includes("preflight"):
		return failure.Usage("--image-archive needs the phase preflight, which is skipped")
	case r.whole() && r.State.Stage == nodestate.Established:
		event.Warn(ctx, "--image-archive has no effect on a finished node; `kubeinit %s phase preflight` imports it", r.command)
	}
	return nil
}

func (r *Setup) whole() bool { return r.Selection.Only == "" }

func (r *Setup) begin(ctx context.Context) error {
	err := nodestate.UpdateRecord(ctx, r.Host, func(record *nodestate.Record) {
		record.Unfinished = r.command
		record.Inputs = nodestate.Inputs{PatchesDir: r.PatchesDir, SkipPhases: r.Selection.Skip}
	})
	r.began = err == nil && !r.DryRun
	return err
}

// finish clears the host's unfinished mark after a success. After a failure it adds advice on how to resume.
func (r *Setup) finish(ctx context.Context, err error) error {
	switch {
	case !r.began:
		return err
	case err != nil:
		return failure.Resumable(err)
	}
	return r.MarkFinished(ctx)
}

// MarkFinished clears the host's mark of an unfinished command.
func (r *Setup) MarkFinished(ctx context.Context) error {
	return nodestate.UpdateRecord(ctx, r.Host, func(record *nodestate.Record) { record.Unfinished, record.Recovery = "", nodestate.Recovery{} })
}

func (r *Setup) describe(target tokenops.JoinTarget) output.Node {
	return output.Node{
		Name: r.Config.Node.Name, ControlPlane: r.Config.IsControlPlane(), KubernetesVersion: r.Config.Cluster.KubernetesVersion,
		Endpoint: target.Endpoint, CACertHashes: target.Pins,
	}
}

func (r *Setup) controlPlaneOptions() controlplane.Options {
	return controlplane.Options{Patches: r.Patches, Startup: r.Timeouts.ControlPlaneComponentHealthCheck.Duration}
}

func (r *Setup) etcdOptions() etcd.Options {
	return etcd.Options{
		Patches: r.Patches, Startup: r.Timeouts.ControlPlaneComponentHealthCheck.Duration,
		KeepTag: r.whole() && r.State.Stage == nodestate.Established,
	}
}

func (r *Setup) writeManifest(ctx context.Context, component string) error {
	r.warnOfProxy(ctx)
	if err := r.files.Write(ctx, r.Host, r.Config, component); err != nil {
		return err
	}
	return controlplane.Ensure(ctx, r.Host, r.Config, component, r.controlPlaneOptions())
}

func (r *Setup) restrictFiles(ctx context.Context) error {
	return hardening.Restrict(ctx, r.Host, r.Config)
}

func (r *Setup) ensureTimers(ctx context.Context) error {
	return schedule.Ensure(ctx, r.Host, r.Config)
}

// startKubelet configures and starts the kubelet. On an unfinished host it restarts the kubelet even if nothing has
// changed, because a component that crashed before the error was fixed may be in a back-off of minutes.
func (r *Setup) startKubelet(ctx context.Context) error {
	return kubelet.Start(ctx, r.Host, r.Config, kubelet.Options{Patches: r.Patches, Restart: r.whole() && r.State.Stage != nodestate.Established})
}

func (r *Setup) awaitAPIServer(ctx context.Context) error {
	if err := r.Watch.Kubelet(ctx, r.Timeouts.KubeletHealthCheck.Duration); err != nil {
		return err
	}
	return r.Watch.Component(ctx, kubeinit.APIServer, r.Timeouts.ControlPlaneComponentHealthCheck.Duration, kubeinit.Etcd)
}

func (r *Setup) awaitRoles(ctx context.Context) error {
	if r.Order != Staged {
		return nil
	}
	return r.Watch.Roles(ctx, r.superAdmin, r.Timeouts.ControlPlaneComponentHealthCheck.Duration)
}

func (r *Setup) awaitComponent(ctx context.Context, component string) error {
	return r.Watch.Component(ctx, component, r.Timeouts.ControlPlaneComponentHealthCheck.Duration)
}

// awaitHealthy waits for an established node's kubelet and static pods.
func (r *Setup) awaitHealthy(ctx context.Context) error {
	if err := r.awaitAPIServer(ctx); err != nil {
		return err
	}
	if err := r.awaitComponent(ctx, kubeinit.ControllerManager); err != nil {
		return err
	}
	return r.awaitComponent(ctx, kubeinit.Scheduler)
}

func (r *Setup) markControlPlane(ctx context.Context) error {
	if err := r.Watch.Node(ctx, r.Admin, r.Timeouts.KubeletHealthCheck.Duration); err != nil {
		return err
	}
	return marknode.ControlPlane(ctx, r.Admin, r.Config)
}

// pullSideBySide makes parallel image pulls the default, in place of kubeadm's serial ones. Call it before the file's defaults are set.
func pullSideBySide(registration *v1beta4.NodeRegistrationOptions) {
	registration.ImagePullSerial = cmp.Or(registration.ImagePullSerial, new(false))
}
