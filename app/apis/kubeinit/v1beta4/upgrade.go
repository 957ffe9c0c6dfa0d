package v1beta4

import (
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// UpgradeConfiguration configures the `kubeinit upgrade` commands.
type UpgradeConfiguration struct {
	metav1.TypeMeta `json:",inline"`

	// Apply holds the options of upgrade apply.
	Apply UpgradeApply `json:"apply"`
	// Diff holds the options of upgrade diff.
	Diff UpgradeDiff `json:"diff"`
	// Node holds the options of upgrade node.
	Node UpgradeNode `json:"node"`
	// Plan holds the options of upgrade plan.
	Plan UpgradePlan `json:"plan"`
	// Timeouts limit how long each step may wait.
	Timeouts *Timeouts `json:"timeouts,omitempty"`
}

// UpgradeTarget selects the version to upgrade to.
type UpgradeTarget struct {
	// KubernetesVersion is the version to upgrade to.
	KubernetesVersion string `json:"kubernetesVersion,omitempty"`
	// AllowExperimentalUpgrades allows alpha, beta and release candidate versions.
	AllowExperimentalUpgrades *bool `json:"allowExperimentalUpgrades,omitempty"`
	// AllowRCUpgrades allows release candidates.
	AllowRCUpgrades *bool `json:"allowRCUpgrades,omitempty"`
	// PrintConfig prints the configuration that the upgrade uses.
	PrintConfig *bool `json:"printConfig,omitempty"`
}

// UpgradeNode says how one node is upgraded.
type UpgradeNode struct {
	// CertificateRenewal renews the certificates during the upgrade.
	CertificateRenewal *bool `json:"certificateRenewal,omitempty"`
	// DryRun shows what would change and changes nothing.
	DryRun *bool `json:"dryRun,omitempty"`
	// EtcdUpgrade upgrades the local etcd too.
	EtcdUpgrade *bool `json:"etcdUpgrade,omitempty"`
	// IgnorePreflightErrors lists the preflight checks whose errors become warnings. [all] selects every check.
	IgnorePreflightErrors []string `json:"ignorePreflightErrors,omitempty"`
	// SkipPhases lists phases to leave out.
	SkipPhases []string `json:"skipPhases,omitempty"`
	// Patches are applied to the manifests and the kubelet's configuration.
	Patches *Patches `json:"patches,omitempty"`
	// ImagePullPolicy says when preflight pulls images: IfNotPresent, Always or Never.
	ImagePullPolicy corev1.PullPolicy `json:"imagePullPolicy,omitempty"`
	// ImagePullSerial pulls one image at a time.
	ImagePullSerial *bool `json:"imagePullSerial,omitempty"`
}

// UpgradeApply says how the first control plane is upgraded.
type UpgradeApply struct {
	UpgradeTarget `json:",inline"`
	UpgradeNode   `json:",inline"`
	// ForceUpgrade continues despite unmet requirements, without asking.
	ForceUpgrade *bool `json:"forceUpgrade,omitempty"`
}

// UpgradeDiff says which manifests to compare, and how.
type UpgradeDiff struct {
	// KubernetesVersion is the version to compare with.
	KubernetesVersion string `json:"kubernetesVersion,omitempty"`
	// ContextLines is how many unchanged lines surround each change.
	ContextLines int `json:"contextLines,omitempty"`
}

// UpgradePlan says which upgrades to consider.
type UpgradePlan struct {
	UpgradeTarget `json:",inline"`
	// DryRun shows what would change and changes nothing.
	DryRun *bool `json:"dryRun,omitempty"`
	// EtcdUpgrade includes the local etcd in the plan.
	EtcdUpgrade *bool `json:"etcdUpgrade,omitempty"`
	// IgnorePreflightErrors lists the preflight checks whose errors become warnings. [all] selects every check.
	IgnorePreflightErrors []string `json:"ignorePreflightErrors,omitempty"`
}
