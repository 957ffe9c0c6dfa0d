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

	corev1 "k8s.io/api/core/v1"

	"github.com/kubeinit/kubeinit/app/phases/marknode"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
)

const (
	cniConfigDir = "/etc/cni/net.d"
	// oldTokenAnnotation holds the ID of the rotation whose switch last found an old token on that Node.
	oldTokenAnnotation = "kubeinit/old-cni-token"
)

// ReportCNITokens warns of an old token on this host, and notes on the Node whether there is one, so that no control plane drops the key yet.
func (n Node) ReportCNITokens(ctx context.Context) error {
	var mark string
	if err := n.CheckCNITokens(n.Host).Run(ctx); err != nil && n.Pass == Switch {
		event.Warn(ctx, "%v. Do that once every control plane has switched, and then run `kubeinit certs rotate-ca switch` here again", err)
		mark = n.ID
	}
	return marknode.Annotate(event.Quiet(ctx), n.Cluster, n.Config.Node.Name, oldTokenAnnotation, mark)
}

// CheckOthersCNITokens fails while a Node other than self has reported an old token.
func (s *State) CheckOthersCNITokens(nodes []corev1.Node, self string) preflight.Check {
	return preflight.Check{Name: "CNITokens", Run: func(context.Context) error {
		var names []string
		for _, node := range nodes {
			if node.Name != self && node.Annotations[oldTokenAnnotation] == s.ID {
				names = append(names, node.Name)
			}
		}
		if len(names) == 0 {
			return nil
		}
		return fmt.Errorf("the network plugin on these nodes had a token that the old key has signed: %s; "+
			"restart the pod network's DaemonSet, and then run `kubeinit certs rotate-ca switch` on each of them again", strings.Join(names, ", "))
	}}
}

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
			"restart the pod network's DaemonSet before %s, as with `kubectl -n NAMESPACE rollout restart daemonset calico-node`, "+
			"or delete the file if that plugin is no longer installed",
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
