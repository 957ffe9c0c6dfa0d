package v1

// PrepareResult is the result of node prepare.
type PrepareResult struct {
	Operation
	// KubernetesVersion is the version that the host was prepared for. A kubelet that a package manager owns may have another version.
	KubernetesVersion string `json:"kubernetesVersion"`
}

// BundleResult is the result of bundle create.
type BundleResult struct {
	Operation
	Path              string `json:"path"`
	KubernetesVersion string `json:"kubernetesVersion"`
	// Architecture is amd64 or arm64.
	Architecture string   `json:"architecture"`
	Images       []string `json:"images"`
}
