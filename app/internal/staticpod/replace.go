// Package staticpod is the one way to change a running component: keep its old files, write the new
// ones, wait for it to be healthy, and put the old ones back if it is not.
package staticpod

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"time"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/journal"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/phases/health"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	etcdutil "github.com/kubeinit/kubeinit/app/util/etcd"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

const savedVersion = 1

// Replacer changes the components of one node.
type Replacer struct {
	Host   *host.Host
	Config *kubeinit.ClusterRuntimeConfig
	// Cluster holds the Lease that a control plane acquires before a restart. It is nil where the cluster is down.
	Cluster *kube.Cluster
	Dial    etcdutil.Dialer
	// Timeout bounds the wait for one component.
	Timeout time.Duration
	// Only, if set, lists the files whose change requires a restart. Otherwise every file that a flag names does.
	Only []string
	// formerLeader is the identity under which the controller manager that is being replaced holds its Lease, if it does.
	formerLeader string
}

// Change writes a component's files. It is also run on a dry-run host, to learn whether it would change any.
type Change func(ctx context.Context, h *host.Host) error

// rolledBack is the error of a change that was undone. The component runs as it did before.
type rolledBack struct {
	Component string
	Cause     error
}

func (e *rolledBack) Error() string {
	return fmt.Sprintf("%v\nSo the change to %s was rolled back, and it runs as before", e.Cause, e.Component)
}

func (e *rolledBack) Unwrap() error { return e.Cause }

// nothingToRollBack is the failure of a component whose settings have not changed.
type nothingToRollBack struct{ error }

func (e *nothingToRollBack) Unwrap() error { return e.error }

// subject is a component, with the functions that save and restore its settings for a rollback.
type subject struct {
	name  string
	read  func(context.Context) (map[string]string, error)
	write func(context.Context, map[string]string) error
	// start has the component run with its present settings, and waits until it is healthy.
	start func(context.Context) error
	// savedApart, if set, is a file that write may use, and that is too large to be among the saved settings.
	savedApart string
}

// saved is a file in nodestate.RollbackDir. It exists from before a change until that is known to be good or undone.
type saved struct {
	Version  int               `json:"version"`
	Settings map[string]string `json:"settings"`
}

func savedPath(name string) string { return path.Join(nodestate.RollbackDir, name+".json") }

// attempt saves a component's settings, applies change, restarts the component, and rolls back if that fails.
// It keeps settings that an interrupted attempt has saved, since those are the last known to work.
func (r Replacer) attempt(ctx context.Context, s subject, change func(context.Context) error) error {
	if err := r.save(ctx, s); err != nil {
		return err
	}
	if err := change(ctx); err != nil {
		return err
	}
	event.Act(ctx, "restart %s", s.name)
	return r.finishOrRollBack(ctx, s, s.start(ctx))
}

func (r Replacer) save(ctx context.Context, s subject) error {
	if r.Host.Exists(savedPath(s.name)) {
		return nil
	}
	settings, err := s.read(ctx)
	if err != nil {
		return err
	}
	data, err := json.Marshal(saved{savedVersion, settings})
	if err != nil {
		return err
	}
	return r.Host.Files.WriteFile(savedPath(s.name), data, 0o600)
}

// finishOrRollBack keeps the present settings, or after a failure puts the saved ones back.
func (r Replacer) finishOrRollBack(ctx context.Context, s subject, failure error) error {
	// After an interruption nothing is known of the change, unless the component has already failed.
	if ctx.Err() != nil && !errors.As(failure, new(*health.Failure)) {
		return context.Cause(ctx)
	}
	if failure != nil {
		restored, err := r.restore(ctx, s)
		if err != nil {
			return fmt.Errorf("%w\nRestoring the previous settings also failed: %w", failure, err)
		}
		if restored {
			failure = &rolledBack{Component: s.name, Cause: failure}
		} else {
			failure = &nothingToRollBack{failure}
		}
	}
	if s.savedApart != "" {
		if err := r.Host.Remove(event.Quiet(ctx), s.savedApart); err != nil {
			return err
		}
	}
	return cmp.Or(r.Host.Remove(event.Quiet(ctx), savedPath(s.name)), failure)
}

// restore writes the saved settings back and restarts the component. It reports whether there was anything to restore.
// An interruption does not stop the write.
func (r Replacer) restore(ctx context.Context, s subject) (restored bool, err error) {
	data, err := r.Host.Files.ReadFile(savedPath(s.name))
	if err != nil {
		return false, err
	}
	var old saved
	if err := json.Unmarshal(data, &old); err != nil || old.Version != savedVersion {
		return false, fmt.Errorf("%s is damaged, or a later release wrote it", savedPath(s.name))
	}
	uninterrupted := event.Quiet(context.WithoutCancel(ctx))
	tried, err := s.read(uninterrupted)
	// A static pod with unchanged settings can be left, since its files show when a restart is due. For other components only the saved file does.
	if err != nil || maps.EqualFunc(tried, old.Settings, podmanifest.SameButForRewrite) && slices.Contains(kubeinit.StaticPods(), s.name) {
		return false, err
	}
	event.Act(ctx, "restore the previous settings of %s", s.name)
	if err := s.write(uninterrupted, old.Settings); err != nil {
		return true, err
	}
	if err := nodestate.SetUpgradeBackup(ctx, r.Host, ""); err != nil {
		return true, err
	}
	if err = s.start(ctx); err != nil && s.name == kubeinit.Etcd && ctx.Err() == nil {
		// A newer etcd that has run may have left data that only it can read.
		event.Act(ctx, "continue with the new settings of %s", s.name)
		return true, errors.Join(err, s.write(uninterrupted, tried))
	}
	return true, err
}

// reconnectTimeout is how long an API server may take to use etcd again after a long outage. It has a connection
// for each resource, each with a backoff of its own, and a plan does not repeat a request that has failed.
const reconnectTimeout = time.Minute

// Settle finishes or rolls back the changes that an interrupted run left unfinished. It needs the cluster only
// for kube-proxy, which comes last. A change that it has to undo draws a warning.
func (r Replacer) Settle(ctx context.Context) error {
	subjects := []subject{r.kubelet()}
	for _, component := range kubeinit.StaticPods() {
		subjects = append(subjects, r.pod(component))
	}
	if r.Cluster != nil {
		subjects = append(subjects, r.kubeProxy())
	}
	leaseTimeout := 3 * time.Second
	for _, s := range subjects {
		if !r.Host.Exists(savedPath(s.name)) {
			continue
		}
		event.Act(ctx, "finish the interrupted change to %s", s.name)
		err := r.finishOrRollBack(ctx, s, r.resume(ctx, s))
		// The command that follows may be the one that fixes the component.
		if ctx.Err() == nil && (errors.As(err, new(*rolledBack)) || errors.As(err, new(*nothingToRollBack))) {
			event.Warn(ctx, "%v", err)
		} else if err != nil {
			return err
		} else if server, _ := r.watch().Running(ctx, kubeinit.APIServer); s.name == kubeinit.Etcd && server != nil {
			leaseTimeout = reconnectTimeout
		}
	}
	if r.Cluster != nil && r.Config.IsControlPlane() {
		// A Lease that a killed run held expires by itself, if this fails.
		asked, cancel := context.WithTimeout(ctx, leaseTimeout)
		defer cancel()
		_ = r.restartLock("").End(event.Silent(asked), r.Cluster)
	}
	return nil
}

// resume starts a component whose change was interrupted. It fails at once for a pod that has been crashing, whose next start may be minutes away.
func (r Replacer) resume(ctx context.Context, s subject) error {
	if slices.Contains(kubeinit.StaticPods(), s.name) {
		if failure, crashed := errors.AsType[*health.Failure](r.watch().Diagnose(ctx, s.name)); crashed && failure.Permanent {
			return failure
		}
	}
	// Roll back a new binary: without the cluster it is unknown whether it makes the Node Ready, and finishing would delete the previous one.
	if s.savedApart != "" && r.Host.Exists(s.savedApart) {
		return errors.New("the new kubelet had not been seen to work")
	}
	return s.start(ctx)
}

func (r Replacer) watch() *health.Watch { return health.NewWatch(r.Host, r.Config) }

// changes reports whether change would alter anything.
func (r Replacer) changes(ctx context.Context, change Change) (bool, error) {
	entries, err := journal.Collect(event.Silent(ctx), func(ctx context.Context) error { return change(ctx, r.Host.Plan()) })
	return slices.ContainsFunc(entries, journal.IsChange), err
}

// onFiles returns a subject whose settings are files, by their paths.
func (r Replacer) onFiles(name string, start func(context.Context) error, paths func() []string) subject {
	return subject{
		name: name, start: start,
		read: func(context.Context) (map[string]string, error) {
			files := map[string]string{}
			for _, path := range paths() {
				data, err := r.Host.Read(path)
				if err != nil {
					return nil, err
				}
				if data != nil {
					files[path] = string(data)
				}
			}
			return files, nil
		},
		write: func(ctx context.Context, files map[string]string) error {
			// Restore as many files as possible despite errors, since the component is already failing.
			var problems []error
			for _, path := range paths() {
				mode, _ := r.Host.Files.Mode(path)
				if data, existed := files[path]; existed {
					problems = append(problems, r.Host.EnsureFile(ctx, host.File{Path: path, Data: []byte(data), Mode: cmp.Or(mode.Perm(), 0o600), Secret: true}))
				} else {
					problems = append(problems, r.Host.Remove(ctx, path))
				}
			}
			return errors.Join(problems...)
		},
	}
}
