package uploadconfig

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/yaml"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/journal"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/release"
	"github.com/kubeinit/kubeinit/app/util/token/clusterinfo"
)

// ErrChanged means that someone else has changed the stored configuration since a run read it.
var ErrChanged = errors.New("has been changed since this run read it; re-run the command, so that it starts from that change")

// Revision is the stored configuration as one run has read it. Its writes never replace a change that was made since.
type Revision struct{ texts map[stored]string }

func all() []stored {
	return []stored{clusterConfig(), kubeletConfig(), settingsConfig(), agentConfig()}
}

// Read reads the stored configuration, and fails only if the cluster does not answer. Into reports what is missing or damaged.
func Read(ctx context.Context, cluster *kube.Cluster) (*Revision, error) {
	return read(ctx, cluster, all()...)
}

func read(ctx context.Context, cluster *kube.Cluster, wanted ...stored) (*Revision, error) {
	r := &Revision{texts: map[stored]string{}}
	for _, s := range wanted {
		var err error
		if r.texts[s], err = s.read(ctx, cluster); err != nil {
			return nil, err
		}
	}
	return r, nil
}

// Clone returns a copy for a dry run, whose writes must not count as the real run's.
func (r *Revision) Clone() *Revision { return &Revision{texts: maps.Clone(r.texts)} }

// Into fills in cfg's Cluster, Kubelet and Settings from each ConfigMap that is usable. It returns the error of the first that is not.
func (r *Revision) Into(cfg *kubeinit.ClusterRuntimeConfig) error {
	cluster, clusterErr := parseCluster(r.texts[clusterConfig()])
	if _, err := release.Parse(cluster.KubernetesVersion); clusterErr == nil && err != nil {
		clusterErr = errors.New("it names no full kubernetesVersion")
	}
	if clusterErr = clusterConfig().unusable(r.texts[clusterConfig()], clusterErr); clusterErr == nil {
		cfg.Cluster = cluster
	}
	document, kubeletErr := kubeinit.ParseDocument([]byte(r.texts[kubeletConfig()]))
	if kubeletErr = kubeletConfig().unusable(r.texts[kubeletConfig()], kubeletErr); kubeletErr == nil {
		cfg.Kubelet = document
	}
	settingsErr := r.settingsInto(cfg)
	if settingsErr != nil && !errors.Is(settingsErr, errDamaged) {
		return settingsErr
	}
	return cmp.Or(clusterErr, kubeletErr, settingsErr)
}

// Check returns ErrChanged if the cluster holds another revision by now.
func (r *Revision) Check(ctx context.Context, cluster *kube.Cluster) error {
	present, err := Read(ctx, cluster)
	if err != nil {
		return err
	}
	for _, s := range all() {
		if present.texts[s] != r.texts[s] {
			return s.changed()
		}
	}
	return nil
}

func (s stored) changed() error { return fmt.Errorf("ConfigMap kube-system/%s %w", s.name, ErrChanged) }

// StoreCluster is Cluster, unless that would replace another's change.
func (r *Revision) StoreCluster(ctx context.Context, cluster *kube.Cluster, cfg *kubeinit.ClusterRuntimeConfig) error {
	if err := r.storeChangedSettings(ctx, cluster, cfg); err != nil {
		return err
	}
	return r.store(ctx, cluster, clusterConfig(), cfg.Cluster, clusterMeaning)
}

// StoreKubelet is Kubelet, unless that would replace another's change.
func (r *Revision) StoreKubelet(ctx context.Context, cluster *kube.Cluster, cfg *kubeinit.ClusterRuntimeConfig) error {
	return r.store(ctx, cluster, kubeletConfig(), cfg.Kubelet, kubeletMeaning)
}

// store writes with the resourceVersion at which it has compared the text, so no other write can come between.
func (r *Revision) store(ctx context.Context, cluster *kube.Cluster, s stored, document any, meaning func(string) string) error {
	data, err := yaml.Marshal(document)
	if err != nil {
		return fmt.Errorf("encode %s: %w", s.name, err)
	}
	before, after := meaning(r.texts[s]), meaning(string(data))
	change := journal.Entry{What: "ConfigMap kube-system/" + s.name, Setting: true}
	configMap := &corev1.ConfigMap{ObjectMeta: kube.System(s.name)}
	err = cluster.Edit(event.Quiet(ctx), configMap, func() error {
		switch present := configMap.Data[s.key]; {
		case present != "" && meaning(present) == after:
		case present != r.texts[s]:
			return s.changed()
		default:
			if configMap.Data == nil {
				configMap.Data = map[string]string{}
			}
			configMap.Data[s.key] = string(data)
			change.Action, change.Diff = journal.Update, event.Diff(s.key, before, after)
		}
		return nil
	})
	if apierrors.IsNotFound(err) {
		configMap = &corev1.ConfigMap{ObjectMeta: kube.System(s.name), Data: map[string]string{s.key: string(data)}}
		change.Action, change.Diff = journal.Create, event.Diff(s.key, "", after)
		if err = cluster.Create(event.Quiet(ctx), configMap); apierrors.IsAlreadyExists(err) {
			err = s.changed()
		}
	}
	if err != nil {
		return err
	}
	r.texts[s] = configMap.Data[s.key]
	if change.Action == "" {
		event.Emit(ctx, event.Event{Kind: event.Kept, Text: change.What, Setting: true})
	} else {
		journal.Record(ctx, change)
	}
	return cluster.Ensure(ctx, s.access()...)
}

// EverStored reports whether the cluster has ever had a stored configuration. It looks for cluster-info and for the Role
// that lets nodes read the configuration, since those remain after the ConfigMap is deleted.
func EverStored(ctx context.Context, cluster *kube.Cluster) (bool, error) {
	for _, object := range []kube.Object{
		&corev1.ConfigMap{ObjectMeta: kube.System(clusterConfig().name)}, clusterConfig().access()[0], &corev1.ConfigMap{ObjectMeta: clusterinfo.Meta()},
	} {
		if found, err := cluster.Get(ctx, object); found || err != nil {
			return found, err
		}
	}
	return false, nil
}
