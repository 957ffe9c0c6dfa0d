package encryption

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/encryption/keyfile"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/phases/controlplane"
	"github.com/kubeinit/kubeinit/app/phases/etcd"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	etcdutil "github.com/kubeinit/kubeinit/app/util/etcd"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/patches"
)

// dialStore connects to etcd with the API server's endpoints and credentials. It also returns the etcd key prefix of Secrets.
func dialStore(h *host.Host, dial etcdutil.Dialer, server *corev1.Pod, timeout time.Duration) (store etcdutil.Keyspace, prefix string, err error) {
	file := func(flag string) string {
		if name := podmanifest.Flag(server, flag); name != "" {
			return podmanifest.HostPath(server, name)
		}
		return ""
	}
	credentials, err := etcd.ClientTLS(h, file("etcd-cafile"), file("etcd-certfile"), file("etcd-keyfile"))
	if err != nil {
		return nil, "", err
	}
	store, readable := dial(strings.Split(podmanifest.Flag(server, "etcd-servers"), ","), credentials, timeout).(etcdutil.Keyspace)
	if !readable {
		return nil, "", errors.ErrUnsupported
	}
	return store, path.Join("/", cmp.Or(podmanifest.Flag(server, "etcd-prefix"), "registry"), "secrets") + "/", nil
}

// keyOf returns the name of the secretbox key of a value in etcd, "" for a plain one, and "?" for another provider's.
func keyOf(value []byte) string {
	if rest, ours := bytes.CutPrefix(value, []byte("k8s:enc:secretbox:v1:")); ours {
		name, _, _ := bytes.Cut(rest, []byte(":"))
		return string(name)
	}
	if bytes.HasPrefix(value, []byte("k8s:enc:")) {
		return "?"
	}
	return ""
}

// CheckRestore refuses a backup whose keys cannot read what an external etcd holds now. h has the backup's files.
func CheckRestore(h *host.Host, dial etcdutil.Dialer, cfg *kubeinit.ClusterRuntimeConfig, set patches.Set) preflight.Check {
	return preflight.Check{Name: "Encryption", Run: func(ctx context.Context) error {
		server, err := controlplane.Pod(h, cfg, kubeinit.APIServer, controlplane.Options{Patches: set})
		if err != nil || cfg.Cluster.Etcd.External == nil || !cfg.EncryptsSecrets() && podmanifest.Flag(server, kubeinit.EncryptionFlag) != "" {
			return err
		}
		var file keyfile.File
		if cfg.EncryptsSecrets() {
			if file, err = keyfile.Read(h, cfg.EncryptionKeyPath()); err != nil {
				return preflight.Warning(err)
			}
		}
		var unreadable error
		store, prefix, err := dialStore(h, dial, server, 0)
		if err == nil {
			_, err = store.Scan(ctx, prefix, func(name string, value []byte) error {
				if key := keyOf(value); key != "" && !slices.Contains(file.Names(), key) {
					unreadable = fmt.Errorf("the external etcd holds the Secret %s under a key that this backup lacks; use a later backup, "+
						"or first restore etcd to the time of this one", strings.TrimPrefix(name, prefix))
				}
				return unreadable
			})
		}
		if unreadable != nil || err == nil {
			return unreadable
		}
		return preflight.Warning(fmt.Errorf("it cannot be checked that this backup's keys read the external etcd's Secrets: %w", err))
	}}
}
