package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/encryption"
	"github.com/kubeinit/kubeinit/app/internal/readyz"
	"github.com/kubeinit/kubeinit/app/phases/addons"
	"github.com/kubeinit/kubeinit/app/phases/agent"
	"github.com/kubeinit/kubeinit/app/phases/marknode"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/phases/timer"
)

// examineResilience looks for what works today, and would not survive the loss of a node or the passing of a year.
func (n *Node) examineResilience(ctx context.Context) (findings []output.Check) {
	if !n.cfg.IsControlPlane() {
		return nil
	}
	findings = append(findings,
		finding("RenewalTimer", "", n.checkTimer(ctx, timer.Renewal, "nothing renews this node's certificates; set certificateRenewal in the Settings, or run `kubeinit certs auto-renew enable`")),
		finding("BackupTimer", "", n.checkTimer(ctx, timer.Backup, "this node makes no backups; set backup in the Settings, or run `kubeinit backup schedule enable DIRECTORY`")))
	detail, err := n.checkDNSSpread(ctx)
	findings = append(findings, finding("CoreDNSSpread", detail, err), finding("SettingsRollout", "", n.checkRollout(ctx)))
	if n.cfg.Settings.VirtualIP != "" {
		detail, err := n.checkVirtualIP(ctx)
		findings = append(findings, finding("VirtualIP", detail, err))
	}
	return findings
}

func (n *Node) checkTimer(ctx context.Context, name, absent string) error {
	switch status, err := timer.Read(ctx, n.host, name); {
	case err != nil:
		return preflight.Warning(err)
	case !status.Enabled:
		return preflight.Warning(errors.New(absent))
	case status.Failure != nil:
		return preflight.Warning(fmt.Errorf("the last run of %s has failed; see `journalctl -u %[1]s`", name))
	}
	return nil
}

func (n *Node) checkDNSSpread(ctx context.Context) (string, error) {
	if err := n.asAdmin(); err != nil {
		return "", err
	}
	placement, err := addons.FindCoreDNS(ctx, n.cluster)
	if placement.Movable != nil {
		err = fmt.Errorf("every CoreDNS replica is on %s, so the cluster would lose DNS with that node; run `kubeinit addon spread-dns`", placement.Nodes[0])
	}
	if len(placement.Nodes) == 0 {
		return "", preflight.Warning(err)
	}
	return "on " + some(placement.Nodes), preflight.Warning(err)
}

func (n *Node) checkRollout(ctx context.Context) error {
	if err := n.asAdmin(); err != nil {
		return err
	}
	const fix = "run `kubeinit apply` here, and then on the nodes that it names"
	keys, err := encryption.Load(ctx, n.cluster, n.cfg)
	if err != nil {
		return preflight.Warning(err)
	}
	pending, err := marknode.PendingNodes(ctx, n.cluster)
	switch {
	case keys.Goal != "":
		err = fmt.Errorf("the cluster is still %s; %s", keys.Goal, fix)
	case n.cfg.Rollout.Unfinished():
		err = errors.New("a change to the Settings is not finished; " + fix)
	case len(pending) > 0:
		err = fmt.Errorf("the stored configuration has changed; run `kubeinit apply` on %s, and then here", some(pending))
	}
	return preflight.Warning(err)
}

func (n *Node) checkVirtualIP(ctx context.Context) (string, error) {
	address := n.cfg.Settings.VirtualIP
	if answer := readyz.Probe(ctx, n.host, n.cfg.EndpointAt(address)); answer.Unreachable() {
		return "", mayPass(fmt.Errorf("%w; `journalctl -u kubeinit-agent` on each control plane says why it does not hold the address", answer.Err))
	}
	holder, err := agent.HolderOf(ctx, n.cluster, address)
	return cmp.Or(holder, "a control plane") + " holds " + address, mayPass(err)
}
