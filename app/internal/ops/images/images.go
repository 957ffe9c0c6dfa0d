// Package images holds config images pull, and the pulls of a host that is about to join.
package images

import (
	"context"
	"errors"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/phases/workflow"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// Pull pulls a control plane's images in parallel, whether or not the host already has them.
func Pull(ctx context.Context, sys *node.System, file *config.File) (*output.ImagePullResult, error) {
	ctx, op := plan.Begin(ctx, sys, false)
	// Read this before the defaults are set, so that pulls are serial only if the file says so.
	serial := ptr.Deref(file.Init.NodeRegistration.ImagePullSerial, false)
	cfg, err := file.ClusterRuntime(ctx, sys.Host)
	if err != nil {
		return nil, err
	}
	registration := v1beta4.NodeRegistrationOptions{ImagePullPolicy: corev1.PullAlways}
	if registration.CRISocket, err = config.CRISocket(ctx, sys.Host, cfg.Node.CRISocket); err != nil {
		return nil, err
	}
	if err := preflight.Runtime(sys.Host, registration.CRISocket).Run(ctx); err != nil {
		return nil, err
	}
	// The lines of the result keep the order of the list, whichever pull ends first.
	var pulls []workflow.Phase[struct{}]
	// One failure does not stop the other parallel pulls, so every run reports the same failed images.
	failures := make([]error, len(cfg.Images()))
	for i, image := range cfg.Images() {
		pulls = append(pulls, workflow.Phase[struct{}]{Name: strings.ReplaceAll(path.Base(image), ":", " "), Short: image, Run: func(ctx context.Context, _ struct{}) error {
			if failures[i] = preflight.Images(sys.Host, registration, []string{image}).Run(ctx); serial {
				return failures[i]
			}
			if failures[i] != nil {
				event.Emit(ctx, event.Event{Kind: event.Failed})
			}
			return nil
		}})
	}
	if err := plan.Run(ctx, op, pulls, struct{}{}, workflow.Selection{Serial: serial}); err != nil {
		return nil, err
	}
	if err := errors.Join(failures...); err != nil {
		return nil, err
	}
	// An offline init needs the runtime's own sandbox image too, but the listed images are all that this command promises.
	sandbox := preflight.SandboxImage(sys.Host, &kubeinit.ClusterRuntimeConfig{Cluster: cfg.Cluster, Node: registration})
	if err := preflight.Run(ctx, []string{sandbox.Name}, sandbox); err != nil {
		return nil, err
	}
	return &output.ImagePullResult{Operation: op.Result("ImagePullResult"), Images: cfg.Images()}, nil
}

// Prefetch pulls, as the file's policy says, the images that a node needs before it is Ready.
func Prefetch(ctx context.Context, sys *node.System, file *config.File, controlPlane bool) error {
	cfg, err := file.ClusterRuntime(ctx, sys.Host)
	if err != nil {
		return err
	}
	if cfg.Node.CRISocket, err = config.CRISocket(ctx, sys.Host, cfg.Node.CRISocket); err != nil {
		return err
	}
	images := slices.DeleteFunc(cfg.Images(), func(image string) bool {
		return image != cfg.KubernetesImage("kube-proxy") && (!controlPlane || image == cfg.CoreDNSImage())
	})
	// The join pulls again for the policy Always.
	if cfg.Node.ImagePullPolicy == corev1.PullAlways {
		cfg.Node.ImagePullPolicy = corev1.PullIfNotPresent
	}
	return preflight.Run(ctx, nil, preflight.SandboxImage(sys.Host, cfg), preflight.Images(sys.Host, cfg.Node, images))
}
