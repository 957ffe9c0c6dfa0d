package backup

import (
	"cmp"
	"context"
	"net/netip"
	"slices"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/encryption"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/internal/ops/bootstrap"
	readdressops "github.com/kubeinit/kubeinit/app/internal/ops/readdress"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	"github.com/kubeinit/kubeinit/app/phases/backup"
	"github.com/kubeinit/kubeinit/app/phases/etcd"
	"github.com/kubeinit/kubeinit/app/phases/nodeconfig"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/readdress"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// RestoreOptions are the options of Restore. The node's name and address default to this host's.
type RestoreOptions struct {
	Source
	NodeName, Address, CRISocket string
	// Endpoint is a new host or host:port for the API.
	Endpoint      string
	IgnoredChecks []string
	DryRun        bool
	Reviewer      plan.Reviewer
}

// restoreRun brings up a control plane on restored keys and data.
type restoreRun struct {
	bootstrap.ControlPlane
	source   backup.Source
	archive  *backup.Archive
	recovery nodestate.Recovery
	move     readdress.Move
	// rotating means that the restored node trusts both an old and a new CA.
	rotating bool
}

// in returns a copy of the run that acts on an environment, with the proxy settings of the saved node.
func (r restoreRun) in(env node.Environment) *restoreRun {
	env.Host = env.Host.WithEnviron(r.archive.Environ)
	r.ControlPlane = *r.In(env)
	return &r
}

// Restore makes this host the one control plane of the cluster in an archive.
func Restore(ctx context.Context, sys *node.System, options RestoreOptions) (*output.RestoreResult, error) {
	source, archive, err := options.Open(ctx, sys.Host)
	if err != nil {
		return nil, err
	}
	ctx, op, err := plan.BeginOnHost(ctx, sys, options.DryRun)
	if err != nil {
		return nil, err
	}
	defer op.End()
	base := &restoreRun{source: source, archive: archive}
	if err := base.prepare(ctx, sys, options); err != nil {
		return nil, err
	}
	// The checks look for the files that flags name, so they run in a dry run in which the backup's files are already restored.
	checked := base.in(sys.DryRunOnNewCluster())
	if base.Patches, err = archive.RestoreFiles(event.Silent(ctx), checked.Host); err != nil {
		return nil, err
	}
	checked.Patches = base.Patches
	checks := append(checked.BasicChecks(base.Config.Node.CRISocket), base.in(sys.Real(0)).clusterIsDown(), backup.CheckDataDir(base.Config, base.Patches))
	checks = append(checks, encryption.CheckRestore(checked.Host, sys.DialEtcd, base.Config, base.Patches))
	if err := checked.Preflight(ctx, nil, checks...); err != nil {
		return nil, err
	}
	r := base.in(sys.Real(base.Timeouts.KubernetesAPICall.Duration))
	err = plan.Propose(ctx, op, options.Reviewer, restorePhases(base.Order), base.in(sys.DryRunOnNewCluster()), r, r.Selection)
	if err == nil && !options.DryRun {
		err = r.MarkFinished(ctx)
	}
	if err != nil {
		return nil, err
	}
	result := &output.RestoreResult{
		Operation: op.Result("RestoreResult"), Node: r.Config.Node.Name, BackupCreated: archive.Created, Move: readdressops.Describe(r.move),
		WithoutTimers: r.State.Stage != nodestate.Established && len(archive.Timers) == 0, Rotating: r.rotating,
	}
	if sys.Host.Exists(r.recovery.Aside) {
		result.PreviousFilesDir = r.recovery.Aside
	}
	return result, nil
}

// prepare works out what this node is to become.
func (r *restoreRun) prepare(ctx context.Context, sys *node.System, options RestoreOptions) error {
	if _, _, err := kubeinit.SplitEndpoint(options.Endpoint); options.Endpoint != "" && err != nil {
		return failure.Usage("--control-plane-endpoint: %w", err)
	}
	record, err := nodestate.ReadRecord(sys.Host)
	if err != nil {
		return err
	}
	if r.Setup, err = bootstrap.NewSetup(sys, nodestate.Restore, node.DefaultTimeouts()); err != nil {
		return err
	}
	r.KubeconfigPath, r.KubeconfigDir, r.Ignored = kubeinit.AdminKubeconfig, kubeinit.KubernetesDir, options.IgnoredChecks
	if record.Unfinished == nodestate.Restore {
		r.recovery = record.Recovery
	}
	if len(r.archive.Patches) > 0 {
		r.PatchesDir = backup.RestoredPatchesDir
	}
	if r.Config, err = r.nodeConfig(ctx, sys.Host, options, r.State); err != nil {
		return err
	}
	saved := r.archive.Config
	r.move = readdress.NewMove(saved.AdvertiseAddress(), r.Config.AdvertiseAddress(), saved.Endpoint(), cmp.Or(options.Endpoint, r.recovery.Endpoint))
	r.move.OtherHost = true
	if r.Config.Cluster, err = r.move.Rewritten(saved.Cluster, r.archive.Port); err != nil {
		return err
	}
	if local := r.Config.Cluster.Etcd.Local; local != nil {
		// Only the etcd that wrote the data is sure to read it.
		local.ImageTag = cmp.Or(r.archive.EtcdTag, local.ImageTag)
		local.ExtraArgs = slices.DeleteFunc(local.ExtraArgs, func(arg v1beta4.Arg) bool {
			placesData := arg.Name == "wal-dir" || arg.Name == "data-dir" && arg.Value != local.DataDir
			if placesData {
				event.Warn(ctx, "etcd's --%s is left out, since all of the data is restored into %s; take it out of the stored configuration", arg.Name, local.DataDir)
			}
			return placesData
		})
		// The restored data contains its member's name and address, so it must be restored again if either has changed.
		if !etcd.HasData(sys.Host, local.DataDir) || r.recovery.Node != r.Config.Node.Name || r.recovery.Address != r.move.To.String() {
			r.recovery.Restored = ""
		}
	}
	r.recovery.Aside, r.recovery.Node = cmp.Or(r.recovery.Aside, node.PreviousFilesDir(sys.Host, "restore")), r.Config.Node.Name
	r.recovery.Address, r.recovery.Endpoint = r.move.To.String(), r.move.Given
	return nil
}

// nodeConfig returns the backup's configuration with this node's own settings.
// Those come from the flags, or else from this host if it is already a node, or else from the backup.
func (r *restoreRun) nodeConfig(ctx context.Context, h *host.Host, options RestoreOptions, state nodestate.State) (*kubeinit.ClusterRuntimeConfig, error) {
	local, err := nodeconfig.FromHost(ctx, h)
	if err != nil {
		return nil, err
	}
	cfg := new(*r.archive.Config)
	cfg.Node = local.Node
	if !h.Exists(kubeinit.KubeletFlagsFile) {
		cfg.Node.KubeletExtraArgs = slices.Clone(r.archive.KubeletArgs)
	}
	address := options.Address
	// The host's address may have changed since a restore was interrupted.
	if earlier, err := netip.ParseAddr(r.recovery.Address); err == nil && h.Machine.HasAddress(earlier) {
		address = cmp.Or(address, r.recovery.Address)
	}
	if address == "" && state.ControlPlane && h.Machine.OwnsAddress(local.AdvertiseAddress()) {
		address = local.LocalAPIEndpoint.AdvertiseAddress
	} else if address == "" && h.Machine.OwnsAddress(cfg.AdvertiseAddress()) {
		address = r.archive.Address
	}
	if _, err := netip.ParseAddr(address); address != "" && err != nil {
		return nil, failure.Usage("--apiserver-advertise-address: %q is not an IP address", address)
	}
	cfg.Node.Name, cfg.LocalAPIEndpoint.AdvertiseAddress = cmp.Or(options.NodeName, r.recovery.Node, local.Node.Name), address
	nodeIPs, _ := cfg.NodeIPs()
	elsewhere := slices.ContainsFunc(nodeIPs, func(a netip.Addr) bool { return !a.IsUnspecified() && !h.Machine.OwnsAddress(a) })
	cfg.Node.KubeletExtraArgs = slices.DeleteFunc(cfg.Node.KubeletExtraArgs, func(arg v1beta4.Arg) bool {
		return slices.Contains([]string{"hostname-override", "container-runtime-endpoint"}, arg.Name) || cfg.Release().KubeletLacksFlag(arg.Name) ||
			arg.Name == kubeinit.NodeIPFlag && elsewhere || arg.Name == "provider-id" && !h.Exists(kubeinit.KubeletFlagsFile)
	})
	if cfg.Node.CRISocket, err = config.CRISocket(ctx, h, options.CRISocket); err != nil {
		return nil, err
	}
	if err := config.Complete(ctx, h, cfg); err != nil {
		return nil, err
	}
	if elsewhere {
		cfg.Node.KubeletExtraArgs = append(cfg.Node.KubeletExtraArgs, v1beta4.Arg{Name: kubeinit.NodeIPFlag, Value: cfg.LocalAPIEndpoint.AdvertiseAddress})
	}
	return cfg, nil
}
