// Package rotation replaces a cluster's CAs and its service account key in three steps, each of
// which every node completes: trust both, switch, and drop the old. Its state is in the cluster.
package rotation

import (
	"bytes"
	"context"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	certutil "k8s.io/client-go/util/cert"

	"github.com/kubeinit/kubeinit/app/phases/marknode"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// Pass is one of the three steps. The zero value is none of them.
type Pass int

// The steps, in their order.
const (
	Trust Pass = iota + 1
	Switch
	Drop
)

func passNames() []string { return []string{"none", "trust", "switch", "drop"} }

func (p Pass) String() string { return passNames()[p] }

// step names a step in messages, such as "step 1 (trust)".
func (p Pass) step() string { return fmt.Sprintf("step %d (%s)", int(p), p) }

// MarshalText makes a step its name in JSON.
func (p Pass) MarshalText() ([]byte, error) { return []byte(p.String()), nil }

// UnmarshalText is the inverse of MarshalText.
func (p *Pass) UnmarshalText(text []byte) error {
	if i := slices.Index(passNames(), string(text)); i >= 0 {
		*p = Pass(i)
		return nil
	}
	return fmt.Errorf("there is no rotation step %q", text)
}

const (
	stateVersion = 1
	// stateName is that of the ConfigMap, of the Role that lets nodes read it, and of the Secret with the new keys.
	stateName      = "kubeinit-ca-rotation"
	stateKey       = "state"
	doneAnnotation = "kubeinit/ca-rotation"

	clusterCA, serviceAccounts = "ca", "sa"
)

// Authorities names what can be rotated.
func Authorities() []string { return []string{clusterCA, "etcd-ca", "front-proxy-ca", serviceAccounts} }

// State holds no secret.
type State struct {
	Version int    `json:"version"`
	ID      string `json:"id"`
	// Origin is the control plane that made the new keys.
	Origin string `json:"origin"`
	// Pass is the step in progress. Settled is the last step that every control plane has completed, at SettledAt.
	Pass      Pass      `json:"pass"`
	Settled   Pass      `json:"settled"`
	SettledAt time.Time `json:"settledAt,omitzero"`
	// Replacements is keyed by the names in Authorities.
	Replacements map[string]Replacement `json:"replacements"`
}

// Replacement holds certificates as PEM, or for the service account key public keys.
type Replacement struct {
	// Old begins with the CA that was signing. Any that follow are earlier ones, which a node may still trust.
	Old string `json:"old"`
	New string `json:"new"`
	// Cross is the new CA, cross-signed by the old one.
	Cross string `json:"cross,omitempty"`
}

func stateMap() *corev1.ConfigMap { return &corev1.ConfigMap{ObjectMeta: kube.System(stateName)} }

// Load returns the latest rotation, or nil if there has been none.
func Load(ctx context.Context, cluster *kube.Cluster) (*State, error) {
	configMap := stateMap()
	found, err := cluster.Get(ctx, configMap)
	// Nodes are given access to it as it is made.
	if !found && (err == nil || apierrors.IsForbidden(err)) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	return parse(configMap)
}

func parse(configMap *corev1.ConfigMap) (*State, error) {
	s := &State{}
	err := json.Unmarshal([]byte(configMap.Data[stateKey]), s)
	if err != nil || s.Version != stateVersion || s.Pass == 0 {
		return nil, fmt.Errorf("ConfigMap kube-system/%s is damaged, or a later release wrote it", stateName)
	}
	return s, nil
}

func (s *State) encode(configMap *corev1.ConfigMap) error {
	data, err := json.Marshal(s)
	configMap.Data = map[string]string{stateKey: string(data)}
	return err
}

// update applies a change to the latest stored state.
func (s *State) update(ctx context.Context, cluster *kube.Cluster, change func(*State)) error {
	configMap := stateMap()
	return cluster.Edit(event.Quiet(ctx), configMap, func() error {
		current, err := parse(configMap)
		if err != nil {
			return err
		}
		if current.ID != s.ID {
			return errors.New("another rotation has begun meanwhile")
		}
		change(current)
		*s = *current
		return s.encode(configMap)
	})
}

// Advance begins the next step.
func (s *State) Advance(ctx context.Context, cluster *kube.Cluster, pass Pass) error {
	event.Act(ctx, "begin %s in the cluster", pass.step())
	return s.update(ctx, cluster, func(s *State) { s.Pass = max(s.Pass, pass) })
}

// Names returns the authorities that are being replaced.
func (s *State) Names() []string { return slices.Sorted(maps.Keys(s.Replacements)) }

func (s *State) has(authority string) bool { return s.Replacements[authority].New != "" }

// involvesWorkers is false if only CAs that no worker knows are being replaced.
func (s *State) involvesWorkers() bool { return s.has(clusterCA) || s.has(serviceAccounts) }

// Done returns the last step that a Node has completed. A Node that joined after the rotation ended counts as finished.
func (s *State) Done(node *corev1.Node) (pass Pass) {
	if s.Settled == Drop && node.CreationTimestamp.After(s.SettledAt) || !s.involvesWorkers() && !marknode.IsControlPlane(node) {
		return Drop
	}
	if name, current := strings.CutPrefix(node.Annotations[doneAnnotation], s.ID+"/"); current {
		_ = pass.UnmarshalText([]byte(name)) // Anything else counts as none.
	}
	return pass
}

// Behind names the Nodes that have not completed a step, control planes first.
func (s *State) Behind(nodes []corev1.Node, pass Pass) (controlPlanes, workers []string) {
	for _, node := range nodes {
		switch {
		case s.Done(&node) >= pass:
		case marknode.IsControlPlane(&node):
			controlPlanes = append(controlPlanes, node.Name)
		default:
			workers = append(workers, node.Name)
		}
	}
	return controlPlanes, workers
}

// Finished reports whether every Node has completed the last step.
func (s *State) Finished(nodes []corev1.Node) bool {
	controlPlanes, workers := s.Behind(nodes, Drop)
	return s.Settled == Drop && len(controlPlanes)+len(workers) == 0
}

// arrange returns a bundle of certificates or public keys as it should be after a step. Unrelated entries are kept.
func (r Replacement) arrange(bundle []byte, pass Pass) []byte {
	others := filter(string(bundle), func(block *pem.Block) bool {
		// The CA of an abandoned rotation may be on this node alone.
		return !sameKey(block, r.New) && (pass < Drop || !sameKey(block, r.Old) && !r.isAbandoned(block))
	})
	// kubeadm assumes that the first CA is the one that signs.
	if pass == Trust {
		return []byte(others + r.New)
	}
	return []byte(r.New + others)
}

// sameKey reports whether PEM text holds a certificate or a public key with the key of block.
func sameKey(block *pem.Block, text string) bool {
	return slices.ContainsFunc(blocks([]byte(text)), func(other *pem.Block) bool { return bytes.Equal(publicKey(block), publicKey(other)) })
}

// publicKey returns the key of a certificate or public key, in PKIX form.
func publicKey(block *pem.Block) []byte {
	if cert, err := x509.ParseCertificate(block.Bytes); err == nil {
		return cert.RawSubjectPublicKeyInfo
	}
	return block.Bytes
}

func blocks(data []byte) (all []*pem.Block) {
	for block, rest := pem.Decode(data); block != nil; block, rest = pem.Decode(rest) {
		all = append(all, block)
	}
	return all
}

func (r Replacement) newCert() (*x509.Certificate, error) {
	chain, err := certutil.ParseCertsPEM([]byte(r.New))
	if err != nil {
		return nil, fmt.Errorf("the new CA in ConfigMap kube-system/%s is damaged: %w", stateName, err)
	}
	return chain[0], nil
}

// isKey reports whether PEM data holds the private key of the new authority.
func (r Replacement) isKey(keyPEM []byte) bool {
	return slices.ContainsFunc(blocks([]byte(r.New)), func(block *pem.Block) bool { return hasPrivateKey(block, keyPEM) })
}
