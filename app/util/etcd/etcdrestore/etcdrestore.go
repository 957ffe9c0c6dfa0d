// Package etcdrestore makes etcd's data from a snapshot. It is a package of its own because it brings in much of etcd's server.
package etcdrestore

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"io"
	"os"
	"path/filepath"

	bolt "go.etcd.io/bbolt"
	"go.etcd.io/etcd/etcdutl/v3/snapshot"
	"go.etcd.io/etcd/server/v3/storage/datadir"
	"go.etcd.io/etcd/server/v3/storage/schema"
	"go.uber.org/zap"

	"github.com/kubeinit/kubeinit/app/util/etcd"
)

// batchBytes bounds a transaction, which bbolt holds in memory.
const batchBytes = 256 << 10

// Restore is the etcd.Restorer of real hosts. It leaves a small file beside the snapshot.
//
// etcdutl keeps an index of a database's every page in memory. So it is given an outline, which has
// only the last of the revisions, and the others are copied into its result.
func Restore(r etcd.Restoration) error {
	if err := verify(r.Snapshot); err != nil {
		return err
	}
	source, err := bolt.Open(r.Snapshot, 0, &bolt.Options{ReadOnly: true})
	if err != nil {
		return err
	}
	return errors.Join(source.View(func(tx *bolt.Tx) error {
		revisions := tx.Bucket(schema.Key.Name())
		if revisions == nil {
			return errors.New("the snapshot is not one of etcd's")
		}
		outline := filepath.Join(filepath.Dir(r.Snapshot), "outline.db")
		if err := writeOutline(outline, tx); err != nil {
			return err
		}
		config := restoreConfig(r)
		config.SnapshotPath, config.SkipHashCheck = outline, true
		if err := snapshot.NewV3(zap.NewNop()).Restore(config); err != nil {
			return err
		}
		return update(datadir.ToBackendFileName(r.Dir), func(db *bolt.DB) error {
			cursor := revisions.Cursor()
			return copyBucket(db, schema.Key.Name(), cursor.First, cursor.Next)
		})
	}), source.Close())
}

func restoreConfig(r etcd.Restoration) snapshot.RestoreConfig {
	return snapshot.RestoreConfig{
		SnapshotPath: r.Snapshot, OutputDataDir: r.Dir, Name: r.Name, PeerURLs: []string{r.PeerURL},
		InitialCluster: r.Name + "=" + r.PeerURL, InitialClusterToken: r.Token,
		RevisionBump: r.Bump, MarkCompacted: true,
	}
}

// verify holds a snapshot to the checksum that it ends with.
func verify(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	hash := sha256.New()
	if _, err := io.CopyN(hash, file, info.Size()-sha256.Size); err != nil {
		return err
	}
	sum, err := io.ReadAll(file)
	if err == nil && !bytes.Equal(sum, hash.Sum(nil)) {
		err = errors.New("the snapshot does not match its checksum")
	}
	return err
}

func writeOutline(path string, source *bolt.Tx) error {
	return update(path, func(db *bolt.DB) error {
		return source.ForEach(func(name []byte, bucket *bolt.Bucket) error {
			cursor := bucket.Cursor()
			if bytes.Equal(name, schema.Key.Name()) {
				return copyBucket(db, name, cursor.Last, cursor.Next)
			}
			return copyBucket(db, name, cursor.First, cursor.Next)
		})
	})
}

// update changes a database, and syncs it once at the end.
func update(path string, change func(*bolt.DB) error) error {
	db, err := bolt.Open(path, 0o600, &bolt.Options{NoSync: true, NoGrowSync: true})
	if err != nil {
		return err
	}
	return errors.Join(change(db), db.Sync(), db.Close())
}

// copyBucket makes a bucket if need be, and puts a cursor's entries in it. etcd nests no buckets.
func copyBucket(db *bolt.DB, name []byte, first, next func() (key, value []byte)) error {
	key, value := first()
	for {
		err := db.Update(func(tx *bolt.Tx) error {
			bucket, err := tx.CreateBucketIfNotExists(name)
			if err != nil {
				return err
			}
			// The keys come in order, so pages can be filled as etcd's own defragmentation does.
			bucket.FillPercent = 0.9
			for size := 0; key != nil && size < batchBytes; key, value = next() {
				if err := bucket.Put(key, value); err != nil {
					return err
				}
				size += len(key) + len(value)
			}
			return nil
		})
		if err != nil || key == nil {
			return err
		}
	}
}
