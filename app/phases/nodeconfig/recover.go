package nodeconfig

import (
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/uploadconfig"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/patches"
	"github.com/kubeinit/kubeinit/app/util/token/clusterinfo"
)

// Recover returns the cluster's configuration, without KubeProxy, combined with this node's own settings from local. On a control plane,
// whatever is missing or damaged in the cluster is rebuilt from the node, and damage then says why. cluster and revision may be nil.
func Recover(
	ctx context.Context, h *host.Host, cluster *kube.Cluster, revision *uploadconfig.Revision, local *kubeinit.ClusterRuntimeConfig,
) (cfg *kubeinit.ClusterRuntimeConfig, damage, err error) {
	if revision == nil {
		revision = &uploadconfig.Revision{}
	}
	cfg = &kubeinit.ClusterRuntimeConfig{Node: local.Node, LocalAPIEndpoint: local.LocalAPIEndpoint}
	if damage = revision.Into(cfg); damage != nil {
		if !local.IsControlPlane() {
			return nil, damage, damage
		}
		if err := fillIn(ctx, h, cluster, cfg, local); err != nil {
			return nil, damage, fmt.Errorf("%w\nThis node cannot rebuild it: %w", damage, err)
		}
	}
	cfg.SetComponentDefaults()
	cfg.KubeProxy = nil
	return cfg, damage, nil
}

// fillIn sets the parts that cfg lacks. They are going to be stored for all nodes to read, so what is this node's own or secret is left out.
func fillIn(ctx context.Context, h *host.Host, cluster *kube.Cluster, cfg, local *kubeinit.ClusterRuntimeConfig) error {
	record, err := nodestate.ReadRecord(h)
	if err != nil {
		return err
	}
	// The effects of patches that no longer exist are treated as configuration.
	set, _ := patches.Load(event.Silent(ctx), h.Files, record.Inputs.PatchesDir)
	var published clusterinfo.Info
	if configMap := (&corev1.ConfigMap{ObjectMeta: clusterinfo.Meta()}); cluster != nil {
		if _, err := cluster.Get(ctx, configMap); err != nil {
			return err
		}
		published, _ = clusterinfo.FromConfigMap(configMap) // It may be lost too.
	}
	rebuilt, err := rebuild(h, local, set, strings.TrimPrefix(published.Server, "https://"))
	if err != nil {
		return err
	}
	var omitted []string
	if cfg.Cluster.KubernetesVersion == "" {
		cfg.Cluster = rebuilt.Cluster
		omitted = omitSecretVariables(&cfg.Cluster)
	}
	if cfg.Kubelet == nil {
		cfg.Kubelet = rebuilt.Kubelet
		omitted = append(omitted, omitOwnSettings(cfg.Kubelet, set)...)
	}
	if !cfg.UsesAgent() {
		cfg.Agent, cfg.Settings.VirtualIP = rebuilt.Agent, rebuilt.Settings.VirtualIP
	}
	cfg.Settings.EncryptSecrets = cfg.EncryptsSecrets()
	if len(omitted) > 0 {
		event.Warn(ctx, "the rebuilt configuration leaves out %s, which are secret or this node's own; a patch keeps them on this node", strings.Join(omitted, ", "))
	}
	return nil
}

func omitSecretVariables(cluster *v1beta4.ClusterConfiguration) (names []string) {
	lists := []*[]corev1.EnvVar{&cluster.APIServer.ExtraEnvs, &cluster.ControllerManager.ExtraEnvs, &cluster.Scheduler.ExtraEnvs}
	if cluster.Etcd.Local != nil {
		lists = append(lists, &cluster.Etcd.Local.ExtraEnvs)
	}
	for _, list := range lists {
		*list = slices.DeleteFunc(*list, func(variable corev1.EnvVar) bool {
			text := fmt.Sprintf("- name: %s\n  value: %q\n", variable.Name, variable.Value)
			secret := variable.Value != "" && event.RedactYAML(text) != text
			if secret {
				names = append(names, variable.Name)
			}
			return secret
		})
	}
	return names
}

// omitOwnSettings removes from a node's KubeletConfiguration the fields that its patches set, and the fields that are always specific to one node.
func omitOwnSettings(document kubeinit.Document, set patches.Set) (names []string) {
	// A JSON patch may need fields that the empty document lacks.
	patched, _ := patches.Apply(set, patches.KubeletConfiguration, kubeinit.Document{}, kubeletconfig.KubeletConfiguration{})
	delete(patched, "apiVersion")
	delete(patched, "kind")
	subtract(document, patched)
	for _, name := range []string{"address", "podCIDR", "providerID", "staticPodURLHeader"} {
		if _, given := document[name]; given && !slices.Contains([]string{"0.0.0.0", "::"}, document.Text(name)) {
			delete(document, name)
			names = append(names, name)
		}
	}
	return names
}

func subtract(document, fields map[string]any) {
	for name, value := range fields {
		inner, isMap := value.(map[string]any)
		present, _ := document[name].(map[string]any)
		if subtract(present, inner); !isMap || len(present) == 0 {
			delete(document, name)
		}
	}
}
