package rotation

import (
	"context"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/util/host"
)

const cniConfigDir = "/etc/cni/net.d"

// CheckCNITokens fails while a network plugin on this host uses a token that the old service account key has signed.
// Calico and Multus copy their token into a kubeconfig, and renew that only every few hours.
func (s *State) CheckCNITokens(h *host.Host) preflight.Check {
	return preflight.Check{Name: "CNITokens", Run: func(context.Context) error {
		if !s.has(serviceAccounts) {
			return nil
		}
		files, err := filesSignedBy(h, cniConfigDir, keyIDs(s.Replacements[serviceAccounts].Old), 1)
		if len(files) == 0 {
			return err
		}
		return fmt.Errorf("%s holds a token that the old key has signed, and without that key no pod could start or stop on this node; "+
			"restart the pod network's DaemonSet before %s, as with `kubectl -n NAMESPACE rollout restart daemonset calico-node`",
			strings.Join(files, " and "), Drop.step())
	}}
}

// keyIDs returns the kid that the API server gives the tokens of each public key.
func keyIDs(publicKeys string) (ids []string) {
	for block, rest := pem.Decode([]byte(publicKeys)); block != nil; block, rest = pem.Decode(rest) {
		sum := sha256.Sum256(block.Bytes)
		ids = append(ids, base64.RawURLEncoding.EncodeToString(sum[:]))
	}
	return ids
}

var tokenHeader = regexp.MustCompile(`\b(eyJ[\w-]+)\.eyJ`)

// filesSignedBy lists the kubeconfigs, down to depth directories below dir, with a token of one of the keys.
func filesSignedBy(h *host.Host, dir string, ids []string, depth int) (files []string, err error) {
	names, err := h.List(dir)
	for i := 0; err == nil && i < len(names); i++ {
		file := path.Join(dir, names[i])
		switch mode, _ := h.Files.Mode(file); {
		case mode.IsDir() && depth > 0:
			var below []string
			below, err = filesSignedBy(h, file, ids, depth-1)
			files = append(files, below...)
		case mode.IsRegular():
			var data []byte
			if data, err = h.Read(file); slices.Contains(ids, signerOf(data)) {
				files = append(files, file)
			}
		}
	}
	return files, err
}

// signerOf returns the kid of the first token in a file, or "".
func signerOf(data []byte) string {
	var header struct{ Kid string }
	if match := tokenHeader.FindSubmatch(data); match != nil {
		decoded, _ := base64.RawURLEncoding.DecodeString(string(match[1]))
		_ = json.Unmarshal(decoded, &header) // What is not a token has no signer.
	}
	return header.Kid
}
