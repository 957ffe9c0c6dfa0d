package rotation

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"strings"

	certificatesv1 "k8s.io/api/certificates/v1"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	certutil "k8s.io/client-go/util/cert"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/internal/staticpod"
	"github.com/kubeinit/kubeinit/app/phases/agent"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/certs/renewal"
	"github.com/kubeinit/kubeinit/app/phases/controlplane"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/phases/marknode"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
	"github.com/kubeinit/kubeinit/app/util/pki"
)

// Node runs the step that is under way on one node, and any earlier one that it has missed.
type Node struct {
	*State
	staticpod.Replacer
}

// Aside is the directory in which the node keeps what the rotation replaces.
func (n Node) Aside() string { return kubeinit.TmpDir + "/" + asidePrefix + n.ID }

// Files changes a control plane's bundles, keys and certificates.
func (n Node) Files(ctx context.Context) error {
	h, cfg := n.Host, n.Config
	kept := append(renewal.Paths(cfg), kubeinit.ManifestPath(kubeinit.ControllerManager))
	for _, authority := range n.Names() {
		bundle, key := paths(cfg, authority)
		kept = append(kept, bundle, key)
	}
	if err := h.KeepCopies(n.Aside(), kept...); err != nil {
		return err
	}
	if n.has(clusterCA) {
		if err := n.prepareClusterCA(ctx); err != nil {
			return err
		}
	}
	for _, authority := range n.Names() {
		if err := n.rotate(ctx, authority); err != nil {
			return err
		}
	}
	return nil
}

// prepareClusterCA must come before ca.crt holds two CAs, and before the API server serves the new one's certificate.
func (n Node) prepareClusterCA(ctx context.Context) error {
	h, cfg, replacement := n.Host, n.Config, n.Replacements[clusterCA]
	if n.Pass < Drop {
		if err := n.writeSigner(ctx); err != nil {
			return err
		}
		if err := n.signFrom(ctx, cfg.CertPath("ca.crt"), controlplane.SignerPath(cfg)); err != nil {
			return err
		}
	}
	// Processes read their CAs once. With this in the API server's chain, those that hold only the old one keep working.
	err := extendChain(ctx, h, cfg, replacement.Cross, "for clients that trust only the old CA")
	for _, path := range kubeconfig.Paths() {
		if err == nil && path != kubeinit.KubeletKubeconfig {
			err = n.trustIn(ctx, h, path)
		}
	}
	return err
}

func (n Node) writeSigner(ctx context.Context) error {
	ca, err := certs.LoadCA(n.Host, n.Config, clusterCA)
	if err != nil {
		return err
	}
	return controlplane.EnsureSigner(ctx, n.Host, n.Config, ca.Cert)
}

// signFrom moves the controller manager from one file of its CA to another, if it uses the first.
func (n Node) signFrom(ctx context.Context, from, to string) error {
	const flag = "--" + controlplane.SigningFlag + "="
	if pod, err := podmanifest.Read(n.Host, kubeinit.ControllerManager); podmanifest.Flag(pod, controlplane.SigningFlag) != from {
		return err
	}
	return n.Pod(ctx, kubeinit.ControllerManager, func(ctx context.Context, h *host.Host) error {
		return podmanifest.Edit(ctx, h, kubeinit.ControllerManager, func(text string) string { return strings.ReplaceAll(text, flag+from, flag+to) })
	})
}

func (n Node) trustIn(ctx context.Context, h *host.Host, path string) error {
	return kubeconfig.Edit(ctx, h, path, "to change the CAs that it trusts", func(cluster *clientcmdapi.Cluster, _ *clientcmdapi.AuthInfo) {
		if len(cluster.CertificateAuthorityData) > 0 {
			cluster.CertificateAuthorityData = n.Replacements[clusterCA].arrange(cluster.CertificateAuthorityData, n.Pass)
		}
	})
}

func (n Node) writeBundle(ctx context.Context, h *host.Host, authority, path string, pass Pass) error {
	present, err := h.Files.ReadFile(path)
	if err != nil {
		return err
	}
	file := certs.File(path, n.Replacements[authority].arrange(present, pass), "for "+pass.step())
	if authority == serviceAccounts {
		file.Mode = 0o600
	}
	return h.EnsureFile(ctx, file)
}

// rotate changes an authority's key and bundle, in an order that keeps them matching at every instant.
func (n Node) rotate(ctx context.Context, authority string) error {
	h, cfg, replacement := n.Host, n.Config, n.Replacements[authority]
	bundle, keyPath := paths(cfg, authority)
	if present, _ := h.Read(keyPath); n.Pass == Trust || !replacement.isKey(present) {
		if err := n.writeBundle(ctx, h, authority, bundle, Trust); err != nil || n.Pass == Trust {
			return err
		}
		key := n.newKey(h, cfg, authority)
		if key == nil {
			return fmt.Errorf("%s is missing", NextKeyPath(cfg, authority))
		}
		if err := h.EnsureFile(ctx, keyFile(keyPath, key)); err != nil {
			return err
		}
	}
	if err := n.writeBundle(ctx, h, authority, bundle, n.Pass); err != nil {
		return err
	}
	err := h.Remove(event.Quiet(ctx), NextKeyPath(cfg, authority))
	if err == nil && authority == clusterCA && h.Exists(controlplane.SignerPath(cfg)) {
		err = n.writeSigner(ctx)
	}
	if err != nil || authority == serviceAccounts {
		return err
	}
	ca, err := replacement.newCert()
	if err != nil {
		return err
	}
	for _, leaf := range renewal.Leaves() {
		if leaf.Issuer != authority {
			continue
		}
		signed, err := leaf.SignedBy(h, cfg, ca)
		if err == nil && !signed {
			err = leaf.Renew(ctx, h, cfg, cfg.KeyAlgorithm())
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Restart restarts the static pods that hold a changed file.
func (n Node) Restart(ctx context.Context) error {
	for _, component := range kubeinit.StaticPods() {
		if signer := controlplane.SignerPath(n.Config); component == kubeinit.ControllerManager && n.Pass == Drop && n.has(clusterCA) {
			// If the bundle holds other CAs too, the controller manager needs its separate file of the signing CA permanently.
			if bundle, _ := n.Host.Read(n.Config.CertPath("ca.crt")); string(bundle) == n.Replacements[clusterCA].New {
				if err := n.signFrom(ctx, signer, n.Config.CertPath("ca.crt")); err != nil {
					return err
				}
				if err := n.Host.Remove(event.Quiet(ctx), signer); err != nil {
					return err
				}
			}
		}
		if err := n.Refresh(ctx, component); err != nil {
			return err
		}
	}
	return nil
}

// ChangeKubelet changes the CAs that the kubelet trusts. After the switch, it also makes the kubelet get a new certificate,
// and new tokens for its pods.
// done is the last step that this node has completed.
func (n Node) ChangeKubelet(ctx context.Context, done Pass) error {
	before, err := n.Host.Services.Status(ctx, kubelet.Unit)
	if err != nil {
		return err
	}
	if n.has(clusterCA) {
		own, err := kubelet.Credentials(n.Host)
		if err != nil {
			return err
		}
		trusted, _ := kube.Current(own)
		if err := agent.Refresh(ctx, n.Host, n.Config, n.Replacements[clusterCA].arrange(trusted.CertificateAuthorityData, n.Pass)); err != nil {
			return err
		}
		if err := n.changeKubeletCA(ctx); err != nil {
			return err
		}
	}
	// A kubelet that starts fetches new tokens for all its pods.
	after, err := n.Host.Services.Status(ctx, kubelet.Unit)
	if err == nil && n.has(serviceAccounts) && n.Pass > max(done, Trust) && before.Invocation == after.Invocation {
		return n.RestartKubelet(ctx)
	}
	return err
}

func (n Node) changeKubeletCA(ctx context.Context) error {
	cfg := n.Config
	ca, err := n.Replacements[clusterCA].newCert()
	if err != nil {
		return err
	}
	bundle := cmp.Or(cfg.Kubelet.Text("authentication", "x509", "clientCAFile"), cfg.CertPath("ca.crt"))
	serving := cfg.KubeletServerCertPath()
	if err := n.Host.KeepCopies(n.Aside(), bundle, serving, kubeinit.KubeletKubeconfig, cfg.KubeletClientCertPath()); err != nil {
		return err
	}
	identify := func(context.Context, *host.Host) error { return nil }
	if own := kubelet.Certificate(n.Host); n.Pass > Trust && own != nil && own.CheckSignatureFrom(ca) != nil {
		if identify, err = n.newIdentity(ctx, ca); err != nil {
			return err
		}
	}
	return n.Kubelet(ctx, func(ctx context.Context, h *host.Host) error {
		if err := identify(ctx, h); err != nil {
			return err
		}
		if err := n.writeBundle(ctx, h, clusterCA, bundle, n.Pass); err != nil {
			return err
		}
		if err := n.trustIn(ctx, h, kubeinit.KubeletKubeconfig); err != nil {
			return err
		}
		data, _ := h.Read(serving)
		if chain, _ := certutil.ParseCertsPEM(data); n.Pass > Trust && len(chain) > 0 && chain[0].CheckSignatureFrom(ca) != nil {
			if !cfg.Agent.KubeletServingCerts {
				event.Warn(ctx, "the kubelet asks for a new serving certificate; until that is approved, `kubectl logs` and `exec` fail on this node")
			}
			return h.Remove(ctx, serving)
		}
		return nil
	})
}

// newIdentity needs no token on a worker: a node may ask for its own certificate.
func (n Node) newIdentity(ctx context.Context, ca *x509.Certificate) (staticpod.Change, error) {
	cfg := n.Config
	if cfg.IsControlPlane() {
		return func(ctx context.Context, h *host.Host) error { return renewal.RenewKubeletClient(ctx, h, cfg) }, nil
	}
	order := certs.Order{Signer: certificatesv1.KubeAPIServerClientKubeletSignerName, Identity: certs.NodeIdentity(cfg.Node.Name), Algorithm: pki.ECDSAP256, Renewal: true}
	signed, err := order.Sign(event.Quiet(ctx), n.Host, n.Cluster)
	if err != nil {
		return nil, err
	}
	if chain, _ := certutil.ParseCertsPEM(signed.Cert); len(chain) > 0 && chain[0].CheckSignatureFrom(ca) != nil {
		return nil, errors.New("the cluster still signs with the old CA: a controller manager has --" + controlplane.SigningFlag + " of its own, or has not switched")
	}
	return func(ctx context.Context, h *host.Host) error {
		return kubelet.SetCertificate(ctx, h, cfg, signed.Cert, signed.Key, "the new CA signs it")
	}, nil
}

// Report notes on the Node that it has completed the step.
func (n Node) Report(ctx context.Context) error {
	return marknode.Annotate(event.Quiet(ctx), n.Cluster, n.Config.Node.Name, doneAnnotation, n.ID+"/"+n.Pass.String())
}
