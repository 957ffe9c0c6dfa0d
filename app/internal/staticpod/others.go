package staticpod

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/journal"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
)

const (
	otherPodGrace   = 10 * time.Second
	otherPodTimeout = time.Minute
)

// RefreshOthers restarts the operator's own static pods that mount a certificate or kubeconfig which has been replaced.
// The mount of a single file keeps the old content, and so kube-vip would keep an admin.conf that no longer works.
func (r Replacer) RefreshOthers(ctx context.Context) error {
	for _, pod := range podmanifest.OtherPods(r.Host) {
		file, outdated, err := r.outdatedContainers(ctx, pod)
		if err != nil {
			return err
		}
		if len(outdated) == 0 {
			continue
		}
		journal.Record(ctx, journal.Entry{Action: journal.Do, What: "restart " + pod.Pod, Reason: file + " has changed since it started"})
		for _, container := range outdated {
			if err := r.Host.Runtime(r.Config.Node.CRISocket).StopContainer(ctx, container.ID, otherPodGrace); err != nil {
				return fmt.Errorf("stop %s: %w", pod.Pod, err)
			}
		}
		// It may hold the address through which the rest of the run reaches the cluster.
		err = r.Host.Wait(ctx, pod.Pod, otherPodTimeout, func(ctx context.Context) error {
			if running, err := r.runningContainers(ctx, pod); err != nil || len(running) >= len(outdated) {
				return err
			}
			return errors.New("the kubelet has not started it again yet")
		})
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if err != nil {
			event.Warn(ctx, "%v", err)
		}
	}
	return nil
}

// outdatedContainers returns those of a pod that are older than a file which it mounts, and that file.
func (r Replacer) outdatedContainers(ctx context.Context, pod podmanifest.OtherFile) (string, []host.Container, error) {
	file, changed := r.newest(slices.DeleteFunc(slices.Clone(pod.MountedPaths), func(path string) bool {
		ours := strings.HasPrefix(path, kubeinit.KubernetesDir+"/") && strings.HasSuffix(path, ".conf") ||
			strings.HasPrefix(path, r.Config.Cluster.CertificatesDir+"/")
		mode, _ := r.Host.Files.Mode(path)
		return !ours || mode.IsDir() || r.Only != nil && !slices.Contains(r.Only, path)
	}))
	if file == "" {
		return "", nil, nil
	}
	running, err := r.runningContainers(ctx, pod)
	return file, slices.DeleteFunc(running, func(c host.Container) bool { return !c.Created.Before(changed) }), err
}

func (r Replacer) runningContainers(ctx context.Context, pod podmanifest.OtherFile) (running []host.Container, err error) {
	runtime := r.Host.Runtime(r.Config.Node.CRISocket)
	sandboxes, err := runtime.Pods(ctx)
	for _, sandbox := range sandboxes {
		// The kubelet adds its Node's name to a static pod's.
		if sandbox.Namespace+"/"+sandbox.Name != pod.Pod+"-"+r.Config.Node.Name {
			continue
		}
		containers, err := runtime.Containers(ctx, sandbox.ID)
		if err != nil {
			return nil, err
		}
		running = append(running, slices.DeleteFunc(containers, func(c host.Container) bool { return !c.Running })...)
	}
	return running, err
}
