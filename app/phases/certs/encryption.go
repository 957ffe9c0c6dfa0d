package certs

import (
	"context"
	"fmt"

	"github.com/kubeinit/kubeinit/app/internal/encryption/keyfile"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// EnsureEncryptionKey makes the key of a cluster that encrypts its Secrets. It never replaces one, even a lost one.
func EnsureEncryptionKey(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) error {
	if !cfg.EncryptsSecrets() {
		return nil
	}
	path := cfg.EncryptionKeyPath()
	present, err := h.Read(path)
	if err != nil {
		return err
	}
	if present != nil {
		event.Emit(ctx, event.Event{Kind: event.Kept, Text: path})
		return nil
	}
	apiServer, _ := podmanifest.Read(h, kubeinit.APIServer)
	inUse := podmanifest.Flag(apiServer, kubeinit.EncryptionFlag) == path
	if inUse && cfg.Cluster.Etcd.External != nil {
		return fmt.Errorf("%s is missing, and the API server has encrypted Secrets with it; restore it from a backup or another control plane", path)
	}
	if inUse || apiServer == nil {
		if err := refuseBesideEtcdData(h, cfg, path); err != nil {
			return err
		}
	}
	key := keyfile.NewKey("key1")
	return keyfile.File{Keys: []keyfile.Key{key}, Write: key.Name}.Ensure(ctx, h, path)
}
