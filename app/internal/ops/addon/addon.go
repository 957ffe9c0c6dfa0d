// Package addon holds addon apply and addon spread-dns.
package addon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"

	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	"github.com/kubeinit/kubeinit/app/internal/schedule"
	"github.com/kubeinit/kubeinit/app/phases/addons"
	"github.com/kubeinit/kubeinit/app/phases/timer"
	"github.com/kubeinit/kubeinit/app/phases/workflow"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// Options are the options of Apply.
type Options struct {
	// Paths name files, directories and kustomizations.
	Paths      []string
	Kubeconfig string
	DryRun     bool
}

// Apply installs manifests by server-side apply.
func Apply(ctx context.Context, sys *node.System, options Options) (*output.AddonResult, error) {
	ctx, op := plan.Begin(ctx, sys, options.DryRun)
	// A new CRD may take a while to be served.
	env := op.Environment(node.DefaultTimeouts().KubernetesAPICall.Duration)
	load := env.Kubeconfig(node.Access{Path: options.Kubeconfig, Balanced: true})
	bundle, err := ReadBundle(load, options.Paths)
	if err != nil {
		return nil, failure.Because(output.ReasonInvalidArgument, err)
	}
	phases := []workflow.Phase[*kube.Cluster]{{Name: "addon", Run: func(ctx context.Context, cluster *kube.Cluster) error { return bundle.Apply(ctx, cluster) }}}
	if err := plan.Run(ctx, op, phases, env.Connect(load), plan.Serial); err != nil {
		return nil, err
	}
	return &output.AddonResult{Operation: op.Result("AddonResult")}, nil
}

// ReadBundle reads the manifests at paths, without contacting a cluster. It reports the problems of all paths at once.
func ReadBundle(load kube.Loader, paths []string) (addons.Bundle, error) {
	_, bundle, err := read(load, paths)
	return bundle, err
}

// Render returns the objects that ReadBundle would, as the content of one JSON file.
func Render(paths []string) (rendered []byte, err error) {
	manifests, _, err := read(node.Loaded(clientcmdapi.NewConfig()), paths)
	for _, manifest := range manifests {
		data, failed := manifest.MarshalJSON()
		rendered, err = append(rendered, data...), cmp.Or(err, failed)
	}
	return rendered, err
}

func read(load kube.Loader, paths []string) (manifests []kube.Manifest, _ addons.Bundle, _ error) {
	var problems []error
	for _, path := range paths {
		found, err := kube.NewFactory(load).ReadManifests(path)
		manifests, problems = append(manifests, found...), append(problems, err)
	}
	bundle, err := addons.NewBundle(manifests)
	return manifests, bundle, errors.Join(append(problems, err)...)
}

// SettingsPaths returns the paths of a file's addons, as seen from the working directory.
func SettingsPaths(file *config.File) (paths []string) {
	for _, path := range file.Settings.Addons {
		paths = append(paths, file.Resolve(path))
	}
	return paths
}

// InvalidSettings reports an error in the manifests that SettingsPaths names.
func InvalidSettings(err error) error {
	return failure.Because(output.ReasonInvalidConfiguration, fmt.Errorf("the Settings' addons: %w", err))
}

// SpreadOptions are the options of SpreadDNS.
type SpreadOptions struct {
	Kubeconfig string
	// RemoveTimer removes the timer that runs this, once it has nothing left to wait for.
	RemoveTimer, DryRun bool
}

// SpreadDNS deletes one CoreDNS pod if all are on one node. Their anti-affinity then has the scheduler pick another.
func SpreadDNS(ctx context.Context, sys *node.System, options SpreadOptions) (*output.AddonResult, error) {
	ctx, op := plan.Begin(ctx, sys, options.DryRun)
	env := op.Environment(node.InteractiveTimeout)
	cluster := env.Cluster(node.Access{Path: options.Kubeconfig, Balanced: true})
	placement, err := addons.FindCoreDNS(ctx, cluster)
	// kubeadm reset removes the kubeconfig but leaves the timer.
	if options.RemoveTimer && errors.Is(err, fs.ErrNotExist) {
		placement.Settled, err = true, nil
	}
	if err == nil && placement.Movable != nil {
		_, err = cluster.Delete(ctx, placement.Movable)
	}
	if err == nil && options.RemoveTimer && (placement.Settled || placement.Movable != nil) {
		err = timer.Remove(ctx, env.Host, schedule.SpreadDNS)
	}
	if err != nil {
		return nil, err
	}
	return &output.AddonResult{Operation: op.Result("AddonResult")}, nil
}
