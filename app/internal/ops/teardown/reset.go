// Package teardown holds reset and node remove, which take a node out of its cluster.
package teardown

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/configfile"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/phases/agent"
	"github.com/kubeinit/kubeinit/app/phases/etcd"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/phases/reset"
	"github.com/kubeinit/kubeinit/app/phases/workflow"
	etcdutil "github.com/kubeinit/kubeinit/app/util/etcd"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// brokenClusterTimeout is how long a reset waits for the cluster. It is short because a broken cluster is often the reason for the reset.
const brokenClusterTimeout = 2 * time.Second

// ResetOptions are the options of Reset.
type ResetOptions struct {
	// File holds the ResetConfiguration, with any flags laid over it.
	File *config.File
	// Kubeconfig finds the other etcd members. It defaults to admin.conf.
	Kubeconfig string
	// Only is the path of the one phase to run, or empty for all.
	Only     string
	Reviewer plan.Reviewer
}

type resetRun struct {
	node.Environment
	settings       v1beta4.ResetConfiguration
	Selection      workflow.Selection
	KubeconfigPath string
	// leave takes this node out of etcd. It is nil where there is nothing to leave.
	leave func(context.Context) error
}

// ResetPhases lists the phases of Reset.
func ResetPhases() plan.Outline { return plan.OutlineOf(resetPhases()) }

func resetPhases() []workflow.Phase[*resetRun] {
	return []workflow.Phase[*resetRun]{
		{Name: "preflight", Short: "Ask, and check that the user is root", Run: plan.Step((*resetRun).checkHost), Flags: []string{"force", "ignore-preflight-errors"}},
		{Name: "etcd-quorum", Implied: true, Needs: []string{"preflight"}, Run: plan.Step((*resetRun).findMember)},
		{Name: "begin", Hidden: true, Needs: []string{"etcd-quorum"}, Run: func(ctx context.Context, r *resetRun) error { return r.mark(ctx, nodestate.Reset) }},
		{Name: "stop-workloads", Implied: true, Needs: []string{"begin", "etcd-quorum"}, Run: plan.Step((*resetRun).stopWorkloads)},
		{Name: "remove-etcd-member", Short: "Leave etcd, and delete this member's data", Needs: []string{"begin", "etcd-quorum", "stop-workloads"},
			Run: plan.Step((*resetRun).removeMember), Flags: []string{"ignore-preflight-errors", "kubeconfig"}},
		{Name: "cleanup-node", Short: "Stop the kubelet, remove its pods, and delete its files and keys", Needs: []string{"stop-workloads", "remove-etcd-member"},
			Run: plan.Step((*resetRun).cleanup), Flags: []string{"cert-dir", "cleanup-tmp-dir", "cri-socket"}},
	}
}

// Reset undoes init or join on this host.
func Reset(ctx context.Context, sys *node.System, options ResetOptions) (*output.ResetResult, error) {
	file, only := options.File, options.Only
	err := configfile.Check(ctx, file, v1beta4.KindReset)
	if err != nil {
		return nil, err
	}
	r := &resetRun{settings: file.Reset, KubeconfigPath: cmp.Or(options.Kubeconfig, kubeinit.AdminKubeconfig), Selection: workflow.Selection{Only: only}}
	if only == "" {
		r.Selection.Skip = r.settings.SkipPhases
	}
	if err := errors.Join(workflow.Check(resetPhases(), r.Selection), reset.CheckCertificatesDir(sys.Host, r.settings.CertificatesDir)); err != nil {
		return nil, failure.Because(output.ReasonInvalidConfiguration, err)
	}
	if r.settings.CRISocket, err = config.CRISocket(ctx, sys.Host, r.settings.CRISocket); err != nil && only != "preflight" {
		return nil, err
	}
	ctx, op, err := plan.BeginOnHost(ctx, sys, r.settings.DryRun)
	if err != nil {
		return nil, err
	}
	defer op.End()
	r.Environment = op.Environment(brokenClusterTimeout)
	certificatesInUse := reset.CertificatesDirInUse(sys.Host)
	err = op.Execute(ctx, options.Reviewer, plan.Plan{Summary: r.summary()}, func(ctx context.Context) error {
		return plan.Run(ctx, op, resetPhases(), r, r.Selection)
	})
	if err != nil {
		return nil, err
	}
	result := &output.ResetResult{Operation: op.Result("ResetResult")}
	switch {
	case r.DryRun:
	case r.Selection.Includes("cleanup-node"):
		result.Leftovers = reset.Leftovers(sys.Host, certificatesInUse)
	case only == "":
		return result, r.mark(ctx, "")
	}
	return result, nil
}

// summary returns the text of the confirmation prompt. It is empty if no prompt is needed, as for a user whom preflight will refuse anyway.
func (r *resetRun) summary() string {
	refused := !r.Host.Machine.Privileged() && !preflight.Root(r.Host).IgnoredBy(r.settings.IgnorePreflightErrors)
	switch {
	case r.settings.Force || refused || !r.Selection.Includes("preflight"):
		return ""
	case r.Host.Exists(kubeinit.ManifestPath(kubeinit.APIServer)):
		return "Resetting this host deletes its pods, its copy of the cluster's keys and its etcd data.\nIf it is the only control plane, the cluster is lost."
	}
	return "Resetting this host deletes its pods and its kubelet's files."
}

func (r *resetRun) checkHost(ctx context.Context) error {
	if r.DryRun {
		return nil
	}
	return preflight.Run(ctx, r.settings.IgnorePreflightErrors, preflight.Root(r.Host))
}

// mark records the host's unfinished command. It ignores errors, since a reset must work on a full disk and with a damaged record.
func (r *resetRun) mark(ctx context.Context, command string) error {
	_ = nodestate.UpdateRecord(ctx, r.Host, func(record *nodestate.Record) { record.Unfinished = command })
	return nil
}

func (r *resetRun) findMember(ctx context.Context) error {
	if !r.Selection.Includes("remove-etcd-member") {
		return nil
	}
	// Erase reports a damaged manifest.
	local, err := etcd.ReadLocal(r.Host)
	if podmanifest.IsDiskFailure(err) {
		return fmt.Errorf("%w; to reset without leaving etcd, add --skip-phases=remove-etcd-member", err)
	}
	if local == nil {
		return nil
	}
	asked, cancel := context.WithTimeout(ctx, 2*brokenClusterTimeout)
	defer cancel()
	others, _ := etcd.Endpoints(asked, r.Cluster(node.Access{Path: r.KubeconfigPath, Balanced: true}))
	endpoints := slices.Compact(slices.Sorted(slices.Values(append(others, local.Endpoints...))))
	credentials, err := local.TLS(r.Host)
	var members []etcdutil.Member
	if err == nil {
		members, err = r.DialEtcd(endpoints, credentials, 0).Members(ctx)
	}
	if errors.Is(err, event.ErrUnknown) && len(endpoints) > 1 {
		return err
	}
	if err != nil && credentials != nil {
		refusal := r.checkQuorum(ctx, func(ctx context.Context) error {
			return etcd.CheckNotNeededForQuorum(ctx, r.DialEtcd(endpoints, credentials, 0), local.PeerURL)
		})
		if refusal != nil {
			return refusal
		}
	}
	if err != nil && len(endpoints) > 1 {
		event.Warn(ctx, "this node cannot leave etcd: %v\n  If the cluster lives on, run `kubeinit node remove` for it on another control plane.", err)
	}
	own := etcdutil.WithPeerURL(members, local.PeerURL)
	if own == nil {
		return nil
	}
	membership := r.DialEtcd(endpoints, credentials, r.settings.Timeouts.EtcdAPICall.Duration)
	r.leave = func(ctx context.Context) error { return etcd.RemoveMember(ctx, membership, members, *own) }
	return r.checkQuorum(ctx, func(ctx context.Context) error { return etcd.CheckQuorumWithout(ctx, membership, members, *own) })
}

func (r *resetRun) checkQuorum(ctx context.Context, check func(context.Context) error) error {
	if r.Selection.Only == "" && !r.Selection.Includes("preflight") {
		return nil
	}
	return preflight.Run(ctx, r.settings.IgnorePreflightErrors, preflight.Check{Name: "EtcdQuorum", Run: check})
}

func (r *resetRun) stopWorkloads(ctx context.Context) error {
	if !r.Selection.Includes("cleanup-node") {
		return nil
	}
	return reset.StopWorkloads(ctx, r.Host, r.settings.CRISocket)
}

func (r *resetRun) removeMember(ctx context.Context) error {
	if r.leave != nil {
		agent.Yield(ctx, r.Host)
		if err := r.leave(ctx); err != nil {
			return err
		}
	}
	return etcd.Erase(ctx, r.Host, r.settings.CRISocket)
}

func (r *resetRun) cleanup(ctx context.Context) error {
	s := r.settings
	err := reset.Cleanup(ctx, r.Host, reset.Options{CertificatesDir: s.CertificatesDir, CRISocket: s.CRISocket, TmpDir: s.CleanupTmpDir, UnmountFlags: s.UnmountFlags})
	if err != nil {
		return err
	}
	return r.Host.Remove(event.Quiet(ctx), nodestate.RecordPath)
}
