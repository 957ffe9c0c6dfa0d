package rotation

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/phases/bootstraptoken/master"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/internal/rbac"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/pki"
)

// NextKeyPath returns where an authority's new key waits for the switch.
func NextKeyPath(cfg *kubeinit.ClusterRuntimeConfig, authority string) string {
	return cfg.CertPath("next-" + authority + ".key")
}

// paths returns an authority's bundle and its key.
func paths(cfg *kubeinit.ClusterRuntimeConfig, authority string) (bundle, key string) {
	for _, cert := range certs.Table() {
		if cert.Name == authority {
			return cfg.CertPath(cert.File + ".crt"), cfg.CertPath(cert.File + ".key")
		}
	}
	return cfg.CertPath("sa.pub"), cfg.CertPath("sa.key")
}

func keyFile(path string, data []byte) host.File {
	return host.File{Path: path, Data: data, Mode: 0o600, Secret: true, Reason: "to rotate it"}
}

// Begin creates the new keys on this control plane, and stores a new rotation. That replaces the finished rotation, which may be nil.
func Begin(ctx context.Context, h *host.Host, cluster *kube.Cluster, cfg *kubeinit.ClusterRuntimeConfig, authorities []string, finished *State) (*State, error) {
	s := &State{Version: stateVersion, ID: h.Timestamp(), Origin: cfg.Node.Name, Pass: Trust, Replacements: map[string]Replacement{}}
	for _, authority := range Authorities() {
		signers := sync.OnceValues(func() (string, error) { return earlierSigners(h, cfg, authority, finished) })
		left, err := leftovers(h, cfg, authority, signers)
		if err != nil {
			return nil, err
		}
		if left != "" {
			event.Warn(ctx, "an earlier rotation of %s has not finished, so this one also drops what that has left trusted", authority)
		} else if !slices.Contains(authorities, authority) {
			continue
		}
		replacement, err := makeReplacement(ctx, h, cfg, authority)
		if err != nil {
			return nil, err
		}
		if err := replacement.addLeftovers(ctx, h, cfg, authority, left, signers); err != nil {
			return nil, err
		}
		s.Replacements[authority] = replacement
	}
	configMap := stateMap()
	if err := cluster.Ensure(event.Quiet(ctx), rbac.AllowGet(stateName, "configmaps", configMap.ObjectMeta, rbac.Group(rbac.NodesGroup))...); err != nil {
		return nil, err
	}
	event.Act(ctx, "begin a rotation of %s in the cluster", strings.Join(s.Names(), ", "))
	if finished != nil {
		return s, finished.update(ctx, cluster, func(stored *State) { *stored = *s })
	}
	if err := s.encode(configMap); err != nil {
		return nil, err
	}
	return s, cluster.Create(event.Quiet(ctx), configMap)
}

func makeReplacement(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, authority string) (Replacement, error) {
	bundlePath, keyPath := paths(cfg, authority)
	if authority == "etcd-ca" && cfg.Cluster.Etcd.Local == nil {
		return Replacement{}, errors.New("etcd is external, and so is its CA")
	}
	oldPEM, err := h.Read(keyPath)
	if err != nil {
		return Replacement{}, err
	}
	oldKey, err := pki.ParseKey(oldPEM)
	if err != nil {
		return Replacement{}, fmt.Errorf("%s is missing or damaged; an external CA is replaced by whoever keeps it", keyPath)
	}
	key, keyPEM, err := pki.NewKeyPEM(cfg.KeyAlgorithm())
	if err == nil {
		err = h.EnsureFile(ctx, keyFile(NextKeyPath(cfg, authority), keyPEM))
	}
	if err != nil {
		return Replacement{}, err
	}
	if authority == serviceAccounts {
		oldPublic, oldErr := pki.EncodePublicKey(oldKey)
		newPublic, newErr := pki.EncodePublicKey(key)
		return Replacement{Old: string(oldPublic), New: string(newPublic)}, cmp.Or(oldErr, newErr)
	}
	old, err := certs.LoadCA(h, cfg, authority)
	if err != nil {
		return Replacement{}, err
	}
	if !bytes.Equal(old.Cert.RawIssuer, old.Cert.RawSubject) {
		return Replacement{}, fmt.Errorf("%s is an intermediate of %s, and a rotation would put a CA of its own in its place", bundlePath, old.Cert.Issuer)
	}
	// The new CA gets its own name, so that verifiers do not mistake it for the old one.
	name, _ := family(old.Cert)
	next, err := pki.NewCA(name+rotatedInfix+strings.ToLower(h.Timestamp()), key, h.Machine.Now(), cfg.Cluster.CACertificateValidityPeriod.Duration)
	if err != nil {
		return Replacement{}, err
	}
	replacement := Replacement{Old: string(pki.EncodeCert(old.Cert)), New: string(next.PEM)}
	if authority == clusterCA {
		cross, err := old.CrossSign(next.Cert)
		if err != nil {
			return Replacement{}, err
		}
		replacement.Cross = string(pki.EncodeCert(cross))
	}
	return replacement, nil
}

// newKey returns an authority's new key, from wherever this host has it, or nil.
func (s *State) newKey(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, authority string) []byte {
	_, current := paths(cfg, authority)
	for _, path := range []string{NextKeyPath(cfg, authority), current} {
		if data, _ := h.Read(path); s.Replacements[authority].isKey(data) {
			return data
		}
	}
	return nil
}

// hasKeys reports whether this host has all the new keys.
func (s *State) hasKeys(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) bool {
	return !slices.ContainsFunc(s.Names(), func(authority string) bool { return s.newKey(h, cfg, authority) == nil })
}

func keysSecret() *corev1.Secret { return &corev1.Secret{ObjectMeta: kube.System(stateName)} }

// UploadKeys stores the new keys, encrypted, until every control plane has them. The key that opens
// them travels outside the cluster, so that whoever has the old CA's key does not get the new one's.
func (s *State) UploadKeys(ctx context.Context, h *host.Host, cluster *kube.Cluster, cfg *kubeinit.ClusterRuntimeConfig, key master.CertificateKey) (err error) {
	secret := keysSecret()
	secret.Data = map[string][]byte{}
	for _, authority := range s.Names() {
		if secret.Data[authority], err = key.Encrypt(s.newKey(h, cfg, authority)); err != nil {
			return err
		}
	}
	return cluster.Ensure(ctx, secret)
}

// DownloadKeys writes the new keys that this host lacks.
func (s *State) DownloadKeys(ctx context.Context, h *host.Host, cluster *kube.Cluster, cfg *kubeinit.ClusterRuntimeConfig, key master.CertificateKey) error {
	if s.hasKeys(h, cfg) {
		return nil
	}
	fix := fmt.Sprintf("`kubeinit certs rotate-ca trust` on %s, or on another control plane that has them, prints the command to run here. "+
		"If none is left that has them, run `kubectl -n kube-system delete configmap %s` and begin a new rotation", s.Origin, stateName)
	secret := keysSecret()
	if found, err := cluster.Get(ctx, secret); !found || key.IsZero() {
		return cmp.Or(err, errors.New("this control plane lacks the new keys; "+fix))
	}
	for _, authority := range s.Names() {
		data, err := key.Decrypt(secret.Data[authority])
		if err == nil && !s.Replacements[authority].isKey(data) {
			err = errors.New("the uploaded key is not that of the new " + authority)
		}
		if err != nil {
			return fmt.Errorf("%w; %s", err, fix)
		}
		if err := h.EnsureFile(ctx, keyFile(NextKeyPath(cfg, authority), data)); err != nil {
			return err
		}
	}
	return nil
}
