package bootstrap

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/phases/addons"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
)

// A whole init pulls before its first write only what the API server needs, which shows that the registry has the version.
// The other images arrive while the keys are made and the control plane starts, in the order in which they are needed.

const coreDNSImage = "coredns"

// imagePhases pull the later images. The controller manager and the scheduler are needed together, and each addon after that.
func imagePhases() initPhase {
	pull := func(name string, after ...string) initPhase {
		return initPhase{Name: name, Hidden: true, Needs: after, Run: func(ctx context.Context, r *initRun) error {
			return preflight.Run(ctx, r.Ignored, preflight.Images(r.Host, r.Config.Node, r.laterImages(name)))
		}}
	}
	return initPhase{Name: "images", Hidden: true, When: (*initRun).overlapsPulls, Needs: names{"preflight"}, Phases: []initPhase{
		pull(kubeinit.ControllerManager), pull(kubeinit.Scheduler),
		pull(addons.KubeProxy, "images/"+kubeinit.Scheduler), pull(coreDNSImage, "images/"+kubeinit.ControllerManager),
	}}
}

// afterImage has a phase of a group wait for its image.
func afterImage(group *initPhase, name, image string) {
	phase := &group.Phases[slices.IndexFunc(group.Phases, func(p initPhase) bool { return p.Name == name })]
	phase.Needs = append(slices.Clone(phase.Needs), "images/"+image)
}

func (r *initRun) overlapsPulls() bool {
	// With archives there is little to pull, and only preflight knows that a dry run has not imported them.
	return r.whole() && r.Selection.Includes("preflight") && !r.inspecting && len(r.archives) == 0 && r.Order == Staged &&
		r.Config.Node.ImagePullPolicy != corev1.PullNever && !ptr.Deref(r.Config.Node.ImagePullSerial, false)
}

// images returns all that this run needs.
func (r *initRun) images() []string {
	return slices.DeleteFunc(r.Config.Images(), func(image string) bool {
		return image == r.Config.CoreDNSImage() && !r.installsCoreDNS() || image == r.Config.KubernetesImage(addons.KubeProxy) && !r.installsKubeProxy()
	})
}

// laterImages returns those of some components that this run needs.
func (r *initRun) laterImages(components ...string) []string {
	return slices.DeleteFunc(r.images(), func(image string) bool {
		return !slices.ContainsFunc(components, func(name string) bool {
			return image == r.Config.KubernetesImage(name) || name == coreDNSImage && image == r.Config.CoreDNSImage()
		})
	})
}

// firstImages are those that preflight pulls.
func (r *initRun) firstImages() []string {
	if !r.overlapsPulls() {
		return r.images()
	}
	later := r.laterImages(kubeinit.ControllerManager, kubeinit.Scheduler, addons.KubeProxy, coreDNSImage)
	return slices.DeleteFunc(r.images(), func(image string) bool { return slices.Contains(later, image) })
}
