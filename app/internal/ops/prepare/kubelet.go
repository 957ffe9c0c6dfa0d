package prepare

import (
	"context"
	"fmt"

	"github.com/kubeinit/kubeinit/app/internal/ops/member"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
)

// The unit gives the kubelet no arguments, so that init and join add their drop-in.
// They also enable the unit: started with no configuration, a kubelet would run standalone and hold its port.
const kubeletUnitFormat = `[Unit]
Description=kubelet: The Kubernetes Node Agent
Wants=network-online.target
After=network-online.target containerd.service
StartLimitIntervalSec=0

[Service]
ExecStart=%s
Restart=always
RestartSec=10

[Install]
WantedBy=multi-user.target
`

func (r *run) ensureKubelet(ctx context.Context) error {
	unit, err := r.host.Services.Status(ctx, kubelet.Unit)
	if err != nil {
		return err
	}
	for _, file := range r.unitFiles(kubelet.Unit, unit, fmt.Sprintf(kubeletUnitFormat, r.kubelet.path)) {
		if err := r.host.EnsureFile(ctx, file); err != nil {
			return err
		}
		if err := r.reloadUnits(ctx); err != nil {
			return err
		}
	}
	install := func(ctx context.Context) error { return r.install(ctx, r.kubelet) }
	switch {
	case !r.kubelet.due || !r.isNode:
		return install(ctx)
	case r.postpones(r.kubelet.change()):
		return nil
	// Without a working kubelet there is nothing to roll back to, and the cluster may be down until one is installed.
	case r.planning || r.kubelet.found == "":
		if err := install(ctx); err != nil {
			return err
		}
		return r.act(ctx, "restart "+kubelet.Unit, func() error { return kubelet.Restart(ctx, r.host) })
	}
	if err = member.ReplaceKubelet(ctx, r.sys, install); err != nil && ctx.Err() == nil {
		// The download may be what is wrong, and the next run may have a better bundle.
		_ = r.host.Files.RemoveAll(r.kubelet.download())
	}
	return err
}
