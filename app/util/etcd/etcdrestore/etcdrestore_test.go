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
	"go.etcd.io/etcd/server/v3/lease"
	"go.etcd.io/etcd/server/v3/storage/backend"
	"go.etcd.io/etcd/server/v3/storage/datadir"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
	"go.etcd.io/etcd/server/v3/storage/schema"
	"go.uber.org/zap"

	"github.com/kubeinit/kubeinit/app/internal/expect"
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

func contents(t *testing.T, path string) map[string]map[string]string {
	t.Helper()
	db, err := bolt.Open(path, 0, &bolt.Options{ReadOnly: true})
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

func TestRestoreKeepsEveryRevisionAndAddsTheBump(t *testing.T) {
	for _, keys := range []int{0, 1, 1000} {
		r := restoration(t, keys)
		want, latest := contents(t, r.Snapshot)["key"], int64(0)
		for revision := range want {
			latest = max(latest, mvcc.BytesToRev([]byte(revision)).Main)
		}
		bumped := string(mvcc.RevToBytes(mvcc.Revision{Main: latest + int64(r.Bump)}, mvcc.NewRevBytes()))
		want[bumped] = ""
		expect.NoError(t, Restore(r))
		got := contents(t, datadir.ToBackendFileName(r.Dir))
		if diff := cmp.Diff(want, got["key"]); diff != "" || len(got["key"]) <= keys {
			t.Errorf("%d keys give %d revisions, and differ:\n%s", keys, len(got["key"]), diff)
		}
		expect.Equal(t, got["meta"][string(schema.ScheduledCompactKeyName)], bumped)
		expect.Equal(t, len(got["members"]), 1)
	}
}

func TestDamagedSnapshotIsRefused(t *testing.T) {
	for name, c := range map[string]struct {
		damage func([]byte) []byte
		want   string
	}{
		"empty":                   {func([]byte) []byte { return nil }, "etcd.db"},
		"shorter than a checksum": {func(data []byte) []byte { return data[:10] }, "etcd.db"},
		"cut short":               {func(data []byte) []byte { return data[:8192] }, "missing hash"},
		"one bit changed":         {func(data []byte) []byte { data[9000] ^= 1; return data }, "expected sha256"},
		"no database": {func([]byte) []byte {
			data := make([]byte, 8192)
			sum := sha256.Sum256(data)
			return append(data, sum[:]...)
		}, "failed to open database"},
	} {
		t.Run(name, func(t *testing.T) {
			r := restoration(t, 10)
			data, err := os.ReadFile(r.Snapshot)
			expect.NoError(t, err)
			expect.NoError(t, os.WriteFile(r.Snapshot, c.damage(data), 0o600))
			expect.Error(t, Restore(r), c.want)
		})
	}
}
