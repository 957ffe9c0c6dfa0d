// Package addon holds addon apply.
package addon

import (
	"context"
	"errors"

	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	"github.com/kubeinit/kubeinit/app/phases/addons"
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

// ReadBundle reports the problems of all paths at once. It asks no cluster.
func ReadBundle(load kube.Loader, paths []string) (addons.Bundle, error) {
	var manifests []kube.Manifest
	var problems []error
	for _, path := range paths {
		read, err := kube.NewFactory(load).ReadManifests(path)
		manifests, problems = append(manifests, read...), append(problems, err)
	}
	bundle, err := addons.NewBundle(manifests)
	return bundle, errors.Join(append(problems, err)...)
}
