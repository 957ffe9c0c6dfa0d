// Package certs holds the commands that check, renew, request and rotate certificates.
package certs

import (
	"cmp"
	"context"
	"slices"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/configfile"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/nodeconfig"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/reset"
	"github.com/kubeinit/kubeinit/app/phases/uploadconfig"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// Source says where the commands that act on existing certificates find the configuration.
type Source struct {
	// File has any flags laid over it. Unless it is FromFile, the cluster's stored configuration is used.
	File     *config.File
	FromFile bool
	// CertDirGiven means that the user named the certificates directory, so the host is not treated as a worker.
	CertDirGiven bool
	// Kubeconfig reaches the cluster.
	Kubeconfig string
}

// loadConfig returns the file's configuration, or else the cluster's.
// If neither is available, known is false and cfg has the defaults, completed from this node's own files.
func loadConfig(ctx context.Context, sys *node.System, source Source) (cfg *kubeinit.ClusterRuntimeConfig, known bool, err error) {
	file := source.File
	if cfg, err = nodeconfig.FromHost(ctx, sys.Host); err != nil || isWorker(sys, source) {
		return cfg, false, err
	}
	if known = source.FromFile; !known {
		asked, cancel := context.WithTimeout(ctx, node.QuickTimeout)
		defer cancel()
		env := sys.Real(0)
		stored, err := uploadconfig.FetchCluster(asked, env.Cluster(node.Access{Path: source.Kubeconfig, Balanced: true}))
		if known = err == nil; !known {
			event.Warn(ctx, "the cluster's configuration cannot be read, so the defaults apply: %v", err)
			stored = v1beta4.ClusterConfiguration{CertificatesDir: reset.CertificatesDirInUse(sys.Host), Etcd: cfg.Cluster.Etcd}
		}
		stored.CertificatesDir = cmp.Or(file.Cluster.CertificatesDir, stored.CertificatesDir)
		file.Cluster = stored
	}
	if err := configfile.Check(ctx, file, v1beta4.KindCluster); err != nil {
		return nil, false, err
	}
	config.Normalise(&file.Cluster)
	cfg.Cluster = file.Cluster
	// Otherwise a mistyped directory would pass for that of an external CA.
	if !slices.ContainsFunc(certs.Table(), func(c certs.Cert) bool { return sys.Host.Exists(cfg.CertPath(c.File + ".crt")) }) {
		return nil, false, errNoCertificates(cfg)
	}
	return cfg, known, nil
}

// isWorker reports whether the certificates in question are only a kubelet's.
func isWorker(sys *node.System, source Source) bool {
	state, _ := nodestate.Classify(sys.Host)
	return state.Stage != nodestate.Fresh && state.Joined && !state.ControlPlane && !source.CertDirGiven && !sys.Host.Exists(kubeinit.AdminKubeconfig)
}

func errNoCertificates(cfg *kubeinit.ClusterRuntimeConfig) error {
	return failure.New(output.ReasonNotAControlPlane, cfg.Cluster.CertificatesDir+" holds none of a control plane's certificates",
		"run this on a control plane, or name the directory with --cert-dir")
}
