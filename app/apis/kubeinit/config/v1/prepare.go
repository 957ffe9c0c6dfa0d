package v1

// Prepare says how a bare host gets its kubelet and container runtime. `node prepare`, `bundle create` and the cluster commands read it from the file. It is not stored in the cluster.
type Prepare struct {
	// KubernetesMirror is a URL that stands in for https://dl.k8s.io.
	KubernetesMirror string `json:"kubernetesMirror,omitempty"`
	// GitHubMirror is a URL that stands in for https://github.com, where containerd, runc, the CNI plugins and crictl are released.
	GitHubMirror string `json:"githubMirror,omitempty"`
	// RegistryMirrors has, for a registry such as registry.k8s.io or for _default, the URLs to try before it.
	RegistryMirrors map[string][]string `json:"registryMirrors,omitempty"`
	// Versions choose the releases of the runtime's parts.
	Versions Versions `json:"versions,omitzero"`
	// Bundles are archives from `kubeinit bundle create`, one for each architecture, to use in place of the network. A relative path starts from the directory of this file.
	Bundles []string `json:"bundles,omitempty"`
	// ExtraImages go in a bundle, beside the cluster's own and those that the addons name.
	ExtraImages []string `json:"extraImages,omitempty"`
}

// Versions are releases such as 2.3.7. A part that has one is brought to it. Any other is installed at a default version if it is missing.
type Versions struct {
	// Containerd is 1.7 or later.
	Containerd string `json:"containerd,omitempty"`
	// Runc is the release of runc.
	Runc string `json:"runc,omitempty"`
	// CNIPlugins is the release of the CNI project's plugins.
	CNIPlugins string `json:"cniPlugins,omitempty"`
	// Crictl is the release of cri-tools.
	Crictl string `json:"crictl,omitempty"`
}

// AnyRegistry is the key in RegistryMirrors for every registry that has no entry of its own.
const AnyRegistry = "_default"
