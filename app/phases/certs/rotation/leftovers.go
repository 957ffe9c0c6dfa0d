package rotation

import (
	"bytes"
	"cmp"
	"context"
	"crypto/x509"
	"encoding/pem"
	"maps"
	"path"
	"slices"
	"strings"

	certutil "k8s.io/client-go/util/cert"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/pki"
)

const (
	// rotatedInfix separates, in a rotated CA's name, the name of the original CA from the time of the rotation.
	rotatedInfix = ".rotated-"
	asidePrefix  = "kubeinit-rotation-"
)

// family returns the name that a CA shares with those that it replaces, and whether a rotation has made it.
func family(ca *x509.Certificate) (name string, rotated bool) {
	name, _, rotated = strings.Cut(ca.Subject.CommonName, rotatedInfix)
	return name, rotated
}

// isAbandoned reports whether a PEM block, other than the new CA, was made by another rotation of the same CA.
func (r Replacement) isAbandoned(block *pem.Block) bool {
	other, otherErr := x509.ParseCertificate(block.Bytes)
	next, err := r.newCert()
	if otherErr != nil || err != nil {
		return false
	}
	name, rotated := family(other)
	own, _ := family(next)
	return rotated && name == own
}

// leftovers returns, as PEM, the CAs that rotations have left in an authority's bundle besides the one that signs.
// A worker does not know which one signs, so there it returns all of them or none. CAs that operators have added do not count.
func leftovers(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, authority string, signers func() (string, error)) (string, error) {
	bundlePath, keyPath := paths(cfg, authority)
	bundle, err := h.Read(bundlePath)
	if err != nil || len(blocks(bundle)) < 2 {
		return "", err
	}
	signingKey, err := h.Read(keyPath)
	if err != nil {
		return "", err
	}
	earlier, err := signers()
	if err != nil {
		return "", err
	}
	// Service account keys have no name by which to recognize them.
	fromRotation := func(block *pem.Block) bool { return sameKey(block, earlier) }
	if authority != serviceAccounts {
		fromRotation = sameFamily(bundle, originals(earlier))
	}
	return filter(string(bundle), func(block *pem.Block) bool { return fromRotation(block) && !hasPrivateKey(block, signingKey) }), nil
}

// filter returns the PEM blocks of a text that keep accepts.
func filter(text string, keep func(*pem.Block) bool) (kept string) {
	for _, block := range blocks([]byte(text)) {
		if keep(block) {
			kept += string(pem.EncodeToMemory(block))
		}
	}
	return kept
}

// hasPrivateKey reports whether keyPEM holds the private key of a certificate or public key.
func hasPrivateKey(block *pem.Block, keyPEM []byte) bool {
	key, err := pki.ParseKey(keyPEM)
	if err != nil {
		return false
	}
	public, err := x509.MarshalPKIXPublicKey(key.Public())
	return err == nil && bytes.Equal(public, publicKey(block))
}

// earlierSigners returns, as PEM, what the latest rotation has replaced, and those of an authority's
// certificates or public keys whose private key a rotation has kept on this host. latest may be nil.
func earlierSigners(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, authority string, latest *State) (signers string, err error) {
	bundlePath, keyPath := paths(cfg, authority)
	keyOfBundle := map[string]string{bundlePath: NextKeyPath(cfg, authority)}
	dirs, err := h.List(kubeinit.TmpDir)
	if err != nil {
		return "", err
	}
	for _, dir := range dirs {
		if strings.HasPrefix(dir, asidePrefix) {
			keyOfBundle[path.Join(kubeinit.TmpDir, dir, bundlePath)] = path.Join(kubeinit.TmpDir, dir, keyPath)
		}
	}
	for _, bundlePath := range slices.Sorted(maps.Keys(keyOfBundle)) {
		bundle, bundleErr := h.Read(bundlePath)
		key, keyErr := h.Read(keyOfBundle[bundlePath])
		if err := cmp.Or(bundleErr, keyErr); err != nil {
			return "", err
		}
		signers += filter(string(bundle), func(block *pem.Block) bool { return hasPrivateKey(block, key) })
	}
	if latest != nil {
		signers += latest.Replacements[authority].Old
	}
	return signers, nil
}

// originals returns the CAs that no rotation has made.
func originals(signers string) string {
	return filter(signers, func(block *pem.Block) bool {
		ca, err := x509.ParseCertificate(block.Bytes)
		if err != nil {
			return false
		}
		_, rotated := family(ca)
		return !rotated
	})
}

// sameFamily returns the CAs that share their name with another in the bundle, where a rotation has made one of the two.
// The original CAs of all clusters have the same name, so once this cluster's is known, no other CA counts as the original.
func sameFamily(bundle []byte, original string) func(*pem.Block) bool {
	own := filter(string(bundle), func(block *pem.Block) bool {
		return original == "" || originals(string(pem.EncodeToMemory(block))) == "" || sameKey(block, original)
	})
	all, _ := certutil.ParseCertsPEM([]byte(own))
	return func(block *pem.Block) bool {
		ca, err := x509.ParseCertificate(block.Bytes)
		return err == nil && slices.ContainsFunc(all, ca.Equal) && slices.ContainsFunc(all, func(other *x509.Certificate) bool {
			name, rotated := family(ca)
			otherName, otherRotated := family(other)
			return !other.Equal(ca) && name == otherName && (rotated || otherRotated)
		})
	}
}

// Unfinished returns the authorities for which a node trusts more than one generation of CA or key. stranded are those
// among them that no rotation in progress will clean up. latest is the cluster's latest rotation, or nil.
func Unfinished(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, latest *State) (all, stranded []string, err error) {
	for _, authority := range Authorities() {
		left, err := leftovers(h, cfg, authority, func() (string, error) { return earlierSigners(h, cfg, authority, latest) })
		if err != nil {
			return nil, nil, err
		}
		var known Replacement
		if latest != nil {
			known = latest.Replacements[authority]
		}
		if left != "" {
			all = append(all, authority)
		}
		if filter(left, func(block *pem.Block) bool { return !sameKey(block, known.Old+known.New) && !known.isAbandoned(block) }) != "" {
			stranded = append(stranded, authority)
		}
	}
	return all, stranded, nil
}

// addLeftovers makes a replacement also drop the CAs in left, and the cluster's original CA, which a worker may still trust.
func (r *Replacement) addLeftovers(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, authority, left string, signers func() (string, error)) error {
	earlier, err := signers()
	if err != nil {
		return err
	}
	for _, block := range blocks([]byte(left + originals(earlier))) {
		if !sameKey(block, r.Old) {
			r.Old += string(pem.EncodeToMemory(block))
		}
	}
	bundlePath, _ := paths(cfg, authority)
	bundle, err := h.Read(bundlePath)
	if others := len(blocks(r.arrange(bundle, Drop))) - 1; others > 0 {
		event.Warn(ctx, "%s holds %d more that no known rotation has made, and that stay trusted; take out by hand what you did not add", bundlePath, others)
	}
	return err
}
