package cmd

import (
	"context"
	"strings"

	"github.com/spf13/cobra"
	"k8s.io/utils/ptr"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/node"
	upgradeops "github.com/kubeinit/kubeinit/app/internal/ops/upgrade"
	"github.com/kubeinit/kubeinit/app/util/event"
)

func (p *program) upgradeCommand() *cobra.Command {
	return group(&cobra.Command{
		Use:   "upgrade",
		Short: "Upgrade the cluster to another Kubernetes release",
		Long: p.help(`
			Run "upgrade apply VERSION" on one control plane, "upgrade node" on each other control plane
			and then on each worker. After that, upgrade each node's kubelet: with
			"kubeinit node prepare", or with its package manager.`),
	}, p.upgradePlanCommand(), p.upgradeDiffCommand(), p.upgradeApplyCommand(), p.upgradeNodeCommand())
}

func newUpgradeFlags() *configFlags {
	f := newConfigFlags()
	f.Lookup("config").Usage = "A file with an UpgradeConfiguration, or - for stdin; flags win over it"
	f.String("kubeconfig", "", ownKubeconfigUsage)
	return f
}

// addSwitch adds a boolean flag for an optional field of the UpgradeConfiguration.
func (f *configFlags) addSwitch(flag string, fallback bool, field, usage string, of func(*config.File) **bool) {
	bind(f, flag, f.Bool(flag, fallback, usage), v1beta4.KindUpgrade, field, func(c *config.File, v bool) { *of(c) = &v })
}

func (f *configFlags) addTargetFlags(section string, of func(*config.File) *v1beta4.UpgradeTarget) {
	f.addSwitch("allow-experimental-upgrades", false, section+".allowExperimentalUpgrades", "Allow alpha, beta and release candidate versions",
		func(c *config.File) **bool { return &of(c).AllowExperimentalUpgrades })
	f.addSwitch("allow-release-candidate-upgrades", false, section+".allowRCUpgrades", "Allow release candidates",
		func(c *config.File) **bool { return &of(c).AllowRCUpgrades })
	f.addSwitch("print-config", false, section+".printConfig", "Print the ClusterConfiguration first",
		func(c *config.File) **bool { return &of(c).PrintConfig })
}

func (f *configFlags) addUpgradeNodeFlags(section string, of func(*config.File) *v1beta4.UpgradeNode) {
	const kind = v1beta4.KindUpgrade
	f.addSwitch("certificate-renewal", true, section+".certificateRenewal", "Renew this control plane's certificates",
		func(c *config.File) **bool { return &of(c).CertificateRenewal })
	f.addSwitch("etcd-upgrade", true, section+".etcdUpgrade", "Upgrade this node's etcd too", func(c *config.File) **bool { return &of(c).EtcdUpgrade })
	f.addSwitch("dry-run", false, section+".dryRun", changeNothingUsage, func(c *config.File) **bool { return &of(c).DryRun })
	f.addIgnoreFlag(kind, section+".ignorePreflightErrors", anyCheckUsage, func(c *config.File) *[]string { return &of(c).IgnorePreflightErrors })
	f.addSkipFlag(kind, section+".skipPhases", skipUsage, func(c *config.File) *[]string { return &of(c).SkipPhases })
	f.text("patches", "", kind, section+".patches", "A directory of patches (default: the one that this node was last given)",
		func(c *config.File, v string) { of(c).Patches = &v1beta4.Patches{Directory: v} })
}

func (p *program) upgradeOptions(ctx context.Context, f *configFlags, args []string) (options upgradeops.Options, err error) {
	options.Version = append(args, "")[0]
	options.Kubeconfig, _ = f.GetString("kubeconfig")
	options.PrintConfig = func(text string) error {
		if p.results.structured {
			event.Warn(ctx, "--print-config has no effect with -o")
			return nil
		}
		return p.printf("%s\n", text)
	}
	options.File, err = p.load(f)
	return options, err
}

func (p *program) upgradeApplyCommand() *cobra.Command {
	f := newUpgradeFlags()
	f.addTargetFlags("apply", func(c *config.File) *v1beta4.UpgradeTarget { return &c.Upgrade.Apply.UpgradeTarget })
	f.addUpgradeNodeFlags("apply", func(c *config.File) *v1beta4.UpgradeNode { return &c.Upgrade.Apply.UpgradeNode })
	bind(f, "force", f.BoolP("force", "f", false, "Continue despite the skew rules that can be broken, and do not ask"), v1beta4.KindUpgrade, "apply.forceUpgrade",
		func(c *config.File, v bool) { c.Upgrade.Apply.ForceUpgrade = &v })
	f.BoolP("yes", "y", false, "Do not ask first")
	command := &cobra.Command{
		Use:   "apply [version]",
		Short: "Upgrade the first control plane, and the stored configuration",
		Long: p.help(`
			Upgrade this control plane, and store the new version for the other nodes to follow. The
			images are pulled and etcd is saved first. A component that does not come up gets its old
			manifest back. After an interruption, the same command finishes the job.`),
		Example: p.example(`kubeinit upgrade apply v1.34.3`),
	}
	f.offer(command.Flags(), f.names()...)
	return phaseTree{
		phases: upgradeops.ApplyPhases(), flags: f, common: names{"config", "dry-run", "kubeconfig"}, args: cobra.MaximumNArgs(1),
		run: p.upgradeRunner(f, upgradeops.Apply, func(c *config.File) *bool { return c.Upgrade.Apply.DryRun }),
	}.attach(command)
}

func (p *program) upgradeNodeCommand() *cobra.Command {
	f := newUpgradeFlags()
	f.addUpgradeNodeFlags("node", func(c *config.File) *v1beta4.UpgradeNode { return &c.Upgrade.Node })
	command := &cobra.Command{
		Use:   "node",
		Short: "Upgrade an additional control plane or a worker",
		Long: p.help(`
			Bring this node to the version that "upgrade apply" has stored. The last control plane
			upgrades the addons too. The kubelet's files are written, and it is not restarted.`),
		Example: p.example(`kubeinit upgrade node`),
	}
	f.offer(command.Flags(), f.names()...)
	return phaseTree{
		phases: upgradeops.NodePhases(), flags: f, common: names{"config", "dry-run", "kubeconfig"}, args: cobra.NoArgs,
		run: p.upgradeRunner(f, upgradeops.Node, func(c *config.File) *bool { return c.Upgrade.Node.DryRun }),
	}.attach(command)
}

type upgradeFunc func(context.Context, *node.System, upgradeops.Options) (*output.UpgradeResult, error)

func (p *program) upgradeRunner(f *configFlags, upgrade upgradeFunc, dryRun func(*config.File) *bool) func(*cobra.Command, []string, string) error {
	return func(command *cobra.Command, args []string, only string) error {
		options, err := p.upgradeOptions(command.Context(), f, args)
		if err != nil {
			return err
		}
		yes, _ := f.GetBool("yes")
		options.Only, options.Reviewer = only, &reviewer{program: p, agreed: yes, flag: "--yes"}
		p.showAsDryRun(ptr.Deref(dryRun(options.File), false))
		result, err := upgrade(command.Context(), p.sys, options)
		if err != nil {
			return err
		}
		var text string
		if only == "" {
			text = "\nThis node is upgraded to " + result.ToVersion + ". Once every control plane is, drain this node and upgrade its kubelet:\nrun `" + p.name + " node prepare`, " +
				"or upgrade the kubelet's package and restart it.\n"
		}
		if only == "" && len(result.PendingControlPlanes) > 0 {
			text += "These control planes still need `" + p.name + " upgrade node`: " + strings.Join(result.PendingControlPlanes, ", ") + "\n"
		}
		return p.print(result, unlessDryRun(result.Operation, text))
	}
}
