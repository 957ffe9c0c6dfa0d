package staticpod

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/flagfiles"
	"github.com/kubeinit/kubeinit/app/internal/journal"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// Pod applies a change to a static pod. It restarts the pod if the manifest changes, and otherwise calls Refresh.
func (r Replacer) Pod(ctx context.Context, component string, change Change) error {
	plan, manifest := r.Host.Plan(), kubeinit.ManifestPath(component)
	if err := change(event.Silent(ctx), plan); err != nil {
		return err
	}
	before, _ := r.Host.Read(manifest)
	apply := func(ctx context.Context) error { return change(ctx, r.Host) }
	if after, _ := plan.Read(manifest); !bytes.Equal(before, after) {
		return r.withLease(ctx, component, func() error {
			r.formerLeader = r.leadingIdentity(ctx, component)
			return r.attempt(ctx, r.pod(component), apply)
		})
	}
	if err := apply(ctx); err != nil {
		return err
	}
	return r.Refresh(ctx, component)
}

// Refresh restarts a static pod if a file that it reads only as it starts has changed since.
func (r Replacer) Refresh(ctx context.Context, component string) error {
	file, err := r.outdatedBy(ctx, component)
	if file == "" {
		return err
	}
	return r.withLease(ctx, component, func() error {
		journal.Record(ctx, journal.Entry{Action: journal.Do, What: "restart " + component, Reason: file + " has changed since it started"})
		// With the saved file, the next run finishes a restart that is interrupted while the pod is down.
		s := r.pod(component)
		if err := r.save(ctx, s); err != nil {
			return err
		}
		if err := r.avoidBackOff(ctx, component); err != nil {
			return err
		}
		return r.finishOrRollBack(ctx, s, r.startPod(ctx, component))
	})
}

func (r Replacer) outdatedBy(ctx context.Context, component string) (file string, err error) {
	container, err := r.watch().Running(ctx, component)
	if file, changed := r.newest(r.heldFiles(component)); container != nil && changed.After(container.Created) {
		return file, nil
	}
	return "", err
}

// HasWork reports whether Settle or RefreshAll would do anything, or might.
func (r Replacer) HasWork(ctx context.Context) bool {
	pending, err := r.Host.List(nodestate.RollbackDir)
	return err != nil || len(pending) > 0 || slices.ContainsFunc(kubeinit.StaticPods(), func(component string) bool {
		file, err := r.outdatedBy(ctx, component)
		return file != "" || err != nil
	}) || slices.ContainsFunc(podmanifest.OtherPods(r.Host), func(pod podmanifest.OtherFile) bool {
		_, outdated, err := r.outdatedContainers(ctx, pod)
		return len(outdated) > 0 || err != nil
	})
}

// RefreshAll is Refresh for each static pod, one at a time, and then RefreshOthers.
func (r Replacer) RefreshAll(ctx context.Context) error {
	for _, component := range kubeinit.StaticPods() {
		if err := r.Refresh(ctx, component); err != nil {
			return err
		}
	}
	return r.RefreshOthers(ctx)
}

// StopOutdated stops, without acquiring the Lease or waiting for the control plane, each static pod whose files have changed. It is for a cluster that is down.
func (r Replacer) StopOutdated(ctx context.Context) error {
	for _, component := range kubeinit.StaticPods() {
		file, err := r.outdatedBy(ctx, component)
		if file != "" {
			journal.Record(ctx, journal.Entry{Action: journal.Do, What: "restart " + component, Reason: file + " has changed since it started"})
			err = r.stopOutdated(ctx, component)
		}
		if err != nil {
			return err
		}
	}
	return r.RefreshOthers(ctx)
}

// Halt stops the kubelet and the static pods, for a change that cannot be rolled back. Other pods keep running.
// The static pods are removed because a starting kubelet can take two minutes to stop the pod of an earlier manifest.
func (r Replacer) Halt(ctx context.Context) error {
	unit, err := r.Host.Services.Status(ctx, kubelet.Unit)
	if err == nil && (unit.Running || unit.Crashed) {
		err = r.Host.Services.Stop(ctx, kubelet.Unit)
	}
	if err != nil {
		return fmt.Errorf("stop the kubelet: %w", err)
	}
	runtime := r.Host.Runtime(r.Config.Node.CRISocket)
	pods, err := runtime.Pods(ctx)
	if err != nil {
		return err
	}
	for _, component := range slices.Backward(kubeinit.StaticPods()) {
		sandboxes := podmanifest.Sandboxes(pods, component)
		for _, sandbox := range sandboxes {
			if err := runtime.RemovePod(ctx, sandbox.ID); err != nil {
				return fmt.Errorf("stop %s: %w", component, err)
			}
		}
		if len(sandboxes) > 0 {
			event.Act(ctx, "stop %s", component)
		}
	}
	// What was saved for a rollback or an upgrade no longer fits this node.
	if err := nodestate.SetUpgradeBackup(ctx, r.Host, ""); err != nil {
		return err
	}
	return r.Host.EmptyDir(event.Quiet(ctx), nodestate.RollbackDir)
}

func (r Replacer) pod(component string) subject {
	return r.onFiles(component, func(ctx context.Context) error {
		if err := r.startPod(ctx, component); err != nil || component != kubeinit.ControllerManager || r.Cluster == nil {
			return err
		}
		return r.awaitSteadyLeader(ctx)
	}, func() []string { return append(flagfiles.OnHost(r.Host, component), kubeinit.ManifestPath(component)) })
}

func (r Replacer) heldFiles(component string) []string {
	manifest, _ := podmanifest.Read(r.Host, component)
	held := append(podmanifest.HeldFiles(manifest), r.Config.SettingsFiles(component)...)
	return slices.DeleteFunc(held, func(file string) bool { return r.Only != nil && !slices.Contains(r.Only, file) })
}

// newest returns the most recently modified of some files, and its time. It skips a file dated in the future, which no restart would catch up with.
func (r Replacer) newest(paths []string) (newest string, at time.Time) {
	for _, path := range paths {
		if modified, _ := r.Host.Files.ModTime(path); modified.After(at) && !modified.After(time.Now()) {
			newest, at = path, modified
		}
	}
	return newest, at
}

func (r Replacer) startPod(ctx context.Context, component string) error {
	predecessors, err := r.predecessors(ctx, component)
	if err != nil {
		return err
	}
	if err := r.stopOutdated(ctx, component); err != nil {
		return err
	}
	if err := r.hastenSuccessor(ctx, component, predecessors); err != nil {
		return err
	}
	return r.watch().Component(ctx, component, r.Timeout)
}

// stopOutdated stops the containers that are older than the component's files. The kubelet starts their successor.
func (r Replacer) stopOutdated(ctx context.Context, component string) error {
	_, changed := r.newest(append(r.heldFiles(component), kubeinit.ManifestPath(component)))
	runtime := r.Host.Runtime(r.Config.Node.CRISocket)
	pods, err := runtime.Pods(ctx)
	if err != nil {
		return err
	}
	for _, sandbox := range podmanifest.Sandboxes(pods, component) {
		containers, err := runtime.Containers(ctx, sandbox.ID)
		if err != nil {
			return err
		}
		for _, container := range containers {
			if container.Running && container.Name == component && container.Created.Before(changed) {
				if err := runtime.StopContainer(ctx, container.ID, r.grace(component)); err != nil {
					return fmt.Errorf("stop %s: %w", component, err)
				}
			}
		}
	}
	return nil
}

// grace returns how long a component gets to stop. It is short for the API server, which closes its port at once but,
// unless a flag makes it end its watches, then keeps them open for the kubelet's whole 30 s.
func (r Replacer) grace(component string) time.Duration {
	if component != kubeinit.APIServer {
		return 30 * time.Second
	}
	manifest, _ := podmanifest.Read(r.Host, component)
	grace := 5 * time.Second
	for _, flag := range []string{"shutdown-delay-duration", "shutdown-watch-termination-grace-period"} {
		asked, _ := time.ParseDuration(podmanifest.Flag(manifest, flag))
		grace += asked
	}
	return min(grace, 90*time.Second)
}
