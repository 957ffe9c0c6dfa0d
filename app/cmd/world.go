package cmd

import (
	"slices"
	"time"

	"github.com/spf13/cobra"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/kubeinit/kubeinit/app/cmd/internal/readguard"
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
		p.dryRun = true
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

// guardReads stops the run at a failed read of the disk, but for the commands that must work on a broken host.
func (p *program) guardReads(command *cobra.Command) {
	for ; command != nil; command = command.Parent() {
		if slices.Contains(names{"reset", "doctor", "agent", "check-expiration"}, command.Name()) && command.Parent().Name() != "phase" {
			return
		}
	}
	guarded := *p.host
	guarded.Files = readguard.Watch(guarded.Files, p.stop)
	p.host = &guarded
}
