// Package etcdrestore makes etcd's data from a snapshot. It is a package of its own because it brings in much of etcd's server.
package etcdrestore

import (
	"runtime/debug"

	"go.etcd.io/etcd/etcdutl/v3/snapshot"
	"go.uber.org/zap"

	"github.com/kubeinit/kubeinit/app/util/etcd"
)

// Restore is the etcd.Restorer of real hosts.
func Restore(r etcd.Restoration) error {
	// Each time that the database is opened, bbolt indexes all its pages. That garbage is not to pile up.
	defer debug.SetGCPercent(debug.SetGCPercent(5))
	return snapshot.NewV3(zap.NewNop()).Restore(snapshot.RestoreConfig{
		SnapshotPath: r.Snapshot, OutputDataDir: r.Dir, Name: r.Name, PeerURLs: []string{r.PeerURL},
		InitialCluster: r.Name + "=" + r.PeerURL, InitialClusterToken: r.Token,
		RevisionBump: r.Bump, MarkCompacted: true,
	})
}
