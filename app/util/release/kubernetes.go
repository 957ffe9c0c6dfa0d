// Package release knows versions: kubeinit's own, and the one table of what
// differs between releases of Kubernetes and etcd.
package release

import (
	"fmt"
	"path"
	"slices"
	"strings"

	utilversion "k8s.io/apimachinery/pkg/util/version"
)

// Default is the Kubernetes version assumed on a host that has neither a kubelet nor a control plane.
const Default = "v1.34.3"

// The range of Kubernetes minors in the table. A newer minor behaves like the newest.
const (
	OldestMinor = 31
	NewestMinor = 37
)

// images holds the default image tags. A row applies from its version until the next row.
var images = []imageRow{
	{31, 0, "3.5.15-0", "v1.11.1", "3.10"},
	{31, 1, "3.5.15-0", "v1.11.3", "3.10"},
	{31, 14, "3.5.24-0", "v1.11.3", "3.10"},
	{32, 0, "3.5.16-0", "v1.11.3", "3.10"},
	{32, 10, "3.5.24-0", "v1.11.3", "3.10"},
	{33, 0, "3.5.21-0", "v1.12.0", "3.10"},
	{33, 6, "3.5.24-0", "v1.12.0", "3.10"},
	{34, 0, "3.6.4-0", "v1.12.1", "3.10.1"},
	{34, 2, "3.6.5-0", "v1.12.1", "3.10.1"},
	{35, 0, "3.6.6-0", "v1.13.1", "3.10.1"},
	{36, 0, "3.6.8-0", "v1.14.2", "3.10.2"},
	{37, 0, "3.7.0-0", "v1.14.6", "3.10.2"},
}

type imageRow struct {
	minor, patch         uint
	etcd, coreDNS, pause string
}

// Kubernetes is one release of Kubernetes.
type Kubernetes struct {
	minor, patch uint
	text         string
}

// Parse reads a full version of Kubernetes 1, with or without the leading v.
func Parse(text string) (Kubernetes, error) {
	v, err := utilversion.ParseSemantic(text)
	if err != nil || v.Major() != 1 {
		return Kubernetes{}, fmt.Errorf("%q is not a Kubernetes version such as %s", text, Default)
	}
	return Kubernetes{minor: v.Minor(), patch: v.Patch(), text: "v" + v.String()}, nil
}

// String returns the version with its leading v.
func (k Kubernetes) String() string { return k.text }

// Minor returns 34 for v1.34.3.
func (k Kubernetes) Minor() int { return int(k.minor) }

// Compare orders releases as semantic versions.
func (k Kubernetes) Compare(other Kubernetes) int {
	order, _ := utilversion.MustParseSemantic(k.text).Compare(other.text)
	return order
}

// PreRelease returns rc.1 for v1.35.0-rc.1.
func (k Kubernetes) PreRelease() string { return utilversion.MustParseSemantic(k.text).PreRelease() }

// TagOf returns the tag of an image reference, or "".
func TagOf(image string) string {
	image, _, _ = strings.Cut(image, "@")
	_, tag, _ := strings.Cut(path.Base(image), ":")
	return tag
}

// OfImage returns the release of one of Kubernetes' own images.
func OfImage(image string) (Kubernetes, error) {
	return Parse(strings.ReplaceAll(TagOf(image), "_", "+"))
}

// ImageTag is the tag of Kubernetes' own images: a tag cannot hold the + of build metadata.
func (k Kubernetes) ImageTag() string { return strings.ReplaceAll(k.text, "+", "_") }

// EtcdTag is the default tag of the etcd image.
func (k Kubernetes) EtcdTag() string { return k.images().etcd }

// CoreDNSTag is the default tag of the CoreDNS image.
func (k Kubernetes) CoreDNSTag() string { return k.images().coreDNS }

// PauseTag is the default tag of the sandbox image.
func (k Kubernetes) PauseTag() string { return k.images().pause }

func (k Kubernetes) images() imageRow {
	found := images[0]
	for _, row := range images {
		if k.minor > row.minor || k.minor == row.minor && k.patch >= row.patch {
			found = row
		}
	}
	return found
}

// SchedulerHasReadyz reports whether the scheduler is probed on /livez and /readyz, not /healthz.
func (k Kubernetes) SchedulerHasReadyz() bool { return k.minor >= 32 }

// NeedsConntrackProgram reports whether kube-proxy runs the host's conntrack binary.
func (k Kubernetes) NeedsConntrackProgram() bool { return k.minor < 32 }

// CoreDNSCachesClusterNames reports whether the default Corefile caches the cluster's own domain too.
func (k Kubernetes) CoreDNSCachesClusterNames() bool { return k.minor < 32 }

// NamesProbePorts reports whether probes refer to a named container port.
func (k Kubernetes) NamesProbePorts() bool { return k.minor >= 34 }

// KubeletTakesPauseFlag reports whether the kubelet has --pod-infra-container-image.
// A later kubelet refuses to start with it.
func (k Kubernetes) KubeletTakesPauseFlag() bool {
	return !k.KubeletLacksFlag("pod-infra-container-image")
}

// removedKubeletFlags holds the flags that are gone from each minor on.
var removedKubeletFlags = map[uint][]string{
	31: {"keep-terminated-pod-volumes", "iptables-masquerade-bit", "iptables-drop-bit"},
	34: {"cloud-config", "register-schedulable"},
	35: {"pod-infra-container-image"},
	37: {
		"application-metrics-count-limit", "boot-id-file", "container-hints", "containerd", "containerd-namespace", "enable-load-reader",
		"event-storage-age-limit", "event-storage-event-limit", "global-housekeeping-interval", "log-cadvisor-usage", "machine-id-file",
		"storage-driver-buffer-duration", "storage-driver-db", "storage-driver-host", "storage-driver-password", "storage-driver-secure",
		"storage-driver-table", "storage-driver-user",
	},
}

// KubeletLacksFlag reports whether the kubelet refuses to start with a flag that earlier ones took.
func (k Kubernetes) KubeletLacksFlag(name string) bool {
	for minor, flags := range removedKubeletFlags {
		if k.minor >= minor && slices.Contains(flags, name) {
			return true
		}
	}
	return false
}

// KubeletRefusesCgroupV1 reports whether failCgroupV1 defaults to true.
func (k Kubernetes) KubeletRefusesCgroupV1() bool { return k.minor >= 35 }

// MountsFlexVolumes reports whether the controller manager mounts the FlexVolume directory.
func (k Kubernetes) MountsFlexVolumes() bool { return k.minor < 36 }

// ProxyNeedsExplicitMode reports whether kube-proxy warns when its mode is empty.
func (k Kubernetes) ProxyNeedsExplicitMode() bool { return k.minor >= 37 }

// KnowsECDSAP384 reports whether that release's kubeadm takes ECDSA-P384 as an encryptionAlgorithm.
func (k Kubernetes) KnowsECDSAP384() bool { return k.minor >= 34 }

// KubeletClientIsAdmin reports whether the API server's kubelet client certificate is in the
// administrators' group. Later releases give it a narrower role through a binding of its own.
func (k Kubernetes) KubeletClientIsAdmin() bool {
	narrowedAtPatch := map[uint]uint{33: 12, 34: 8, 35: 5, 36: 1}
	if patch, listed := narrowedAtPatch[k.minor]; listed {
		return k.patch < patch
	}
	return k.minor < 33
}

// EtcdHasFeatureGates reports whether the etcd behind an image tag takes --feature-gates in place
// of the --experimental flags. A tag that is not a version is taken to be this release's default etcd.
func (k Kubernetes) EtcdHasFeatureGates(tag string) bool {
	v, err := utilversion.ParseGeneric(tag)
	if err != nil {
		v = utilversion.MustParseGeneric(k.EtcdTag())
	}
	return v.AtLeast(utilversion.MajorMinor(3, 6))
}

// EtcdFloors returns the oldest release from which etcd can go to a minor of etcd 3 at all, and
// the oldest that etcd's upgrade guide asks for. Those between have bugs that affect some clusters.
func EtcdFloors(minor uint) (least, advised string) {
	switch minor {
	case 6:
		return "3.5.20", "3.5.32"
	case 7:
		return "3.6.0", "3.6.11"
	}
	previous := fmt.Sprintf("3.%d.0", minor-1)
	return previous, previous
}

// The feature gates of kubeadm's ClusterConfiguration.
const (
	ControlPlaneKubeletLocalMode     = "ControlPlaneKubeletLocalMode"
	EtcdLearnerMode                  = "EtcdLearnerMode"
	NodeLocalCRISocket               = "NodeLocalCRISocket"
	PublicKeysECDSA                  = "PublicKeysECDSA"
	RootlessControlPlane             = "RootlessControlPlane"
	WaitForAllControlPlaneComponents = "WaitForAllControlPlaneComponents"
)

const never = ^uint(0)

// gates holds the minors from which each gate exists, is on by default, is locked, and is gone.
var gates = map[string]struct{ added, on, locked, removed uint }{
	ControlPlaneKubeletLocalMode:     {31, 33, 35, 36},
	EtcdLearnerMode:                  {27, 29, 32, 33},
	NodeLocalCRISocket:               {32, 34, 36, 37},
	PublicKeysECDSA:                  {19, never, never, 37},
	RootlessControlPlane:             {22, never, never, never},
	WaitForAllControlPlaneComponents: {30, 33, 34, 35},
}

// Gate is the state of a feature gate in one release.
type Gate struct {
	// Default is the value where the configuration gives none.
	Default bool
	// Locked gates cannot leave their default.
	Locked bool
	// Absent gates, which came later or are gone, are refused by that release's kubeadm, so they must not be stored.
	Absent bool
}

// Gate looks up a feature gate, and reports whether any release has had it.
func (k Kubernetes) Gate(name string) (Gate, bool) {
	g, known := gates[name]
	return Gate{Default: k.minor >= g.on, Locked: k.minor >= min(g.locked, g.removed), Absent: k.minor < g.added || k.minor >= g.removed}, known
}
