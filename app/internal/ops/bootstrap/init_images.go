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

// A full init pulls only the images that the API server needs before its first write, which proves that the registry has the version.
// The others are pulled in the order they are needed, while the keys are generated and the control plane starts.

const coreDNSImage = "coredns"

// imagePhases returns the phases that pull the images which preflight leaves out: the controller manager's and
// the scheduler's in parallel, and then the addons'.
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

// afterImage makes the named phase of a group wait until an image is pulled.
func afterImage(group *initPhase, name, image string) {
	phase := &group.Phases[slices.IndexFunc(group.Phases, func(p initPhase) bool { return p.Name == name })]
	phase.Needs = append(slices.Clone(phase.Needs), "images/"+image)
}

func (r *initRun) overlapsPulls() bool {
	// With archives there is little to pull, and only preflight knows that a dry run has not imported them.
	return r.whole() && r.Selection.Includes("preflight") && !r.inspecting && len(r.archives) == 0 && r.Order == Staged &&
		r.Config.Node.ImagePullPolicy != corev1.PullNever && !ptr.Deref(r.Config.Node.ImagePullSerial, false)
}

// images returns all the images that this run needs.
func (r *initRun) images() []string {
	return slices.DeleteFunc(r.Config.Images(), func(image string) bool {
		return image == r.Config.CoreDNSImage() && !r.installsCoreDNS() || image == r.Config.KubernetesImage(addons.KubeProxy) && !r.installsKubeProxy()
	})
}

// laterImages returns the images of the given components, leaving out any that this run does not need.
func (r *initRun) laterImages(components ...string) []string {
	return slices.DeleteFunc(r.images(), func(image string) bool {
		return !slices.ContainsFunc(components, func(name string) bool {
			return image == r.Config.KubernetesImage(name) || name == coreDNSImage && image == r.Config.CoreDNSImage()
		})
	})
}

// firstImages returns the images that preflight pulls.
func (r *initRun) firstImages() []string {
	if !r.overlapsPulls() {
		return r.images()
	}
	later := r.laterImages(kubeinit.ControllerManager, kubeinit.Scheduler, addons.KubeProxy, coreDNSImage)
	return slices.DeleteFunc(r.images(), func(image string) bool { return slices.Contains(later, image) })
}
