package agent

import (
	"context"
	"fmt"
	"net/netip"
	"strings"

	coordinationv1 "k8s.io/api/coordination/v1"
	"k8s.io/utils/ptr"

	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// Found makes the agent hold the virtual IP without an election, until EndFounding is called. It is for a cluster that does not exist yet.
func Found(ctx context.Context, h *host.Host) error {
	if err := h.EnsureDir(configDir, 0o700); err != nil {
		return err
	}
	return h.EnsureFile(event.Quiet(ctx), host.File{Path: foundingPath, Data: []byte{}, Mode: 0o644})
}

// EndFounding makes the agent hold the virtual IP by election from now on. Call it before another control plane can join.
func EndFounding(ctx context.Context, h *host.Host) error {
	return h.Remove(event.Quiet(ctx), foundingPath)
}

// Yield asks the agent to hand the virtual IP to another control plane before this one's API server or etcd stops.
// If the handover fails, the address still moves just after the stop, so Yield returns no error.
func Yield(ctx context.Context, h *host.Host) {
	config, _ := ReadConfig(h)
	if servers, _ := Servers(h); len(config.VirtualIPs()) == 0 || len(servers) < 2 || h.Files.WriteFile(yieldPath, nil, 0o644) != nil {
		return
	}
	_ = h.Wait(ctx, "the agent to give up the virtual IP", renewDeadline, func(context.Context) error {
		for _, text := range config.VirtualIPs() {
			if address, _ := netip.ParseAddr(text); h.Machine.OwnsAddress(address) {
				return fmt.Errorf("this node still has %s", address)
			}
		}
		return nil
	})
}

// HolderOf returns the node that the Lease of a virtual IP names, or "".
func HolderOf(ctx context.Context, cluster *kube.Cluster, address string) (string, error) {
	lease := &coordinationv1.Lease{ObjectMeta: kube.System(leaseName(address))}
	_, err := cluster.Get(ctx, lease)
	node, _, _ := strings.Cut(ptr.Deref(lease.Spec.HolderIdentity, ""), "_")
	return node, err
}

// DeleteLease deletes the Lease of an address that is no longer a virtual IP.
func DeleteLease(ctx context.Context, cluster *kube.Cluster, address string) error {
	_, err := cluster.Delete(ctx, &coordinationv1.Lease{ObjectMeta: kube.System(leaseName(address))})
	return err
}
