package certs

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/journal"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// RestrictKeys takes away the access that others have to the files that hold a node's keys.
func RestrictKeys(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig) error {
	paths := []string{
		kubeinit.AdminKubeconfig, kubeinit.SuperAdminKubeconfig, kubeinit.ControllerManagerKubeconfig, kubeinit.SchedulerKubeconfig,
		kubeinit.KubeletKubeconfig, kubeinit.BootstrapKubeconfig, cfg.KubeletClientCertPath(), cfg.KubeletServerCertPath(),
		path.Join(path.Dir(cfg.KubeletClientCertPath()), "kubelet.key"), cfg.EncryptionKeyPath(), cfg.CertPath("sa.key"), cfg.CertPath("next-sa.key"),
	}
	for _, cert := range Table() {
		if paths = append(paths, cfg.CertPath(cert.File+".key")); cert.Issuer == "" {
			paths = append(paths, cfg.CertPath("next-"+cert.Name+".key"))
		}
	}
	for _, file := range paths {
		present, err := h.Files.Access(file)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err != nil {
			return err
		}
		if wanted := present.Within(0o600); wanted != present {
			if err := h.Files.SetAccess(file, wanted); err != nil {
				return err
			}
			reason := fmt.Sprintf("others have access to this key, so its mode goes from %04o to %04o", present.Mode, wanted.Mode)
			journal.Record(ctx, journal.Entry{Action: journal.Update, What: file, Reason: reason})
		}
	}
	return nil
}
