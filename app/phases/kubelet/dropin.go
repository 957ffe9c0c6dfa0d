package kubelet

import (
	"context"
	"fmt"
	"strings"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/phases/internal/systemdunit"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// dropInPath sorts before the kubeadm package's 10-kubeadm.conf, which so takes over if it is installed later.
const dropInPath = systemdunit.Dir + "kubelet.service.d/05-kubeinit.conf"

const dropInFormat = `# Written by kubeinit. Put flags of your own in KUBELET_EXTRA_ARGS, in /etc/default/kubelet.
[Service]
EnvironmentFile=-` + kubeinit.KubeletFlagsFile + `
EnvironmentFile=-/etc/default/kubelet
EnvironmentFile=-/etc/sysconfig/kubelet
ExecStart=
ExecStart=%s --bootstrap-kubeconfig=` + kubeinit.BootstrapKubeconfig + ` --kubeconfig=` + kubeinit.KubeletKubeconfig +
	` --config=` + kubeinit.KubeletConfigFile + ` $KUBELET_KUBEADM_ARGS $KUBELET_EXTRA_ARGS
`

// NeedsDropIn reports whether a unit starts the kubelet with no argument at all, as the kubelet's package alone does.
func NeedsDropIn(unit host.Unit) bool { return len(strings.Fields(unit.Command)) == 1 }

// Binary returns the path of the kubelet that a unit starts, or else of the one that is installed, or "".
func Binary(h *host.Host, unit host.Unit) string {
	if program, _, _ := strings.Cut(unit.Command, " "); strings.HasPrefix(program, "/") && strings.HasSuffix(program, "/kubelet") {
		return program
	}
	return h.FindBinary("kubelet")
}

// Restart restarts the kubelet, with a drop-in if its unit needs one.
func Restart(ctx context.Context, h *host.Host) error {
	unit, err := h.Services.Status(ctx, Unit)
	if err != nil {
		return err
	}
	if !NeedsDropIn(unit) {
		return h.Services.Restart(ctx, Unit)
	}
	if err := h.EnsureFile(ctx, host.File{Path: dropInPath, Data: fmt.Appendf(nil, dropInFormat, unit.Command), Mode: 0o644}); err != nil {
		return err
	}
	return h.Services.Enable(ctx, Unit)
}
