// Package etcdrestore makes etcd's data from a snapshot. It is a package of its own because it brings in much of etcd's server.
package etcdrestore

import (
	"go.etcd.io/etcd/etcdutl/v3/snapshot"
	"go.uber.org/zap"

	"github.com/kubeinit/kubeinit/app/util/etcd"
)

// Restore is the etcd.Restorer of real hosts.
func Restore(r etcd.Restoration) error {
	return snapshot.NewV3(zap.NewNop()).Restore(snapshot.RestoreConfig{
		SnapshotPath: r.Snapshot, OutputDataDir: r.Dir, Name: r.Name, PeerURLs: []string{r.PeerURL},
		InitialCluster: r.Name + "=" + r.PeerURL, InitialClusterToken: r.Token,
		RevisionBump: r.Bump, MarkCompacted: true,
	})
}
