package cmd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/phases/marknode"
	"github.com/kubeinit/kubeinit/app/phases/nodeconfig"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/preflight"
	"github.com/kubeinit/kubeinit/app/phases/uploadconfig"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/release"
)

// adopt makes a file's documents the ones to reach. A document that it lacks stays as it is stored.
// It returns the patches that the file names for this node, or nil.
func (r *applyRun) adopt(ctx context.Context, file *config.File) (*v1beta4.Patches, error) {
	r.cfg = new(*r.stored)
	r.storesCluster, r.storesKubelet = file.Has(v1beta4.KindCluster), file.Has(v1beta4.KindKubelet)
	if !r.storesCluster {
		file.Cluster = r.stored.Cluster
	}
	// A label such as stable-1 said where the cluster began.
	if version := &file.Cluster.KubernetesVersion; *version == "" || release.IsLabel(strings.TrimPrefix(*version, "release/")) {
		*version = r.stored.Cluster.KubernetesVersion
	}
	if err := check(ctx, file, slices.DeleteFunc(file.Documents(), func(kind string) bool { return kind == v1beta4.KindJoin || kind == v1beta4.KindInit })...); err != nil {
		return nil, err
	}
	config.Normalise(&file.Cluster)
	if r.cfg.Cluster = file.Cluster; r.stored.EncryptsSecrets() {
		r.cfg.EncryptSecrets()
	}
	// A rebuilt configuration spells out an endpoint that the file may give without its port, or not at all.
	if r.damage == nil && r.stored.Cluster.ControlPlaneEndpoint != "" && r.cfg.Endpoint() == r.stored.Endpoint() {
		r.cfg.Cluster.ControlPlaneEndpoint = r.stored.Cluster.ControlPlaneEndpoint
	}
	if r.storesKubelet {
		r.cfg.Kubelet = file.Kubelet
	}
	if file.Has(v1beta4.KindKubeProxy) {
		r.cfg.KubeProxy = file.KubeProxy
	}
	r.cfg.SetComponentDefaults()
	switch {
	case !file.Has(v1beta4.KindKubeProxy):
		r.cfg.KubeProxy = r.stored.KubeProxy
	case r.stored.KubeProxy == nil:
		r.cfg.KubeProxy = nil
		event.Warn(ctx, "the file's %s is not used: this is a worker, or the cluster has no kube-proxy", v1beta4.KindKubeProxy)
	}
	return r.adoptNode(ctx, file)
}

// planRepair lets a file replace a stored configuration that is missing or damaged. What the file lacks is stored as this node has it.
func (r *applyRun) planRepair(ctx context.Context, file *config.File) error {
	switch {
	case r.damage == nil:
		return nil
	case !uploadconfig.Repairable(r.damage) || !file.Has(v1beta4.KindCluster) && !file.Has(v1beta4.KindKubelet):
		return r.damage
	}
	event.Warn(ctx, "%s\n  The file is compared with this node instead, and then stored.", firstLine(r.damage))
	r.storesCluster, r.storesKubelet = true, true
	// The node shows only where the endpoint leads, not how it was written.
	if r.cfg.Endpoint() == r.stored.Endpoint() {
		r.stored.Cluster.ControlPlaneEndpoint = r.cfg.Cluster.ControlPlaneEndpoint
	}
	return nil
}

// firstLine is an error without its advice.
func firstLine(err error) string {
	line, _, _ := strings.Cut(err.Error(), "\n")
	return strings.TrimSuffix(line, ".")
}

// adoptNode takes the file's node settings only where they are this node's: one file often serves all.
func (r *applyRun) adoptNode(ctx context.Context, file *config.File) (*v1beta4.Patches, error) {
	state, err := nodestate.Classify(r.host)
	if err != nil {
		return nil, err
	}
	for _, document := range []struct {
		kind     string
		fields   nodeFields
		endpoint v1beta4.APIEndpoint
	}{
		{v1beta4.KindInit, initFields(file), file.Init.LocalAPIEndpoint},
		{v1beta4.KindJoin, joinFields(file), cmp.Or(file.Join.ControlPlane, &v1beta4.JoinControlPlane{}).LocalAPIEndpoint},
	} {
		node := document.fields.registration
		if !file.Has(document.kind) {
			continue
		}
		mine := state.Joined == (document.kind == v1beta4.KindJoin)
		if address, err := netip.ParseAddr(document.endpoint.AdvertiseAddress); node.Name != "" {
			mine = strings.EqualFold(node.Name, r.cfg.Node.Name)
		} else if err == nil && !address.IsUnspecified() {
			mine = address == r.cfg.AdvertiseAddress()
		}
		if !mine {
			event.Note(ctx, "the file's %s is for another node, and is not used", document.kind)
			continue
		}
		if node.KubeletExtraArgs != nil {
			r.cfg.Node.KubeletExtraArgs = withIdentity(node.KubeletExtraArgs, r.cfg.Node.KubeletExtraArgs)
		}
		if name, err := config.NodeName(r.host, r.cfg.Node); err != nil || name != r.cfg.Node.Name {
			return nil, cmp.Or(err, fmt.Errorf("hostname-override cannot rename the node %s, whose certificate names it; run reset, and join again", r.cfg.Node.Name))
		}
		r.cfg.Node.ImagePullPolicy, r.cfg.Node.ImagePullSerial = cmp.Or(node.ImagePullPolicy, corev1.PullIfNotPresent), node.ImagePullSerial
		// /var/run leads to /run.
		socket := func(text string) string { return strings.TrimPrefix(strings.TrimPrefix(text, "unix://"), "/var") }
		if node.CRISocket != "" && socket(node.CRISocket) != socket(r.cfg.Node.CRISocket) {
			event.Warn(ctx, "the file's criSocket is not used: this node keeps %s", r.cfg.Node.CRISocket)
		}
		if port := document.endpoint.BindPort; port != 0 && r.isControlPlane() && port != r.cfg.LocalAPIEndpoint.BindPort {
			event.Warn(ctx, "the file's bindPort is not used: this node keeps %d", r.cfg.LocalAPIEndpoint.BindPort)
		}
		r.ignored = slices.Concat(r.ignored, node.IgnorePreflightErrors)
		return *document.fields.patches, checkRegistration(file, document.kind)
	}
	return nil, nil
}

// checkRegistration passes over the rest of a document, which only a first run uses.
func checkRegistration(file *config.File, kind string) error {
	_, err := file.Check(false, kind)
	return keepFaults(err, func(f config.Fault) bool { return strings.HasPrefix(f.Field, "nodeRegistration") })
}

// withIdentity adds to the kubelet's new flags those present ones that say which node it is, and that a file need not repeat.
func withIdentity(given, present []v1beta4.Arg) []v1beta4.Arg {
	args := slices.Clone(given)
	for _, name := range []string{kubeinit.NodeIPFlag, "hostname-override", "register-with-taints", "pod-infra-container-image"} {
		_, replaced := kubeinit.ArgValue(given, name)
		if value, has := kubeinit.ArgValue(present, name); has && !replaced {
			args = append(args, v1beta4.Arg{Name: name, Value: value})
		}
	}
	return args
}

// checks refuse what cannot be applied safely.
func (r *applyRun) checks(ctx context.Context) ([]preflight.Check, error) {
	checks, err := r.manifestChecks(ctx, true)
	if err != nil {
		return nil, err
	}
	if _, err := kubelet.Configuration(ctx, r.host, r.cfg, r.patches); err != nil {
		return nil, err
	}
	checks = append(checks, preflight.Immutable(r.stored, r.cfg), preflight.NodeIP(r.host, r.cfg))
	checks = append(checks, preflight.Agent(r.host, r.cfg)...)
	if !r.isControlPlane() {
		if parts := r.changedParts(); len(parts) > 0 {
			return nil, errors.New("that differs from the stored configuration, which a worker cannot change; apply it on a control plane first")
		}
		return checks, nil
	}
	local, err := nodeconfig.FromHost(ctx, r.host)
	if err != nil {
		return nil, err
	}
	checks = append(checks, preflight.Check{Name: "KubernetesVersion", Run: func(context.Context) error {
		if have, want := local.Cluster.KubernetesVersion, r.stored.Cluster.KubernetesVersion; have != want {
			return fmt.Errorf("this node runs %s, and the cluster is at %s; finish the upgrade first, with `kubeinit upgrade node` or `kubeinit upgrade apply`", have, want)
		}
		return nil
	}}, preflight.Check{Name: "ControlPlaneEndpoint", Run: r.checkNewEndpoint}, preflight.Check{Name: "RemovedSANs", Run: r.checkRemovedNames})
	if etcd := r.cfg.Cluster.Etcd.Local; etcd != nil && etcd.ImageTag != "" {
		checks = append(checks, preflight.EtcdUpgrade(r.host, r.dialEtcd, etcd.ImageTag))
	}
	return checks, nil
}

func (r *applyRun) gainsEndpoint() bool {
	return r.stored.Cluster.ControlPlaneEndpoint == "" && r.cfg.Cluster.ControlPlaneEndpoint != ""
}

func (r *applyRun) checkNewEndpoint(ctx context.Context) error {
	if !r.gainsEndpoint() {
		return nil
	}
	// Any answer will do: a server may admit no anonymous request.
	if err := r.host.Machine.Probe(ctx, "https://"+r.cfg.Endpoint()+"/readyz"); err != nil && !errors.As(err, new(*host.StatusError)) {
		return fmt.Errorf("%w; it must lead to the API server at %s before the cluster is pointed at it", err, r.cfg.LocalEndpoint())
	}
	return nil
}

// removedNames returns the names that are to leave a certificate: those that this run takes out of the
// configuration, and those that a run on another control plane has taken out.
func (r *applyRun) removedNames(cert certs.Cert) []string {
	if !cert.Needed(r.cfg) {
		return nil
	}
	removed := slices.Clone(cert.ConfiguredNames(r.stored))
	for _, part := range r.pending {
		if name, found := strings.CutPrefix(part, marknode.PendingRemoval+cert.Name+"="); found {
			removed = append(removed, name)
		}
	}
	return cert.Unneeded(r.cfg, removed)
}

// checkRemovedNames refuses to take a name from the API server by which this node reaches it.
func (r *applyRun) checkRemovedNames(context.Context) error {
	for _, cert := range certs.Table() {
		for _, path := range kubeconfig.Paths() {
			name, _, _ := net.SplitHostPort(kubeconfig.Endpoint(r.host, path))
			if cert.Name == "apiserver" && slices.Contains(r.removedNames(cert), name) {
				return fmt.Errorf("%s reaches the API server as %s, which would leave its certificate; keep that name in apiServer.certSANs", path, name)
			}
		}
	}
	return nil
}

// changedParts says what the other nodes will have to apply once cfg is stored.
func (r *applyRun) changedParts() (parts []string) {
	if !uploadconfig.SameCluster(r.stored.Cluster, r.cfg.Cluster) {
		parts = append(parts, marknode.PendingControlPlane)
	}
	for _, cert := range certs.Table() {
		for _, name := range cert.ConfiguredNames(r.stored) {
			if !slices.Contains(cert.ConfiguredNames(r.cfg), name) {
				parts = append(parts, marknode.PendingRemoval+cert.Name+"="+name)
			}
		}
	}
	if !uploadconfig.SameKubelet(r.stored.Kubelet, r.cfg.Kubelet) {
		parts = append(parts, marknode.PendingKubelet)
	}
	if r.gainsEndpoint() {
		parts = append(parts, marknode.PendingEndpoint)
	}
	if r.cfg.Agent != r.stored.Agent {
		parts = append(parts, marknode.PendingAgent)
	}
	return parts
}
