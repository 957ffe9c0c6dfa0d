package backup

import (
	"context"

	"github.com/kubeinit/kubeinit/app/internal/ops/bootstrap"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	"github.com/kubeinit/kubeinit/app/internal/staticpod"
	"github.com/kubeinit/kubeinit/app/phases/agent"
	"github.com/kubeinit/kubeinit/app/phases/backup"
	"github.com/kubeinit/kubeinit/app/phases/certs/rotation"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/phases/uploadconfig"
	"github.com/kubeinit/kubeinit/app/phases/workflow"
	"github.com/kubeinit/kubeinit/app/util/event"
)

type restorePhase = workflow.Phase[*restoreRun]

// restorePhases returns the phases of a restore. It reuses some of init's, but none that writes the cluster's configuration or addons.
func restorePhases(order bootstrap.Order) []restorePhase {
	shared := bootstrap.Shared[*restoreRun](order)
	shared.Certs.Phases = append(shared.Certs.Phases, restorePhase{Name: "chain", Needs: []string{"certs/apiserver"}, Run: func(ctx context.Context, r *restoreRun) error {
		return rotation.VouchWithNextCA(ctx, r.Host, r.Config)
	}})
	return []restorePhase{
		{Name: "preflight", Short: "Pull the images", Run: func(ctx context.Context, r *restoreRun) error {
			return preflight.Run(ctx, r.Ignored, preflight.Images(r.Host, r.Config.Node, r.Config.StaticPodImages()), preflight.SandboxImage(r.Host, r.Config))
		}},
		{Name: "begin", Short: "Put back the keys and etcd's data", Needs: []string{"preflight"}, Run: plan.Step((*restoreRun).putBack)},
		shared.Certs,
		shared.Kubeconfig,
		shared.Etcd,
		shared.ControlPlane,
		shared.Agent,
		shared.KubeletStart,
		{Name: "other-pods", Needs: []string{"kubeconfig", "kubelet-start"}, Run: func(ctx context.Context, r *restoreRun) error {
			return staticpod.Replacer{Host: r.Host, Config: r.Config}.RefreshOthers(ctx)
		}},
		shared.WaitControlPlane,
		shared.AdminAccess,
		{Name: "mark-control-plane", Short: "Make this Node the only control plane", Needs: []string{"admin-access"}, Run: plan.Step((*restoreRun).takeOver)},
		shared.KubeletFinalize,
	}
}

func (r *restoreRun) putBack(ctx context.Context) error {
	mark := func(restored string) error {
		return nodestate.UpdateRecord(ctx, r.Host, func(record *nodestate.Record) {
			record.Unfinished, record.Inputs, record.Recovery = nodestate.Restore, nodestate.Inputs{PatchesDir: r.PatchesDir}, r.recovery
			record.Recovery.Restored = restored
		})
	}
	done := r.recovery.Restored == r.archive.Digest
	restored := ""
	if done {
		restored = r.archive.Digest
	}
	if err := mark(restored); err != nil {
		return err
	}
	if err := (staticpod.Replacer{Host: r.Host, Config: r.Config}).Halt(ctx); err != nil || done {
		return err
	}
	if err := r.archive.SetAside(ctx, r.Host, r.Config, r.recovery.Aside); err != nil {
		return err
	}
	if _, err := r.archive.RestoreFiles(ctx, r.Host); err != nil {
		return err
	}
	if err := backup.AlignCredentials(ctx, r.Host, r.Config); err != nil {
		return err
	}
	// An unfinished init may have left the agent marked as founding a cluster.
	if err := agent.EndFounding(ctx, r.Host); err != nil {
		return err
	}
	if err := agent.AddServer(ctx, r.Host, r.Config.LocalEndpoint()); err != nil {
		return err
	}
	if err := r.archive.RestoreData(ctx, r.Host, r.Config, r.source, r.RestoreEtcd); err != nil {
		return err
	}
	return mark(r.archive.Digest)
}

func (r *restoreRun) takeOver(ctx context.Context) error {
	if r.DryRun {
		event.Act(ctx, "clear the other control planes from the cluster")
		if r.move.FromEndpoint != r.move.ToEndpoint {
			event.Act(ctx, "move the cluster's endpoint from %s to %s", r.move.FromEndpoint, r.move.ToEndpoint)
		}
		return r.archive.RestoreTimers(ctx, r.Host)
	}
	if err := r.Watch.Node(ctx, r.Admin, r.Timeouts.KubeletHealthCheck.Duration); err != nil {
		return err
	}
	if err := r.archive.TakeOver(ctx, r.Admin, r.Config); err != nil {
		return err
	}
	if err := r.repairStoredConfig(ctx); err != nil {
		return err
	}
	if _, err := r.move.Cluster(ctx, r.Admin, r.Config, r.Host.Machine.Now()); err != nil {
		return err
	}
	if err := rotation.EnsureChain(ctx, r.Host, r.Admin, r.Config); err != nil {
		return err
	}
	doubled, _, err := rotation.Unfinished(r.Host, r.Config, nil)
	if r.rotating = len(doubled) > 0; err != nil {
		return err
	}
	return r.archive.RestoreTimers(ctx, r.Host)
}

// repairStoredConfig stores the archive's configuration in place of what was missing or damaged when the backup was made.
func (r *restoreRun) repairStoredConfig(ctx context.Context) error {
	revision, err := uploadconfig.Read(ctx, r.Admin)
	if err != nil {
		return err
	}
	cfg := new(*r.archive.Config)
	if damage := revision.Into(cfg); !uploadconfig.Repairable(damage) {
		return nil
	}
	if err := revision.StoreKubelet(ctx, r.Admin, cfg); err != nil {
		return err
	}
	return revision.StoreCluster(ctx, r.Admin, cfg)
}
