// Package nodestate tells what a host already is, from the host itself and from one small record
// of what cannot be read back.
package nodestate

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// RecordPath is where the record is kept.
const RecordPath = "/var/lib/kubeinit/node.json"

// RollbackDir holds the files of each component that is being replaced, as they were.
const RollbackDir = "/var/lib/kubeinit/rollback"

const recordVersion = 1

// The commands that can leave a host unfinished.
const (
	Init      = "init"
	Join      = "join"
	Reset     = "reset"
	Restore   = "backup restore"
	Readdress = "node readdress"
)

// Record holds no secret. docs/reference/stored-formats.md describes its format.
type Record struct {
	Version int `json:"version"`
	// Unfinished names the command that began on this host and has not yet succeeded.
	Unfinished string `json:"unfinished,omitempty"`
	// Inputs are this node's own, which the cluster's stored configuration lacks.
	Inputs Inputs `json:"inputs,omitzero"`
	// KubeletHash is a hash of the kubelet's inputs as they were when it last started.
	KubeletHash string `json:"kubeletHash,omitempty"`
	// EtcdDataDir is recorded by a reset before it removes the manifest that names the directory.
	EtcdDataDir string `json:"etcdDataDir,omitempty"`
	// Recovery is kept by an unfinished Restore or Readdress.
	Recovery Recovery `json:"recovery,omitzero"`
	// UpgradeBackup is the archive that an upgrade has made, until that attempt succeeds, fails or is rolled back.
	UpgradeBackup string `json:"upgradeBackup,omitempty"`
	// UpgradeTarget is the version to which a control plane is being upgraded. It is kept until an upgrade succeeds.
	UpgradeTarget string `json:"upgradeTarget,omitempty"`
}

// Recovery is what a recovery has read from files that it then replaces.
type Recovery struct {
	// Aside is the directory that holds the replaced files.
	Aside string `json:"aside,omitempty"`
	// Node and Address are what the node is to become.
	Node    string `json:"node,omitempty"`
	Address string `json:"address,omitempty"`
	// FormerAddress and FormerEndpoint are those that a readdress moves from, and Endpoint the one that the user has named.
	FormerAddress  string `json:"formerAddress,omitempty"`
	FormerEndpoint string `json:"formerEndpoint,omitempty"`
	Endpoint       string `json:"endpoint,omitempty"`
	// Abandoned lists the targets that a readdress has given up for another, as ADDRESS=ENDPOINT with spaces between.
	Abandoned string `json:"abandoned,omitempty"`
	// Restored is the digest of the backup whose data is in etcd's directory.
	Restored string `json:"restored,omitempty"`
}

// Inputs are the settings that were given to this node alone.
type Inputs struct {
	PatchesDir string   `json:"patchesDir,omitempty"`
	SkipPhases []string `json:"skipPhases,omitempty"`
}

// ReadRecord returns the record, which is empty if the host has none.
func ReadRecord(h *host.Host) (Record, error) {
	data, err := h.Read(RecordPath)
	if err != nil || data == nil {
		return Record{}, err
	}
	// The version is read even if another field has a type that this release does not expect.
	var record Record
	err = json.Unmarshal(data, &record)
	if record.Version > recordVersion {
		return Record{}, fmt.Errorf("%s has format %d, and this release reads format %d; use the release that wrote it", RecordPath, record.Version, recordVersion)
	}
	if err == nil && record.Version != recordVersion {
		err = errors.New("it names no format")
	}
	if err != nil {
		return Record{}, fmt.Errorf("%s is damaged; remove it, and the host's state is inferred: %w", RecordPath, err)
	}
	return record, nil
}

// UpdateRecord changes the record. It is bookkeeping, and reports no change.
func UpdateRecord(ctx context.Context, h *host.Host, change func(*Record)) error {
	record, err := ReadRecord(h)
	if err != nil {
		return err
	}
	record.Version = recordVersion
	change(&record)
	data, err := json.MarshalIndent(record, "", "  ")
	if err != nil {
		return err
	}
	return h.EnsureFile(event.Quiet(ctx), host.File{Path: RecordPath, Data: append(data, '\n'), Mode: 0o644})
}

// SetUpgradeBackup records the archive of the upgrade that is under way, or with "" that there is none.
func SetUpgradeBackup(ctx context.Context, h *host.Host, path string) error {
	if record, err := ReadRecord(h); err != nil || record.UpgradeBackup == path {
		return err
	}
	return UpdateRecord(ctx, h, func(record *Record) { record.UpgradeBackup = path })
}
