// Package backup holds backup create, verify and restore.
package backup

import (
	"bytes"
	"context"
	"errors"
	"io/fs"
	"path/filepath"
	"strings"

	"filippo.io/age"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	"github.com/kubeinit/kubeinit/app/phases/backup"
	"github.com/kubeinit/kubeinit/app/phases/nodeconfig"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// CreateOptions are the options of Create.
type CreateOptions struct {
	// Path names a new file, or a directory in which to make one.
	Path string
	// Recipients are age public keys to encrypt to.
	Recipients []string
	// Keep, if not 0, is how many of this node's backups to leave in the directory.
	Keep   uint
	DryRun bool
}

// Create saves etcd's data, the keys and the configuration in one archive.
func Create(ctx context.Context, sys *node.System, options CreateOptions) (*output.Backup, error) {
	path := options.Path
	recipients, err := ParseRecipients(options.Recipients)
	mode, _ := sys.Host.Files.Mode(path)
	inDirectory := mode.IsDir() || strings.HasSuffix(path, "/")
	switch {
	case err != nil:
		return nil, err
	case !inDirectory && sys.Host.Exists(path):
		return nil, failure.Usage("%s exists, and a backup never replaces a file", path)
	case !inDirectory && options.Keep > 0:
		return nil, failure.Usage("--keep needs a directory; end its name with /")
	case path == "-":
		return nil, failure.Usage("a backup goes to a file, so that one that fails leaves nothing")
	}
	ctx, op, err := plan.BeginOnHost(ctx, sys, options.DryRun)
	if err != nil {
		return nil, err
	}
	defer op.End()
	record, _ := nodestate.ReadRecord(sys.Host) // configToSave reports a damaged record.
	cfg, err := configToSave(ctx, sys)
	if err != nil {
		return nil, err
	}
	env := op.Environment(0)
	if inDirectory {
		path = backup.NameIn(env.Host, options.Path, cfg.Node.Name, len(recipients) > 0)
		if err := env.Host.EnsureDir(filepath.Clean(options.Path), 0o700); err != nil {
			return nil, err
		}
	}
	archive, err := backup.Create(ctx, env.Host, env.DialEtcd, cfg, backup.Options{
		Path: path, Recipients: recipients, PatchesDir: record.Inputs.PatchesDir, Environ: nodeconfig.Environ(sys.Host, cfg),
	})
	if err == nil && options.Keep > 0 {
		err = backup.Prune(ctx, env.Host, options.Path, cfg.Node.Name, int(options.Keep))
	}
	if err != nil {
		return nil, err
	}
	return describe(op, archive, path), nil
}

// configToSave returns the stored configuration, with what it lacks rebuilt from this node.
func configToSave(ctx context.Context, sys *node.System) (*kubeinit.ClusterRuntimeConfig, error) {
	local, err := sys.ReadLocal(ctx)
	if err != nil {
		return nil, err
	}
	if !local.IsControlPlane() {
		return nil, node.ErrNotControlPlane
	}
	loaded, err := sys.LoadConfigDuringOutage(ctx, local)
	if err == nil && loaded.Damage != nil {
		event.Warn(ctx, "%s\n  The backup holds the configuration as it is rebuilt from this node.", failure.FirstLine(loaded.Damage))
	}
	return loaded.Config, err
}

// ParseRecipients parses age public keys. Its error never quotes the input, since the likely mistake is to pass a secret key.
func ParseRecipients(keys []string) ([]age.Recipient, error) {
	if len(keys) == 0 {
		return nil, nil
	}
	recipients, err := age.ParseRecipients(strings.NewReader(strings.Join(keys, "\n")))
	if err != nil || len(recipients) != len(keys) {
		return nil, failure.Usage("--recipient takes an age public key, which starts with age1; `age-keygen -y KEYFILE` prints it")
	}
	return recipients, nil
}

// Source names an archive.
type Source struct {
	Path string
	// IdentityFile holds the age secret key of an encrypted archive.
	IdentityFile string
}

// Open checks the whole archive.
func (s Source) Open(ctx context.Context, h *host.Host) (backup.Source, *backup.Archive, error) {
	source := backup.Source{Path: s.Path}
	if s.IdentityFile != "" {
		// The error leaves out the file's name, in case the user passed the key itself.
		data, err := h.Files.ReadFile(s.IdentityFile)
		if pathError, ok := errors.AsType[*fs.PathError](err); ok {
			return source, nil, failure.Usage("read the file that --identity names: %w", pathError.Err)
		}
		if source.Identities, err = age.ParseIdentities(bytes.NewReader(data)); err != nil {
			return source, nil, failure.Usage("%s is not an age key file as age-keygen writes it, with a line that starts with AGE-SECRET-KEY-", s.IdentityFile)
		}
	}
	archive, err := source.Verify(ctx, h)
	return source, archive, err
}

// Verify checks a whole archive, and says what it holds.
func Verify(ctx context.Context, sys *node.System, source Source) (*output.Backup, error) {
	ctx, op := plan.Begin(ctx, sys, false)
	_, archive, err := source.Open(ctx, sys.Host)
	if err != nil {
		return nil, err
	}
	return describe(op, archive, source.Path), nil
}

func describe(op *plan.Operation, archive *backup.Archive, path string) *output.Backup {
	result := &output.Backup{
		Operation: op.Result("Backup"), Path: path, Format: archive.Version, Created: archive.Created, Node: archive.Node,
		KubernetesVersion: archive.KubernetesVersion, Endpoint: archive.Config.Endpoint(), EtcdVersion: archive.EtcdTag, SnapshotBytes: archive.SnapshotSize,
		Files: []string{}, Patches: []string{},
	}
	for _, file := range archive.Files {
		result.Files = append(result.Files, file.Path)
	}
	for _, patch := range archive.Patches {
		result.Patches = append(result.Patches, patch.Path)
	}
	return result
}
