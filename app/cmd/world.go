package cmd

import (
	"fmt"
	"os"
	"time"

	"github.com/gofrs/flock"
	"github.com/spf13/cobra"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/kubeinit/kubeinit/app/util/etcd"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// world is what phases act on, in its real or its planning form. This is the one place that chooses.
type world struct {
	host        *host.Host
	dialEtcd    etcd.Dialer
	restoreEtcd etcd.Restorer
	connect     func(load kube.Loader) *kube.Cluster
	planning    bool
}

// realWorld repeats requests to the API server for as long as patience.
func (p *program) realWorld(patience time.Duration) world {
	return world{host: p.host, dialEtcd: p.dialEtcd, restoreEtcd: p.restoreEtcd, connect: func(load kube.Loader) *kube.Cluster {
		return &kube.Cluster{Store: p.store(kube.NewFactory(load), patience)}
	}}
}

// planWorld reads through to the real one and changes nothing. A new cluster is known to be empty, and is not asked.
func (p *program) planWorld(newCluster bool) world {
	plan := &kube.Plan{}
	return world{host: p.host.Plan(), dialEtcd: etcd.Plan(p.dialEtcd), planning: true, connect: func(load kube.Loader) *kube.Cluster {
		if newCluster {
			return &kube.Cluster{Store: plan.Over(nil)}
		}
		return &kube.Cluster{Store: plan.Over(p.store(kube.NewFactory(load), 0))}
	}}
}

func (p *program) world(dryRun bool, patience time.Duration) world {
	if dryRun {
		p.reporter.Plan()
		return p.planWorld(false)
	}
	return p.realWorld(patience)
}

// kubeconfigAt loads a kubeconfig when it is first needed, so an earlier phase may write it.
func (w world) kubeconfigAt(path string) kube.Loader {
	return func() (*clientcmdapi.Config, error) { return kube.ReadKubeconfig(w.host.Files.ReadFile, path) }
}

// kubeconfigFor is kubeconfigAt with another host:port for its server.
func (w world) kubeconfigFor(path, endpoint string) kube.Loader {
	return func() (*clientcmdapi.Config, error) {
		config, err := w.kubeconfigAt(path)()
		if err == nil {
			cluster, _ := kube.Current(config)
			cluster.Server = "https://" + endpoint
		}
		return config, err
	}
}

// lock keeps other runs off this host until the returned function is called or the process ends.
// A run that is not root takes none: it cannot write what the lock protects.
func (p *program) lock(command string) (unlock func(), err error) {
	if !p.host.Machine.Privileged() || !p.host.Exists("/run") {
		return func() {}, nil
	}
	lock := flock.New(p.lockPath)
	locked, err := lock.TryLock()
	if err != nil {
		return nil, fmt.Errorf("lock this host: %w", err)
	}
	if !locked {
		// The holder writes its name just after it takes the lock.
		time.Sleep(50 * time.Millisecond)
		holder, _ := os.ReadFile(p.lockPath)
		return nil, fmt.Errorf("another run is changing this host: %s; wait for it to end", holder)
	}
	// The command's name alone: its arguments may hold a token.
	_ = os.WriteFile(p.lockPath, fmt.Appendf(nil, "`%s` (pid %d), since %s", command, os.Getpid(), time.Now().Format(time.TimeOnly)), 0o600)
	return func() { _ = lock.Unlock() }, nil
}

// lockUnless is lock for a command that may be a dry run.
func (p *program) lockUnless(dryRun bool, command *cobra.Command) (unlock func(), err error) {
	if dryRun {
		return func() {}, nil
	}
	return p.lock(command.CommandPath())
}
