// Package uploadconfig stores the cluster's configuration in the cluster, and reads it back for
// nodes that join. What it stores in kubeadm's ConfigMaps has kubeadm's schema and nothing else, because other tools rewrite it.
package uploadconfig

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/kubernetes/scheme"
	"sigs.k8s.io/yaml"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/phases/internal/rbac"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/util/etcd"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/token"
)

// ErrNotStored means that a ConfigMap of the configuration does not exist.
var ErrNotStored = errors.New("is not in the cluster")

var errDamaged = errors.New("is damaged")

// Repairable reports whether an error is about a ConfigMap that is missing or damaged, and so may be stored again.
func Repairable(err error) bool { return errors.Is(err, ErrNotStored) || errors.Is(err, errDamaged) }

const howToRepair = "To store it again, run `kubeinit apply --config FILE` on a control plane, with the cluster's configuration file. " +
	"If you have no such file, `kubeinit init phase upload-config all` there rebuilds it from that node"

// stored is one ConfigMap of the configuration, and the Role that lets nodes read it.
type stored struct {
	name, key, role string
	// readers are groups, in kubeadm's order so that its clusters show no difference.
	readers [2]string
}

func clusterConfig() stored {
	return stored{"kubeadm-config", v1beta4.KindCluster, "kubeadm:nodes-kubeadm-config", [2]string{token.NodeGroup, rbac.NodesGroup}}
}

func kubeletConfig() stored {
	return stored{"kubelet-config", "kubelet", "kubeadm:kubelet-config", [2]string{rbac.NodesGroup, token.NodeGroup}}
}

func (s stored) write(ctx context.Context, cluster *kube.Cluster, document any, meaning func(string) string) error {
	data, err := yaml.Marshal(document)
	if err != nil {
		return fmt.Errorf("encode %s: %w", s.name, err)
	}
	configMap := &corev1.ConfigMap{ObjectMeta: kube.System(s.name), Data: map[string]string{s.key: string(data)}}
	if err := cluster.EnsureSettings(ctx, configMap, func(_, value string) string { return meaning(value) }); err != nil {
		return err
	}
	return cluster.Ensure(ctx, s.access()...)
}

func (s stored) access() []kube.Object {
	return rbac.AllowGet(s.role, "configmaps", kube.System(s.name), rbac.Group(s.readers[0]), rbac.Group(s.readers[1]))
}

// read returns "" for what is not stored.
func (s stored) read(ctx context.Context, cluster *kube.Cluster) (string, error) {
	configMap := &corev1.ConfigMap{ObjectMeta: kube.System(s.name)}
	_, err := cluster.Get(ctx, configMap)
	// Nodes may read these only where they exist.
	if (s == settingsConfig() || s == agentConfig()) && apierrors.IsForbidden(err) {
		return "", nil
	}
	return configMap.Data[s.key], err
}

// unusable says why a ConfigMap's text cannot be used. cause is what parsing it has returned.
func (s stored) unusable(text string, cause error) error {
	switch {
	case text == "":
		return fmt.Errorf("ConfigMap kube-system/%s %w.\n%s", s.name, ErrNotStored, howToRepair)
	case cause != nil:
		return fmt.Errorf("ConfigMap kube-system/%s %w: %w\n%s", s.name, errDamaged, cause, howToRepair)
	}
	return nil
}

// Cluster stores the ClusterConfiguration in kubeadm-config. The Settings go first, so that no node that can read the one misses the other.
func Cluster(ctx context.Context, cluster *kube.Cluster, cfg *kubeinit.ClusterRuntimeConfig) error {
	if hasSettings(cfg) {
		revision, err := read(ctx, cluster, settingsConfig(), agentConfig())
		if err == nil {
			err = revision.storeChangedSettings(ctx, cluster, cfg)
		}
		if err != nil {
			return err
		}
	}
	return clusterConfig().write(ctx, cluster, cfg.Cluster, clusterMeaning)
}

func clusterMeaning(text string) string {
	parsed, err := parseCluster(text)
	if err != nil {
		return text
	}
	lists := [][]v1beta4.Arg{parsed.APIServer.ExtraArgs, parsed.ControllerManager.ExtraArgs, parsed.Scheduler.ExtraArgs}
	if parsed.Etcd.Local != nil {
		lists = append(lists, parsed.Etcd.Local.ExtraArgs)
	}
	for _, args := range lists {
		slices.SortStableFunc(args, func(a, b v1beta4.Arg) int { return strings.Compare(a.Name, b.Name) })
	}
	data, _ := yaml.Marshal(parsed)
	return string(data)
}

// Kubelet stores the KubeletConfiguration that all nodes share in kubelet-config.
func Kubelet(ctx context.Context, cluster *kube.Cluster, cfg *kubeinit.ClusterRuntimeConfig) error {
	return kubeletConfig().write(ctx, cluster, cfg.Kubelet, kubeletMeaning)
}

func kubeletMeaning(text string) string {
	document, err := kubeinit.ParseDocument([]byte(text))
	if err != nil {
		return text
	}
	// kubeadm stores this where its first host has systemd-resolved; each host works it out anyway.
	if document.Text("resolvConf") == kubelet.ResolvedConf {
		delete(document, "resolvConf")
	}
	return document.Meaning()
}

// SameCluster reports whether storing one in place of the other would change nothing.
func SameCluster(a, b v1beta4.ClusterConfiguration) bool { return same(a, b, clusterMeaning) }

// SameKubelet is SameCluster for the KubeletConfiguration.
func SameKubelet(a, b kubeinit.Document) bool { return same(a, b, kubeletMeaning) }

func same[T any](a, b T, meaning func(string) string) bool {
	first, _ := yaml.Marshal(a)
	second, _ := yaml.Marshal(b)
	return meaning(string(first)) == meaning(string(second))
}

func parseCluster(text string) (v1beta4.ClusterConfiguration, error) {
	file, err := config.Load("ConfigMap kube-system/kubeadm-config", strings.NewReader(text))
	if err != nil {
		return v1beta4.ClusterConfiguration{}, err
	}
	if _, err := file.Check(false, v1beta4.KindCluster); err != nil {
		return v1beta4.ClusterConfiguration{}, err
	}
	if !file.Has(v1beta4.KindCluster) {
		return v1beta4.ClusterConfiguration{}, errors.New("it holds no " + v1beta4.KindCluster)
	}
	config.Normalise(&file.Cluster)
	return file.Cluster, nil
}

// FetchCluster returns the stored ClusterConfiguration.
func FetchCluster(ctx context.Context, cluster *kube.Cluster) (v1beta4.ClusterConfiguration, error) {
	text, err := clusterConfig().read(ctx, cluster)
	if err != nil {
		return v1beta4.ClusterConfiguration{}, err
	}
	parsed, err := parseCluster(text)
	return parsed, clusterConfig().unusable(text, err)
}

// InEtcd returns a cluster that holds only the stored configuration, as an etcd member has it. It is for when no API server answers.
func InEtcd(ctx context.Context, member etcd.Membership) (*kube.Cluster, error) {
	cluster := &kube.Cluster{Store: (&kube.Plan{}).Over(nil)}
	for _, s := range all() {
		value, err := member.Read(ctx, "/registry/configmaps/kube-system/"+s.name)
		if err != nil {
			return nil, err
		}
		if value == nil {
			continue
		}
		configMap := &corev1.ConfigMap{}
		if _, _, err := scheme.Codecs.UniversalDeserializer().Decode(value, nil, configMap); err != nil || configMap.Name == "" {
			return nil, fmt.Errorf("etcd does not hold ConfigMap kube-system/%s in the clear", s.name)
		}
		if err := cluster.Create(event.Silent(ctx), configMap); err != nil {
			return nil, err
		}
	}
	return cluster, nil
}

// Fetch returns the cluster's part of a runtime configuration: Cluster, Kubelet and the Settings.
func Fetch(ctx context.Context, cluster *kube.Cluster) (*kubeinit.ClusterRuntimeConfig, error) {
	revision, err := Read(ctx, cluster)
	if err != nil {
		return nil, err
	}
	cfg := &kubeinit.ClusterRuntimeConfig{}
	if err := revision.Into(cfg); err != nil {
		return nil, err
	}
	return cfg, nil
}
