package cmd

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/phases/etcd"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/phases/reset"
	"github.com/kubeinit/kubeinit/app/phases/workflow"
	etcdutil "github.com/kubeinit/kubeinit/app/util/etcd"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// brokenClusterPatience is how long a reset asks after a cluster, which is often why it is being run.
const brokenClusterPatience = 2 * time.Second

type resetRun struct {
	world
	settings   v1beta4.ResetConfiguration
	selection  workflow.Selection
	kubeconfig string
	// leave takes this node out of etcd. It is nil where there is nothing to leave.
	leave func(context.Context) error
}

func resetPhases() []workflow.Phase[*resetRun] {
	return []workflow.Phase[*resetRun]{
		{Name: "preflight", Short: "Ask, and check that the user is root", Run: step((*resetRun).checkHost), Flags: names{"force", "ignore-preflight-errors"}},
		{Name: "etcd-quorum", Implied: true, Needs: names{"preflight"}, Run: step((*resetRun).findMember)},
		{Name: "begin", Hidden: true, Needs: names{"etcd-quorum"}, Run: func(ctx context.Context, r *resetRun) error { return r.mark(ctx, nodestate.Reset) }},
		{Name: "remove-etcd-member", Short: "Leave etcd, and delete this member's data", Needs: names{"begin", "etcd-quorum"},
			Run: step((*resetRun).removeMember), Flags: names{"ignore-preflight-errors", "kubeconfig"}},
		{Name: "cleanup-node", Short: "Stop the kubelet, remove its pods, and delete its files and keys", Needs: names{"remove-etcd-member"},
			Run: step((*resetRun).cleanup), Flags: names{"cert-dir", "cleanup-tmp-dir", "cri-socket"}},
	}
}

func (p *program) resetCommand() *cobra.Command {
	const kind = v1beta4.KindReset
	f := newConfigFlags()
	f.text("cert-dir", v1beta4.DefaultCertificatesDir, kind, "certificatesDir", "The folder of certificates to empty", func(c *config.File, v string) { c.Reset.CertificatesDir = v })
	f.text("cri-socket", "", kind, "criSocket", criSocketUsage, func(c *config.File, v string) { c.Reset.CRISocket = v })
	f.toggle("cleanup-tmp-dir", kind, "cleanupTmpDir", "Also empty /etc/kubernetes/tmp, which holds backups and replaced files, old keys among them", func(c *config.File, v bool) { c.Reset.CleanupTmpDir = v })
	f.toggle("dry-run", kind, "dryRun", dryRunUsage, func(c *config.File, v bool) { c.Reset.DryRun = v })
	bind(f, "force", f.BoolP("force", "f", false, "Do not ask first"), kind, "force", func(c *config.File, v bool) { c.Reset.Force = v })
	f.list("ignore-preflight-errors", kind, "ignorePreflightErrors", ignoreUsage,
		func(c *config.File, v []string) {
			c.Reset.IgnorePreflightErrors = append(c.Reset.IgnorePreflightErrors, v...)
		})
	f.list("skip-phases", kind, "skipPhases", "Phases to leave out", func(c *config.File, v []string) {
		if len(v) > 0 {
			c.Reset.SkipPhases = v
		}
	})
	kubeconfig := f.String("kubeconfig", kubeinit.AdminKubeconfig, "The kubeconfig with which to find the other etcd members")
	command := &cobra.Command{
		Use:   "reset",
		Short: "Undo init or join on this host",
		Long: p.help(`
			Stop this host's pods, and delete its keys, its etcd data and its kubelet's files. A control
			plane leaves etcd first, and refuses if that would cost the cluster its quorum.

			reset deletes nothing through a mount that it could not unmount, and says what it left.`),
		Example: p.example(`
			kubeinit reset --dry-run
			kubeinit reset --force`),
	}
	f.offer(command.Flags(), f.names()...)
	return phaseTree[*resetRun]{
		phases: resetPhases(), flags: f, common: []string{"config", "dry-run"}, args: cobra.NoArgs,
		run: func(command *cobra.Command, _ []string, only string) error {
			return p.runReset(command, f, *kubeconfig, only)
		},
	}.attach(command)
}

func (p *program) runReset(command *cobra.Command, flags *configFlags, kubeconfig, only string) error {
	ctx := command.Context()
	file, err := p.load(flags, v1beta4.KindReset)
	if err != nil {
		return err
	}
	if err := check(ctx, file, v1beta4.KindReset); err != nil {
		return err
	}
	r := &resetRun{settings: file.Reset, kubeconfig: kubeconfig, selection: workflow.Selection{Only: only, Serial: p.serial}}
	if only == "" {
		r.selection.Skip = r.settings.SkipPhases
	}
	if err := errors.Join(workflow.Check(resetPhases(), r.selection), reset.CheckCertificatesDir(p.host, r.settings.CertificatesDir)); err != nil {
		return err
	}
	if r.settings.CRISocket, err = config.CRISocket(ctx, p.host, r.settings.CRISocket); err != nil && only != "preflight" {
		return err
	}
	if !r.settings.DryRun {
		unlock, err := p.lock(command)
		if err != nil {
			return err
		}
		defer unlock()
		if err := p.confirmReset(r); err != nil {
			return err
		}
	}
	r.world = p.world(r.settings.DryRun, brokenClusterPatience)
	certificatesInUse := reset.CertificatesDirInUse(p.host)
	if _, err := runWorkflow(ctx, p, resetPhases(), r, r.selection); err != nil {
		return err
	}
	switch {
	case r.planning:
		return p.printf(dryRunDone)
	case !r.selection.Includes("cleanup-node") && only == "":
		return r.mark(ctx, "")
	case !r.selection.Includes("cleanup-node"):
		return nil
	}
	return p.printf("\nThis host is reset. Left as they were:\n  - %s\n", strings.Join(reset.Leftovers(p.host, certificatesInUse), "\n  - "))
}

// confirmReset does not ask someone whom preflight will refuse.
func (p *program) confirmReset(r *resetRun) error {
	refused := !p.host.Machine.Privileged() && !preflight.Root(p.host).IgnoredBy(r.settings.IgnorePreflightErrors)
	if r.settings.Force || refused || !r.selection.Includes("preflight") {
		return nil
	}
	what := "its pods and its kubelet's files"
	if p.host.Exists(kubeinit.ManifestPath(kubeinit.APIServer)) {
		what = "its pods, its copy of the cluster's keys and its etcd data.\nIf it is the only control plane, the cluster is lost"
	}
	_, _ = fmt.Fprintf(p.ErrOut, "Resetting this host deletes %s.\n", what)
	return p.confirm("--force")
}

func (r *resetRun) checkHost(ctx context.Context) error {
	if r.planning {
		return nil
	}
	return preflight.Run(ctx, r.settings.IgnorePreflightErrors, preflight.Root(r.host))
}

// mark is best effort: a reset must work on a full disk, and with a damaged record.
func (r *resetRun) mark(ctx context.Context, command string) error {
	_ = nodestate.UpdateRecord(ctx, r.host, func(record *nodestate.Record) { record.Unfinished = command })
	return nil
}

func (r *resetRun) findMember(ctx context.Context) error {
	if !r.selection.Includes("remove-etcd-member") {
		return nil
	}
	// Erase reports a damaged manifest. One that the disk has failed to read may be whole.
	local, err := etcd.ReadLocal(r.host)
	if errors.As(err, new(*fs.PathError)) && !errors.Is(err, fs.ErrPermission) {
		return fmt.Errorf("%w; to reset without leaving etcd, add --skip-phases=remove-etcd-member", err)
	}
	if local == nil {
		return nil
	}
	asked, cancel := context.WithTimeout(ctx, 2*brokenClusterPatience)
	defer cancel()
	others, _ := etcd.Endpoints(asked, r.connect(r.balanced(r.kubeconfig)))
	endpoints := slices.Compact(slices.Sorted(slices.Values(append(others, local.Endpoints...))))
	credentials, err := local.TLS(r.host)
	var members []etcdutil.Member
	if err == nil {
		members, err = r.dialEtcd(endpoints, credentials, 0).Members(ctx)
	}
	if errors.Is(err, event.ErrUnknown) && len(endpoints) > 1 {
		return err
	}
	if err != nil && credentials != nil {
		refusal := r.checkQuorum(ctx, func(ctx context.Context) error {
			return etcd.CheckNotNeededForQuorum(ctx, r.dialEtcd(endpoints, credentials, 0), local.PeerURL)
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
	membership := r.dialEtcd(endpoints, credentials, r.settings.Timeouts.EtcdAPICall.Duration)
	r.leave = func(ctx context.Context) error { return etcd.RemoveMember(ctx, membership, members, *own) }
	return r.checkQuorum(ctx, func(ctx context.Context) error { return etcd.CheckQuorumWithout(ctx, membership, members, *own) })
}

func (r *resetRun) checkQuorum(ctx context.Context, check func(context.Context) error) error {
	if r.selection.Only == "" && !r.selection.Includes("preflight") {
		return nil
	}
	return preflight.Run(ctx, r.settings.IgnorePreflightErrors, preflight.Check{Name: "EtcdQuorum", Run: check})
}

func (r *resetRun) removeMember(ctx context.Context) error {
	if r.leave != nil {
		if err := r.leave(ctx); err != nil {
			return err
		}
	}
	return etcd.Erase(ctx, r.host, r.settings.CRISocket)
}

func (r *resetRun) cleanup(ctx context.Context) error {
	s := r.settings
	err := reset.Cleanup(ctx, r.host, reset.Options{CertificatesDir: s.CertificatesDir, CRISocket: s.CRISocket, TmpDir: s.CleanupTmpDir, UnmountFlags: s.UnmountFlags})
	if err != nil {
		return err
	}
	return r.host.Remove(event.Quiet(ctx), nodestate.RecordPath)
}
