package reconfigure

import (
	"context"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/cis"
	"github.com/kubeinit/kubeinit/app/internal/configfile"
	"github.com/kubeinit/kubeinit/app/internal/encryption"
	"github.com/kubeinit/kubeinit/app/internal/flagfiles"
	"github.com/kubeinit/kubeinit/app/internal/node"
	addonops "github.com/kubeinit/kubeinit/app/internal/ops/addon"
	"github.com/kubeinit/kubeinit/app/phases/marknode"
	"github.com/kubeinit/kubeinit/app/phases/uploadconfig"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// adoptSettings sets the desired Settings: the file's, or else the stored ones overridden by any flags.
func (r *applyRun) adoptSettings(ctx context.Context, file *config.File) (err error) {
	if r.IsControlPlane() {
		if r.keys, err = encryption.Load(ctx, r.Admin, r.Stored); err != nil {
			return err
		}
	}
	r.storesSettings = file.Has(configv1.KindSettings) && r.IsControlPlane()
	if err := r.completeSettings(ctx, file); err != nil {
		return err
	}
	if dropped := droppedSettings(r.Stored.CurrentSettings(), file.Settings); len(dropped) > 0 && r.IsControlPlane() {
		event.Warn(ctx, "this turns off these Settings, which the file lacks: %s", strings.Join(dropped, ", "))
	}
	r.Config.SetSettings(file.Settings, r.Stored.Rollout)
	if r.adoptProfile(file); !file.Has(v1beta4.KindCluster) {
		r.dropAddedNames()
	}
	if err := r.beginRollout(ctx, file.Has(v1beta4.KindCluster)); err != nil {
		return err
	}
	if err := r.adoptFiles(ctx, file); err != nil {
		return err
	}
	if r.storesSettings {
		bundle, err := addonops.ReadBundle(r.Kubeconfig(node.Access{Path: r.KubeconfigPath}), addonops.SettingsPaths(file))
		if err != nil {
			return addonops.InvalidSettings(err)
		}
		r.bundle, r.Config.Rollout.AddonObjects = &bundle, bundle.Names()
	}
	if err := r.adoptEncryption(ctx); err != nil {
		return err
	}
	return r.derive(ctx)
}

// adoptProfile removes the profile's defaults from the stored documents that the file does not replace, and adds them again if the profile is on.
func (r *applyRun) adoptProfile(file *config.File) {
	if !file.Has(v1beta4.KindCluster) {
		cis.LiftFromCluster(r.Config)
	}
	if !file.Has(v1beta4.KindKubelet) {
		cis.LiftFromKubelet(r.Config)
	}
	if cis.IsOn(r.Config) {
		cis.Lay(r.Config)
	}
}

// forgetProfile clears the record of the profile's defaults once the profile is off.
// It runs after the documents are stored, so that an interrupted run still knows what to remove from them.
func (r *applyRun) forgetProfile(ctx context.Context) error {
	if cis.IsOn(r.Config) || len(r.Config.Rollout.ProfileDefaults) == 0 {
		return nil
	}
	// The plan's run shares Config with the real one.
	r.Config = new(*r.Config)
	r.Config.Rollout.ProfileDefaults = nil
	return r.Revision.StoreSettings(ctx, r.Admin, r.Config)
}

// droppedSettings names what a change turns off. Encryption has a warning of its own.
func droppedSettings(was, is configv1.Settings) (dropped []string) {
	for field, off := range map[string]bool{
		"profile":             was.Profile != "" && is.Profile == "",
		"localLoadBalancer":   was.LocalLoadBalancer && !is.LocalLoadBalancer,
		"kubeletServingCerts": was.KubeletServingCerts && !is.KubeletServingCerts,
		"virtualIP":           was.VirtualIP != "" && is.VirtualIP == "",
		"addons":              len(was.Addons) > 0 && len(is.Addons) == 0,
		"certificateRenewal":  was.CertificateRenewal != nil && is.CertificateRenewal == nil,
		"backup":              was.Backup != nil && is.Backup == nil,
	} {
		if off {
			dropped = append(dropped, field)
		}
	}
	slices.Sort(dropped)
	for _, file := range was.Files {
		if !slices.ContainsFunc(is.Files, func(kept configv1.File) bool { return kept.Component == file.Component && kept.Name == file.Name }) {
			dropped = append(dropped, "the file "+file.Name)
		}
	}
	return dropped
}

// completeSettings gives the stored Settings to a file that has none, except for the fields that flags have set.
func (r *applyRun) completeSettings(ctx context.Context, file *config.File) error {
	if file.Has(configv1.KindSettings) {
		return nil
	}
	settings := r.Stored.CurrentSettings()
	if r.IsControlPlane() {
		// The keys' state is stored before the Settings are.
		settings.EncryptSecrets = r.keys.On()
	}
	for field, value := range map[string][2]*bool{
		"localLoadBalancer":   {&settings.LocalLoadBalancer, &file.Settings.LocalLoadBalancer},
		"kubeletServingCerts": {&settings.KubeletServingCerts, &file.Settings.KubeletServingCerts},
		"encryptSecrets":      {&settings.EncryptSecrets, &file.Settings.EncryptSecrets},
	} {
		if file.HasFlag(configv1.KindSettings, field) {
			*value[0] = *value[1]
		} else if cis.IsOn(r.Stored) {
			// Giving the profile again must not turn on what the cluster has chosen to leave off.
			file.SetByFlag(configv1.KindSettings, field, "the stored Settings")
		}
	}
	newProfile := file.HasFlag(configv1.KindSettings, "profile")
	if newProfile {
		settings.Profile = file.Settings.Profile
	}
	file.Settings = settings
	// The Settings must still be valid for the ClusterConfiguration. Stored files have no content to check.
	known, _ := file.Check(false)
	warnings, err := file.Check(false, configv1.KindSettings)
	for _, warning := range warnings {
		// Warn of a value that overrides the profile only when the profile or the configuration changes.
		if !slices.Contains(known, warning) && (newProfile || r.storesCluster || r.storesKubelet) {
			event.Warn(ctx, "%s", warning)
		}
	}
	return configfile.KeepErrors(err, func(f config.Fault) bool { return !strings.HasSuffix(f.Field, "]") })
}

func (r *applyRun) adoptFiles(ctx context.Context, file *config.File) (err error) {
	var stored flagfiles.Content
	if r.IsControlPlane() && len(r.Stored.Settings.Files) > 0 {
		if stored, err = flagfiles.Fetch(ctx, r.Admin); err != nil {
			return err
		}
	}
	if r.files = stored; r.storesSettings {
		if r.files, err = flagfiles.Read(r.Host, file); err != nil {
			return err
		}
	}
	// Where the stored Settings have been lost, the flags of their files stay.
	if !file.Has(configv1.KindSettings) && len(r.Config.Settings.Files) == 0 {
		return nil
	}
	flagfiles.Mount(r.Config, func(component string) int {
		revision := flagfiles.Revision(&r.Stored.Cluster, component)
		if revision == 0 || r.files.Differs(stored, component) {
			revision++
		}
		return revision
	})
	return nil
}

func (r *applyRun) adoptEncryption(ctx context.Context) (err error) {
	switch wanted := r.Config.Settings.EncryptSecrets; {
	case !r.IsControlPlane() || wanted == r.keys.On():
	case wanted:
		r.keys, err = r.keys.Begin(r.Host, r.Config, encryption.Encrypting)
	default:
		event.Warn(ctx, "encryptSecrets is turned off, so etcd will hold every Secret in plain text")
		r.keys, err = r.keys.Begin(r.Host, r.Config, encryption.Decrypting)
	}
	return err
}

// derive adds to the ClusterConfiguration and the KubeletConfiguration what the Settings need at this stage, and removes what they no longer do.
func (r *applyRun) derive(ctx context.Context) error {
	cfg := r.Config
	cfg.AddSettingsNames()
	if cfg.UseAgent(cfg.Agent); cfg.Rollout.Former.KubeletServingCerts {
		cfg.Kubelet = cfg.Kubelet.Clone()
		cfg.Kubelet["serverTLSBootstrap"] = true
		r.dropAPIServerArg(kubeinit.KubeletCAFlag, cfg.CertPath("ca.crt"))
	}
	if r.keys.NeedsFile() || !r.IsControlPlane() && r.Stored.EncryptsSecrets() {
		cfg.EncryptSecrets()
	} else if r.keys.Goal != "" {
		r.dropAPIServerArg(kubeinit.EncryptionFlag, cfg.EncryptionKeyPath())
	}
	if err := r.stageAgent(ctx); err != nil {
		return err
	}
	// A difference in AddedNames alone is no reason to store the Settings.
	compared := *cfg
	compared.Rollout.AddedNames = r.Stored.Rollout.AddedNames
	r.storesSettings = r.storesSettings || !uploadconfig.SameSettings(r.Stored, &compared)
	r.storesCluster = r.storesCluster || !uploadconfig.SameCluster(r.Stored.Cluster, cfg.Cluster)
	r.storesKubelet = r.storesKubelet || !uploadconfig.SameKubelet(r.Stored.Kubelet, cfg.Kubelet)
	return nil
}

// stageAgent turns the agent's options on in two stages.
// Settings that would cut off a node without the agent, or without its kubelet's certificate, wait until every other node has applied the first stage.
func (r *applyRun) stageAgent(ctx context.Context) error {
	if r.Config.Agent.Any() && r.IsControlPlane() {
		nodes, err := r.Nodes(ctx)
		if err != nil {
			return err
		}
		turnsOn := r.Config.Agent.Or(r.Stored.Agent) != r.Stored.Agent
		r.agentEverywhere = !slices.ContainsFunc(nodes, func(node corev1.Node) bool {
			return node.Name != r.Config.Node.Name && (turnsOn || slices.Contains(marknode.Pending(&node), marknode.PendingAgent))
		})
	}
	if _, verifying := kubeinit.ArgValue(r.Stored.Cluster.APIServer.ExtraArgs, kubeinit.KubeletCAFlag); r.Config.Agent.KubeletServingCerts && (verifying || r.agentEverywhere) {
		r.Config.VerifyKubelets()
	}
	return nil
}

func (r *applyRun) dropAPIServerArg(name, value string) {
	args := &r.Config.Cluster.APIServer.ExtraArgs
	*args = slices.DeleteFunc(slices.Clone(*args), func(arg v1beta4.Arg) bool { return arg == v1beta4.Arg{Name: name, Value: value} })
}

func (r *applyRun) dropAddedNames() {
	names := &r.Config.Cluster.APIServer.CertSANs
	*names = slices.DeleteFunc(slices.Clone(*names), func(name string) bool { return slices.Contains(r.Stored.Rollout.AddedNames, name) })
}
