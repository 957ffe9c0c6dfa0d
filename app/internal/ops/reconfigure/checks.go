package reconfigure

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/node"
	"github.com/kubeinit/kubeinit/app/internal/readyz"
	"github.com/kubeinit/kubeinit/app/internal/schedule"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/phases/marknode"
	"github.com/kubeinit/kubeinit/app/phases/nodeconfig"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/util/event"
)

// checks returns the preflight checks that refuse a change which cannot be applied safely.
func (r *applyRun) checks(ctx context.Context, sys *node.System) ([]preflight.Check, error) {
	checks, err := r.manifestChecks(ctx, sys)
	if err != nil {
		return nil, err
	}
	if _, err := kubelet.Configuration(ctx, r.Host, r.Config, r.Patches); err != nil {
		return nil, err
	}
	checks = append(checks, preflight.Immutable(r.Stored, r.Config), preflight.NodeIP(r.Host, r.Config), schedule.Check(r.Host, r.Config))
	checks = append(checks, preflight.Agent(r.Host, r.Config)...)
	if !r.IsControlPlane() {
		if len(r.changedParts()) > 0 || r.storesSettings {
			return nil, errors.New("that differs from the stored configuration, which a worker cannot change; apply it on a control plane first")
		}
		return checks, nil
	}
	local, err := nodeconfig.FromHost(ctx, r.Host)
	if err != nil {
		return nil, err
	}
	checks = append(checks, preflight.Check{Name: "KubernetesVersion", Run: func(context.Context) error {
		if have, want := local.Cluster.KubernetesVersion, r.Stored.Cluster.KubernetesVersion; have != want {
			return fmt.Errorf("this node runs %s, and the cluster is at %s; finish the upgrade first, with `kubeinit upgrade node` or `kubeinit upgrade apply`", have, want)
		}
		return nil
	}}, preflight.Check{Name: "ControlPlaneEndpoint", Run: r.checkNewEndpoint}, preflight.Check{Name: "RemovedSANs", Run: r.checkRemovedNames})
	isNew := !slices.Contains(r.Stored.VirtualIPs(), r.Config.Settings.VirtualIP)
	checks = append(checks, preflight.VirtualIP(r.Host, r.Config, isNew))
	if etcd := r.Config.Cluster.Etcd.Local; etcd != nil && etcd.ImageTag != "" {
		checks = append(checks, preflight.EtcdUpgrade(r.Host, r.DialEtcd, etcd.ImageTag))
	}
	return checks, nil
}

// manifestChecks returns the node's ManifestChecks. On a control plane they run in a dry run that already has the files which this run would write.
func (r *applyRun) manifestChecks(ctx context.Context, sys *node.System) ([]preflight.Check, error) {
	if !r.IsControlPlane() {
		return r.ManifestChecks(ctx, true)
	}
	written := *r
	written.Node = *r.In(sys.DryRun())
	silent := event.Silent(ctx)
	problems := []error{written.keyNode().WriteKeys(silent, r.keys)}
	for _, component := range kubeinit.StaticPods() {
		problems = append(problems, r.files.Write(silent, written.Host, r.Config, component))
	}
	checks, err := written.ManifestChecks(ctx, true)
	// By the time the encryption state lists no key, etcd has been verified to hold nothing encrypted.
	if r.keys.Goal != "" && !r.keys.NeedsFile() {
		checks = slices.DeleteFunc(checks, func(check preflight.Check) bool { return check.Name == "Encryption" })
	}
	return checks, errors.Join(append(problems, err)...)
}

func (r *applyRun) gainsEndpoint() bool {
	return r.Stored.Cluster.ControlPlaneEndpoint == "" && r.Config.Cluster.ControlPlaneEndpoint != ""
}

func (r *applyRun) checkNewEndpoint(ctx context.Context) error {
	if !r.gainsEndpoint() {
		return nil
	}
	// Any answer will do: a server may admit no anonymous request.
	if answer := readyz.Probe(ctx, r.Host, r.Config.Endpoint()); answer.Unreachable() {
		return fmt.Errorf("%w; it must reach the API server at %s before the cluster is pointed at it", answer.Err, r.Config.LocalEndpoint())
	}
	return nil
}

// removedNames returns the SANs to remove from a certificate: those that this run takes out of the
// configuration, and those that a run on another control plane has taken out.
func (r *applyRun) removedNames(cert certs.Cert) []string {
	if !cert.Needed(r.Config) {
		return nil
	}
	removed := slices.Clone(cert.ConfiguredNames(r.Stored))
	for _, part := range r.Pending {
		if name, found := strings.CutPrefix(part, marknode.PendingRemoval+cert.Name+"="); found {
			removed = append(removed, name)
		}
	}
	return cert.Unneeded(r.Config, removed)
}

// checkRemovedNames refuses to remove a SAN from the API server's certificate if one of this node's kubeconfigs uses that name.
func (r *applyRun) checkRemovedNames(context.Context) error {
	for _, cert := range certs.Table() {
		for _, path := range kubeconfig.Paths() {
			name, _, _ := net.SplitHostPort(kubeconfig.Endpoint(r.Host, path))
			if cert.Name == "apiserver" && slices.Contains(r.removedNames(cert), name) {
				return fmt.Errorf("%s reaches the API server as %s, which would leave its certificate; keep that name in apiServer.certSANs", path, name)
			}
		}
	}
	return nil
}
