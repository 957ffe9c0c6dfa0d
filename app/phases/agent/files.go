// Package agent installs `kubeinit agent`, and implements it: a load balancer for one node, and
// on control planes the approver of kubelets' serving certificates and the holder of the virtual IP.
// docs/reference/stored-formats.md describes its files.
package agent

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"

	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/kube"
)

// Unit is the agent's systemd unit.
const Unit = "kubeinit-agent.service"

const (
	formatVersion = 1

	// configDir is all that the agent sees of /etc/kubernetes, and stateDir all that it can write.
	configDir    = kubeinit.KubernetesDir + "/kubeinit-agent"
	configPath   = configDir + "/config.json"
	caPath       = configDir + "/ca.crt"
	approverPath = configDir + "/approver.pem"
	stateDir     = "/var/lib/kubeinit/agent"
	serversPath  = stateDir + "/servers.json"
	// foundingPath exists until init has created the cluster. Until then no election can be held.
	foundingPath = configDir + "/founding"
	// yieldPath is written to ask the agent to let another control plane have the virtual IP.
	yieldPath = stateDir + "/yield"
)

// Config is what the agent does on this node.
type Config struct {
	Version int `json:"version"`
	kubeinit.AgentOptions
	// Approves is set on control planes.
	Approves bool `json:"approves,omitempty"`
	// Endpoint is the cluster's controlPlaneEndpoint, which is tried when no API server answers at its own address.
	Endpoint string `json:"endpoint,omitempty"`
	// KubeletCertificate is the credential with which the agent lists the API servers.
	KubeletCertificate string `json:"kubeletCertificate"`
	// KeepsListening is set while other processes may still use a load balancer that has been turned off.
	KeepsListening bool `json:"keepsListening,omitempty"`
	// VirtualIP and FormerVirtualIP are the addresses that this control plane holds when it is elected to.
	VirtualIP       string `json:"virtualIP,omitempty"`
	FormerVirtualIP string `json:"formerVirtualIP,omitempty"`
	// Node and Server, a host:port on the loopback address, are set only together with a virtual IP.
	Node   string `json:"node,omitempty"`
	Server string `json:"server,omitempty"`
}

// Listens reports whether the load balancer's port is open.
func (c Config) Listens() bool { return c.LocalLoadBalancer || c.KeepsListening }

// VirtualIPs returns VirtualIP and FormerVirtualIP, leaving out any that is not set.
func (c Config) VirtualIPs() []string {
	return strings.Fields(c.VirtualIP + " " + c.FormerVirtualIP)
}

// hasIdentity reports whether the agent has a certificate of its own.
func (c Config) hasIdentity() bool { return c.Approves || len(c.VirtualIPs()) > 0 }

// serverList is the API servers that the node knows, as host:port.
type serverList struct {
	Version int      `json:"version"`
	Servers []string `json:"servers"`
}

func readJSON[T any](h *host.Host, path string) (value T, err error) {
	data, err := h.Read(path)
	if data == nil {
		return value, err
	}
	var header struct{ Version int }
	if json.Unmarshal(data, &header) != nil || header.Version != formatVersion || json.Unmarshal(data, &value) != nil {
		return value, fmt.Errorf("%s is damaged, or a later release wrote it", path)
	}
	return value, nil
}

func jsonFile[T any](path string, value T) host.File {
	data, _ := json.MarshalIndent(value, "", "  ") // These types always encode.
	return host.File{Path: path, Data: append(data, '\n'), Mode: 0o600}
}

// ReadConfig returns the zero value on a node without the agent.
func ReadConfig(h *host.Host) (Config, error) { return readJSON[Config](h, configPath) }

// Servers returns the API servers that this node knows.
func Servers(h *host.Host) ([]string, error) {
	list, err := readJSON[serverList](h, serversPath)
	return list.Servers, err
}

func writeServers(ctx context.Context, h *host.Host, servers []string) error {
	return h.EnsureFile(ctx, jsonFile(serversPath, serverList{formatVersion, slices.Compact(slices.Sorted(slices.Values(servers)))}))
}

func serversSlice() *discoveryv1.EndpointSlice {
	return &discoveryv1.EndpointSlice{ObjectMeta: metav1.ObjectMeta{Namespace: metav1.NamespaceDefault, Name: "kubernetes"}}
}

// serversIn returns the API servers that are up. Each publishes its own address in serversSlice.
func serversIn(slice *discoveryv1.EndpointSlice) (servers []string) {
	for _, endpoint := range slice.Endpoints {
		if len(endpoint.Addresses) > 0 && len(slice.Ports) > 0 && slice.Ports[0].Port != nil {
			servers = append(servers, net.JoinHostPort(endpoint.Addresses[0], strconv.Itoa(int(*slice.Ports[0].Port))))
		}
	}
	return servers
}

// FetchServers asks the cluster for its API servers. It returns none where that is not allowed yet.
func FetchServers(ctx context.Context, cluster *kube.Cluster) []string {
	slice := serversSlice()
	_, _ = cluster.Get(ctx, slice)
	return serversIn(slice)
}

// AddServer adds an API server that the agent could not discover by itself. It does nothing if the agent is not installed.
func AddServer(ctx context.Context, h *host.Host, server string) error {
	known, _ := Servers(h)
	if !h.Exists(configPath) || slices.Contains(known, server) {
		return nil
	}
	return writeServers(ctx, h, append(known, server))
}
