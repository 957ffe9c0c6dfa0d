package cmd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/staticpod"
	"github.com/kubeinit/kubeinit/app/phases/addons"
	"github.com/kubeinit/kubeinit/app/phases/agent"
	"github.com/kubeinit/kubeinit/app/phases/bootstraptoken/master"
	"github.com/kubeinit/kubeinit/app/phases/etcd"
	"github.com/kubeinit/kubeinit/app/phases/health"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/readdress"
	"github.com/kubeinit/kubeinit/app/phases/workflow"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// readdressRun is one run of node readdress.
type readdressRun struct {
	world
	cfg   *kubeinit.ClusterRuntimeConfig
	move  readdress.Move
	aside string
	// abandoned are moves to the same target as move, from where interrupted runs were going. Some files may be there already.
	abandoned []readdress.Move
	resuming  bool
}

// moves ends with the move from where the node began.
func (r *readdressRun) moves() []readdress.Move { return append(slices.Clone(r.abandoned), r.move) }

func (p *program) readdressCommand() *cobra.Command {
	var flags askFlags
	var endpoint string
	command := &cobra.Command{
		Use:   "readdress [address]",
		Short: "Repair this node after its address, or the cluster's endpoint, has changed",
		Long: p.help(`
			Move a control plane to the address that its host has now: certificates, kubeconfigs,
			manifests, its etcd member and the ConfigMaps. It works with the API server down. The
			address defaults to that of the default route, if the old one has gone.

			If the cluster's endpoint has moved, it prints the command for each other node.`),
		Example: p.example(`
			kubeinit node readdress 192.0.2.20
			kubeinit node readdress --control-plane-endpoint 192.0.2.20:6443   # on each other node`),
		Args: cobra.MaximumNArgs(1),
	}
	flags.add(command)
	command.Flags().StringVar(&endpoint, "control-plane-endpoint", "", "The host or host:port at which the API is now (default: where it was, unless that was this node's address)")
	command.RunE = func(command *cobra.Command, args []string) error {
		ctx := command.Context()
		unlock, err := p.lockUnless(flags.dryRun, command)
		if err != nil {
			return err
		}
		defer unlock()
		r, err := p.openReaddress(ctx, append(args, "")[0], endpoint)
		if err != nil {
			return err
		}
		if !r.resuming && r.move.From == r.move.To && r.move.FromEndpoint == r.move.ToEndpoint {
			if replacer := r.replacer(); !flags.dryRun && !r.cfg.IsControlPlane() && replacer.HasWork(ctx) {
				// A killed run has rewritten the kubelet's files, and not restarted it.
				return replacer.Settle(ctx)
			}
			return p.printf("This node already has the right address and endpoint. Nothing was changed.\n")
		}
		serial := workflow.Selection{Serial: true}
		planned := *r
		planned.world = p.planWorld(false)
		proceed, err := p.propose(ctx, flags, func(ctx context.Context) error {
			_, err := workflow.Run(ctx, readdressPhases(), &planned, serial)
			return err
		})
		if !proceed {
			return err
		}
		if _, err := runWorkflow(ctx, p, readdressPhases(), r, serial); err != nil {
			return resumable(err)
		}
		if !r.cfg.IsControlPlane() {
			return p.printf("\nThis node reaches the API at %s. Its earlier files are in %s.\n", r.move.ToEndpoint, r.aside)
		}
		return p.printf("\nThis control plane is at %s. Its earlier files are in %s.\n%s", r.move.To, r.aside, p.endpointAdvice(r.move))
	}
	return command
}

func (p *program) endpointAdvice(move readdress.Move) string {
	if move.FromEndpoint == move.ToEndpoint {
		return ""
	}
	return fmt.Sprintf("\nThe cluster's endpoint has moved. Take a new copy of admin.conf, and run this on each node that has not had it:\n\n"+
		"  %s node readdress --yes --control-plane-endpoint %s\n", p.name, move.ToEndpoint)
}

func (p *program) openReaddress(ctx context.Context, address, endpoint string) (*readdressRun, error) {
	if _, _, err := kubeinit.SplitEndpoint(endpoint); endpoint != "" && err != nil {
		return nil, fmt.Errorf("--control-plane-endpoint: %w", err)
	}
	var to netip.Addr
	if address != "" {
		given, err := kubeinit.ParseNodeIPs(address)
		if err != nil || len(given) != 1 || given[0].IsUnspecified() {
			return nil, cmp.Or(err, errors.New("give the one address that this host has now"))
		}
		to = given[0]
	}
	cfg, err := p.readNode(ctx, nodestate.Readdress)
	if err != nil {
		return nil, err
	}
	record, err := nodestate.ReadRecord(p.host)
	if err != nil {
		return nil, err
	}
	r := &readdressRun{world: p.realWorld(defaultTimeouts().KubernetesAPICall.Duration), cfg: cfg, aside: asideFor(p.host, "readdress")}
	from, former := cfg.AdvertiseAddress(), kubeconfig.Endpoint(p.host, ownKubeconfig(cfg))
	if record.Unfinished == nodestate.Readdress {
		return r, r.resume(record.Recovery, to, endpoint)
	}
	if former == "" {
		return nil, fmt.Errorf("%s is missing or damaged, so the cluster's endpoint is not known", ownKubeconfig(cfg))
	}
	if nodeIPs, _ := cfg.NodeIPs(); !cfg.IsControlPlane() {
		// A worker without --node-ip follows its host by itself.
		from = to
		if i := slices.IndexFunc(nodeIPs, func(a netip.Addr) bool { return !to.IsValid() || a.Is4() == to.Is4() }); i >= 0 && !nodeIPs[i].IsUnspecified() {
			from = nodeIPs[i]
		}
	}
	if to, err = newAddress(p.host, from, to); err != nil {
		return nil, err
	}
	if endpoint != "" && former == kubeinit.LocalProxyEndpoint {
		// The port of this node's load balancer is not the API's.
		endpoint = readdress.Endpoint(from, to, ":6443", endpoint)
	}
	r.move = readdress.NewMove(from, to, former, endpoint)
	return r, r.checkEndpoint(ctx)
}

// resume goes on with an interrupted move, or turns it to another target if the host has moved again or another is given.
func (r *readdressRun) resume(earlier nodestate.Recovery, to netip.Addr, endpoint string) error {
	from, fromErr := netip.ParseAddr(earlier.FormerAddress)
	target, targetErr := netip.ParseAddr(earlier.Address)
	if err := cmp.Or(fromErr, targetErr); err != nil {
		return fmt.Errorf("%s is damaged: %w", nodestate.RecordPath, err)
	}
	if !to.IsValid() && !r.host.Machine.OwnsAddress(target) && r.host.Machine.OwnsAddress(from) {
		to = from
	}
	to, err := newAddress(r.host, target, to)
	if err != nil {
		return err
	}
	interrupted := readdress.NewMove(from, target, earlier.FormerEndpoint, earlier.Endpoint)
	if endpoint == "" && earlier.Endpoint != "" {
		endpoint = readdress.Endpoint(target, to, interrupted.ToEndpoint, "")
	}
	r.resuming, r.aside, r.move = true, earlier.Aside, readdress.NewMove(from, to, earlier.FormerEndpoint, endpoint)
	for _, entry := range append(strings.Fields(earlier.Abandoned), earlier.Address+"="+interrupted.ToEndpoint) {
		text, formerEndpoint, _ := strings.Cut(entry, "=")
		address, _ := netip.ParseAddr(text)
		move := readdress.Move{From: address, To: to, FromEndpoint: formerEndpoint, ToEndpoint: r.move.ToEndpoint, Given: endpoint}
		if (move.From != move.To || move.FromEndpoint != move.ToEndpoint) && !slices.Contains(r.abandoned, move) {
			r.abandoned = append(r.abandoned, move)
		}
	}
	return nil
}

// newAddress returns the given address once it is checked, or else the present one if the host still has it, or else the host's own.
func newAddress(h *host.Host, from, given netip.Addr) (to netip.Addr, err error) {
	if to = given; !given.IsValid() {
		if !from.IsValid() || h.Machine.OwnsAddress(from) {
			return from, nil
		}
		family := netip.IPv6Unspecified()
		if from.Is4() {
			family = netip.IPv4Unspecified()
		}
		if to, err = h.Machine.DefaultAddress(family); err != nil {
			return to, fmt.Errorf("this host's address cannot be detected (%w); name it", err)
		}
	}
	switch {
	case !h.Machine.OwnsAddress(to):
		return to, fmt.Errorf("%s is not an address of this host; change the host's network first", to)
	case to.Is4() != from.Is4():
		return to, fmt.Errorf("%s cannot become %s: the API's address must be of its Service's family", from, to)
	}
	return to, nil
}

// checkEndpoint refuses a mistyped endpoint while that can be told: when this node is not what has moved.
func (r *readdressRun) checkEndpoint(ctx context.Context) error {
	if m := r.move; m.FromEndpoint == m.ToEndpoint || m.From != m.To && r.cfg.IsControlPlane() {
		return nil
	}
	if err := r.host.Machine.Probe(ctx, "https://"+r.move.ToEndpoint+"/readyz"); err != nil && !errors.As(err, new(*host.StatusError)) {
		return fmt.Errorf("%w; the endpoint must lead to an API server first", err)
	}
	return nil
}

func readdressPhases() []workflow.Phase[*readdressRun] {
	onControlPlane := func(r *readdressRun) bool { return r.cfg.IsControlPlane() }
	return []workflow.Phase[*readdressRun]{
		{Name: "kubelet", Short: "Point the kubelet at the API", When: func(r *readdressRun) bool { return !onControlPlane(r) }, Run: step((*readdressRun).moveWorker)},
		{Name: "files", Short: "Rewrite the certificates, kubeconfigs and manifests", When: onControlPlane, Run: step((*readdressRun).moveFiles)},
		{Name: "etcd", Short: "Move this node's etcd member", When: onControlPlane, Run: step((*readdressRun).moveMember)},
		{Name: "wait-control-plane", Short: "Wait for the control plane", When: onControlPlane, Run: func(ctx context.Context, r *readdressRun) error {
			return health.NewWatch(r.host, r.cfg).ControlPlane(ctx, r.replacer().Timeout)
		}},
		{Name: "configmaps", Short: "Rewrite the ConfigMaps", When: onControlPlane, Run: step((*readdressRun).moveCluster)},
	}
}

func (r *readdressRun) replacer() staticpod.Replacer {
	return staticpod.Replacer{Host: r.host, Config: r.cfg, Dial: r.dialEtcd, Timeout: defaultTimeouts().ControlPlaneComponentHealthCheck.Duration}
}

func (r *readdressRun) moveWorker(ctx context.Context) error {
	m := r.move
	if err := r.awaitEndpoint(ctx, kubeinit.KubeletKubeconfig, m.ToEndpoint, r.cfg.Node.Name); err != nil {
		return err
	}
	// The kubelet stays with its own load balancer, which learns the other servers from this one.
	if m.FromEndpoint == kubeinit.LocalProxyEndpoint && m.ToEndpoint != m.FromEndpoint {
		if err := agent.AddServer(ctx, r.host, m.ToEndpoint); err != nil {
			return err
		}
		m.ToEndpoint = m.FromEndpoint
	}
	if err := r.host.KeepCopies(r.aside, kubeinit.KubeletKubeconfig, kubeinit.KubeletFlagsFile, kubeinit.KubeletConfigFile); err != nil {
		return err
	}
	m.WarnOfOthers(ctx, r.host)
	return r.replacer().Kubelet(ctx, func(ctx context.Context, h *host.Host) error {
		if err := kubeconfig.Repoint(ctx, h, m.FromEndpoint, m.ToEndpoint, kubeinit.KubeletKubeconfig); err != nil {
			return err
		}
		return m.KubeletSettings(ctx, h)
	})
}

func (r *readdressRun) moveFiles(ctx context.Context) error {
	m, replacer := r.move, r.replacer()
	var abandoned []string
	for _, move := range r.abandoned {
		abandoned = append(abandoned, move.From.String()+"="+move.FromEndpoint)
	}
	err := nodestate.UpdateRecord(ctx, r.host, func(record *nodestate.Record) {
		record.Unfinished = nodestate.Readdress
		record.Recovery = nodestate.Recovery{
			Aside: r.aside, FormerAddress: m.From.String(), Address: m.To.String(), FormerEndpoint: m.FromEndpoint, Endpoint: m.Given,
			Abandoned: strings.Join(abandoned, " "),
		}
	})
	if err == nil && slices.ContainsFunc(r.moves(), func(m readdress.Move) bool { return m.From != m.To }) {
		err = replacer.Halt(ctx)
	}
	if err != nil {
		return err
	}
	if err := agent.AddServer(ctx, r.host, netip.AddrPortFrom(m.To, uint16(r.cfg.LocalAPIEndpoint.BindPort)).String()); err != nil {
		return err
	}
	for _, move := range r.moves() {
		move.WarnOfOthers(ctx, r.host)
		if err := move.Host(ctx, r.host, r.cfg, r.aside); err != nil {
			return err
		}
	}
	return inOrder(ctx, replacer.RestartKubelet, replacer.RefreshAll)
}

func (r *readdressRun) moveMember(ctx context.Context) error {
	// A member that has fallen far behind becomes ready only once the leader can reach it. Where no other answers, it is told itself.
	if local, _ := etcd.ReadLocal(r.host); local != nil && !r.planning {
		asked, cancel := context.WithTimeout(event.Silent(ctx), storedConfigPatience)
		others, _ := etcd.Endpoints(asked, r.connect(r.kubeconfigAt(kubeinit.AdminKubeconfig)))
		if cancel(); len(others) > 1 || len(local.Endpoints) > 1 {
			for _, move := range r.moves() {
				_ = move.Member(event.Silent(ctx), r.host, r.dialEtcd, storedConfigPatience, others...)
			}
		}
	}
	if err := health.NewWatch(r.host, r.cfg).Component(ctx, kubeinit.Etcd, r.replacer().Timeout); err != nil {
		return err
	}
	for _, move := range r.moves() {
		if err := move.Member(ctx, r.host, r.dialEtcd, defaultTimeouts().EtcdAPICall.Duration); err != nil {
			return err
		}
	}
	return nil
}

// moveCluster asks this node's own API server: a load balancer may not know the new address yet.
func (r *readdressRun) moveCluster(ctx context.Context) error {
	own := r.move.To
	if r.planning {
		// Until the move is made, that is where the API server is.
		own = r.move.From
	}
	admin := r.connect(r.kubeconfigFor(kubeinit.AdminKubeconfig, netip.AddrPortFrom(own, uint16(r.cfg.LocalAPIEndpoint.BindPort)).String()))
	if r.planning && !r.host.Machine.OwnsAddress(own) {
		return fmt.Errorf("the ConfigMaps %w", event.ErrUnknown)
	}
	for _, move := range r.abandoned {
		if _, err := move.Cluster(ctx, admin, r.cfg, r.host.Machine.Now()); err != nil {
			return err
		}
		// An interrupted run may have moved these, and not yet the stored endpoint by which Cluster finds them.
		if move.FromEndpoint != move.ToEndpoint {
			if err := addons.RepointKubeProxy(ctx, admin, move.FromEndpoint, move.ToEndpoint, r.host.Machine.Now()); err != nil {
				return err
			}
			if err := master.RepointClusterInfo(ctx, admin, move.ToEndpoint); err != nil {
				return err
			}
		}
	}
	var err error
	if r.move, err = r.move.Cluster(ctx, admin, r.cfg, r.host.Machine.Now()); err != nil {
		return err
	}
	return nodestate.UpdateRecord(ctx, r.host, func(record *nodestate.Record) { record.Unfinished, record.Recovery = "", nodestate.Recovery{} })
}
