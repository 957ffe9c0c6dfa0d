package preflight

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
)

const (
	pullAttempts = 3
	// A pull has no timeout, because a slow link is not an error. It reports regularly that it is still running.
	firstPullReport = 3 * time.Second
	pullReport      = 30 * time.Second
)

// Images pulls the images as the node's policy says. Unlike the other checks it changes the host,
// so it runs once they have passed.
func Images(h *host.Host, node v1beta4.NodeRegistrationOptions, images []string) Check {
	return Check{Name: "ImagePull", Run: func(ctx context.Context) error {
		results := make([]error, len(images))
		var group sync.WaitGroup
		// Each pull is reported after the one before it, whichever ends first.
		var earlier chan struct{}
		for i, image := range images {
			before, reported := earlier, make(chan struct{})
			earlier = reported
			group.Go(func() {
				defer close(reported)
				var pulled bool
				pulled, results[i] = ensureImage(ctx, h.Runtime(node.CRISocket), image, node.ImagePullPolicy)
				if before != nil {
					<-before
				}
				if pulled {
					reportPull(ctx, image)
				}
			})
			if ptr.Deref(node.ImagePullSerial, true) {
				group.Wait()
				// The other images come from the same registry, and would only fail as slowly.
				if results[i] != nil && node.ImagePullPolicy != corev1.PullNever {
					break
				}
			}
		}
		group.Wait()
		for _, err := range results {
			if errors.Is(err, event.ErrUnknown) {
				return err
			}
		}
		return errors.Join(results...)
	}}
}

// SandboxImage pulls the image that the runtime starts every pod with, which imageRepository does not choose. Like Images it changes the host.
func SandboxImage(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) Check {
	return Check{Name: "SandboxImage", Aliases: []string{"ImagePull"}, Run: func(ctx context.Context) error {
		runtime, image := h.Runtime(cfg.Node.CRISocket), ""
		if reader, reads := runtime.(host.SandboxImageReader); reads {
			image = reader.SandboxImage(ctx)
		}
		if image == "" {
			return nil
		}
		policy := corev1.PullIfNotPresent
		if cfg.Node.ImagePullPolicy == corev1.PullNever {
			policy = corev1.PullNever
		}
		pulled, err := ensureImage(ctx, runtime, image, policy)
		if pulled {
			reportPull(ctx, image)
		}
		if err == nil {
			return nil
		}
		err = fmt.Errorf("%w\nThe runtime starts every pod with this image. To use %s instead, set sandbox_image in /etc/containerd/config.toml, "+
			"or pause_image in crio.conf, and restart the runtime", err, cfg.PauseImage())
		// The runtime pulls it whatever the policy says.
		if policy == corev1.PullNever {
			return Warning(err)
		}
		return err
	}}
}

// Archives imports the images in tar files. Like Images it changes the host.
func Archives(h *host.Host, socket string, archives []string) Check {
	return Check{Name: "ImageArchive", Run: func(ctx context.Context) error {
		runtime := h.Runtime(socket)
		for _, archive := range archives {
			info, err := runtime.Info(ctx)
			if err == nil && (info.Name != "containerd" || !h.Machine.HasProgram("ctr")) {
				err = fmt.Errorf("that needs containerd with its ctr, and this host has %s; import it with the runtime's own tool", info.Name)
			}
			if err == nil {
				err = runtime.ImportImages(ctx, archive)
			}
			if err != nil {
				return fmt.Errorf("import %s, which must be a tar file as `ctr images export` or `docker save` writes it: %w", archive, err)
			}
			event.Act(ctx, "import the images in %s", archive)
		}
		return nil
	}}
}

func reportPull(ctx context.Context, image string) { event.Act(ctx, "pull the image %s", image) }

func ensureImage(ctx context.Context, runtime host.Runtime, image string, policy corev1.PullPolicy) (pulled bool, err error) {
	present, err := runtime.HasImage(ctx, image)
	switch {
	case err != nil:
		return false, fmt.Errorf("look for the image %s: %w", image, err)
	case present && policy != corev1.PullAlways:
		return false, nil
	case policy == corev1.PullNever:
		return false, fmt.Errorf("the image %s is not on this host, and imagePullPolicy is Never; import it", image)
	}
	ended := make(chan error, 1)
	go func() {
		err := runtime.PullImage(ctx, image)
		for attempt := 1; err != nil && attempt < pullAttempts && ctx.Err() == nil; attempt++ {
			err = runtime.PullImage(ctx, image)
		}
		ended <- err
	}()
	for report := firstPullReport; ; report = pullReport {
		select {
		case <-time.After(report):
			event.Emit(ctx, event.Event{Kind: event.Waiting, Text: "the image " + image, Reason: "the runtime is pulling it"})
		case err := <-ended:
			if err != nil {
				return false, fmt.Errorf("pull the image %s: %w", image, err)
			}
			return true, nil
		}
	}
}
