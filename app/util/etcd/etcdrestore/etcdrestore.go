// Package etcdrestore makes etcd's data from a snapshot. It is a package of its own because it brings in much of etcd's server.
package etcdrestore

import (
	"fmt"
	"os"

	"go.etcd.io/etcd/etcdutl/v3/snapshot"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/kubeinit/kubeinit/app/util/etcd"
)

// Restore is the etcd.Restorer of real hosts. It refuses a snapshot that does not match the checksum at its end.
func Restore(r etcd.Restoration) (err error) {
	// etcdutl panics on a file that is no database.
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("etcd cannot restore %s: %v", r.Snapshot, cause)
		}
	}()
	// It exits if a commit fails, and only its log says why.
	fatal := zapcore.NewCore(zapcore.NewConsoleEncoder(zapcore.EncoderConfig{MessageKey: "message"}), os.Stderr, zap.FatalLevel)
	return snapshot.NewV3(zap.New(fatal)).Restore(snapshot.RestoreConfig{
		SnapshotPath: r.Snapshot, OutputDataDir: r.Dir, Name: r.Name, PeerURLs: []string{r.PeerURL},
		InitialCluster: r.Name + "=" + r.PeerURL, InitialClusterToken: r.Token,
		RevisionBump: r.Bump, MarkCompacted: true,
	})
}
