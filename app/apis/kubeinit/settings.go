package kubeinit

import (
	"cmp"
	"net"
	"net/netip"
	"path"
	"slices"
	"strconv"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	configv1 "github.com/kubeinit/kubeinit/app/apis/kubeinit/config/v1"
	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
)

// FilesDir holds the files of the Settings, in a directory for each component.
const FilesDir = KubernetesDir + "/kubeinit-files"

// Rollout records the progress of a change to the Settings across the nodes. docs/concepts/changes.md describes its stages.
type Rollout struct {
	// NextEndpoint is the controlPlaneEndpoint to switch to once every control plane serves it. It may point to an empty string.
	NextEndpoint *string `json:"nextEndpoint,omitempty"`
	// DropLoadBalancer means that the Settings turn the local load balancer off, but nodes keep using it until the switch to NextEndpoint.
	DropLoadBalancer bool `json:"dropLoadBalancer,omitempty"`
	// Former holds the features that were turned off but are still provided, until no node uses them.
	Former Former `json:"former,omitzero"`
	// Server is the host:port that kubelets switch to when they stop using the former endpoint or local load balancer.
	Server string `json:"server,omitempty"`
	// AddedNames are the names in apiServer.certSANs that were added only for the Settings.
	AddedNames []string `json:"addedNames,omitempty"`
	// ProfileDefaults are the flags and kubelet fields that the profile has added, each as COMPONENT/NAME.
	ProfileDefaults []string `json:"profileDefaults,omitempty"`
	// AddonObjects names the objects in the Settings' addons.
	AddonObjects []ObjectName `json:"addonObjects,omitempty"`
}

// Former holds the features and addresses that a Rollout has yet to remove.
type Former struct {
	AgentOptions
	VirtualIP string `json:"virtualIP,omitempty"`
	Endpoint  string `json:"endpoint,omitempty"`
}

// ObjectName identifies an object by the fields in its manifest.
type ObjectName struct {
	APIVersion string `json:"apiVersion"`
	Kind       string `json:"kind"`
	Namespace  string `json:"namespace,omitempty"`
	Name       string `json:"name"`
}

// Unfinished reports whether the rollout has a stage left.
func (r Rollout) Unfinished() bool { return r.NextEndpoint != nil || r.Former != Former{} }

// ProvidedAgent returns the options that the agents serve, including those that are being turned off.
func (c *ClusterRuntimeConfig) ProvidedAgent() AgentOptions {
	return c.Agent.Or(c.Rollout.Former.AgentOptions)
}

// VirtualIPs returns the virtual IPs that the control planes hold: the one in the Settings, and a former one that is still provided.
func (c *ClusterRuntimeConfig) VirtualIPs() []string {
	return slices.DeleteFunc([]string{c.Settings.VirtualIP, c.Rollout.Former.VirtualIP}, func(address string) bool { return address == "" })
}

// UsesAgent reports whether any node of the cluster runs the agent.
func (c *ClusterRuntimeConfig) UsesAgent() bool {
	return c.ProvidedAgent().Any() || len(c.VirtualIPs()) > 0
}

// CurrentSettings returns the Settings with the agent's options taken from Agent.
func (c *ClusterRuntimeConfig) CurrentSettings() configv1.Settings {
	settings := c.Settings
	settings.TypeMeta = metav1.TypeMeta{}
	settings.LocalLoadBalancer, settings.KubeletServingCerts = c.Agent.LocalLoadBalancer && !c.Rollout.DropLoadBalancer, c.Agent.KubeletServingCerts
	return settings
}

// SetSettings sets Settings, Rollout and Agent, but nothing that is derived from them. It omits what may be secret:
// the files' content, and Prepare, whose mirror URLs may hold passwords.
func (c *ClusterRuntimeConfig) SetSettings(settings configv1.Settings, rollout Rollout) {
	settings.Files, settings.Prepare = slices.Clone(settings.Files), nil
	for i := range settings.Files {
		settings.Files[i].Content, settings.Files[i].Source = "", ""
	}
	c.Settings, c.Rollout = settings, rollout
	c.Agent = AgentOptions{settings.LocalLoadBalancer || rollout.DropLoadBalancer, settings.KubeletServingCerts}
}

// StartWithSettings adds to the configuration of a new cluster all that its Settings need.
func (c *ClusterRuntimeConfig) StartWithSettings() {
	if address := c.Settings.VirtualIP; address != "" && c.Cluster.ControlPlaneEndpoint == "" {
		c.Cluster.ControlPlaneEndpoint = c.EndpointAt(address)
	}
	c.AddSettingsNames()
	if c.UseAgent(c.Agent); c.Agent.KubeletServingCerts {
		c.VerifyKubelets()
	}
	if c.Settings.EncryptSecrets {
		c.EncryptSecrets()
	}
}

// EndpointAt returns the host:port of the API at an address of this node.
func (c *ClusterRuntimeConfig) EndpointAt(address string) string {
	return net.JoinHostPort(address, strconv.Itoa(int(cmp.Or(c.LocalAPIEndpoint.BindPort, v1beta4.DefaultBindPort))))
}

// EndpointHost returns the name or address in an endpoint, or "". An IP address is returned in canonical form.
func EndpointHost(endpoint string) string {
	host, _, _ := SplitEndpoint(endpoint)
	if address, err := netip.ParseAddr(host); err == nil {
		return address.Unmap().String()
	}
	return host
}

// AddSettingsNames adds to apiServer.certSANs the names that the Settings and their Rollout need, and records them in Rollout.AddedNames.
func (c *ClusterRuntimeConfig) AddSettingsNames() {
	needed := append(c.VirtualIPs(), EndpointHost(c.Rollout.Former.Endpoint), EndpointHost(ptr.Deref(c.Rollout.NextEndpoint, "")))
	if c.ProvidedAgent().LocalLoadBalancer {
		needed = append(needed, LocalProxyAddress)
	}
	names := slices.Clone(c.Cluster.APIServer.CertSANs)
	c.Rollout.AddedNames = nil
	for _, name := range needed {
		if name != "" && !slices.Contains(names, name) {
			names, c.Rollout.AddedNames = append(names, name), append(c.Rollout.AddedNames, name)
		}
	}
	c.Cluster.APIServer.CertSANs = names
}

// SettingsFilePath returns where a file of the Settings is, on a control plane and in its component's pod.
func SettingsFilePath(file configv1.File) string {
	return path.Join(FilesDir, file.Component, file.Name)
}

// SettingsFiles returns the paths of the Settings' files for some components.
func (c *ClusterRuntimeConfig) SettingsFiles(components ...string) (paths []string) {
	for _, file := range c.Settings.Files {
		if slices.Contains(components, file.Component) {
			paths = append(paths, SettingsFilePath(file))
		}
	}
	return paths
}
