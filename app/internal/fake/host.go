// Package fake holds the in-memory host, API server and etcd cluster that unit tests run phases on.
// Methods are safe for concurrent use. Set exported fields only while nothing else runs.
package fake

import (
	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
	"github.com/kubeinit/kubeinit/app/util/await"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/pki"
)

// Values that NewHost and Config share.
const (
	NodeName = "node-a"
	Address  = "192.0.2.10"
	Version  = "v1.34.3"
)

// Host is a host.Host that also exposes its fakes with their concrete types.
type Host struct {
	*host.Host
	Disk    *Disk
	Systemd *Services
	CRI     *Runtime
	Facts   *Machine
}

// NewHost returns a fresh machine that passes every preflight check. Its waits are await.Until, so
// a test that waits belongs in a synctest bubble.
func NewHost() *Host {
	h := &Host{Disk: &Disk{}, Systemd: &Services{}, CRI: &Runtime{}, Facts: newMachine()}
	h.Host = &host.Host{Files: h.Disk, Services: h.Systemd, Runtime: func(string) host.Runtime { return h.CRI }, Machine: h.Facts, Wait: await.Until, Neighbor: h.Facts.neighbor}
	h.Systemd.Set("kubelet", host.Unit{Enabled: true})
	h.Disk.Put("/proc/meminfo", "MemTotal:        4000000 kB\n")
	h.Disk.Put("/proc/sys/net/bridge/bridge-nf-call-iptables", "1\n")
	h.Disk.Put("/proc/sys/net/ipv4/ip_forward", "1\n")
	h.Disk.Put("/proc/sys/net/ipv6/conf/default/forwarding", "1\n")
	h.Disk.Put("/sys/fs/cgroup/cgroup.controllers", "cpuset cpu io memory pids\n")
	return h
}

// Config returns the default configuration of a first control plane, with keys that are quick to make.
func Config() *kubeinit.ClusterRuntimeConfig {
	cfg := &kubeinit.ClusterRuntimeConfig{
		Cluster:          v1beta4.ClusterConfiguration{KubernetesVersion: Version, EncryptionAlgorithm: string(pki.ECDSAP256)},
		Node:             v1beta4.NodeRegistrationOptions{Name: NodeName, CRISocket: "unix:///run/fake.sock"},
		LocalAPIEndpoint: v1beta4.APIEndpoint{AdvertiseAddress: Address, BindPort: v1beta4.DefaultBindPort},
	}
	cfg.Cluster.SetDefaults()
	cfg.SetComponentDefaults()
	return cfg
}
