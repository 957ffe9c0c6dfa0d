package backup

import (
	"archive/tar"
	"bufio"
	"bytes"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"slices"
	"strings"
	"unicode"

	"filippo.io/age"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/phases/nodeconfig"
	"github.com/kubeinit/kubeinit/app/phases/timer"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/pki"
)

var errDamaged = errors.New("it is truncated or altered")

// Source is an archive on the host.
type Source struct {
	Path string
	// Identities decrypt it, if it is encrypted.
	Identities []age.Identity
}

// Verify reads the whole archive, and fails unless every entry is intact and belongs in a backup.
func (s Source) Verify(ctx context.Context, h *host.Host) (*Archive, error) {
	return s.read(ctx, h, io.Discard)
}

// read copies the snapshot to a writer while it reads, so use that copy only if read succeeds.
func (s Source) read(ctx context.Context, h *host.Host, snapshot io.Writer) (*Archive, error) {
	file, err := h.Files.Open(s.Path)
	if err != nil {
		return nil, fmt.Errorf("read the backup: %w", err)
	}
	defer func() { _ = file.Close() }()
	defer context.AfterFunc(ctx, func() { _ = file.Close() })()
	archive, err := s.decode(bufio.NewReaderSize(file, 1<<20), snapshot)
	if err == nil {
		err = archive.checkPlaces(ctx, h)
	}
	if err != nil {
		return nil, fmt.Errorf("the backup %s cannot be used: %w", s.Path, err)
	}
	return archive, nil
}

// Decrypted returns the decrypted content of an archive. An archive that is not encrypted is returned as it is.
func (s Source) Decrypted(in *bufio.Reader) (io.Reader, error) {
	const ageHeader = "age-encryption.org/"
	if start, _ := in.Peek(len(ageHeader)); string(start) != ageHeader {
		return in, nil
	}
	if len(s.Identities) == 0 {
		return nil, errors.New("it is encrypted; give its key with --identity")
	}
	plain, err := age.Decrypt(in, s.Identities...)
	if err != nil {
		return nil, fmt.Errorf("it cannot be decrypted: %w", err)
	}
	return plain, nil
}

func (s Source) decode(in *bufio.Reader, snapshot io.Writer) (*Archive, error) {
	plain, err := s.Decrypted(in)
	if err != nil {
		return nil, err
	}
	inflated, err := gzip.NewReader(plain)
	if errors.Is(err, gzip.ErrHeader) || errors.Is(err, io.EOF) {
		return nil, errors.New("it is not an archive that `kubeinit backup create` made")
	} else if err != nil {
		return nil, damaged(err)
	}
	r := &reader{tar: tar.NewReader(inflated), snapshot: snapshot, left: maxTotal}
	for !r.ended {
		if err := r.next(); err != nil {
			return nil, err
		}
	}
	if _, err := r.tar.Next(); !errors.Is(err, io.EOF) {
		return nil, errDamaged
	}
	// gzip and age check their last block only when that is read.
	if _, err := io.CopyN(io.Discard, inflated, 1<<20); !errors.Is(err, io.EOF) {
		return nil, errDamaged
	}
	return &r.archive, r.finish()
}

// damaged reports an error as damage to the archive, unless it is an error of the disk.
func damaged(err error) error {
	if errors.As(err, new(*fs.PathError)) {
		return err
	}
	return errDamaged
}

type reader struct {
	tar      *tar.Reader
	snapshot io.Writer

	archive  Archive
	settings []byte
	names    []string
	sums     string
	left     int64
	ended    bool
}

func (r *reader) next() error {
	header, err := r.tar.Next()
	if err != nil {
		return damaged(err)
	}
	name := header.Name
	switch first := len(r.names) == 0; {
	case first != (name == indexEntry):
		return errors.New("it is not an archive that `kubeinit backup create` made")
	case header.Typeflag != tar.TypeReg || !fs.ValidPath(name) || slices.Contains(r.names, name):
		return fmt.Errorf("its entry %q is not a regular file with a valid, unique path", name)
	case len(r.names) == maxEntries || name != snapshotEntry && header.Size > min(maxFileSize, r.left):
		return fmt.Errorf("its entry %q exceeds the limits of %d entries, %d MiB for each and %d MiB for all", name, maxEntries, maxFileSize>>20, maxTotal>>20)
	}
	sum := sha256.New()
	if name == snapshotEntry {
		r.archive.SnapshotSize = header.Size
		err = copySnapshot(r.snapshot, io.TeeReader(r.tar, sum), header.Size)
	} else {
		r.left -= header.Size
		err = r.keep(header, io.TeeReader(r.tar, sum))
	}
	r.names, r.sums = append(r.names, name), r.sums+sumLine(name, sum)
	return err
}

// copySnapshot also verifies the checksum that etcd put at the end of the database.
func copySnapshot(to io.Writer, from io.Reader, size int64) error {
	sum := sha256.New()
	var trailer bytes.Buffer
	_, err := io.CopyN(io.MultiWriter(to, sum), from, max(size-sha256.Size, 0))
	if err == nil {
		_, err = io.Copy(io.MultiWriter(to, &trailer), from)
	}
	if err != nil || !bytes.Equal(trailer.Bytes(), sum.Sum(nil)) {
		return damaged(err)
	}
	return nil
}

func (r *reader) keep(header *tar.Header, content io.Reader) error {
	data, err := io.ReadAll(content)
	if err != nil {
		return damaged(err)
	}
	a := &r.archive
	file := host.File{Data: data, Mode: fs.FileMode(header.Mode) & 0o644, Secret: true, Summary: pki.Describe, Reason: "the backup's differs"}
	switch name := header.Name; {
	case name == indexEntry:
		// The version is read even if another field has a type that this release does not expect.
		if err := json.Unmarshal(data, &a.Index); a.Version > formatVersion {
			return fmt.Errorf("it has format %d, and this release reads format %d; use a newer kubeinit", a.Version, formatVersion)
		} else if err != nil || a.Version != formatVersion {
			return errDamaged
		}
	case name == configEntry:
		r.settings = data
	case strings.HasPrefix(name, filesPrefix+"/"):
		file.Path = strings.TrimPrefix(name, filesPrefix)
		a.Files = append(a.Files, file)
	case path.Dir(name)+"/" == patchesPrefix:
		file.Path = path.Base(name)
		a.Patches = append(a.Patches, file)
	case name == sumsEntry && string(data) == r.sums:
		r.ended, a.Digest = true, fmt.Sprintf("%x", sha256.Sum256(data))[:16]
	case name == sumsEntry:
		return errDamaged
	default:
		return fmt.Errorf("its entry %q does not belong in a backup", name)
	}
	return nil
}

func (r *reader) finish() error {
	file, err := config.Load(configEntry, bytes.NewReader(r.settings))
	if err != nil {
		return err
	}
	if _, err := file.Check(false, v1beta4.KindCluster); err != nil {
		return err
	}
	a := &r.archive
	for _, job := range a.Timers {
		if !slices.Contains(timer.Names(), job.Name) || len(job.Command) < 2 || strings.ContainsFunc(job.Description, unicode.IsControl) {
			return fmt.Errorf("its timer %q is not one of kubeinit's", job.Name)
		}
	}
	for name := range a.OtherManifests {
		if name != path.Base(name) || strings.HasPrefix(name, ".") || !fs.ValidPath(name) {
			return fmt.Errorf("its manifest %q does not have a plain file name", name)
		}
	}
	for _, file := range a.Settings.Files {
		if path.Dir(path.Dir(kubeinit.SettingsFilePath(file))) != kubeinit.FilesDir {
			return fmt.Errorf("its file %q does not have a plain file name", file.Name)
		}
	}
	a.Config = &kubeinit.ClusterRuntimeConfig{
		Cluster: file.Cluster, Kubelet: file.Kubelet, Agent: a.Agent, Settings: a.Settings, Rollout: a.Rollout, Node: v1beta4.NodeRegistrationOptions{Name: a.Node},
		LocalAPIEndpoint: v1beta4.APIEndpoint{AdvertiseAddress: a.Address, BindPort: a.Port},
	}
	if a.Config.Release().Minor() == 0 || !a.Config.IsControlPlane() || !a.Config.AdvertiseAddress().IsValid() || (file.Cluster.Etcd.Local != nil) != (a.SnapshotSize > 0) {
		return errDamaged
	}
	return nil
}

// checkPlaces refuses any file in an archive that a backup of the archive's own configuration would not hold.
func (a *Archive) checkPlaces(ctx context.Context, h *host.Host) error {
	plan := h.Plan()
	set, err := a.RestoreFiles(event.Silent(ctx), plan)
	if err != nil {
		return err
	}
	pods, err := nodeconfig.StaticPods(plan, a.Config, set, 0)
	if err != nil {
		return err
	}
	belonging := pathsToSave(plan, a.Config, pods)
	for _, file := range a.Files {
		if !slices.Contains(belonging, file.Path) {
			return fmt.Errorf("it holds %s, which its configuration does not name", file.Path)
		}
	}
	return nil
}
