package cmd

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/staticpod"
	"github.com/kubeinit/kubeinit/app/phases/agent"
	"github.com/kubeinit/kubeinit/app/phases/backup"
	"github.com/kubeinit/kubeinit/app/phases/certs/rotation"
	"github.com/kubeinit/kubeinit/app/phases/etcd"
	"github.com/kubeinit/kubeinit/app/phases/nodeconfig"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/phases/readdress"
	"github.com/kubeinit/kubeinit/app/phases/uploadconfig"
	"github.com/kubeinit/kubeinit/app/phases/workflow"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// restoration is one run of backup restore. It is init on restored keys and data, without the phases that write to the cluster.
type restoration struct {
	source   backup.Source
	archive  *backup.Archive
	recovery nodestate.Recovery
	move     readdress.Move
	// rotating means that the restored node trusts both an old and a new CA.
	rotating bool
}

type restoreOptions struct {
	askFlags
	name, address, endpoint, criSocket string
	ignored                            []string
}

func (p *program) backupRestoreCommand() *cobra.Command {
	var options restoreOptions
	command := &cobra.Command{
		Use:   "restore file",
		Short: "Rebuild the control plane from an archive, on a fresh host or in place",
		Long: p.help(`
			Make this host the one control plane of the cluster in an archive. Its name and address may
			differ from those of the host that was saved. Workers go on without joining again.

			The cluster goes back to the time of the backup. Its other control planes are cleared from
			it, and must stay off until they are reset. What is replaced on this host is moved aside.`),
		Example: p.example(`kubeinit backup restore cluster.tar.gz.age --identity key.txt`),
		Args:    cobra.ExactArgs(1),
	}
	options.add(command)
	flags, open := command.Flags(), p.addIdentityFlag(command)
	flags.StringVar(&options.name, "node-name", "", "The Node's name (default: the one that this host has, or the host name)")
	flags.StringVar(&options.address, "apiserver-advertise-address", "", "The API server's address (default: the one that it has on this host, or that of the default route)")
	flags.StringVar(&options.endpoint, "control-plane-endpoint", "", "A new host or host:port for the API (default: the backup's, unless that was the saved node's address)")
	flags.StringVar(&options.criSocket, "cri-socket", "", criSocketUsage)
	flags.StringSliceVar(&options.ignored, "ignore-preflight-errors", nil, ignoreUsage)
	command.RunE = func(command *cobra.Command, args []string) error {
		source, err := open(args[0])
		if err != nil {
			return err
		}
		return p.runRestore(command, &restoration{source: source}, options)
	}
	return command
}

func (p *program) runRestore(command *cobra.Command, s *restoration, options restoreOptions) (err error) {
	ctx := command.Context()
	if s.archive, err = s.source.Verify(ctx, p.host); err != nil {
		return err
	}
	unlock, err := p.lockUnless(options.dryRun, command)
	if err != nil {
		return err
	}
	defer unlock()
	base, err := s.prepare(ctx, p, options)
	if err != nil {
		return err
	}
	in := func(w world) *initRun {
		w.host = w.host.WithEnviron(s.archive.Environ)
		return base.in(w)
	}
	// The checks look for the files that flags name, and so are made as if those were back.
	checked := in(p.planWorld(true))
	if base.patches, err = s.archive.RestoreFiles(event.Silent(ctx), checked.host); err != nil {
		return err
	}
	checked.patches = base.patches
	if err := checked.preflight(ctx, nil, append(checked.basicChecks(base.cfg.Node.CRISocket), s.clusterIsDown(in(p.realWorld(0))), backup.CheckDataDir(base.cfg, base.patches))...); err != nil {
		return err
	}
	proceed, err := p.propose(ctx, options.askFlags, func(ctx context.Context) error {
		_, err := workflow.Run(ctx, s.phases(), in(p.planWorld(true)), base.selection)
		return err
	})
	if !proceed {
		return err
	}
	r := in(p.realWorld(base.timeouts.KubernetesAPICall.Duration))
	_, err = runWorkflow(ctx, p, s.phases(), r, r.selection)
	if err := r.finish(ctx, err); err != nil {
		return err
	}
	text := fmt.Sprintf("\nThe cluster is back as it was at %s, with %s as its control plane.\n", s.archive.Created.Format(time.RFC3339), r.cfg.Node.Name)
	if p.host.Exists(s.recovery.Aside) {
		text += "This host's earlier files are in " + s.recovery.Aside + ", and any earlier data is beside etcd's.\n"
	}
	if r.state.Stage != nodestate.Established && len(s.archive.Timers) == 0 {
		text += "The backup holds no timers. To have them here, run `" + p.name + " backup schedule enable` and `" + p.name + " certs auto-renew enable`.\n"
	}
	if s.rotating {
		text += "The backup is from during a CA rotation, which goes on from there: `" + p.name + " certs rotate-ca status` says what comes next.\n"
	}
	text += "Reset each other control plane before it is back on the network; `" + p.name + " token create --control-plane` lets it join again.\n"
	return p.printf("%s%s", text, p.endpointAdvice(s.move))
}

// prepare works out what this node is to become.
func (s *restoration) prepare(ctx context.Context, p *program, options restoreOptions) (*initRun, error) {
	if _, _, err := kubeinit.SplitEndpoint(options.endpoint); options.endpoint != "" && err != nil {
		return nil, fmt.Errorf("--control-plane-endpoint: %w", err)
	}
	record, err := nodestate.ReadRecord(p.host)
	if err != nil {
		return nil, err
	}
	r := &initRun{initOptions: initOptions{kubeconfig: kubeinit.AdminKubeconfig, kubeconfigDir: kubeinit.KubernetesDir}}
	r.nodeRun = nodeRun{command: nodestate.Restore, order: staged, ignored: options.ignored, timeouts: defaultTimeouts(), proxyWarning: new(sync.Once)}
	r.selection = workflow.Selection{Serial: p.serial, Skip: names{"upload-config", "upload-certs", "bootstrap-token", "addon", "addon-health", "show-join-command"}}
	if r.state, err = nodestate.Classify(p.host); err != nil {
		return nil, err
	}
	if record.Unfinished == nodestate.Restore {
		s.recovery = record.Recovery
	}
	if len(s.archive.Patches) > 0 {
		r.patchesDir = backup.RestoredPatchesDir
	}
	if r.cfg, err = s.nodeConfig(ctx, p.host, options, r.state); err != nil {
		return nil, err
	}
	saved := s.archive.Config
	s.move = readdress.NewMove(saved.AdvertiseAddress(), r.cfg.AdvertiseAddress(), saved.Endpoint(), cmp.Or(options.endpoint, s.recovery.Endpoint))
	s.move.OtherHost = true
	if r.cfg.Cluster, err = s.move.Rewritten(saved.Cluster, s.archive.Port); err != nil {
		return nil, err
	}
	if local := r.cfg.Cluster.Etcd.Local; local != nil {
		// Only the etcd that wrote the data is sure to read it.
		local.ImageTag = cmp.Or(s.archive.EtcdTag, local.ImageTag)
		local.ExtraArgs = slices.DeleteFunc(local.ExtraArgs, func(arg v1beta4.Arg) bool {
			placesData := arg.Name == "wal-dir" || arg.Name == "data-dir" && arg.Value != local.DataDir
			if placesData {
				event.Warn(ctx, "etcd's --%s is left out, since all of the data is restored into %s; take it out of the stored configuration", arg.Name, local.DataDir)
			}
			return placesData
		})
		// The data has its member's name and address in it.
		if !etcd.HasData(p.host, local.DataDir) || s.recovery.Node != r.cfg.Node.Name || s.recovery.Address != s.move.To.String() {
			s.recovery.Restored = ""
		}
	}
	s.recovery.Aside, s.recovery.Node = cmp.Or(s.recovery.Aside, asideFor(p.host, "restore")), r.cfg.Node.Name
	s.recovery.Address, s.recovery.Endpoint = s.move.To.String(), s.move.Given
	return r, nil
}

// nodeConfig takes the node's own part from the flags, or else from this host if it is a node already, or else from the backup.
func (s *restoration) nodeConfig(ctx context.Context, h *host.Host, options restoreOptions, state nodestate.State) (*kubeinit.ClusterRuntimeConfig, error) {
	local, err := nodeconfig.FromHost(ctx, h)
	if err != nil {
		return nil, err
	}
	cfg := new(*s.archive.Config)
	cfg.Node = local.Node
	if !h.Exists(kubeinit.KubeletFlagsFile) {
		cfg.Node.KubeletExtraArgs = slices.Clone(s.archive.KubeletArgs)
	}
	address := options.address
	// The host's address may have changed since a restore was interrupted.
	if earlier, err := netip.ParseAddr(s.recovery.Address); err == nil && h.Machine.HasAddress(earlier) {
		address = cmp.Or(address, s.recovery.Address)
	}
	if address == "" && state.ControlPlane && h.Machine.OwnsAddress(local.AdvertiseAddress()) {
		address = local.LocalAPIEndpoint.AdvertiseAddress
	} else if address == "" && h.Machine.OwnsAddress(cfg.AdvertiseAddress()) {
		address = s.archive.Address
	}
	if _, err := netip.ParseAddr(address); address != "" && err != nil {
		return nil, fmt.Errorf("--apiserver-advertise-address: %q is not an IP address", address)
	}
	cfg.Node.Name, cfg.LocalAPIEndpoint.AdvertiseAddress = cmp.Or(options.name, s.recovery.Node, local.Node.Name), address
	nodeIPs, _ := cfg.NodeIPs()
	elsewhere := slices.ContainsFunc(nodeIPs, func(a netip.Addr) bool { return !a.IsUnspecified() && !h.Machine.OwnsAddress(a) })
	cfg.Node.KubeletExtraArgs = slices.DeleteFunc(cfg.Node.KubeletExtraArgs, func(arg v1beta4.Arg) bool {
		return slices.Contains(names{"hostname-override", "container-runtime-endpoint"}, arg.Name) || cfg.Release().KubeletLacksFlag(arg.Name) ||
			arg.Name == kubeinit.NodeIPFlag && elsewhere || arg.Name == "provider-id" && !h.Exists(kubeinit.KubeletFlagsFile)
	})
	if cfg.Node.CRISocket, err = config.CRISocket(ctx, h, options.criSocket); err != nil {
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

func (s *restoration) phases() []initPhase {
	phases := initPhases(staged)
	for i, phase := range phases {
		switch phase.Name {
		case "preflight":
			phases[i].Run = func(ctx context.Context, r *initRun) error {
				return preflight.Run(ctx, r.ignored, preflight.Images(r.host, r.cfg.Node, r.cfg.StaticPodImages()))
			}
		case "begin":
			phases[i] = initPhase{Name: "begin", Short: "Put back the keys and etcd's data", Needs: phase.Needs, Run: s.putBack}
		case "certs":
			phases[i].Phases = append(phase.Phases, initPhase{Name: "chain", Needs: names{"certs/apiserver"}, Run: func(ctx context.Context, r *initRun) error {
				return rotation.VouchWithNextCA(ctx, r.host, r.cfg)
			}})
		case "mark-control-plane":
			phases[i].Run = s.takeOver
		}
	}
	return phases
}

func (s *restoration) putBack(ctx context.Context, r *initRun) error {
	mark := func(restored string) error {
		return nodestate.UpdateRecord(ctx, r.host, func(record *nodestate.Record) {
			record.Unfinished, record.Inputs, record.Recovery = nodestate.Restore, nodestate.Inputs{PatchesDir: r.patchesDir}, s.recovery
			record.Recovery.Restored = restored
		})
	}
	done := s.recovery.Restored == s.archive.Digest
	restored := ""
	if done {
		restored = s.archive.Digest
	}
	if err := mark(restored); err != nil {
		return err
	}
	r.began = !r.planning
	if err := (staticpod.Replacer{Host: r.host, Config: r.cfg}).Halt(ctx); err != nil || done {
		return err
	}
	if err := s.archive.SetAside(ctx, r.host, r.cfg, s.recovery.Aside); err != nil {
		return err
	}
	if _, err := s.archive.RestoreFiles(ctx, r.host); err != nil {
		return err
	}
	if err := backup.AlignCredentials(ctx, r.host, r.cfg); err != nil {
		return err
	}
	if err := agent.AddServer(ctx, r.host, r.cfg.LocalEndpoint()); err != nil {
		return err
	}
	if err := s.archive.RestoreData(ctx, r.host, r.cfg, s.source, r.restoreEtcd); err != nil {
		return err
	}
	return mark(s.archive.Digest)
}

func (s *restoration) takeOver(ctx context.Context, r *initRun) error {
	if r.planning {
		event.Act(ctx, "clear the other control planes from the cluster")
		if s.move.FromEndpoint != s.move.ToEndpoint {
			event.Act(ctx, "move the cluster's endpoint from %s to %s", s.move.FromEndpoint, s.move.ToEndpoint)
		}
		return s.archive.RestoreTimers(ctx, r.host)
	}
	if err := r.watch.Node(ctx, r.admin, r.timeouts.KubeletHealthCheck.Duration); err != nil {
		return err
	}
	if err := s.archive.TakeOver(ctx, r.admin, r.cfg); err != nil {
		return err
	}
	if err := s.repairStoredConfig(ctx, r); err != nil {
		return err
	}
	if _, err := s.move.Cluster(ctx, r.admin, r.cfg, r.host.Machine.Now()); err != nil {
		return err
	}
	if err := rotation.EnsureChain(ctx, r.host, r.admin, r.cfg); err != nil {
		return err
	}
	doubled, _, err := rotation.Unfinished(r.host, r.cfg, nil)
	if s.rotating = len(doubled) > 0; err != nil {
		return err
	}
	return s.archive.RestoreTimers(ctx, r.host)
}

// repairStoredConfig stores the archive's configuration in place of what was missing or damaged when the backup was made.
func (s *restoration) repairStoredConfig(ctx context.Context, r *initRun) error {
	revision, err := uploadconfig.Read(ctx, r.admin)
	if err != nil {
		return err
	}
	cfg := new(*s.archive.Config)
	if damage := revision.Into(cfg); !uploadconfig.Repairable(damage) {
		return nil
	}
	if err := revision.StoreKubelet(ctx, r.admin, cfg); err != nil {
		return err
	}
	return revision.StoreCluster(ctx, r.admin, cfg)
}
