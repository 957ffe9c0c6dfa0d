package rotation

import (
	"crypto/x509"
	"encoding/pem"
	"path"
	"slices"
	"strings"

	certutil "k8s.io/client-go/util/cert"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/util/host"
)

const (
	// rotatedInfix stands between the name of the first CA and the time at which a later one was made.
	rotatedInfix = ".rotated-"
	asidePrefix  = "kubeinit-rotation-"
)

// family returns the name that a CA shares with those that it replaces, and whether a rotation has made it.
func family(ca *x509.Certificate) (name string, rotated bool) {
	name, _, rotated = strings.Cut(ca.Subject.CommonName, rotatedInfix)
	return name, rotated
}

// isAbandoned reports whether a block that is not the new CA was made by another rotation of the same one.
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

// leftovers returns, as PEM, what a rotation has left in an authority's bundle besides the one that signs. A
// worker does not know which that is, so there it returns all or nothing. What operators have added does not count.
func leftovers(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, authority string) (string, error) {
	bundlePath, keyPath := paths(cfg, authority)
	bundle, err := h.Read(bundlePath)
	if err != nil || len(blocks(bundle)) < 2 {
		return "", err
	}
	signingKey, err := h.Read(keyPath)
	if err != nil {
		return "", err
	}
	fromRotation := sameFamily(bundle)
	if authority == serviceAccounts {
		if fromRotation, err = earlierKeys(h, cfg); err != nil {
			return "", err
		}
	}
	var left string
	for _, block := range blocks(bundle) {
		if text := string(pem.EncodeToMemory(block)); fromRotation(block) && !(Replacement{New: text}).isKey(signingKey) {
			left += text
		}
	}
	return left, nil
}

// sameFamily picks the CAs that share their name with another in the bundle, where a rotation has made one of the two.
func sameFamily(bundle []byte) func(*pem.Block) bool {
	all, _ := certutil.ParseCertsPEM(bundle)
	return func(block *pem.Block) bool {
		ca, err := x509.ParseCertificate(block.Bytes)
		return err == nil && slices.ContainsFunc(all, func(other *x509.Certificate) bool {
			name, rotated := family(ca)
			otherName, otherRotated := family(other)
			return !other.Equal(ca) && name == otherName && (rotated || otherRotated)
		})
	}
}

// earlierKeys picks the service account keys whose private half a rotation has kept on this host. They have no name to go by.
func earlierKeys(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) (func(*pem.Block) bool, error) {
	_, keyPath := paths(cfg, serviceAccounts)
	places := []string{NextKeyPath(cfg, serviceAccounts)}
	dirs, err := h.List(kubeinit.TmpDir)
	for _, dir := range dirs {
		if strings.HasPrefix(dir, asidePrefix) {
			places = append(places, path.Join(kubeinit.TmpDir, dir, keyPath))
		}
	}
	return func(block *pem.Block) bool {
		return slices.ContainsFunc(places, func(place string) bool {
			key, _ := h.Read(place)
			return Replacement{New: string(pem.EncodeToMemory(block))}.isKey(key)
		})
	}, err
}

// Stranded names the authorities for which a node still trusts a CA or key that a rotation has replaced or abandoned, and
// that no rotation is going to drop. latest is the cluster's latest rotation, or nil.
func Stranded(h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, latest *State) (authorities []string, err error) {
	for _, authority := range Authorities() {
		left, err := leftovers(h, cfg, authority)
		if err != nil {
			return nil, err
		}
		var known Replacement
		if latest != nil {
			known = latest.Replacements[authority]
		}
		if slices.ContainsFunc(blocks([]byte(left)), func(block *pem.Block) bool { return !sameKey(block, known.Old+known.New) && !known.isAbandoned(block) }) {
			authorities = append(authorities, authority)
		}
	}
	return authorities, nil
}
