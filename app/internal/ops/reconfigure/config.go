package reconfigure

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/config"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/configfile"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/marknode"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/phases/uploadconfig"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/release"
)

// adopt sets Config, the desired configuration, from a file's documents. A document that the file lacks keeps its stored value.
// It returns the patches that the file names for this node, or nil.
func (r *applyRun) adopt(ctx context.Context, file *config.File) (*v1beta4.Patches, error) {
	r.Config = new(*r.Stored)
	r.storesCluster, r.storesKubelet = file.Has(v1beta4.KindCluster), file.Has(v1beta4.KindKubelet)
	if !r.storesCluster {
		file.Cluster = r.Stored.Cluster
	}
	// The profile is checked against these too.
	if !r.storesKubelet {
		file.Kubelet = r.Stored.Kubelet
	}
	if !file.Has(v1beta4.KindKubeProxy) {
		file.KubeProxy = r.Stored.KubeProxy
	}
	// A label such as stable-1 only chose the cluster's initial version, so use the stored version.
	if version := &file.Cluster.KubernetesVersion; *version == "" || release.IsLabel(strings.TrimPrefix(*version, "release/")) {
		*version = r.Stored.Cluster.KubernetesVersion
	}
	if err := configfile.Check(ctx, file, slices.DeleteFunc(file.Documents(), func(kind string) bool { return kind == v1beta4.KindJoin || kind == v1beta4.KindInit })...); err != nil {
		return nil, err
	}
	config.Normalise(&file.Cluster)
	r.Config.Cluster = file.Cluster
	// A rebuilt configuration spells out an endpoint that the file may give without its port, or not at all.
	if r.Damage == nil && r.Stored.Cluster.ControlPlaneEndpoint != "" && r.Config.Endpoint() == r.Stored.Endpoint() {
		r.Config.Cluster.ControlPlaneEndpoint = r.Stored.Cluster.ControlPlaneEndpoint
	}
	if r.storesKubelet {
		r.Config.Kubelet = file.Kubelet
	}
	if file.Has(v1beta4.KindKubeProxy) {
		r.Config.KubeProxy = file.KubeProxy
	}
	r.Config.SetComponentDefaults()
	switch {
	case !file.Has(v1beta4.KindKubeProxy):
		r.Config.KubeProxy = r.Stored.KubeProxy
	case r.Stored.KubeProxy == nil:
		r.Config.KubeProxy = nil
		event.Warn(ctx, "the file's %s is not used: this is a worker, or the cluster has no kube-proxy", v1beta4.KindKubeProxy)
	}
	return r.adoptNode(ctx, file)
}

// planRepair lets a file replace a stored configuration that is missing or damaged. What the file lacks is stored as this node has it.
func (r *applyRun) planRepair(ctx context.Context, file *config.File) error {
	switch {
	case r.Damage == nil:
		return nil
	case !uploadconfig.Repairable(r.Damage) || !file.Has(v1beta4.KindCluster) && !file.Has(v1beta4.KindKubelet):
		return r.Damage
	}
	event.Warn(ctx, "%s\n  The file is compared with this node instead, and then stored.", failure.FirstLine(r.Damage))
	r.storesCluster, r.storesKubelet = true, true
	// The node shows only which address the endpoint is, not how it was written.
	if r.Config.Endpoint() == r.Stored.Endpoint() {
		r.Stored.Cluster.ControlPlaneEndpoint = r.Config.Cluster.ControlPlaneEndpoint
	}
	return nil
}

// adoptNode takes the file's node settings only if they are meant for this node, since one file is often used on all nodes.
func (r *applyRun) adoptNode(ctx context.Context, file *config.File) (*v1beta4.Patches, error) {
	state, err := nodestate.Classify(r.Host)
	if err != nil {
		return nil, err
	}
	for _, document := range []struct {
		kind     string
		fields   configfile.NodeFields
		endpoint v1beta4.APIEndpoint
	}{
		{v1beta4.KindInit, configfile.InitFields(file), file.Init.LocalAPIEndpoint},
		{v1beta4.KindJoin, configfile.JoinFields(file), cmp.Or(file.Join.ControlPlane, &v1beta4.JoinControlPlane{}).LocalAPIEndpoint},
	} {
		node := document.fields.Registration
		if !file.Has(document.kind) {
			continue
		}
		mine := state.Joined == (document.kind == v1beta4.KindJoin)
		if address, err := netip.ParseAddr(document.endpoint.AdvertiseAddress); node.Name != "" {
			mine = strings.EqualFold(node.Name, r.Config.Node.Name)
		} else if err == nil && !address.IsUnspecified() {
			mine = address == r.Config.AdvertiseAddress()
		}
		if !mine {
			event.Note(ctx, "the file's %s is for another node, and is not used", document.kind)
			continue
		}
		if node.KubeletExtraArgs != nil {
			r.Config.Node.KubeletExtraArgs = withIdentity(node.KubeletExtraArgs, r.Config.Node.KubeletExtraArgs)
		}
		if name, err := config.NodeName(r.Host, r.Config.Node); err != nil || name != r.Config.Node.Name {
			return nil, cmp.Or(err, fmt.Errorf("hostname-override cannot rename the node %s, whose certificate names it; run `kubeinit reset`, and join again", r.Config.Node.Name))
		}
		r.Config.Node.ImagePullPolicy, r.Config.Node.ImagePullSerial = cmp.Or(node.ImagePullPolicy, corev1.PullIfNotPresent), node.ImagePullSerial
		// /var/run is a symlink to /run.
		socket := func(text string) string { return strings.TrimPrefix(strings.TrimPrefix(text, "unix://"), "/var") }
		if node.CRISocket != "" && socket(node.CRISocket) != socket(r.Config.Node.CRISocket) {
			event.Warn(ctx, "the file's criSocket is not used: this node keeps %s", r.Config.Node.CRISocket)
		}
		if port := document.endpoint.BindPort; port != 0 && r.IsControlPlane() && port != r.Config.LocalAPIEndpoint.BindPort {
			event.Warn(ctx, "the file's bindPort is not used: this node keeps %d", r.Config.LocalAPIEndpoint.BindPort)
		}
		r.Ignored = slices.Concat(r.Ignored, node.IgnorePreflightErrors)
		return *document.fields.Patches, checkRegistration(file, document.kind)
	}
	return nil, nil
}

// checkRegistration validates only a document's nodeRegistration. The rest of it is used only by init or join.
func checkRegistration(file *config.File, kind string) error {
	_, err := file.Check(false, kind)
	return configfile.KeepErrors(err, func(f config.Fault) bool { return strings.HasPrefix(f.Field, "nodeRegistration") })
}

// withIdentity returns the kubelet's new flags, plus the current flags that identify the node, which a file need not repeat.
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

// changedParts says what the other nodes will have to apply once Config is stored.
func (r *applyRun) changedParts() (parts []string) {
	was, is := r.Stored, r.Config
	for part, changed := range map[string]bool{
		marknode.PendingControlPlane: !uploadconfig.SameCluster(was.Cluster, is.Cluster) || !reflect.DeepEqual(was.Settings.Backup, is.Settings.Backup),
		marknode.PendingKubelet:      !uploadconfig.SameKubelet(was.Kubelet, is.Kubelet) || was.Settings.Profile != is.Settings.Profile,
		marknode.PendingEndpoint:     r.movesClients(),
		marknode.PendingAgent:        is.Agent != was.Agent || is.ProvidedAgent() != was.ProvidedAgent(),
		marknode.PendingVirtualIP:    !slices.Equal(is.VirtualIPs(), was.VirtualIPs()) || is.Settings.VirtualIP != was.Settings.VirtualIP,
		marknode.PendingTimers:       !reflect.DeepEqual(was.Settings.CertificateRenewal, is.Settings.CertificateRenewal),
	} {
		if changed {
			parts = append(parts, part)
		}
	}
	for _, cert := range certs.Table() {
		for _, name := range cert.ConfiguredNames(was) {
			if !slices.Contains(cert.ConfiguredNames(is), name) {
				parts = append(parts, marknode.PendingRemoval+cert.Name+"="+name)
			}
		}
	}
	return parts
}

// movesClients reports whether this round changes where kubelets and administrators reach the API.
func (r *applyRun) movesClients() bool {
	server := r.Config.Rollout.Server
	return r.Stored.Cluster.ControlPlaneEndpoint != r.Config.Cluster.ControlPlaneEndpoint || server != "" && server != r.Stored.Rollout.Server
}
