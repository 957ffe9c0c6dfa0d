package cmd

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/phases/addons"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/phases/upgrade"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/release"
)

// upgradePlanOutput is the listing of upgrades in kubeadm's shape.
type upgradePlanOutput struct {
	metav1.TypeMeta   `json:",inline"`
	AvailableUpgrades []availableUpgrade `json:"availableUpgrades"`
	ConfigVersions    []configVersion    `json:"configVersions"`
}

type availableUpgrade struct {
	Description string             `json:"description"`
	Components  []componentUpgrade `json:"components"`
	target      release.Kubernetes
}

type componentUpgrade struct {
	Name           string `json:"name"`
	CurrentVersion string `json:"currentVersion"`
	NewVersion     string `json:"newVersion"`
	NodeName       string `json:"nodeName,omitempty"`
}

type configVersion struct {
	Group                 string `json:"group"`
	CurrentVersion        string `json:"currentVersion"`
	PreferredVersion      string `json:"preferredVersion"`
	ManualUpgradeRequired bool   `json:"manualUpgradeRequired"`
}

func (p *program) upgradePlanCommand() *cobra.Command {
	options := &upgradeOptions{}
	f := newUpgradeFlags(options)
	f.addTargetFlags("plan", func(c *config.File) *v1beta4.UpgradeTarget { return &c.Upgrade.Plan.UpgradeTarget })
	f.addSwitch("etcd-upgrade", true, "plan.etcdUpgrade", "Include etcd in the plan", func(c *config.File) **bool { return &c.Upgrade.Plan.EtcdUpgrade })
	f.list("ignore-preflight-errors", v1beta4.KindUpgrade, "plan.ignorePreflightErrors", "Checks whose errors become warnings, or all", func(c *config.File, v []string) {
		c.Upgrade.Plan.IgnorePreflightErrors = append(c.Upgrade.Plan.IgnorePreflightErrors, v...)
	})
	command := &cobra.Command{
		Use:   "plan [version]",
		Short: "List the upgrades that there are, and check that the cluster is fit for them",
		Long: p.help(`
			List what an upgrade would change. With no version, the newest patches of this minor and of
			the next are looked up online; without a network, the installed kubelet's version is offered.`),
		Example: p.example(`kubeinit upgrade plan v1.34.3`),
		Args:    cobra.MaximumNArgs(1),
	}
	f.offer(command.Flags(), f.names()...)
	printer := kube.NewPrinter(command)
	command.RunE = func(command *cobra.Command, args []string) error {
		ctx := command.Context()
		structured, err := printer.Structured()
		if err != nil {
			return err
		}
		file, base, err := p.openUpgrade(ctx, f, options)
		if err != nil {
			return err
		}
		settings := file.Upgrade.Plan
		output, err := planUpgrades(ctx, base, settings, args)
		if err != nil {
			return err
		}
		if structured {
			if ptr.Deref(settings.PrintConfig, false) {
				event.Warn(ctx, "--print-config has no effect with -o")
			}
			return printer.Print(p.Out, output)
		}
		return errors.Join(p.printStoredConfig(base.stored, settings.PrintConfig), p.printf("%s", output.text(p.name, base.stored.Release())))
	}
	return command
}

// openUpgrade reads a control plane for a command that only looks.
func (p *program) openUpgrade(ctx context.Context, flags *configFlags, options *upgradeOptions) (*config.File, *changeRun, error) {
	file, err := p.loadUpgrade(ctx, flags)
	if err != nil {
		return nil, nil, err
	}
	base, err := p.openNode(ctx, options.kubeconfig, file.Upgrade.Timeouts, true)
	if err == nil && !base.isControlPlane() {
		err = errNoControlPlane
	}
	return file, base, err
}

func planUpgrades(ctx context.Context, base *changeRun, settings v1beta4.UpgradePlan, args []string) (*upgradePlanOutput, error) {
	output := &upgradePlanOutput{TypeMeta: metav1.TypeMeta{APIVersion: kubeadmOutput, Kind: "UpgradePlan"}, AvailableUpgrades: []availableUpgrade{}}
	for _, apiVersion := range []string{kubeinit.KubeProxyAPIVersion, kubeinit.KubeletAPIVersion} {
		group, version, _ := strings.Cut(apiVersion, "/")
		output.ConfigVersions = append(output.ConfigVersions, configVersion{Group: group, CurrentVersion: version, PreferredVersion: version})
	}
	given, err := targetVersion(ctx, args, settings.KubernetesVersion)
	if err != nil {
		return nil, err
	}
	offers := []availableUpgrade{{Description: "the given version", target: given}}
	if given.Minor() == 0 {
		offers = findUpgrades(ctx, base, policyOf(settings.UpgradeTarget))
	}
	for _, offer := range offers {
		r := &upgradeRun{first: true}
		r.settings.UpgradeTarget, r.settings.EtcdUpgrade, r.settings.IgnorePreflightErrors = settings.UpgradeTarget, settings.EtcdUpgrade, settings.IgnorePreflightErrors
		if err := r.aim(ctx, base, offer.target); err != nil {
			return nil, err
		}
		if err := r.check(ctx); err != nil && len(offers) == 1 {
			return nil, err
		} else if err != nil {
			event.Warn(ctx, "%s is not offered: %v", offer.target, err)
			continue
		}
		if offer.Components, err = r.components(ctx); err != nil {
			return nil, err
		}
		output.AvailableUpgrades = append(output.AvailableUpgrades, offer)
	}
	return output, nil
}

func findUpgrades(ctx context.Context, base *changeRun, policy upgrade.Policy) (offers []availableUpgrade) {
	newest := base.stored.Release()
	offer := func(description string, target release.Kubernetes) {
		if target.Compare(newest) > 0 && policy.Check(target) == nil {
			offers, newest = append(offers, availableUpgrade{Description: description, target: target}), target
		}
	}
	minor := newest.Minor()
	patch, err := release.ResolveLabel(ctx, release.LabelServer, fmt.Sprintf("stable-1.%d", minor))
	if err != nil {
		event.Warn(ctx, "the releases cannot be looked up, so name one: %v", err)
		if installed, err := release.Parse(config.InstalledVersion(ctx, base.host)); err == nil {
			offer("the installed kubelet's version", installed)
		}
		return offers
	}
	offer(fmt.Sprintf("the newest of 1.%d", minor), patch)
	// The next minor may have no release yet.
	for _, label := range []string{"stable", "latest"} {
		if next, err := release.ResolveLabel(ctx, release.LabelServer, fmt.Sprintf("%s-1.%d", label, minor+1)); err == nil {
			offer(fmt.Sprintf("the %s 1.%d", label, minor+1), next)
		}
	}
	return offers
}

func (r *upgradeRun) components(ctx context.Context) (rows []componentUpgrade, err error) {
	running, err := upgrade.Survey(ctx, r.admin)
	if err != nil {
		return nil, err
	}
	target := r.cfg.Release().String()
	for _, node := range running.Nodes {
		rows = append(rows, componentUpgrade{kubelet.Unit, node.Status.NodeInfo.KubeletVersion, target, node.Name})
	}
	onNodes := func(component string, next func(current string) string) {
		for _, node := range slices.Sorted(maps.Keys(running.Tags[component])) {
			current := running.Tags[component][node]
			rows = append(rows, componentUpgrade{component, current, next(current), node})
		}
	}
	for _, component := range []string{kubeinit.APIServer, kubeinit.ControllerManager, kubeinit.Scheduler} {
		onNodes(component, func(string) string { return target })
	}
	for _, addon := range []struct{ name, title, next string }{{addons.KubeProxy, addons.KubeProxy, target}, {addons.CoreDNS, "CoreDNS", release.TagOf(r.cfg.CoreDNSImage())}} {
		image, err := addons.Image(ctx, r.admin, addon.name)
		if err != nil {
			return nil, err
		}
		current := release.TagOf(image)
		if addon.name == addons.KubeProxy {
			current = strings.TrimPrefix(current, "v") // As scripts know it from kubeadm.
		}
		if image != "" {
			rows = append(rows, componentUpgrade{Name: addon.title, CurrentVersion: current, NewVersion: addon.next})
		}
	}
	onNodes(kubeinit.Etcd, func(current string) string {
		if !r.upgradesEtcd() || upgrade.KeepsEtcd(r.cfg, current) {
			return current
		}
		return r.cfg.EtcdTag()
	})
	return rows, nil
}

func (o *upgradePlanOutput) text(program string, stored release.Kubernetes) string {
	var text strings.Builder
	fmt.Fprintf(&text, "The cluster is at %s.\n", stored)
	if len(o.AvailableUpgrades) == 0 {
		text.WriteString("No later release is on offer.\n")
	}
	for _, offer := range o.AvailableUpgrades {
		fmt.Fprintf(&text, "\nUpgrade to %s:\n\n", offer.Description)
		table := tabwriter.NewWriter(&text, 10, 4, 3, ' ', 0)
		fmt.Fprintln(table, "COMPONENT\tNODE\tCURRENT\tTARGET")
		for _, row := range offer.Components {
			fmt.Fprintf(table, "%s\t%s\t%s\t%s\n", row.Name, row.NodeName, row.CurrentVersion, row.NewVersion)
		}
		_ = table.Flush() // A strings.Builder takes everything.
		fmt.Fprintf(&text, "\nThe kubelets are yours to upgrade, afterwards. Begin with:\n\n\t%s upgrade apply %s\n", program, offer.target)
	}
	return text.String()
}
