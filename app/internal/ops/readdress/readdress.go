// Package readdress holds node readdress.
package readdress

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	"github.com/kubeinit/kubeinit/app/internal/readyz"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/readdress"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// Options are the options of Run.
type Options struct {
	// Address defaults to that of the default route, if the old one has gone.
	Address string
	// Endpoint is the host or host:port at which the API is now.
	Endpoint string
	DryRun   bool
	Reviewer plan.Reviewer
}

// Run repairs this node after its address, or the cluster's endpoint, has changed.
func Run(ctx context.Context, sys *node.System, options Options) (*output.ReaddressResult, error) {
	ctx, op, err := plan.BeginOnHost(ctx, sys, options.DryRun)
	if err != nil {
		return nil, err
	}
	defer op.End()
	r, err := open(ctx, sys, options.Address, options.Endpoint)
	if err != nil {
		return nil, err
	}
	result := &output.ReaddressResult{Node: r.Config.Node.Name, ControlPlane: r.Config.IsControlPlane()}
	switch replacer := r.replacer(); {
	case r.resuming || r.move.From != r.move.To || r.move.FromEndpoint != r.move.ToEndpoint:
		planned := *r
		if planned.Environment = sys.DryRun(); !options.DryRun {
			result.PreviousFilesDir = r.previousDir
		}
		err = plan.Propose(ctx, op, options.Reviewer, phases(), &planned, r, plan.Serial)
	case !options.DryRun && !result.ControlPlane && replacer.HasWork(ctx):
		// A killed run has rewritten the kubelet's files, and not restarted it.
		err = replacer.Settle(ctx)
	}
	if err != nil {
		return nil, err
	}
	result.Operation, result.Move = op.Result("ReaddressResult"), Describe(r.move)
	return result, nil
}

// Describe returns a move as results show it.
func Describe(move readdress.Move) output.Move {
	described := output.Move{FromEndpoint: move.FromEndpoint, ToEndpoint: move.ToEndpoint}
	if move.From.IsValid() && move.To.IsValid() {
		described.FromAddress, described.ToAddress = move.From.String(), move.To.String()
	}
	return described
}

// readdressRun is one run of node readdress.
type readdressRun struct {
	node.Environment
	Config      *kubeinit.ClusterRuntimeConfig
	move        readdress.Move
	previousDir string
	// abandoned are moves from the targets of interrupted runs to the target of move. Some files may already have those earlier targets.
	abandoned []readdress.Move
	resuming  bool
}

// moves returns the abandoned moves, followed by the move from the node's original address.
func (r *readdressRun) moves() []readdress.Move { return append(slices.Clone(r.abandoned), r.move) }

func open(ctx context.Context, sys *node.System, address, endpoint string) (*readdressRun, error) {
	if _, _, err := kubeinit.SplitEndpoint(endpoint); endpoint != "" && err != nil {
		return nil, failure.Usage("--control-plane-endpoint: %w", err)
	}
	var to netip.Addr
	if address != "" {
		given, err := kubeinit.ParseNodeIPs(address)
		if err != nil || len(given) != 1 || given[0].IsUnspecified() {
			return nil, failure.Because(output.ReasonInvalidArgument, cmp.Or(err, errors.New("give the one address that this host has now")))
		}
		to = given[0]
	}
	cfg, err := sys.ReadLocal(ctx, nodestate.Readdress)
	if err != nil {
		return nil, err
	}
	record, err := nodestate.ReadRecord(sys.Host)
	if err != nil {
		return nil, err
	}
	r := &readdressRun{Environment: sys.Real(node.DefaultTimeouts().KubernetesAPICall.Duration), Config: cfg, previousDir: node.PreviousFilesDir(sys.Host, "readdress")}
	from, former := cfg.AdvertiseAddress(), kubeconfig.Endpoint(sys.Host, node.OwnKubeconfig(cfg))
	if record.Unfinished == nodestate.Readdress {
		return r, r.resume(record.Recovery, to, endpoint)
	}
	if former == "" {
		return nil, fmt.Errorf("%s is missing or damaged, so the cluster's endpoint is not known", node.OwnKubeconfig(cfg))
	}
	if nodeIPs, _ := cfg.NodeIPs(); !cfg.IsControlPlane() {
		// A worker without --node-ip picks up its host's new address by itself.
		from = to
		if i := slices.IndexFunc(nodeIPs, func(a netip.Addr) bool { return !to.IsValid() || a.Is4() == to.Is4() }); i >= 0 && !nodeIPs[i].IsUnspecified() {
			from = nodeIPs[i]
		}
	}
	if to, err = newAddress(sys.Host, from, to); err != nil {
		return nil, err
	}
	if endpoint != "" && former == kubeinit.LocalProxyEndpoint {
		// The port of this node's load balancer is not the API's.
		endpoint = readdress.Endpoint(from, to, ":6443", endpoint)
	}
	r.move = readdress.NewMove(from, to, former, endpoint)
	return r, r.checkEndpoint(ctx)
}

// resume continues an interrupted move. It changes the target if the host has moved again, or if another target is given.
func (r *readdressRun) resume(earlier nodestate.Recovery, to netip.Addr, endpoint string) error {
	from, fromErr := netip.ParseAddr(earlier.FormerAddress)
	target, targetErr := netip.ParseAddr(earlier.Address)
	if err := cmp.Or(fromErr, targetErr); err != nil {
		return fmt.Errorf("%s is damaged: %w", nodestate.RecordPath, err)
	}
	if !to.IsValid() && !r.Host.Machine.OwnsAddress(target) && r.Host.Machine.OwnsAddress(from) {
		to = from
	}
	to, err := newAddress(r.Host, target, to)
	if err != nil {
		return err
	}
	interrupted := readdress.NewMove(from, target, earlier.FormerEndpoint, earlier.Endpoint)
	if endpoint == "" && earlier.Endpoint != "" {
		endpoint = readdress.Endpoint(target, to, interrupted.ToEndpoint, "")
	}
	r.resuming, r.previousDir, r.move = true, earlier.Aside, readdress.NewMove(from, to, earlier.FormerEndpoint, endpoint)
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

// newAddress returns the address to move to: given, once checked, or else from if the host still has it, or else the host's default address.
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

// checkEndpoint refuses a new endpoint that does not answer, as it is probably mistyped. That cannot be checked if this control plane itself has moved.
func (r *readdressRun) checkEndpoint(ctx context.Context) error {
	if m := r.move; m.FromEndpoint == m.ToEndpoint || m.From != m.To && r.Config.IsControlPlane() {
		return nil
	}
	if answer := readyz.Probe(ctx, r.Host, r.move.ToEndpoint); answer.Unreachable() {
		return fmt.Errorf("%w; the endpoint must reach an API server first", answer.Err)
	}
	return nil
}
