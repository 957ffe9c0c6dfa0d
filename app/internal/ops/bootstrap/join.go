package bootstrap

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/configfile"
	"github.com/kubeinit/kubeinit/app/internal/node"
	tokenops "github.com/kubeinit/kubeinit/app/internal/ops/token"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// JoinResult adds to the result whether the node had joined before.
type JoinResult struct {
	output.JoinResult
	AlreadyJoined bool
}

// Join makes this host a node of an existing cluster.
func Join(ctx context.Context, sys *node.System, options Options) (*JoinResult, error) {
	file := options.File
	err := checkJoin(ctx, sys, file, options.Only)
	if err != nil {
		return nil, err
	}
	base := joinRun{settings: file.Join, advertiseNodeIP: file.AdvertiseNodeIP}
	registration := &base.settings.NodeRegistration
	if registration.Name, err = config.NodeName(sys.Host, *registration); err != nil {
		return nil, err
	}
	if registration.CRISocket, err = config.CRISocket(ctx, sys.Host, registration.CRISocket); err != nil && !options.RuntimeOptional {
		return nil, err
	}
	ctx, op, err := plan.BeginOnHost(ctx, sys, file.Join.DryRun)
	if err != nil {
		return nil, err
	}
	defer op.End()
	if base.Setup, err = prepare(ctx, sys, nodestate.Join, options, configfile.JoinFields(file), file.Join.Timeouts); err != nil {
		return nil, err
	}
	timeout := file.Join.Timeouts.KubernetesAPICall.Duration
	base.read = sys.Real(timeout).Connect
	r, result := base.in(op.Environment(timeout)), &JoinResult{}
	if r.whole() && r.State.Stage == nodestate.Established {
		if result.AlreadyJoined, err = r.inspectJoined(ctx, sys); err != nil {
			return nil, err
		}
	}
	if !result.AlreadyJoined {
		if err := r.finish(ctx, plan.Run(ctx, op, joinPhases(base.Order), r, r.Selection)); err != nil {
			return nil, err
		}
	}
	result.Operation, result.Name = op.Result("JoinResult"), registration.Name
	// A phase that runs alone may not have looked for the cluster.
	if r.Config == nil {
		result.ControlPlane = file.Join.ControlPlane != nil
		return result, nil
	}
	target, err := tokenops.NewJoinTarget(r.info)
	result.Node = r.describe(target)
	return result, err
}

// checkJoin checks the configuration. A phase that runs alone may go without discovery, on the node's own credentials.
func checkJoin(ctx context.Context, sys *node.System, file *config.File, only string) error {
	if file.Has(v1beta4.KindKubelet) {
		event.Warn(ctx, "the file's %s is not used: a joining node takes the cluster's, which --patches can change", v1beta4.KindKubelet)
	}
	// These phases have no --control-plane; the host says what it is.
	if (only == "wait-control-plane" || only == "kubelet-wait-bootstrap") && sys.Host.Exists(kubeinit.ManifestPath(kubeinit.APIServer)) {
		file.Join.ControlPlane = cmp.Or(file.Join.ControlPlane, &v1beta4.JoinControlPlane{})
	}
	top, _, _ := strings.Cut(only, "/")
	if file.Join.ControlPlane == nil && slices.ContainsFunc(joinPhases(Staged), func(phase joinPhase) bool { return phase.Name == top && phase.When != nil }) {
		event.Warn(ctx, "%s does nothing on a worker; a control plane needs --control-plane", only)
	}
	pullSideBySide(&file.Join.NodeRegistration)
	configfile.CheckSkipPhases(ctx, file, v1beta4.KindJoin, "skipPhases", joinPhases(Staged), file.Join.SkipPhases)
	return configfile.KeepErrors(configfile.Check(ctx, file, v1beta4.KindJoin), func(f config.Fault) bool {
		// A phase alone may use the credentials that the host has.
		return f.Field != "discovery" || only == "" || configfile.HasDiscovery(file.Join.Discovery)
	})
}

// inspectJoined reports whether a node that has already joined needs nothing more. It returns false if the Node has been deleted.
func (r *joinRun) inspectJoined(ctx context.Context, sys *node.System) (settled bool, err error) {
	if err := r.checkRole(ctx); err != nil {
		return true, err
	}
	if err := r.discover(ctx); err != nil || !r.identified || !r.isSameNode(ctx) {
		return false, err
	}
	if registered, err := r.isRegistered(ctx); err != nil || !registered {
		// A control plane that has also lost its etcd member needs a reset, because its API server would block the kubelet.
		if err == nil && r.Config.IsControlPlane() {
			err = r.etcdJoiner().Check(ctx)
		}
		r.State.Stage = nodestate.Unfinished
		return false, err
	}
	return r.inspect(ctx, func(ctx context.Context) error {
		planned := r.in(sys.DryRun())
		planned.inspecting = true
		return plan.Phases(joinPhases(r.Order), planned, r.Selection)(ctx)
	})
}
