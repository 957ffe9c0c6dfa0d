// Package prepare holds node prepare, which gives a Linux host a kubelet, a container runtime and the kernel settings that they need.
package prepare

import (
	"context"
	"fmt"
	"strings"

	"github.com/kubeinit/kubeinit/app/internal/cluster"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/phases/workflow"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// Request is a Goal, with options for how to reach it.
type Request struct {
	Goal
	DryRun        bool
	IgnoredChecks []string
	// OnlyOwn installs what is missing, and keeps up to date only what kubeinit has installed.
	OnlyOwn bool
	// Postpone downloads, but does not install, anything that would restart a running node's kubelet or runtime.
	Postpone bool
	// FromWorkstation means that a cluster command has shown the advice, and has drained the node if that is needed.
	FromWorkstation bool
}

// ownMark begins each file that a later run may rewrite.
const ownMark = "# Written by kubeinit node prepare, which rewrites this file while it has this line.\n"

// run is one pass over the phases, on the host or on its dry run.
type run struct {
	Request
	*survey
	sys  *node.System
	host *host.Host
	// planning is true in the pass that makes the plan.
	planning  bool
	postponed []string
	// unpacked has, for each part that is due, the names of its binaries in its staging directory.
	unpacked map[*part][]string
}

// phases returns the phases of node prepare. Nothing changes until every download has been verified.
// The kubelet is installed last, so a host that has it has everything else.
func phases() []workflow.Phase[*run] {
	return []workflow.Phase[*run]{
		{Name: "download", Short: "Download and check the binaries", Run: plan.Step((*run).download)},
		{Name: "kernel", Short: "Load the modules, and set the sysctls", Run: plan.Step((*run).configureKernel)},
		{Name: "swap", Short: "Turn swap off", Run: plan.Step((*run).disableSwap)},
		{Name: "tools", Short: "Install runc, the CNI plugins, crictl and kubectl", Run: plan.Step((*run).installTools)},
		{Name: "containerd", Short: "Install, configure and start containerd", Run: plan.Step((*run).ensureContainerd)},
		{Name: "images", Short: "Import the bundle's images", Run: plan.Step((*run).importImages)},
		{Name: "kubelet", Short: "Install the kubelet", Run: plan.Step((*run).ensureKubelet)},
		{Name: "clean-up", Run: plan.Step((*run).removeDownloads)},
	}
}

// Run brings this host to a goal. A nil reviewer agrees to everything.
func Run(ctx context.Context, sys *node.System, request Request, reviewer plan.Reviewer) (*cluster.Preparation, error) {
	ctx, op, err := plan.BeginOnHost(ctx, sys, request.DryRun)
	if err != nil {
		return nil, err
	}
	defer op.End()
	if !request.DryRun {
		sys.Settle(ctx)
	}
	if request.FromWorkstation {
		useHostsProxy(sys.Host)
	}
	found, err := look(ctx, sys.Host, request)
	if err != nil {
		return nil, err
	}
	if request.OnlyOwn && !found.isBareOrOwn(sys.Host) {
		return &cluster.Preparation{Operation: op.Result("PrepareResult")}, nil
	}
	planned := &run{Request: request, survey: found, sys: sys, host: sys.DryRun().Host, planning: true}
	actual := &run{Request: request, survey: found, sys: sys, host: sys.Host}
	if err := preflight.Run(ctx, request.IgnoredChecks, actual.checks()...); err != nil {
		return nil, err
	}
	if err := plan.Propose(ctx, op, reviewer, phases(), planned, actual, plan.Serial); err != nil {
		return nil, err
	}
	done := &cluster.Preparation{Operation: op.Result("PrepareResult"), Postponed: planned.postponed, NeedsBundle: found.needsBundle}
	if found.kubelet.due {
		done.Kubelet = request.KubernetesVersion
	}
	return done, nil
}

// isNode reports whether init or join has finished on a host, and so whether pods may be running there.
func isNode(h *host.Host) bool {
	state, err := nodestate.Classify(h)
	return err != nil || state.Stage == nodestate.Established || state.Command == nodestate.Restore || state.Command == nodestate.Readdress
}

// postpones notes a change that would disturb the node's pods, and reports whether it has to wait for a drain.
func (r *run) postpones(what string) bool {
	if r.Postpone && r.isNode {
		r.postponed = append(r.postponed, what)
	}
	return r.Postpone && r.isNode
}

// act makes and reports a change for which host.Host has no method. While planning it only reports the change.
func (r *run) act(ctx context.Context, what string, change func() error) error {
	if !r.planning {
		if err := change(); err != nil {
			return fmt.Errorf("%s: %w", what, err)
		}
	}
	event.Act(ctx, "%s", what)
	return nil
}

// command is act for a change that one command makes.
func (r *run) command(ctx context.Context, what, program string, args ...string) error {
	return r.act(ctx, what, func() error { return r.host.Run(ctx, program, args...) })
}

func isOwn(h *host.Host, path string) bool {
	data, _ := h.Read(path)
	return strings.HasPrefix(string(data), ownMark)
}

// ownFile returns a file that starts with ownMark, so that later runs keep it up to date.
func ownFile(path, content string) host.File {
	return host.File{Path: path, Data: []byte(ownMark + content), Mode: 0o644}
}

// differs reports whether a file needs to be written. An existing file without ownMark belongs to the user, and is never written.
func (r *run) differs(file host.File) bool {
	data, _ := r.host.Read(file.Path)
	return data == nil || isOwn(r.host, file.Path) && string(data) != string(file.Data)
}

func (r *run) write(ctx context.Context, file host.File) error {
	if !r.differs(file) {
		return nil
	}
	return r.host.EnsureFile(ctx, file)
}

// reloadUnits runs daemon-reload. systemd needs it to see a new unit file if it has already looked for that unit and not found it.
func (r *run) reloadUnits(ctx context.Context) error {
	return r.command(event.Quiet(ctx), "reload the units", "systemctl", "daemon-reload")
}
