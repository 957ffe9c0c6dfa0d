package cmd

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/yaml"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/upgrade"
	"github.com/kubeinit/kubeinit/app/phases/workflow"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/release"
)

func (p *program) upgradeCommand() *cobra.Command {
	return group(&cobra.Command{
		Use:   "upgrade",
		Short: "Upgrade the cluster to another Kubernetes release",
		Long: p.help(`
			Run "upgrade apply VERSION" on one control plane, "upgrade node" on each other control plane
			and then on each worker. After that, upgrade each node's kubelet package and restart it.`),
	}, p.upgradePlanCommand(), p.upgradeDiffCommand(), p.upgradeApplyCommand(), p.upgradeNodeCommand())
}

// upgradeOptions are the flags of the upgrade commands that stand for no field of the configuration.
type upgradeOptions struct {
	kubeconfig string
	yes        bool
}

func newUpgradeFlags(options *upgradeOptions) *configFlags {
	f := newConfigFlags()
	f.Lookup("config").Usage = "A file with an UpgradeConfiguration, or - for stdin; flags win over it"
	f.StringVar(&options.kubeconfig, "kubeconfig", "", ownKubeconfigUsage)
	return f
}

// addSwitch adds a flag for a field that may be absent.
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
	f.addSwitch("dry-run", false, section+".dryRun", "Show what would change, and change nothing", func(c *config.File) **bool { return &of(c).DryRun })
	f.list("ignore-preflight-errors", kind, section+".ignorePreflightErrors", "Checks whose errors become warnings, or all",
		func(c *config.File, v []string) {
			of(c).IgnorePreflightErrors = append(of(c).IgnorePreflightErrors, v...)
		})
	f.list("skip-phases", kind, section+".skipPhases", skipUsage, func(c *config.File, v []string) {
		if len(v) > 0 {
			of(c).SkipPhases = v
		}
	})
	f.text("patches", "", kind, section+".patches", "A folder of patches (default: the one that this node was last given)",
		func(c *config.File, v string) { of(c).Patches = &v1beta4.Patches{Directory: v} })
}

func (p *program) upgradeApplyCommand() *cobra.Command {
	options := &upgradeOptions{}
	f := newUpgradeFlags(options)
	f.addTargetFlags("apply", func(c *config.File) *v1beta4.UpgradeTarget { return &c.Upgrade.Apply.UpgradeTarget })
	f.addUpgradeNodeFlags("apply", func(c *config.File) *v1beta4.UpgradeNode { return &c.Upgrade.Apply.UpgradeNode })
	bind(f, "force", f.BoolP("force", "f", false, "Go on despite the skew rules that can be broken, and do not ask"), v1beta4.KindUpgrade, "apply.forceUpgrade",
		func(c *config.File, v bool) { c.Upgrade.Apply.ForceUpgrade = &v })
	f.BoolVarP(&options.yes, "yes", "y", false, "Do not ask first")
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
	return phaseTree[*upgradeRun]{
		phases: upgradePhases(true), flags: f, common: names{"config", "dry-run", "kubeconfig"}, args: cobra.MaximumNArgs(1),
		run: func(command *cobra.Command, args []string, only string) error {
			return p.runUpgrade(command, f, &upgradeRun{first: true, upgradeOptions: *options}, args, only)
		},
	}.attach(command)
}

func (p *program) upgradeNodeCommand() *cobra.Command {
	options := &upgradeOptions{}
	f := newUpgradeFlags(options)
	f.addUpgradeNodeFlags("node", func(c *config.File) *v1beta4.UpgradeNode { return &c.Upgrade.Node })
	command := &cobra.Command{
		Use:   "node",
		Short: "Upgrade a further control plane or a worker",
		Long: p.help(`
			Bring this node to the version that "upgrade apply" has stored. The last control plane
			upgrades the addons too. The kubelet's files are written, and it is not restarted.`),
		Example: p.example(`kubeinit upgrade node`),
	}
	f.offer(command.Flags(), f.names()...)
	return phaseTree[*upgradeRun]{
		phases: upgradePhases(false), flags: f, common: names{"config", "dry-run", "kubeconfig"}, args: cobra.NoArgs,
		run: func(command *cobra.Command, _ []string, only string) error {
			return p.runUpgrade(command, f, &upgradeRun{upgradeOptions: *options}, nil, only)
		},
	}.attach(command)
}

func (p *program) loadUpgrade(ctx context.Context, flags *configFlags) (*config.File, error) {
	file, err := p.load(flags)
	if err != nil {
		return nil, err
	}
	for _, kind := range file.Documents() {
		if kind != v1beta4.KindUpgrade {
			event.Warn(ctx, "the file's %s is not used: an upgrade keeps the stored configuration, which `kubeinit apply` changes", kind)
		}
	}
	return file, check(ctx, file, v1beta4.KindUpgrade)
}

// targetVersion reads the argument, or else the file's version. It returns the zero value for neither.
func targetVersion(ctx context.Context, args []string, inFile string) (release.Kubernetes, error) {
	text := strings.TrimPrefix(append(args, inFile)[0], "release/")
	switch {
	case text == "":
		return release.Kubernetes{}, nil
	case release.IsLabel(text):
		return release.ResolveLabel(ctx, release.LabelServer, text)
	}
	return release.Parse(text)
}

func policyOf(target v1beta4.UpgradeTarget) upgrade.Policy {
	return upgrade.Policy{Experimental: ptr.Deref(target.AllowExperimentalUpgrades, false), ReleaseCandidates: ptr.Deref(target.AllowRCUpgrades, false)}
}

func (p *program) runUpgrade(command *cobra.Command, flags *configFlags, r *upgradeRun, args []string, only string) error {
	ctx := command.Context()
	file, err := p.loadUpgrade(ctx, flags)
	if err != nil {
		return err
	}
	var target release.Kubernetes
	if r.settings.UpgradeNode = file.Upgrade.Node; r.first {
		r.settings = file.Upgrade.Apply
		if target, err = targetVersion(ctx, args, r.settings.KubernetesVersion); err != nil {
			return err
		}
		if target.Minor() == 0 && only == "" {
			return errors.New("name the version to upgrade to; `kubeinit upgrade plan` lists those there are")
		}
	}
	if r.selection = (workflow.Selection{Only: only, Serial: true}); only == "" {
		r.selection.Skip = r.settings.SkipPhases
	}
	phases, dryRun := upgradePhases(r.first), ptr.Deref(r.settings.DryRun, false)
	if err := workflow.Check(phases, r.selection); err != nil {
		return err
	}
	unlock, err := p.lockUnless(dryRun, command)
	if err != nil {
		return err
	}
	defer unlock()
	base, err := p.openNode(ctx, r.upgradeOptions.kubeconfig, file.Upgrade.Timeouts, dryRun)
	if err != nil {
		return err
	}
	if r.first && !base.isControlPlane() {
		return fmt.Errorf("%w; on a worker, run `kubeinit upgrade node`", errNoControlPlane)
	}
	if err := r.aim(ctx, base, target); err != nil {
		return err
	}
	if err := p.printStoredConfig(r.stored, r.settings.PrintConfig); err != nil {
		return err
	}
	if r.selection.Includes("preflight") {
		if err := p.reviewUpgrade(ctx, r, dryRun); err != nil {
			return err
		}
	}
	if dryRun {
		r.changeRun = *r.in(p.world(true, 0))
	}
	_, err = runWorkflow(ctx, p, phases, r, r.selection)
	if ctx.Err() == nil {
		// This attempt is over either way, so the next makes its own backup.
		err = errors.Join(err, nodestate.SetUpgradeBackup(ctx, r.host, ""))
	}
	if err != nil {
		return resumable(err)
	}
	switch {
	case dryRun:
		return p.printf(dryRunDone)
	case only != "":
		return nil
	}
	text := fmt.Sprintf("\nThis node is upgraded to %s. Now upgrade its kubelet package, and restart the kubelet.\n", r.cfg.Release())
	if len(r.others) > 0 {
		text += "These control planes still need `" + p.name + " upgrade node`: " + strings.Join(r.others, ", ") + "\n"
	}
	return p.printf("%s", text)
}

// reviewUpgrade refuses what cannot work, shows what would be lost, and asks. It changes nothing.
func (p *program) reviewUpgrade(ctx context.Context, r *upgradeRun, dryRun bool) error {
	if err := r.check(ctx); err != nil {
		return err
	}
	planned := *r
	planned.changeRun = *r.in(p.planWorld(false))
	plan, err := planOf(ctx, r.cfg.Node.Name, planned.writeFiles)
	if err != nil {
		return err
	}
	lost, err := p.lostEdits(ctx, &r.changeRun, plan)
	if err == nil {
		err = p.printPlan(p.ErrOut, changePlan{LostEdits: lost})
	}
	if err != nil || !r.first || r.yes || r.forced() || dryRun {
		return err
	}
	_, _ = fmt.Fprintf(p.ErrOut, "This upgrades the cluster from %s to %s, beginning with %s.\n", r.stored.Release(), r.cfg.Release(), r.cfg.Node.Name)
	if err := p.confirm("--yes"); err != nil {
		return err
	}
	return r.checkRevision(ctx)
}

func (p *program) printStoredConfig(stored *kubeinit.ClusterRuntimeConfig, asked *bool) error {
	if !ptr.Deref(asked, false) {
		return nil
	}
	data, err := yaml.Marshal(stored.Cluster)
	if err != nil {
		return err
	}
	return p.printf("%s\n", event.RedactYAML(string(data)))
}
