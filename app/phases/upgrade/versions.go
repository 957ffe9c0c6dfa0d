// Package upgrade knows what a cluster runs, and which releases it can be upgraded to.
package upgrade

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	utilversion "k8s.io/apimachinery/pkg/util/version"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/phases/marknode"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/release"
)

// Running is what a cluster runs. Static pods are known by their mirror pods.
type Running struct {
	Nodes []corev1.Node
	// Tags holds, by component and then by node, the image tags of the static pods.
	Tags map[string]map[string]string
}

// Survey reads the running versions from the cluster. It needs an administrator's access.
func Survey(ctx context.Context, cluster *kube.Cluster) (Running, error) {
	running := Running{Tags: map[string]map[string]string{}}
	pods, err := kube.List[corev1.Pod](ctx, cluster, metav1.NamespaceSystem, metav1.ListOptions{LabelSelector: "tier=control-plane"})
	if err != nil {
		return running, err
	}
	for _, component := range kubeinit.StaticPods() {
		running.Tags[component] = map[string]string{}
	}
	for _, pod := range pods {
		if tags := running.Tags[pod.Labels["component"]]; tags != nil {
			tags[pod.Spec.NodeName] = release.TagOf(podmanifest.Image(&pod))
		}
	}
	running.Nodes, err = kube.List[corev1.Node](ctx, cluster, "", metav1.ListOptions{})
	return running, err
}

// Behind names the control planes, other than one, whose API server is not of this release.
func (r Running) Behind(target release.Kubernetes, except string) (names []string) {
	for _, node := range r.Nodes {
		if marknode.IsControlPlane(&node) && node.Name != except && r.Tags[kubeinit.APIServer][node.Name] != target.ImageTag() {
			names = append(names, node.Name)
		}
	}
	return names
}

// Policy is what the user allows beyond stable releases.
type Policy struct{ Experimental, ReleaseCandidates bool }

// Check says why a release is not allowed, or returns nil.
func (p Policy) Check(target release.Kubernetes) error {
	switch stage := target.PreRelease(); {
	case stage == "" || p.Experimental:
	case !strings.HasPrefix(stage, "rc"):
		return fmt.Errorf("%s is an experimental release; --allow-experimental-upgrades allows it", target)
	case !p.ReleaseCandidates:
		return fmt.Errorf("%s is a release candidate; --allow-release-candidate-upgrades allows it", target)
	}
	return nil
}

// CheckStep refuses an upgrade of more than one minor version, from the stored version or from any API server's. No flag overrides it.
func (r Running) CheckStep(stored, target release.Kubernetes) error {
	if target.Minor() < release.OldestMinor {
		return fmt.Errorf("%s is older than 1.%d, the oldest that kubeinit sets up", target, release.OldestMinor)
	}
	tooFar := func(from release.Kubernetes) bool {
		return max(target.Minor()-from.Minor(), from.Minor()-target.Minor()) > 1
	}
	if tooFar(stored) {
		return fmt.Errorf("the cluster is at %s, and cannot go to %s: Kubernetes goes one minor at a time", stored, target)
	}
	for _, node := range slices.Sorted(maps.Keys(r.Tags[kubeinit.APIServer])) {
		if from, err := release.OfImage(":" + r.Tags[kubeinit.APIServer][node]); err == nil && tooFar(from) {
			return fmt.Errorf("the API server on %s is still at %s, more than one minor from %s; run `kubeinit upgrade node` there first", node, from, target)
		}
	}
	return nil
}

// CheckSkew says why a step should not be taken. A user may force it.
func (r Running) CheckSkew(stored, target release.Kubernetes, policy Policy) error {
	problems := []error{policy.Check(target)}
	if target.Minor() < stored.Minor() {
		problems = append(problems, fmt.Errorf("%s is a minor behind the cluster's %s, and may not read all that has been stored since", target, stored))
	}
	for _, node := range r.Nodes {
		// A Node that no kubelet has reported for has no version.
		if version := node.Status.NodeInfo.KubeletVersion; version != "" {
			if err := preflight.KubeletSkew(version, target); err != nil {
				problems = append(problems, fmt.Errorf("%s: %w", node.Name, err))
			}
		}
	}
	return errors.Join(problems...)
}

// Ready checks that every control plane's Node is Ready, other than one.
func (r Running) Ready(except string) preflight.Check {
	return preflight.Check{Name: "ControlPlaneNodesReady", Run: func(context.Context) error {
		for _, node := range r.Nodes {
			if marknode.IsControlPlane(&node) && node.Name != except && !preflight.IsReady(&node) {
				return fmt.Errorf("the control plane %s is not Ready; bring it back, or remove it with `kubeinit node remove %[1]s`", node.Name)
			}
		}
		return nil
	}}
}

// Target returns a node's configuration as it is under another release, without the feature gates
// and kubelet flags that this no longer has. It returns the names of those flags.
func Target(stored *kubeinit.ClusterRuntimeConfig, target release.Kubernetes) (cfg *kubeinit.ClusterRuntimeConfig, dropped []string) {
	cfg = new(*stored)
	cfg.Cluster.KubernetesVersion, cfg.Cluster.FeatureGates = target.String(), maps.Clone(stored.Cluster.FeatureGates)
	config.Normalise(&cfg.Cluster)
	cfg.Node.KubeletExtraArgs = slices.DeleteFunc(slices.Clone(stored.Node.KubeletExtraArgs), func(arg v1beta4.Arg) bool {
		if target.KubeletLacksFlag(arg.Name) {
			dropped = append(dropped, arg.Name)
			return true
		}
		// The socket moves into the kubelet's configuration, and a default sandbox image follows the release.
		return arg.Name == "container-runtime-endpoint" && cfg.GateEnabled(release.NodeLocalCRISocket) ||
			arg.Name == "pod-infra-container-image" && strings.HasPrefix(arg.Value, cfg.Cluster.ImageRepository+"/pause:")
	})
	if cfg.SetComponentDefaults(); stored.KubeProxy == nil {
		cfg.KubeProxy = nil
	}
	return cfg, dropped
}

// KeepsEtcd reports whether the present etcd is newer than the one that a release brings, and is not configured.
func KeepsEtcd(cfg *kubeinit.ClusterRuntimeConfig, presentTag string) bool {
	present, err := utilversion.ParseGeneric(presentTag)
	return err == nil && cfg.Cluster.Etcd.Local.ImageTag == "" && present.GreaterThan(utilversion.MustParseGeneric(cfg.Release().EtcdTag()))
}
