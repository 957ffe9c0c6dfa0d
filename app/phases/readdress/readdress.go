// Package readdress moves a node, or the cluster's endpoint, to another address. It edits what is
// there, so it needs no API server to start with, and keeps what was edited by hand.
package readdress

import (
	"cmp"
	"context"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"time"

	"sigs.k8s.io/yaml"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/phases/addons"
	"github.com/kubeinit/kubeinit/app/phases/bootstraptoken/master"
	"github.com/kubeinit/kubeinit/app/phases/certs"
	"github.com/kubeinit/kubeinit/app/phases/etcd"
	"github.com/kubeinit/kubeinit/app/phases/kubeconfig"
	"github.com/kubeinit/kubeinit/app/phases/uploadconfig"
	"github.com/kubeinit/kubeinit/app/util/await"
	etcdutil "github.com/kubeinit/kubeinit/app/util/etcd"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// Move is a change of address, of endpoint, or of both. For what does not change, the old and the new value are equal.
type Move struct {
	From, To netip.Addr
	// These are the host:port at which the cluster's clients reach the API.
	FromEndpoint, ToEndpoint string
	// Given is the endpoint that the user has named, or "".
	Given string
	// OtherHost means that To belongs to a different host, so an external etcd at the old address has not moved with it.
	OtherHost bool
}

// NewMove works out the new endpoint from the former one.
func NewMove(from, to netip.Addr, formerEndpoint, given string) Move {
	return Move{From: from, To: to, FromEndpoint: formerEndpoint, ToEndpoint: Endpoint(from, to, formerEndpoint, given), Given: given}
}

// tokenNames are flags whose address is only a name, which every token that has been issued carries.
const tokenNames = `(?:service-account-issuer|api-audiences)(?:=|\n *value: ).*|`

// These find whole addresses, so that 10.0.0.1 is not taken for a part of 10.0.0.12.
var (
	ipv4Like = regexp.MustCompile(tokenNames + `[\w.]+(/\d+)?`)
	ipv6Like = regexp.MustCompile(tokenNames + `[\w:]+(/\d+)?`)
)

func (m Move) rewrite(text string) string {
	addressLike := ipv6Like
	if m.From.Is4() {
		addressLike = ipv4Like
	}
	return addressLike.ReplaceAllStringFunc(text, func(word string) string {
		if address, err := netip.ParseAddr(word); err == nil && address == m.From {
			return m.To.String()
		}
		return word
	})
}

// Host rewrites a control plane's files. The originals are copied to backupDir.
func (m Move) Host(ctx context.Context, h *host.Host, cfg *kubeinit.ClusterRuntimeConfig, backupDir string) error {
	kept := append(kubeconfig.Paths(), kubeinit.ManifestsDir, kubeinit.KubeletFlagsFile, kubeinit.KubeletConfigFile)
	leaves := slices.DeleteFunc(certs.Table(), func(c certs.Cert) bool {
		return !c.Needed(cfg) || !slices.Contains([]string{"apiserver", "etcd-server", "etcd-peer"}, c.Name)
	})
	for _, leaf := range leaves {
		kept = append(kept, cfg.CertPath(leaf.File+".crt"))
	}
	if err := h.KeepCopies(backupDir, kept...); err != nil {
		return err
	}
	event.Act(ctx, "save this node's current files in %s", backupDir)
	for _, leaf := range leaves {
		names := []string{m.To.String()}
		if endpoint, _, _ := net.SplitHostPort(m.ToEndpoint); leaf.Name == "apiserver" {
			names = append(names, endpoint)
		}
		if err := leaf.ChangeNames(ctx, h, cfg, m.From.String(), names...); err != nil {
			return err
		}
	}
	// Where the endpoint is this node's address, the components' kubeconfigs must follow the node and the administrators' the endpoint.
	local := func(address netip.Addr) string {
		return netip.AddrPortFrom(address, uint16(cfg.LocalAPIEndpoint.BindPort)).String()
	}
	if err := kubeconfig.Repoint(ctx, h, m.FromEndpoint, m.ToEndpoint, kubeinit.AdminKubeconfig, kubeinit.SuperAdminKubeconfig); err != nil {
		return err
	}
	err := kubeconfig.Repoint(ctx, h, local(m.From), local(m.To), kubeinit.ControllerManagerKubeconfig, kubeinit.SchedulerKubeconfig, kubeinit.KubeletKubeconfig)
	if err == nil && m.FromEndpoint != local(m.To) {
		err = kubeconfig.Repoint(ctx, h, m.FromEndpoint, m.ToEndpoint, kubeconfig.Paths()...)
	}
	for _, component := range kubeinit.StaticPods() {
		if err == nil && m.From != m.To {
			err = podmanifest.Edit(ctx, h, component, m.rewrite)
		}
	}
	if err != nil {
		return err
	}
	return m.KubeletSettings(ctx, h)
}

// KubeletSettings rewrites the address in the kubelet's flags and configuration.
func (m Move) KubeletSettings(ctx context.Context, h *host.Host) error {
	for _, path := range []string{kubeinit.KubeletFlagsFile, kubeinit.KubeletConfigFile} {
		data, err := h.Read(path)
		if err == nil && data != nil && m.From != m.To {
			err = h.EnsureFile(ctx, host.File{Path: path, Data: []byte(m.rewrite(string(data))), Mode: 0o644})
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// WarnOfOthers names the files that still hold the old address, and are not kubeinit's to change.
func (m Move) WarnOfOthers(ctx context.Context, h *host.Host) {
	for _, path := range []string{"/etc/hosts", "/etc/default/kubelet", "/etc/sysconfig/kubelet", "/root/.kube/config"} {
		if data, _ := h.Read(path); m.From != m.To && m.rewrite(string(data)) != string(data) {
			event.Warn(ctx, "%s still names %s; change that by hand", path, m.From)
		}
	}
}

// Member tells etcd where this node's member is now. It asks that member, those that it joined, and any more.
func (m Move) Member(ctx context.Context, h *host.Host, dial etcdutil.Dialer, timeout time.Duration, more ...string) error {
	local, err := etcd.ReadLocal(h)
	if local == nil || m.From == m.To {
		return err
	}
	local.Endpoints = append(local.Endpoints, more...)
	membership, err := local.Dial(h, dial, timeout)
	if err != nil {
		return err
	}
	former := Move{From: m.To, To: m.From}.rewrite(local.PeerURL)
	// This is written as a wait so that a dry run, in which etcd is not up, skips it.
	err = h.Wait(ctx, "etcd's members", timeout, func(ctx context.Context) error {
		members, err := membership.Members(ctx)
		// Another control plane may have been given the former address since.
		if member := etcdutil.WithPeerURL(members, former); member != nil && member.Name == local.Name {
			return await.Stop(membership.SetPeerURL(ctx, member.ID, local.PeerURL))
		}
		return err
	})
	if err == nil {
		event.Act(ctx, "tell etcd that this member is at %s", local.PeerURL)
	}
	return err
}

// Cluster rewrites the ConfigMaps, and restarts kube-proxy if the endpoint has moved. It returns the
// move as the cluster has made it: the endpoint is the stored one, wherever this node's admin.conf points.
func (m Move) Cluster(ctx context.Context, cluster *kube.Cluster, local *kubeinit.ClusterRuntimeConfig, now time.Time) (Move, error) {
	revision, err := uploadconfig.Read(ctx, cluster)
	if err != nil {
		return m, err
	}
	// Only the ClusterConfiguration has to be whole.
	cfg := &kubeinit.ClusterRuntimeConfig{}
	if err := revision.Into(cfg); cfg.Cluster.KubernetesVersion == "" {
		return m, err
	}
	stored := cfg.Cluster
	port := local.LocalAPIEndpoint.BindPort
	former := (&kubeinit.ClusterRuntimeConfig{Cluster: stored, LocalAPIEndpoint: v1beta4.APIEndpoint{AdvertiseAddress: m.From.String(), BindPort: port}}).Endpoint()
	made := NewMove(m.From, m.To, former, m.Given)
	if made.OtherHost = m.OtherHost; made.FromEndpoint != made.ToEndpoint {
		err = master.RepointClusterInfo(ctx, cluster, made.ToEndpoint)
		if err == nil {
			err = addons.RepointKubeProxy(ctx, cluster, made.FromEndpoint, made.ToEndpoint, now)
		}
	}
	if err == nil {
		stored, err = made.Rewritten(stored, port)
	}
	if err != nil {
		return m, err
	}
	// An earlier run, or another control plane, may have got this far.
	if made.ToEndpoint == m.ToEndpoint {
		made.FromEndpoint = m.FromEndpoint
	}
	// This goes last, since it is what says where the endpoint was.
	return made, revision.StoreCluster(ctx, cluster, &kubeinit.ClusterRuntimeConfig{Cluster: stored})
}

// Endpoint returns where the API is after a control plane's move: at the given endpoint, or else where it was, unless that was the node itself.
func Endpoint(from, to netip.Addr, former, given string) string {
	name, port, _ := net.SplitHostPort(former)
	if given != "" {
		givenName, givenPort, _ := kubeinit.SplitEndpoint(strings.ToLower(given))
		return net.JoinHostPort(givenName, cmp.Or(givenPort, port))
	}
	if address, err := netip.ParseAddr(name); err == nil && address == from {
		return net.JoinHostPort(to.String(), port)
	}
	return former
}

// Rewritten returns a configuration with the new address in place of the old, and the new endpoint.
func (m Move) Rewritten(cluster v1beta4.ClusterConfiguration, port int32) (v1beta4.ClusterConfiguration, error) {
	data, err := yaml.Marshal(cluster)
	if err != nil {
		return cluster, err
	}
	cfg := &kubeinit.ClusterRuntimeConfig{LocalAPIEndpoint: v1beta4.APIEndpoint{AdvertiseAddress: m.To.String(), BindPort: port}}
	if err := yaml.Unmarshal([]byte(m.rewrite(string(data))), &cfg.Cluster); err != nil {
		return cluster, err
	}
	if m.OtherHost {
		cfg.Cluster.Etcd.External = cluster.Etcd.External
	}
	switch {
	case m.FromEndpoint == m.ToEndpoint && cluster.ControlPlaneEndpoint != "":
		cfg.Cluster.ControlPlaneEndpoint = cluster.ControlPlaneEndpoint
	case cfg.Endpoint() != m.ToEndpoint:
		cfg.Cluster.ControlPlaneEndpoint = m.ToEndpoint
	}
	return cfg.Cluster, nil
}
