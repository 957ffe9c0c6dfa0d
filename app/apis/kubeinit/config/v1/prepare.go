package v1

// Prepare configures how the kubelet and the container runtime are installed on a bare host. `node prepare`, `bundle create`
// and the cluster commands read it from the file. It is not stored in the cluster.
type Prepare struct {
	// KubernetesMirror is a URL to download from instead of https://dl.k8s.io.
	KubernetesMirror string `json:"kubernetesMirror,omitempty"`
	// GitHubMirror is a URL to download containerd, runc, the CNI plugins and crictl from, instead of https://github.com.
	GitHubMirror string `json:"githubMirror,omitempty"`
	// RegistryMirrors maps a registry, such as registry.k8s.io, to the mirror URLs that are tried before it. The key
	// `_default` applies to every registry that has no entry of its own.
	RegistryMirrors map[string][]string `json:"registryMirrors,omitempty"`
	// Versions sets the versions of containerd, runc, the CNI plugins and crictl.
	Versions Versions `json:"versions,omitzero"`
	// Bundles are archives from `kubeinit bundle create`, one for each architecture, to install from instead of
	// downloading. A relative path starts from the directory of this file.
	Bundles []string `json:"bundles,omitempty"`
	// ExtraImages are added to a bundle, in addition to the cluster's own images and the images that the addons use.
	ExtraImages []string `json:"extraImages,omitempty"`
}

// Versions holds versions such as 2.3.7. A component whose version is set is installed at, or changed to, that version. Any
// other component is installed at a default version, and only if it is missing.
type Versions struct {
	// Containerd is the version of containerd, which must be 1.7 or later.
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
