package etcdrestore

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	bolt "go.etcd.io/bbolt"
	"go.etcd.io/etcd/etcdutl/v3/snapshot"
	"go.etcd.io/etcd/server/v3/lease"
	"go.etcd.io/etcd/server/v3/storage/backend"
	"go.etcd.io/etcd/server/v3/storage/datadir"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
	"go.etcd.io/etcd/server/v3/storage/schema"
	"go.uber.org/zap"

	"github.com/kubeinit/kubeinit/app/util/etcd"
)

// restoration has a snapshot that etcd's own store has written. With any keys, the last change is a deletion.
func restoration(t *testing.T, keys int) etcd.Restoration {
	t.Helper()
	dir, log := t.TempDir(), zap.NewNop()
	path := filepath.Join(dir, "etcd.db")
	db := backend.NewDefaultBackend(log, path)
	schema.NewMembershipBackend(log, db).MustCreateBackendBuckets()
	store := mvcc.NewStore(log, db, &lease.FakeLessor{}, mvcc.StoreConfig{})
	for i := range keys {
		store.Put(fmt.Appendf(nil, "/key/%d", i), []byte(strings.Repeat("v", i*7)), lease.NoLease)
	}
	store.DeleteRange([]byte("/key/0"), nil)
	store.Commit()
	err := errors.Join(store.Close(), db.Close())
	data, unread := os.ReadFile(path)
	sum := sha256.Sum256(data)
	if err := errors.Join(err, unread, os.WriteFile(path, append(data, sum[:]...), 0o600)); err != nil {
		t.Fatal(err)
	}
	return etcd.Restoration{Snapshot: path, Dir: filepath.Join(dir, "data"), Name: "n1", PeerURL: "https://192.0.2.11:2380", Token: "new", Bump: 1000}
}

func contents(t *testing.T, dir string) map[string]map[string]string {
	t.Helper()
	db, err := bolt.Open(datadir.ToBackendFileName(dir), 0, &bolt.Options{ReadOnly: true})
	if err != nil {
		t.Fatal(err)
	}
	buckets := map[string]map[string]string{}
	err = db.View(func(tx *bolt.Tx) error {
		for err := range tx.Check() {
			t.Error(err)
		}
		return tx.ForEach(func(name []byte, bucket *bolt.Bucket) error {
			buckets[string(name)] = map[string]string{}
			return bucket.ForEach(func(key, value []byte) error {
				buckets[string(name)][string(key)] = string(value)
				return nil
			})
		})
	})
	if err := errors.Join(err, db.Close()); err != nil {
		t.Fatal(err)
	}
	return buckets
}

func TestRestoreGivesWhatEtcdutlGives(t *testing.T) {
	for _, keys := range []int{0, 1, 1000} {
		r := restoration(t, keys)
		reference := restoreConfig(r)
		reference.OutputDataDir = t.TempDir()
		if err := errors.Join(Restore(r), snapshot.NewV3(zap.NewNop()).Restore(reference)); err != nil {
			t.Fatal(err)
		}
		got := contents(t, r.Dir)
		if diff := cmp.Diff(contents(t, reference.OutputDataDir), got); diff != "" || len(got["key"]) <= keys {
			t.Errorf("%d keys give %d revisions, and differ:\n%s", keys, len(got["key"]), diff)
		}
	}
}

func TestDamagedSnapshotIsRefused(t *testing.T) {
	for _, size := range []int64{0, 10, 8192} {
		r := restoration(t, 10)
		if err := os.Truncate(r.Snapshot, size); err != nil {
			t.Fatal(err)
		}
		if err := Restore(r); err == nil || !strings.Contains(err.Error(), "checksum") {
			t.Errorf("cut to %d bytes, it gives %v", size, err)
		}
	}
}
