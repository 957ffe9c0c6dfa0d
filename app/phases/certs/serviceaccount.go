package certs

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"k8s.io/client-go/util/keyutil"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/pki"
)

// EnsureServiceAccountKey makes sa.key if the cluster is new, and derives sa.pub from it.
func EnsureServiceAccountKey(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) error {
	keyPath, publicPath := cfg.CertPath("sa.key"), cfg.CertPath("sa.pub")
	keyPEM, keyErr := h.Read(keyPath)
	publicPEM, publicErr := h.Read(publicPath)
	if err := errors.Join(keyErr, publicErr); err != nil {
		return err
	}
	if keyPEM == nil && publicPEM != nil {
		return fmt.Errorf("%s is missing, but %s is here; restore the key, or run `kubeinit reset` to start over", keyPath, publicPath)
	}
	if keyPEM == nil {
		if err := refuseBesideEtcdData(h, cfg, keyPath); err != nil {
			return err
		}
	}
	key, err := ensureIrreplaceableKey(ctx, h, cfg, keyPath, keyPEM)
	if err != nil {
		return err
	}
	// During a rotation sa.pub holds several keys.
	if trusted, err := keyutil.ParsePublicKeysPEM(publicPEM); err == nil {
		if !slices.ContainsFunc(trusted, func(public any) bool { return pki.IsKeyOf(key, public) }) {
			return fmt.Errorf("%s does not belong to %s; remove it to have it derived again", publicPath, keyPath)
		}
		event.Emit(ctx, event.Event{Kind: event.Kept, Text: publicPath})
		return nil
	}
	if publicPEM, err = pki.EncodePublicKey(key); err != nil {
		return err
	}
	return h.EnsureFile(ctx, host.File{Path: publicPath, Data: publicPEM, Mode: 0o600, Secret: true, Reason: "it is damaged"})
}
