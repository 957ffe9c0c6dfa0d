package certs

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strings"

	certutil "k8s.io/client-go/util/cert"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/pki"
)

// Unneeded returns those of the given names that the certificate does not need under this configuration.
func (c Cert) Unneeded(cfg *kubeinit.ClusterRuntimeConfig, names []string) []string {
	needed := c.identity(cfg).Names
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool { return hasName(needed, name) })
}

func hasName(names []string, name string) bool {
	address := net.ParseIP(name)
	return slices.ContainsFunc(names, func(other string) bool {
		return strings.EqualFold(other, name) || address != nil && address.Equal(net.ParseIP(other))
	})
}

// ChangeNames reissues a leaf certificate, with the same key and validity period, if it has a name to drop or lacks one to add.
func (c Cert) ChangeNames(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, drop string, add ...string) error {
	return c.changeNames(ctx, h, cfg, "for the new address", []string{drop}, add)
}

// DropNames is ChangeNames for names that the configuration no longer lists. Those that the certificate needs anyway stay.
func (c Cert) DropNames(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, names []string) error {
	if !c.Needed(cfg) || len(names) == 0 {
		return nil
	}
	return c.changeNames(ctx, h, cfg, "the configuration no longer lists "+strings.Join(names, ", "), c.Unneeded(cfg, names), nil)
}

func (c Cert) changeNames(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, reason string, drop, add []string) error {
	base := cfg.CertPath(c.File)
	certPEM, keyPEM, err := readPair(h, base)
	if err != nil {
		return err
	}
	chain, certErr := certutil.ParseCertsPEM(certPEM)
	key, keyErr := pki.ParseKey(keyPEM)
	if certErr != nil || keyErr != nil {
		return fmt.Errorf("%s.crt or its key is missing or damaged; `kubeinit init phase certs %s --config FILE`, with the cluster's configuration, issues it again", base, c.Name)
	}
	id := pki.IdentityOf(chain[0])
	had := slices.Sorted(slices.Values(id.Names))
	id.Names = append(slices.DeleteFunc(id.Names, func(name string) bool { return hasName(drop, name) }), add...)
	if slices.Sort(id.Names); slices.Equal(slices.Compact(slices.Clone(id.Names)), had) {
		return nil
	}
	ca, err := LoadCA(h, cfg, c.Issuer)
	if err != nil {
		return err
	}
	if ca.Key == nil {
		if ca.Check(certPEM, keyPEM, id, h.Machine.Now()) == nil {
			event.Warn(ctx, "%s.crt still has %s; the CA is external, so have it issue a certificate without that", base, strings.Join(drop, ", "))
			return nil
		}
		return fmt.Errorf("%s.crt must cover %s; the CA is external, so have it issue a new one", base, strings.Join(add, ", "))
	}
	cert, err := ca.Issue(id, key, h.Machine.Now(), chain[0].NotAfter.Sub(chain[0].NotBefore))
	if err != nil {
		return err
	}
	return h.EnsureFile(ctx, File(base+".crt", ca.Chain(cert, certPEM), reason))
}
