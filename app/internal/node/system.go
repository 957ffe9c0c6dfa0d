// Package node opens this host for an operation: its lock, its record, its kubeconfig and its cluster's stored
// configuration, for a real run or a dry run.
package node

import (
	"time"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	etcdutil "github.com/kubeinit/kubeinit/app/util/etcd"
	"github.com/kubeinit/kubeinit/app/util/etcd/etcdrestore"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

const (
	// QuickTimeout is for a command that must work while the cluster is down, such as after its certificates have expired.
	QuickTimeout = 3 * time.Second
	// InteractiveTimeout is how long a command that a person is waiting on retries a silent API server.
	InteractiveTimeout = 10 * time.Second
)

// DefaultTimeouts returns the timeouts of a configuration that sets none.
func DefaultTimeouts() *v1beta4.Timeouts { return (*v1beta4.Timeouts)(nil).WithDefaults() }

// System is this host and its connections to the API server and etcd. Tests replace its parts to inject failures.
type System struct {
	Host        *host.Host
	Store       func(factory *kube.Factory, timeout time.Duration) kube.Store
	DialEtcd    etcdutil.Dialer
	RestoreEtcd etcdutil.Restorer
	LockPath    string
	// Command is recorded as the holder of the lock. It leaves out the arguments, which may contain a token.
	Command string
	// Scheduled marks a command that a timer runs, which then waits for the lock.
	Scheduled bool
	// Serial runs one phase at a time.
	Serial bool
	// LiveProgress delivers events as they happen, and not in the order of a serial run.
	LiveProgress bool
}

// Local returns the machine that this process runs on.
func Local() *System {
	return &System{Host: host.Real(), Store: (*kube.Factory).Store, DialEtcd: etcdutil.Dial, RestoreEtcd: etcdrestore.Restore, LockPath: "/run/kubeinit.lock"}
}

// Environment is what phases act on: the System itself, or a dry run that reads it and keeps its writes in memory.
type Environment struct {
	Host        *host.Host
	DialEtcd    etcdutil.Dialer
	RestoreEtcd etcdutil.Restorer
	Connect     func(load kube.Loader) *kube.Cluster
	DryRun      bool
}

// Real returns the environment that makes changes. It retries requests to the API server until the timeout.
func (s *System) Real(timeout time.Duration) Environment {
	return Environment{Host: s.Host, DialEtcd: s.DialEtcd, RestoreEtcd: s.RestoreEtcd, Connect: func(load kube.Loader) *kube.Cluster {
		return &kube.Cluster{Store: s.Store(kube.NewFactory(load), timeout)}
	}}
}

// DryRun returns a new environment that changes nothing.
func (s *System) DryRun() Environment {
	return s.dryRun(func(load kube.Loader) kube.Store { return s.Store(kube.NewFactory(load), 0) })
}

// DryRunOnNewCluster is DryRun for a cluster that is known to be empty, and is not asked.
func (s *System) DryRunOnNewCluster() Environment {
	return s.dryRun(func(kube.Loader) kube.Store { return nil })
}

func (s *System) dryRun(live func(kube.Loader) kube.Store) Environment {
	writes := &kube.Plan{}
	return Environment{Host: s.Host.Plan(), DialEtcd: etcdutil.Plan(s.DialEtcd), DryRun: true, Connect: func(load kube.Loader) *kube.Cluster {
		return &kube.Cluster{Store: writes.Over(live(load))}
	}}
}

// PreviousFilesDir names a new directory for the files that an operation replaces.
func PreviousFilesDir(h *host.Host, what string) string {
	return kubeinit.TmpDir + "/kubeinit-" + what + "-" + h.Timestamp()
}
