// Package encryption turns the encryption of Secrets on and off, and replaces its key, on a running cluster.
// Every API server can read with a key before any writes with it, and keeps it until etcd holds nothing under it.
package encryption

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/encryption/keyfile"
	"github.com/kubeinit/kubeinit/app/phases/uploadconfig"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

const (
	secretName    = "kubeinit-encryption"
	stateKey      = "state"
	formatVersion = 1
)

// Goal is what a change of keys is for.
type Goal string

// The goals, worded to follow "the cluster is".
const (
	Encrypting Goal = "turning encryption on"
	Decrypting Goal = "turning encryption off"
	Rotating   Goal = "rotating its key"
)

// record is format 1 of the value in the Secret.
type record struct {
	Version int `json:"version"`
	// Goal is empty once every control plane has followed the last step.
	Goal Goal `json:"goal,omitempty"`
	// Keys names the keys that API servers read with, Write the key that they write with, and Target the final key. "" means unencrypted.
	Keys   []string `json:"keys,omitempty"`
	Write  string   `json:"write,omitempty"`
	Target string   `json:"target,omitempty"`
	// Rewritten means that etcd holds every Secret under Target.
	Rewritten bool `json:"rewritten,omitempty"`
	// Sealed is the Target key in encrypted form, kept until every control plane has it. Only control planes can decrypt it.
	Sealed []byte `json:"sealed,omitempty"`
}

// State is the step that the cluster's keys are at. The zero value is that of a cluster that does not encrypt.
type State struct {
	record
	// stored is the text that the Secret had, and is empty where there is none.
	stored string
	// unrecorded marks a cluster that encrypts with the key from init, and so needs no Secret.
	unrecorded bool
	// changed means that the step has yet to be saved. rewrite means that the Secrets must be rewritten before it is saved.
	changed, rewrite bool
}

// Load reads the state of a cluster whose stored configuration is cfg.
func Load(ctx context.Context, cluster *kube.Cluster, cfg *kubeinit.ClusterRuntimeConfig) (s State, err error) {
	secret := &corev1.Secret{ObjectMeta: kube.System(secretName)}
	if found, err := cluster.Get(ctx, secret); !found {
		return State{unrecorded: cfg.EncryptsSecrets()}, err
	}
	if s.stored = string(secret.Data[stateKey]); json.Unmarshal(secret.Data[stateKey], &s.record) != nil || s.Version != formatVersion {
		return State{}, fmt.Errorf("the Secret kube-system/%s is damaged, or a later release wrote it", secretName)
	}
	return s, nil
}

// On reports whether Secrets are encrypted, or will be once the change in progress is finished.
func (s State) On() bool { return s.unrecorded || s.Target != "" }

// NeedsFile reports whether API servers need the key file at this step.
func (s State) NeedsFile() bool { return s.unrecorded || len(s.Keys) > 0 }

// Begin returns the first step towards a goal, from any step.
func (s State) Begin(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, goal Goal) (State, error) {
	file, err := keyfile.Read(h, cfg.EncryptionKeyPath())
	if err != nil {
		return s, err
	}
	if s.unrecorded {
		if s.Keys, s.Write, s.unrecorded = file.Names(), file.Write, false; len(s.Keys) == 0 {
			return s, fmt.Errorf("%s is missing; restore it from a backup or another control plane", cfg.EncryptionKeyPath())
		}
	}
	if s.Sealed != nil {
		// Drop the key that is still being distributed: some control planes may lack it, and none writes with it yet.
		s.Keys, s.Sealed = slices.DeleteFunc(slices.Clone(s.Keys), func(name string) bool { return name == s.Target }), nil
	}
	s.Version, s.Goal, s.Rewritten, s.changed = formatVersion, goal, false, true
	if goal == Decrypting {
		// Every API server can read plain Secrets at every step.
		s.Write, s.Target = "", ""
		return s, nil
	}
	// No name is used twice, so a name says which key a file holds.
	key := keyfile.NewKey("key-" + strings.ToLower(rand.Text()[:8]))
	s.Keys, s.Target = append(slices.Clone(s.Keys), key.Name), key.Name
	s.Sealed, err = seal(h, cfg, key)
	return s, err
}

// Next returns the step after one that every control plane has followed.
func (s State) Next() State {
	switch s.changed = true; {
	case s.Write != s.Target:
		s.Write, s.Sealed = s.Target, nil
	case !s.Rewritten:
		s.rewrite, s.Rewritten = true, true
		s.Keys = strings.Fields(s.Target)
	default:
		s.Goal = ""
	}
	return s
}

// stepName identifies a step by its goal and by the keys that API servers read and write with.
// The goal is included because, without it, a node that had applied the next step without confirming it would seem to have followed a step back.
func (r record) stepName() string {
	return string(r.Goal) + ": read=" + strings.Join(slices.Sorted(slices.Values(r.Keys)), "+") + ",write=" + r.Write
}

// save stores the step, unless another run has stored one since this was loaded.
func (s *State) save(ctx context.Context, cluster *kube.Cluster) error {
	data, err := json.Marshal(s.record)
	if err != nil {
		return err
	}
	secret := &corev1.Secret{ObjectMeta: kube.System(secretName), Data: map[string][]byte{stateKey: data}}
	conflict := fmt.Errorf("the Secret kube-system/%s %w", secretName, uploadconfig.ErrChanged)
	if s.stored == "" {
		err = cluster.Create(ctx, secret)
	} else {
		err = cluster.Edit(ctx, secret, func() error {
			if present := string(secret.Data[stateKey]); present != s.stored && present != string(data) {
				return conflict
			}
			secret.Data[stateKey] = data
			return nil
		})
	}
	if apierrors.IsAlreadyExists(err) {
		return conflict
	}
	if err == nil {
		s.stored, s.changed, s.rewrite = string(data), false, false
	}
	return err
}
