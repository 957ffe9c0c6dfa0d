// Package backup saves a control plane to one archive, and restores it. docs/reference/stored-formats.md describes the format.
package backup

import (
	"archive/tar"
	"bufio"
	"compress/gzip"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"hash"
	"io"
	"io/fs"
	"time"

	"filippo.io/age"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/phases/timer"
	"github.com/kubeinit/kubeinit/app/util/host"
)

const formatVersion = 1

// The entries of an archive, in their order.
const (
	indexEntry    = "backup.json"
	configEntry   = "config.yaml"
	filesPrefix   = "files"
	patchesPrefix = "patches/"
	snapshotEntry = "etcd.db"
	sumsEntry     = "SHA256SUMS"
)

// The size limits for everything but the snapshot. Those entries are held in memory.
const (
	maxEntries  = 1000
	maxFileSize = 8 << 20
	maxTotal    = 32 << 20
	// maxOtherManifests fits, in base64, in the tenth of maxTotal that is left for the index.
	maxOtherManifests = 1 << 20
)

// Index is an archive's metadata.
type Index struct {
	Version           int       `json:"version"`
	Created           time.Time `json:"created"`
	KubernetesVersion string    `json:"kubernetesVersion"`
	// EtcdTag is that of the etcd that made the snapshot, and empty if etcd is external.
	EtcdTag string `json:"etcdTag,omitempty"`
	// Node, Address, Port and KubeletArgs are those of the control plane that was saved.
	Node        string        `json:"node"`
	Address     string        `json:"address"`
	Port        int32         `json:"port"`
	KubeletArgs []v1beta4.Arg `json:"kubeletArgs,omitempty"`
	// Environ holds the proxy settings of its components.
	Environ []string              `json:"environ,omitempty"`
	Agent   kubeinit.AgentOptions `json:"agent,omitzero"`
	// Settings and Rollout are absent from the archives of earlier releases.
	Settings configv1.Settings `json:"settings,omitzero"`
	Rollout  kubeinit.Rollout  `json:"rollout,omitzero"`
	// Servers are the API servers that its agent knew.
	Servers []string `json:"servers,omitempty"`
	// Timers are those that were enabled on it.
	Timers []timer.Job `json:"timers,omitempty"`
	// OtherManifests are the manifests of the node's other static pods, by file name. They are here, and not among
	// the files, so that older releases still accept the archive.
	OtherManifests map[string][]byte `json:"otherManifests,omitempty"`
}

// Archive is all of a backup but the bytes of its snapshot.
type Archive struct {
	Index
	// Config has Cluster and Kubelet.
	Config *kubeinit.ClusterRuntimeConfig
	// Files have their paths on the host, and Patches their bare names.
	Files, Patches []host.File
	SnapshotSize   int64
	// Digest identifies the archive.
	Digest string
}

// writer writes entries, and at the end their checksums.
type writer struct {
	tar     *tar.Writer
	created time.Time
	names   []string
	hashes  []hash.Hash
}

func (w *writer) begin(name string, mode fs.FileMode, size int64) (io.Writer, error) {
	sum := sha256.New()
	w.names, w.hashes = append(w.names, name), append(w.hashes, sum)
	return io.MultiWriter(w.tar, sum), w.tar.WriteHeader(&tar.Header{Name: name, Mode: int64(mode.Perm()), Size: size, ModTime: w.created})
}

func (w *writer) add(name string, mode fs.FileMode, data []byte) error {
	out, err := w.begin(name, mode, int64(len(data)))
	if err == nil {
		_, err = out.Write(data)
	}
	return err
}

func sumLine(name string, sum hash.Hash) string { return fmt.Sprintf("%x  %s\n", sum.Sum(nil), name) }

// write streams the archive. snapshot, which may be nil, has the contract of etcd's Snapshot.
func (a *Archive) write(out io.Writer, recipients []age.Recipient, snapshot func(begin func(int64) (io.Writer, error)) error) (err error) {
	if len(recipients) > 0 {
		sealed, err := age.Encrypt(out, recipients...)
		if err != nil {
			return err
		}
		if err := a.write(sealed, nil, snapshot); err != nil {
			return err
		}
		return sealed.Close()
	}
	buffered := bufio.NewWriterSize(out, 1<<20)
	compressed, _ := gzip.NewWriterLevel(buffered, gzip.BestSpeed) // It fails only on an unknown level.
	w := &writer{tar: tar.NewWriter(compressed), created: a.Created}
	index, err := json.MarshalIndent(a.Index, "", "  ")
	if err != nil {
		return err
	}
	settings, err := (&config.File{Cluster: a.Config.Cluster, Kubelet: a.Config.Kubelet}).YAML(v1beta4.KindCluster, v1beta4.KindKubelet)
	if err != nil {
		return err
	}
	entries := []host.File{{Path: indexEntry, Mode: 0o600, Data: append(index, '\n')}, {Path: configEntry, Mode: 0o600, Data: settings}}
	for _, file := range a.Files {
		entries = append(entries, host.File{Path: filesPrefix + file.Path, Mode: file.Mode, Data: file.Data})
	}
	for _, patch := range a.Patches {
		entries = append(entries, host.File{Path: patchesPrefix + patch.Path, Mode: patch.Mode, Data: patch.Data})
	}
	for _, entry := range entries {
		if err := w.add(entry.Path, entry.Mode, entry.Data); err != nil {
			return err
		}
	}
	if snapshot != nil {
		err = snapshot(func(size int64) (io.Writer, error) {
			a.SnapshotSize = size
			return w.begin(snapshotEntry, 0o600, size)
		})
	}
	if err != nil {
		return err
	}
	var sums string
	for i, name := range w.names {
		sums += sumLine(name, w.hashes[i])
	}
	if err := w.add(sumsEntry, 0o600, []byte(sums)); err != nil {
		return err
	}
	for _, finish := range []func() error{w.tar.Close, compressed.Close, buffered.Flush} {
		if err := finish(); err != nil {
			return err
		}
	}
	return nil
}
