package staticpod

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/util/await"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// When a manifest changes, the kubelet finds the old pod blocking the new one, and retries only 10 to 15 s later.
// If the manifest changes again after the old pod has gone, the new pod starts at once.

const (
	// kubeletRetry is a little less than the earliest time of that retry.
	kubeletRetry = 9 * time.Second
	// kubeletRelist is a little more than the one-second interval at which the kubelet polls the runtime.
	kubeletRelist = 1200 * time.Millisecond
)

// predecessors returns a component's running sandboxes that are not those of its manifest. The result is empty
// unless kubeinit wrote that manifest, since writing any other again would lose its comments.
func (r Replacer) predecessors(ctx context.Context, component string) ([]host.Pod, error) {
	manifest, _ := podmanifest.Read(r.Host, component) // The wait for the component reports a damaged manifest.
	if !podmanifest.IsUnedited(manifest) {
		return nil, nil
	}
	pods, err := r.Host.Runtime(r.Config.Node.CRISocket).Pods(ctx)
	return slices.DeleteFunc(podmanifest.Sandboxes(pods, component), func(sandbox host.Pod) bool {
		matches := func(key string) bool { return sandbox.Annotations[key] == manifest.Annotations[key] }
		return !sandbox.Running || matches(podmanifest.HashAnnotation) && matches(podmanifest.RewrittenAnnotation)
	}), err
}

// avoidBackOff has the kubelet replace the pod of a container that has been restarted lately. Another restart in
// the same pod would count as a crash loop, and wait 10 s or more. A new etcd pod would be slower still: the kubelet
// first asks the API server, which needs that etcd, to replace the mirror pod.
func (r Replacer) avoidBackOff(ctx context.Context, component string) error {
	const backOffMemory = 10 * time.Minute
	manifest, _ := podmanifest.Read(r.Host, component)
	if component == kubeinit.Etcd || !podmanifest.IsUnedited(manifest) {
		return nil
	}
	runtime := r.Host.Runtime(r.Config.Node.CRISocket)
	pods, err := runtime.Pods(ctx)
	sandboxes := podmanifest.Sandboxes(pods, component)
	if len(sandboxes) == 0 {
		return err
	}
	containers, err := runtime.Containers(ctx, sandboxes[0].ID)
	if !slices.ContainsFunc(containers, func(c host.Container) bool { return c.Name == component && time.Since(c.Finished) < backOffMemory }) {
		return err
	}
	return podmanifest.Rewrite(r.Host, component, manifest)
}

// hastenSuccessor rewrites a manifest once the kubelet has finished with its predecessors. If that takes
// so long that the kubelet may be starting the new pod by itself, it does nothing.
func (r Replacer) hastenSuccessor(ctx context.Context, component string, predecessors []host.Pod) error {
	if len(predecessors) == 0 {
		return nil
	}
	written, err := r.Host.Files.ModTime(kubeinit.ManifestPath(component))
	if err != nil {
		return err
	}
	deadline, gone := written.Add(kubeletRetry), r.goneProbe(predecessors)
	err = r.Host.Wait(event.Silent(ctx), "the old pod to go", min(time.Until(deadline), kubeletRetry), func(ctx context.Context) error {
		if successor, _ := r.watch().Running(ctx, component); successor != nil {
			return await.Stop(errors.New("the new pod has started"))
		}
		return gone(ctx)
	})
	manifest, _ := podmanifest.Read(r.Host, component)
	if err != nil || time.Now().After(deadline) || !podmanifest.IsUnedited(manifest) {
		return context.Cause(ctx)
	}
	return podmanifest.Rewrite(r.Host, component, manifest)
}

// goneProbe returns a probe that passes once the pods' cgroups are gone. The kubelet removes a cgroup as the last step of ending a pod.
// Its housekeeping may remove the cgroup sooner, together with the pod's directory, and the last step then follows at the next relist.
func (r Replacer) goneProbe(sandboxes []host.Pod) await.Probe {
	lastSeen := time.Now()
	return func(context.Context) error {
		for _, sandbox := range sandboxes {
			uid := sandbox.Labels["io.kubernetes.pod.uid"]
			if slices.ContainsFunc(cgroupPaths(uid), r.Host.Exists) {
				lastSeen = time.Now()
				return errors.New("its cgroup is still there")
			}
			if !r.Host.Exists(kubeinit.KubeletDir+"/pods/"+uid) && time.Since(lastSeen) < kubeletRelist {
				return errors.New("the kubelet may not have seen it stop yet")
			}
		}
		return nil
	}
}

// cgroupPaths lists where a Burstable pod's cgroup is, with either driver, in cgroup v2 and v1.
func cgroupPaths(uid string) (paths []string) {
	for _, root := range []string{"/sys/fs/cgroup", "/sys/fs/cgroup/memory", "/sys/fs/cgroup/cpuset"} {
		paths = append(paths, root+"/kubepods/burstable/pod"+uid,
			root+"/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod"+strings.ReplaceAll(uid, "-", "_")+".slice")
	}
	return paths
}
