package prepare

import (
	"cmp"
	"context"
	"net/netip"
	"path"
	"runtime"
	"slices"

	"k8s.io/utils/ptr"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/bundle"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// Goal is what a host is to have. The cluster commands send it as JSON.
type Goal struct {
	KubernetesVersion, SandboxImage string
	// CRISocket is empty unless the configuration names one.
	CRISocket string
	Settings  configv1.Prepare
	// AllMirrors means that Settings lists every registry mirror, so any other mirror that kubeinit has configured is removed.
	AllMirrors     bool
	IPv6, KeepSwap bool
	// Bundle, if not nil, is used in place of the network. A dry run reads only its manifest, not its file.
	Bundle *bundle.Bundle
}

// GoalOf returns the goal of a configuration, with the Prepare of the file that it was made from.
func GoalOf(cfg *kubeinit.ClusterRuntimeConfig, file *config.File) Goal {
	subnets, _ := kubeinit.ParseSubnets(cfg.Cluster.Networking.ServiceSubnet)
	failsOnSwap := cfg.Kubelet.Flag("failSwapOn", true)
	if flag, given := kubeinit.ArgValue(cfg.Node.KubeletExtraArgs, "fail-swap-on"); given {
		failsOnSwap = flag != "false"
	}
	return Goal{
		KubernetesVersion: cfg.Release().String(), SandboxImage: cfg.PauseImage(), CRISocket: cfg.Node.CRISocket,
		Settings: ptr.Deref(file.Settings.Prepare, configv1.Prepare{}), AllMirrors: file.Settings.Prepare != nil && !file.HasFlag(configv1.KindSettings, "prepare"),
		IPv6: slices.ContainsFunc(subnets, func(subnet netip.Prefix) bool { return subnet.Addr().Is6() }), KeepSwap: !failsOnSwap,
	}
}

// Options are the options of Node.
type Options struct {
	File             *config.File
	Bundles          []string
	KeepSwap, DryRun bool
	IgnoredChecks    []string
	Reviewer         plan.Reviewer
}

// Node prepares this host for a configuration file. Values that the file does not set come from a bundle, from the node's cluster, or from the host.
func Node(ctx context.Context, sys *node.System, options Options) (*output.PrepareResult, error) {
	file := options.File
	bundles, err := bundle.OpenSet(ctx, sys.Host.Files, options.Bundles, file)
	if err != nil {
		return nil, err
	}
	own, err := bundles.For(runtime.GOARCH)
	if err != nil {
		return nil, err
	}
	if own != nil {
		file.Cluster.ImageRepository = cmp.Or(file.Cluster.ImageRepository, own.ImageRepository)
	}
	takeClustersValues(ctx, sys, file)
	if image := configuredSandbox(sys.Host); image != "" && !file.Has(v1beta4.KindCluster) {
		file.Cluster.ImageRepository = cmp.Or(file.Cluster.ImageRepository, path.Dir(image))
	}
	cfg, err := file.ClusterRuntime(ctx, sys.Host)
	if err != nil {
		return nil, err
	}
	if file.Has(v1beta4.KindJoin) && !file.Has(v1beta4.KindInit) {
		cfg.Node = file.Join.NodeRegistration
	}
	goal := GoalOf(cfg, file)
	goal.Bundle, goal.KeepSwap = own, goal.KeepSwap || options.KeepSwap
	done, err := Run(ctx, sys, Request{Goal: goal, DryRun: options.DryRun, IgnoredChecks: options.IgnoredChecks}, options.Reviewer)
	if err != nil {
		return nil, err
	}
	return &output.PrepareResult{Operation: done.Operation, KubernetesVersion: goal.KubernetesVersion}, nil
}

// takeClustersValues fills in the file's unset Kubernetes version, image repository and networking from the cluster, if this host is a node.
func takeClustersValues(ctx context.Context, sys *node.System, file *config.File) {
	if !isNode(sys.Host) {
		return
	}
	n, err := sys.Open(ctx, node.OpenOptions{ReadOnly: true})
	if err != nil {
		event.Warn(ctx, "the cluster cannot say which version it has: %s", failure.FirstLine(err))
		return
	}
	stored, given := n.Stored.Cluster, &file.Cluster
	given.KubernetesVersion, given.ImageRepository = cmp.Or(given.KubernetesVersion, stored.KubernetesVersion), cmp.Or(given.ImageRepository, stored.ImageRepository)
	if given.Networking == (v1beta4.Networking{}) {
		given.Networking = stored.Networking
	}
}
