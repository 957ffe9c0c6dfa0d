package upgrade

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/phases/addons"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/phases/upgrade"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/release"
)

// PlanResult adds to the listing the versions that it is about.
type PlanResult struct {
	output.UpgradePlan
	// Stored is the cluster's version, and Targets holds that of each available upgrade.
	Stored  release.Kubernetes
	Targets []release.Kubernetes
}

type offer struct {
	description string
	target      release.Kubernetes
}

// Plan lists the available upgrades, and checks that the cluster is fit for them.
func Plan(ctx context.Context, sys *node.System, options Options) (*PlanResult, error) {
	base, err := openToRead(ctx, sys, options)
	if err != nil {
		return nil, err
	}
	settings, result := options.File.Upgrade.Plan, &PlanResult{Stored: base.Stored.Release()}
	result.TypeMeta, result.AvailableUpgrades = metav1.TypeMeta{APIVersion: output.KubeadmAPIVersion, Kind: "UpgradePlan"}, []output.AvailableUpgrade{}
	for _, apiVersion := range []string{kubeinit.KubeProxyAPIVersion, kubeinit.KubeletAPIVersion} {
		group, version, _ := strings.Cut(apiVersion, "/")
		result.ConfigVersions = append(result.ConfigVersions, output.ConfigVersion{Group: group, CurrentVersion: version, PreferredVersion: version})
	}
	given, err := targetVersion(ctx, options.Version, settings.KubernetesVersion)
	if err != nil {
		return nil, err
	}
	offers := []offer{{description: "the given version", target: given}}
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
		components, err := r.components(ctx)
		if err != nil {
			return nil, err
		}
		result.AvailableUpgrades = append(result.AvailableUpgrades, output.AvailableUpgrade{Description: offer.description, Components: components})
		result.Targets = append(result.Targets, offer.target)
	}
	return result, options.printConfig(base.Stored, settings.PrintConfig)
}

func findUpgrades(ctx context.Context, base *node.Node, policy upgrade.Policy) (offers []offer) {
	newest := base.Stored.Release()
	consider := func(description string, target release.Kubernetes) {
		if target.Compare(newest) > 0 && policy.Check(target) == nil {
			offers, newest = append(offers, offer{description: description, target: target}), target
		}
	}
	minor := newest.Minor()
	patch, err := release.ResolveLabel(ctx, release.LabelServer, fmt.Sprintf("stable-1.%d", minor))
	if err != nil {
		event.Warn(ctx, "the releases cannot be looked up, so name one: %v", err)
		if installed, err := release.Parse(config.InstalledVersion(ctx, base.Host)); err == nil {
			consider("the installed kubelet's version", installed)
		}
		return offers
	}
	consider(fmt.Sprintf("the newest of 1.%d", minor), patch)
	// The next minor may have no release yet.
	for _, label := range []string{"stable", "latest"} {
		if next, err := release.ResolveLabel(ctx, release.LabelServer, fmt.Sprintf("%s-1.%d", label, minor+1)); err == nil {
			consider(fmt.Sprintf("the %s 1.%d", label, minor+1), next)
		}
	}
	return offers
}

func (r *upgradeRun) components(ctx context.Context) (rows []output.ComponentUpgrade, err error) {
	running, err := upgrade.Survey(ctx, r.Admin)
	if err != nil {
		return nil, err
	}
	target := r.Config.Release().String()
	for _, node := range running.Nodes {
		rows = append(rows, output.ComponentUpgrade{Name: kubelet.Unit, CurrentVersion: node.Status.NodeInfo.KubeletVersion, NewVersion: target, NodeName: node.Name})
	}
	onNodes := func(component string, next func(current string) string) {
		for _, node := range slices.Sorted(maps.Keys(running.Tags[component])) {
			current := running.Tags[component][node]
			rows = append(rows, output.ComponentUpgrade{Name: component, CurrentVersion: current, NewVersion: next(current), NodeName: node})
		}
	}
	for _, component := range []string{kubeinit.APIServer, kubeinit.ControllerManager, kubeinit.Scheduler} {
		onNodes(component, func(string) string { return target })
	}
	for _, addon := range []struct{ name, title, next string }{{addons.KubeProxy, addons.KubeProxy, target}, {addons.CoreDNS, "CoreDNS", release.TagOf(r.Config.CoreDNSImage())}} {
		image, err := addons.Image(ctx, r.Admin, addon.name)
		if err != nil {
			return nil, err
		}
		current := release.TagOf(image)
		if addon.name == addons.KubeProxy {
			current = strings.TrimPrefix(current, "v") // As scripts know it from kubeadm.
		}
		if image != "" {
			rows = append(rows, output.ComponentUpgrade{Name: addon.title, CurrentVersion: current, NewVersion: addon.next})
		}
	}
	onNodes(kubeinit.Etcd, func(current string) string {
		if !r.upgradesEtcd() || upgrade.KeepsEtcd(r.Config, current) {
			return current
		}
		return r.Config.EtcdTag()
	})
	return rows, nil
}
