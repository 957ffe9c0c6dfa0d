package certs

import (
	"slices"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
)

// SharedFile is a file that every control plane must have the same copy of.
type SharedFile struct {
	// Key is its name in the kubeadm-certs Secret.
	Key  string
	Path string
	// Optional files are the CA keys, which are absent under an external CA.
	Optional bool
}

// Shared lists the files that an additional control plane cannot make for itself, each key before its certificate.
func Shared(cfg *kubeinit.ClusterRuntimeConfig) []SharedFile {
	files := []SharedFile{{Key: "sa.key", Path: cfg.CertPath("sa.key")}, {Key: "sa.pub", Path: cfg.CertPath("sa.pub"), Optional: true}}
	for _, c := range Table() {
		if c.Issuer == "" && c.Needed(cfg) {
			files = append(files,
				SharedFile{Key: c.Name + ".key", Path: cfg.CertPath(c.File + ".key"), Optional: true},
				SharedFile{Key: c.Name + ".crt", Path: cfg.CertPath(c.File + ".crt")})
		}
	}
	if cfg.EncryptsSecrets() {
		files = append(files, SharedFile{Key: "encryption.yaml", Path: cfg.EncryptionKeyPath()})
	}
	if external := cfg.Cluster.Etcd.External; external != nil {
		files = append(files,
			SharedFile{Key: "external-etcd.key", Path: external.KeyFile},
			SharedFile{Key: "external-etcd.crt", Path: external.CertFile},
			SharedFile{Key: "external-etcd-ca.crt", Path: external.CAFile})
	}
	return slices.DeleteFunc(files, func(f SharedFile) bool { return f.Path == "" })
}
