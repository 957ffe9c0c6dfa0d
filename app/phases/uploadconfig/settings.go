package uploadconfig

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	bootstrapapi "k8s.io/cluster-bootstrap/token/api"
	"sigs.k8s.io/yaml"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	"github.com/kubeinit/kubeinit/app/phases/internal/rbac"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

const settingsVersion = 1

// storedSettings is format 1 of the value in settingsConfig.
type storedSettings struct {
	Version  int               `json:"version"`
	Settings configv1.Settings `json:"settings"`
	Rollout  kubeinit.Rollout  `json:"rollout,omitzero"`
}

// settingsConfig is open to every bootstrap token: one that is bound to a node has no other group.
func settingsConfig() stored {
	return stored{"kubeinit-settings", "settings", "kubeinit:settings", [2]string{bootstrapapi.BootstrapDefaultGroup, rbac.NodesGroup}}
}

func settingsOf(cfg *kubeinit.ClusterRuntimeConfig) storedSettings {
	return storedSettings{settingsVersion, cfg.CurrentSettings(), cfg.Rollout}
}

// settingsMeaning leaves out what is off or empty. It also leaves out the addons' paths, which differ between
// a workstation and a node for the same file. The Rollout lists their objects.
func settingsMeaning(text string) string {
	var parsed storedSettings
	if err := yaml.Unmarshal([]byte(text), &parsed); err != nil || text == "" {
		return text
	}
	if len(parsed.Settings.Addons) > 0 {
		parsed.Settings.Addons = []string{"(your manifests)"}
	}
	data, _ := yaml.Marshal(parsed)
	return strings.Replace(string(data), "rollout: {}\n", "", 1)
}

// SameSettings reports whether two configurations have the same Settings and Rollout.
func SameSettings(a, b *kubeinit.ClusterRuntimeConfig) bool {
	return same(settingsOf(a), settingsOf(b), settingsMeaning)
}

func hasSettings(cfg *kubeinit.ClusterRuntimeConfig) bool {
	return !SameSettings(cfg, &kubeinit.ClusterRuntimeConfig{})
}

// settingsInto fills in cfg's Settings. Set cfg's Cluster first: without stored Settings, only that shows whether the cluster encrypts Secrets.
func (r *Revision) settingsInto(cfg *kubeinit.ClusterRuntimeConfig) error {
	text := r.texts[settingsConfig()]
	parsed := storedSettings{}
	switch err := yaml.Unmarshal([]byte(text), &parsed); {
	case text == "":
		options, err := parseAgent(r.texts[agentConfig()])
		if err != nil {
			return err
		}
		parsed.Settings = configv1.Settings{
			LocalLoadBalancer: options.LocalLoadBalancer, KubeletServingCerts: options.KubeletServingCerts, EncryptSecrets: cfg.EncryptsSecrets(),
		}
	case parsed.Version > settingsVersion:
		return fmt.Errorf("a later release wrote ConfigMap kube-system/%s; use a newer kubeinit", settingsConfig().name)
	case err != nil || parsed.Version != settingsVersion:
		return settingsConfig().unusable(text, errors.New("it holds no Settings of a known version"))
	}
	parsed.Settings.SetDefaults()
	cfg.SetSettings(parsed.Settings, parsed.Rollout)
	return nil
}

// StoreSettings stores the Settings and their Rollout, unless that would replace another's change. A cluster
// that has no setting on is left with no object for them.
func (r *Revision) StoreSettings(ctx context.Context, cluster *kube.Cluster, cfg *kubeinit.ClusterRuntimeConfig) error {
	if hasSettings(cfg) {
		if err := r.store(ctx, cluster, settingsConfig(), settingsOf(cfg), settingsMeaning); err != nil {
			return err
		}
	}
	// Delete the agent's old options first, or they would take effect again.
	if err := r.delete(ctx, cluster, agentConfig(), agentDiscovery()...); err != nil || hasSettings(cfg) {
		return err
	}
	return r.delete(ctx, cluster, settingsConfig())
}

// agentDiscovery is what let bound tokens read agentConfig.
func agentDiscovery() []kube.Object {
	return rbac.AllowGet("kubeinit:agent-discovery", "configmaps", kube.System(kubeinit.AgentConfigMap))
}

func (r *Revision) delete(ctx context.Context, cluster *kube.Cluster, s stored, more ...kube.Object) error {
	if r.texts[s] == "" {
		return nil
	}
	for _, object := range slices.Concat(more, s.access(), []kube.Object{&corev1.ConfigMap{ObjectMeta: kube.System(s.name)}}) {
		if _, err := cluster.Delete(ctx, object); err != nil {
			return err
		}
	}
	r.texts[s] = ""
	return nil
}

// storeChangedSettings stores nothing for a configuration that has no Settings, or the ones that the cluster has, whatever their Rollout.
func (r *Revision) storeChangedSettings(ctx context.Context, cluster *kube.Cluster, cfg *kubeinit.ClusterRuntimeConfig) error {
	if !hasSettings(cfg) {
		return nil
	}
	present := new(*cfg)
	if r.settingsInto(present) != nil || !same(present.CurrentSettings(), cfg.CurrentSettings(), strings.Clone) {
		return r.StoreSettings(ctx, cluster, cfg)
	}
	if r.texts[settingsConfig()] == "" {
		return nil
	}
	// A run may have ended between the ConfigMap and its Role.
	return cluster.Ensure(ctx, settingsConfig().access()...)
}
